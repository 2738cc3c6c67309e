//! AdamW against candle's own.

use anyhow::ensure;
use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, DType, Device, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};
use fused_moe::ErrorKind::Argument;
use fused_moe::candle_0_11::AdamW;

use crate::common::{Outcome, tests};
use crate::tensors::{CPU, expect_error, expect_near, noise, replace_storage, values, variable};

tests! {
    every_candle_device: matches_candle, clips_and_skips, small_steps_add_up_in_bf16,
        micro_batches_add_up_in_f32, a_master_follows_its_variable, refuses_wrong_settings, a_gradient_may_be_a_variable;
    no_device: a_failed_norm_is_forgotten;
}

pub fn params() -> ParamsAdamW {
    ParamsAdamW { lr: 0.05, beta1: 0.8, beta2: 0.9, eps: 1e-3, weight_decay: 0.3 }
}

pub fn store<'a>(gradients: impl IntoIterator<Item = (&'a Var, Tensor)>) -> Outcome<GradStore> {
    let mut store = GradStore::default();
    for (var, gradient) in gradients {
        store.insert(var, gradient.to_dtype(var.dtype())?.to_device(var.device())?);
    }
    Ok(store)
}

fn matches_candle(device: &Device) -> Outcome {
    let start = [noise(1, (2, 3, 5))?, noise(2, 7)?, noise(3, ())?, noise(4, 3)?];
    let on =
        |device| start.iter().map(|x| variable(x, DType::F32, device)).collect::<Outcome<Vec<_>>>();
    let (own, theirs) = (on(device)?, on(CPU)?);
    // The first is listed twice, as tied weights are.
    let mut ours = AdamW::new([&own[..], &own[..1]].concat(), params())?;
    let mut plain = candle_nn::AdamW::new(theirs.clone(), params())?;
    for step in 0..5 {
        // The last never has a gradient.
        let gradients =
            start[..3].iter().map(|x| noise(10 + step, x.shape())).collect::<Outcome<Vec<_>>>()?;
        ours.step(&store(own.iter().zip(gradients.clone()))?)?;
        plain.step(&store(theirs.iter().zip(gradients))?)?;
        ours.set_learning_rate(ours.learning_rate() * 0.7);
        plain.set_learning_rate(plain.learning_rate() * 0.7);
    }
    ensure!(ours.report()?.steps == 5);
    own.iter()
        .zip(&theirs)
        .try_for_each(|(own, theirs)| expect_near("a variable", own, theirs, 1e-6))
}

fn clips_and_skips(device: &Device) -> Outcome {
    let start = noise(1, 2)?;
    let (own, theirs) = (variable(&start, DType::F32, device)?, variable(&start, DType::F32, CPU)?);
    let mut ours =
        AdamW::new(vec![own.clone()], ParamsAdamW { eps: 1.0, ..params() })?.max_norm(0.5)?;
    ours.set_weight_decay(&own, 0.0)?;
    ours.step(&store([(&own, Tensor::new(&[f32::NAN, 1.0], CPU)?)])?)?;
    let report = ours.report()?;
    ensure!(report.skipped && report.steps == 0 && values(&own)? == values(&start)?);

    ours.step(&store([(&own, Tensor::new(&[3f32, 4.0], CPU)?)])?)?;
    let report = ours.report()?;
    ensure!((report.skipped, report.steps, report.gradient_norm) == (false, 1, 5.0));
    let mut plain = candle_nn::AdamW::new(
        vec![theirs.clone()],
        ParamsAdamW { eps: 1.0, weight_decay: 0.0, ..params() },
    )?;
    plain.step(&store([(&theirs, Tensor::new(&[0.3f32, 0.4], CPU)?)])?)?;
    expect_near("the clipped step", &own, &theirs, 1e-6)
}

/// Each step is −2⁻¹¹, which bf16 cannot add to 1.
fn creeping(device: &Device) -> Outcome<(Var, AdamW, GradStore)> {
    let ones = Tensor::ones(3, DType::F32, CPU)?;
    let var = variable(&ones, DType::BF16, device)?;
    let params = ParamsAdamW { lr: 1.0 / 2048.0, weight_decay: 0.0, ..Default::default() };
    Ok((var.clone(), AdamW::new(vec![var.clone()], params)?, store([(&var, ones)])?))
}

