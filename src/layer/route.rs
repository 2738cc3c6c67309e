//! The first stage: logits, and the choice of experts. And its gradients.

use super::MoeLayer;
use crate::device::Op;
use crate::ops::{self, RouterOptions};
use crate::{Context, Float, Matrix, Result, View, ViewMut};

/// A router's weight `[E, H]`, the same on every rank, and its options. The weight may be f32 in a
/// bf16 layer.
#[derive(Clone, Copy, Debug)]
#[doc(alias("gate", "TopKRouter"))]
pub struct Router<'a, W> {
    weight: View<'a, W>,
    options: RouterOptions<'a>,
}

impl<'a, W: Float> Router<'a, W> {
    /// Borrows the weight.
    pub fn new(weight: impl Into<View<'a, W>>, options: RouterOptions<'a>) -> Self {
        Self { weight: weight.into(), options }
    }
}

/// The result of [`MoeLayer::route`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Routing {
    /// `[T, E]`: `x · weightᵀ`, in f32 whatever the layer's precision.
    pub logits: Matrix<f32>,
    /// `[T, K]`: each token's experts, best first.
    pub ids: Matrix<i32>,
    /// `[T, K]`: their weights.
    pub weights: Matrix<f32>,
}

impl Routing {
    pub(crate) fn scratch(
        ctx: &Context,
        tokens: usize,
        experts: usize,
        topk: usize,
    ) -> Result<Self> {
        Ok(Self {
            logits: Matrix::scratch(ctx, [tokens, experts])?,
            ids: Matrix::scratch(ctx, [tokens, topk])?,
            weights: Matrix::scratch(ctx, [tokens, topk])?,
        })
    }
}

impl<T: Float> MoeLayer<T> {
    /// Chooses the experts of the tokens `x` `[T, H]`. No other rank takes part.
    pub fn route<'a, W: Float>(
        &self,
        ctx: &Context,
        router: &Router<'_, W>,
        x: impl Into<View<'a, T>>,
    ) -> Result<Routing> {
        let x = x.into();
        let config = &self.setup.config;
        let op = ctx.op("route")?;
        op.expect_cols("x", x, config.hidden)?;
        self.expect_router(op, router)?;

        let mut routing = Routing::scratch(ctx, x.rows(), config.experts.experts(), config.topk)?;
        let Routing { logits, ids, weights } = &mut routing;
        ops::router_logits(ctx, x, router.weight, logits.view_mut(), None)?;
        ops::router(ctx, &*logits, ids, weights, router.options)?;
        Ok(routing)
    }

    /// Gives `dlogits` `[T, E]`, the gradient of the routing's logits, from `dweights` `[T, K]`.
    ///
    /// Add the gradients of balancing losses to it, with [`ops::aux_loss_bwd`] and
    /// [`ops::z_loss_bwd`]. Then pass it to [`logits_bwd`](Self::logits_bwd) and
    /// [`add_router_grads`](Self::add_router_grads). The bias may have moved since the forward pass.
    pub fn route_bwd<'a, W: Float>(
        &self,
        ctx: &Context,
        router: &Router<'_, W>,
        routing: &Routing,
        dweights: impl Into<View<'a, f32>>,
    ) -> Result<Matrix<f32>> {
        let Routing { logits, ids, .. } = routing;
        let mut dlogits = Matrix::scratch(ctx, logits.shape())?;
        ops::router_bwd(ctx, logits, ids, dweights, &mut dlogits, router.options)?;
        Ok(dlogits)
    }

    /// **Adds** the router's part, `dlogits · weight` in f32, to the tokens' gradient `dx` `[T, H]`.
    #[doc(alias("dgrad"))]
    pub fn logits_bwd<'a, 'b, W: Float>(
        &self,
        ctx: &Context,
        router: &Router<'_, W>,
        dlogits: impl Into<View<'a, f32>>,
        dx: impl Into<ViewMut<'b, T>>,
    ) -> Result<()> {
        let (dlogits, dx) = (dlogits.into(), dx.into());
        let op = ctx.op("logits_bwd")?;
        let [experts, hidden] = self.expect_router(op, router)?;
        op.expect_cols("dlogits", dlogits, experts)?;
        op.expect("dx", dx.view(), [dlogits.rows(), hidden])?;
        ops::add_router_dgrad(ctx, dlogits, router.weight, dx)
    }

    /// **Adds** the gradient of the router's weight, `dlogitsᵀ · x` in f32, to `dweight` `[E, H]`.
    ///
    /// `x` and `dlogits` may be any range of this rank's rows, and what is added depends on no
    /// other row. The sum over the ranks is the caller's. A token whose `dlogits` are all zero, as
    /// those of padding are, adds nothing, even if it holds NaN.
    #[doc(alias("wgrad"))]
    pub fn add_router_grads<'a, 'b, 'c>(
        &self,
        ctx: &Context,
        x: impl Into<View<'a, T>>,
        dlogits: impl Into<View<'b, f32>>,
        dweight: impl Into<ViewMut<'c, f32>>,
    ) -> Result<()> {
        let (x, dlogits, dweight) = (x.into(), dlogits.into(), dweight.into());
        let op = ctx.op("add_router_grads")?;
        let [experts, hidden] = self.router_shape();
        op.expect_cols("x", x, hidden)?;
        op.expect("dlogits", dlogits, [x.rows(), experts])?;
        op.expect("dweight", dweight.view(), [experts, hidden])?;
        ops::add_router_wgrad(ctx, dlogits, x, dweight)
    }

    fn router_shape(&self) -> [usize; 2] {
        [self.setup.config.experts.experts(), self.setup.config.hidden]
    }

    /// Checks the router's weight, and gives its shape.
    pub(super) fn expect_router<W>(
        &self,
        op: Op<'_>,
        router: &Router<'_, W>,
    ) -> Result<[usize; 2]> {
        op.expect("router", router.weight, self.router_shape()).map(|()| self.router_shape())
    }
}
