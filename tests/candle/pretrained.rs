//! Published blocks under candle's autograd.

use std::collections::HashMap;

use anyhow::ensure;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::VarMap;
use fused_moe::candle_0_11::{MoeLayer, Ranks};
use fused_moe::comm::ThreadComm;
use fused_moe::model::{Model, MoeBlock, RouteOptions};
use fused_moe::{Context, ErrorKind, Matrix};

use crate::common::{Outcome, data_file, own_file, tests};
use crate::granite::model::Decoder;
use crate::tensors::{CPU, backward, expect_error, expect_near, gradient, values, variable};

tests! {
    every_candle_device: every_family_agrees, replays_recorded_ids, replayed_padding_is_padding;
    no_device: a_whole_qwen3_gives_the_logits_of_transformers, the_aux_loss_is_that_of_transformers,
        the_aux_loss_leaves_out_layers_that_route_by_token;
}

fn golden(name: &str) -> Outcome<(Model, HashMap<String, Tensor>)> {
    let folder = data_file(&format!("families/{name}"))?;
    let mut model = Model::open(folder.join("model"))?;
    if name.starts_with("lora") {
        model = model.with_adapter(folder.join("adapter"))?;
    }
    Ok((model, candle_core::safetensors::load(folder.join("expected.safetensors"), CPU)?))
}

fn every_family_agrees(device: &Device) -> Outcome {
    for name in Model::families().into_iter().chain(["lora_stacked", "lora_gpt_oss"]) {
        let (model, expected) = golden(name)?;
        let vars = VarMap::new();
        let layer = MoeLayer::from_pretrained(&model, 0, &vars, DType::F32, device)?;
        let x = variable(&expected["input"], DType::F32, device)?;
        let y = layer.forward(&x)?;
        let gradients = backward(&y, &expected["grad_output"])?;
        expect_near(name, &y, &expected["output"], 1e-5)?;
        expect_near(name, &gradient(&gradients, &x)?, &expected["grad_input"], 1e-5)?;

        let vars = vars.data().lock().unwrap();
        for tensor in model.spec(0)?.tensors.iter().filter(|tensor| tensor.is_trained) {
            let whole = values(&gradient(&gradients, &vars[&tensor.key])?)?;
            for stored in model.to_stored(0, tensor.role, &whole)? {
                let found = Tensor::from_vec(stored.values, stored.shape, CPU)?;
                expect_near(&stored.key, &found, &expected[&format!("grad.{}", stored.key)], 1e-5)?;
            }
        }
        ensure!(!name.starts_with("lora") || vars.len() == 4, "{name} trains {:?}", vars.keys());
    }
    Ok(())
}

fn replays_recorded_ids(device: &Device) -> Outcome {
    let (model, expected) = golden("gpt_oss")?;
    let layer = MoeLayer::from_pretrained(&model, 0, &VarMap::new(), DType::F32, device)?;
    let x = expected["input"].to_device(device)?;
    let logits = layer.route(&x, None)?.logits.to_device(CPU)?;
    let recorded = Tensor::from_iter((0..42i64).map(|slot| (slot / 2 + slot % 2 * 3) % 6), CPU)?
        .reshape((21, 2))?;
    let replay = |ids: &Tensor| {
        layer.route_with(&x, &layer.router_options().replay(&ids.to_device(device)?))
    };

    let routing = replay(&recorded)?;
    let weights = candle_nn::ops::softmax(&logits.gather(&recorded, 1)?, 1)?;
    ensure!(values(&routing.ids)? == values(&recorded)?);
    expect_near("the weights", &routing.weights, &weights, 1e-6)?;
    let dweights = crate::tensors::noise(1, (21, 2))?;
    let router = &layer.weights().router;
    let [found, wanted] = [&routing.weights, &weights]
        .map(|weights| gradient(&backward(weights, &dweights)?, router));
    expect_near("the router's gradient", &found?, &wanted?, 1e-5)?;
    expect_error(replay(&Tensor::full(6i64, (21, 2), CPU)?), ErrorKind::Index, &["6"])?;
    expect_error(replay(&dweights), ErrorKind::Argument, &["`replay` is f32"])
}

fn replayed_padding_is_padding(device: &Device) -> Outcome {
    let (model, expected) = golden("qwen2_moe")?;
    let layer = MoeLayer::from_pretrained(&model, 0, &VarMap::new(), DType::F32, device)?;
    let real = &expected["input"];
    let x = Tensor::cat(&[real, &Tensor::full(f32::NAN, (1, 16), CPU)?], 0)?.to_device(device)?;
    let routing = layer.route(&real.to_device(device)?, None)?;
    let ids = routing.ids.to_device(CPU)?.to_dtype(DType::I64)?;
    let ids = Tensor::cat(&[ids, Tensor::full(-1i64, (1, 2), CPU)?], 0)?.to_device(device)?;
    let replayed = layer.route_with(&x, &layer.router_options().replay(&ids))?;
    let dweights = crate::tensors::noise(1, (22, 2))?;
    let router = &layer.weights().router;
    let found = gradient(&backward(&replayed.weights, &dweights)?, router)?;
    let wanted = gradient(&backward(&routing.weights, &dweights.narrow(0, 0, 21)?)?, router)?;
    expect_near("the router's gradient", &found, &wanted, 1e-6)?;
    let [found, wanted] = [replayed, routing].map(|routing| layer.aux_loss(&routing, 1.0));
    expect_near("the loss", &found?, &wanted?, 1e-6)
}

