//! Scales that move with their codes.

use std::ops::Range;

use fused_moe::ErrorKind::Mismatch;
use fused_moe::checkpoint::{Checkpoint, LoadOptions, SaveOptions, save};
use fused_moe::comm::{Communicator, ThreadComm};
use fused_moe::shard::{ExpertMap, Share, StateDict};
use fused_moe::{Block, Context, F8E4M3, Matrix, Quantized, Recipe, ScaleLayout, Scheme, ops};

use super::job::{load, saved};
use crate::common::ranks::on_ranks;
use crate::common::{Outcome, expect_error, tests};
use crate::layout_model::elements;

tests! {
    every_device: scales_follow_cuts_on_boundaries, other_cuts_are_refused_or_quantised_again,
        codes_are_never_cast_without_their_scales;
}

/// Both edges have short blocks.
const SHAPE: [usize; 3] = [3, 144, 300];
const SCHEME: Scheme = Scheme::new(Block::B128x128, Recipe::DeepSeek);

fn weights() -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..SHAPE.iter().product())
        .map(|i: usize| (rng.f32() - 0.5) * (1 + i / 300 + i % 300) as f32)
        .collect()
}

fn share(experts: &[usize], rows: Range<usize>, cols: Range<usize>) -> Outcome<Share> {
    Ok(Share::whole(SHAPE)?
        .select(0, experts.iter().map(|&e| e..e + 1))?
        .select(1, [rows])?
        .select(2, [cols])?)
}

fn blank(ctx: &Context, share: &Share, scheme: Scheme) -> Outcome<Quantized<F8E4M3>> {
    let &[experts, rows, cols] = share.shape() else { unreachable!() };
    Ok(Quantized::zeros(ctx, [experts * rows, cols], scheme.stacked(experts))?)
}

fn quantized(
    ctx: &Context,
    whole: &[f32],
    share: &Share,
    scheme: Scheme,
) -> Outcome<Quantized<F8E4M3>> {
    let mut out = blank(ctx, share, scheme)?;
    let local = Vec::from_iter(elements(share).into_iter().map(|at| whole[at]));
    let x = Matrix::from_slice(ctx, &local, out.view().shape())?;
    ops::quantize(ctx, &x, &mut out, Default::default())?;
    Ok(out)
}

fn values(ctx: &Context, codes: &Quantized<F8E4M3>) -> Outcome<Vec<f32>> {
    let mut out = Matrix::zeros(ctx, codes.view().shape())?;
    ops::dequantize(ctx, codes, &mut out, Default::default())?;
    Ok(out.to_vec(ctx)?)
}

/// Saved by three ranks, of which one has no expert. Also gives the values that the codes stand for.
fn checkpoint(ctx: &Context) -> Outcome<(tempfile::TempDir, Checkpoint, Vec<f32>)> {
    let folder = tempfile::tempdir()?;
    let map = ExpertMap::new([2, 0, 2], 3)?;
    on_ranks(ctx, 3, |ctx, comm| {
        let share = map.share(&SHAPE, comm.rank())?;
        let mut state = StateDict::new();
        let codes = if share.is_empty() {
            blank(ctx, &share, SCHEME)?
        } else {
            quantized(ctx, &weights(), &share, SCHEME)?
        };
        state.insert_quantized("w", share, &codes)?;
        Ok(save(ctx, comm, &state, &folder, &SaveOptions::default())?)
    })?;
    let checkpoint = Checkpoint::open(&folder)?;
    assert_eq!(checkpoint.tensor("w")?.block(), Some([128, 128]));
    assert_eq!(checkpoint.tensor("w_scale_inv")?.shape(), [3, 2, 3]);
    Ok((
        folder,
        checkpoint,
        values(ctx, &quantized(ctx, &weights(), &Share::whole(SHAPE)?, SCHEME)?)?,
    ))
}

fn loaded(
    ctx: &Context,
    from: &Checkpoint,
    share: &Share,
    scheme: Scheme,
    options: LoadOptions,
) -> Outcome<fused_moe::Result<Vec<f32>>> {
    let mut codes = blank(ctx, share, scheme)?;
    let mut state = StateDict::new();
    state.insert_quantized_mut("w", share, &mut codes)?;
    let result = load(ctx, from, &mut state, options);
    let found = values(ctx, &codes)?;
    Ok(result.map(|_| found))
}

fn scales_follow_cuts_on_boundaries(ctx: &Context) -> Outcome {
    let (_folder, checkpoint, whole) = checkpoint(ctx)?;
    for share in [
        share(&[2, 1], 0..144, 0..300)?,
        share(&[0, 1, 2], 128..144, 128..300)?,
        share(&[1], 0..128, 128..256)?,
    ] {
        let found = loaded(ctx, &checkpoint, &share, SCHEME, LoadOptions::default())??;
        assert!(found.into_iter().eq(elements(&share).into_iter().map(|at| whole[at])));
    }
    Ok(())
}

fn other_cuts_are_refused_or_quantised_again(ctx: &Context) -> Outcome {
    let (folder, checkpoint, whole) = checkpoint(ctx)?;
    let all = Share::whole(SHAPE)?;
    let half = share(&[0, 2], 0..144, 150..300)?;
    for (share, scheme, text) in [
        (&half, SCHEME, "the cut 150..300 of axis 2 is off a boundary of its 128x128 blocks"),
        (
            &all,
            Scheme::new(Block::B1x128, Recipe::Te),
            "stored in blocks of [128, 128], wanted in [1, 128]",
        ),
        (&all, SCHEME.with_layout(ScaleLayout::ColumnMajor), "not RowMajor"),
    ] {
        expect_error(
            loaded(ctx, &checkpoint, share, scheme, LoadOptions::default())?,
            Mismatch,
            &[text, "requantize"],
        )?;
        let found = loaded(ctx, &checkpoint, share, scheme, LoadOptions::default().requantize())??;
        assert_eq!(found, values(ctx, &quantized(ctx, &whole, share, scheme)?)?);
    }
    let codes = quantized(ctx, &whole, &half, SCHEME)?;
    let mut state = StateDict::new();
    state.insert_quantized("w", half, &codes)?;
    expect_error(
        save(ctx, &mut ThreadComm::solo(), &state, &folder, &SaveOptions::default()),
        Mismatch,
        &["off a boundary"],
    )
}

fn codes_are_never_cast_without_their_scales(ctx: &Context) -> Outcome {
    let (_folder, checkpoint, whole) = checkpoint(ctx)?;
    let part = share(&[1, 2], 100..140, 7..290)?;
    let mut floats = Matrix::<f32>::zeros(ctx, [80, 283])?;
    expect_error(checkpoint.read(ctx, "w", &part, &mut floats), Mismatch, &["cast"])?;
    checkpoint.read_cast(ctx, "w", &part, &mut floats)?;
    assert!(floats.to_vec(ctx)?.into_iter().eq(elements(&part).into_iter().map(|at| whole[at])));

    let codes = Matrix::<F8E4M3>::zeros(ctx, [80, 283])?;
    let mut state = StateDict::new();
    state.insert("w", Share::whole([80, 283])?, &codes)?;
    let (_folder, bare) = saved(ctx, &state)?;
    expect_error(
        bare.read_cast(ctx, "w", Share::whole([80, 283])?, &mut floats),
        Mismatch,
        &["stored as e4m3"],
    )
}
