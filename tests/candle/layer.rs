//! The layer against the same in plain candle ops.

use anyhow::ensure;
use candle_core::{DType, Device, Module, Tensor, Var};
use fused_moe::ErrorKind::{Argument, Index};
use fused_moe::candle_0_11::{MoeLayer, RouterOptions, Weights};
use fused_moe::layer::LayerConfig;
use fused_moe::shard::ExpertMap;

use crate::common::{Outcome, Sim, skip, tests};
use crate::plain::PlainLayer;
use crate::tensors::{CPU, backward, expect_error, expect_near, gradient, noise, values, variable};

tests! {
    every_candle_device: matches_plain_candle, trains_only_variables, padding_has_no_effect,
        one_graph_gives_its_gradients_again, both_backward_passes_agree, refuses_wrong_tensors, takes_no_tokens;
    cpu: takes_any_layout, computed_weights_are_given_in_each_step,
        a_pass_inside_another_keeps_its_gradients;
    candle_cuda: keeps_to_the_order_of_its_stream, forward_does_not_wait;
}

pub const HIDDEN: usize = 32;
pub const INNER: usize = 16;
pub const EXPERTS: usize = 6;
pub const TOPK: usize = 2;
const TOKENS: usize = 24;

/// The tokens, the router, `gate_up` and `down`.
pub fn inputs() -> Outcome<[Tensor; 4]> {
    let quarter = |tensor: Tensor| tensor / 4.0;
    Ok([
        noise(1, (TOKENS, HIDDEN))?,
        quarter(noise(2, (EXPERTS, HIDDEN))?)?,
        quarter(noise(3, (EXPERTS, 2 * INNER, HIDDEN))?)?,
        quarter(noise(4, (EXPERTS, HIDDEN, INNER))?)?,
    ])
}

pub fn config(ranks: usize) -> Outcome<LayerConfig> {
    Ok(LayerConfig::new(HIDDEN, TOPK, ExpertMap::blocks(EXPERTS, ranks)?))
}

fn layer_of(
    config: LayerConfig,
    [router, gate_up, down]: [&Tensor; 3],
) -> candle_core::Result<MoeLayer> {
    MoeLayer::new(
        config,
        Weights::new(router, gate_up, down),
        RouterOptions::softmax().normalized(),
    )
}

fn variables(dtypes: [DType; 4], device: &Device) -> Outcome<Vec<Var>> {
    inputs()?.iter().zip(dtypes).map(|(tensor, dtype)| variable(tensor, dtype, device)).collect()
}

fn dout() -> Outcome<Tensor> {
    noise(5, (TOKENS, HIDDEN))
}

/// The output and the four gradients for the first `tokens`, from plain candle in f32.
fn expected(tokens: usize) -> Outcome<(Tensor, [Tensor; 4])> {
    let [x, router, gate_up, down] = inputs()?;
    let (x, plain) = (
        Var::from_tensor(&x.narrow(0, 0, tokens)?)?,
        PlainLayer::new(&router, &gate_up, &down, TOPK)?,
    );
    let y = plain.forward(&x)?;
    let store = backward(&y, &dout()?.narrow(0, 0, tokens)?)?;
    let [drouter, dgate_up, ddown] = plain.gradients(&store)?;
    Ok((y, [gradient(&store, &x)?, drouter, dgate_up, ddown]))
}

fn matches_plain_candle(device: &Device) -> Outcome {
    use DType::{BF16, F32};
    let (y, gradients) = expected(TOKENS)?;
    for (config, dtypes, tolerance) in [
        (config(1)?, [F32; 4], 1e-5),
        (config(1)?.subbatch_rows(128), [F32; 4], 1e-5),
        (config(1)?.keep_activations(), [F32; 4], 1e-5),
        (config(1)?, [BF16; 4], 1e-2),
        (config(1)?, [BF16, F32, BF16, BF16], 1e-2),
        (config(1)?.fp8(), [BF16; 4], 1e-1),
    ] {
        let (what, vars) = (format!("{config:?} {dtypes:?}"), variables(dtypes, device)?);
        let found = layer_of(config, [&vars[1], &vars[2], &vars[3]])?.forward(&vars[0])?;
        expect_near(&what, &found, &y, tolerance)?;
        let store = backward(&found, &dout()?)?;
        for (at, (var, expected)) in vars.iter().zip(&gradients).enumerate() {
            expect_near(
                &format!("gradient {at} of {what}"),
                &gradient(&store, var)?,
                expected,
                tolerance,
            )?;
        }
    }
    Ok(())
}

