//! Each row of the table, on each device, against the reference.

use anyhow::ensure;

use crate::cases::{Case, for_all};
use crate::common::{Outcome, Suite, tools};
use crate::table::{self, Op};

/// This comes after the tests that rows name in `values_in`.
pub fn register(suite: &mut Suite) {
    let names = suite.names();
    suite.no_device("reference::no_op_is_left_out", move || no_op_is_left_out(&names));
    for Op { name, run, .. } in table::ops::all().into_iter().filter(|op| op.values_in.is_none()) {
        suite.every_device(&format!("reference::{name}"), move |ctx| for_all(ctx, run));
        suite.every_device(&format!("reference::{name}::most_experts_and_slots"), move |ctx| {
            Case { rows: 40, experts: 4096, topk: 32, ..Case::PLAIN }.run_everywhere(ctx, run)
        });
    }
}

fn no_op_is_left_out(tests: &[String]) -> Outcome {
    let rows = table::ops::all();
    for name in tools::op_names()? {
        ensure!(rows.iter().any(|op| op.function() == name), "tests/table has no row for {name}");
    }
    for start in rows.iter().filter_map(|op| op.values_in) {
        ensure!(tests.iter().any(|test| test.starts_with(start)), "there is no test {start}");
    }
    Ok(())
}
