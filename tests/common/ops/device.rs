//! The ops on a device, through the public API.

use anyhow::ensure;
use fused_moe::ops::{self, DistinctIndices, Plan, PlanRows, ProbsMove, ZipOptions, ZipOrder};
use fused_moe::{DType, Matrix};

use super::{Array, Gated, Index, Ops, Outcome, Routing, Rows};
use crate::common::{Placed, Stage, typed};

pub(super) fn select<'a>(plan: &'a Plan, rows: &Rows) -> Outcome<PlanRows<'a>> {
    Ok(match rows.clone() {
        Rows::All(_) => plan.into(),
        Rows::Range(rows) => plan.row_range(rows)?,
        Rows::OfExpert(expert, rows) => plan.expert_rows(expert, rows)?.into(),
    })
}

impl Stage<'_> {
    /// Makes the plan at once, or by updating that of other ids: the way that outlives a fault.
    pub fn make_plan(&mut self, routing: &Routing) -> Outcome<Plan> {
        if self.probe.is_some() {
            return Stage::tight(self.context_of("plan")).make_plan(routing);
        }
        let ctx = self.ctx;
        let ids = self.input(&routing.ids)?;
        if self.faults.is_none() && self.rng.bool() {
            let options = routing.options();
            return Ok(typed!(index I = ids.dtype => ops::plan(ctx, ids.view::<I>(), options))?);
        }
        let mut plan = self.make_plan_without_ids(routing)?;
        self.settle(typed!(index I = ids.dtype => plan.update(ctx, ids.view::<I>())))?;
        Ok(plan)
    }

    /// A plan of the routing's sizes, in which every slot is empty.
    pub fn make_plan_without_ids(&mut self, routing: &Routing) -> Outcome<Plan> {
        let [tokens, topk] = routing.ids.shape();
        let ctx = self.context_of("plan");
        let empty = Matrix::from_slice(ctx, &vec![-1i32; tokens * topk], [tokens, topk])?;
        Ok(ops::plan(ctx, &empty, routing.options())?)
    }

    pub(super) fn limit(&mut self, stop_at: Option<usize>) -> Outcome<Option<Plan>> {
        if let Some(routing) = self.probe.as_ref().map(|probe| probe.routing) {
            return stop_at.map(|_| self.make_plan(routing)).transpose();
        }
        // The spare capacity tells M from the other sizes of the plan.
        let routing = |rows| Routing { capacity: Some(rows + 3), ..Routing::identity(rows) };
        stop_at.map(|rows| self.make_plan(&routing(rows))).transpose()
    }

    /// The [`TABLES`](super::TABLES), of which the last two end at row M.
    pub fn read_plan(&self, plan: &Plan, routing: &Routing) -> Outcome<[Array; 5]> {
        let read = |table| Array::read(self.ctx, table);
        let rows = plan.read_rows(self.ctx)?;
        let capacity = plan.capacity();
        ensure!(routing.capacity.is_none_or(|rows| rows == capacity), "a capacity of {capacity}");
        let live = |table, name| {
            let table = read(table)?;
            table.expect(&table.slice(0..rows).resized(capacity), name)?;
            anyhow::Ok(table.slice(0..rows))
        };
        Ok([
            read(plan.counts())?,
            read(plan.offsets())?,
            read(plan.slot_row())?,
            live(plan.row_token(), "row_token")?,
            live(plan.row_expert(), "row_expert")?,
        ])
    }
}

