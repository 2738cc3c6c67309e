//! Pieces that follow no layout: any boxes, ranges, overlaps and strides.

use anyhow::ensure;
use fastrand::Rng;
use fused_moe::checkpoint::{Checkpoint, LoadOptions, SaveOptions, save, save_async};
use fused_moe::comm::Communicator;
use fused_moe::shard::{Piece, ShardedWeight, StateDict, reshard};
use fused_moe::{Context, DType, Matrix, View};

use super::job::read;
use crate::common::property::{for_seeds, pick};
use crate::common::ranks::on_ranks;
use crate::common::{Outcome, tests};
use crate::layout_model::DTYPES;

tests! {
    every_device: any_pieces_give_any_others;
    cpu: ranges_that_are_boxes_beside_ranges_that_are_not, large_tensors_cross_windows_and_rounds;
}

const GUARD: u8 = 0xA5;

/// Cuts a box in two again and again, and then into flattened ranges. Parts may be empty.
fn tile(rng: &mut Rng, piece: Piece, depth: usize, out: &mut Vec<Piece>) -> Outcome {
    let whole = piece.global_shape();
    let offset = piece.offset();
    let shape = piece.shape();
    if depth > 0 && !shape.is_empty() && rng.usize(..4) > 0 {
        let axis = rng.usize(..shape.len());
        let mut first = shape.to_vec();
        let mut start = offset.to_vec();
        let mut second = shape.to_vec();
        first[axis] = rng.usize(..=shape[axis]);
        start[axis] = offset[axis] + first[axis];
        second[axis] = shape[axis] - first[axis];
        tile(rng, Piece::new(whole, offset, first)?, depth - 1, out)?;
        return tile(rng, Piece::new(whole, start, second)?, depth - 1, out);
    }
    let mut cuts = Vec::from_iter(
        (0..rng.usize(..3)).map(|_| rng.usize(..=piece.len())).chain([0, piece.len()]),
    );
    cuts.sort_unstable();
    for cut in cuts.windows(2) {
        out.push(if cuts.len() == 2 {
            piece.clone()
        } else {
            piece.clone().flattened(cut[0]..cut[1])?
        });
    }
    Ok(())
}

struct Local {
    key: String,
    dtype: DType,
    piece: Piece,
    /// Rows of the piece's bytes, each followed by a gap.
    bytes: Vec<u8>,
    shape: [usize; 2],
    row_bytes: usize,
}

/// One or two rival tilings, with some pieces on several ranks.
fn deal(
    rng: &mut Rng,
    (key, dtype, shape, whole): &(String, DType, Vec<usize>, Vec<u8>),
    ranks: &mut [Vec<Local>],
) -> Outcome {
    let mut pieces = Vec::new();
    let size = dtype.size();
    (0..rng.usize(1..3)).try_for_each(|_| tile(rng, Piece::whole(&**shape)?, 4, &mut pieces))?;
    for piece in pieces {
        for _ in 0..pick(rng, &[1, 1, 3]) {
            let data = Vec::from_iter(
                piece.runs().flat_map(|run| &whole[run.start * size..run.end * size]).copied(),
            );
            let axes = if piece.flat_range().is_some() {
                vec![piece.len()]
            } else {
                piece.shape().to_vec()
            };
            let (rows, cols) = axes.split_at(rng.usize(..=axes.len()));
            let rows = rows.iter().product();
            let row_bytes = cols.iter().product::<usize>() * size;
            let gap = vec![GUARD; rng.usize(..3) * size];
            let bytes = (0..rows)
                .flat_map(|row| [&data[row * row_bytes..][..row_bytes], &gap].concat())
                .collect();
            let shape = [rows, row_bytes + gap.len()];
            ranks[rng.usize(..ranks.len())].push(Local {
                key: key.clone(),
                dtype: *dtype,
                piece: piece.clone(),
                bytes,
                shape,
                row_bytes,
            });
        }
    }
    Ok(())
}

fn state<'a>(locals: &[Local], data: &'a mut [Matrix<u8>]) -> Outcome<StateDict<'a>> {
    let mut state = StateDict::new();
    for (local, data) in locals.iter().zip(data) {
        let view = data.view_mut().slice_cols(..local.row_bytes)?.reinterpret_as(local.dtype)?;
        state.push_mut(ShardedWeight::new_mut(&local.key, local.piece.clone(), view)?)?;
    }
    Ok(state)
}

/// Every other tensor stays on the host, as offloaded state does.
fn matrices(ctx: &Context, locals: &[Local], blank: bool) -> Outcome<Vec<Matrix<u8>>> {
    let matrix = |(i, local): (usize, &Local)| {
        let byte = |(at, &byte): (usize, &u8)| {
            if blank && at % local.shape[1] < local.row_bytes { !byte } else { byte }
        };
        let ctx = if i % 2 == 0 { ctx.clone() } else { Context::cpu() };
        Ok(Matrix::from_slice(
            &ctx,
            &Vec::from_iter(local.bytes.iter().enumerate().map(byte)),
            local.shape,
        )?)
    };
    locals.iter().enumerate().map(matrix).collect()
}

