//! A forward pass as three nodes of Burn's graph: the logits, the choice of experts, and the experts.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Shape};
use fused_moe::Result;
use fused_moe::interop::{DynRouter, ExpertInputs, Job, expect_same_tokens};
use fused_moe::model::{ByRole, Role};

use crate::autodiff::{InputGradients, is_tracked, record, with_autodiff};
use crate::backend::{Buffer, BufferMut};
use crate::ensure;
use crate::routing::{RouteOptions, Routed, RouterInputs, leading, narrow_ids};
use crate::runner::Block;
use crate::stage::{Stage, gradients};

/// The tokens and the block's tensors for one call.
pub(crate) struct Pass {
    job: Job,
    block: Block,
    tensors: ByRole<DispatchTensor>,
    x: DispatchTensor,
    tokens: Buffer,
}

impl Pass {
    pub fn new(
        job: &Job,
        block: Block,
        tensors: ByRole<DispatchTensor>,
        x: DispatchTensor,
    ) -> Result<Self> {
        let shape = x.shape().to_vec();
        let hidden = block.core.spec().hidden;
        ensure!(
            shape.len() >= 2 && shape.last() == Some(&hidden),
            "MoeLayer: `x` has shape {shape:?}, expected [.., {hidden}]"
        );
        ensure!(
            x.dtype() == block.dtype,
            "MoeLayer: `x` is {:?}, but the experts are {:?}",
            x.dtype(),
            block.dtype
        );
        let tokens = block.backend.read("x", &x)?;
        Ok(Self { job: job.clone(), block, tensors, x, tokens })
    }

    /// The shape with `width` values for each token.
    fn per_token(&self, width: usize) -> Shape {
        leading(&self.x.shape()).iter().copied().chain([width]).collect()
    }

    pub fn route(&self, options: &RouteOptions) -> Result<Routed> {
        let Block { backend, core, .. } = &self.block;
        let spec = core.spec();
        let (stage, parameters) = Stage::new(backend, &self.tensors, Role::makes_logits)?;
        let mut router = RouterInputs::new(&self.block, &self.tensors, options, &self.x.shape())?;
        let mut logits = backend.allocate(self.per_token(spec.experts), DType::F32)?;
        let mut ids = backend.allocate(self.per_token(spec.topk), DType::I32)?;
        let mut weights = backend.allocate(self.per_token(spec.topk), DType::F32)?;
        let mask = router.replays().then(|| backend.allocate(self.per_token(1), DType::U8));
        let mut mask = mask.transpose()?;
        backend.run(|lease| {
            let mut logits = logits.typed_mut(lease)?;
            let mut ids = ids.typed_mut(lease)?;
            core.logits(stage.views(lease)?, self.tokens.view(lease)?, logits.view_mut())?;
            let weights = weights.typed_mut(lease)?;
            router.lend(lease)?.forward(lease.ctx, logits.view(), ids.view_mut(), weights)?;
            mask.as_mut().map_or(Ok(()), |mask| {
                DynRouter::find_padding(lease.ctx, ids.view(), mask.typed_mut(lease)?)
            })
        })?;
        if let Some(mask) = mask {
            router.padding = Some(mask.finish());
        }

        let logits = logits.finish();
        let chosen = ids.finish();
        let chosen_weights = weights.finish();
        let logits_node = self.record_logits(stage, parameters, &logits)?;
        let padding = router.padding.as_ref().map(Buffer::tensor);
        let routes_by_token = self.tensors.get(Role::TokenExperts).is_some();
        let backward = router.backward(backend, logits, chosen.clone());
        let weights = self.record(
            "the router",
            vec![logits_node.clone()],
            chosen_weights.tensor(),
            backward,
        )?;
        let ids = with_autodiff(chosen.tensor(), weights.autodiff);
        Ok(Routed {
            logits: logits_node,
            ids,
            weights,
            padding,
            routes_by_token,
            chosen,
            chosen_weights,
        })
    }

