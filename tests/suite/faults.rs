//! Bad indices and short buffers, which only the device can see. Each is an error in the same words
//! on every device, and the op does the rest of its work without leaving its buffers.

pub mod routing;

use anyhow::ensure;
use fused_moe::DType::{BF16, F8E4M3, F32, I32, I64};
use fused_moe::ErrorKind::{self, Capacity};
use fused_moe::{Context, Error, Matrix, ops};

use crate::cases::Case;
use crate::common::ops::{Backward, Fp8, Index, Ops, Reference, Routing, Rows};
use crate::common::{Array, Outcome, Stage, tests};
use crate::plan::check_routing;
use crate::random::{noise, rough};
use crate::table::ops::dispatch::{BY_IDS, check_zip_bwd, rowmap};

tests! {
    every_device: plan_skips_an_id_out_of_range, plan_skips_a_repeated_expert,
        plan_stops_at_its_capacity, ops_stop_at_the_end_of_a_short_buffer, garbage_ids_are_harmless,
        bad_token_numbers_are_reported, dense_forms_skip_bad_ids;
    cuda: a_fault_stays_until_it_is_cleared, bad_token_numbers_become_none;
}

/// Runs `check` in every placement, and demands exactly one fault of each run.
fn faulty(
    ctx: &Context,
    kind: ErrorKind,
    message: &str,
    check: impl Fn(&mut Stage<'_>) -> Outcome,
) -> Outcome {
    Case::PLAIN.run_everywhere(ctx, |stage, _| {
        stage.faults = Some(Vec::new());
        check(stage)?;
        let faults = stage.faults.iter().flatten().map(|fault| (fault.kind(), fault.to_string()));
        assert_eq!(faults.collect::<Vec<_>>(), [(kind, message.to_owned())]);
        Ok(())
    })
}

/// Eight rows in all, and the last expert's are 6 and 7.
fn routing() -> Routing {
    let ids = Array::of_ints(I64, 2, &[vec![3, 0], vec![1, -1], vec![0, 3], vec![0, -1]]);
    Routing { ids, experts: 4, alignment: 2, capacity: None }
}

fn with_id(id: i64) -> Routing {
    let mut routing = routing();
    routing.ids.bits[2][1] = id as u64;
    routing
}

fn out_of_range(entry: &str, value: i64, row: usize, limit: usize) -> String {
    format!(
        "names {entry} {value} in row {row}, which is out of range: \
         there are {limit} {entry}s, and -1 stands for none"
    )
}

/// The last two are in range once cut to 32 bits.
const BEYOND_FOUR: [i64; 6] = [4, -2, i64::MAX, i64::MIN, (1 << 32) + 1, (1 << 32) - 1];

fn plan_skips_an_id_out_of_range(ctx: &Context) -> Outcome {
    BEYOND_FOUR.into_iter().try_for_each(|id| {
        let message = format!("plan: `ids` {}", out_of_range("expert", id, 2, 4));
        faulty(ctx, ErrorKind::Index, &message, |stage| check_routing(stage, &with_id(id)))
    })
}

fn plan_skips_a_repeated_expert(ctx: &Context) -> Outcome {
    let message = "plan: `ids` repeats expert 0 in row 2";
    faulty(ctx, ErrorKind::Index, message, |stage| check_routing(stage, &with_id(0)))
}

fn dense_forms_skip_bad_ids(ctx: &Context) -> Outcome {
    let cases = BEYOND_FOUR.map(|id| (id, out_of_range("expert", id, 2, 4)));
    for (id, problem) in cases.into_iter().chain([(0, "repeats expert 0 in row 2".to_owned())]) {
        for (name, check) in BY_IDS {
            let message = format!("{name}: `ids` {problem}");
            faulty(ctx, ErrorKind::Index, &message, |stage| {
                check(stage, Case::PLAIN, &with_id(id))
            })?;
        }
    }
    Ok(())
}

/// What is left of the plan can be used.
fn plan_stops_at_its_capacity(ctx: &Context) -> Outcome {
    (0..8).try_for_each(|rows| {
        let routing = Routing { capacity: Some(rows), ..routing() };
        let message = format!("plan: `capacity` has {rows} rows, but the plan needs 8");
        faulty(ctx, Capacity, &message, |stage| check_routing(stage, &routing))?;
        faulty(ctx, Capacity, &message, |stage| check_zip(stage, &routing, rows))?;
        faulty(ctx, Capacity, &message, |stage| rowmap(stage, Case::PLAIN, &routing))?;
        faulty(ctx, Capacity, &message, |stage| check_zip_bwd(stage, Case::PLAIN, &routing, 8))?;
        faulty(ctx, Capacity, &message, |stage| {
            check_unzip(stage, &routing, &Rows::OfExpert(0, 0..8))
        })
    })
}

fn check_zip(stage: &mut Stage<'_>, routing: &Routing, rows: usize) -> Outcome {
    let y = rough(&mut stage.rng, BF16, [rows, 16]);
    stage.zip(&y, routing, None, F32)?.expect(&Reference.zip(&y, routing, None, F32)?, "sum")
}

fn check_unzip(stage: &mut Stage<'_>, routing: &Routing, rows: &Rows) -> Outcome {
    let (rng, tokens) = (&mut stage.rng, routing.ids.rows());
    let x = Fp8 { codes: noise(rng, F8E4M3, [tokens, 16]), scales: noise(rng, F32, [tokens, 1]) };
    stage.unzip_fp8(&x, routing, rows)?.expect(&Reference.unzip_fp8(&x, routing, rows)?, "out")
}

fn ops_stop_at_the_end_of_a_short_buffer(ctx: &Context) -> Outcome {
    let routing = &routing();
    [0, 3, 7].into_iter().try_for_each(|rows| {
        let short = |argument: &str, check: &dyn Fn(&mut Stage<'_>) -> Outcome| {
            faulty(
                ctx,
                Capacity,
                &format!("{argument} has {rows} rows, but the plan needs 8"),
                check,
            )
        };
        short("unzip: `out`", &|stage| check_unzip(stage, routing, &Rows::All(rows)))?;
        short("zip: `y`", &|stage| check_zip(stage, routing, rows))?;
        short("zip_bwd: `dy`", &|stage| check_zip_bwd(stage, Case::PLAIN, routing, rows))?;
        short("unzip_bwd: `dout`", &|stage| {
            let dout = rough(&mut stage.rng, BF16, [rows, 16]);
            let wanted = Reference.unzip_bwd(&dout, routing, F32)?;
            stage.unzip_bwd(&dout, routing, F32)?.expect(&wanted, "dx")
        })?;
        short("move_probs: `out`", &|stage| {
            let slots = noise(&mut stage.rng, F32, [4, 2]);
            let wanted = Reference.slots_to_rows(&slots, routing, rows)?;
            stage.slots_to_rows(&slots, routing, rows)?.expect_bits(&wanted, "rows")
        })?;
        short("move_probs: `rows`", &|stage| {
            let pieces = crate::random::chunks(&noise(&mut stage.rng, F32, [rows, 1]), 2);
            let wanted = Reference.rows_to_slots(&pieces, routing, F32)?;
            stage.rows_to_slots(&pieces, routing, F32)?.expect_bits(&wanted, "slots")
        })
    })
}

/// Many threads meet faults at once. Which is reported is open, but the plan is not.
fn garbage_ids_are_harmless(ctx: &Context) -> Outcome {
    Case::PLAIN.run_everywhere(ctx, |stage, _| {
        let ids = Array::from_fn(I32, [300, 7], |_, _| stage.rng.i64(-3..12) as u64);
        let routing = Routing { ids, experts: 9, alignment: 8, capacity: None };
        stage.faults = Some(Vec::new());
        check_routing(stage, &routing)?;
        check_unzip(stage, &routing, &Rows::All(routing.rows()))?;
        let kinds: Vec<_> = stage.faults.iter().flatten().map(Error::kind).collect();
        ensure!(kinds == [ErrorKind::Index; 2], "the faults are {kinds:?}");
        Ok(())
    })
}

fn bad_token_numbers_are_reported(ctx: &Context) -> Outcome {
    let cases = BEYOND_FOUR.map(|token| (token, out_of_range("token", token, 3, 4)));
    let repeated = (2, "repeats token 2 in row 3".to_owned());
    cases.into_iter().chain([repeated]).try_for_each(|(token, problem)| {
        faulty(
            ctx,
            ErrorKind::Index,
            &format!("DistinctIndices::new: `index` {problem}"),
            |stage| {
                let index = stage.input(&Array::column(I64, &[-1, 2, -1, token, 0]))?;
                stage.settle(ops::DistinctIndices::new(ctx, index.view::<i64>(), 4).map(drop))
            },
        )
    })
}

/// On CUDA the indices exist before their fault is known.
fn bad_token_numbers_become_none(ctx: &Context) -> Outcome {
    let stage = &mut Stage::tight(ctx);
    let index = Array::from_fn(I32, [500, 1], |_, _| stage.rng.i64(-3..60) as u64);
    let [acc, y] = [50, 500].map(|rows| [rough(&mut stage.rng, F32, [rows, 8])]);
    stage.faults = Some(Vec::new());
    let found = stage.zip_add(&acc, Index::Given(&index), &y[0])?;
    assert_eq!(stage.faults.iter().flatten().count(), 1);
    found[0].expect(&Reference.zip_add(&acc, Index::Given(&index), &y[0])?[0], "acc")
}

fn a_fault_stays_until_it_is_cleared(ctx: &Context) -> Outcome {
    let other = Context::cuda(0)?;
    let x = Matrix::from_slice(ctx, &[1.0f32], [1, 1])?;
    let mut out = Matrix::<f32>::zeros(ctx, [1, 1])?;
    let ids = Matrix::from_slice(ctx, &[1, 1], [1, 2])?;
    ops::plan(ctx, &ids, ops::PlanOptions::new(2))?;
    // The kernel has run after this, but the context has not been asked.
    fused_moe::cudarc_0_19::stream(ctx)?.synchronize()?;

    let later_op = ops::merge_subbatch_cast(ctx, [&x], &mut out);
    for result in [later_op, ctx.wait(), ctx.clone().wait(), x.to_vec(ctx).map(drop)] {
        assert_eq!(result.unwrap_err().to_string(), "plan: `ids` repeats expert 1 in row 0");
    }
    other.wait()?;
    ctx.clear_fault()?;
    assert_eq!(out.to_vec(ctx)?, [0.0]);
    ops::merge_subbatch_cast(ctx, [&x], &mut out)?;
    assert_eq!(out.to_vec(ctx)?, [1.0]);

    // A context that is dropped with a fault does not pass it on.
    ops::plan(&other, &Matrix::from_slice(&other, &[7], [1, 1])?, ops::PlanOptions::new(2))?;
    drop(other);
    Ok(Context::cuda(0)?.wait()?)
}
