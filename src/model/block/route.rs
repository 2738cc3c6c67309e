//! The block's logits and its choice of experts, and their gradients.

use super::gate::Gate;
use super::{Block, BlockGrads, BlockWeights, lacking, zeros};
use crate::error::ensure;
use crate::model::Role;
use crate::ops::{self, BiasOptions, Groups, IndexElement, RmsNormOptions, RouterOptions};
use crate::{Context, DType, Dyn, Error, ErrorKind, Float, Matrix, Result, View, ViewMut};

/// How a block's tokens get their experts. By default the router chooses for every token.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct RouteOptions<'a> {
    padding: Option<View<'a, u8>>,
    recorded: Option<View<'a, Dyn>>,
    token_ids: Option<View<'a, Dyn>>,
}

impl<'a> RouteOptions<'a> {
    /// Tokens whose entry of `mask` `[T, 1]` is nonzero go to no expert, not even a shared one.
    /// Their output is zero, and they add to no gradient, whatever they hold.
    pub fn padding(self, mask: impl Into<View<'a, u8>>) -> Self {
        Self { padding: Some(mask.into()), ..self }
    }

    /// Routing replay: the tokens go to the experts `ids` `[T, K]`, as recorded in a rollout. The
    /// router gives their weights, and gets its gradient. An id of −1 is an empty slot, and a token
    /// with no other is [padding](Self::padding).
    pub fn replay<I: IndexElement>(self, ids: impl Into<View<'a, I>>) -> Self {
        Self { recorded: Some(ids.into().erase()), ..self }
    }

    /// `[T, 1]`: what a layer that [routes by token id](Role::TokenExperts) needs. Others ignore it.
    pub fn token_ids<I: IndexElement>(self, ids: impl Into<View<'a, I>>) -> Self {
        Self { token_ids: Some(ids.into().erase()), ..self }
    }

    /// Whether some tokens may go to no expert.
    pub(in crate::model) fn may_pad(self) -> bool {
        self.padding.is_some() || self.recorded.is_some()
    }

    /// Writes each token's `ids` and `weights` `[T, K]`. `table` is the layer's
    /// [`Role::TokenExperts`], if it has that.
    pub(crate) fn choose(
        self,
        ctx: &Context,
        logits: View<'_, f32>,
        table: Option<View<'_, i32>>,
        ids: ViewMut<'_, i32>,
        weights: ViewMut<'_, f32>,
        options: RouterOptions<'_>,
    ) -> Result<()> {
        let options = self.padding.map_or(options, |mask| options.padding(mask));
        let table = table.filter(|_| self.recorded.is_none());
        let Some(given) = self.recorded.or(table.and(self.token_ids)) else {
            ensure!(table.is_none(), "this layer routes by token id, so it needs `token_ids`");
            return ops::router(ctx, logits, ids, weights, options);
        };
        macro_rules! replay {
            ($I:ty) => {{
                let given = given.typed::<$I>()?;
                match table {
                    Some(table) => {
                        ops::router_by_token(ctx, logits, table, given, ids, weights, options)
                    }
                    None => ops::router_replay(ctx, logits, given, ids, weights, options),
                }
            }};
        }
        match given.dtype() {
            DType::I32 => replay!(i32),
            DType::I64 => replay!(i64),
            other => {
                Err(Error::new(ErrorKind::Argument, format!("ids are i32 or i64, not {other}")))
            }
        }
    }
}

impl<T: Float> Block<T> {
    fn router<'a>(&self, ctx: &Context, weights: &BlockWeights<'a>) -> Result<Gate<'a>> {
        Gate::new(self.untyped(ctx, weights, Role::Router)?.ok_or_else(|| lacking(Role::Router))?)
    }

    fn router_norm_options(&self) -> RmsNormOptions {
        RmsNormOptions::new(self.spec.rms_epsilon).scale((self.spec.hidden as f32).sqrt().recip())
    }

    /// What the router takes, unless that is `x` itself.
    fn router_input(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'_>,
        x: View<'_, T>,
    ) -> Result<Option<Matrix<T>>> {
        ctx.op("route")?.expect_cols("x", x, self.spec.hidden)?;
        let Some(norm) = self.optional::<f32>(ctx, weights, Role::RouterNorm)? else {
            return Ok(None);
        };
        let mut normed = Matrix::scratch(ctx, x.shape())?;
        ops::rms_norm(ctx, x, norm, &mut normed, self.router_norm_options())?;
        Ok(Some(normed))
    }

    /// Writes `logits` `[T, E]`.
    pub fn logits(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'_>,
        x: View<'_, T>,
        logits: ViewMut<'_, f32>,
    ) -> Result<()> {
        let normed = self.router_input(ctx, weights, x)?;
        ctx.op("route")?.expect("logits", logits.view(), [x.rows(), self.spec.experts])?;
        let bias = self.optional::<f32>(ctx, weights, Role::RouterBias)?;
        let bias = bias.map(|bias| bias.reshape([1, self.spec.experts])).transpose()?;
        self.router(ctx, weights)?.logits(
            ctx,
            normed.as_ref().map_or(x, Matrix::view),
            bias,
            logits,
        )
    }

    /// The spec's options with the selection bias, and the table of a layer that routes by token id.
    pub fn router_options<'a>(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'a>,
    ) -> Result<(RouterOptions<'a>, Option<View<'a, i32>>)> {
        let options: RouterOptions<'a> = self.spec.router;
        let bias = self.optional::<f32>(ctx, weights, Role::SelectionBias)?;
        let table = self.optional(ctx, weights, Role::TokenExperts)?;
        Ok((bias.map_or(options, |bias| options.bias(bias)), table))
    }

    /// **Adds** the gradients of [`logits`](Self::logits) to `dx` and `grads`.
    pub fn logits_bwd(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'_>,
        x: View<'_, T>,
        dlogits: View<'_, f32>,
        dx: Option<ViewMut<'_, T>>,
        grads: &mut BlockGrads<'_>,
    ) -> Result<()> {
        let router = self.router(ctx, weights)?;
        let drouter = grads.take(Role::Router);
        if let Some(normed) = self.router_input(ctx, weights, x)? {
            let mut dnormed = zeros::<T>(ctx, x.shape())?;
            router.add_grads(ctx, normed.view(), dlogits, Some(dnormed.view_mut()), drouter)?;
            let norm = self.required::<f32>(ctx, weights, Role::RouterNorm)?;
            let dnorm = grads.take(Role::RouterNorm);
            ops::rms_norm_bwd(ctx, x, norm, &dnormed, dx, dnorm, self.router_norm_options())?;
        } else {
            router.add_grads(ctx, x, dlogits, dx, drouter)?;
        }
        let Some(dbias) = grads.take(Role::RouterBias) else { return Ok(()) };
        let dbias = dbias.reshape([1, self.spec.experts])?;
        ops::bias_grad(ctx, dlogits, Groups::whole(x.rows()), dbias, BiasOptions::default())
    }
}
