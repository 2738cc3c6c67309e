//! `unzip`, `zip`, their gradients, `move_probs`, `multihot` and `rowmap`.

use fastrand::Rng;
use fused_moe::DType::{self, BF16, F8E4M3, F32};
use fused_moe::ops::ZipOrder;
use serde_json::{Value, json};

use super::TOO_MANY_SLOTS;
use crate::common::ops::{
    Backward, Dense, Form, Fp8, Ops, Quantizing, Reference, Routing, Rows, Stack,
};
use crate::common::{Array, Outcome, Stage, tolerance};
use crate::table::Op;
use crate::table::bench::Reach::{AllRoutings, FirstModel};
use crate::table::bench::{self, Bench, Benchmark};
use crate::table::cases::{Case, FLOATS};
use crate::table::fp8::{self, ROWS};
use crate::table::models::Sizes;
use crate::table::random::{self, floats, noise, signed};
use crate::table::traffic::{Job, Limits};

pub fn rows() -> Vec<Op> {
    use Selection::{All, OneExpert, Range};
    let zip_row = |name, run| Op::new(name, run).any_rows("y").no_benchmark();
    vec![
        Op::new("unzip", |stage, case| unzip(stage, case, All))
            .any_rows("out")
            .bulk_in_forms("unzip", unzip_traffic)
            .benchmarks(unzip_benchmarks),
        Op::new("unzip/range", |stage, case| unzip(stage, case, Range)).no_benchmark(),
        Op::new("unzip/one expert", |stage, case| unzip(stage, case, OneExpert)).no_benchmark(),
        Op::new("unzip/e4m3", |stage, case| unzip_fp8(stage, case, All, ROWS))
            .any_rows("out")
            .bulk_in_forms("unzip_scales", unzip_scales_traffic)
            .no_benchmark(),
        Op::new("unzip/e4m3, range", |stage, case| unzip_fp8(stage, case, Range, ROWS))
            .no_benchmark(),
        Op::new("unzip/e4m3, one expert", |stage, case| unzip_fp8(stage, case, OneExpert, ROWS))
            .no_benchmark(),
        zip_row("zip", |stage, case| zip(stage, case, false, ZipOrder::Expert))
            .bulk("zip")
            .benchmarks(zip_benchmarks),
        zip_row("zip/weighted", |stage, case| zip(stage, case, true, ZipOrder::Expert)).bulk("zip"),
        zip_row("zip/by slot", |stage, case| zip(stage, case, false, ZipOrder::Slot)),
        zip_row("zip/by slot, weighted", |stage, case| zip(stage, case, true, ZipOrder::Slot)),
        Op::new("unzip_bwd", unzip_bwd).any_rows("dout").bulk("zip").no_benchmark(),
        Op::new("zip_bwd", zip_bwd).any_rows("dy").bulk("zip_bwd").benchmarks(zip_bwd_benchmarks),
        Op::new("zip_bwd/dweights", zip_bwd_with_dweights).bulk("zip_bwd").no_benchmark(),
        Op::new("move_probs/slots to rows", slots_to_rows)
            .small(&["slots_to_rows"], [1, 1])
            .any_rows("out"),
        Op::new("move_probs/rows to slots", rows_to_slots)
            .small(&["rows_to_slots"], [1, 1])
            .any_rows("rows"),
        Op::new("move_probs/slots to dense", |stage, case| routed(stage, case, slots_to_dense))
            .small(&["slots_to_dense"], [1, 1])
            .any_cols("out"),
        Op::new("move_probs/dense to slots", |stage, case| routed(stage, case, dense_to_slots))
            .small(&["dense_to_slots"], [1, 1])
            .any_cols("dense"),
        Op::new("multihot", |stage, case| routed(stage, case, multihot))
            .small(&["multihot"], [1, 1])
            .any_cols("ids")
            .any_cols("out")
            .refuses("ids", [3, 33], TOO_MANY_SLOTS)
            .refuses("out", [3, 4097], "`out` has 4097 experts, more than 4096"),
        Op::new("rowmap", |stage, case| routed(stage, case, rowmap)).small(&["rowmap"], [1, 1]),
    ]
}

/// Which rows of the plan to unzip, in the order of [`selections`].
#[derive(Clone, Copy)]
enum Selection {
    All,
    Range,
    OneExpert,
}

