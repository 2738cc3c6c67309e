//! The second stage: tokens travel to the ranks of their experts.

use std::sync::{Arc, OnceLock};

use super::all_to_all::{AllToAllSplits, all_to_all};
use super::subbatch::HostCounts;
use super::tokens::{PackedTokens, Tokens};
use super::{BatchInput, LayerSetup, MoeLayer};
use crate::comm::Communicator;
use crate::ops::{self, Plan, PlanOptions, ProbsMove};
use crate::{Context, Float, Matrix, Result, View};

/// The tokens that chose this rank's experts, in order of their rank and then of their number.
/// Made by [`MoeLayer::dispatch`].
#[derive(Debug)]
pub struct Dispatched<T>(pub(super) Arc<DispatchState<T>>);

#[derive(Debug)]
pub(super) struct DispatchState<T> {
    pub ctx: Context,
    pub setup: Arc<LayerSetup>,
    /// How many tokens this rank has itself.
    pub local_tokens: usize,
    /// Whether these are the rank's own tokens on their way through the shared experts.
    pub shared: bool,
    /// `None` with a single rank, where nothing travels.
    pub splits: Option<AllToAllSplits>,
    pub tokens: Tokens<T>,
    /// The tokens' slots by local expert.
    pub plan: Plan,
    /// Read when first needed, if they did not come with the exchange.
    pub counts: OnceLock<HostCounts>,
    /// Whether each replay of a graph plans anew.
    pub is_captured: bool,
    /// The rows of a batch of all experts: M, or the plan's capacity if M was not known in time.
    pub rows: usize,
    /// `[M, 1]`: the routing weight of each row of the plan.
    pub weights: Matrix<f32>,
}

impl<T> Dispatched<T> {
    /// How many tokens, of all ranks, chose each of this rank's experts.
    ///
    /// If [`dispatch`](MoeLayer::dispatch) did not wait for them, the first call does. They are then
    /// empty if the context has failed, which its next call reports. They are read only once, so in
    /// a [graph](Context::capture) they are also empty after a later replay: use
    /// [`global_expert_tokens`](Self::global_expert_tokens), which reads each replay's.
    #[doc(alias("tokens_per_expert"))]
    pub fn expert_tokens(&self) -> &[usize] {
        self.0.host_counts().map_or(&[], |host| &host.counts)
    }

    /// The same as `[local experts, 1]` on the device, without a wait. On one rank,
    /// [`ops::update_bias`] and [`ops::aux_loss_bwd`] can take them, and each replay of a
    /// [graph](Context::capture) renews them.
    pub fn device_expert_tokens(&self) -> View<'_, i32> {
        self.0.plan.counts()
    }

    /// The same for all E experts, by their global numbers. Every rank gets the same counts, and
    /// none is asked. Add them up over a step's micro-batches, and over any data-parallel replicas
    /// of the group, for [`ops::update_bias`].
    pub fn global_expert_tokens(&self) -> Vec<usize> {
        if self.0.is_captured {
            return self.0.read_counts().map_or(Vec::new(), |host| host.counts.to_vec());
        }
        let Some(splits) = &self.0.splits else { return self.expert_tokens().to_vec() };
        (0..self.0.setup.config.experts.experts()).map(|expert| splits.total(expert)).collect()
    }
}

