//! The families, a row each, with the aliases and defaults of transformers 5.27.

mod deepseek;
mod qwen;

use super::family::Experts::{Apart, Stacks};
use super::family::Order::{Alternating, Row, Same, Transposed};
use super::family::{Family, Groups, Mlp, Shared, Width, always, required, setting};
use crate::model::Role::*;
use crate::ops::Score;
use deepseek::{DEEPSEEK_V2, DEEPSEEK_V3, DEEPSEEK_V4, GLM4, NEMOTRON};
use qwen::{QWEN2, QWEN3_5, QWEN3_NEXT, QWEN3_VL};

pub(super) const PROJECTIONS: Mlp = Mlp { first: &["gate_proj", "up_proj"], down: "down_proj" };
const NUMBERED: Mlp = Mlp { first: &["w1", "w3"], down: "w2" };
const UNGATED: Mlp = Mlp { first: &["up_proj"], down: "down_proj" };
const STACKS: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

const HIDDEN: &[&str] = &["hidden_size"];
const INNER: &[&str] = &["intermediate_size"];
const MOE_INNER: &[&str] = &["moe_intermediate_size"];
const EXPERTS: &[&str] = &["num_experts"];
const LOCAL_EXPERTS: &[&str] = &["num_local_experts"];
const EITHER_EXPERTS: &[&str] = &["num_local_experts", "num_experts"];
const ROUTED_EXPERTS: &[&str] = &["n_routed_experts", "num_local_experts"];
const TOPK: &[&str] = &["num_experts_per_tok"];
const NORM: &[&str] = &["norm_topk_prob"];
const SCALE: &[&str] = &["routed_scaling_factor"];
const LIMIT: &[&str] = &["swiglu_limit"];
const AUX_LOSS: &[&str] = &["router_aux_loss_coef"];
const SIGMOID: &[(&str, Score)] = &[("sigmoid", Score::Sigmoid)];
const LANGUAGE_MODEL: Option<&str> = Some("model.language_model.layers.");

const SHARED: Shared = Shared {
    module: "shared_experts.",
    is_in_layer: false,
    names: &[PROJECTIONS],
    width: Width::Experts(always(1)),
    biases: always(false),
};

/// The other rows say how they differ from this one.
const QWEN3: Family = Family {
    name: "qwen3_moe",
    multimodal: None,
    paths: &["mlp."],
    names: &[(Router, "gate.weight", Same)],
    published: &[Apart(PROJECTIONS)],
    parameters: STACKS,
    parameter_order: Same,
    claims_transposed: false,
    shared: None,
    hidden: setting(HIDDEN, 2048),
    experts: setting(EITHER_EXPERTS, 128),
    inner: setting(MOE_INNER, 768),
    topk: setting(TOPK, 8),
    latent: always(0),
    scores: &[("softmax", Score::Softmax)],
    topk_methods: &[],
    groups: None,
    has_selection_bias: always(true),
    hash_layers: None,
    normalizes: setting(NORM, false),
    norm_epsilon: None,
    norm_min: None,
    scale: always(1.0),
    jitter: always(0.0),
    aux_loss: setting(AUX_LOSS, 0.001),
    activation: setting(&["hidden_act"], "silu"),
    is_gated: true,
    alpha: None,
    clamp: None,
    up_offset: None,
    weights_on_input: false,
    rms_epsilon: always(1e-6),
    is_enabled: always(true),
};

const MIXTRAL: Family = Family {
    name: "mixtral",
    paths: &["block_sparse_moe.", "mlp."],
    published: &[Apart(NUMBERED)],
    hidden: setting(HIDDEN, 4096),
    experts: setting(EITHER_EXPERTS, 8),
    inner: setting(INNER, 14336),
    topk: setting(TOPK, 2),
    normalizes: always(true),
    jitter: setting(&["router_jitter_noise"], 0.0),
    ..QWEN3
};

const OLMOE: Family = Family {
    name: "olmoe",
    experts: setting(EITHER_EXPERTS, 64),
    inner: setting(INNER, 2048),
    aux_loss: setting(AUX_LOSS, 0.01),
    ..QWEN3
};

const GRANITE: Family = Family {
    name: "granitemoe",
    paths: &["block_sparse_moe."],
    names: &[(Router, "router.layer.weight", Same), (Router, "router.weight", Same)],
    published: &[Stacks(["input_linear.weight", "output_linear.weight"], Same)],
    hidden: setting(HIDDEN, 4096),
    experts: setting(LOCAL_EXPERTS, 8),
    inner: setting(INNER, 11008),
    topk: setting(TOPK, 2),
    normalizes: always(true),
    ..QWEN3
};

const GRANITE_SHARED: Family = Family {
    name: "granitemoeshared",
    shared: Some(Shared {
        module: "shared_mlp.",
        is_in_layer: true,
        names: &[Mlp { first: &["input_linear"], down: "output_linear" }],
        width: Width::Given(setting(&["shared_intermediate_size"], 0)),
        ..SHARED
    }),
    ..GRANITE
};

