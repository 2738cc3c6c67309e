//! The choice of experts as a node of an autograd graph.

use super::take_fault;
use crate::model::RouteOptions;
use crate::ops::{self, RouterOptions};
use crate::{Context, Dyn, Result, View, ViewMut};

/// A router's options with the tensors that they refer to. Ids are u32, i32 or i64.
#[derive(Clone, Copy, Debug)]
pub struct DynRouter<'a> {
    /// Those that need no tensor.
    pub options: RouterOptions<'static>,
    /// `[E, 1]`: the [selection bias](RouterOptions::bias).
    pub bias: Option<View<'a, Dyn>>,
    /// `[T, 1]`: the [mask of padding](RouteOptions::padding).
    pub padding: Option<View<'a, Dyn>>,
    /// `[T, K]`: experts to [replay](RouteOptions::replay).
    pub recorded: Option<View<'a, Dyn>>,
    /// `[T, 1]`: the [token ids](RouteOptions::token_ids).
    pub token_ids: Option<View<'a, Dyn>>,
    /// The layer's [experts of each token id](crate::model::Role::TokenExperts).
    pub table: Option<View<'a, Dyn>>,
}

impl<'a> DynRouter<'a> {
    fn all_options(self) -> Result<RouterOptions<'a>> {
        let mut options: RouterOptions<'a> = self.options;
        if let Some(bias) = self.bias {
            options = options.bias(bias.typed().map_err(|error| error.about("router: `bias`"))?);
        }
        if let Some(mask) = self.padding {
            options =
                options.padding(mask.typed().map_err(|error| error.about("router: `padding`"))?);
        }
        Ok(options)
    }

    /// Writes each token's `ids` and `weights` `[T, K]`, from its `logits` `[T, E]`. It waits for the
    /// device only to check ids that the caller has given.
    pub fn forward(
        self,
        ctx: &Context,
        logits: View<'_, f32>,
        ids: ViewMut<'_, i32>,
        weights: ViewMut<'_, f32>,
    ) -> Result<()> {
        let mut route = RouteOptions::default();
        if let Some(given) = self.recorded {
            route = crate::__with_ids!("router", "replay", given, given => route.replay(given));
        }
        if let Some(given) = self.token_ids {
            route =
                crate::__with_ids!("router", "token_ids", given, given => route.token_ids(given));
        }
        let table = self.table.map(View::typed).transpose()?;
        let chosen = route.choose(ctx, logits, table, ids, weights, self.all_options()?);
        if self.recorded.is_some() || table.is_some() { take_fault(ctx, chosen) } else { chosen }
    }

    /// Writes the `mask` `[T, 1]` of the tokens to which [`forward`](Self::forward) gave no expert.
    /// After a replay, that is the padding for [`backward`](Self::backward) and for the losses.
    pub fn find_padding(ctx: &Context, ids: View<'_, i32>, mask: ViewMut<'_, u8>) -> Result<()> {
        ctx.copy(&ops::find_padding(ctx, ids)?.mask, mask)
    }

    /// Writes the gradient of the logits, from the `ids` of [`forward`](Self::forward) and `dweights`.
    pub fn backward(
        self,
        ctx: &Context,
        [logits, ids, dweights]: [View<'_, Dyn>; 3],
        dlogits: ViewMut<'_, f32>,
    ) -> Result<()> {
        let ids = ids.reinterpret::<i32>()?;
        ops::router_bwd(ctx, logits.typed()?, ids, dweights.typed()?, dlogits, self.all_options()?)
    }
}
