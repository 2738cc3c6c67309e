//! The choice of experts.

use candle_core::{DType, Result, Tensor};

use crate::candle_0_11::autograd::record;
use crate::candle_0_11::memory::{Output, in_rows, leading, read, read_all, typed};
use crate::candle_0_11::{borrow, context, ensure};
use crate::interop::{DynRouter, expect_same_tokens};
use crate::ops::{self, Score};

/// [`ops::RouterOptions`] with tensors.
#[derive(Clone, Debug)]
#[must_use]
pub struct RouterOptions {
    pub(in crate::candle_0_11) plain: ops::RouterOptions<'static>,
    pub(in crate::candle_0_11) bias: Option<Tensor>,
    padding: Option<Tensor>,
    /// The experts of each token id, in a layer that routes by those.
    pub(in crate::candle_0_11) table: Option<Tensor>,
    recorded: Option<Tensor>,
    token_ids: Option<Tensor>,
}

impl From<ops::RouterOptions<'static>> for RouterOptions {
    fn from(plain: ops::RouterOptions<'static>) -> Self {
        Self { plain, bias: None, padding: None, table: None, recorded: None, token_ids: None }
    }
}

impl RouterOptions {
    /// Chooses the experts with the largest scores, and takes those as their weights.
    pub fn new(score: Score) -> Self {
        ops::RouterOptions::new(score).into()
    }

    /// Short for `new(Score::Softmax)`.
    pub fn softmax() -> Self {
        Self::new(Score::Softmax)
    }

    /// Short for `new(Score::Sigmoid)`.
    pub fn sigmoid() -> Self {
        Self::new(Score::Sigmoid)
    }

    /// Chooses by score plus `bias` `[E]`, of f32. It has no gradient. Each call reads it anew, so
    /// [`update_bias`](crate::candle_0_11::MoeLayer::update_bias) and loading take effect.
    pub fn bias(self, bias: &Tensor) -> Self {
        Self { bias: Some(bias.detach()), ..self }
    }

    /// See [`ops::RouterOptions::groups`].
    pub fn groups(self, count: usize, kept: usize, rated_by: usize) -> Self {
        Self { plain: self.plain.groups(count, kept, rated_by), ..self }
    }

    /// Divides the chosen scores by their sum, as Mixtral, Qwen3 and Granite do.
    pub fn normalized(self) -> Self {
        Self { plain: self.plain.normalized(), ..self }
    }

    /// Multiplies the weights by `factor`, last of all.
    pub fn scale(self, factor: f32) -> Self {
        Self { plain: self.plain.scale(factor), ..self }
    }

    /// Tokens whose u8 in `mask` is **nonzero** are padding, and go to no expert.
    pub fn padding(self, mask: &Tensor) -> Self {
        Self { padding: Some(mask.clone()), ..self }
    }

    /// Routing replay: the tokens go to the experts `ids` `[.., K]`, and the router gives their weights.
    pub fn replay(self, ids: &Tensor) -> Self {
        Self { recorded: Some(ids.clone()), ..self }
    }

    /// What a published layer that routes by token id needs. Others ignore it.
    pub fn token_ids(self, ids: &Tensor) -> Self {
        Self { token_ids: Some(ids.clone()), ..self }
    }

    fn lend(&self, work: impl FnOnce(DynRouter<'_>) -> Result<()>) -> Result<()> {
        let [bias, padding, token_ids] = [&self.bias, &self.padding, &self.token_ids]
            .map(|own| own.as_ref().map(Tensor::flatten_all).transpose());
        let recorded = self.recorded.as_ref().map(in_rows).transpose();
        let tensors = [bias?, padding?, recorded?, token_ids?, self.table.clone()];
        read_all(tensors.iter().map(Option::as_ref), |views| {
            let [bias, padding, recorded, token_ids, table] = std::array::from_fn(|at| views[at]);
            Ok(work(DynRouter { options: self.plain, bias, padding, recorded, token_ids, table }))
        })?
    }
}

/// Where tokens go. The leading axes are those of the tokens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Routing {
    /// `[.., E]` of f32, for the balancing losses.
    pub logits: Tensor,
    /// `[.., K]` of u32: each token's experts, best first.
    pub ids: Tensor,
    /// `[.., K]` of f32: their weights.
    pub weights: Tensor,
    pub(in crate::candle_0_11) padding: Option<Tensor>,
    pub(in crate::candle_0_11) routes_by_token: bool,
}

/// Picks each token's `topk` experts from `logits` `[.., E]` of f32, as [`ops::router`] does.
pub fn router(logits: &Tensor, topk: usize, options: &RouterOptions) -> Result<Routing> {
    ensure!(logits.rank() >= 2, "router: `logits` has shape {:?}, expected [.., E]", logits.dims());
    ensure!(topk <= ops::MAX_TOPK, "router: `topk` is {topk}, more than {}", ops::MAX_TOPK);
    let logits = typed("router", "logits", logits, DType::F32)?;
    for (name, tokens) in [
        ("padding", options.padding.as_ref().map(Tensor::dims)),
        ("token_ids", options.token_ids.as_ref().map(Tensor::dims)),
        ("replay", options.recorded.as_ref().map(leading)),
    ] {
        expect_same_tokens("router", name, tokens.unwrap_or_default(), leading(&logits))?;
    }
    let ctx = context(logits.device())?;
    let mut ids = Output::per_row(&logits, DType::U32, topk)?;
    let mut weights = Output::per_row(&logits, DType::F32, topk)?;
    options.lend(|router| {
        Ok(router.forward(&ctx, borrow(&logits)?.view()?, ids.view()?, weights.view()?)?)
    })?;

    let mut options = options.clone();
    if options.recorded.is_some() {
        let mut mask = Output::per_row(&logits, DType::U8, 1)?;
        DynRouter::find_padding(&ctx, ids.view()?.view(), mask.view()?)?;
        options.padding = Some(mask.tensor()?.reshape(leading(&logits))?);
    }
    let ids = ids.tensor()?;
    let padding = options.padding.clone();
    let routes_by_token = options.table.is_some();
    let [input, chosen] = [logits.clone(), ids.clone()];
    let weights = record("router", weights, std::slice::from_ref(&logits), move |dweights| {
        let ctx = context(input.device())?;
        let mut dlogits = Output::like(&input)?;
        let out = dlogits.view()?;
        options.lend(|router| {
            read([&input, &chosen, dweights], |views| router.backward(&ctx, views, out))
        })?;
        Ok(vec![Some(dlogits.tensor()?)])
    })?;
    Ok(Routing { logits, ids, weights, padding, routes_by_token })
}