/// The whole plan, a range of it, and a range of an expert that may reach past its end.
pub fn selections(rng: &mut Rng, routing: &Routing) -> Vec<Rows> {
    let (rows, spans) = (routing.rows(), routing.spans());
    let range = random::range(rng, routing.capacity.unwrap_or(rows));
    let of_expert = rng.choice(0..spans.len()).map(|expert| {
        let (len, skip) = (spans[expert].len(), rng.usize(..2));
        Rows::OfExpert(expert, skip * rng.usize(..len + 2)..len + 2)
    });
    [Rows::All(rows + rng.usize(..3)), Rows::Range(range)].into_iter().chain(of_expert).collect()
}

/// The rows, if the plan has such, and how many rows are read and written under a probe.
fn select(stage: &mut Stage<'_>, routing: &Routing, selection: Selection) -> Option<(Rows, usize)> {
    if stage.probe.is_none() {
        return Some((selections(&mut stage.rng, routing).get(selection as usize)?.clone(), 0));
    }
    let tables = routing.tables();
    let rows = tables.row_token.len();
    let first_expert = tables.offsets[1] as usize;
    Some(match selection {
        Selection::All => (Rows::All(rows), routing.ids.rows() + rows),
        Selection::Range => (Rows::Range(rows / 2..rows), rows),
        Selection::OneExpert => {
            (Rows::OfExpert(0, 0..first_expert), tables.counts[0] as usize + first_expert)
        }
    })
}

fn unzip(stage: &mut Stage<'_>, case: Case, selection: Selection) -> Outcome {
    let routing = stage.routing(case);
    let x = stage.draw(case.types[0], case.shape(), noise);
    let Some((rows, moved)) = select(stage, &routing, selection) else { return Ok(()) };
    stage.least_bytes(moved * case.cols * x.dtype.size());
    let out = stage.unzip(&x, &routing, &rows)?;
    stage.verify(|_| out.expect_bits(&Reference.unzip(&x, &routing, &rows)?, &format!("{rows:?}")))
}

fn unzip_fp8(stage: &mut Stage<'_>, case: Case, selection: Selection, form: Form) -> Outcome {
    let routing = stage.routing(case);
    let x = stage.vary(Fp8::blank(case.shape(), form, Stack::Single), |rng| Fp8 {
        scales: noise(rng, F32, form.blocks(case.shape())),
        codes: noise(rng, form.dtype, case.shape()),
    });
    let Some((rows, moved)) = select(stage, &routing, selection) else { return Ok(()) };
    stage.least_bytes(form.bytes([moved, case.cols]));
    let out = stage.unzip_to(&x, [form; 2], &routing, &rows)?;
    stage.verify(|_| {
        out.expect_bits(&Reference.unzip_to(&x, [form; 2], &routing, &rows)?, &format!("{rows:?}"))
    })
}

fn unzip_traffic(job: &mut Job<'_>) -> Outcome {
    for (name, selection, routing) in [
        ("unzip", Selection::All, job.routing.clone()),
        ("unzip an expert", Selection::OneExpert, job.one_expert.clone()),
    ] {
        for dtype in [BF16, F32, F8E4M3] {
            let name = format!("{name}, {dtype}");
            job.check_with(&routing, Limits::USUAL, name, job.case([dtype; 2]), |stage, case| {
                match dtype {
                    F8E4M3 => unzip_fp8(stage, case, selection, ROWS),
                    _ => unzip(stage, case, selection),
                }
            })?;
        }
    }
    Ok(())
}

fn unzip_scales_traffic(job: &mut Job<'_>) -> Outcome {
    let routing = job.routing.clone();
    fp8::unzipped_forms(job).into_iter().try_for_each(|form| {
        let name = format!("unzip {}", fp8::name(form));
        job.check_with(
            &routing,
            fp8::scattered(form)[0],
            name,
            job.case([F32; 2]),
            |stage, case| unzip_fp8(stage, case, Selection::All, form),
        )
    })
}

fn peer(bench: &Bench<'_>, op: &str, routing: &Routing, dtype: DType) -> Value {
    let tables = bench.tables(routing);
    json!({ "op": op, "routing": tables, "hidden": bench.sizes.hidden, "dtype": dtype.name() })
}

