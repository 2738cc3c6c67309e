//! What a load refuses, and its options.

use fused_moe::ErrorKind::{Argument, Damaged, Mismatch};
use fused_moe::checkpoint::{Checkpoint, ConvertOptions, Format, LoadOptions, convert};
use fused_moe::comm::{Communicator, ThreadComm};
use fused_moe::shard::{NameTable, Piece, Reduction, Share, StateDict, reshard};
use fused_moe::{Context, Matrix, View, ViewMut, bf16};
use half::f16;

use super::job::{EXPERTS, Job, NORM, add, file_with, flip, load, saved};
use crate::common::ranks::on_ranks;
use crate::common::{Outcome, Sim, expect_error, tests};

tests! {
    every_device: casts_only_when_asked;
    cpu: lists_every_misfit_and_writes_nothing, takes_subsets_and_optional_keys,
        says_when_experts_are_stacked_on_one_side, a_missing_file_stops_every_rank_before_any_writes,
        reads_only_the_blocks_that_it_needs, ranks_must_open_the_same_checkpoint,
        follows_generated_names, rebuilds_parameters_from_masters, fills_tied_weights,
        refuses_what_cannot_be_filled, resharding_proves_as_much,
        ranks_complete_each_others_tables_of_names;
    sim: stages_for_a_gpu_in_one_buffer;
}

fn plain() -> LoadOptions {
    LoadOptions::default()
}

fn job(ranks: usize, width: usize) -> Outcome<(tempfile::TempDir, Checkpoint)> {
    let folder = tempfile::tempdir()?;
    Job::save(folder.path(), 1, ranks, width)?;
    let checkpoint = Checkpoint::open(&folder)?;
    Ok((folder, checkpoint))
}

fn lists_every_misfit_and_writes_nothing(ctx: &Context) -> Outcome {
    let mut data = [[1i32; 6]; 5];
    let mut state = StateDict::new();
    for (key, data) in
        ["good", "layers.3.attn.weight", "turned", "typed", "extra"].iter().zip(&mut data)
    {
        add(&mut state, key, &[2, 3], data)?;
    }
    let (_folder, checkpoint) = saved(ctx, &state)?;
    on_ranks(ctx, 3, |ctx, comm| {
        let mut good = [0; 6];
        let mut other = [0; 6];
        let mut floats = [0f32; 6];
        let mut state = StateDict::new();
        add(&mut state, "good", &[2, 3], &mut good)?;
        match comm.rank() {
            0 => add(&mut state, "layers.3.attention.weight", &[2, 3], &mut other)?,
            1 => add(&mut state, "turned", &[3, 2], &mut other)?,
            _ => add(&mut state, "typed", &[2, 3], &mut floats)?,
        }
        let texts = [
            "missing (1):\n    \"layers.3.attention.weight\", did you mean \"layers.3.attn.weight\"?",
            "mismatched (2):",
            "\"turned\": stored as i32 [2, 3], wanted as i32 [3, 2]",
            "\"typed\": stored as i32 [2, 3], wanted as f32 [2, 3]",
            "(2):\n    \"extra\"\n    \"layers.3.attn.weight\"",
        ];
        expect_error(checkpoint.load(ctx, comm, &mut state, &plain().cast()), Mismatch, &texts)?;
        assert_eq!([good, other], [[0; 6]; 2]);
        Ok(())
    })?;
    Ok(())
}

fn takes_subsets_and_optional_keys(ctx: &Context) -> Outcome {
    let (_folder, checkpoint) = job(2, 4)?;
    let mut norm = [0u32; 3];
    let mut ema = [9u32];
    for (options, text) in
        [(plain().subset(), "missing"), (plain().optional("*.ema_0"), "unexpected")]
    {
        let mut state = StateDict::new();
        add(&mut state, NORM, &[3], &mut norm)?;
        add(&mut state, "w.ema_0", &[1], &mut ema)?;
        expect_error(load(ctx, &checkpoint, &mut state, options), Mismatch, &[text])?;
    }
    for (options, expected) in [(plain().dry_run(), [0; 3]), (plain(), [1; 3])] {
        let mut state = StateDict::new();
        add(&mut state, NORM, &[3], &mut norm)?;
        add(&mut state, "w.ema_0", &[1], &mut ema)?;
        let report = load(ctx, &checkpoint, &mut state, options.subset().optional("*.ema_0"))?;
        assert_eq!([report.unused(), report.untouched()], [[EXPERTS], ["w.ema_0"]]);
        assert_eq!((norm, ema), (expected, [9]));
    }
    Ok(())
}

