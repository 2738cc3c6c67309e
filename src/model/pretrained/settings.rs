//! What the configuration says of one layer's block: its arithmetic, and its tensors' shapes.

use super::config::Config;
use super::family::{Groups, Setting, Width, setting};
use crate::Result;
use crate::model::{BlockSpec, Role};
use crate::ops::{Activation, RouterOptions};

const MAX_EXPERTS: usize = 1 << 16;

type Constructor = fn() -> Activation;
type Shapes = Vec<(Role, Vec<usize>)>;

/// The names that transformers has for each activation.
const ACTIVATIONS: [(&str, Constructor); 9] = [
    ("silu", Activation::silu),
    ("swish", Activation::silu),
    ("gelu_pytorch_tanh", Activation::gelu_tanh),
    ("gelu_python_tanh", Activation::gelu_tanh),
    ("gelu_new", Activation::gelu_tanh),
    ("gelu_fast", Activation::gelu_tanh),
    ("gelu_accurate", Activation::gelu_tanh),
    ("quick_gelu", || Activation::silu().alpha(1.702)),
    ("relu2", Activation::relu2),
];

/// The configuration, as one layer sees it.
pub(super) struct Settings<'a> {
    pub config: &'a Config,
    pub layer: usize,
}

impl Settings<'_> {
    /// The spec without its tensors, and the shape of each tensor of the model that it needs.
    pub fn block(&self) -> Result<(BlockSpec, Shapes)> {
        let Self { config, layer } = *self;
        let family = config.family;
        self.expect(family.is_enabled, true, "the model has no experts")?;
        if config.get(family.jitter, layer)? > 0.0 {
            let key = family.jitter.keys[0];
            return Err(config.refusal(format_args!(
                "`{key}` is above 0, and a block adds no noise: set it to 0 to train without"
            )));
        }
        let experts = self.size(family.experts, MAX_EXPERTS)?;
        let topk = self.size(family.topk, experts)?;
        let spec = BlockSpec {
            hidden: self.size(family.hidden, usize::MAX)?,
            experts,
            topk,
            router: self.router(experts, topk)?,
            activation: self.activation()?,
            weights_on_input: family.weights_on_input,
            rms_epsilon: config.get(family.rms_epsilon, layer)?,
            lora_scales: [0.0; 2],
            aux_loss_coefficient: config.get(family.aux_loss, layer)?,
            tensors: Vec::new(),
        };
        let shapes = self.shapes(&spec)?;
        Ok((spec, shapes))
    }

    fn expect(&self, switch: Setting<bool>, wanted: bool, otherwise: &str) -> Result<()> {
        if self.config.get(switch, self.layer)? == wanted {
            return Ok(());
        }
        let key = switch.keys[0];
        Err(self.config.refusal(format_args!("`{key}` is {}, so {otherwise}", !wanted)))
    }

    fn size(&self, setting: Setting<usize>, most: usize) -> Result<usize> {
        let size = self.config.get(setting, self.layer)?;
        let expected = match size {
            0 => "at least 1".to_owned(),
            _ if size > most => format!("at most {most}"),
            _ => return Ok(size),
        };
        let key = setting.keys.join("` or `");
        Err(self.config.refusal(format_args!("`{key}` is {size}, expected {expected}")))
    }

    /// The place of a setting's value among some names.
    fn choice(&self, setting: Setting<&'static str>, names: &[&str]) -> Result<usize> {
        let name: &str = self.config.get(setting, self.layer)?;
        names.iter().position(|known| *known == name).ok_or_else(|| {
            let key = setting.keys[0];
            self.config.refusal(format_args!("`{key}` is {name:?}, expected one of {names:?}"))
        })
    }

    fn router(&self, experts: usize, topk: usize) -> Result<RouterOptions<'static>> {
        let Self { config, layer } = *self;
        let family = config.family;
        let scores = Vec::from_iter(family.scores.iter().map(|score| score.0));
        let score = self.choice(setting(&["scoring_func"], scores[0]), &scores)?;
        let mut router = RouterOptions::new(family.scores[score].1);
        let mut method = None;
        if let methods @ [default, ..] = family.topk_methods {
            method = Some(methods[self.choice(setting(&["topk_method"], default), methods)?]);
        }
        let applies = |groups: &Groups| groups.method.is_none() || groups.method == method;
        if let Some(groups) = family.groups.filter(applies) {
            let count = self.size(groups.count, experts)?;
            let kept = self.size(groups.kept, count)?;
            let size = experts / count;
            if !experts.is_multiple_of(count) || size < groups.rated_by || kept * size < topk {
                return Err(config.refusal(format_args!(
                    "`n_group` is {count} and `topk_group` {kept}, which cannot choose {topk} of \
                     {experts} experts from equal groups of at least {}",
                    groups.rated_by
                )));
            }
            router = router.groups(count, kept, groups.rated_by);
        }
        if config.get(family.normalizes, layer)? {
            router = router.normalized();
            if let Some(epsilon) = family.norm_epsilon {
                router = router.norm_epsilon(epsilon);
            }
            if let Some(least) = family.norm_min {
                router = router.norm_min(config.get(least, layer)?);
            }
        }
        Ok(router.scale(config.get(family.scale, layer)?))
    }

    fn activation(&self) -> Result<Activation> {
        let Self { config, layer } = *self;
        let family = config.family;
        let chosen = self.choice(family.activation, &ACTIVATIONS.map(|named| named.0))?;
        let mut activation = ACTIVATIONS[chosen].1();
        if !family.is_gated {
            activation = activation.ungated();
        }
        if let Some(alpha) = family.alpha {
            activation = activation.alpha(config.get(alpha, layer)?);
        }
        if let Some(limit) = family.clamp {
            let value = config.get(limit, layer)?;
            if value == 0.0 {
                let key = limit.keys[0];
                return Err(
                    config.refusal(format_args!("`{key}` is 0, expected a positive number"))
                );
            }
            activation = activation.clamp(value);
        }
        if let Some(offset) = family.up_offset {
            activation = activation.up_offset(offset);
        }
        Ok(activation)
    }

    fn routes_by_token(&self) -> Result<bool> {
        let Some(hash_layers) = self.config.family.hash_layers else { return Ok(false) };
        const TYPES: [&str; 2] = ["moe", "hash_moe"];
        let is_early = self.layer < self.config.get(hash_layers, self.layer)?;
        let default = TYPES[usize::from(is_early)];
        Ok(self.choice(setting(&["mlp_layer_types"], default), &TYPES)? == 1)
    }

    fn shared_width(&self, inner: usize) -> Result<usize> {
        let Some(shared) = self.config.family.shared else { return Ok(0) };
        let width = match shared.width {
            Width::Given(width) => self.config.get(width, self.layer)?,
            Width::Experts(count) => inner * self.config.get(count, self.layer)?,
        };
        if width > 0 {
            self.expect(
                shared.biases,
                false,
                "the shared expert has biases, which is not supported",
            )?;
        }
        Ok(width)
    }

    fn shapes(&self, spec: &BlockSpec) -> Result<Shapes> {
        let Self { config, layer } = *self;
        let BlockSpec { hidden, experts, topk, .. } = *spec;
        let family = config.family;
        let inner = self.size(family.inner, usize::MAX)?;
        let latent = config.get(family.latent, layer)?;
        let width = if latent > 0 { latent } else { hidden };
        let shared = self.shared_width(inner)?;
        let halves = if family.is_gated { 2 } else { 1 };

        let mut named = vec![
            (Role::Router, vec![experts, hidden]),
            (Role::RouterBias, vec![experts]),
            (Role::RouterNorm, vec![hidden]),
            (Role::ExpertNorm, vec![hidden]),
            (Role::GateUpBias, vec![experts, halves * inner]),
            (Role::DownBias, vec![experts, width]),
            (Role::ExpertScale, vec![experts]),
        ];
        let mut shapes = vec![
            (Role::GateUp, vec![experts, halves * inner, width]),
            (Role::Down, vec![experts, width, inner]),
        ];
        if self.routes_by_token()? {
            let vocabulary = self.size(setting(&["vocab_size"], 129_280), usize::MAX)?;
            named.push((Role::TokenExperts, vec![vocabulary, topk]));
        } else if config.get(family.has_selection_bias, layer)? {
            named.push((Role::SelectionBias, vec![experts]));
        }
        if latent > 0 {
            named.push((Role::LatentIn, vec![latent, hidden]));
            named.push((Role::LatentOut, vec![hidden, latent]));
        }
        if shared > 0 {
            shapes.push((Role::SharedGateUp, vec![halves * shared, hidden]));
            shapes.push((Role::SharedDown, vec![hidden, shared]));
            named.push((Role::SharedGate, vec![1, hidden]));
        }
        named.retain(|(role, _)| family.names.iter().any(|named| named.0 == *role));
        shapes.extend(named);
        Ok(shapes)
    }
}