fn unzip_benchmarks(bench: &mut Bench<'_>) -> Outcome {
    for (dtype, reach) in FLOATS.into_iter().zip([AllRoutings, FirstModel]) {
        let peer = peer(bench, "unzip", &bench.unpadded, dtype);
        let benchmark = Benchmark::bulk(format!("unzip/{dtype}"), peer).routing(&bench.unpadded);
        bench.run(benchmark.reach(reach), bench.case([dtype; 2]), |stage, case| {
            unzip(stage, case, Selection::All)
        })?;
    }
    let benchmark = Benchmark::bulk("unzip/e4m3", peer(bench, "unzip", &bench.padded, F8E4M3));
    bench.run(benchmark, bench.case([F32; 2]), |stage, case| {
        unzip_fp8(stage, case, Selection::All, ROWS)
    })?;

    // The rows of one expert of two. Each is another token.
    let Sizes { rows, hidden, .. } = bench.sizes;
    let tokens = 4 * rows / 3;
    let routing = bench::routing(Sizes { tokens, experts: 2, topk: 1, ..bench.sizes }, 1);
    let index = bench.for_peer(|| routing.tables().row_token[routing.spans()[0].clone()].into());
    let peer = json!({ "op": "unzip_range", "index": index, "tokens": tokens, "hidden": hidden });
    let benchmark = Benchmark::bulk("unzip/bf16, one expert", peer).routing(&routing);
    bench.run(benchmark, Case::of(&routing, hidden, [BF16; 2]), |stage, case| {
        unzip(stage, case, Selection::OneExpert)
    })
}

fn expert_outputs(stage: &mut Stage<'_>, case: Case, routing: &Routing) -> Array {
    stage.draw(case.types[0], [routing.rows(), case.cols], |rng, dtype, _| {
        random::expert_outputs(rng, routing, dtype, case.cols)
    })
}

fn slot_weights(stage: &mut Stage<'_>, routing: &Routing) -> Array {
    stage.draw(F32, routing.ids.shape(), |rng, _, _| random::slot_weights(rng, routing))
}

/// Each slot's row and its index, and each token's sum.
fn zip_bytes(case: Case) -> usize {
    let [from, to] = case.types.map(|dtype| case.cols * dtype.size());
    case.slots() * (from + 4) + case.rows * to
}

fn zip(stage: &mut Stage<'_>, case: Case, weighted: bool, order: ZipOrder) -> Outcome {
    let routing = stage.routing(case);
    let y = expert_outputs(stage, case, &routing);
    let weights = weighted.then(|| slot_weights(stage, &routing));
    let sum =
        |ops: &mut dyn Ops| ops.zip_in_order(&y, &routing, weights.as_ref(), order, case.types[1]);
    stage.least_bytes(zip_bytes(case) + if weighted { 4 * case.slots() } else { 0 });
    let out = sum(stage)?;
    stage.verify(|_| out.expect(&sum(&mut Reference)?, "out"))
}

fn unzip_bwd(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let routing = stage.routing(case);
    let dout = expert_outputs(stage, case, &routing);
    stage.least_bytes(zip_bytes(case));
    let dx = stage.unzip_bwd(&dout, &routing, case.types[1])?;
    stage.verify(|_| dx.expect(&Reference.unzip_bwd(&dout, &routing, case.types[1])?, "dx"))
}

fn zip_benchmarks(bench: &mut Bench<'_>) -> Outcome {
    let sum = |bench: &Bench<'_>, form: &str, dtype, weighted: bool| {
        let mut peer = peer(bench, "zip_rows", &bench.unpadded, dtype);
        peer["weighted"] = weighted.into();
        Benchmark::bulk(form, peer).routing(&bench.unpadded)
    };
    for (form, dtype, weighted, order, reach) in [
        ("zip/bf16", BF16, false, ZipOrder::Expert, FirstModel),
        ("zip/bf16, weighted", BF16, true, ZipOrder::Expert, AllRoutings),
        ("zip/f32, weighted", F32, true, ZipOrder::Expert, FirstModel),
        ("zip/bf16, by slot", BF16, false, ZipOrder::Slot, FirstModel),
    ] {
        let benchmark = sum(bench, form, dtype, weighted).reach(reach);
        bench.run(benchmark, bench.case([dtype; 2]), |stage, case| {
            zip(stage, case, weighted, order)
        })?;
    }
    let benchmark = sum(bench, "unzip_bwd/bf16", BF16, false).reach(AllRoutings);
    bench.run(benchmark, bench.case([BF16; 2]), unzip_bwd)
}