fn trains_only_variables(device: &Device) -> Outcome {
    let ((_, gradients), vars) = (expected(TOKENS)?, variables([DType::F32; 4], device)?);
    for trained in 0..16 {
        let is_trained = |at: usize| trained >> at & 1 == 1;
        let all = [0, 1, 2, 3].map(|at| {
            if is_trained(at) { vars[at].as_tensor().clone() } else { vars[at].detach() }
        });
        let y = layer_of(config(1)?, [&all[1], &all[2], &all[3]])?.forward(&all[0])?;
        ensure!(y.track_op() == (trained != 0));
        let store = backward(&y, &dout()?)?;
        for (at, tensor) in all.iter().enumerate() {
            match is_trained(at) {
                true => expect_near(
                    &format!("{at} of {trained:b}"),
                    &gradient(&store, tensor)?,
                    &gradients[at],
                    1e-5,
                )?,
                false => ensure!(store.get(tensor).is_none()),
            }
        }
    }
    Ok(())
}

fn padding_has_no_effect(device: &Device) -> Outcome {
    const LIVE: usize = 17;
    let ((y, gradients), vars) = (expected(LIVE)?, variables([DType::F32; 4], device)?);
    let layer = layer_of(config(1)?, [&vars[1], &vars[2], &vars[3]])?;
    let padding = Tensor::from_iter((0..TOKENS).map(|token| u8::from(token >= LIVE)), device)?;
    let nan = Tensor::full(f32::NAN, (TOKENS - LIVE, HIDDEN), CPU)?;
    vars[0].set(&Tensor::cat(&[&inputs()?[0].narrow(0, 0, LIVE)?, &nan], 0)?.to_device(device)?)?;
    let routing = layer.route(&vars[0], Some(&padding.reshape((2, ()))?))?;
    ensure!(routing.ids.to_vec2::<u32>()?[LIVE] == [u32::MAX; TOPK]);
    let found = layer.run_experts(&vars[0], &routing.ids, &routing.weights)?;
    let padded = |tensor: &Tensor| tensor.pad_with_zeros(0, 0, TOKENS - LIVE);
    expect_near("y", &found, &padded(&y)?, 1e-5)?;
    let store = backward(&found, &dout()?)?;
    expect_near("dx", &gradient(&store, &vars[0])?, &padded(&gradients[0])?, 1e-5)?;
    (1..4).try_for_each(|at| {
        expect_near("a gradient", &gradient(&store, &vars[at])?, &gradients[at], 1e-5)
    })
}

fn one_graph_gives_its_gradients_again(device: &Device) -> Outcome {
    let vars = variables([DType::F32; 4], device)?;
    let y = layer_of(config(1)?, [&vars[1], &vars[2], &vars[3]])?.forward(&vars[0])?;
    let (once, twice) = (backward(&y, &dout()?)?, backward(&y, &(dout()? * 2.0)?)?);
    for var in &vars {
        let doubled = (gradient(&once, var)?.to_device(CPU)? * 2.0)?;
        expect_near("the second pass", &gradient(&twice, var)?, &doubled, 0.0)?;
    }
    Ok(())
}

/// The weights are used twice, and the tokens by candle's own ops too.
fn both_backward_passes_agree(device: &Device) -> Outcome {
    let vars = variables([DType::F32; 4], device)?;
    let layer = layer_of(config(1)?, [&vars[1], &vars[2], &vars[3]])?;
    let loss = layer.forward(&layer.forward(&vars[0])?)?.mul(&vars[0])?;
    let (ours, theirs) = (fused_moe::candle_0_11::backward(&loss)?, loss.backward()?);
    vars.iter().try_for_each(|var| {
        expect_near("a gradient", &gradient(&ours, var)?, &gradient(&theirs, var)?, 1e-6)
    })
}

