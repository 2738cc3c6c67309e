//! The crate's AdamW as a candle optimizer.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard};

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW, VarMap};

use super::memory::{read_all, storage_key, tensor_id};
use super::state::{variables_of, write_variables};
use super::{Ranks, context, ensure, lock};
use crate::interop::{self, Variables, exclusively};
use crate::optim::{Options, Report};
use crate::{Dyn, View};

/// [The crate's AdamW](interop::AdamW) on candle's variables, which are f32 or bf16 and on one
/// device. It takes the parameters of candle's own `AdamW`, and differs from it in this:
///
/// - A bf16 variable gets an f32 master and f32 moments, so small steps are not rounded away.
/// - It can [clip](Self::max_norm) by the global norm, and a gradient that is not finite skips the
///   step. The device decides both, with no wait.
/// - It [adds up micro-batches](Self::accumulate) in f32.
/// - On [several ranks](Self::on_ranks), it adds up the gradients of replicas and shards their state.
/// - [`State`](super::State) saves and loads it. If a step fails halfway, as when memory runs out,
///   steps and saves are refused until a load has filled it.
#[derive(Debug)]
pub struct AdamW {
    ranks: Ranks,
    variables: Vec<Var>,
    params: ParamsAdamW,
    max_norm: f32,
    /// A load has only a shared borrow.
    core: Mutex<interop::AdamW>,
}

fn options(params: &ParamsAdamW, max_norm: f32) -> Options {
    Options::default()
        .betas(params.beta1 as f32, params.beta2 as f32)
        .epsilon(params.eps as f32)
        .weight_decay(params.weight_decay as f32)
        .max_norm(max_norm)
}

impl AdamW {
    /// For the variables of one rank of a job. All ranks call it together, **after** they have made
    /// their layers.
    ///
    /// A variable that is not a [share](Ranks::set_share) is a copy, and gets rank 0's values now. A
    /// share gets those of the first replica. In each step, gradients are **added** over the ranks
    /// that hold the variable, so divide each rank's loss by the tokens of all ranks.
    pub fn on_ranks(ranks: &Ranks, variables: &VarMap, params: ParamsAdamW) -> Result<Self> {
        ranks.abort_on_error(|| Self::of(ranks, &variables_of(variables), params))
    }

    fn of(ranks: &Ranks, all: &Variables<Var>, params: ParamsAdamW) -> Result<Self> {
        let floats = all.list().iter().filter(|variable| variable.dtype().is_float());
        let variables = Vec::from_iter(floats.cloned());
        let ctx = context(variables.first().map_or(&Device::Cpu, |first| first.device()))?;
        let max_norm = f32::INFINITY;
        let core = write_variables(all.list(), |data| {
            Ok(interop::AdamW::new(&ctx, ranks, all, data, &options(&params, max_norm))?)
        })?;
        Ok(Self { ranks: ranks.clone(), variables, params, max_norm, core: core.into() })
    }

    /// The default parameters, but for the learning rate.
    pub fn new_lr(variables: Vec<Var>, learning_rate: f64) -> Result<Self> {
        Self::new(variables, ParamsAdamW { lr: learning_rate, ..Default::default() })
    }

    /// The parameters of the next step.
    pub fn params(&self) -> &ParamsAdamW {
        &self.params
    }

    /// The next step checks them. The correction of the moments' bias multiplies the betas of all steps so far.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.params = params;
    }

    /// Scales all gradients down if their global norm is above this. By default nothing is clipped.
    pub fn max_norm(self, max_norm: f32) -> Result<Self> {
        self.core().set_options(&options(&self.params, max_norm))?;
        Ok(Self { max_norm, ..self })
    }

    /// Gives one variable a decay of its own, such as none for a norm.
    pub fn set_weight_decay(&mut self, variable: &Tensor, weight_decay: f32) -> Result<()> {
        Ok(self.core().set_weight_decay(&tensor_id(variable), weight_decay)?)
    }

    /// Adds a micro-batch's gradients to f32 sums, which the next `step` or `backward_step` takes
    /// together with its own. `GradStore::extend` would round after each addition to bf16.
    pub fn accumulate(&mut self, gradients: &GradStore) -> Result<()> {
        self.with_gradients(gradients, |gradients| Ok(self.core().accumulate(gradients)?))
    }

    /// Waits for the device, and tells how the latest step went.
    pub fn report(&self) -> Result<Report> {
        exclusively(|| Ok(self.core().report()?))
    }

    pub(super) fn core(&self) -> MutexGuard<'_, interop::AdamW> {
        lock(&self.core)
    }

    /// Lends the gradient of each variable that has one.
    fn with_gradients(
        &self,
        store: &GradStore,
        work: impl FnOnce(&[Option<View<'_, Dyn>>]) -> Result<()>,
    ) -> Result<()> {
        let written = HashSet::<_>::from_iter(self.variables.iter().map(|own| storage_key(own)));
        let contiguous = |variable: &Var| {
            let Some(gradient) = store.get(variable).map(Tensor::detach) else { return Ok(None) };
            let [found, wanted] = [gradient.dims(), variable.dims()];
            ensure!(
                found == wanted,
                "AdamW: a variable of shape {wanted:?} has a gradient of {found:?}"
            );
            // A gradient that is a variable would change during the step.
            let is_written = written.contains(&storage_key(&gradient));
            if is_written { gradient.force_contiguous() } else { gradient.contiguous() }.map(Some)
        };
        self.ranks.abort_on_error(|| {
            let tensors = self.variables.iter().map(contiguous).collect::<Result<Vec<_>>>()?;
            read_all(tensors.iter().map(Option::as_ref), |gradients| Ok(work(gradients)))?
        })
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    /// For a job of one rank. Like candle's own, it passes over variables of whole numbers.
    fn new(variables: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        let named = (0..).map(|index: usize| format!("variable {index:06}")).zip(variables);
        Self::of(&Ranks::solo(), &Variables::new(named, |variable| tensor_id(variable)), params)
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.with_gradients(gradients, |gradients| {
            let mut core = self.core();
            core.set_options(&options(&self.params, self.max_norm))?;
            write_variables(&self.variables, |mut weights| {
                Ok(core.step(&mut weights, gradients, self.params.lr as f32)?)
            })
        })
    }

    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.step(&self.ranks.abort_on_error(|| super::backward(loss))?)
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    /// The next step checks it.
    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.params.lr = learning_rate;
    }
}
