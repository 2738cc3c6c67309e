//! Runs each kind of GEMM in every tiling, from few rows for each expert to many, and makes the table
//! of winners that the crate is built with.

use std::path::Path;

use anyhow::{Context as _, Result};
use fused_moe::ops::{self, DgradOptions, Groups, WgradOptions};
use fused_moe::{
    Block, Context, DType, F8E4M3, GemmBackend, Matrix, PackedCodes, PackedFormat, PackedWeights,
    Quantized, Recipe, Scheme, View, bf16,
};

use crate::common::probe::Call;
use crate::harness::Mode;
use crate::stopwatch::Stopwatch;
use crate::sweep::{medians, winner};

const OLD_TABLE: &str = include_str!("../../src/ops/gemm/cuda/winners.csv");
const GEMMS: [&str; 7] = [
    "bf16 forward",
    "bf16 dgrad",
    "bf16 wgrad",
    "fp8 forward",
    "fp8 wgrad",
    "packed forward",
    "packed dgrad",
];
/// For each expert. A winner holds from halfway to the number before.
const ROWS: [usize; 8] = [1, 8, 16, 32, 64, 128, 256, 1024];
/// The experts, N and K of gpt-oss's, Qwen3-30B's and Granite's GEMMs. Their times are averaged as ratios.
const SHAPES: [[usize; 3]; 3] = [[32, 5760, 2944], [128, 2048, 768], [32, 1024, 1024]];

/// Prints the times, and writes the whole table to `path`. Untimed, the winners stay as they were.
pub fn run(ctx: &Context, is_timed: bool, path: Option<&Path>) -> Result<()> {
    if ctx.gemm_backend() == Some(GemmBackend::Cublas) {
        println!("\ncuBLAS has no tilings to sweep.");
        return Ok(());
    }
    let gpu = ctx.gemm_winners_key().context("the sweep needs a GPU")?;
    let names = Vec::from_iter((0..).map_while(|number| ctx.set_gemm_tiling(Some(number))));
    let mut stopwatch = is_timed.then(|| Stopwatch::new(ctx, Mode::Measure)).transpose()?;
    let (shapes, all_rows) =
        if is_timed { (&SHAPES[..], &ROWS[..]) } else { (&[[2, 128, 128]][..], &ROWS[..2]) };
    let operands =
        shapes.iter().map(|&shape| Operands::new(ctx, shape, all_rows[all_rows.len() - 1]));
    let mut operands = operands.collect::<Result<Vec<_>>>()?;

    println!("\nTilings on sm_{gpu}, as times over that of {}\n", names[0]);
    println!("| GEMM | Rows | {} | Winner |", names[1..].join(" | "));
    println!("|---|--:|{}---|", "--:|".repeat(names.len() - 1));
    let mut lines = Vec::new();
    for gemm in GEMMS {
        let mut last = None;
        for (place, &rows) in all_rows.iter().enumerate() {
            let mut ratios = vec![1.0; names.len()];
            for operands in &mut operands {
                let choose = |number| ctx.set_gemm_tiling(Some(number));
                let times = operands.with_call(ctx, gemm, rows, |call| {
                    medians(ctx, stopwatch.as_mut(), choose, call)
                })?;
                for (ratio, time) in ratios.iter_mut().zip(&times) {
                    *ratio *= (time / times[0]).powf(1.0 / shapes.len() as f64);
                }
            }
            let (cells, best) = winner(&ratios);
            let verdict =
                if is_timed { format!("{cells} | {}", names[best]) } else { "not timed".into() };
            println!("| {gemm} | {rows} | {verdict} |");
            if last.replace(best) != Some(best) {
                let from_rows =
                    place.checked_sub(1).map_or(0, |before| (all_rows[before] + rows) / 2);
                lines.push(format!("{gpu},{gemm},{from_rows},{}", names[best]));
            }
        }
    }
    println!("\nSwept {} kinds of GEMM in {} tilings.", GEMMS.len(), names.len());

    let Some(path) = path else { return Ok(()) };
    let kept = OLD_TABLE.lines().filter(|line| !is_timed || !line.starts_with(&format!("{gpu},")));
    let renewed = lines.iter().map(String::as_str).filter(|_| is_timed);
    Ok(std::fs::write(path, String::from_iter(kept.chain(renewed).flat_map(|line| [line, "\n"])))?)
}

