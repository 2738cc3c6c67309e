//! Published blocks in training: padding, the auxiliary loss, the optimizer, and packed experts.

use std::path::Path;

use anyhow::ensure;
use fastrand::Rng;
use fused_moe::checkpoint::{Checkpoint, LoadOptions, SaveOptions, save};
use fused_moe::comm::{Communicator, ThreadComm};
use fused_moe::layer::LayerConfig;
use fused_moe::model::{
    BlockAdamW, ExportOptions, LoraConfig, Model, MoeBlock, Role, RouteOptions,
};
use fused_moe::optim::{Options, deal};
use fused_moe::shard::ExpertMap;
use fused_moe::{Context, ErrorKind, Matrix, bf16};

use super::random;
use crate::common::ranks::{on_ranks, relative_error};
use crate::common::{Outcome, Tensors, data_file, expect_error, own_file, tests};

tests! {
    every_device: padding_reaches_no_gradient, the_aux_loss_is_that_of_transformers,
        training_resumes_on_other_ranks, fp8_experts_follow_a_step, a_small_adapter_is_not_rounded_away,
        recomputing_gives_the_same_bits, an_empty_slot_may_come_first;
    cpu: a_configuration_must_fit;
}

const HIDDEN: usize = 16;

fn family(name: &str) -> Outcome<Model> {
    let folder = data_file(&format!("families/{name}"))?;
    let model = Model::open(folder.join("model"))?;
    Ok(if name.starts_with("lora") { model.with_adapter(folder.join("adapter"))? } else { model })
}

fn noise(seed: u64, tokens: usize) -> Vec<f32> {
    random(&mut Rng::with_seed(seed), [tokens, HIDDEN], 1.0).concat()
}

fn upload(ctx: &Context, values: &[f32]) -> Outcome<Matrix<f32>> {
    Ok(Matrix::from_slice(ctx, values, [values.len() / HIDDEN, HIDDEN])?)
}

/// The output, the input's gradient, and each trained tensor's.
fn both_passes(
    ctx: &Context,
    mut block: MoeBlock<f32>,
    [x, dout]: [&[f32]; 2],
    options: RouteOptions<'_>,
) -> Outcome<Vec<Vec<f32>>> {
    let comm = &mut ThreadComm::solo();
    let [x, dout, mut out, mut dx] =
        [upload(ctx, x)?, upload(ctx, dout)?, upload(ctx, x)?, upload(ctx, x)?];
    let saved = block.forward(ctx, comm, &x, &mut out, options)?;
    block.backward(ctx, comm, &saved, &x, &dout, &mut dx)?;
    let gradients = block.spec().tensors.iter().filter_map(|tensor| block.gradient(tensor.role));
    Ok([out.view(), dx.view()]
        .into_iter()
        .chain(gradients)
        .map(|view| view.to_vec(ctx))
        .collect::<Result<_, _>>()?)
}

fn load(ctx: &Context, model: &Model) -> Outcome<MoeBlock<f32>> {
    Ok(MoeBlock::load(ctx, &mut ThreadComm::solo(), model, 0)?)
}

fn padding_reaches_no_gradient(ctx: &Context) -> Outcome {
    let [x, dout] = [noise(1, 9), noise(2, 9)];
    let padded = [&x, &dout].map(|real| [&real[..], &[f32::NAN; 3 * HIDDEN]].concat());
    let mask = Matrix::from_slice(ctx, &[[0u8; 9].as_slice(), &[1; 3]].concat(), [12, 1])?;
    for name in ["qwen2_moe", "gemma4", "gpt_oss", "llama4", "nemotron_h", "lora_gpt_oss"] {
        let model = family(name)?;
        let mut expected =
            both_passes(ctx, load(ctx, &model)?, [&x, &dout], RouteOptions::default())?;
        expected[..2].iter_mut().for_each(|rows| rows.resize(12 * HIDDEN, 0.0));
        let masked = RouteOptions::default().padding(&mask);
        let [input, mut out] = [upload(ctx, &padded[0])?, upload(ctx, &padded[0])?];
        let saved =
            load(ctx, &model)?.forward(ctx, &mut ThreadComm::solo(), &input, &mut out, masked)?;
        for options in [masked, RouteOptions::default().replay(&saved.routing.ids)] {
            let found = both_passes(ctx, load(ctx, &model)?, [&padded[0], &padded[1]], options)?;
            for (at, (found, expected)) in found.iter().zip(&expected).enumerate() {
                ensure!(relative_error(found, expected) < 1e-6, "{name}: result {at} is {found:?}");
            }
        }
    }
    Ok(())
}

