//! `quantize`, its stacked, two-way and fused forms, and `dequantize`.

use fused_moe::DType::{self, BF16, F8E5M2, F32, I32};
use fused_moe::ScaleLayout::{ColumnMajor, PackedUe8m0, RowMajor};
use fused_moe::{Block, Recipe};
use serde_json::{Value, json};

use crate::common::ops::{Form, Fp8, Input, Quantizing, Routing, Rows, Stack};
use crate::common::{Array, Outcome, Stage};
use crate::table::Op;
use crate::table::bench::Reach::{AllModels, AllRoutings, FirstModel};
use crate::table::bench::{self, ALIGNMENT, Bench, Benchmark};
use crate::table::cases::{Case, FLOATS};
use crate::table::fp8::{self, COLUMNS, OPERAND, ROWS, TALL, TRANSPOSED, in_formats};
use crate::table::models::Sizes;
use crate::table::traffic::{Job, Limits};

const NARROW_COLUMNS: Form = Form::new(Block::B32x1, Recipe::PaddlePow2);
const TILES: Form = Form::new(Block::B128x128, Recipe::PaddlePow2);
/// Block tiles are slow to simulate, and every greater width is a whole number of their runs.
const WIDEST: usize = 2560;

pub fn rows() -> Vec<Op> {
    let row = |name, run| Op::new(name, run).values_in("fp8::").no_benchmark();
    vec![
        row("quantize", |stage, case| {
            let stops_at_plan = stage.with_optional();
            Quantize { stops_at_plan, ..Quantize::new(F32, ROWS) }.run(stage, case)
        })
        .bulk_in_forms("quantize_rows", rows_traffic)
        .bulk_in_forms("quantize_block_tiles", tiles_traffic)
        .benchmarks(benchmarks),
        row("quantize/from FP8", |stage, case| {
            Quantize::again(ROWS, TRANSPOSED[0]).run(stage, case)
        }),
        row("quantize_stack", |stage, case| {
            Quantize { stack: Stack::List(1), ..Quantize::new(F32, TILES) }.run(stage, case)
        }),
        row("quantize_both", |stage, case| Quantize::both(ROWS, TRANSPOSED[0]).run(stage, case)),
        row("quantize_unzip", |stage, case| quantize_unzip(stage, case, ROWS))
            .any_rows("out")
            .bulk_in_forms("quantize_unzip", unzip_traffic),
        row("dequantize", |stage, case| {
            let routing = stage.with_optional().then(|| stage.routing(case));
            dequantize(stage, case, TILES, routing.as_ref())
        })
        .bulk_in_forms("dequantize_rows", dequantize_rows_traffic)
        .bulk_in_forms("dequantize_block_tiles", dequantize_tiles_traffic),
    ]
}

/// A call of `quantize`, `quantize_stack` or `quantize_both`. A case has the shape of one matrix.
#[derive(Clone, Copy)]
struct Quantize {
    dtype: DType,
    /// The form of an input that is FP8 already.
    from: Option<Form>,
    to: Form,
    and_transposed: Option<Form>,
    stack: Stack,
    stops_at_plan: bool,
}

impl Quantize {
    fn new(dtype: DType, to: Form) -> Self {
        Self {
            dtype,
            from: None,
            to,
            and_transposed: None,
            stack: Stack::Single,
            stops_at_plan: to.grouped,
        }
    }

    fn again(from: Form, to: Form) -> Self {
        Self { from: Some(from), ..Self::new(from.dtype, to) }
    }

    fn both(to: Form, transposed: Form) -> Self {
        Self { and_transposed: Some(transposed), ..Self::new(BF16, to) }
    }

    fn outputs(self) -> impl Iterator<Item = Form> {
        self.and_transposed.into_iter().chain([self.to])
    }

    fn run(self, stage: &mut Stage<'_>, case: Case) -> Outcome {
        let shape = case.shape();
        let read =
            self.from.map_or(case.rows * case.cols * self.dtype.size(), |from| from.bytes(shape));
        let written: usize = self.outputs().map(|form| form.bytes(shape)).sum();
        stage.least_bytes(self.stack.count() * (read + written));

        let x = Array::blank(self.dtype, [self.stack.count() * case.rows, case.cols]);
        let source = self.from.map(|form| (Fp8::blank(shape, form, Stack::Single).scales, form));
        let routing = self.stops_at_plan.then(|| stage.routing(case));
        let input = Input {
            scales: source.as_ref().map(|(scales, form)| (scales, *form)),
            stack: self.stack,
            stop_at: routing.as_ref(),
            ..Input::new(&x)
        };
        match self.and_transposed {
            Some(transposed) => stage.quantize_both(input, [self.to, transposed]).map(drop),
            None => stage.quantize_to(input, self.to).map(drop),
        }
    }

    fn traffic(self, job: &mut Job<'_>, shape: [usize; 2]) -> Outcome {
        self.traffic_with(job, &job.routing.clone(), Limits::USUAL, shape)
    }

