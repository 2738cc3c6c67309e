//! The router's two losses, and their gradients.

mod abi;
mod cpu;
mod cuda;

use super::balance::Counts;
use super::padding::Padding;
use super::slots::{expect_countable, expect_experts};
use super::{IndexElement, Scope, Score};
use crate::device::Backend;
use crate::{Context, Dyn, Result, View, ViewMut};

/// The options of [`aux_loss`] and [`aux_loss_bwd`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AuxLossOptions<'a> {
    score: Score,
    topk: usize,
    coefficient: f32,
    scope: Scope,
    padding: Padding<'a>,
}

impl<'a> AuxLossOptions<'a> {
    /// The loss of the whole batch, for a router with these scores and `topk` slots a token.
    pub fn new(score: Score, topk: usize, coefficient: f32) -> Self {
        Self { score, topk, coefficient, scope: Scope::Batch, padding: Padding::default() }
    }

    /// The tokens that are balanced together. The counts must have the same scope.
    pub fn scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// Leaves the tokens whose entry of `mask` `[T, 1]` is nonzero out of every sum and of T.
    pub fn padding(self, mask: impl Into<View<'a, u8>>) -> Self {
        Self { padding: Padding(Some(mask.into())), ..self }
    }
}

/// The options of [`z_loss`] and [`z_loss_bwd`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ZLossOptions<'a> {
    coefficient: f32,
    padding: Padding<'a>,
}

impl<'a> ZLossOptions<'a> {
    /// The loss of all tokens, times `coefficient`.
    pub fn new(coefficient: f32) -> Self {
        Self { coefficient, padding: Padding::default() }
    }

    /// Leaves the tokens whose entry of `mask` `[T, 1]` is nonzero out of the sum and of T.
    pub fn padding(self, mask: impl Into<View<'a, u8>>) -> Self {
        Self { padding: Padding(Some(mask.into())), ..self }
    }
}

/// Writes the load-balancing loss of `logits` `[T, E]` to `loss` `[1, 1]`:
///
/// coefficient · E / (K·T²) · Σ_t Σ_e n_e · p_te / (Σ_e p_te + 1e-20)
///
/// p are the scores, without a bias. n are the `counts`, in the shape that the [`Scope`] gives
/// them, from [`count_experts`](super::count_experts) or [`Plan::counts`](super::Plan::counts). Per
/// sequence, the loss is the mean of that of each sequence, with its own T and counts; a sequence
/// that is all padding is left out. Without tokens, slots or experts the loss is 0.
///
/// transformers does not divide by K, so its loss is K times this one: multiply its
/// `router_aux_loss_coef` by K.
///
/// Sums over experts are made as in [`router`](super::router). Ranges of ⌈T / 4096⌉ tokens are
/// added in order, and their sums in a fixed tree, so both devices give the same bits every time.
#[doc(alias("load_balancing_loss", "switch_load_balancing_loss_func", "fused_moe_aux_loss"))]
pub fn aux_loss<'a, 'b, 'c, I: IndexElement>(
    ctx: &Context,
    logits: impl Into<View<'a, f32>>,
    counts: impl Into<View<'b, I>>,
    loss: impl Into<ViewMut<'c, f32>>,
    options: AuxLossOptions<'_>,
) -> Result<()> {
    Loss::aux(logits.into(), counts.into().erase(), options).run(ctx, Pass::Forward, loss.into())
}

/// **Adds** the gradient of [`aux_loss`] to `dlogits` `[T, E]`, such as to what
/// [`router_bwd`](super::router_bwd) wrote. Rows of padding are left alone.
///
/// The counts have no gradient. To scale the loss, scale the coefficient.
pub fn aux_loss_bwd<'a, 'b, 'c, I: IndexElement>(
    ctx: &Context,
    logits: impl Into<View<'a, f32>>,
    counts: impl Into<View<'b, I>>,
    dlogits: impl Into<ViewMut<'c, f32>>,
    options: AuxLossOptions<'_>,
) -> Result<()> {
    let loss = Loss::aux(logits.into(), counts.into().erase(), options);
    loss.run(ctx, Pass::Backward, dlogits.into())
}