/// All that the GEMMs of one shape read and write.
struct Operands {
    experts: usize,
    x: Matrix<bf16>,
    y: Matrix<bf16>,
    dx: Matrix<bf16>,
    weights: Matrix<bf16>,
    dweights: Matrix<f32>,
    weights_fp8: Quantized<F8E4M3>,
    packed: PackedWeights,
}

/// Zeros would draw less power, and so run at a higher clock.
fn noise(ctx: &Context, [rows, cols]: [usize; 2]) -> Result<Matrix<bf16>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let pattern = Vec::from_iter((0..100_003).map(|_| bf16::from_f32(rng.f32() - 0.5)));
    let values = Vec::from_iter(pattern.into_iter().cycle().take(rows * cols));
    Ok(Matrix::from_slice(ctx, &values, [rows, cols])?)
}

fn quantized(ctx: &Context, x: View<'_, bf16>, scheme: Scheme) -> Result<Quantized<F8E4M3>> {
    let mut codes = Quantized::zeros(ctx, x.shape(), scheme)?;
    ops::quantize(ctx, x, &mut codes, Default::default())?;
    Ok(codes)
}

impl Operands {
    fn new(ctx: &Context, [experts, n, k]: [usize; 3], most_rows: usize) -> Result<Self> {
        let weights = noise(ctx, [experts * n, k])?;
        let blocks = Scheme::new(Block::B128x128, Recipe::PaddlePow2).stacked(experts);
        let mxfp4 = PackedFormat {
            codes: PackedCodes::E2m1,
            scales: DType::F8E8M0,
            group: 32,
            has_row_scales: false,
        };
        let mut packed = PackedWeights::zeros(ctx, mxfp4, experts, [n, k])?;
        ctx.copy(weights.view().reinterpret::<u8>()?.slice_cols(..k / 2)?, packed.codes_mut())?;
        let scales = packed.scales_mut().reinterpret::<u8>()?;
        ctx.copy(View::new(&vec![124; experts * n * k / 32], scales.shape())?, scales)?;
        Ok(Self {
            experts,
            x: noise(ctx, [experts * most_rows, k])?,
            y: noise(ctx, [experts * most_rows, n])?,
            dx: Matrix::zeros(ctx, [experts * most_rows, k])?,
            dweights: Matrix::zeros(ctx, weights.shape())?,
            weights_fp8: quantized(ctx, weights.view(), blocks)?,
            weights,
            packed,
        })
    }

    /// Lends `time` one of the [`GEMMS`], with so many rows for each expert.
    fn with_call<R>(
        &mut self,
        ctx: &Context,
        gemm: &str,
        rows: usize,
        time: impl FnOnce(&mut Call<'_>) -> Result<R>,
    ) -> Result<R> {
        let offsets = Vec::from_iter((0..=self.experts).map(|expert| (expert * rows) as i32));
        let offsets = Matrix::from_slice(ctx, &offsets, [offsets.len(), 1])?;
        let groups = Groups::from_offsets(&offsets);
        let x = self.x.view().slice_rows(..self.experts * rows)?;
        let mut y = self.y.view_mut().slice_rows(..x.rows())?;
        let mut dx = self.dx.view_mut().slice_rows(..x.rows())?;
        let x_fp8 = quantized(ctx, x, Scheme::new(Block::B1x128, Recipe::PaddlePow2))?;
        let Self { weights, dweights, weights_fp8, packed, .. } = self;
        let dgrad = DgradOptions::default;
        let adding = WgradOptions::default().accumulate();
        time(&mut || match gemm {
            "bf16 forward" => {
                ops::grouped_gemm(ctx, x, &*weights, groups, &mut y, Default::default())
            }
            "fp8 forward" => {
                ops::grouped_gemm(ctx, &x_fp8, &*weights_fp8, groups, &mut y, Default::default())
            }
            "packed forward" => {
                ops::grouped_gemm(ctx, x, &*packed, groups, &mut y, Default::default())
            }
            "bf16 dgrad" => ops::grouped_gemm_dgrad(ctx, &y, &*weights, groups, &mut dx, dgrad()),
            "packed dgrad" => ops::grouped_gemm_dgrad(ctx, &y, &*packed, groups, &mut dx, dgrad()),
            "bf16 wgrad" => ops::grouped_gemm_wgrad(ctx, &y, x, groups, &mut *dweights, adding),
            "fp8 wgrad" => {
                ops::grouped_gemm_wgrad(ctx, &y, x, groups, &mut *dweights, adding.fp8())
            }
            _ => unreachable!("{gemm} is not one of the GEMMs"),
        })
    }
}
