//! What bounds the time and memory of a program. `../limits.md` lists the same numbers.

use std::cell::Cell;

use super::fault::{Checked, require};

pub(super) const TEXT_BYTES: usize = 32 << 20;
/// Of a name or a string.
pub(super) const TOKEN_BYTES: usize = 1024;
/// That one tensor is joined from, by an estimate that can blame a statement. Plans count exactly.
pub(super) const PIECES: usize = 1 << 22;

/// A count of work that ends in an error.
pub(super) struct Budget {
    used: Cell<usize>,
    limit: usize,
    unit: &'static str,
}

impl Budget {
    const fn new(limit: usize, unit: &'static str) -> Self {
        Self { used: Cell::new(0), limit, unit }
    }

    pub const fn operands() -> Self {
        Self::new(1 << 20, "written operands")
    }

    pub const fn names() -> Self {
        Self::new(1 << 22, "expanded names")
    }

    pub const fn comparisons() -> Self {
        Self::new(1 << 27, "comparisons of a pattern with a name")
    }

    pub const fn values() -> Self {
        Self::new(1 << 21, "intermediate tensors")
    }

    pub const fn origins() -> Self {
        Self::new(1 << 24, "steps to find where the beta powers come from")
    }

    pub fn spend(&self, amount: usize) -> Checked<()> {
        let Self { used, limit, unit } = self;
        used.set(used.get().saturating_add(amount));
        require!(used.get() <= *limit, Limit, "the rules need more than {limit} {unit}");
        Ok(())
    }

    /// A long name counts as several.
    pub fn spend_on(&self, count: usize, name: &str) -> Checked<()> {
        self.spend(count.saturating_mul(1 + name.len() / 128))
    }
}