fn an_empty_slot_may_come_first(ctx: &Context) -> Outcome {
    let [x, dout] = [noise(1, 9), noise(2, 9)];
    for name in ["qwen2_moe", "nemotron_h"] {
        let replayed = |slots: [i32; 2]| {
            let ids = Matrix::from_slice(ctx, &slots.repeat(9), [9, 2])?;
            let options = RouteOptions::default().replay(&ids);
            both_passes(ctx, load(ctx, &family(name)?)?, [&x, &dout], options)
        };
        ensure!(replayed([-1, 4])? == replayed([4, -1])?, "{name}");
    }
    Ok(())
}

fn recomputing_gives_the_same_bits(ctx: &Context) -> Outcome {
    let [x, dout] = [noise(1, 9), noise(2, 9)];
    for name in ["gpt_oss", "llama4", "nemotron_h", "gemma4", "lora_stacked", "lora_gpt_oss"] {
        let model = family(name)?;
        let config = model.spec(0)?.layer_config(ExpertMap::blocks(6, 1)?);
        let lean = MoeBlock::load_with(ctx, &mut ThreadComm::solo(), &model, 0, config)?;
        let [lean, kept] = [lean, load(ctx, &model)?]
            .map(|block| both_passes(ctx, block, [&x, &dout], RouteOptions::default()));
        ensure!(lean? == kept?, "{name}");
    }
    Ok(())
}

fn the_aux_loss_is_that_of_transformers(ctx: &Context) -> Outcome {
    let model = Model::open(own_file("tiny-qwen3/model")?)?;
    let expected = Tensors::read(&own_file("tiny-qwen3/expected.safetensors")?)?;
    let floats = |name: &str| Outcome::Ok(expected.get(name)?.to_vec::<f32>());
    let inputs = [floats("input.0")?, floats("input.1")?, floats("input.2")?];
    let padding = expected.get("padding")?.to_vec::<u8>();
    for ranks in [1, 4] {
        let parts = on_ranks(ctx, ranks, |ctx, comm| {
            let own = deal(18, comm.rank(), ranks);
            let mask = Matrix::from_slice(ctx, &padding[own.clone()], [own.len(), 1])?;
            let mut out = Matrix::<f32>::zeros(ctx, [own.len(), 32])?;
            let mut saved = Vec::new();
            let mut last = None;
            for (layer, x) in inputs.iter().enumerate() {
                let x = Matrix::from_slice(ctx, &x[own.start * 32..own.end * 32], out.shape())?;
                let mut block = MoeBlock::load(ctx, comm, &model, layer)?;
                saved.push(block.forward(
                    ctx,
                    comm,
                    &x,
                    &mut out,
                    RouteOptions::default().padding(&mask),
                )?);
                last = Some((block, x));
            }
            let (mut block, x) = last.unwrap();
            let loss = block.add_aux_loss(ctx, comm, &mut saved, 1.0)?;
            block.backward(ctx, comm, &saved[2], &x, &Matrix::zeros(ctx, x.shape())?, &mut out)?;
            Ok((loss, block.gradient(Role::Router).unwrap().to_vec(ctx)?))
        })?;
        let loss = parts.iter().map(|part| part.0).sum();
        let gradient =
            Vec::from_iter((0..6 * 32).map(|at| parts.iter().map(|part| part.1[at]).sum()));
        ensure!(relative_error(&[loss], &floats("aux_loss")?) < 1e-5, "{loss}");
        ensure!(relative_error(&gradient, &floats("last_router_grad")?) < 1e-5);
    }
    Ok(())
}

/// Steps towards an output of zero. Gives the first and the last loss.
fn train(
    ctx: &Context,
    model: &Model,
    ranks: usize,
    from: Option<&Path>,
    steps: usize,
    to: &Path,
) -> Outcome<[f32; 2]> {
    let all = noise(3, 24);
    let losses = on_ranks(ctx, ranks, |ctx, comm| {
        let mut blocks = [MoeBlock::<f32>::load(ctx, comm, model, 0)?];
        let mut optimizer = BlockAdamW::new(ctx, comm, &blocks, &Options::default().epsilon(1e-3))?;
        if let Some(from) = from {
            Checkpoint::open(from)?.load(
                ctx,
                comm,
                &mut optimizer.state_mut(ctx, &mut blocks)?,
                &LoadOptions::default(),
            )?;
        }
        let own = deal(24, comm.rank(), ranks);
        let x = upload(ctx, &all[own.start * HIDDEN..own.end * HIDDEN])?;
        let [mut out, mut dx] = [Matrix::zeros(ctx, x.shape())?, Matrix::zeros(ctx, x.shape())?];
        let mut losses = Vec::new();
        for _ in 0..steps {
            let saved = blocks[0].forward(ctx, comm, &x, &mut out, RouteOptions::default())?;
            blocks[0].backward(ctx, comm, &saved, &x, &out, &mut dx)?;
            optimizer.step(ctx, comm, &mut blocks, 3e-3)?;
            losses.push(out.to_vec(ctx)?.iter().map(|value| value * value).sum::<f32>());
        }
        save(ctx, comm, &optimizer.state(ctx, &blocks)?, to, &SaveOptions::default())?;
        let exported = to.with_extension("exported");
        model.export(ctx, comm, &MoeBlock::state(&blocks)?, exported, &ExportOptions::default())?;
        Ok(losses)
    })?;
    Ok([0, steps - 1].map(|step| losses.iter().map(|rank| rank[step]).sum()))
}