/// `dout`, `dy`, and each slot's index and weight.
fn zip_bwd_bytes(case: Case, rows: usize) -> usize {
    let [from, to] = case.types.map(|dtype| case.cols * dtype.size());
    case.rows * from + rows * to + 8 * case.slots()
}

/// With special values, which `dweights` could not take: a sum of them depends on its order.
fn zip_bwd(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let routing = stage.routing(case);
    let dout = stage.draw(case.types[0], case.shape(), random::rough);
    let y = stage
        .draw(case.types[1], [routing.rows(), case.cols], |_, to, shape| Array::dirty(to, shape));
    let weights = slot_weights(stage, &routing);
    stage.least_bytes(zip_bwd_bytes(case, y.rows()));
    let [dy, dweights] = stage.zip_bwd(&dout, &y, &routing, Some(&weights), false)?;
    stage.verify(|_| {
        dweights.expect_bits(&Array::dirty(F32, routing.ids.shape()), "dweights")?;
        dy.expect(&Reference.zip_bwd(&dout, &y, &routing, Some(&weights), false)?[0], "dy")
    })
}

fn zip_bwd_with_dweights(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let routing = stage.routing(case);
    let rows = routing.rows() + stage.vary(0, |rng| rng.usize(..3));
    let y_and_dweights = case.slots() * (case.cols * case.types[1].size() + 4);
    stage.least_bytes(zip_bwd_bytes(case, rows) + y_and_dweights);
    check_zip_bwd(stage, case, &routing, rows)
}

/// One call, with every output, on buffers of `rows` rows.
pub fn check_zip_bwd(stage: &mut Stage<'_>, case: Case, routing: &Routing, rows: usize) -> Outcome {
    let inputs = zip_bwd_inputs(stage, case, routing, rows);
    let weights = stage.vary(true, |rng| rng.usize(..4) > 0).then(|| slot_weights(stage, routing));
    compare_zip_bwd(stage, &inputs, routing, weights.as_ref()).map(drop)
}

/// `dout`, and a `y` of `rows` rows with NaN wherever no slot has the row. Neighbouring rows of
/// both differ in size by 2²⁰.
pub fn zip_bwd_inputs(
    stage: &mut Stage<'_>,
    case: Case,
    routing: &Routing,
    rows: usize,
) -> [Array; 2] {
    let value = |rng: &mut Rng, r: usize| signed(rng) * [1024.0, 1.0 / 1024.0][r % 2];
    let dout = stage.draw(case.types[0], [routing.ids.rows(), case.cols], |rng, dtype, shape| {
        floats(dtype, shape, |r, _| value(rng, r))
    });
    let y = stage.draw(case.types[1], [rows, case.cols], |rng, dtype, shape| {
        let row_token = routing.tables().row_token;
        floats(dtype, shape, |r, _| match row_token.get(r) {
            Some(0..) => value(rng, r),
            _ => f32::NAN,
        })
    });
    [dout, y]
}

/// Gives `dweights`.
pub fn compare_zip_bwd(
    stage: &mut Stage<'_>,
    [dout, y]: &[Array; 2],
    routing: &Routing,
    weights: Option<&Array>,
) -> Outcome<Array> {
    let [dy, dweights] = stage.zip_bwd(dout, y, routing, weights, true)?;
    stage.verify(|_| {
        let wanted = Reference.zip_bwd(dout, y, routing, weights, true)?;
        let [_, mass] = Reference.zip_bwd(&dout.abs(), &y.abs(), routing, None, true)?;
        dy.expect(&wanted[0], "dy")?;
        let live = routing.rows().min(y.rows());
        dy.expect_bits(&dy.slice(0..live).resized(y.rows()), "rows from M on")?;
        tolerance::sums(&dweights, &wanted[1], &mass, "dweights")
    })?;
    Ok(dweights)
}