fn a_pass_inside_another_keeps_its_gradients(_: &fused_moe::Context) -> Outcome {
    use candle_core::{CpuStorage, Layout, Result, Shape};
    /// The identity, with the gradient of a layer that it computes again.
    struct Recomputed(MoeLayer);
    impl candle_core::CustomOp1 for Recomputed {
        fn name(&self) -> &'static str {
            "recomputed"
        }
        fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
            Ok((x.clone(), layout.shape().clone()))
        }
        fn bwd(&self, x: &Tensor, _: &Tensor, dout: &Tensor) -> Result<Option<Tensor>> {
            let x = Var::from_tensor(&x.detach())?;
            Ok(self.0.forward(&x)?.mul(dout)?.backward()?.remove(&x))
        }
    }
    let vars = variables([DType::F32; 4], CPU)?;
    let layer = layer_of(config(1)?, [&vars[1], &vars[2], &vars[3]])?;
    let store =
        fused_moe::candle_0_11::backward(&vars[0].apply_op1(Recomputed(layer))?.mul(&dout()?)?)?;
    expect_near("dx", &gradient(&store, &vars[0])?, &expected(TOKENS)?.1[0], 1e-5)
}

/// Tokens with a batch axis, with gaps between rows, transposed, and a broadcast gradient.
fn takes_any_layout(_: &fused_moe::Context) -> Outcome {
    let [x, router, gate_up, down] = inputs()?;
    let (x, plain) = (Var::from_tensor(&x)?, PlainLayer::new(&router, &gate_up, &down, TOPK)?);
    let expected = plain.forward(&x)?;
    let dx = gradient(&expected.sum_all()?.backward()?, &x)?;
    let turned = |tensor: &Tensor| tensor.t()?.contiguous()?.t();
    let layer = layer_of(config(1)?, [&turned(&router)?, &turned(&gate_up)?, &turned(&down)?])?;
    let batched = x.reshape((4, (), HIDDEN))?;
    for tokens in [
        batched.clone(),
        batched.pad_with_zeros(2, 3, 2)?.narrow(2, 3, HIDDEN)?,
        batched.pad_with_zeros(1, 1, 1)?.narrow(1, 1, TOKENS / 4)?,
        turned(&batched)?,
    ] {
        let y = layer.forward(&tokens)?;
        expect_near("y", &y, &expected.reshape(batched.shape())?, 1e-5)?;
        expect_near("dx", &gradient(&y.sum_all()?.backward()?, &x)?, &dx, 1e-5)?;
    }
    Ok(())
}

fn computed_weights_are_given_in_each_step(_: &fused_moe::Context) -> Outcome {
    let ((_, gradients), vars) = (expected(TOKENS)?, variables([DType::F32; 4], CPU)?);
    let half = Var::from_tensor(&(vars[3].detach() / 2.0)?)?;
    let down = (half.as_tensor() * 2.0)?;
    expect_error(layer_of(config(1)?, [&vars[1], &vars[2], &down]), Argument, &["`with_weights`"])?;
    let layer = layer_of(config(1)?, [&vars[1], &vars[2], &down.zeros_like()?])?;
    expect_error(
        layer.with_weights(Weights::new(&vars[1], &down, &down)),
        Argument,
        &["`gate_up`"],
    )?;
    let y = layer.with_weights(Weights::new(&vars[1], &vars[2], &down))?.forward(&vars[0])?;
    expect_near(
        "the gradient",
        &gradient(&backward(&y, &dout()?)?, &half)?,
        &(&gradients[3] * 2.0)?,
        1e-5,
    )
}

