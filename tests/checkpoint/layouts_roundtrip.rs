//! What is saved under one layout loads, or is resharded, under any other.

use std::collections::HashSet;

use anyhow::ensure;
use fastrand::Rng;
use fused_moe::DType::{Bool, I32};
use fused_moe::checkpoint::{self, Checkpoint, LoadOptions, SaveOptions};
use fused_moe::comm::Communicator;
use fused_moe::shard::Reduction::{self, All, Any, Max, Min, Product, Sum};
use fused_moe::shard::{Share, StateDict, TensorSpec, reshard};
use fused_moe::{Context, Matrix};

use crate::common::property::{for_seeds, pick};
use crate::common::ranks::on_ranks;
use crate::common::{Outcome, tests};
use crate::layout_model::{Degrees, Model, Zero, elements};
use crate::mesh::{random_placements, term};

tests! {
    every_device: any_layout_loads_into_any_other, any_layout_reshards_into_any_other,
        equal_degrees_may_cut_elsewhere, partial_tensors_are_reduced;
    cpu: ranks_may_hold_only_padding;
}

const RANKS: [usize; 8] = [1, 2, 3, 4, 6, 8, 11, 12];

/// A rank's share of a tensor, with the bytes of its local tensor.
#[derive(Clone)]
struct Local {
    tensor: TensorSpec,
    share: Share,
    bytes: Vec<u8>,
}

/// Each rank's local tensors.
type Job = Vec<Vec<Local>>;

fn count(ctx: &Context, on_cpu: u32) -> u32 {
    if ctx.is_cuda() { on_cpu / 8 } else { on_cpu }
}

/// Random bytes that depend only on the key.
fn whole(tensor: &TensorSpec) -> Vec<u8> {
    let seed =
        tensor.key().bytes().fold(0u64, |seed, byte| seed.wrapping_mul(257) ^ u64::from(byte));
    let mut rng = Rng::with_seed(seed);
    let most = if tensor.dtype() == Bool { 1 } else { u8::MAX };
    let len = tensor.shape().iter().product::<usize>() * tensor.dtype().size();
    (0..len).map(|_| rng.u8(..=most)).collect()
}

fn local(tensor: &TensorSpec, share: Share, whole: &[u8]) -> Local {
    let size = tensor.dtype().size();
    let bytes = elements(&share).into_iter().flat_map(|at| &whole[at * size..][..size]);
    Local { tensor: tensor.clone(), bytes: bytes.copied().collect(), share }
}

fn job(model: &Model, degrees: &Degrees) -> Outcome<Job> {
    let layout = degrees.layout()?;
    let tensors = model.tensors();
    let assignment = layout.assign(&tensors)?;
    let mut job = vec![Vec::new(); layout.ranks()];
    for (at, tensor) in tensors.iter().enumerate() {
        for (share, ranks) in assignment.holders(at) {
            let local = local(tensor, share, &whole(tensor));
            ranks.into_iter().for_each(|rank| job[rank].push(local.clone()));
        }
    }
    Ok(job)
}

/// Puts local tensors on the device, each byte xor `mask`.
fn upload(ctx: &Context, locals: &[Local], mask: u8) -> Outcome<Vec<Matrix<u8>>> {
    let matrix = |local: &Local| {
        let bytes = Vec::from_iter(local.bytes.iter().map(|byte| byte ^ mask));
        Ok(Matrix::from_slice(ctx, &bytes, [1, bytes.len()])?)
    };
    locals.iter().map(matrix).collect()
}

fn state<'a>(locals: &[Local], data: &'a mut [Matrix<u8>]) -> Outcome<StateDict<'a>> {
    let mut state = StateDict::new();
    for (Local { tensor, share, .. }, data) in locals.iter().zip(data) {
        state.insert_mut(tensor.key(), share, data.view_mut().reinterpret_as(tensor.dtype())?)?;
    }
    Ok(state)
}

