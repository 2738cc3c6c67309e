//! What a row of the table of families can say.

use crate::model::Role;
use crate::ops::Score;

/// A value of `config.json`.
#[derive(Clone, Copy)]
pub(super) struct Setting<T> {
    /// Aliases of one another. With none, the value is always the default.
    pub keys: &'static [&'static str],
    pub default: Option<T>,
}

pub(super) const fn setting<T>(keys: &'static [&'static str], default: T) -> Setting<T> {
    Setting { keys, default: Some(default) }
}

pub(super) const fn required<T>(keys: &'static [&'static str]) -> Setting<T> {
    Setting { keys, default: None }
}

pub(super) const fn always<T>(value: T) -> Setting<T> {
    setting(&[], value)
}

/// How a stored tensor differs from the one in memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    Same,
    /// Its matrices are `[in, out]`.
    Transposed,
    /// The same, with the gate in the even columns and up in the odd ones.
    Alternating,
    /// It is a vector, stored as `[1, n]`.
    Row,
}

/// The names of the matrices of an MLP, each before `.weight`.
#[derive(Clone, Copy)]
pub(super) struct Mlp {
    /// The gate and up, or one matrix that is all of the first.
    pub first: &'static [&'static str],
    pub down: &'static str,
}

/// How the routed experts' matrices are stored.
#[derive(Clone, Copy)]
pub(super) enum Experts {
    /// Under `experts.{number}.`.
    Apart(Mlp),
    /// In a stack of the first matrices and a stack of the second.
    Stacks([&'static str; 2], Order),
}

/// The width of a shared expert. At 0 there is none.
#[derive(Clone, Copy)]
pub(super) enum Width {
    Given(Setting<usize>),
    /// That of so many routed experts.
    Experts(Setting<usize>),
}

#[derive(Clone, Copy)]
pub(super) struct Shared {
    pub module: &'static str,
    /// Whether that lies directly in the layer, and not in the block.
    pub is_in_layer: bool,
    /// The published names come first.
    pub names: &'static [Mlp],
    pub width: Width,
    /// What gives it biases, which a block does not have.
    pub biases: Setting<bool>,
}

#[derive(Clone, Copy)]
pub(super) struct Groups {
    pub count: Setting<usize>,
    pub kept: Setting<usize>,
    pub rated_by: usize,
    /// The `topk_method` without which there are no groups.
    pub method: Option<&'static str>,
}

/// The MoE block of one `model_type`, as transformers has it.
#[derive(Clone, Copy)]
pub(super) struct Family {
    pub name: &'static str,
    /// For a multimodal family, whose text-only form adds `_text` to the name: the path of the
    /// layers among the modules of the whole model.
    pub multimodal: Option<&'static str>,
    /// The block's path in its layer: first in the published keys, and last among transformers' modules.
    pub paths: &'static [&'static str],
    /// The tensors that are no matrices of experts. A role's first name is the published one.
    pub names: &'static [(Role, &'static str, Order)],
    /// The published forms. The first whose shapes fit is taken.
    pub published: &'static [Experts],
    /// The two parameters of transformers' module `experts`.
    pub parameters: [&'static str; 2],
    pub parameter_order: Order,
    /// That module's `is_transposed`, by which PEFT tells inputs from outputs.
    pub claims_transposed: bool,
    pub shared: Option<Shared>,

    pub hidden: Setting<usize>,
    pub experts: Setting<usize>,
    pub inner: Setting<usize>,
    pub topk: Setting<usize>,
    /// 0 for none.
    pub latent: Setting<usize>,

    /// Those that `scoring_func` may name. The first is the default.
    pub scores: &'static [(&'static str, Score)],
    /// What `topk_method` may be. With none it is not looked at.
    pub topk_methods: &'static [&'static str],
    pub groups: Option<Groups>,
    pub has_selection_bias: Setting<bool>,
    /// How many of the first layers route by token id, unless `mlp_layer_types` tells.
    pub hash_layers: Option<Setting<usize>>,
    pub normalizes: Setting<bool>,
    pub norm_epsilon: Option<f32>,
    pub norm_min: Option<Setting<f32>>,
    pub scale: Setting<f32>,
    pub jitter: Setting<f32>,
    pub aux_loss: Setting<f32>,

    pub activation: Setting<&'static str>,
    pub is_gated: bool,
    pub alpha: Option<Setting<f32>>,
    pub clamp: Option<Setting<f32>>,
    pub up_offset: Option<f32>,
    pub weights_on_input: bool,
    pub rms_epsilon: Setting<f32>,
    pub is_enabled: Setting<bool>,
}

impl Family {
    /// The block's path among transformers' modules.
    pub fn module(&self) -> &'static str {
        self.paths[self.paths.len() - 1]
    }

    /// Whether a key within a layer is one of the block's, or would be if it had that tensor.
    pub fn owns(&self, key: &str) -> bool {
        let module = |name: &'static str| name.split('.').next().unwrap_or(name);
        let own = key.split('.').next().unwrap_or(key);
        let is_shared = |shared: Shared| shared.is_in_layer && module(shared.module) == own;
        match self.paths {
            [""] => own == "experts" || self.names.iter().any(|named| module(named.1) == own),
            paths => {
                paths.iter().any(|path| module(path) == own) || self.shared.is_some_and(is_shared)
            }
        }
    }

    /// Whether a key within a layer shows that the layer is not dense.
    pub fn marks_moe(&self, key: &str) -> bool {
        let routers = || self.names.iter().filter(|named| named.0 == Role::Router);
        let mut names = self.paths.iter().filter_map(|path| key.strip_prefix(path));
        names.any(|name| {
            name.starts_with("experts.") || routers().any(|router| name.starts_with(router.1))
        })
    }
}