    fn traffic_with(
        self,
        job: &mut Job<'_>,
        routing: &Routing,
        limits: Limits,
        shape: [usize; 2],
    ) -> Outcome {
        let stack = if self.stack == Stack::Single { "" } else { "_stack" };
        let from = self.from.map_or(self.dtype.to_string(), fp8::name);
        let to = Vec::from_iter(self.outputs().map(fp8::name)).join(" and ");
        let size = if shape[0] > 1024 { ", large" } else { "" };
        let name = format!("quantize{stack} {from} to {to}{size}");
        let case = job.case([F32; 2]).with_shape(shape);
        job.check_with(routing, limits, name, case, |stage, case| self.run(stage, case))
    }

    fn peer(self, [rows, cols]: [usize; 2]) -> Value {
        let schemes = Vec::from_iter(self.outputs().map(fp8::for_peer));
        let mut peer = json!({
            "op": "quantize", "shape": [self.stack.count() * rows, cols],
            "source": self.dtype.name(), "schemes": schemes
        });
        if let Stack::List(count) = self.stack {
            peer["stack"] = count.into();
        }
        peer
    }

    /// `finish` adds what is not usual for a bulk benchmark.
    fn benchmark(
        self,
        bench: &mut Bench<'_>,
        form: &str,
        shape: [usize; 2],
        finish: impl FnOnce(Benchmark) -> Benchmark,
    ) -> Outcome {
        let benchmark = finish(Benchmark::bulk(form, self.peer(shape)));
        bench.run(benchmark, bench.case([F32; 2]).with_shape(shape), |stage, case| {
            self.run(stage, case)
        })
    }
}

fn quantize_unzip(stage: &mut Stage<'_>, case: Case, form: Form) -> Outcome {
    let routing = stage.routing(case);
    let rows = routing.rows();
    let x = Array::blank(case.types[0], case.shape());
    stage.least_bytes(case.rows * case.cols * x.dtype.size() + form.bytes([rows, case.cols]));
    stage.quantize_unzip(&x, form, &routing, &Rows::All(rows)).map(drop)
}

fn dequantize(stage: &mut Stage<'_>, case: Case, form: Form, stop_at: Option<&Routing>) -> Outcome {
    let to = case.types[1];
    let x = Fp8::blank(case.shape(), form, Stack::Single);
    stage.least_bytes(form.bytes(case.shape()) + case.rows * case.cols * to.size());
    stage.dequantize_from(Input { stop_at, ..Input::of_fp8(&x, form) }, to).map(drop)
}

fn rows_traffic(job: &mut Job<'_>) -> Outcome {
    for cols in job.widths(usize::MAX) {
        for form in in_formats(job, fp8::row_forms()) {
            for from in FLOATS {
                Quantize::new(from, form).traffic(job, [job.tokens.max(16), cols])?;
            }
        }
    }
    Ok(())
}

fn tiles_traffic(job: &mut Job<'_>) -> Outcome {
    let ids = Array::column(I32, &[[0].repeat(100), [2].repeat(128)].concat());
    let few_groups = Routing { ids, experts: 3, alignment: 128, capacity: None };
    let groups = &if job.is_full_size { job.routing.clone() } else { few_groups.into() };
    for cols in job.widths(WIDEST) {
        let short = [job.rows(128), cols];
        let tall = [job.rows(TALL), cols];
        for form in [TILES, COLUMNS, NARROW_COLUMNS] {
            FLOATS
                .into_iter()
                .try_for_each(|from| Quantize::new(from, form).traffic(job, short))?;
        }
        for form in TRANSPOSED {
            Quantize::new(BF16, form).traffic(job, tall)?;
            Quantize::new(BF16, form.grouped()).traffic_with(job, groups, Limits::USUAL, tall)?;
        }
        // At full size, the weights of two experts.
        let weight = if job.is_full_size { job.weight_shape() } else { short };
        for form in [TILES, TILES.transposed()] {
            Quantize { stack: Stack::List(2), ..Quantize::new(BF16, form) }.traffic(job, weight)?;
        }
        for (first, second) in
            [(RowMajor, RowMajor), (RowMajor, ColumnMajor), (ColumnMajor, ColumnMajor)]
        {
            Quantize::both(ROWS.with_layout(first), TRANSPOSED[0].with_layout(second))
                .traffic(job, tall)?;
        }
        for from in in_formats(job, [ROWS, OPERAND]) {
            // The arithmetic alone takes 3 for each of so few bytes. These are the figures reached.
            let instructions = if from.dtype == COLUMNS.dtype { 5.6 } else { 6.4 };
            let limits = Limits { instructions, ..Limits::USUAL };
            Quantize::again(from, TRANSPOSED[1]).traffic_with(job, groups, limits, short)?;
        }
    }
    if !job.is_first() {
        return Ok(());
    }
    let requantized = [
        // A run of tiles can share the sectors of the source's scales or the result's, not both.
        (TRANSPOSED[0], [1024, 1024], Limits { traffic: 1.16, used: 0.86, instructions: 5.25 }),
        // Only the transposed form has code of its own.
        (COLUMNS, [128, 2048], Limits { instructions: 6.6, ..Limits::USUAL }),
        // Enough tiles for long runs.
        (TRANSPOSED[1], [2176, 4096], Limits { instructions: 5.05, ..Limits::USUAL }),
    ];
    requantized.into_iter().try_for_each(|(to, [rows, cols], limits)| {
        Quantize::again(ROWS, to).traffic_with(job, groups, limits, [job.rows(rows), cols])
    })
}

