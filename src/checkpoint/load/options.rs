//! The options of a load.

use std::collections::BTreeSet;

use wildmatch::WildMatch;

use crate::checkpoint::Rules;

/// The options of [`Checkpoint::load`](crate::checkpoint::Checkpoint::load). By default, keys,
/// shapes and types must all match.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    pub(super) subset: bool,
    pub(super) optional: Vec<WildMatch>,
    /// The names of tied tensors, of which one is enough.
    pub(super) tied: BTreeSet<String>,
    pub(super) cast: bool,
    pub(super) allow_overflow: bool,
    pub(super) requantize: bool,
    pub(super) keep_interleaved: bool,
    pub(super) rules: Option<Rules>,
    pub(crate) dry_run: bool,
}

impl LoadOptions {
    /// Allows stored tensors that no rank wants, as when only the weights are loaded.
    #[doc(alias("strict"))]
    pub fn subset(self) -> Self {
        Self { subset: true, ..self }
    }

    /// Allows the checkpoint to lack the keys that match a pattern with `*` and `?`. Their data
    /// stays as it is, but a master follows its weight. Patterns add up.
    #[doc(alias("allow_partial_load"))]
    pub fn optional(mut self, pattern: &str) -> Self {
        self.optional.push(WildMatch::new(pattern));
        self
    }

    /// Allows casts among f16, bf16, f32 and f64, to nearest even, and from quantised weights with
    /// their scales. A finite value that would become infinite is an error.
    pub fn cast(self) -> Self {
        Self { cast: true, ..self }
    }

    /// Lets a [cast](Self::cast) turn a value that is too large into infinity.
    pub fn allow_overflow(self) -> Self {
        Self { allow_overflow: true, ..self }
    }

    /// Where a [quantised entry](crate::shard::StateDict::insert_quantized_mut) cannot take stored
    /// codes and scales as they are, quantises the stored values anew by the entry's scheme. That
    /// rounds again.
    pub fn requantize(self) -> Self {
        Self { requantize: true, ..self }
    }

    /// Takes a fused gate and up that Paddle saved from several shards as it is, though its halves
    /// alternate. Otherwise a rank can load only one of those shards, or needs a rule.
    pub fn keep_interleaved(self) -> Self {
        Self { keep_interleaved: true, ..self }
    }

    /// Makes the wanted tensors from the stored ones by these rules.
    pub fn rules(self, rules: Rules) -> Self {
        Self { rules: Some(rules), ..self }
    }

    /// Proves all that a load would, and writes nothing.
    pub fn dry_run(self) -> Self {
        Self { dry_run: true, ..self }
    }

    /// Whether this is a [dry run](Self::dry_run).
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }

    pub(super) fn is_optional(&self, key: &str) -> bool {
        self.tied.contains(key) || self.optional.iter().any(|pattern| pattern.matches(key))
    }
}