fn says_when_experts_are_stacked_on_one_side(ctx: &Context) -> Outcome {
    let (_folder, checkpoint) = job(2, 4)?;
    let mut expert = [0u32; 4];
    let mut state = StateDict::new();
    add(&mut state, "layers.0.mlp.experts.1.down_proj.weight", &[1, 4], &mut expert)?;
    expect_error(
        load(ctx, &checkpoint, &mut state, plain().subset()),
        Mismatch,
        &[EXPERTS, "a key per expert"],
    )
}

fn casts_only_when_asked(ctx: &Context) -> Outcome {
    // Ties in bf16, overflow of f16, and f64 that a first rounding to f32 would turn into ties.
    let mut wide = [257f32 / 256.0, 259.0 / 256.0, 70000.0, -0.0];
    let mut double = [1.00390625 + 1e-12, 1.01171875 - 1e-12, 1e300, -1e-300f64];
    let mut state = StateDict::new();
    add(&mut state, "wide", &[4], &mut wide)?;
    add(&mut state, "double", &[4], &mut double)?;
    let (_folder, checkpoint) = saved(ctx, &state)?;
    let mut a = Matrix::<bf16>::zeros(ctx, [1, 4])?;
    let mut b = Matrix::<bf16>::zeros(ctx, [4, 1])?;
    let mut c = Matrix::<f16>::zeros(ctx, [1, 4])?;
    let mut state = StateDict::new();
    state.insert_mut("wide", Piece::whole([4])?, &mut a)?;
    state.insert_mut("double", Piece::whole([4])?, &mut b)?;
    state.insert_mut("wide", Piece::whole([4])?, &mut c)?;
    expect_error(
        load(ctx, &checkpoint, &mut state, plain()),
        Mismatch,
        &["stored as f64 [4], wanted as bf16", "cast"],
    )?;
    let overflow = load(ctx, &checkpoint, &mut state, plain().cast());
    expect_error(overflow, Mismatch, &["would become infinite", "allow_overflow"])?;
    load(ctx, &checkpoint, &mut state, plain().cast().allow_overflow())?;
    assert_eq!(a.view().reinterpret::<u16>()?.to_vec(ctx)?, [0x3F80, 0x3F82, 0x4789, 0x8000]);
    assert_eq!(b.view().reinterpret::<u16>()?.to_vec(ctx)?, [0x3F81, 0x3F81, 0x7F80, 0x8000]);
    assert_eq!(c.view().reinterpret::<u16>()?.to_vec(ctx)?, [0x3C04, 0x3C0C, 0x7C00, 0x8000]);
    Ok(())
}

fn a_missing_file_stops_every_rank_before_any_writes(ctx: &Context) -> Outcome {
    let (folder, checkpoint) = job(3, 4)?;
    std::fs::remove_file(file_with(folder.path(), "rank-00002")?)?;
    on_ranks(ctx, 3, |ctx, comm| {
        let mut expert = [0u32; 4];
        let mut state = StateDict::new();
        state.insert_mut(
            EXPERTS,
            Piece::new([3, 1, 4], [comm.rank(), 0, 0], [1, 1, 4])?,
            ViewMut::new(&mut expert, [1, 4])?,
        )?;
        expect_error(
            checkpoint.load(ctx, comm, &mut state, &plain().subset()),
            Damaged,
            &["rank-00002", "is missing"],
        )?;
        assert_eq!(expert, [0; 4]);
        Ok(())
    })?;
    Ok(())
}

/// A block that is read is checked, so damage shows which ones are.
fn reads_only_the_blocks_that_it_needs(ctx: &Context) -> Outcome {
    let row = 256 << 10;
    let mut state = StateDict::new();
    let mut bytes = Vec::from_iter((0..8 * row).map(|i| (i % 251) as u8));
    add(&mut state, "w", &[8, row], &mut bytes)?;
    let (folder, checkpoint) = saved(ctx, &state)?;
    let file = file_with(folder.path(), "rank")?;
    let mut found = [0u8; 80];
    (0..8).try_for_each(|i| flip(&file, i * row + row / 2 + 1000, 0))?;
    let mut columns = |first| {
        checkpoint.read(
            ctx,
            "w",
            Piece::new([8, row], [0, first], [8, 10])?,
            ViewMut::new(&mut found, [8, 10])?,
        )
    };
    columns(100)?;
    expect_error(columns(row / 2 + 5000), Damaged, &["rank-00000", "checksum of its bytes"])?;
    assert!(found.iter().eq(bytes.chunks(row).flat_map(|row| &row[100..110])));
    Ok(())
}

