//! Puts the block's tensors together as the layer's experts, and their gradients likewise.

use super::{Block, BlockGrads, BlockWeights, lacking};
use crate::layer::{ExpertGrads, Fp8Experts, MlpExperts, Projection, ProjectionGrads};
use crate::model::{ByRole, Held, Role};
use crate::{Context, DType, Float, Matrix, Result, View, ops};

/// The weights, the bias and both LoRA factors of the routed experts' projections.
const GATE_UP: [Role; 4] = [Role::GateUp, Role::GateUpBias, Role::GateUpLoraA, Role::GateUpLoraB];
const DOWN: [Role; 4] = [Role::Down, Role::DownBias, Role::DownLoraA, Role::DownLoraB];

/// The adapter's f32 factors in the type of the activations, unless that is f32 too.
pub(super) type CastFactors<T> = ByRole<Matrix<T>>;

impl<T: Float> Block<T> {
    pub(super) fn cast_factors(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'_>,
    ) -> Result<CastFactors<T>> {
        let mut factors = ByRole::default();
        for &role in GATE_UP[2..].iter().chain(&DOWN[2..]).filter(|_| T::DTYPE != DType::F32) {
            if let Some(factor) = self.optional::<f32>(ctx, weights, role)? {
                let mut rounded = Matrix::scratch(ctx, factor.shape())?;
                ops::cast(ctx, factor, &mut rounded)?;
                factors.insert(role, rounded);
            }
        }
        Ok(factors)
    }

    fn matrices<'a>(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'a>,
        role: Role,
    ) -> Result<Projection<'a, T>> {
        if self.spec.tensor(role).is_some_and(|tensor| tensor.held == Held::Packed) {
            return weights.packed.get(role).map(Projection::packed).ok_or_else(|| lacking(role));
        }
        self.required::<T>(ctx, weights, role).map(Projection::new)
    }

    fn projection<'a>(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'a>,
        factors: &'a CastFactors<T>,
        [matrices, bias, a, b]: [Role; 4],
        lora_scale: f32,
    ) -> Result<Projection<'a, T>> {
        let mut projection = self.matrices(ctx, weights, matrices)?;
        if let Some(bias) = self.optional::<f32>(ctx, weights, bias)? {
            projection = projection.bias(bias);
        }
        if self.spec.tensor(a).is_none() {
            return Ok(projection);
        }
        let factor = |role| -> Result<View<'a, T>> {
            factors
                .get(role)
                .map_or_else(|| self.required(ctx, weights, role), |cast| Ok(cast.view()))
        };
        Ok(projection.lora(factor(a)?, factor(b)?, lora_scale))
    }

    fn unquantized_experts<'a>(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'a>,
        factors: &'a CastFactors<T>,
    ) -> Result<MlpExperts<'a, T>> {
        let gate_up = self.projection(ctx, weights, factors, GATE_UP, self.spec.lora_scales[0])?;
        let down = self.projection(ctx, weights, factors, DOWN, self.spec.lora_scales[1])?;
        let mut experts = MlpExperts::of(gate_up, self.spec.activation, down)?;
        if let Some(scales) = self.optional::<f32>(ctx, weights, Role::ExpertScale)? {
            experts = experts.expert_scales(scales);
        }
        if self.spec.weights_on_input { experts.weights_on_input() } else { Ok(experts) }
    }

    pub(super) fn routed_experts<'a>(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'a>,
        factors: &'a CastFactors<T>,
    ) -> Result<MlpExperts<'a, T>> {
        let experts = self.unquantized_experts(ctx, weights, factors)?;
        weights.fp8.map_or(Ok(experts), |fp8| experts.with_fp8(fp8))
    }

    pub(super) fn shared_expert<'a>(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'a>,
    ) -> Result<MlpExperts<'a, T>> {
        let gate_up = self.matrices(ctx, weights, Role::SharedGateUp)?;
        MlpExperts::of(
            gate_up,
            self.spec.activation,
            self.matrices(ctx, weights, Role::SharedDown)?,
        )
    }

    /// In an FP8 layer, quantises the routed experts into `fp8`, which is made if need be.
    pub fn quantize(
        &self,
        ctx: &Context,
        weights: &BlockWeights<'_>,
        fp8: &mut Option<Fp8Experts>,
    ) -> Result<()> {
        if !self.config.fp8 {
            return Ok(());
        }
        let no_adapter = ByRole::default();
        let experts = self.unquantized_experts(ctx, weights, &no_adapter)?;
        match fp8 {
            Some(fp8) => fp8.refresh(ctx, &experts),
            None => Fp8Experts::new(ctx, &experts).map(|new| *fp8 = Some(new)),
        }
    }

    /// Takes the routed experts' buffers, unless they are all frozen.
    pub(super) fn routed_grads<'a>(&self, grads: &mut BlockGrads<'a>) -> Option<ExpertGrads<'a>> {
        let mut roles = GATE_UP.into_iter().chain(DOWN).chain([Role::ExpertScale]);
        if roles.all(|role| grads.get(role).is_none()) {
            return None;
        }
        let [gate_up, down] = [GATE_UP, DOWN].map(|roles| {
            let [weights, bias, lora_a, lora_b] = roles.map(|role| grads.take(role));
            ProjectionGrads { weights, bias, lora_a, lora_b }
        });
        let all = ExpertGrads::of(self.local_experts().len(), gate_up, down);
        Some(match grads.take(Role::ExpertScale) {
            Some(scales) => all.expert_scales(scales),
            None => all,
        })
    }
}

/// The same for the shared expert.
pub(super) fn shared_grads<'a>(grads: &mut BlockGrads<'a>) -> Option<ExpertGrads<'a>> {
    let [gate_up, down] = [Role::SharedGateUp, Role::SharedDown]
        .map(|role| ProjectionGrads { weights: grads.take(role), ..Default::default() });
    (gate_up.weights.is_some() || down.weights.is_some()).then(|| ExpertGrads::of(1, gate_up, down))
}
