//! The models whose shapes are measured.

use std::fmt;

use fused_moe::ops::Score;

use super::ops::router::Gate;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub model: &'static str,
    /// The tokens that are routed.
    pub tokens: usize,
    /// The rows of an op that works row by row.
    pub rows: usize,
    pub hidden: usize,
    pub inner: usize,
    pub experts: usize,
    pub topk: usize,
    pub gate: Gate,
    pub subbatch_rows: usize,
    /// An expert's chance falls about as 1 / (its number + 1). Otherwise all have the same.
    pub skewed: bool,
}

impl Sizes {
    /// Every form of every op is measured on this model.
    pub const DEEPSEEK: Self = Self {
        model: "DeepSeek-V3",
        tokens: 4096,
        rows: 12288,
        hidden: 7168,
        inner: 2048,
        experts: 256,
        topk: 8,
        gate: Gate::GROUPED,
        subbatch_rows: 380,
        skewed: false,
    };

    /// Tokens and rows are such that a bulk op moves at least 180 MB, far more than a cache holds.
    pub const MODELS: [Self; 4] = [
        Self::DEEPSEEK,
        Self::other("Qwen3-30B", [8192, 40960], [2048, 768, 128, 8], Gate::SOFTMAX),
        Self::other("Mixtral-8x7B", [16384, 20480], [4096, 14336, 8, 2], Gate::SOFTMAX),
        Self::other("ERNIE-4.5-21B", [8192, 32768], [2560, 1536, 64, 6], Self::ERNIE),
    ];
    const ERNIE: Gate = Gate::biased("softmax and bias", Score::Softmax);

    pub const SMALL: Self = Self {
        subbatch_rows: 12,
        ..Self::other("small", [32, 256], [512, 128, 16, 2], Gate::GROUPED)
    };

    const fn other(
        model: &'static str,
        [tokens, rows]: [usize; 2],
        [hidden, inner, experts, topk]: [usize; 4],
        gate: Gate,
    ) -> Self {
        Self { model, tokens, rows, hidden, inner, experts, topk, gate, ..Self::DEEPSEEK }
    }

    pub fn times(self, factor: usize) -> Self {
        Self { tokens: factor * self.tokens, rows: factor * self.rows, ..self }
    }

    pub fn slots(self) -> usize {
        self.tokens * self.topk
    }

    /// The rows of `cols` values that make a matrix about as large as `[rows, hidden]`.
    pub fn rows_of(self, cols: usize) -> usize {
        (self.rows * self.hidden / cols).next_multiple_of(128)
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.model, if self.skewed { ", skewed" } else { "" })
    }
}
