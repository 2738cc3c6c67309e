//! Published blocks under candle's autograd.

use std::collections::HashMap;

use anyhow::ensure;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::VarMap;
use fused_moe::ErrorKind;
use fused_moe::candle_0_11::{MoeLayer, Ranks};
use fused_moe::model::Model;

use crate::common::{Outcome, data_file, own_file, tests};
use crate::granite::model::Decoder;
use crate::tensors::{CPU, backward, expect_error, expect_near, gradient, values, variable};

tests! {
    every_candle_device: every_family_agrees, replays_recorded_ids;
    no_device: a_whole_qwen3_gives_the_logits_of_transformers, the_aux_loss_is_that_of_transformers;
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