fn training_resumes_on_other_ranks(ctx: &Context) -> Outcome {
    let adapted = family("gpt_oss")?.with_new_adapter(LoraConfig::new(2))?.with_fp8_experts();
    for model in [family("qwen2_moe")?, adapted] {
        let folder = tempfile::tempdir()?;
        let [straight, half, resumed] =
            ["straight", "half", "resumed"].map(|name| folder.path().join(name));
        let [first, last] = train(ctx, &model, 1, None, 4, &straight)?;
        train(ctx, &model, 2, None, 2, &half)?;
        let [_, again] = train(ctx, &model, 3, Some(&half), 2, &resumed)?;
        ensure!(
            last < 0.99 * first && (again / last - 1.0).abs() < 1e-5,
            "{first}, {last} and {again}"
        );
    }
    Ok(())
}

fn bf16_output(ctx: &Context, block: &mut MoeBlock<bf16>) -> Outcome<Vec<f32>> {
    let x = Matrix::from_slice(
        ctx,
        &Vec::from_iter(noise(4, 64).into_iter().map(bf16::from_f32)),
        [64, HIDDEN],
    )?;
    let mut out = Matrix::zeros(ctx, x.shape())?;
    block.forward(ctx, &mut ThreadComm::solo(), &x, &mut out, RouteOptions::default())?;
    Ok(out.to_vec(ctx)?.into_iter().map(bf16::to_f32).collect())
}

fn fp8_experts_follow_a_step(ctx: &Context) -> Outcome {
    let model = family("qwen3_moe")?;
    let config = model.spec(0)?.layer_config(ExpertMap::blocks(6, 1)?).fp8();
    let mut block = MoeBlock::load_with(ctx, &mut ThreadComm::solo(), &model, 0, config)?;
    ensure!(bf16_output(ctx, &mut block)?.iter().any(|&value| value != 0.0));
    ctx.zero(block.tensor_mut(Role::Down).unwrap())?;
    ensure!(bf16_output(ctx, &mut block)?.iter().all(|&value| value == 0.0));
    Ok(())
}

/// Its update is below half a unit of nearly every bf16 weight, but adds up along each row.
fn a_small_adapter_is_not_rounded_away(ctx: &Context) -> Outcome {
    let model = family("qwen3_moe")?.with_new_adapter(LoraConfig::new(1).alpha(1.0))?;
    let mut block = MoeBlock::load(ctx, &mut ThreadComm::solo(), &model, 0)?;
    let before = bf16_output(ctx, &mut block)?;
    for (role, value) in [(Role::DownLoraA, 1e-2f32), (Role::DownLoraB, 1e-3)] {
        let factor = block.tensor_mut(role).unwrap().typed::<f32>()?;
        let values =
            Matrix::from_slice(ctx, &vec![value; factor.rows() * factor.cols()], factor.shape())?;
        ctx.copy(&values, factor)?;
    }
    let changed =
        before.iter().zip(bf16_output(ctx, &mut block)?).filter(|(old, new)| *old != new).count();
    ensure!(changed > 5, "{changed} outputs changed");
    Ok(())
}

fn a_configuration_must_fit(ctx: &Context) -> Outcome {
    let load = |name, config| {
        Outcome::Ok(MoeBlock::<bf16>::load_with(
            ctx,
            &mut ThreadComm::solo(),
            &family(name)?,
            0,
            config,
        ))
    };
    let config = |topk| Outcome::Ok(LayerConfig::new(HIDDEN, topk, ExpertMap::blocks(6, 1)?));
    expect_error(load("mixtral", config(3)?)?, ErrorKind::Argument, &["[16, 3, 6]", "[16, 2, 6]"])?;
    expect_error(
        load("lora_stacked", config(2)?.fp8())?,
        ErrorKind::Argument,
        &["with_fp8_experts"],
    )
}
