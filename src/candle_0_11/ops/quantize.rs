//! FP8, as e4m3: candle has no e5m2.

use candle_core::{DType, Result, Tensor};

use crate::candle_0_11::autograd::expect_no_gradient;
use crate::candle_0_11::memory::{Output, expect_float, floats, read, typed, with_float};
use crate::candle_0_11::{borrow, context};
use crate::{F8E4M3, QuantizedView, QuantizedViewMut, Scheme, ops};

/// FP8 codes together with their scales.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Quantized {
    /// e4m3, in the shape of the values. Blocks lie in the matrix of all their rows.
    pub codes: Tensor,
    /// A matrix of the scheme's [shape](Scheme::scale_shape): f32, or i32 if they are packed.
    pub scales: Tensor,
    /// How the values are quantised.
    pub scheme: Scheme,
}

impl Quantized {
    /// Pairs codes and scales that come from elsewhere. [`dequantize`] checks that they fit.
    pub fn new(codes: Tensor, scales: Tensor, scheme: Scheme) -> Self {
        Self { codes, scales, scheme }
    }
}

fn scale_type(scheme: Scheme) -> DType {
    if scheme.scale_dtype() == crate::DType::F32 { DType::F32 } else { DType::I32 }
}

/// Quantises `x` `[.., C]`. It has no gradient. See [`ops::quantize`].
pub fn quantize(x: &Tensor, scheme: Scheme) -> Result<Quantized> {
    expect_no_gradient("quantize", "x", x)?;
    let device = x.device();
    let x = floats("quantize", "x", x)?;
    let ctx = context(device)?;
    let values = borrow(&x)?;
    let mut codes = Output::new(device, DType::F8E4M3, x.shape())?;
    let shape = scheme.scale_shape(values.untyped().shape());
    let mut scales = Output::new(device, scale_type(scheme), &shape)?.zeroed()?;
    let out = QuantizedViewMut::new(codes.view::<F8E4M3>()?, scales.untyped(), scheme)?;
    with_float!(x.dtype(), X => ops::quantize(&ctx, values.view::<X>()?, out, Default::default())?);
    Ok(Quantized::new(codes.tensor()?, scales.tensor()?, scheme))
}

/// Each code times its scale, as `dtype`. It has no gradient. See [`ops::dequantize`].
pub fn dequantize(x: &Quantized, dtype: DType) -> Result<Tensor> {
    const OP: &str = "dequantize";
    expect_float(OP, "dtype", dtype)?;
    expect_no_gradient(OP, "codes", &x.codes)?;
    expect_no_gradient(OP, "scales", &x.scales)?;
    let device = x.codes.device();
    let codes = typed(OP, "codes", &x.codes, DType::F8E4M3)?;
    let ctx = context(device)?;
    let mut out = Output::new(device, dtype, codes.shape())?;
    let scales = typed(OP, "scales", &x.scales, scale_type(x.scheme))?;
    read([&codes, &scales], |[codes, scales]| {
        let x = QuantizedView::new(codes.typed::<F8E4M3>()?, scales, x.scheme)?;
        with_float!(dtype, Y => ops::dequantize(&ctx, x, out.untyped().typed::<Y>()?, Default::default()))
    })?;
    out.tensor()
}
