//! Parts of a plan's rows, named without knowing the counts on the host.

use std::ops::{Range, RangeBounds};

use super::Plan;
use crate::device::Op;
use crate::error::ensure;
use crate::tensor::resolve;
use crate::{Context, Dyn, Result, View};

/// The rows that [`unzip`](crate::ops::unzip) produces: a whole `&Plan`, a
/// [`row_range`](Plan::row_range), or [`ExpertRows`].
#[derive(Clone, Copy, Debug)]
pub struct PlanRows<'a> {
    pub(in crate::ops) plan: &'a Plan,
    pub(in crate::ops) selection: Selection<'a>,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::ops) enum Selection<'a> {
    All,
    Part(TokenWindow<'a>),
}

/// Some of one expert's rows, from [`Plan::expert_rows`]. No token occurs twice in them.
#[derive(Clone, Copy, Debug)]
pub struct ExpertRows<'a> {
    pub(in crate::ops) plan: &'a Plan,
    pub(in crate::ops) window: TokenWindow<'a>,
}

/// `len` entries of a table of tokens, from `begin + skip` on, as far as they lie before `end`.
#[derive(Clone, Copy, Debug)]
pub(in crate::ops) struct TokenWindow<'a> {
    pub tokens: View<'a, i32>,
    /// A range of the plan's offsets, from `begin` to `end`. Without it the window is the whole
    /// table.
    pub bounds: Option<View<'a, i32>>,
    pub skip: usize,
    pub len: usize,
}

impl Plan {
    /// A range of rows within the capacity. Ops leave those from M on alone.
    pub fn row_range(&self, rows: impl RangeBounds<usize>) -> Result<PlanRows<'_>> {
        let rows = resolve(rows, self.capacity(), "rows of the plan")?;
        Ok(PlanRows {
            plan: self,
            selection: Selection::Part(self.window(0..self.experts(), rows)),
        })
    }

    /// A range of one expert's rows, counted from its first. Ops leave alone those that lie beyond
    /// the expert's padding, so the range may be chosen without reading the counts back.
    pub fn expert_rows(&self, expert: usize, rows: Range<usize>) -> Result<ExpertRows<'_>> {
        ensure!(
            expert < self.experts(),
            "there is no expert {expert} in a plan of {}",
            self.experts()
        );
        let rows = resolve(rows, i32::MAX as usize, "rows")?;
        Ok(ExpertRows { plan: self, window: self.window(expert..expert + 1, rows) })
    }

    fn window(&self, experts: Range<usize>, rows: Range<usize>) -> TokenWindow<'_> {
        let bounds = Some(self.offsets_of(experts));
        TokenWindow { tokens: self.row_token(), bounds, skip: rows.start, len: rows.len() }
    }
}

impl<'a> PlanRows<'a> {
    /// Checks the tokens `x`, and `out` for these rows of them.
    pub(in crate::ops) fn expect_operands(
        self,
        op: Op<'_>,
        x: View<'_, Dyn>,
        out: View<'_, Dyn>,
    ) -> Result<()> {
        self.plan.expect_usable(op)?;
        op.expect("x", x, [self.plan.tokens(), x.cols()])?;
        match self.selection {
            Selection::All => op.expect_cols("out", out, x.cols()),
            Selection::Part(window) => op.expect("out", out, [window.len, x.cols()]),
        }
    }

    /// The rows as a window, for an output of `out_rows` rows.
    pub(in crate::ops) fn window(self, out_rows: usize) -> TokenWindow<'a> {
        match self.selection {
            Selection::All => {
                self.plan.window(0..self.plan.experts(), 0..out_rows.min(self.plan.capacity()))
            }
            Selection::Part(window) => window,
        }
    }

    /// The least traffic of filling the rows, from the bytes of a token and of a row. Waits.
    pub(in crate::ops) fn read_traffic(
        self,
        ctx: &Context,
        token_bytes: usize,
        row_bytes: usize,
    ) -> Result<usize> {
        Ok(match self.selection {
            Selection::All => {
                self.plan.tokens() * token_bytes + self.plan.read_rows(ctx)? * row_bytes
            }
            Selection::Part(window) => window.len * (token_bytes + row_bytes),
        })
    }
}

impl<'a> From<&'a Plan> for PlanRows<'a> {
    fn from(plan: &'a Plan) -> Self {
        Self { plan, selection: Selection::All }
    }
}

impl<'a> From<ExpertRows<'a>> for PlanRows<'a> {
    fn from(rows: ExpertRows<'a>) -> Self {
        Self { plan: rows.plan, selection: Selection::Part(rows.window) }
    }
}
