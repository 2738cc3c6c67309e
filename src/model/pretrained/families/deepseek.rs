//! DeepSeek's models, and those that have their router.

use super::*;

const fn top_two_groups(count: usize, kept: usize) -> Option<Groups> {
    let count = setting(&["n_group"], count);
    Some(Groups { count, kept: setting(&["topk_group"], kept), rated_by: 2, method: None })
}

pub(super) const DEEPSEEK_V2: Family = Family {
    name: "deepseek_v2",
    shared: Some(Shared {
        width: Width::Experts(setting(&["n_shared_experts"], 2)),
        biases: setting(&["mlp_bias"], false),
        ..SHARED
    }),
    hidden: setting(HIDDEN, 4096),
    experts: setting(&["n_routed_experts", "num_experts"], 64),
    inner: setting(MOE_INNER, 1407),
    topk: required(TOPK),
    topk_methods: &["greedy", "group_limited_greedy"],
    groups: Some(Groups {
        count: required(&["n_group"]),
        kept: required(&["topk_group"]),
        rated_by: 1,
        method: Some("group_limited_greedy"),
    }),
    normalizes: always(false),
    scale: setting(SCALE, 1.0),
    aux_loss: always(0.0),
    ..QWEN3
};

pub(super) const DEEPSEEK_V3: Family = Family {
    name: "deepseek_v3",
    names: &[(Router, "gate.weight", Same), (SelectionBias, "gate.e_score_correction_bias", Same)],
    shared: Some(Shared { width: Width::Experts(setting(&["n_shared_experts"], 1)), ..SHARED }),
    hidden: setting(HIDDEN, 7168),
    experts: setting(ROUTED_EXPERTS, 256),
    inner: setting(MOE_INNER, 2048),
    scores: SIGMOID,
    topk_methods: &["noaux_tc"],
    groups: top_two_groups(8, 4),
    normalizes: setting(NORM, true),
    scale: setting(SCALE, 2.5),
    aux_loss: always(0.0),
    ..QWEN3
};

pub(super) const DEEPSEEK_V4: Family = Family {
    name: "deepseek_v4",
    paths: &["ffn.", "mlp."],
    names: &[
        (Router, "gate.weight", Same),
        (SelectionBias, "gate.bias", Same),
        (SelectionBias, "gate.e_score_correction_bias", Same),
        (TokenExperts, "gate.tid2eid", Same),
    ],
    published: &[Apart(NUMBERED)],
    shared: Some(Shared {
        names: &[NUMBERED, PROJECTIONS],
        biases: setting(&["mlp_bias"], false),
        ..SHARED
    }),
    hidden: setting(HIDDEN, 4096),
    inner: setting(&["moe_intermediate_size", "intermediate_size"], 2048),
    topk: setting(TOPK, 6),
    scores: &[("sqrtsoftplus", Score::SqrtSoftplus), ("sigmoid", Score::Sigmoid)],
    groups: None,
    hash_layers: Some(setting(&["num_hash_layers"], 3)),
    normalizes: always(true),
    scale: setting(SCALE, 1.5),
    aux_loss: setting(AUX_LOSS, 0.001),
    clamp: Some(setting(LIMIT, 10.0)),
    ..DEEPSEEK_V3
};

pub(super) const GLM4: Family = Family {
    name: "glm4_moe",
    hidden: setting(HIDDEN, 4096),
    experts: setting(ROUTED_EXPERTS, 128),
    inner: setting(MOE_INNER, 1408),
    groups: top_two_groups(1, 1),
    scale: setting(SCALE, 1.0),
    ..DEEPSEEK_V3
};

pub(super) const NEMOTRON: Family = Family {
    name: "nemotron_h",
    paths: &["mixer."],
    names: &[
        (Router, "gate.weight", Same),
        (SelectionBias, "gate.e_score_correction_bias", Same),
        (LatentIn, "fc1_latent_proj.weight", Same),
        (LatentOut, "fc2_latent_proj.weight", Same),
    ],
    published: &[Apart(UNGATED)],
    parameters: ["experts.up_proj", "experts.down_proj"],
    shared: Some(Shared {
        names: &[UNGATED],
        width: Width::Given(setting(&["moe_shared_expert_intermediate_size"], 7688)),
        biases: setting(&["mlp_bias"], false),
        ..SHARED
    }),
    experts: setting(ROUTED_EXPERTS, 8),
    inner: setting(MOE_INNER, 7688),
    topk: setting(TOPK, 2),
    latent: setting(&["moe_latent_size"], 0),
    activation: setting(&["mlp_hidden_act"], "relu2"),
    is_gated: false,
    ..GLM4
};
