//! What a comparison has found.

use std::fmt;

use crate::shard::names::natural_order;

/// What [`Checkpoint::diff`](crate::checkpoint::Checkpoint::diff) has found, sorted by key.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Diff {
    differences: Vec<Difference>,
    notes: Vec<Difference>,
}

impl Diff {
    /// Whether there are no [`differences`](Self::differences).
    pub fn is_equal(&self) -> bool {
        self.differences.is_empty()
    }

    /// The tensors, values and files that differ, or that one side lacks.
    pub fn differences(&self) -> &[Difference] {
        &self.differences
    }

    /// What only one side has, but makes it no other model: documentation, a safetensors file that
    /// no index names, a block size, or what a single safetensors file has no place for.
    pub fn notes(&self) -> &[Difference] {
        &self.notes
    }

    pub(super) fn add(&mut self, key: &str, text: String, is_note: bool) {
        let list = if is_note { &mut self.notes } else { &mut self.differences };
        list.push(Difference { key: key.into(), text });
    }

    pub(super) fn sorted(mut self) -> Self {
        for list in [&mut self.differences, &mut self.notes] {
            list.sort_by(|a, b| natural_order(&a.key, &b.key));
        }
        self
    }
}

/// One way in which two checkpoints differ. It displays as a line that names the key.
#[derive(Clone, Debug)]
pub struct Difference {
    key: String,
    text: String,
}

impl Difference {
    /// The key of the tensor or the value, or the name of the file.
    pub fn key(&self) -> &str {
        &self.key
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.key, self.text)
    }
}
