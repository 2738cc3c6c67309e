//! Choosing each token's experts, and the gradient of their weights.

mod abi;
mod cpu;
mod cuda;
mod replay;
pub(super) mod score;

pub(super) use cuda::row_warps;
pub use replay::{router_by_token, router_replay};

use super::IndexElement;
use super::padding::Padding;
use super::slots::{Ids, expect_experts, expect_topk};
use crate::device::{Backend, Op};
use crate::error::ensure;
use crate::{Context, Result, View, ViewMut};

/// How a token's logits z become its scores p.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Score {
    /// p = e^z / Σ e^z over all experts, as in Mixtral and Qwen3.
    Softmax,
    /// p = 1 / (1 + e^−z), as in DeepSeek-V3.
    Sigmoid,
    /// p = √ln(1 + e^z). It is 0 where e^z underflows, below about −104, and so is its gradient.
    SqrtSoftplus,
}

/// The options of [`router`], [`router_replay`], [`router_by_token`] and [`router_bwd`].
///
/// ```
/// # use fused_moe::{Context, Matrix, ops::{RouterOptions, Score}};
/// # let bias = Matrix::<f32>::zeros(&Context::cpu(), [256, 1])?;
/// let deepseek_v3 =
///     RouterOptions::new(Score::Sigmoid).bias(&bias).groups(8, 4, 2).normalized().scale(2.5);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RouterOptions<'a> {
    score: Score,
    bias: Option<View<'a, f32>>,
    groups: Option<ExpertGroups>,
    norm: Option<Norm>,
    scale: f32,
    padding: Padding<'a>,
}

/// The chosen scores are divided by max(their sum + `epsilon`, `min`).
#[derive(Clone, Copy, Debug, Default)]
struct Norm {
    epsilon: f32,
    min: f32,
}

#[derive(Clone, Copy, Debug, Default)]
struct ExpertGroups {
    count: usize,
    kept: usize,
    rated_by: usize,
}

impl<'a> RouterOptions<'a> {
    /// Chooses the experts with the largest scores, and takes those as their weights.
    pub fn new(score: Score) -> Self {
        let padding = Padding::default();
        Self { score, bias: None, groups: None, norm: None, scale: 1.0, padding }
    }

    /// Short for `new(Score::Softmax)`.
    pub fn softmax() -> Self {
        Self::new(Score::Softmax)
    }

    /// How the logits become scores.
    pub fn score(&self) -> Score {
        self.score
    }