fn ranks_must_open_the_same_checkpoint(ctx: &Context) -> Outcome {
    let jobs = [job(2, 4)?, job(2, 4)?];
    let root = tempfile::tempdir()?;
    // Their files have the same names and lengths.
    let export = |step: u64| {
        let [saved, exported] = ["saved", &step.to_string()].map(|name| root.path().join(name));
        Job::save(&saved, step, 2, 4)?;
        let options = ConvertOptions::default().to(Format::HuggingFace);
        convert(&Checkpoint::open(saved)?, &exported, &options)?;
        anyhow::Ok(Checkpoint::open(exported)?)
    };
    let exports = [export(1)?, export(2)?];
    on_ranks(ctx, 2, |ctx, comm| {
        for own in [&jobs[comm.rank()].1, &exports[comm.rank()]] {
            let loaded = own.load(ctx, comm, &mut StateDict::new(), &plain().subset());
            expect_error(loaded, Mismatch, &["not opened the same checkpoint"])?;
        }
        let options = if comm.rank() == 0 { plain() } else { plain().subset() };
        let loaded = jobs[0].1.load(ctx, comm, &mut StateDict::new(), &options);
        expect_error(loaded, Mismatch, &["differ in their options"])
    })?;
    Ok(())
}

fn follows_generated_names(ctx: &Context) -> Outcome {
    let mut data = [[1f32], [2.0], [3.0]];
    let mut state = StateDict::new();
    let old = [
        "opt.linear_1.w_0_moment1_0",
        "opt.linear_12.w_0_moment1_0",
        "opt.master_weights.linear_1.w_0",
    ];
    old.iter().zip(&mut data).try_for_each(|(key, data)| add(&mut state, key, &[1], data))?;
    state.set_names(NameTable::new([("gate", "linear_1.w_0"), ("head", "linear_12.w_0")])?);
    let (_folder, checkpoint) = saved(ctx, &state)?;

    let mut found = [[0f32]; 3];
    let mut state = StateDict::new();
    let new = [
        "opt.linear_12.w_0_moment1_0",
        "opt.linear_1.w_0_moment1_0",
        "opt.linear_12.w_0_fp32_master_0",
    ];
    new.iter().zip(&mut found).try_for_each(|(key, data)| add(&mut state, key, &[1], data))?;
    state.set_names(NameTable::new([("gate", "linear_12.w_0")])?);
    expect_error(load(ctx, &checkpoint, &mut state, plain()), Mismatch, &["\"head\""])?;
    state.set_names(NameTable::new([("gate", "linear_12.w_0"), ("head", "linear_1.w_0")])?);
    load(ctx, &checkpoint, &mut state, plain())?;
    assert_eq!(found, data);
    Ok(())
}

/// A save takes the union of the ranks' tables, so a load must find the same keys with them.
fn ranks_complete_each_others_tables_of_names(ctx: &Context) -> Outcome {
    let keys = ["opt.p_0", "opt.p_1"];
    let mut data = [[1u8], [2]];
    let mut state = StateDict::new();
    keys.iter().zip(&mut data).try_for_each(|(key, data)| add(&mut state, key, &[1], data))?;
    state.set_names(NameTable::new([("gate", "p_0"), ("head", "p_1")])?);
    let (_folder, checkpoint) = saved(ctx, &state)?;
    let swapped = [("gate", "p_1"), ("head", "p_0")];
    for tables in [[Some(&swapped[..]), None], [Some(&swapped[1..]), Some(&swapped[..1])]] {
        let found = on_ranks(ctx, 2, |ctx, comm| {
            let mut found = [0u8];
            let mut state = StateDict::new();
            add(&mut state, keys[comm.rank()], &[1], &mut found)?;
            if let Some(table) = tables[comm.rank()] {
                state.set_names(NameTable::new(table.iter().copied())?);
            }
            checkpoint.load(ctx, comm, &mut state, &plain().subset())?;
            Ok(found)
        })?;
        assert_eq!(found, [[2], [1]]);
    }
    Ok(())
}

