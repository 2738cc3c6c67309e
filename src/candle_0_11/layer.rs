//! The layer as two ops of candle's graph, the logits and the experts, with the router between them.

use candle_core::{DType, Module, Result, Tensor};

use super::autograd::{Gradients, record};
use super::memory::{Output, expect_float, in_rows, leading, read, read_all, tensor_id, typed};
use super::storage::element_type;
use super::{Ranks, RouterOptions, Routing, Weights, argument_error, context, ensure, ops};
use crate::interop::{DynLayer, ExpertInputs, expect_same_tokens};
use crate::layer::LayerConfig;
use crate::model::{ByRole, ExpertLoad, Role};
use crate::{Dyn, View, ViewMut};

/// A Mixture-of-Experts block, with SwiGLU experts or [a published model's](Self::from_pretrained), as a candle
/// [`Module`] from `[.., H]` to `[.., H]`. Clones share the weights.
///
/// The tokens, the router and the experts get gradients. Routing stays on the device: on one rank,
/// `forward` and its gradient don't wait for it. An [FP8](LayerConfig::fp8) layer takes bf16, and
/// quantises the weights in every forward pass, so it never computes with stale ones.
#[derive(Clone, Debug)]
pub struct MoeLayer {
    pub(super) ranks: Ranks,
    pub(super) core: DynLayer,
    pub(super) weights: Weights,
    /// The weights, and what a published block has besides.
    pub(super) tensors: ByRole<Tensor>,
    pub(super) options: RouterOptions,
}

impl MoeLayer {
    /// A layer that has all its experts, on the device of its weights.
    pub fn new(config: LayerConfig, weights: Weights, options: RouterOptions) -> Result<Self> {
        Self::on_ranks(&Ranks::solo(), config, weights, options)
    }

    /// One rank's part of an expert-parallel layer. All ranks call it together.
    ///
    /// `weights` has this rank's experts, in ascending order.
    pub fn on_ranks(
        ranks: &Ranks,
        config: LayerConfig,
        weights: Weights,
        options: RouterOptions,
    ) -> Result<Self> {
        ranks.abort_on_error(|| {
            expect_float("MoeLayer", "down", weights.down.dtype())?;
            let ctx = context(weights.down.device())?;
            let inner = weights.down.dims().last().copied().unwrap_or(0);
            let dtype = element_type(weights.down.dtype())?;
            let core = DynLayer::swiglu(&ctx, ranks, inner, config, dtype)?;
            weights.check(&core)?;
            let mut tensors = ByRole::default();
            for ((_, tensor), spec) in weights.named().into_iter().zip(&core.spec().tensors) {
                core.declare(spec, tensor_id(tensor))?;
                tensors.insert(spec.role, tensor.clone());
            }
            Ok(Self { ranks: ranks.clone(), core, weights, tensors, options })
        })
    }

    /// The same layer with other weights of the same shapes and types, at no cost. They may be
    /// computed from variables, as by a cast or a low-rank update: then call it anew in each step.
    ///
    /// On several ranks, each variable that the experts are made from must have been declared: as
    /// this rank's [share](Ranks::set_share), or as a [copy](Ranks::set_copy), whose gradients are
    /// added over the ranks.
    pub fn with_weights(&self, weights: Weights) -> Result<Self> {
        self.ranks.abort_on_error(|| {
            for ((name, new), (_, old)) in weights.named().into_iter().zip(self.weights.named()) {
                let fits = (new.dims(), new.dtype()) == (old.dims(), old.dtype());
                ensure!(
                    fits && new.device().same_device(old.device()),
                    "with_weights: `{name}` is {new:?}, expected {old:?}"
                );
                let sources = new.sorted_nodes().into_iter().filter(|node| node.is_variable());
                for variable in sources.filter(|_| name != "router") {
                    self.ranks.expect_declared(name, &tensor_id(variable))?;
                }
            }
            let mut tensors = self.tensors.clone();
            for (role, (_, new)) in
                [Role::Router, Role::GateUp, Role::Down].into_iter().zip(weights.named())
            {
                tensors.insert(role, new.clone());
            }
            Ok(Self { weights, tensors, ..self.clone() })
        })
    }

    /// The tensors that it was made with. Experts that are frozen in 4 or 8 bits are empty here.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Those of its router, to add to for [`route_with`](Self::route_with).
    pub fn router_options(&self) -> RouterOptions {
        self.options.clone()
    }