    /// Chooses by score plus `bias` `[E, 1]`. The bias enters no weight and has no gradient;
    /// [`update_bias`](super::update_bias) moves it.
    #[doc(alias("expert_bias", "e_score_correction_bias"))]
    pub fn bias(self, bias: impl Into<View<'a, f32>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Cuts the experts into `count` equal groups, scores each by the sum of its `rated_by` largest
    /// keys, and chooses only within the `kept` best. `rated_by` is 2 in DeepSeek-V3, 1 in
    /// DeepSeek-V2 and K / `kept` in TransformerEngine.
    #[doc(alias("group_limited_topk", "num_groups", "group_topk"))]
    pub fn groups(self, count: usize, kept: usize, rated_by: usize) -> Self {
        Self { groups: Some(ExpertGroups { count, kept, rated_by }), ..self }
    }

    /// Divides the chosen scores by their sum plus 1e-20. After a softmax, that equals a softmax of
    /// the chosen logits alone, as Mixtral, Qwen3 and Granite have it. A
    /// [`norm_epsilon`](Self::norm_epsilon) or [`norm_min`](Self::norm_min) stays as it is.
    #[doc(alias = "norm_topk_prob")]
    pub fn normalized(self) -> Self {
        if self.norm.is_some() { self } else { self.norm_epsilon(score::TINY_SUM) }
    }

    /// Divides the chosen scores by their sum plus `epsilon`, which is finite and not negative.
    /// LFM2 has 1e-6. It replaces a [`norm_min`](Self::norm_min).
    pub fn norm_epsilon(self, epsilon: f32) -> Self {
        Self { norm: Some(Norm { epsilon, min: 0.0 }), ..self }
    }

    /// Divides the chosen scores by max(their sum, `min`), as ERNIE 4.5 does. `min` is finite and
    /// not negative. It replaces a [`norm_epsilon`](Self::norm_epsilon).
    #[doc(alias = "moe_norm_min")]
    pub fn norm_min(self, min: f32) -> Self {
        Self { norm: Some(Norm { epsilon: 0.0, min }), ..self }
    }

    /// Multiplies the weights by `factor`, last of all.
    #[doc(alias = "routed_scaling_factor")]
    pub fn scale(self, factor: f32) -> Self {
        Self { scale: factor, ..self }
    }

    /// Tokens whose entry of `mask` `[T, 1]` is nonzero are padding. Whatever their logits, they
    /// get ids of −1, and weights and gradients of 0.
    pub fn padding(self, mask: impl Into<View<'a, u8>>) -> Self {
        Self { padding: Padding(Some(mask.into())), ..self }
    }

    /// The groups, unless all of them are kept.
    fn limiting_groups(&self) -> Option<ExpertGroups> {
        self.groups.filter(|groups| groups.kept < groups.count)
    }

    fn check(&self, op: Op<'_>, logits: View<'_, f32>, topk: usize) -> Result<()> {
        let [tokens, experts] = logits.shape();
        expect_experts(op, "logits", experts)?;
        expect_topk(op, topk)?;
        ensure!(
            topk <= experts,
            "{op}: `ids` has {topk} slots per token, but there are only {experts} experts"
        );
        op.expect_here("logits", logits)?;
        self.bias.map_or(Ok(()), |bias| op.expect("bias", bias, [experts, 1]))?;
        self.groups.map_or(Ok(()), |groups| groups.check(op, experts, topk))?;
        let Norm { epsilon, min } = self.norm.unwrap_or_default();
        for (name, value) in [("norm_epsilon", epsilon), ("norm_min", min)] {
            ensure!(
                (0.0..f32::INFINITY).contains(&value),
                "{op}: `{name}` is {value}, expected a finite number from 0 up"
            );
        }
        self.padding.check(op, tokens)
    }
}

impl ExpertGroups {
    fn check(self, op: Op<'_>, experts: usize, topk: usize) -> Result<()> {
        let Self { count, kept, rated_by } = self;
        ensure!(
            count > 0 && experts.is_multiple_of(count),
            "{op}: `groups` has a count of {count}, which does not divide the {experts} experts"
        );
        let size = experts / count;
        ensure!((1..=count).contains(&kept), "{op}: `groups` keeps {kept}, expected 1 to {count}");
        ensure!(
            (1..=size).contains(&rated_by),
            "{op}: `groups` are rated by {rated_by} keys, expected 1 to {size}"
        );
        ensure!(
            topk <= kept * size,
            "{op}: `ids` has {topk} slots per token, but `groups` keeps only {} experts",
            kept * size
        );
        Ok(())
    }
}

/// Picks the K best experts of each token from `logits` `[T, E]`.
///
/// An expert's key is its [`Score`] p plus its bias. `ids` `[T, K]` gets the eligible experts with
/// the largest keys, best first, and `weights` `[T, K]` gets p / D · scale, where D is 1 or,
/// [normalized](RouterOptions::normalized), the sum of the chosen p plus 1e-20.
/// [`norm_epsilon`](RouterOptions::norm_epsilon) and [`norm_min`](RouterOptions::norm_min) give
/// other D.
///
/// Ties, among groups too, go to the lower index. A NaN key ranks as −inf, so ids are always
/// distinct and in range; a NaN score still gives a NaN weight.
///
/// D and a group's score are added up best first. A sum over all experts is made in 32 interleaved
/// partial sums, which are then added in a tree. Both devices round alike, so they agree even on
/// near ties.
#[doc(alias("topk", "gating", "TopKRouter", "fused_topk_with_score_function"))]
pub fn router<'a, 'b, 'c>(
    ctx: &Context,
    logits: impl Into<View<'a, f32>>,
    ids: impl Into<ViewMut<'b, i32>>,
    weights: impl Into<ViewMut<'c, f32>>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let logits = logits.into();
    let ids = ids.into();
    let weights = weights.into();
    let op = ctx.op("router")?;
    let tokens = logits.rows();
    let topk = ids.cols();
    options.check(op, logits, topk)?;
    op.expect("ids", ids.view(), [tokens, topk])?;
    op.expect("weights", weights.view(), [tokens, topk])?;
    if topk == 0 {
        return Ok(());
    }
    op.run(
        || Ok(logits.region.bytes() + 8 * tokens * topk),
        |backend| match backend {
            Backend::Cpu => cpu::router(logits, ids, weights, options),
            Backend::Cuda(cuda) => cuda::router(cuda, logits, ids, weights, options),
        },
    )
}

