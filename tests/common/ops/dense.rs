//! The ops on `[T, E]` matrices, on a device and by the reference.

use fused_moe::DType::I32;
use fused_moe::ops::{self, ExpertIds, ProbsMove};

use super::{Array, Outcome, Reference, Routing};
use crate::common::{Placed, Stage, typed};
use crate::reference::dispatch;

/// Only `rowmap` makes a plan. The others take the ids and the number of experts from the routing.
pub trait Dense {
    fn slots_to_dense(&mut self, slots: &Array, routing: &Routing) -> Outcome<Array>;
    fn dense_to_slots(&mut self, dense: &Array, routing: &Routing) -> Outcome<Array>;
    fn multihot(&mut self, routing: &Routing) -> Outcome<Array>;
    fn rowmap(&mut self, routing: &Routing) -> Outcome<Array>;
}

fn dense_shape(routing: &Routing) -> [usize; 2] {
    [routing.ids.rows(), routing.experts]
}

fn expert_ids(ids: &Placed) -> ExpertIds<'_> {
    typed!(index I = ids.dtype => ids.view::<I>().into())
}

impl Dense for Stage<'_> {
    fn slots_to_dense(&mut self, slots: &Array, routing: &Routing) -> Outcome<Array> {
        let mut out = self.named("out").output(slots.dtype, dense_shape(routing))?;
        let slots = self.named("slots").input(slots)?;
        let ids = self.named("ids").input(&routing.ids)?;
        self.call(|ctx| {
            typed!(float T = slots.dtype => {
                let direction = ProbsMove::SlotsToDense(expert_ids(&ids), slots.view::<T>());
                ops::move_probs(ctx, direction, out.view_mut())
            })
        })?;
        out.read()
    }

    fn dense_to_slots(&mut self, dense: &Array, routing: &Routing) -> Outcome<Array> {
        let mut out = self.named("out").output(dense.dtype, routing.ids.shape())?;
        let dense = self.named("dense").input(dense)?;
        let ids = self.named("ids").input(&routing.ids)?;
        self.call(|ctx| {
            typed!(float T = dense.dtype => {
                let direction = ProbsMove::DenseToSlots(expert_ids(&ids), dense.view::<T>());
                ops::move_probs(ctx, direction, out.view_mut())
            })
        })?;
        out.read()
    }

    fn multihot(&mut self, routing: &Routing) -> Outcome<Array> {
        let ids = self.named("ids").input(&routing.ids)?;
        let mut out = self.named("out").output(I32, dense_shape(routing))?;
        self.call(|ctx| ops::multihot(ctx, expert_ids(&ids), out.view_mut()))?;
        out.read()
    }

    fn rowmap(&mut self, routing: &Routing) -> Outcome<Array> {
        // The usual dirt is −1, which would pass for a result.
        let dirt = self
            .draw(I32, dense_shape(routing), |_, _, shape| Array::from_fn(I32, shape, |_, _| !1));
        let mut out = self.named("out").in_place(&dirt)?;
        let plan = self.make_plan(routing)?;
        self.call(|ctx| ops::rowmap(ctx, &plan, out.view_mut()))?;
        out.read()
    }
}

fn scatter(slots: &Array, routing: &Routing, rest: u64) -> Array {
    let token = |(slots, ids): (&Vec<u64>, Vec<i64>)| {
        dispatch::slots_to_dense(slots, &ids, routing.experts, rest)
    };
    let bits = slots.bits.iter().zip(routing.ids.ints()).map(token).collect();
    Array { dtype: slots.dtype, cols: routing.experts, bits }
}

impl Dense for Reference {
    fn slots_to_dense(&mut self, slots: &Array, routing: &Routing) -> Outcome<Array> {
        Ok(scatter(slots, routing, 0))
    }

    fn dense_to_slots(&mut self, dense: &Array, routing: &Routing) -> Outcome<Array> {
        let tokens = dense.bits.iter().zip(routing.ids.ints());
        let bits = tokens.map(|(dense, ids)| dispatch::dense_to_slots(dense, &ids)).collect();
        Ok(Array { dtype: dense.dtype, cols: routing.ids.cols, bits })
    }

    fn multihot(&mut self, routing: &Routing) -> Outcome<Array> {
        Ok(scatter(&Array::from_fn(I32, routing.ids.shape(), |_, _| 1), routing, 0))
    }

    fn rowmap(&mut self, routing: &Routing) -> Outcome<Array> {
        let slot_row = Array::of_ints(I32, routing.ids.cols, &routing.tables().slot_row);
        Ok(scatter(&slot_row, routing, u32::MAX.into()))
    }
}