fn zip_bwd_benchmarks(bench: &mut Bench<'_>) -> Outcome {
    for (form, dtype, with_dweights, reach) in [
        ("zip_bwd/bf16", BF16, false, FirstModel),
        ("zip_bwd/bf16, dweights", BF16, true, AllRoutings),
        ("zip_bwd/f32, dweights", F32, true, FirstModel),
    ] {
        let mut peer = peer(bench, "zip_bwd", &bench.unpadded, dtype);
        peer["dweights"] = with_dweights.into();
        let benchmark = Benchmark::bulk(form, peer).routing(&bench.unpadded).reach(reach);
        let run = if with_dweights { zip_bwd_with_dweights } else { zip_bwd };
        bench.run(benchmark, bench.case([dtype; 2]), run)?;
    }
    Ok(())
}

fn slots_to_rows(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let routing = stage.routing(case);
    let slots = stage.draw(case.types[0], routing.ids.shape(), noise);
    let len = routing.rows() + stage.vary(0, |rng| rng.usize(..9));
    stage.least_bytes(8 * case.slots() + 4 * len);
    let out = stage.slots_to_rows(&slots, &routing, len)?;
    stage.verify(|_| out.expect_bits(&Reference.slots_to_rows(&slots, &routing, len)?, "out"))
}

/// The rows come whole, in a piece for each expert, and in chunks.
fn rows_to_slots(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let routing = stage.routing(case);
    let len = routing.rows() + stage.vary(0, |rng| rng.usize(..9));
    let rows = stage.draw(case.types[0], [len, 1], noise);
    let fixed = random::chunks(&rows, if stage.with_optional() { len / 2 } else { len } + 1);
    let cuts = stage.vary(vec![fixed], |rng| {
        let per_expert = routing.spans().into_iter().map(|span| rows.slice(span)).collect();
        vec![vec![rows.clone()], per_expert, random::chunks(&rows, len / rng.usize(1..20) + 1)]
    });
    stage.least_bytes(12 * case.slots());
    cuts.iter().try_for_each(|pieces| {
        let out = stage.rows_to_slots(pieces, &routing, rows.dtype)?;
        stage.verify(|_| {
            out.expect_bits(&Reference.rows_to_slots(pieces, &routing, rows.dtype)?, "out")
        })
    })
}

/// Checks an op on `[T, E]` matrices for a routing, with values of the case's type.
pub type DenseCheck = fn(&mut Stage<'_>, Case, &Routing) -> Outcome;

/// Those that read ids, by the names in their errors.
pub const BY_IDS: [(&str, DenseCheck); 3] =
    [("move_probs", slots_to_dense), ("move_probs", dense_to_slots), ("multihot", multihot)];

fn routed(stage: &mut Stage<'_>, case: Case, check: DenseCheck) -> Outcome {
    let routing = stage.routing(case);
    check(stage, case, &routing)
}

fn slots_to_dense(stage: &mut Stage<'_>, case: Case, routing: &Routing) -> Outcome {
    let slots = stage.draw(case.types[0], routing.ids.shape(), noise);
    stage.least_bytes(8 * case.slots() + 4 * case.rows * case.experts);
    let out = stage.slots_to_dense(&slots, routing)?;
    stage.verify(|_| out.expect_bits(&Reference.slots_to_dense(&slots, routing)?, "out"))
}

fn dense_to_slots(stage: &mut Stage<'_>, case: Case, routing: &Routing) -> Outcome {
    let dense = stage.draw(case.types[0], [routing.ids.rows(), routing.experts], noise);
    stage.least_bytes(12 * case.slots());
    let out = stage.dense_to_slots(&dense, routing)?;
    stage.verify(|_| out.expect_bits(&Reference.dense_to_slots(&dense, routing)?, "out"))
}

fn multihot(stage: &mut Stage<'_>, case: Case, routing: &Routing) -> Outcome {
    stage.least_bytes(4 * case.slots() + 4 * case.rows * case.experts);
    let out = stage.multihot(routing)?;
    stage.verify(|_| out.expect_bits(&Reference.multihot(routing)?, "out"))
}

pub fn rowmap(stage: &mut Stage<'_>, case: Case, routing: &Routing) -> Outcome {
    stage.least_bytes(8 * case.slots() + 4 * case.rows * case.experts);
    let out = stage.rowmap(routing)?;
    stage.verify(|_| out.expect_bits(&Reference.rowmap(routing)?, "out"))
}
