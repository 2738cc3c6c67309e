//! `DistinctIndices::new`, `tokens_zip_unique_add_subbatch`, `merge_subbatch_cast` and `cast`.

use fused_moe::DType::{BF16, F32, I32};
use fused_moe::ops::{self, DistinctIndices};
use serde_json::json;

use crate::common::ops::{Index, Ops, Reference};
use crate::common::{Array, Outcome, Stage, typed};
use crate::table::Op;
use crate::table::bench::Reach::{AllModels, FirstModel};
use crate::table::bench::{Bench, Benchmark, choices};
use crate::table::cases::Case;
use crate::table::random::{self, chunks, noise, rough};

pub fn rows() -> Vec<Op> {
    vec![
        Op::new("DistinctIndices::new", distinct)
            .small(&["distinct_claim", "distinct_keep"], [2, 2])
            .owns_results()
            .any_rows("index"),
        Op::new("tokens_zip_unique_add_subbatch", |stage, case| {
            let chunk_rows = any_chunk_rows(stage, case);
            zip_add(stage, case, chunk_rows, (0..case.rows as i64).rev().chain([-1]).collect())
        })
        .bulk("zip_add")
        .any_rows("y")
        .refuses("y", [1, 8], "`y` has 1 rows, but there are 4 indices")
        .refuses("acc[3]", [1, 8], "`acc` has 4 rows in all, but `index` is for 3 tokens")
        .refuses("acc[3]", [2, 8], "`acc[3]` has shape [2, 8], expected [1, 8]")
        .benchmarks(zip_add_benchmarks),
        Op::new("merge_subbatch_cast", |stage, case| {
            let chunk_rows = any_chunk_rows(stage, case);
            merge(stage, case, chunk_rows)
        })
        .bulk("merge_cast")
        .refuses("chunks[3]", [2, 8], "`chunks[3]` has shape [2, 8], expected [1, 8]")
        .benchmarks(merge_benchmarks),
        Op::new("cast", cast).bulk("merge_cast").no_benchmark(),
    ]
}

fn cast(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let [from, to] = case.types;
    let values = stage.draw(from, case.shape(), noise);
    let x = stage.named("x").input(&values)?;
    let mut out = stage.named("out").output(to, case.shape())?;
    stage.least_bytes(case.rows * case.cols * (from.size() + to.size()));
    stage.call(|ctx| {
        typed!(float X = from, float Out = to => ops::cast(ctx, x.view::<X>(), out.view_mut::<Out>()))
    })?;
    stage.verify(|_| out.read()?.expect(&values.cast(to), "out"))
}

/// Three of four tokens, in a random order.
fn distinct(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let tokens = case.slots();
    let given = Array::column(I32, &choices([1, 3 * tokens / 4], tokens, false));
    let index = stage.named("index").input(&given)?;
    let mut results = Vec::new();
    stage.least_bytes(8 * given.rows());
    stage.call(|ctx| {
        results.clear();
        results.push(DistinctIndices::new(ctx, index.view::<i32>(), tokens)?);
        Ok(())
    })?;
    stage.verify(|stage| Array::read(stage.ctx, results[0].view())?.expect(&given, "the indices"))
}

pub fn any_chunk_rows(stage: &mut Stage<'_>, case: Case) -> usize {
    stage.vary(case.rows / 3, |rng| rng.usize(1..case.rows + 3))
}

/// Adds to a random choice of tokens in a random order, or to `fixed` under a probe. Rows that must
/// not be read are NaN.
pub fn zip_add(stage: &mut Stage<'_>, case: Case, chunk_rows: usize, fixed: Vec<i64>) -> Outcome {
    let [from, to] = case.types;
    let acc = chunks(&stage.draw(to, case.shape(), rough), chunk_rows);
    let index = stage.vary(fixed, |rng| {
        let mut index = Vec::from_iter((0..case.rows as i64).chain([-1; 2]));
        rng.shuffle(&mut index);
        index.truncate(rng.usize(..4 * index.len()));
        index
    });
    let y = stage.draw(from, [index.len(), case.cols], |rng, _, shape| {
        let mut y = rough(rng, from, shape).resized(index.len() + 1);
        for r in (0..index.len()).filter(|&r| index[r] < 0) {
            y.bits[r] = y.bits[index.len()].clone();
        }
        y
    });
    let added = index.iter().filter(|&&token| token >= 0).count();
    stage.least_bytes(added * (case.cols * (from.size() + 2 * to.size()) + 4));
    let given = Array::column(stage.vary(I32, random::index_type), &index);
    let found = stage.zip_add(&acc, Index::Given(&given), &y)?;
    stage.verify(|_| {
        let wanted = Reference.zip_add(&acc, Index::Given(&given), &y)?;
        let name = |c| format!("chunk {c} of {chunk_rows} rows");
        (0..acc.len()).try_for_each(|c| found[c].expect(&wanted[c], &name(c)))
    })
}

fn zip_add_benchmarks(bench: &mut Bench<'_>) -> Outcome {
    let sizes = bench.sizes;
    let tokens = sizes.rows / 2;
    let index = choices([1, 3 * tokens / 4], tokens, false);
    for (types @ [from, to], reach) in [([BF16, F32], AllModels), ([BF16, BF16], FirstModel)] {
        let peer = json!({
            "op": "zip_add", "index": index, "tokens": tokens, "hidden": sizes.hidden,
            "source": from.name(), "to": to.name()
        });
        let benchmark =
            Benchmark::bulk(format!("tokens_zip_unique_add_subbatch/{from} to {to}"), peer);
        bench.run(
            benchmark.reach(reach),
            Case { rows: tokens, ..bench.case(types) },
            |stage, case| zip_add(stage, case, sizes.subbatch_rows, index.clone()),
        )?;
    }
    Ok(())
}

pub fn merge(stage: &mut Stage<'_>, case: Case, chunk_rows: usize) -> Outcome {
    let [from, to] = case.types;
    let chunks = chunks(&stage.draw(from, case.shape(), noise), chunk_rows);
    stage.least_bytes(case.rows * case.cols * (from.size() + to.size()));
    let out = stage.merge(&chunks, to)?;
    stage.verify(|_| out.expect(&Reference.merge(&chunks, to)?, &format!("chunks of {chunk_rows}")))
}

fn merge_benchmarks(bench: &mut Bench<'_>) -> Outcome {
    let sizes = bench.sizes;
    let tokens = sizes.rows / 2;
    for (types @ [from, to], reach) in [([F32, BF16], AllModels), ([F32, F32], FirstModel)] {
        let peer = json!({
            "op": "merge", "tokens": tokens, "hidden": sizes.hidden, "chunk": sizes.subbatch_rows,
            "source": from.name(), "to": to.name()
        });
        let benchmark = Benchmark::bulk(format!("merge_subbatch_cast/{from} to {to}"), peer);
        bench.run(
            benchmark.reach(reach),
            Case { rows: tokens, ..bench.case(types) },
            |stage, case| merge(stage, case, sizes.subbatch_rows),
        )?;
    }
    Ok(())
}