/// Writes coefficient / T · Σ_t (ln Σ_e e^z_te)² of `logits` z `[T, E]` to `loss` `[1, 1]`.
///
/// Without tokens or experts the loss is 0. Sums are made as in [`aux_loss`].
#[doc(alias("router_z_loss", "z_loss_func"))]
pub fn z_loss<'a, 'b>(
    ctx: &Context,
    logits: impl Into<View<'a, f32>>,
    loss: impl Into<ViewMut<'b, f32>>,
    options: ZLossOptions<'_>,
) -> Result<()> {
    Loss::z(logits.into(), options).run(ctx, Pass::Forward, loss.into())
}

/// **Adds** the gradient of [`z_loss`], coefficient / T · 2 ln(Σ e^z) · softmax(z), to `dlogits`
/// `[T, E]`. Rows of padding are left alone.
pub fn z_loss_bwd<'a, 'b>(
    ctx: &Context,
    logits: impl Into<View<'a, f32>>,
    dlogits: impl Into<ViewMut<'b, f32>>,
    options: ZLossOptions<'_>,
) -> Result<()> {
    Loss::z(logits.into(), options).run(ctx, Pass::Backward, dlogits.into())
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Backward,
}

/// Either loss: a sum of one term for each live token.
#[derive(Clone, Copy)]
struct Loss<'a> {
    logits: View<'a, f32>,
    /// The z-loss has none.
    counts: Option<Counts<'a>>,
    score: Score,
    /// The factors that the host knows.
    scale: f32,
    padding: Padding<'a>,
}

impl<'a> Loss<'a> {
    fn aux(logits: View<'a, f32>, counts: View<'a, Dyn>, options: AuxLossOptions<'a>) -> Self {
        let AuxLossOptions { score, topk, coefficient, scope, padding } = options;
        let scale = if topk == 0 { 0.0 } else { coefficient * logits.cols() as f32 / topk as f32 };
        Self { logits, counts: Some(Counts { view: counts, scope }), score, scale, padding }
    }

    fn z(logits: View<'a, f32>, ZLossOptions { coefficient, padding }: ZLossOptions<'a>) -> Self {
        Self { logits, counts: None, score: Score::Softmax, scale: coefficient, padding }
    }

    /// The name of the op, and of its kernel.
    fn name(&self, pass: Pass) -> &'static str {
        match (self.counts, pass) {
            (Some(_), Pass::Forward) => "aux_loss",
            (Some(_), Pass::Backward) => "aux_loss_bwd",
            (None, Pass::Forward) => "z_loss",
            (None, Pass::Backward) => "z_loss_bwd",
        }
    }

    /// The tokens that have a term, padding included.
    fn tokens(&self) -> usize {
        if self.logits.cols() == 0 { 0 } else { self.logits.rows() }
    }

    fn sequence_len(&self) -> usize {
        self.counts.map_or(Scope::Batch, |counts| counts.scope).sequence_len(self.tokens())
    }

    /// The tokens whose terms are added in order.
    fn tokens_per_partial(&self) -> usize {
        self.tokens().div_ceil(cuda::PARTIALS).max(1)
    }

    fn run(self, ctx: &Context, pass: Pass, out: ViewMut<'_, f32>) -> Result<()> {
        let op = ctx.op(self.name(pass))?;
        let [tokens, experts] = self.logits.shape();
        expect_experts(op, "logits", experts)?;
        expect_countable(op, "logits", tokens)?;
        op.expect_here("logits", self.logits)?;
        self.counts.map_or(Ok(()), |counts| counts.check(op, tokens, experts))?;
        self.padding.check(op, tokens)?;
        match pass {
            Pass::Forward => op.expect("loss", out.view(), [1, 1])?,
            Pass::Backward => op.expect("dlogits", out.view(), [tokens, experts])?,
        }
        op.run(
            || Ok(self.logits.region.bytes() * if pass == Pass::Forward { 1 } else { 3 }),
            |backend| match (backend, pass) {
                (Backend::Cpu, Pass::Forward) => cpu::forward(self, out),
                (Backend::Cpu, Pass::Backward) => cpu::backward(self, out),
                (Backend::Cuda(cuda), _) => cuda::loss(cuda, self, pass, out),
            },
        )
    }
}
