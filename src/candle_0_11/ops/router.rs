//! The choice of experts.

use candle_core::{DType, Result, Tensor};

use crate::candle_0_11::autograd::record;
use crate::candle_0_11::memory::{Output, borrow_some, column, leading, typed};
use crate::candle_0_11::{borrow, context, ensure};
use crate::interop::expect_same_tokens;
use crate::ops::{self, Score};

/// [`ops::RouterOptions`] with tensors.
#[derive(Clone, Debug)]
#[must_use]
pub struct RouterOptions {
    plain: ops::RouterOptions<'static>,
    pub(in crate::candle_0_11) score: Score,
    pub(in crate::candle_0_11) bias: Option<Tensor>,
    padding: Option<Tensor>,
}

impl RouterOptions {
    /// Chooses the experts with the largest scores, and takes those as their weights.
    pub fn new(score: Score) -> Self {
        Self { plain: ops::RouterOptions::new(score), score, bias: None, padding: None }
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

    fn lend(&self, work: impl FnOnce(ops::RouterOptions<'_>) -> Result<()>) -> Result<()> {
        let bias = column("router", "bias", self.bias.as_ref(), DType::F32)?;
        let padding = column("router", "padding", self.padding.as_ref(), DType::U8)?;
        let bias = borrow_some(&bias)?;
        let padding = borrow_some(&padding)?;
        let mut options = self.plain;
        if let Some(bias) = &bias {
            options = options.bias(bias.view()?);
        }
        if let Some(padding) = &padding {
            options = options.padding(padding.view()?);
        }
        work(options)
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
}

/// Picks each token's `topk` experts from `logits` `[.., E]` of f32, as [`ops::router`] does.
pub fn router(logits: &Tensor, topk: usize, options: &RouterOptions) -> Result<Routing> {
    ensure!(logits.rank() >= 2, "router: `logits` has shape {:?}, expected [.., E]", logits.dims());
    ensure!(topk <= ops::MAX_TOPK, "router: `topk` is {topk}, more than {}", ops::MAX_TOPK);
    let logits = typed("router", "logits", logits, DType::F32)?;
    let masks = options.padding.iter();
    masks
        .map(Tensor::dims)
        .try_for_each(|mask| expect_same_tokens("router", "padding", mask, leading(&logits)))?;
    let mut ids = Output::per_row(&logits, DType::U32, topk)?;
    let mut weights = Output::per_row(&logits, DType::F32, topk)?;
    options.lend(|options| {
        let ctx = context(logits.device())?;
        let logits = borrow(&logits)?;
        Ok(ops::router(&ctx, logits.view()?, ids.view()?, weights.view()?, options)?)
    })?;

    let ids = ids.tensor()?;
    let padding = options.padding.clone();
    let input = logits.clone();
    let chosen = ids.clone();
    let options = options.clone();
    let weights = record("router", weights, std::slice::from_ref(&logits), move |dweights| {
        let ctx = context(input.device())?;
        let mut dlogits = Output::like(&input)?;
        let logits = borrow(&input)?;
        let ids = borrow(&chosen)?;
        let dweights = borrow(dweights)?;
        options.lend(|options| {
            let ids = ids.untyped().reinterpret::<i32>()?;
            Ok(ops::router_bwd(
                &ctx,
                logits.view()?,
                ids,
                dweights.view()?,
                dlogits.view()?,
                options,
            )?)
        })?;
        Ok(vec![Some(dlogits.tensor()?)])
    })?;
    Ok(Routing { logits, ids, weights, padding })
}