/// Has `fill` overwrite wrong bytes, and demands the right ones.
fn expect_filled(
    ctx: &Context,
    locals: &[Local],
    fill: impl FnOnce(&mut StateDict<'_>) -> Outcome,
) -> Outcome {
    let mut data = upload(ctx, locals, 0xFF)?;
    fill(&mut state(locals, &mut data)?)?;
    for (Local { tensor, share, bytes }, data) in locals.iter().zip(data) {
        ensure!(data.to_vec(ctx)? == *bytes, "{share:?} of {tensor:?} is wrong");
    }
    Ok(())
}

fn through_files(ctx: &Context, from: &Job, to: &Job) -> Outcome {
    let folder = tempfile::tempdir()?;
    on_ranks(ctx, from.len(), |ctx, comm| {
        let locals = &from[comm.rank()];
        let mut data = upload(ctx, locals, 0)?;
        checkpoint::save(
            ctx,
            comm,
            &state(locals, &mut data)?,
            folder.path(),
            &SaveOptions::default(),
        )?;
        Ok(())
    })?;
    let saved = Checkpoint::open(folder.path())?;
    on_ranks(ctx, to.len(), |ctx, comm| {
        expect_filled(ctx, &to[comm.rank()], |state| {
            saved.load(ctx, comm, state, &LoadOptions::default())?;
            Ok(())
        })
    })?;
    Ok(())
}

fn live(ctx: &Context, from: &Job, to: &Job) -> Outcome {
    on_ranks(ctx, from.len(), |ctx, comm| {
        let locals = &from[comm.rank()];
        let mut data = upload(ctx, locals, 0)?;
        let from = state(locals, &mut data)?;
        expect_filled(ctx, &to[comm.rank()], |to| Ok(reshard(ctx, comm, &from, to)?))
    })?;
    Ok(())
}

fn any_layout_loads_into_any_other(ctx: &Context) -> Outcome {
    for_seeds(count(ctx, 40), |rng| {
        let model = Model::random(rng);
        let sizes = [pick(rng, &RANKS), pick(rng, &RANKS)];
        let [from, to] = sizes.map(|ranks| Degrees::random(rng, &model, ranks));
        through_files(ctx, &job(&model, &from)?, &job(&model, &to)?)
    })
}

fn any_layout_reshards_into_any_other(ctx: &Context) -> Outcome {
    for_seeds(count(ctx, 40), |rng| {
        let model = Model::random(rng);
        let ranks = pick(rng, &RANKS);
        let [from, to] = [ranks; 2].map(|ranks| Degrees::random(rng, &model, ranks));
        live(ctx, &job(&model, &from)?, &job(&model, &to)?)
    })
}

fn equal_degrees_may_cut_elsewhere(ctx: &Context) -> Outcome {
    let shares = |job: &Job| {
        let of = |own: &Local| (own.tensor.key().to_owned(), own.share.clone());
        Vec::from_iter(job.iter().map(|locals| locals.iter().map(of).collect::<HashSet<_>>()))
    };
    let flat = |bucket| Zero::V2 { bytes: [bucket, 4] };
    let unsorted = Zero::V1 { sort: false };
    let model = Model::random(&mut Rng::with_seed(3));
    let mut rng = Rng::with_seed(4);
    let shuffled = model.shuffled(&mut rng);
    for (old, new, reordered) in [
        (flat(1 << 20), flat(1), &model),
        (flat(1 << 20), flat(1 << 20), &shuffled),
        (unsorted, Zero::V1 { sort: true }, &model),
        (unsorted, unsorted, &shuffled),
    ] {
        let from = job(&model, &Degrees::sharded(2, 3, old))?;
        let to = job(reordered, &Degrees::sharded(2, 3, new))?;
        ensure!(shares(&from) != shares(&to), "{old:?} and {new:?} cut alike");
        through_files(ctx, &from, &to)?;
        live(ctx, &from, &to)?;
    }
    Ok(())
}

fn ranks_may_hold_only_padding(ctx: &Context) -> Outcome {
    let model = Model::random(&mut Rng::with_seed(5));
    // Each parameter has a bucket of its own, and fills less than the first slice.
    let padded = job(&model, &Degrees::sharded(1, 10, Zero::V2 { bytes: [1, 1 << 14] }))?;
    let is_flat = |local: &Local| local.share.flat_range().is_some();
    assert!(padded[0].iter().any(is_flat) && !padded[1..].iter().flatten().any(is_flat));
    let tight = job(&model, &Degrees::sharded(1, 10, Zero::V2 { bytes: [1, 0] }))?;
    through_files(ctx, &padded, &job(&model, &Degrees::sharded(1, 1, Zero::Off))?)?;
    through_files(ctx, &tight, &padded)?;
    live(ctx, &padded, &tight)?;
    live(ctx, &tight, &padded)
}

fn reduce(reduction: Reduction, mut terms: impl Iterator<Item = i32>) -> i32 {
    match reduction {
        Sum => terms.sum(),
        Product => terms.product(),
        Max => terms.max().unwrap(),
        Min => terms.min().unwrap(),
        Any => terms.any(|term| term != 0).into(),
        _ => terms.all(|term| term != 0).into(),
    }
}

fn partial_tensors_are_reduced(ctx: &Context) -> Outcome {
    for_seeds(count(ctx, 24), |rng| {
        let ranks = pick(rng, &RANKS);
        let [mut from, mut to] = [(); 2].map(|()| vec![Vec::new(); ranks]);
        for reduction in [Sum, Product, Max, Min, Any, All] {
            let shape = Vec::from_iter((0..rng.usize(..4)).map(|_| rng.usize(1..8)));
            let tensor = TensorSpec::new(format!("{reduction:?}"), I32, &*shape);
            let len = shape.iter().product();
            let (mesh, placements) = random_placements(rng, ranks, &shape, Some(reduction))?;
            let mut draw = |_| Vec::from_iter((0..len).map(|_: usize| rng.i32(-3..4)));
            let terms = Vec::from_iter((0..term(&mesh, &placements, 0).1).map(&mut draw));
            let is_partial = mesh.share(&shape, &placements, 0)?.unwrap().reduction().is_some();
            let reduced = |at| reduce(reduction, terms.iter().map(|term: &Vec<i32>| term[at]));
            let value = if is_partial { (0..len).map(reduced).collect() } else { terms[0].clone() };
            let (target, wanted) = random_placements(rng, ranks, &shape, None)?;
            for rank in 0..ranks {
                let own = bytemuck::cast_slice(&terms[term(&mesh, &placements, rank).0]);
                from[rank].push(local(
                    &tensor,
                    mesh.share(&shape, &placements, rank)?.unwrap(),
                    own,
                ));
                let share = target.share(&shape, &wanted, rank)?.unwrap();
                to[rank].push(local(&tensor, share, bytemuck::cast_slice(&value)));
            }
        }
        through_files(ctx, &from, &to)?;
        live(ctx, &from, &to)
    })
}