const GPT_OSS: Family = Family {
    name: "gpt_oss",
    names: &[
        (Router, "router.weight", Same),
        (RouterBias, "router.bias", Same),
        (GateUpBias, "experts.gate_up_proj_bias", Alternating),
        (GateUpBias, "experts.gate_then_up.bias", Same),
        (DownBias, "experts.down_proj_bias", Same),
        (DownBias, "experts.down.bias", Same),
    ],
    published: &[Stacks(STACKS, Alternating)],
    parameter_order: Alternating,
    claims_transposed: true,
    hidden: setting(HIDDEN, 2880),
    inner: setting(INNER, 2880),
    topk: setting(TOPK, 4),
    normalizes: always(true),
    activation: always("silu"),
    alpha: Some(setting(&["swiglu_alpha"], 1.702)),
    clamp: Some(setting(LIMIT, 7.0)),
    up_offset: Some(1.0),
    ..QWEN3
};

const LLAMA4: Family = Family {
    name: "llama4",
    multimodal: Some("language_model.model.layers."),
    paths: &["feed_forward."],
    names: &[(Router, "router.weight", Same)],
    published: &[Stacks(STACKS, Transposed), Apart(PROJECTIONS)],
    parameter_order: Transposed,
    shared: Some(Shared { module: "shared_expert.", ..SHARED }),
    hidden: setting(HIDDEN, 5120),
    experts: setting(LOCAL_EXPERTS, 16),
    inner: setting(INNER, 8192),
    topk: setting(TOPK, 1),
    scores: SIGMOID,
    normalizes: always(false),
    aux_loss: always(0.0),
    weights_on_input: true,
    ..QWEN3
};

const ERNIE: Family = Family {
    name: "ernie4_5_moe",
    names: &[
        (Router, "gate.weight", Same),
        (SelectionBias, "moe_statics.e_score_correction_bias", Row),
        (SelectionBias, "gate.moe_statics.e_score_correction_bias", Row),
        (SelectionBias, "gate.e_score_correction_bias", Same),
    ],
    shared: Some(Shared {
        width: Width::Experts(setting(&["moe_num_shared_experts"], 2)),
        biases: setting(&["use_bias"], false),
        ..SHARED
    }),
    hidden: setting(HIDDEN, 2560),
    experts: setting(&["moe_num_experts", "num_experts"], 64),
    inner: setting(MOE_INNER, 1536),
    topk: setting(&["moe_k", "num_experts_per_tok"], 6),
    normalizes: always(true),
    norm_min: Some(setting(&["moe_norm_min"], 1e-12)),
    ..QWEN3
};

const GEMMA4: Family = Family {
    name: "gemma4",
    multimodal: LANGUAGE_MODEL,
    paths: &[""],
    names: &[
        (Router, "router.proj.weight", Same),
        (RouterNorm, "router.scale", Same),
        (ExpertNorm, "pre_feedforward_layernorm_2.weight", Same),
        (ExpertScale, "router.per_expert_scale", Same),
    ],
    published: &[Stacks(STACKS, Same)],
    hidden: setting(HIDDEN, 2304),
    experts: required(EXPERTS),
    inner: required(MOE_INNER),
    topk: required(&["top_k_experts"]),
    normalizes: always(true),
    aux_loss: always(0.0),
    activation: setting(&["hidden_activation"], "gelu_pytorch_tanh"),
    rms_epsilon: setting(&["rms_norm_eps"], 1e-6),
    is_enabled: setting(&["enable_moe_block"], false),
    ..QWEN3
};

const MINIMAX: Family = Family {
    name: "minimax_m2",
    names: &[(Router, "gate.weight", Same), (SelectionBias, "e_score_correction_bias", Same)],
    hidden: setting(HIDDEN, 3072),
    experts: setting(EITHER_EXPERTS, 256),
    inner: setting(INNER, 1536),
    topk: setting(TOPK, 8),
    scores: SIGMOID,
    ..MIXTRAL
};

const HUNYUAN: Family = Family {
    name: "hunyuan_v1_moe",
    names: &[(Router, "gate.wg.weight", Same)],
    shared: Some(Shared { module: "shared_mlp.", ..SHARED }),
    hidden: setting(HIDDEN, 4096),
    experts: setting(EITHER_EXPERTS, 1),
    inner: setting(INNER, 11008),
    topk: setting(&["moe_topk", "num_experts_per_tok"], 1),
    normalizes: always(true),
    aux_loss: always(0.0),
    ..QWEN3
};

const LFM2: Family = Family {
    name: "lfm2_moe",
    paths: &["feed_forward."],
    names: &[(Router, "gate.weight", Same), (SelectionBias, "expert_bias", Same)],
    published: &[Apart(NUMBERED)],
    experts: setting(EXPERTS, 32),
    inner: setting(MOE_INNER, 1792),
    topk: setting(TOPK, 4),
    scores: SIGMOID,
    has_selection_bias: setting(&["use_expert_bias"], true),
    normalizes: setting(NORM, true),
    norm_epsilon: Some(1e-6),
    scale: setting(SCALE, 1.0),
    aux_loss: always(0.0),
    activation: always("silu"),
    ..QWEN3
};

/// In the order of their names.
pub(super) static FAMILIES: [Family; 21] = [
    DEEPSEEK_V2,
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    ERNIE,
    GEMMA4,
    GLM4,
    GPT_OSS,
    GRANITE,
    GRANITE_SHARED,
    HUNYUAN,
    LFM2,
    LLAMA4,
    MINIMAX,
    MIXTRAL,
    NEMOTRON,
    OLMOE,
    QWEN2,
    QWEN3_5,
    QWEN3,
    QWEN3_NEXT,
    QWEN3_VL,
];

/// Families that are known and not taken, each with the reason.
pub(super) const REFUSED: [(&str, &str); 1] =
    [("phimoe", "its router is a sparse mixer, which samples while it trains")];