/// In the core too.
fn the_aux_loss_leaves_out_layers_that_route_by_token() -> Outcome {
    let (plain, expected) = golden("deepseek_v4")?;
    let folder = tempfile::tempdir()?;
    let source = plain.checkpoint().path();
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(source.join("config.json"))?)?;
    config["mlp_layer_types"] = serde_json::json!(["hash_moe"]);
    std::fs::write(folder.path().join("config.json"), config.to_string())?;
    let mut tensors = candle_core::safetensors::load(source.join("model.safetensors"), CPU)?;
    tensors.remove("model.layers.0.ffn.gate.bias");
    let vocabulary = config["vocab_size"].as_u64().unwrap() as usize;
    let table = Tensor::new(&[[1i64, 4]], CPU)?.repeat((vocabulary, 1))?;
    tensors.insert("model.layers.0.ffn.gate.tid2eid".into(), table);
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors"))?;
    let models = [Model::open(&folder)?, plain];

    let x = &expected["input"];
    let tokens = Tensor::zeros(21, DType::U32, CPU)?;
    let ctx = &Context::cpu();
    let comm = &mut ThreadComm::solo();
    let input = Matrix::from_slice(ctx, &values(x)?, [21, 16])?;
    let token_ids = Matrix::<i32>::zeros(ctx, [21, 1])?;
    let mut routings = Vec::new();
    let mut saved = Vec::new();
    for model in &models {
        let layer = MoeLayer::from_pretrained(model, 0, &VarMap::new(), DType::F32, CPU)?;
        routings.push(layer.route_with(x, &layer.router_options().token_ids(&tokens))?);
        let options = RouteOptions::default().token_ids(&token_ids);
        let mut block = MoeBlock::<f32>::load(ctx, comm, model, 0)?;
        saved.push(block.forward(
            ctx,
            comm,
            &input,
            &mut Matrix::zeros(ctx, [21, 16])?,
            options,
        )?);
    }
    // Logits of its own would change the pooled loss.
    routings[0].logits = routings[0].logits.neg()?;
    ctx.zero(&mut saved[0].routing.logits)?;
    let layer = MoeLayer::from_pretrained(&models[1], 0, &VarMap::new(), DType::F32, CPU)?;
    let block = MoeBlock::<f32>::load(ctx, comm, &models[1], 0)?;
    let wanted = layer.router_aux_loss(&routings[1..])?.to_scalar::<f32>()?;
    ensure!(wanted > 0.0);
    for (layers, wanted) in [(0..2, wanted), (0..1, 0.0)] {
        ensure!(layer.router_aux_loss(&routings[layers.clone()])?.to_scalar::<f32>()? == wanted);
        ensure!(block.add_aux_loss(ctx, comm, &mut saved[layers], 1.0)? == wanted);
    }
    Ok(())
}

fn tiny_qwen3() -> Outcome<(Model, HashMap<String, Tensor>)> {
    let expected =
        candle_core::safetensors::load(own_file("tiny-qwen3/expected.safetensors")?, CPU)?;
    Ok((Model::open(own_file("tiny-qwen3/model")?)?, expected))
}

fn a_whole_qwen3_gives_the_logits_of_transformers() -> Outcome {
    let (model, expected) = tiny_qwen3()?;
    let on_rank = |ranks: &Ranks| {
        let logits = Decoder::load(ranks, &model, CPU)?.logits(&expected["tokens"])?;
        expect_near("the logits", &logits, &expected["logits"], 1e-5)
    };
    on_rank(&Ranks::solo())?;
    Ranks::run(4, on_rank).map(drop)
}

fn the_aux_loss_is_that_of_transformers() -> Outcome {
    let (model, expected) = tiny_qwen3()?;
    let vars = VarMap::new();
    let layers =
        (0..3).map(|layer| MoeLayer::from_pretrained(&model, layer, &vars, DType::F32, CPU));
    let layers = layers.collect::<Result<Vec<_>, _>>()?;
    let route = |(at, layer): (usize, &MoeLayer)| {
        layer.route(&expected[&format!("input.{at}")], Some(&expected["padding"]))
    };
    let routings = layers.iter().enumerate().map(route).collect::<Result<Vec<_>, _>>()?;
    let loss = layers[0].router_aux_loss(&routings)?;
    expect_near("the loss", &loss, &expected["aux_loss"], 1e-5)?;
    let found = gradient(&loss.backward()?, &layers[2].weights().router)?;
    expect_near("its gradient", &found, &expected["last_router_grad"], 1e-5)
}
