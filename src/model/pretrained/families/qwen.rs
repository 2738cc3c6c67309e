//! The other Qwen models.

use super::*;

const fn qwen_shared(width: usize) -> Option<Shared> {
    let width = Width::Given(setting(&["shared_expert_intermediate_size"], width));
    Some(Shared { module: "shared_expert.", width, ..SHARED })
}

pub(super) const QWEN2: Family = Family {
    name: "qwen2_moe",
    names: &[(Router, "gate.weight", Same), (SharedGate, "shared_expert_gate.weight", Same)],
    shared: qwen_shared(5632),
    experts: setting(EXPERTS, 60),
    inner: setting(MOE_INNER, 1408),
    topk: setting(TOPK, 4),
    ..QWEN3
};

pub(super) const QWEN3_NEXT: Family = Family {
    name: "qwen3_next",
    shared: qwen_shared(512),
    experts: setting(EXPERTS, 512),
    inner: setting(MOE_INNER, 512),
    topk: setting(TOPK, 10),
    normalizes: setting(NORM, true),
    ..QWEN2
};

pub(super) const QWEN3_5: Family = Family {
    name: "qwen3_5_moe",
    multimodal: LANGUAGE_MODEL,
    published: &[Stacks(STACKS, Same), Apart(PROJECTIONS)],
    experts: setting(EXPERTS, 256),
    topk: setting(TOPK, 8),
    normalizes: always(true),
    ..QWEN3_NEXT
};

pub(super) const QWEN3_VL: Family = Family {
    name: "qwen3_vl_moe",
    multimodal: LANGUAGE_MODEL,
    published: &[Stacks(STACKS, Same), Stacks(STACKS, Transposed)],
    experts: setting(EITHER_EXPERTS, 60),
    inner: setting(MOE_INNER, 1408),
    topk: setting(TOPK, 4),
    normalizes: always(true),
    ..QWEN3
};