fn expect_filled(
    ctx: &Context,
    locals: &[Local],
    fill: impl FnOnce(&mut StateDict<'_>) -> Outcome,
) -> Outcome {
    let mut data = matrices(ctx, locals, true)?;
    fill(&mut state(locals, &mut data)?)?;
    for (local, data) in locals.iter().zip(data) {
        ensure!(
            data.to_vec(ctx)? == local.bytes,
            "{:?} of {} is wrong, or its gaps are",
            local.piece,
            local.dtype
        );
    }
    Ok(())
}

fn any_pieces_give_any_others(ctx: &Context) -> Outcome {
    for_seeds(if ctx.is_cuda() { 12 } else { 60 }, |rng| {
        let mut tensors = Vec::new();
        for i in 0..4 {
            let shape =
                Vec::from_iter((0..rng.usize(..5)).map(|_| pick(rng, &[0, 1, 2, 3, 5, 7, 7, 12])));
            let dtype = pick(rng, &DTYPES);
            let bytes =
                (0..shape.iter().product::<usize>() * dtype.size()).map(|_| rng.u8(..)).collect();
            tensors.push((format!("t{i}"), dtype, shape, bytes));
        }
        let before = rng.usize(1..12);
        let after = rng.usize(1..6);
        let background = rng.bool();
        let [mut from, mut live, mut to] =
            [before, before, after].map(|ranks| Vec::from_iter((0..ranks).map(|_| Vec::new())));
        for job in [&mut from, &mut live, &mut to] {
            tensors.iter().try_for_each(|tensor| deal(rng, tensor, job))?;
        }
        let folder = tempfile::tempdir()?;
        let options = SaveOptions::default();
        on_ranks(ctx, before, |ctx, comm| {
            let mut data = matrices(ctx, &from[comm.rank()], false)?;
            let state = state(&from[comm.rank()], &mut data)?;
            match background {
                true => save_async(ctx, comm, &state, &folder, &options)?.wait(comm)?,
                false => save(ctx, comm, &state, &folder, &options)?,
            };
            expect_filled(ctx, &live[comm.rank()], |to| Ok(reshard(ctx, comm, &state, to)?))
        })?;
        let checkpoint = Checkpoint::open(&folder)?;
        for (key, _, _, bytes) in &tensors {
            ensure!(checkpoint.read_bytes(key)? == *bytes);
        }
        on_ranks(ctx, after, |ctx, comm| {
            expect_filled(ctx, &to[comm.rank()], |state| {
                Ok(checkpoint.load(ctx, comm, state, &LoadOptions::default()).map(drop)?)
            })
        })?;
        Ok(())
    })
}

/// Widening such ranges to their bounding boxes loses or scrambles elements.
fn ranges_that_are_boxes_beside_ranges_that_are_not(ctx: &Context) -> Outcome {
    for (shape, cuts) in [(&[2, 4][..], &[0, 6, 8][..]), (&[2, 10, 12], &[0, 25, 155, 240])] {
        let folder = tempfile::tempdir()?;
        let all = Vec::from_iter(0..cuts[cuts.len() - 1] as i32);
        on_ranks(ctx, cuts.len() - 1, |ctx, comm| {
            let range = cuts[comm.rank()]..cuts[comm.rank() + 1];
            let mut state = StateDict::new();
            let data = View::new(&all[range.clone()], [1, range.len()])?;
            state.push(ShardedWeight::new("w", Piece::whole(shape)?.flattened(range)?, data)?)?;
            Ok(save(ctx, comm, &state, &folder, &SaveOptions::default())?)
        })?;
        assert_eq!(read::<i32>(&Checkpoint::open(&folder)?, "w")?, all);
    }
    Ok(())
}

/// From rows to columns, with more than one round of the exchange or one buffer of staging holds.
fn large_tensors_cross_windows_and_rounds(ctx: &Context) -> Outcome {
    let [rows, cols] = [2 * 4099, 2 * 4111];
    let folder = tempfile::tempdir()?;
    on_ranks(ctx, 2, |ctx, comm| {
        let [top, left] = [rows, cols].map(|len| comm.rank() * len / 2);
        let [height, width] = [rows / 2, cols / 2];
        let own = Vec::from_iter((top * cols..(top + height) * cols).map(|i| i as u32));
        let mut from = StateDict::new();
        from.insert(
            "w",
            Piece::new([rows, cols], [top, 0], [height, cols])?,
            View::new(&own, [height, cols])?,
        )?;
        save(ctx, comm, &from, &folder, &SaveOptions::default())?;
        for live in [true, false] {
            let mut columns = Matrix::<u32>::zeros(ctx, [rows, width])?;
            let mut to = StateDict::new();
            to.insert_mut("w", Piece::new([rows, cols], [0, left], [rows, width])?, &mut columns)?;
            match live {
                true => reshard(ctx, comm, &from, &mut to)?,
                false => drop(Checkpoint::open(&folder)?.load(
                    ctx,
                    comm,
                    &mut to,
                    &LoadOptions::default(),
                )?),
            }
            let expected = (0..rows)
                .flat_map(|row| (left..left + width).map(move |col| (row * cols + col) as u32));
            ensure!(columns.view().as_slice()?.iter().copied().eq(expected));
        }
        Ok(())
    })?;
    Ok(())
}
