//! A published model's blocks, and its auxiliary loss.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::VarMap;

use super::memory::{Output, tensor_id};
use super::storage::element_type;
use super::{MoeLayer, Ranks, RouterOptions, Routing, Weights, context, ensure, lock, ops};
use crate::interop::DynLayer;
use crate::layer::LayerConfig;
use crate::model::{ByRole, Held, Model, Role};

impl MoeLayer {
    /// The whole MoE block of one of a model's layers, with activations of `dtype`. What training
    /// changes becomes variables in `vars`, for [`AdamW`](super::AdamW) and [`State`](super::State).
    pub fn from_pretrained(
        model: &Model,
        layer: usize,
        vars: &VarMap,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Self::from_pretrained_on_ranks(&Ranks::solo(), model, layer, None, vars, dtype, device)
    }

    /// One rank's part of it, which reads only its own experts. All ranks call it together. By
    /// default the experts are dealt out in order, and activations are kept.
    pub fn from_pretrained_on_ranks(
        ranks: &Ranks,
        model: &Model,
        layer: usize,
        config: Option<LayerConfig>,
        vars: &VarMap,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        ranks.abort_on_error(|| {
            let ctx = context(device)?;
            let core = DynLayer::load(&ctx, ranks, model, layer, config, element_type(dtype)?)?;
            let mut tensors = ByRole::default();
            for tensor in core.spec().tensors.iter().filter(|tensor| tensor.held != Held::Packed) {
                let dtype = match tensor.held {
                    Held::As(crate::DType::I32) => DType::I32,
                    Held::As(_) => DType::F32,
                    _ => dtype,
                };
                let mut data = Output::new(device, dtype, core.share(tensor)?.shape())?;
                model.read(&ctx, layer, tensor.role, core.local_experts(), data.untyped())?;
                let mut data = data.tensor()?;
                if core.spec().is_state(tensor) {
                    let variable = Var::from_tensor(&data)?;
                    data = variable.as_tensor().clone();
                    lock(vars.data()).insert(tensor.key.clone(), variable);
                    core.declare(tensor, tensor_id(&data))?;
                }
                tensors.insert(tensor.role, data);
            }
            let mut options = RouterOptions::from(core.spec().router);
            options.bias = tensors.take(Role::SelectionBias).map(|bias| bias.detach());
            options.table = tensors.take(Role::TokenExperts);
            let packed = Output::new(device, dtype, (0, 0, 0))?.tensor()?;
            let dense = |role| tensors.get(role).unwrap_or(&packed);
            let weights = Weights::new(dense(Role::Router), dense(Role::GateUp), dense(Role::Down));
            Ok(Self { ranks: ranks.clone(), core, weights, tensors, options })
        })
    }

    /// This rank's part of the auxiliary loss that transformers adds, times the model's
    /// `router_aux_loss_coef`, from the routings of **all** its layers. All ranks call it together.
    pub fn router_aux_loss(&self, routings: &[Routing]) -> Result<Tensor> {
        self.ranks.abort_on_error(|| {
            let spec = self.core.spec();
            ensure!(!routings.is_empty(), "router_aux_loss: there are no routings");
            let none = Tensor::zeros((), DType::F32, routings[0].logits.device());
            // It leaves out layers that route by token id, and counts the others' largest logits.
            let routings = routings.iter().filter(|routing| !routing.routes_by_token);
            let largest = routings.clone().map(|routing| {
                let options =
                    routing.padding.iter().fold(RouterOptions::softmax(), RouterOptions::padding);
                ops::router(&routing.logits.detach(), spec.topk, &options)
            });
            let (load, counts) = self.load(&largest.collect::<Result<Vec<_>>>()?)?;
            let parts = routings.enumerate().map(|(layer, own)| {
                let options = load.transformers_options(layer, spec.aux_loss_coefficient);
                ops::aux_loss(&own.logits, &counts, options, own.padding.as_ref())
            });
            parts.reduce(|sum, part| sum? + part?).unwrap_or(none)
        })
    }
}