impl Ops for Stage<'_> {
    fn plan(&mut self, routing: &Routing) -> Outcome<[Array; 5]> {
        let plan = self.make_plan(routing)?;
        self.read_plan(&plan, routing)
    }

    fn unzip(&mut self, x: &Array, routing: &Routing, rows: &Rows) -> Outcome<Array> {
        let mut out = self.named("out").output(x.dtype, [rows.count(), x.cols])?;
        let x = self.named("x").input(x)?;
        let plan = self.make_plan(routing)?;
        let rows = select(&plan, rows)?;
        self.call(|ctx| {
            typed!(float T = x.dtype => {
                ops::unzip(ctx, x.view::<T>(), rows, out.view_mut())
            })
        })?;
        out.read()
    }

    fn zip_in_order(
        &mut self,
        y: &Array,
        routing: &Routing,
        weights: Option<&Array>,
        order: ZipOrder,
        to: DType,
    ) -> Outcome<Array> {
        let mut out = self.named("out").output(to, [routing.ids.rows(), y.cols])?;
        let y = self.named("y").input(y)?;
        let plan = self.make_plan(routing)?;
        let weights = self.optional_input("weights", weights)?;
        let options = weights
            .iter()
            .map(Placed::view)
            .fold(ZipOptions::default().order(order), ZipOptions::weights);
        self.call(|ctx| {
            typed!(float Y = y.dtype, float Out = to => {
                ops::zip(ctx, y.view::<Y>(), &plan, out.view_mut::<Out>(), options)
            })
        })?;
        out.read()
    }

    fn slots_to_rows(&mut self, slots: &Array, routing: &Routing, rows: usize) -> Outcome<Array> {
        let mut out = self.named("out").output(slots.dtype, [rows, 1])?;
        let slots = self.named("slots").input(slots)?;
        let plan = self.make_plan(routing)?;
        self.call(|ctx| typed!(float T = slots.dtype => {
            ops::move_probs::<T>(ctx, ProbsMove::SlotsToRows(&plan, slots.view()), out.view_mut())
        }))?;
        out.read()
    }

    fn rows_to_slots(&mut self, pieces: &[Array], routing: &Routing, to: DType) -> Outcome<Array> {
        let mut out = self.named("out").output(to, routing.ids.shape())?;
        let mut placed = Vec::new();
        for piece in pieces {
            // Errors call every piece `rows`, so the last stands for all.
            let is_last = placed.len() + 1 == pieces.len();
            placed.push(self.named_if(is_last, "rows").input(piece)?);
        }
        let plan = self.make_plan(routing)?;
        self.call(|ctx| {
            typed!(float T = to => {
                let pieces: Vec<_> = placed.iter().map(Placed::view::<T>).collect();
                ops::move_probs(ctx, ProbsMove::RowsToSlots(&plan, &pieces), out.view_mut())
            })
        })?;
        out.read()
    }

    fn zip_add(&mut self, acc: &[Array], index: Index<'_>, y: &Array) -> Outcome<Vec<Array>> {
        let tokens = acc.iter().map(Array::rows).sum();
        let y = self.named("y").input(y)?;
        let place = |(i, chunk)| self.named(format!("acc[{i}]")).in_place(chunk);
        let mut acc = acc.iter().enumerate().map(place).collect::<Outcome<Vec<_>>>()?;
        let (checked, plan);
        let index: ops::Distinct<'_> = match index {
            Index::Given(index) => {
                let ctx = self.context_of("index");
                let index = match self.probe {
                    Some(_) => Stage::tight(ctx).input(index)?,
                    None => self.input(index)?,
                };
                checked = typed!(index I = index.dtype => {
                    DistinctIndices::new(ctx, index.view::<I>(), tokens)
                })?;
                self.settle(Ok(()))?;
                (&checked).into()
            }
            Index::OfExpert(routing, expert, rows) => {
                plan = self.make_plan(routing)?;
                plan.expert_rows(expert, rows)?.into()
            }
        };
        self.call(|ctx| {
            typed!(float Acc = acc[0].dtype, float Y = y.dtype => {
                let acc = acc.iter_mut().map(Placed::view_mut::<Acc>);
                fused_moe::tokens_zip_unique_add_subbatch(ctx, acc, index, y.view::<Y>())
            })
        })?;
        acc.iter().map(Placed::read).collect()
    }

    fn merge(&mut self, chunks: &[Array], to: DType) -> Outcome<Array> {
        let mut out =
            self.named("out").output(to, [chunks.iter().map(Array::rows).sum(), chunks[0].cols])?;
        let place = |(i, chunk)| self.named(format!("chunks[{i}]")).input(chunk);
        let chunks = chunks.iter().enumerate().map(place).collect::<Outcome<Vec<_>>>()?;
        self.call(|ctx| {
            typed!(float X = chunks[0].dtype, float Out = to => {
                let chunks = chunks.iter().map(Placed::view::<X>);
                fused_moe::merge_subbatch_cast(ctx, chunks, out.view_mut::<Out>())
            })
        })?;
        out.read()
    }

    fn swiglu(&mut self, input: Gated<'_>, to: DType) -> Outcome<Array> {
        let mut out = self.named("out").output(to, [input.x.rows(), input.x.cols / 2])?;
        let x = self.gate_up("x", input.x, Self::input)?;
        let options = self.swiglu_options(input)?;
        self.call(|ctx| {
            typed!(float X = input.x.dtype, float Out = to => {
                ops::swiglu(ctx, x.view::<X>(), out.view_mut::<Out>(), options.get())
            })
        })?;
        out.read()
    }
}
