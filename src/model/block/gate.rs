//! The narrow projections that decide weights: the router's, and the shared expert's gate.

use crate::error::ensure;
use crate::ops;
use crate::tensor::with_float;
use crate::{Context, DType, Dyn, Float, Result, View, ViewMut};

/// A weight `[N, H]` of f32 or bf16, whatever the tokens are. Its outputs are f32.
#[derive(Clone, Copy)]
pub(super) struct Gate<'a>(View<'a, Dyn>);

impl<'a> Gate<'a> {
    pub fn new(weight: View<'a, Dyn>) -> Result<Self> {
        let dtype = weight.dtype();
        ensure!(matches!(dtype, DType::F32 | DType::BF16), "a router is f32 or bf16, not {dtype}");
        Ok(Self(weight))
    }

    pub fn logits<T: Float>(
        self,
        ctx: &Context,
        x: View<'_, T>,
        bias: Option<View<'_, f32>>,
        out: ViewMut<'_, f32>,
    ) -> Result<()> {
        with_float!(self.0.dtype(), W => ops::router_logits(ctx, x, self.0.typed::<W>()?, out, bias))
    }

    /// **Adds** the gradients of the tokens and of the weight, where there are buffers for them.
    pub fn add_grads<T: Float>(
        self,
        ctx: &Context,
        x: View<'_, T>,
        dlogits: View<'_, f32>,
        dx: Option<ViewMut<'_, T>>,
        dweight: Option<ViewMut<'_, f32>>,
    ) -> Result<()> {
        let op = ctx.op("MoeBlock")?;
        op.expect("dlogits", dlogits, [x.rows(), self.0.rows()])?;
        if let Some(dx) = dx {
            op.expect("dx", dx.view(), x.shape())?;
            with_float!(self.0.dtype(), W => ops::add_router_dgrad(ctx, dlogits, self.0.typed::<W>()?, dx))?;
        }
        let Some(dweight) = dweight else { return Ok(()) };
        op.expect("the router's gradient", dweight.view(), self.0.shape())?;
        ops::add_router_wgrad(ctx, dlogits, x, dweight)
    }
}
