//! Ids that nothing has checked, as an op's input.

use super::plan::index_at;
use super::{MAX_EXPERTS, MAX_TOPK};
use crate::device::cuda::{Cuda, abi};
use crate::device::{Fault, Op, Site};
use crate::error::ensure;
use crate::{Dyn, Error, Result, View};

/// Four steps for each warp of a block: enough to repay clearing and adding up a histogram.
const TILE_SLOTS: usize = 4 * abi::kBlockThreads as usize;

/// An argument such as `ids` `[T, K]`, whose entries should be −1 or distinct experts.
#[derive(Clone, Copy)]
pub(super) struct Ids<'a> {
    site: Site,
    pub view: View<'a, Dyn>,
    pub experts: usize,
}

pub(super) fn expect_experts(op: Op<'_>, argument: &str, experts: usize) -> Result<()> {
    ensure!(
        experts <= MAX_EXPERTS,
        "{op}: `{argument}` has {experts} experts, more than {MAX_EXPERTS}"
    );
    Ok(())
}

pub(super) fn expect_topk(op: Op<'_>, topk: usize) -> Result<()> {
    ensure!(topk <= MAX_TOPK, "{op}: `ids` has {topk} slots per token, more than {MAX_TOPK}");
    Ok(())
}

/// For the ops that count tokens in i32.
pub(super) fn expect_countable(op: Op<'_>, argument: &str, tokens: usize) -> Result<()> {
    let most = i32::MAX as usize;
    ensure!(tokens <= most, "{op}: `{argument}` has {tokens} tokens, more than {most}");
    Ok(())
}

impl<'a> Ids<'a> {
    /// `experts` is at most [`MAX_EXPERTS`].
    pub fn new(op: Op<'_>, view: View<'a, Dyn>, experts: usize) -> Result<Self> {
        Self::named(op, "ids", view, experts)
    }

    /// The same for an argument of another name.
    pub fn named(
        op: Op<'_>,
        argument: &'static str,
        view: View<'a, Dyn>,
        experts: usize,
    ) -> Result<Self> {
        expect_topk(op, view.cols())?;
        op.expect_here(argument, view)?;
        Ok(Self { site: op.site(argument, "expert"), view, experts })
    }

    /// The expert of each slot of a token in host memory. A bad id counts as none, and becomes the
    /// `error` unless there is one already.
    pub fn host_experts(self, token: usize, error: &mut Option<Error>) -> SlotExperts {
        let mut slots = [None; MAX_TOPK];
        for k in 0..self.view.cols() {
            let row = token as i64;
            let value = index_at(self.view, token, k);
            let fault = match usize::try_from(value).ok().filter(|&expert| expert < self.experts) {
                None if value == -1 => continue,
                None => Fault::OutOfRange { row, value, limit: self.experts as i64 },
                expert if slots[..k].contains(&expert) => Fault::Repeated { row, value },
                expert => {
                    slots[k] = expert;
                    continue;
                }
            };
            error.get_or_insert_with(|| fault.at(self.site));
        }
        slots.into_iter().take(self.view.cols())
    }

    pub fn arg(self, cuda: &Cuda) -> abi::IdsArg {
        abi::IdsArg {
            index: self.view.region.into(),
            topk: self.view.cols() as i32,
            experts: self.experts as i32,
            fault: cuda.fault_arg(self.site),
        }
    }

    /// The tokens that a block of `for_each_slot` takes.
    pub fn tile_tokens(self) -> usize {
        TILE_SLOTS / self.view.cols().max(1)
    }
}

pub(super) type SlotExperts = std::iter::Take<std::array::IntoIter<Option<usize>, MAX_TOPK>>;