fn rebuilds_parameters_from_masters(ctx: &Context) -> Outcome {
    let mut master = [259f32 / 256.0];
    let mut weight = [bf16::ZERO];
    let mut state = StateDict::new();
    add(&mut state, "gate.weight.w_0", &[1], &mut master)?;
    let (_folder, checkpoint) = saved(ctx, &state)?;
    let mut state = StateDict::new();
    add(&mut state, "gate.weight", &[1], &mut weight)?;
    load(ctx, &checkpoint, &mut state, plain())?;
    assert_eq!(weight[0].to_bits(), 0x3F82);
    Ok(())
}

fn fills_tied_weights(ctx: &Context) -> Outcome {
    let tied = View::new(&[4u8, 5], [1, 2])?;
    let mut state = StateDict::new();
    ["embed", "head", "head"]
        .into_iter()
        .try_for_each(|key| state.insert(key, Piece::whole([2])?, tied))?;
    let (_folder, checkpoint) = saved(ctx, &state)?;
    let mut found = [[0u8; 2]; 3];
    let mut state = StateDict::new();
    ["embed", "head", "embed"]
        .iter()
        .zip(&mut found)
        .try_for_each(|(key, data)| add(&mut state, key, &[2], data))?;
    load(ctx, &checkpoint, &mut state, plain())?;
    assert_eq!(found, [[4, 5]; 3]);
    Ok(())
}

fn refuses_what_cannot_be_filled(ctx: &Context) -> Outcome {
    let (_folder, checkpoint) = job(1, 1)?;
    let mut norm = [0u32; 3];
    let mut state = StateDict::new();
    state.insert(NORM, Piece::whole([3])?, View::new(&norm, [1, 3])?)?;
    expect_error(load(ctx, &checkpoint, &mut state, plain()), Argument, &["insert_mut"])?;
    let term = Share::whole([3])?.partial(Reduction::Sum, 0, 2)?;
    expect_error(
        checkpoint.read(ctx, NORM, term, ViewMut::new(&mut norm, [1, 3])?),
        Argument,
        &["partial"],
    )?;
    expect_error(
        add(&mut StateDict::new(), NORM, &[4], &mut norm),
        Argument,
        &["shape [4], but its data is [1, 3]"],
    )?;
    expect_error(add(&mut StateDict::new(), NORM, &[1; 17], &mut [0u8]), Argument, &["17 axes"])
}

fn resharding_proves_as_much(ctx: &Context) -> Outcome {
    for (key, len, text) in [
        ("x", 3, "no rank holds it"),
        ("w", 2, "held as i32 [3], but wanted as i32 [2]"),
        ("w", 3, "[2:3]"),
    ] {
        on_ranks(ctx, 2, |ctx, comm: &mut ThreadComm| {
            let mut found = [0; 3];
            let [mut from, mut to] = [(); 2].map(|()| StateDict::new());
            from.insert("w", Piece::new([3], [comm.rank()], [1])?, View::new(&[1], [1, 1])?)?;
            if len == 2 {
                from.insert("w", Piece::new([3], [2], [1])?, View::new(&[1], [1, 1])?)?;
            }
            if comm.rank() == 1 {
                add(&mut to, key, &[len], &mut found[..len])?;
            }
            expect_error(reshard(ctx, comm, &from, &mut to), Mismatch, &["on rank 1", text])?;
            assert_eq!(found, [0; 3]);
            Ok(())
        })?;
    }
    Ok(())
}

fn stages_for_a_gpu_in_one_buffer(ctx: &Context, sim: &Sim) -> Outcome {
    let (_folder, checkpoint) = job(4, 3 << 20)?;
    let mut experts = Matrix::<u32>::zeros(ctx, [4, 3 << 20])?;
    let mut state = StateDict::new();
    state.insert_mut(EXPERTS, Piece::whole([4, 1, 3 << 20])?, &mut experts)?;
    sim.take_counters();
    load(ctx, &checkpoint, &mut state, plain().subset())?;
    let counters = sim.take_counters();
    assert_eq!(
        (counters.allocations, counters.copies_to_device),
        (1, 2),
        "48 MiB pass through 32 that are locked"
    );
    assert!(experts.to_vec(ctx)?.into_iter().eq((0..12 << 20).map(|i| 1 << 24 | i)));
    Ok(())
}
