//! The layer as two ops of candle's graph, the logits and the experts, with the router between them.

use candle_core::{DType, Module, Result, Tensor};

use super::autograd::record;
use super::memory::{Output, cast, expect_float, in_rows, leading, tensor_id, typed};
use super::storage::element_type;
use super::{Ranks, RouterOptions, Routing, Weights, argument_error, borrow, context, ensure, ops};
use crate::interop::{DynLayer, ExpertInputs, ExpertLoad, expect_same_tokens};
use crate::layer::{ExpertGrads, LayerConfig};

/// A Mixture-of-Experts block with SwiGLU experts: [the crate's layer](crate::layer::MoeLayer) with its weights, as a candle
/// [`Module`] from `[.., H]` to `[.., H]`. Clones share the weights.
///
/// The tokens, the router and the experts get gradients. Routing stays on the device: on one rank,
/// `forward` and its gradient don't wait for it. An [FP8](LayerConfig::fp8) layer takes bf16, and
/// quantises the weights in every forward pass, so it never computes with stale ones.
#[derive(Clone, Debug)]
pub struct MoeLayer {
    ranks: Ranks,
    core: DynLayer,
    weights: Weights,
    options: RouterOptions,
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
        ranks.job.abort_on_error(|| {
            expect_float("MoeLayer", "down", weights.down.dtype())?;
            let ctx = context(weights.down.device())?;
            let core =
                DynLayer::new(&ctx, &ranks.job, config, element_type(weights.down.dtype())?)?;
            weights.check(core.expert_count(), core.expert_share(&[])?.len(), core.hidden())?;
            for (name, tensor) in weights.named() {
                ensure!(
                    tensor.is_variable() || !tensor.track_op(),
                    "MoeLayer: `{name}` is computed from variables, and would not follow them: \
                     detach it here, and give it to `with_weights` in each step"
                );
            }
            if ranks.count() > 1 {
                ranks.set_copy(&weights.router)?;
                for experts in [&weights.gate_up, &weights.down] {
                    ranks.set_share(experts, core.expert_share(&experts.dims()[1..])?)?;
                }
            }
            Ok(Self { ranks: ranks.clone(), core, weights, options })
        })
    }

    /// The same layer with other weights of the same shapes and types, at no cost. They may be
    /// computed from variables, as by a cast or a low-rank update: then call it anew in each step.
    ///
    /// On several ranks, each variable that the experts are made from must have been declared: as
    /// this rank's [share](Ranks::set_share), or as a [copy](Ranks::set_copy), whose gradients are
    /// added over the ranks.
    pub fn with_weights(&self, weights: Weights) -> Result<Self> {
        self.ranks.job.abort_on_error(|| {
            for ((name, new), (_, old)) in weights.named().into_iter().zip(self.weights.named()) {
                let fits = (new.dims(), new.dtype()) == (old.dims(), old.dtype());
                ensure!(
                    fits && new.device().same_device(old.device()),
                    "with_weights: `{name}` is {new:?}, expected {old:?}"
                );
                let sources = new.sorted_nodes().into_iter().filter(|node| node.is_variable());
                for variable in sources.filter(|_| name != "router") {
                    self.ranks.job.expect_declared(name, &tensor_id(variable))?;
                }
            }
            Ok(Self { weights, ..self.clone() })
        })
    }

    /// The tensors that it was made with.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Chooses the experts of the tokens `x` `[.., H]`. No other rank takes part.
    ///
    /// Tokens whose u8 in `padding` is **nonzero** go to no expert, so their output is zero.
    pub fn route(&self, x: &Tensor, padding: Option<&Tensor>) -> Result<Routing> {
        self.ranks.job.abort_on_error(|| {
            let logits = self.logits(self.tokens("route", x)?)?;
            let options = padding.map(|mask| self.options.clone().padding(mask));
            ops::router(&logits, self.core.topk(), options.as_ref().unwrap_or(&self.options))
        })
    }

    /// Sends the tokens `x` `[.., H]` to their experts, and gives the weighted sums. All ranks call
    /// it together.
    ///
    /// `ids` `[.., K]` of u32 and `weights` of f32 come from [`route`](Self::route), or from a
    /// router of your own. On a GPU it waits until they have been checked.
    pub fn run_experts(&self, x: &Tensor, ids: &Tensor, weights: &Tensor) -> Result<Tensor> {
        self.ranks.job.abort_on_error(|| self.experts(x, ids, weights, false))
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
        let options = load.aux_loss_options(self.options.score, coefficient);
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

    fn load<'a>(
        &self,
        routings: impl IntoIterator<Item = &'a Routing>,
    ) -> Result<(ExpertLoad, Tensor)> {
        self.ranks.job.abort_on_error(|| {
            let ids =
                routings.into_iter().map(|own| borrow(&own.ids)).collect::<Result<Vec<_>>>()?;
            let ids = ids.iter().map(|ids| ids.untyped().reinterpret());
            let load = self.core.count_experts(&ids.collect::<crate::Result<Vec<_>>>()?)?;
            let counts =
                load.counts().iter().map(|&count| u32::try_from(count).unwrap_or(u32::MAX));
            let counts = Tensor::from_iter(counts, self.weights.router.device())?;
            Ok((load, counts))
        })
    }

    fn tokens(&self, op: &str, x: &Tensor) -> Result<Tensor> {
        let shape = x.dims();
        let hidden = self.core.hidden();
        ensure!(
            x.rank() >= 2 && shape.last() == Some(&hidden),
            "{op}: `x` has shape {shape:?}, expected [.., {hidden}]"
        );
        let there = x.device();
        let here = self.weights.down.device();
        ensure!(there.same_device(here), "{op}: `x` is on {there:?}, but the weights on {here:?}");
        typed(op, "x", x, self.weights.down.dtype())
    }

    fn logits(&self, x: Tensor) -> Result<Tensor> {
        let router = in_rows(&self.weights.router)?;
        let mut logits = Output::per_row(&x, DType::F32, self.core.expert_count())?;
        self.core.logits(borrow(&x)?.untyped(), borrow(&router)?.untyped(), logits.view()?)?;

        let core = self.core.clone();
        record("route", logits, &[x.clone(), router.clone()], move |dlogits| {
            let dlogits = borrow(dlogits)?;
            let dx = x.track_op().then(|| {
                let mut dx = Output::like(&x)?.zeroed()?;
                core.logits_dgrad(dlogits.view()?, borrow(&router)?.untyped(), dx.untyped())?;
                dx.tensor()
            });
            let drouter = router.track_op().then(|| {
                let mut sum = zeros_for(&router)?;
                core.logits_wgrad(dlogits.view()?, borrow(&x)?.untyped(), sum.view()?)?;
                cast(&sum.tensor()?, router.dtype())
            });
            Ok(vec![dx.transpose()?, drouter.transpose()?])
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
        let inputs = [x, weights, in_rows(&self.weights.gate_up)?, in_rows(&self.weights.down)?];
        let mut y = Output::like(&inputs[0])?;
        let saved = {
            let ids = borrow(&ids)?;
            let [x, weights, gate_up, down] = inputs.each_ref().map(borrow);
            let x = x?;
            let weights = weights?;
            let gate_up = gate_up?;
            let down = down?;
            let inputs = ExpertInputs {
                x: x.untyped(),
                ids: ids.untyped().reinterpret()?,
                ids_are_valid,
                weights: weights.view()?,
                experts: [gate_up.untyped(), down.untyped()],
            };
            self.core.experts(inputs, y.untyped())?
        };

        let job = self.ranks.job.clone();
        record(OP, y, &inputs.clone(), move |dy| {
            job.abort_on_error(|| {
                let [x, weights, gate_up, down] = &inputs;
                let is_trained = gate_up.track_op() || down.track_op();
                let mut sums =
                    if is_trained { vec![zeros_for(gate_up)?, zeros_for(down)?] } else { vec![] };
                let grads = match &mut sums[..] {
                    [gate_up, down] => Some(ExpertGrads::new(gate_up.view()?, down.view()?)?),
                    _ => None,
                };
                let mut dx = Output::like(x)?;
                let mut dweights = Output::like(weights)?;
                let experts = [borrow(gate_up)?, borrow(down)?];
                let experts = experts.each_ref().map(|stack| stack.untyped());
                saved.backward(
                    borrow(dy)?.untyped(),
                    experts,
                    dx.untyped(),
                    dweights.view()?,
                    grads,
                )?;

                let mut gradients = vec![Some(dx.tensor()?), Some(dweights.tensor()?), None, None];
                for (gradient, sum) in gradients[2..].iter_mut().zip(sums) {
                    *gradient = Some(cast(&sum.tensor()?, down.dtype())?);
                }
                Ok(gradients)
            })
        })
    }
}

/// Weight gradients are added up in f32, whatever the weight's type.
fn zeros_for(weight: &Tensor) -> Result<Output> {
    Output::new(weight.device(), DType::F32, weight.shape())?.zeroed()
}

impl Module for MoeLayer {
    /// [`route`](Self::route) and then [`run_experts`](Self::run_experts).
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Routing { ids, weights, .. } = self.route(x, None)?;
        self.ranks.job.abort_on_error(|| self.experts(x, &ids, &weights, true))
    }
}