fn small_steps_add_up_in_bf16(device: &Device) -> Outcome {
    let (var, mut optimizer, gradients) = creeping(device)?;
    (0..16).try_for_each(|_| optimizer.step(&gradients))?;
    ensure!(values(&var)? == [1.0 - 16.0 / 2048.0; 3]);
    Ok(())
}

/// In bf16, a sum of these stops growing at 256.
fn micro_batches_add_up_in_f32(device: &Device) -> Outcome {
    let (_, mut optimizer, gradients) = creeping(device)?;
    (0..299).try_for_each(|_| optimizer.accumulate(&gradients))?;
    for count in [300.0, 1.0] {
        optimizer.step(&gradients)?;
        let norm = optimizer.report()?.gradient_norm;
        ensure!((norm / (count * 3f32.sqrt()) - 1.0).abs() < 1e-6, "{norm} after {count}");
    }
    Ok(())
}

fn a_master_follows_its_variable(device: &Device) -> Outcome {
    let (var, mut optimizer, gradients) = creeping(device)?;
    (0..3).try_for_each(|_| optimizer.step(&gradients))?;
    var.set(&Tensor::new(&[1f32, 0.75, -8.0], CPU)?.to_dtype(DType::BF16)?.to_device(device)?)?;
    (0..3).try_for_each(|_| optimizer.step(&gradients))?;
    // Only the element that was left alone has all six steps, which show in bf16.
    ensure!(values(&var)? == [1.0 - 8.0 / 2048.0, 0.75, -8.0], "{:?}", values(&var)?);
    Ok(())
}

fn refuses_wrong_settings(device: &Device) -> Outcome {
    let start = noise(1, 4)?;
    let (var, half) =
        (variable(&start, DType::F32, device)?, variable(&start, DType::F16, device)?);
    expect_error(AdamW::new(vec![half.clone()], params()), Argument, &["f16"])?;
    expect_error(
        AdamW::new(vec![], ParamsAdamW { beta2: 1.0, ..params() }),
        Argument,
        &["`betas`"],
    )?;
    let mut optimizer = AdamW::new(vec![var.clone()], params())?;
    expect_error(optimizer.set_weight_decay(&half, 0.0), Argument, &["not one of"])?;
    expect_error(
        optimizer.step(&store([(&var, noise(2, (2, 2))?)])?),
        Argument,
        &["[4]", "[2, 2]"],
    )?;
    optimizer.set_learning_rate(f64::NAN);
    expect_error(optimizer.step(&store([(&var, start.clone())])?), Argument, &["`learning_rate`"])?;
    ensure!(values(&var)? == values(&start)?);
    Ok(())
}

/// Each is the other's gradient, as for the loss a · b.
fn a_gradient_may_be_a_variable(device: &Device) -> Outcome {
    let after_a_step = |gradient: fn(&Tensor) -> candle_core::Result<Tensor>| {
        let [a, b] = [1, 2].map(|seed| variable(&noise(seed, 8)?, DType::F32, device));
        let (a, b, mut gradients) = (a?, b?, GradStore::default());
        gradients.insert(&a, gradient(&b.detach())?);
        gradients.insert(&b, gradient(&a.detach())?);
        AdamW::new(vec![a.clone(), b.clone()], params())?.step(&gradients)?;
        anyhow::Ok([values(&a)?, values(&b)?])
    };
    ensure!(after_a_step(|same| Ok(same.clone()))? == after_a_step(Tensor::copy)?);
    Ok(())
}

fn a_failed_norm_is_forgotten() -> Outcome {
    let (a, b) = (Var::new(&[1f32], CPU)?, Var::new(&[1f32], CPU)?);
    let gradients = || store([(&a, Tensor::new(&[3f32], CPU)?), (&b, Tensor::new(&[4f32], CPU)?)]);
    let (mut optimizer, broken) = (AdamW::new(vec![a.clone(), b.clone()], params())?, gradients()?);
    replace_storage(broken.get(&b).unwrap(), CpuStorage::F32(vec![]))?;
    expect_error(optimizer.step(&broken), Argument, &["0 elements"])?;
    optimizer.step(&gradients()?)?;
    let report = optimizer.report()?;
    ensure!((report.steps, report.gradient_norm) == (1, 5.0), "{report:?}");
    Ok(())
}