fn takes_no_tokens(device: &Device) -> Outcome {
    let vars = variables([DType::F32; 4], device)?;
    let y = layer_of(config(1)?, [&vars[1], &vars[2], &vars[3]])?
        .forward(&vars[0].detach().narrow(0, 0, 0)?)?;
    ensure!(y.dims() == [0, HIDDEN]);
    // candle's own kernels cannot be launched on nothing.
    if device.is_cpu() {
        ensure!(values(&gradient(&y.backward()?, &vars[3])?)?.iter().all(|&value| value == 0.0));
    }
    Ok(())
}

fn refuses_wrong_tensors(device: &Device) -> Outcome {
    use DType::{BF16, F16, F32};
    let (vars, odd) = (variables([F32; 4], device)?, variables([BF16, F16, BF16, F16], device)?);
    let new = |weights| layer_of(config(1).unwrap(), weights);
    expect_error(
        new([&vars[1], &vars[3], &vars[3]]),
        Argument,
        &["`gate_up`", "[6, 32, 16]", "[6, 32, 32]"],
    )?;
    expect_error(new([&odd[1], &vars[2], &vars[3]]), Argument, &["`router` is f16"])?;
    expect_error(new([&vars[1], &odd[2], &vars[3]]), Argument, &["bf16", "f32"])?;
    expect_error(new([&vars[1], &vars[2], &odd[3]]), Argument, &["`down` is f16"])?;
    expect_error(
        layer_of(config(1)?.fp8(), [&vars[1], &vars[2], &vars[3]]),
        Argument,
        &["FP8", "bf16"],
    )?;

    let layer = new([&vars[1], &vars[2], &vars[3]])?;
    expect_error(layer.forward(&odd[0]), Argument, &["`x` is bf16, expected f32"])?;
    expect_error(layer.forward(&vars[3]), Argument, &["[6, 32, 16]", "[.., 32]"])?;
    let weights = layer.route(&vars[0], None)?.weights;
    let ids = Tensor::new(&[[0u32, 6]; TOKENS], device)?;
    expect_error(layer.run_experts(&vars[0], &ids, &weights), Index, &["6"])?;
    let [x, ids] = [&*vars[0], &ids].map(|tensor| tensor.reshape((4, 6, ())).unwrap());
    let turned = weights.reshape((6, 4, TOPK))?;
    expect_error(layer.run_experts(&x, &ids, &turned), Argument, &["[6, 4]", "[4, 6]"])?;
    let mask = Tensor::new(&[[0u8; 4]; 6], device)?;
    expect_error(layer.route(&x, Some(&mask)), Argument, &["`padding`", "[6, 4]"])?;
    expect_near("y after the errors", &layer.forward(&vars[0])?, &expected(TOKENS)?.0, 1e-5)
}

fn keeps_to_the_order_of_its_stream(device: &Device) -> Outcome {
    let vars = variables([DType::F32; 4], device)?;
    let layer = layer_of(config(1)?, [&vars[1], &vars[2], &vars[3]])?;
    expect_error(layer.forward(&inputs()?[0]), Argument, &["`x` is on Cpu"])?;
    let is_per_thread = fused_moe::candle_0_11::context(device)?.raw_stream().unwrap().addr() == 2;
    // It only borrows the tensors: candle would free them on that thread's stream, without a wait.
    let elsewhere = || match is_per_thread {
        true => expect_error(layer.forward(&vars[0]), Argument, &["new_cuda_with_stream"]),
        false => expect_near("y", &layer.forward(&vars[0])?, &expected(TOKENS)?.0, 1e-5),
    };
    std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap())
}

fn forward_does_not_wait(device: &Device) -> Outcome {
    let sim = Sim::find().ok_or_else(|| skip("needs the simulator: use scripts/sim"))?;
    let vars = variables([DType::BF16; 4], device)?;
    for config in [config(1)?, config(1)?.fp8()] {
        let layer = layer_of(config, [&vars[1], &vars[2], &vars[3]])?;
        sim.take_counters();
        layer.forward(&vars[0])?;
        let counted = sim.take_counters();
        assert_eq!([counted.host_waits, counted.copies_to_host, counted.gemm_calls], [0; 3]);
    }
    Ok(())
}