impl<T: Float> MoeLayer<T> {
    /// Sends each token of `x` `[T, H]` once to every rank that has one of its experts.
    ///
    /// `ids` and `weights` `[T, K]` come from [`route`](Self::route) or from the caller's own
    /// router; an id of −1 is an empty slot. All ranks call this together. On an error it
    /// [aborts](Communicator::abort) the communicator.
    ///
    /// It waits for the device, once, only if the host needs the counts: with several ranks, with
    /// sub-batches, or for [cuBLAS](crate::GemmBackend::Cublas). Otherwise a bad id is reported by a
    /// later call, as [`Context`] says.
    #[doc(alias("token_permutation", "all_to_all"))]
    pub fn dispatch<'a, 'b, 'c>(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        x: impl Into<View<'a, T>>,
        ids: impl Into<View<'b, i32>>,
        weights: impl Into<View<'c, f32>>,
    ) -> Result<Dispatched<T>> {
        let (x, ids, weights) = (x.into(), ids.into(), weights.into());
        let config = &self.setup.config;
        let state = self.setup.collective(comm, |comm| {
            let op = ctx.op("dispatch")?;
            op.expect_cols("x", x, config.hidden)?;
            op.expect("ids", ids, [x.rows(), config.topk])?;
            op.expect("weights", weights, ids.shape())?;
            if comm.ranks() == 1 {
                self.dispatch_local(ctx, comm, x, ids, weights)
            } else {
                self.dispatch_all_to_all(ctx, comm, x, ids, weights)
            }
        })?;
        Ok(Dispatched(Arc::new(state)))
    }

    pub(super) fn dispatch_local(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        x: View<'_, T>,
        ids: View<'_, i32>,
        weights: View<'_, f32>,
    ) -> Result<DispatchState<T>> {
        let tokens = Tokens::of(ctx, &self.setup.config, x)?;
        let (plan, weights) =
            self.plan_local(ctx, ids, weights, self.setup.local_experts().len(), None)?;
        let mut state = DispatchState {
            ctx: ctx.clone(),
            setup: self.setup.clone(),
            local_tokens: x.rows(),
            shared: false,
            splits: None,
            tokens,
            rows: plan.capacity(),
            plan,
            counts: OnceLock::new(),
            is_captured: ctx.is_capturing(),
            weights,
        };
        if !ctx.fuses_gemms() || self.setup.config.subbatch_rows.is_some() {
            // The stream may hold calls of a larger group, whose loss only the communicator notices.
            comm.wait(ctx)?;
            state.rows = state.host_counts()?.rows;
        }
        Ok(state)
    }

    fn dispatch_all_to_all(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        x: View<'_, T>,
        ids: View<'_, i32>,
        weights: View<'_, f32>,
    ) -> Result<DispatchState<T>> {
        let setup = self.setup.clone();
        let config = &self.setup.config;
        let quantized = config.fp8.then(|| Tokens::of(ctx, config, x)).transpose()?;
        let tokens = quantized.as_ref().map_or(Ok(BatchInput::Plain(x)), Tokens::view)?;
        let splits = AllToAllSplits::new(ctx, comm, &setup, ids)?;

        let packed_for =
            |rows: &[usize]| PackedTokens::scratch::<T>(ctx, config, rows.iter().sum());
        let mut sent = packed_for(&splits.send_rows)?;
        let mut packed = packed_for(&splits.recv_rows)?;
        sent.fill(ctx, tokens, ids, weights, (&splits.by_rank).into())?;
        all_to_all(
            ctx,
            comm,
            sent.bytes.view(),
            &splits.send_rows,
            packed.bytes.view_mut(),
            &splits.recv_rows,
        )?;

        let host = HostCounts::new(config, setup.local_experts().iter().map(|&e| splits.total(e)));
        let mut local_ids = Matrix::scratch(ctx, packed.ids()?.shape())?;
        ops::map_experts(ctx, packed.ids()?, &setup.expert_local, &mut local_ids)?;
        let (plan, weights) = self.plan_local(
            ctx,
            local_ids.view(),
            packed.weights()?,
            host.counts.len(),
            Some(host.rows),
        )?;
        let tokens = Tokens::Received(packed);
        Ok(DispatchState {
            ctx: ctx.clone(),
            setup,
            local_tokens: x.rows(),
            shared: false,
            splits: Some(splits),
            tokens,
            plan,
            rows: host.rows,
            counts: host.into(),
            is_captured: false,
            weights,
        })
    }

    /// Plans slots that name local experts, and puts their weights in the order of the rows.
    pub(super) fn plan_local(
        &self,
        ctx: &Context,
        ids: View<'_, i32>,
        weights: View<'_, f32>,
        experts: usize,
        known_rows: Option<usize>,
    ) -> Result<(Plan, Matrix<f32>)> {
        let options = PlanOptions::new(experts).alignment(self.setup.config.row_alignment());
        let plan = ops::plan(ctx, ids, known_rows.map_or(options, |rows| options.capacity(rows)))?;
        let mut row_weights = Matrix::scratch(ctx, [plan.capacity(), 1])?;
        ops::move_probs(ctx, ProbsMove::SlotsToRows(&plan, weights), &mut row_weights)?;
        Ok((plan, row_weights))
    }
}