fn unzip_traffic(job: &mut Job<'_>) -> Outcome {
    let routing = job.routing.clone();
    for form in in_formats(job, fp8::unzipped_forms(job)) {
        for from in FLOATS {
            let name = format!("quantize_unzip {from} to {}", fp8::name(form));
            let limits = fp8::scattered(form)[1];
            job.check_with(&routing, limits, name, job.case([from; 2]), |stage, case| {
                quantize_unzip(stage, case, form)
            })?;
        }
    }
    Ok(())
}

fn dequantize_traffic(job: &mut Job<'_>, form: Form, shape: [usize; 2]) -> Outcome {
    FLOATS.into_iter().try_for_each(|to| {
        let name = format!("dequantize {} to {to}", fp8::name(form));
        job.check(name, job.case([to; 2]).with_shape(shape), |stage, case| {
            dequantize(stage, case, form, None)
        })
    })
}

fn dequantize_rows_traffic(job: &mut Job<'_>) -> Outcome {
    for cols in job.widths(usize::MAX) {
        for form in in_formats(job, fp8::row_forms()) {
            dequantize_traffic(job, form, [job.tokens.max(16), cols])?;
        }
    }
    let rows = job.tokens.max(128);
    job.widths(WIDEST).into_iter().try_for_each(|cols| dequantize_traffic(job, TILES, [rows, cols]))
}

fn dequantize_tiles_traffic(job: &mut Job<'_>) -> Outcome {
    for cols in job.widths(WIDEST) {
        for form in in_formats(job, [COLUMNS, NARROW_COLUMNS]) {
            dequantize_traffic(job, form, [job.rows(128), cols])?;
        }
    }
    Ok(())
}

fn benchmarks(bench: &mut Bench<'_>) -> Outcome {
    let sizes @ Sizes { rows, hidden, inner, .. } = bench.sizes;
    let shape = [rows, hidden];
    let weights = Form::new(Block::B128x128, Recipe::Paddle);
    let mx = Form::new(Block::B1x32, Recipe::Mx).with_layout(PackedUe8m0);
    for (name, dtype, form, reach) in [
        ("bf16, 1x128", BF16, ROWS, AllModels),
        ("f32, 1x128", F32, ROWS, FirstModel),
        ("bf16, 1x128, e5m2, by column", BF16, Form { dtype: F8E5M2, ..OPERAND }, FirstModel),
        ("bf16, 1x32, packed", BF16, mx, FirstModel),
        ("bf16, 128x1", BF16, Form::new(Block::B128x1, Recipe::DeepSeek), FirstModel),
        ("bf16, 128x128", BF16, weights, FirstModel),
    ] {
        Quantize::new(dtype, form)
            .benchmark(bench, &format!("quantize/{name}"), shape, |b| b.reach(reach))?;
        let peer = json!({
            "op": "dequantize", "shape": shape, "scheme": fp8::for_peer(form), "to": dtype.name()
        });
        let benchmark = Benchmark::bulk(format!("dequantize/{name}"), peer).reach(reach);
        bench.run(benchmark, bench.case([dtype; 2]).with_shape(shape), |stage, case| {
            dequantize(stage, case, form, None)
        })?;
    }

    let transposed = TRANSPOSED[1];
    Quantize::new(BF16, transposed).benchmark(bench, "quantize/bf16, transposed", shape, |b| b)?;
    Quantize::again(ROWS, transposed).benchmark(
        bench,
        "quantize/e4m3, transposed",
        shape,
        Benchmark::fused,
    )?;
    Quantize::both(OPERAND, transposed)
        .benchmark(bench, "quantize_both/bf16", shape, |b| b.fused().reach(AllModels))?;

    // The weights of some experts.
    let stack = Stack::List(rows.div_ceil(inner));
    let stacked = Quantize { stack, ..Quantize::new(BF16, weights.transposed()) };
    stacked.benchmark(bench, "quantize_stack/bf16, transposed", [inner, hidden], |b| {
        b.reach(AllModels)
    })?;

    // PyTorch transposes all rows at once, which is easier than a matrix for each expert.
    let groups =
        bench::routing(Sizes { tokens: rows / sizes.topk, experts: 16, ..sizes }, ALIGNMENT);
    let grouped = Quantize::new(BF16, transposed.grouped());
    grouped.benchmark(bench, "quantize/bf16, in groups", [groups.rows(), hidden], |b| {
        b.routing(&groups)
    })?;

    let tables = bench.tables(&bench.padded);
    let peer = json!({ "op": "quantize_unzip", "routing": tables, "hidden": hidden });
    let benchmark = Benchmark::bulk("quantize_unzip/bf16", peer).fused().reach(AllRoutings);
    bench.run(benchmark, bench.case([BF16; 2]), |stage, case| quantize_unzip(stage, case, ROWS))
}