    fn record_logits(
        &self,
        stage: Stage,
        parameters: Vec<DispatchTensor>,
        logits: &Buffer,
    ) -> Result<DispatchTensor> {
        let Block { backend, core, .. } = self.block.clone();
        let x = self.tokens.clone();
        let needs_dx = is_tracked(&self.x);
        let backward = move |dlogits: DispatchTensor| {
            let dlogits = backend.read("the logits' gradient", &dlogits)?;
            let mut dx = needs_dx.then(|| backend.allocate(x.shape(), x.dtype())).transpose()?;
            let mut grads = stage.allocate_grads(&backend)?;
            backend.run(|lease| {
                let inputs = [x.view(lease)?, dlogits.view(lease)?];
                let dx = dx.as_mut().map(|dx| dx.zeroed(lease)).transpose()?;
                core.logits_bwd(
                    stage.views(lease)?,
                    inputs,
                    dx,
                    stage.lend_grads(&mut grads, lease)?,
                )
            })?;
            Ok([vec![dx.map(BufferMut::into_tensor)], gradients(grads)].concat())
        };
        let inputs = [vec![self.x.clone()], parameters].concat();
        self.record("the logits", inputs, logits.tensor(), backward)
    }

    pub fn routed_experts(&self, routed: &Routed) -> Result<DispatchTensor> {
        self.experts(&routed.chosen, true, routed.weights.clone(), routed.chosen_weights.clone())
    }

    pub fn given_experts(
        &self,
        ids: DispatchTensor,
        weights: DispatchTensor,
    ) -> Result<DispatchTensor> {
        const OP: &str = "run_experts";
        let tokens = self.x.shape();
        expect_same_tokens(OP, "ids", leading(&ids.shape()), leading(&tokens))?;
        expect_same_tokens(OP, "weights", leading(&weights.shape()), leading(&tokens))?;
        let dtype = weights.dtype();
        ensure!(dtype == DType::F32, "{OP}: `weights` is {dtype:?}, expected F32");
        let backend = &self.block.backend;
        let ids = backend.read("ids", &narrow_ids(OP, ids)?)?;
        let values = backend.read("weights", &weights)?;
        self.experts(&ids, false, weights, values)
    }

    fn experts(
        &self,
        ids: &Buffer,
        ids_are_valid: bool,
        weights_node: DispatchTensor,
        weights: Buffer,
    ) -> Result<DispatchTensor> {
        let Block { backend, core, dtype } = self.block.clone();
        let is_read = |role: Role| {
            !role.makes_logits() && !matches!(role, Role::SelectionBias | Role::TokenExperts)
        };
        let (stage, parameters) = Stage::new(&backend, &self.tensors, is_read)?;
        let x = self.tokens.clone();
        let mut y = backend.allocate(x.shape(), dtype)?;
        let saved = backend.run(|lease| {
            let inputs = ExpertInputs {
                x: x.view(lease)?,
                ids: ids.view(lease)?,
                ids_are_valid,
                weights: weights.view(lease)?,
            };
            core.experts(stage.views(lease)?, inputs, y.view_mut(lease)?)
        })?;

        let backward = move |dy: DispatchTensor| {
            let dy = backend.read("the output's gradient", &dy)?;
            let mut dx = backend.allocate(x.shape(), dtype)?;
            let mut dweights = backend.allocate(weights.shape(), DType::F32)?;
            let mut grads = stage.allocate_grads(&backend)?;
            backend.run(|lease| {
                saved.backward(
                    stage.views(lease)?,
                    [x.view(lease)?, dy.view(lease)?],
                    dx.view_mut(lease)?,
                    dweights.typed_mut(lease)?,
                    stage.lend_grads(&mut grads, lease)?,
                )
            })?;
            let first = vec![Some(dx.into_tensor()), Some(dweights.into_tensor())];
            Ok([first, gradients(grads)].concat())
        };
        let inputs = [vec![self.x.clone(), weights_node], parameters].concat();
        self.record("the experts", inputs, y.into_tensor(), backward)
    }

    /// An error in the backward pass ends the other ranks' waits too.
    fn record(
        &self,
        name: &'static str,
        inputs: Vec<DispatchTensor>,
        output: DispatchTensor,
        backward: impl FnOnce(DispatchTensor) -> Result<InputGradients> + Send + 'static,
    ) -> Result<DispatchTensor> {
        let job = self.job.clone();
        record(name, inputs, output, move |gradient| job.abort_on_error(|| backward(gradient)))
    }
}
