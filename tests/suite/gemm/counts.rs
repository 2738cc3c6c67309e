//! What the six GEMMs of a layer ask of an H100. Real shapes are too large to simulate, so a model
//! of the tiles gives their counts, and the simulator holds the model to the kernels on a small one.
//! `FUSED_MOE_TEST_VERBOSE=1` prints the table of src/ops/gemm/kernels.md.

use fused_moe::ops::PlanOptions;
use fused_moe::ops::{self, Activation, ActivationGrad, DgradOptions, GemmOptions, WgradOptions};
use fused_moe::{Context, Matrix, bf16};

use crate::common::{Outcome, Sim, setting, tests};

tests! {
    sim: the_model_is_what_the_kernels_do;
    no_device: real_shapes_keep_the_tensor_cores_busy, real_shapes_of_few_tokens_are_bound_by_memory;
}

const MULTIPROCESSORS: usize = 132;
/// Of one multiprocessor in bf16.
const FLOP_PER_CYCLE: f64 = 4096.0;
/// What the GPU does in the time that its memory moves a byte.
const FLOP_PER_BYTE: f64 = 295.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Counts {
    flop: u64,
    busiest_block_flop: u64,
    /// By TMA and `cp.async`, from L2.
    loaded_bytes: u64,
    wgmma_shared_bytes: u64,
}

/// The rows, columns and terms of a tile that exist.
type Tile = [usize; 3];

/// A tile, and whether it has an operand in common with the one before it.
type ScheduledTile = (Tile, bool);

/// The tiles of one group, in the scheduler's order. Bands cross the rows, or else the columns.
fn tiles([m, n, k]: Tile, crosses_rows: bool) -> Vec<ScheduledTile> {
    let cut = |size: usize, by| Vec::from_iter((0..size).step_by(by).map(|at| (size - at).min(by)));
    let [down, across] = [cut(m, 128), cut(n, 256)];
    let [mut rest, along] = if crosses_rows { [&down[..], &across] } else { [&across[..], &down] };
    let mut tiles = Vec::new();
    while !rest.is_empty() {
        let band;
        (band, rest) = rest.split_at(if rest.len() < 24 { rest.len() } else { 16 });
        for &kept in along {
            for (at, &crossed) in band.iter().enumerate() {
                let tile = if crosses_rows { [crossed, kept, k] } else { [kept, crossed, k] };
                tiles.push((tile, at > 0));
            }
        }
    }
    tiles
}

/// Which operand of a GEMM is gathered, if any.
#[derive(Clone, Copy, PartialEq)]
enum Gather {
    None,
    RowsOfA,
    TermsOfA,
    TermsOfB,
}

/// The sizes of each group of each GEMM.
fn gemms(counts: &[usize], hidden: usize, inner: usize) -> [(Vec<Tile>, Gather); 6] {
    let each = |sizes: &dyn Fn(usize) -> Tile| {
        Vec::from_iter(counts.iter().filter(|&&rows| rows > 0).map(|&rows| sizes(rows)))
    };
    [
        (each(&|rows| [rows, 2 * inner, hidden]), Gather::RowsOfA),
        (each(&|rows| [rows, hidden, inner]), Gather::None),
        (each(&|rows| [rows, inner, hidden]), Gather::RowsOfA),
        (each(&|rows| [rows, hidden, 2 * inner]), Gather::None),
        (each(&|rows| [2 * inner, hidden, rows]), Gather::TermsOfB),
        (each(&|rows| [hidden, inner, rows]), Gather::TermsOfA),
    ]
}

/// H and I are multiples of 256, and the dense matrices have rows to spare.
fn model(counts: &[usize], hidden: usize, inner: usize) -> Counts {
    let mut total = Counts::default();
    for (groups, gather) in gemms(counts, hidden, inner) {
        let mut blocks = [0; MULTIPROCESSORS];
        let shares_b = gather != Gather::TermsOfB;
        let tiles = groups.into_iter().flat_map(|group| tiles(group, shares_b));
        for (number, ([rows, cols, k], follows)) in tiles.enumerate() {
            let (issued_rows, issued_k) = (rows.next_multiple_of(64), k.next_multiple_of(64));
            blocks[number % MULTIPROCESSORS] += (2 * issued_rows * 256 * issued_k) as u64;
            let loaded_rows = if gather == Gather::RowsOfA { rows } else { issued_rows };
            total.loaded_bytes += (2 * (loaded_rows + cols) * k) as u64;
            // A cluster loads what its tiles have in common once, but for a ragged last step.
            if follows && number % 2 == 1 {
                let shared = if shares_b { cols } else { rows };
                total.loaded_bytes -= (2 * shared * (k / 64 * 64)) as u64;
            }
            total.wgmma_shared_bytes += (issued_rows / 64 * 2 * (64 + 256) * issued_k) as u64;
        }
        total.flop += blocks.iter().sum::<u64>();
        total.busiest_block_flop += blocks.into_iter().max().unwrap_or(0);
    }
    total
}

