//! The gated activation.

use candle_core::{Result, Tensor};

use crate::candle_0_11::autograd::record;
use crate::candle_0_11::memory::{Output, floats, with_float};
use crate::candle_0_11::{borrow, context};
use crate::ops::{self, SwigluGrads, SwigluOptions};

/// `silu(gate) · up`, `[.., I]`, of `x` `[.., 2I]` with the gate first. The options can add a
/// [clamp](SwigluOptions::clamp).
pub fn swiglu(x: &Tensor, options: SwigluOptions<'static>) -> Result<Tensor> {
    let x = floats("swiglu", "x", x)?;
    let ctx = context(x.device())?;
    let mut y = Output::per_row(&x, x.dtype(), x.dims()[x.rank() - 1] / 2)?;
    with_float!(x.dtype(), T => ops::swiglu(&ctx, borrow(&x)?.view::<T>()?, y.view::<T>()?, options)?);

    let inputs = [x.clone()];
    record("swiglu", y, &inputs, move |dy| {
        let ctx = context(x.device())?;
        let mut dx = Output::like(&x)?;
        with_float!(x.dtype(), T => {
            let x = borrow(&x)?;
            let dy = borrow(dy)?;
            let grads = SwigluGrads::new(dx.view::<T>()?);
            ops::swiglu_bwd(&ctx, x.view::<T>()?, dy.view::<T>()?, grads, options)?
        });
        Ok(vec![Some(dx.tensor()?)])
    })
}