    /// Chooses the experts of the tokens `x` `[.., H]`. No other rank takes part.
    ///
    /// Tokens whose u8 in `padding` is **nonzero** go to no expert, so their output is zero.
    pub fn route(&self, x: &Tensor, padding: Option<&Tensor>) -> Result<Routing> {
        self.route_with(x, &padding.into_iter().fold(self.router_options(), RouterOptions::padding))
    }

    /// The same with other options, such as ids to [replay](RouterOptions::replay).
    pub fn route_with(&self, x: &Tensor, options: &RouterOptions) -> Result<Routing> {
        self.ranks.abort_on_error(|| {
            ops::router(&self.logits(self.tokens("route", x)?)?, self.core.spec().topk, options)
        })
    }

    /// Sends the tokens `x` `[.., H]` to their experts, and gives the weighted sums. All ranks call
    /// it together.
    ///
    /// `ids` `[.., K]` of u32 and `weights` of f32 come from [`route`](Self::route), or from a
    /// router of your own. On a GPU it waits until they have been checked.
    pub fn run_experts(&self, x: &Tensor, ids: &Tensor, weights: &Tensor) -> Result<Tensor> {
        self.ranks.abort_on_error(|| self.experts(x, ids, weights, false))
    }

    /// `[E]` of u32: how many tokens chose each expert in these routings, on all ranks. All ranks
    /// call it together, and it waits for the device.
    pub fn count_experts<'a>(
        &self,
        routings: impl IntoIterator<Item = &'a Routing>,
    ) -> Result<Tensor> {
        Ok(self.load(routings)?.1)
    }

    /// The [load-balancing loss](crate::ops::aux_loss) of a routing, with the layer's scores and the
    /// routing's padding. All ranks call it together, and it waits for the device.
    ///
    /// It is this rank's part of the loss of all ranks' tokens, so add it as it is.
    pub fn aux_loss(&self, routing: &Routing, coefficient: f32) -> Result<Tensor> {
        let (load, counts) = self.load([routing])?;
        let options = load.aux_loss_options(0, self.options.plain.score(), coefficient);
        ops::aux_loss(&routing.logits, &counts, options, routing.padding.as_ref())
    }

    /// Moves the router's [bias](RouterOptions::bias) in place, by `rate` against the loads of a
    /// step's routings on all ranks. All ranks call it together, and it waits for the device.
    ///
    /// Keep the bias in the `VarMap`, so that it is saved. It has no gradient, so optimizers leave it alone.
    pub fn update_bias<'a>(
        &self,
        routings: impl IntoIterator<Item = &'a Routing>,
        rate: f32,
    ) -> Result<()> {
        let counts = self.count_experts(routings)?;
        let none =
            || argument_error("update_bias: the layer's `RouterOptions` have no bias".into());
        ops::update_bias(&counts, self.options.bias.as_ref().ok_or_else(none)?, rate)
    }

    pub(super) fn load<'a>(
        &self,
        routings: impl IntoIterator<Item = &'a Routing>,
    ) -> Result<(ExpertLoad, Tensor)> {
        self.ranks.abort_on_error(|| {
            let ids = routings.into_iter().map(|routing| Some(&routing.ids));
            let load = read_all(ids, |ids| {
                self.core.count_experts(&Vec::from_iter(ids.iter().flatten().copied()))
            })?;
            let counts = load.counts().iter().map(|&count| count.try_into().unwrap_or(u32::MAX));
            let counts = Tensor::from_iter(counts, self.weights.router.device())?;
            Ok((load, counts))
        })
    }

    fn tokens(&self, op: &str, x: &Tensor) -> Result<Tensor> {
        let shape = x.dims();
        let hidden = self.core.spec().hidden;
        ensure!(
            x.rank() >= 2 && shape.last() == Some(&hidden),
            "{op}: `x` has shape {shape:?}, expected [.., {hidden}]"
        );
        let there = x.device();
        let here = self.weights.down.device();
        ensure!(there.same_device(here), "{op}: `x` is on {there:?}, but the weights on {here:?}");
        typed(op, "x", x, self.weights.down.dtype())
    }

    /// The tensors that make the logits, or else all others.
    fn stage(&self, makes_logits: bool) -> Result<Stage> {
        let wanted = self.tensors.iter().filter(|(role, _)| role.makes_logits() == makes_logits);
        wanted.map(|(role, tensor)| Ok((role, in_rows(tensor)?))).collect::<Result<_>>().map(Stage)
    }

    fn logits(&self, x: Tensor) -> Result<Tensor> {
        let stage = self.stage(true)?;
        let mut logits = Output::per_row(&x, DType::F32, self.core.spec().experts)?;
        let out = logits.view()?;
        stage.read([&x], |tensors, [x]| self.core.logits(tensors, x, out))?;

        let core = self.core.clone();
        record("route", logits, &stage.inputs([&x]), move |dlogits| {
            let mut dx = x.track_op().then(|| Output::like(&x)?.zeroed()).transpose()?;
            let rest = stage.gradients([&x, dlogits], |tensors, views, grads| {
                core.logits_bwd(tensors, views, dx.as_mut().map(Output::untyped), grads)
            })?;
            Ok([vec![dx.map(Output::tensor).transpose()?], rest].concat())
        })
    }

    fn experts(
        &self,
        x: &Tensor,
        ids: &Tensor,
        weights: &Tensor,
        ids_are_valid: bool,
    ) -> Result<Tensor> {
        const OP: &str = "run_experts";
        let x = self.tokens(OP, x)?;
        let ids = typed(OP, "ids", ids, DType::U32)?;
        let weights = typed(OP, "weights", weights, DType::F32)?;
        expect_same_tokens(OP, "ids", leading(&ids), leading(&x))?;
        expect_same_tokens(OP, "weights", leading(&weights), leading(&x))?;
        let stage = self.stage(false)?;
        let mut y = Output::like(&x)?;
        let saved = stage.read([&x, &ids, &weights], |tensors, [x, ids, weights]| {
            self.core.experts(tensors, ExpertInputs { x, ids, ids_are_valid, weights }, y.untyped())
        })?;

        let ranks = self.ranks.clone();
        record(OP, y, &stage.inputs([&x, &weights]), move |dy| {
            ranks.abort_on_error(|| {
                let mut dx = Output::like(&x)?;
                let mut dweights = Output::like(&weights)?;
                let rest = stage.gradients([&x, dy], |tensors, views, grads| {
                    saved.backward(tensors, views, dx.untyped(), dweights.untyped().typed()?, grads)
                })?;
                Ok([vec![Some(dx.tensor()?), Some(dweights.tensor()?)], rest].concat())
            })
        })
    }
}