fn the_model_is_what_the_kernels_do(ctx: &Context, sim: &Sim) -> Outcome {
    let (counts, hidden, inner) = ([200, 0, 3, 70], 512, 256);
    let ids = Vec::from_iter(counts.iter().enumerate().flat_map(|(e, &n)| vec![e as i32; n]));
    let (tokens, rows, experts) = (ids.len(), ids.len() + 64, counts.len());
    let ids = Matrix::from_slice(ctx, &ids, [tokens, 1])?;
    let plan = &ops::plan(ctx, &ids, PlanOptions::new(experts))?;
    let zeros = |shape| Matrix::<bf16>::zeros(ctx, shape);
    let (x, gate_up, down) = (
        zeros([tokens, hidden])?,
        zeros([experts * 2 * inner, hidden])?,
        zeros([experts * hidden, inner])?,
    );
    let (mut z, mut a, mut y) =
        (zeros([rows, 2 * inner])?, zeros([rows, inner])?, zeros([rows, hidden])?);
    let (mut dgate_up, mut ddown) =
        (Matrix::zeros(ctx, gate_up.shape())?, Matrix::zeros(ctx, down.shape())?);
    let swiglu = Activation::swiglu();
    // The first GEMM on a GPU also tries the kernels.
    ops::grouped_gemm(ctx, &a, &down, plan, &mut y, GemmOptions::default())?;

    sim.take_counters();
    ops::grouped_gemm(
        ctx,
        &x,
        &gate_up,
        plan,
        &mut a,
        GemmOptions::default().gather().activation(swiglu),
    )?;
    ops::grouped_gemm(ctx, &a, &down, plan, &mut y, GemmOptions::default())?;
    let options = DgradOptions::default().gather().activation(ActivationGrad::in_place(swiglu));
    ops::grouped_gemm_dgrad(ctx, &x, &down, plan, &mut z, options)?;
    ops::grouped_gemm_dgrad(ctx, &z, &gate_up, plan, &mut y, DgradOptions::default())?;
    let adding = WgradOptions::default().accumulate();
    ops::grouped_gemm_wgrad(ctx, &z, &x, plan, &mut dgate_up, adding.gather_x())?;
    ops::grouped_gemm_wgrad(ctx, &x, &a, plan, &mut ddown, adding.gather_dout())?;
    let counted = sim.take_counters();
    let found = Counts {
        flop: counted.tensor.flop,
        busiest_block_flop: counted.tensor.busiest_block_flop,
        loaded_bytes: counted.tensor.tma_bytes_loaded + counted.tensor.cp_async_bytes,
        wgmma_shared_bytes: counted.tensor.wgmma_shared_bytes,
    };
    assert_eq!(found, model(&counts, hidden, inner));
    // Epilogues write whole sectors.
    assert_eq!(counted.bytes_stored, 32 * counted.sectors_stored);
    Ok(())
}

/// How many tokens choose each expert. With `skewed`, an expert's chance falls as 1 / (its number + 1).
fn routing(tokens: usize, experts: usize, topk: usize, skewed: bool) -> Vec<usize> {
    let (mut rng, mut counts) = (fastrand::Rng::with_seed(1), vec![0; experts]);
    for _ in 0..tokens {
        let mut chosen = Vec::new();
        while chosen.len() < topk {
            let skewed_draw = ((experts + 1) as f64).powf(rng.f64()) as usize - 1;
            let expert = if skewed { skewed_draw } else { rng.usize(..experts) };
            if !chosen.contains(&expert) {
                chosen.push(expert);
                counts[expert] += 1;
            }
        }
    }
    counts
}

/// Of a step, as ratios.
struct Efficiency {
    useful: f64,
    busiest: f64,
    useful_flop_per_byte: f64,
}

fn efficiency(
    name: &str,
    [tokens, hidden, inner, experts, topk]: [usize; 5],
    skewed: bool,
) -> Efficiency {
    let routing = routing(tokens, experts, topk, skewed);
    let counts = model(&routing, hidden, inner);
    let rows = tokens * topk;
    let useful_flop = (18 * rows * hidden * inner) as f64;
    let cycles = counts.flop as f64 / FLOP_PER_CYCLE;
    let useful = useful_flop / counts.flop as f64;
    let busiest = (counts.busiest_block_flop * MULTIPROCESSORS as u64) as f64 / counts.flop as f64;
    // Each GEMM reads its operands once and writes its outputs; wgrad also reads the old ones.
    let weights = 3 * routing.iter().filter(|&&rows| rows > 0).count() * hidden * inner;
    let distinct = 2 * (4 * tokens * hidden + rows * (2 * hidden + 14 * inner) + 6 * weights);
    let useful_flop_per_byte = useful_flop / distinct as f64;
    if setting("FUSED_MOE_TEST_VERBOSE").is_some() {
        println!(
            "| {name}, {} | {:.1}% | {busiest:.2} | {:.0} | {:.0} | {useful_flop_per_byte:.1} |",
            if skewed { "skewed" } else { "even" },
            100.0 * useful,
            counts.loaded_bytes as f64 / cycles,
            counts.wgmma_shared_bytes as f64 / cycles,
        );
    }
    Efficiency { useful, busiest, useful_flop_per_byte }
}

fn real_shapes_keep_the_tensor_cores_busy() -> Outcome {
    for (name, shape) in
        [("Coarse", [32768, 4096, 1024, 64, 4]), ("Fine", [24576, 1536, 256, 128, 8])]
    {
        for skewed in [false, true] {
            let Efficiency { useful, busiest, .. } = efficiency(name, shape, skewed);
            let most_busy = if skewed { 1.4 } else { 1.05 };
            assert!(useful > 0.97 && busiest < most_busy, "{name}: {useful}, {busiest}");
        }
    }
    Ok(())
}

/// Their tiles are mostly padding, but even the busiest multiprocessor must wait for memory.
fn real_shapes_of_few_tokens_are_bound_by_memory() -> Outcome {
    for tokens in [1, 16, 512] {
        let name = format!("Qwen3-30B, {tokens} tokens");
        let found = efficiency(&name, [tokens, 2048, 768, 128, 8], false);
        let paid_flop_per_byte = found.useful_flop_per_byte / found.useful * found.busiest;
        assert!(paid_flop_per_byte < FLOP_PER_BYTE / 2.0, "{name}: {paid_flop_per_byte}");
    }
    Ok(())
}