/// Writes `dlogits` `[T, E]`, the gradient of [`router`]'s weights, from its `logits` `[T, E]`,
/// `ids` `[T, K]` and options, and from `dweights` `[T, K]`. It is also the gradient of
/// [`router_replay`] and [`router_by_token`], from the `ids` that they wrote.
///
/// With g = scale · dweights, a chosen score has dp = g or, normalized, dp = (g − Σ g·p/D) / D. The
/// others have dp = 0. Where the sum is below [`norm_min`](RouterOptions::norm_min), dp = g / D.
/// Sums run over the slots in order.
///
/// | Score | dlogits |
/// |---|---|
/// | softmax | p · (dp − Σ p·dp) |
/// | sigmoid | dp · p · (1 − p) |
/// | √softplus | dp · sigmoid(z) / 2p, or 0 where p = 0 |
///
/// A slot with an id of −1 is absent: it enters no sum, D included, whatever its `dweights`. Any
/// other id out of range, or repeated within a token, is an [`Index`](crate::ErrorKind::Index)
/// error. The ids of padding are not read.
///
/// # After a capacity drop
/// [`drop_over_capacity`](super::drop_over_capacity) does not renormalize, so a dropped expert's
/// score is still part of D. Pass a copy of the ids from **before** the drop, and `dweights` of 0
/// in the dropped slots. Without normalizing, the ids from after the drop give the same result.
#[doc(alias = "topk_backward")]
pub fn router_bwd<'a, 'b, 'c, 'd, I: IndexElement>(
    ctx: &Context,
    logits: impl Into<View<'a, f32>>,
    ids: impl Into<View<'b, I>>,
    dweights: impl Into<View<'c, f32>>,
    dlogits: impl Into<ViewMut<'d, f32>>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let logits = logits.into();
    let ids = ids.into().erase();
    let dweights = dweights.into();
    let op = ctx.op("router_bwd")?;
    let dlogits = dlogits.into();
    let [tokens, experts] = logits.shape();
    let topk = ids.cols();
    options.check(op, logits, topk)?;
    op.expect("ids", ids, [tokens, topk])?;
    op.expect("dweights", dweights, [tokens, topk])?;
    op.expect("dlogits", dlogits.view(), [tokens, experts])?;
    let read = if options.score == Score::Softmax { logits } else { dweights }.region.bytes();
    let bytes = read + ids.region.bytes() + dweights.region.bytes() + dlogits.region.bytes();
    let ids = Ids::new(op, ids, experts)?;
    op.run(
        || Ok(bytes),
        |backend| match backend {
            Backend::Cpu => cpu::router_bwd(logits, ids, dweights, dlogits, options),
            Backend::Cuda(cuda) => cuda::router_bwd(cuda, logits, ids, dweights, dlogits, options),
        },
    )
}
