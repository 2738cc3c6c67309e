//! The router's GEMM and its two gradients, in every mix of types.

use anyhow::ensure;
use fastrand::Rng;
use fused_moe::DType::{self, BF16, F32};
use fused_moe::comm::ThreadComm;
use fused_moe::layer::{Gradients, LayerConfig, MoeLayer, Router, SwigluExperts, WeightPass};
use fused_moe::ops::{self, RouterOptions, ZLossOptions};
use fused_moe::shard::ExpertMap;
use fused_moe::{Context, Float, Matrix, ViewMut};

use super::{random, upload};
use crate::common::ranks::relative_error;
use crate::common::{Array, Outcome, tests, typed};
use crate::gemm::{ALL_BACKENDS, on_backends};
use crate::reference::gemm as reference;
use crate::reference::layer::{Rows, round};

tests! {
    every_device: have_the_accuracy_of_f32, padding_that_holds_nan_changes_no_gradient;
}

/// Values with all the bits that `dtype` holds.
fn noise(rng: &mut Rng, dtype: DType, [rows, cols]: [usize; 2]) -> Rows {
    let mut value = || round(dtype, (2.0 * rng.f64() - 1.0) as f32);
    (0..rows).map(|_| (0..cols).map(|_| value()).collect()).collect()
}

fn layer<T: Float>(ctx: &Context, hidden: usize, experts: usize) -> Outcome<MoeLayer<T>> {
    let config = LayerConfig::new(hidden, 2, ExpertMap::blocks(experts, 1)?);
    Ok(MoeLayer::new(ctx, &mut ThreadComm::solo(), config)?)
}

fn check<T: Float, W: Float>(ctx: &Context, [tokens, hidden, experts]: [usize; 3]) -> Outcome {
    let rng = &mut Rng::with_seed(1);
    let x = noise(rng, T::DTYPE, [tokens, hidden]);
    let weight = noise(rng, W::DTYPE, [experts, hidden]);
    let dlogits = noise(rng, F32, [tokens, experts]);
    let layer = layer::<T>(ctx, hidden, experts)?;
    let device_weight = upload::<W>(ctx, hidden, &weight)?;
    let router = Router::new(&device_weight, RouterOptions::softmax());
    let (device_x, device_dlogits) =
        (upload::<T>(ctx, hidden, &x)?, upload(ctx, experts, &dlogits)?);
    // Two bf16 terms of each operand would leave an error of 1e-5.
    let expect_near = |name: &str, found: Vec<f32>, wanted: Vec<f32>, limit: f64| {
        let error = relative_error(&found, &wanted);
        ensure!(error <= limit, "{name} is off by {error:e} for {} and {}", T::DTYPE, W::DTYPE);
        Ok(())
    };

    let wanted = x.iter().flat_map(|x| reference::forward(x, &weight));
    let found = layer.route(ctx, &router, &device_x)?.logits.to_vec(ctx)?;
    expect_near("logits", found, wanted.collect(), 2e-6)?;

    let mut dx = upload::<T>(ctx, hidden, &x)?;
    layer.logits_bwd(ctx, &router, &device_dlogits, &mut dx)?;
    let sums = dlogits.iter().flat_map(|row| reference::dgrad(row, &weight));
    let wanted = sums.zip(x.concat()).map(|(sum, old)| round(T::DTYPE, sum + old));
    // In bf16, a sum that all but ties may round the other way.
    let limit = if T::DTYPE == F32 { 2e-6 } else { 2e-4 };
    expect_near("dx", Array::read(ctx, dx.view())?.floats().concat(), wanted.collect(), limit)?;

    let mut dweight = upload::<f32>(ctx, hidden, &weight)?;
    layer.add_router_grads(ctx, &device_x, &device_dlogits, &mut dweight)?;
    let sums = reference::wgrad(&dlogits, &x, [experts, hidden]).concat();
    let wanted = sums.iter().zip(weight.concat()).map(|(sum, old)| sum + old);
    expect_near("dweight", dweight.to_vec(ctx)?, wanted.collect(), 5e-6)
}

fn have_the_accuracy_of_f32(ctx: &Context) -> Outcome {
    on_backends(ctx, ALL_BACKENDS, || {
        for (tokens, weight) in [(BF16, BF16), (BF16, F32), (F32, BF16), (F32, F32)] {
            // The second has sizes that tensor cores don't take.
            for sizes in [[70, 136, 72], [9, 20, 6]] {
                typed!(float T = tokens, float W = weight => check::<T, W>(ctx, sizes))?;
            }
        }
        // Two runs of tokens in the weight's gradient.
        check::<fused_moe::bf16, f32>(ctx, [1030, 8, 8])
    })
}

/// The gradients of the tokens and of the router, where token 2 is padding and holds `filler`.
fn gradients<T: Float>(ctx: &Context, experts: usize, filler: f32) -> Outcome<Vec<f32>> {
    let (rng, [tokens, hidden, inner]) = (&mut Rng::with_seed(1), [5, 16, 8]);
    let mut draw = |shape: [usize; 2]| upload::<T>(ctx, shape[1], &random(rng, shape, 1.0));
    let gate = draw([experts, hidden])?;
    let (gate_up, down) = (draw([experts * 2 * inner, hidden])?, draw([experts * hidden, inner])?);
    let (dout, mut out, mut dx) =
        (draw([tokens, hidden])?, draw([tokens, hidden])?, draw([tokens, hidden])?);
    let mut x = random(rng, [tokens, hidden], 1.0);
    x[2][3] = filler;
    let x = upload::<T>(ctx, hidden, &x)?;
    let mask = Matrix::from_slice(ctx, &[0u8, 0, 1, 0, 0], [tokens, 1])?;

    let (layer, comm) = (layer::<T>(ctx, hidden, experts)?, &mut ThreadComm::solo());
    let router = Router::new(&gate, RouterOptions::softmax().normalized().padding(&mask));
    let routed = SwigluExperts::new(&gate_up, &down)?;
    let saved = layer.forward(ctx, comm, &router, &routed, &x, &mut out)?;
    let mut z_loss = |dlogits: ViewMut<'_, f32>| {
        ops::z_loss_bwd(ctx, &saved.routing.logits, dlogits, ZLossOptions::new(0.1).padding(&mask))
    };
    let gradients = Gradients::new(&dout, &mut dx, WeightPass::Frozen).losses(&mut z_loss);
    let dlogits = layer.backward(ctx, comm, &router, &routed, &saved, gradients)?;
    let mut dgate = Matrix::zeros(ctx, gate.shape())?;
    layer.add_router_grads(ctx, &x, &dlogits, &mut dgate)?;
    Ok([Array::read(ctx, dx.view())?.floats().concat(), dgate.to_vec(ctx)?].concat())
}

fn padding_that_holds_nan_changes_no_gradient(ctx: &Context) -> Outcome {
    on_backends(ctx, ALL_BACKENDS, || {
        for (dtype, experts) in [(BF16, 8), (BF16, 3), (F32, 8)] {
            let run = |filler| typed!(float T = dtype => gradients::<T>(ctx, experts, filler));
            let clean = run(0.0)?;
            assert!(clean[5 * 16..].iter().all(|value| value.is_normal()));
            assert_eq!([run(f32::NAN)?, run(f32::INFINITY)?], [clean.clone(), clean], "{dtype}");
        }
        Ok(())
    })
}
