//! A new adapter: its options, and the values that it starts from.

use crate::Result;
use crate::device::zeroed_vec;
use crate::model::BlockTensor;

/// A new LoRA adapter on both matrices of the routed experts. Each expert's `W` acts as
/// `W + s · B · A`, with `s = alpha / rank`. The gate and up share their `A`.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoraConfig {
    pub(super) rank: usize,
    pub(super) alpha: f32,
    pub(super) is_rank_stabilized: bool,
    pub(super) layers: Option<Vec<usize>>,
    pub(super) seed: u64,
}

impl LoraConfig {
    /// For every MoE layer, with `alpha` equal to `rank`, which is at most 65536.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: rank as f32, is_rank_stabilized: false, layers: None, seed: 0 }
    }

    /// Sets `alpha`.
    #[doc(alias = "lora_alpha")]
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Makes `s = alpha / √rank`.
    #[doc(alias = "use_rslora")]
    pub fn rslora(self) -> Self {
        Self { is_rank_stabilized: true, ..self }
    }

    /// Adapts only these layers. The others train nothing.
    #[doc(alias = "layers_to_transform")]
    pub fn layers(self, layers: impl IntoIterator<Item = usize>) -> Self {
        Self { layers: Some(layers.into_iter().collect()), ..self }
    }

    /// Seeds `A`, which starts uniform within ±1/√inputs, as in PEFT. An expert's values depend only on
    /// this, its layer and its global number. `B` starts at zero. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }
}

/// One step of SplitMix64.
fn next(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// These experts' part of a new factor. Without a seed it is zeros.
pub(super) fn draw(
    seed: Option<u64>,
    layer: usize,
    factor: &BlockTensor,
    experts: &[usize],
) -> Result<Vec<f32>> {
    let len = factor.shape[1] * factor.shape[2];
    let mut values = zeroed_vec(experts.len() * len)?;
    let Some(seed) = seed else { return Ok(values) };
    let bound = (factor.shape[2] as f32).sqrt().recip();
    let is_down = factor.role >= crate::model::Role::Down;
    for (&expert, own) in experts.iter().zip(values.chunks_mut(len)) {
        let mut state = seed;
        for word in [layer, usize::from(is_down), expert] {
            state = next(&mut state) ^ word as u64;
        }
        own.fill_with(|| ((next(&mut state) >> 40) as f32 / (1 << 23) as f32 - 1.0) * bound);
    }
    Ok(values)
}