/// The block's tensors that one node of the graph reads.
struct Stage(Vec<(Role, Tensor)>);

type Views<'a> = ByRole<View<'a, Dyn>>;

impl Stage {
    fn tracked(&self) -> impl Iterator<Item = &(Role, Tensor)> {
        self.0.iter().filter(|(_, tensor)| tensor.track_op())
    }

    /// The inputs of its node: `first`, and the tensors that need a gradient.
    fn inputs<const N: usize>(&self, first: [&Tensor; N]) -> Vec<Tensor> {
        first.into_iter().chain(self.tracked().map(|(_, tensor)| tensor)).cloned().collect()
    }

    fn read<const N: usize, R>(
        &self,
        others: [&Tensor; N],
        work: impl FnOnce(Views<'_>, [View<'_, Dyn>; N]) -> crate::Result<R>,
    ) -> Result<R> {
        read_all(self.0.iter().map(|(_, tensor)| Some(tensor)), |views| {
            let views = self.0.iter().zip(views.iter().flatten()).map(|(own, view)| (own.0, *view));
            Ok(read(others, |others| work(views.collect(), others)))
        })?
    }

    /// Has `write` make the gradients that are needed.
    fn gradients(
        &self,
        others: [&Tensor; 2],
        write: impl FnOnce(Views<'_>, [View<'_, Dyn>; 2], ByRole<ViewMut<'_, Dyn>>) -> crate::Result<()>,
    ) -> Result<Gradients> {
        let mut outputs =
            self.tracked().map(|(_, own)| Output::like(own)).collect::<Result<Vec<_>>>()?;
        let grads = self.tracked().zip(&mut outputs).map(|((role, _), out)| (*role, out.untyped()));
        self.read(others, |tensors, others| write(tensors, others, grads.collect()))?;
        outputs.into_iter().map(|out| out.tensor().map(Some)).collect()
    }
}

impl Module for MoeLayer {
    /// [`route`](Self::route) and then [`run_experts`](Self::run_experts).
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Routing { ids, weights, .. } = self.route(x, None)?;
        self.ranks.abort_on_error(|| self.experts(x, &ids, &weights, true))
    }
}
