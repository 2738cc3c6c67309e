use crate::device::{Fault, Op};
use crate::ops::dispatch::cpu::within;
use crate::ops::plan::{Plan, index_at};
use crate::{Dyn, Element, Float, Result, View, ViewMut};

pub(super) fn slots_to_rows<T: Float>(
    op: Op<'_>,
    slots: View<'_, T>,
    plan: &Plan,
    mut out: ViewMut<'_, T>,
) -> Result<()> {
    let slot_row = plan.slot_row();
    let rows = out.rows();
    (0..rows).for_each(|row| out.row_mut(row)[0] = T::zeroed());
    for token in 0..plan.tokens() {
        for (&row, &value) in slot_row.row::<i32>(token).iter().zip(slots.row::<T>(token)) {
            if let Some(row) = within(row, rows) {
                out.row_mut(row)[0] = value;
            }
        }
    }
    plan.check_host_rows(op, "out", rows)
}

pub(super) fn rows_to_slots<T: Float>(
    op: Op<'_>,
    pieces: &[View<'_, T>],
    plan: &Plan,
    mut out: ViewMut<'_, T>,
) -> Result<()> {
    let mut starts = vec![0];
    for piece in pieces {
        starts.push(starts[starts.len() - 1] + piece.rows());
    }
    let slot_row = plan.slot_row();
    let rows = starts[pieces.len()];
    for token in 0..plan.tokens() {
        for (&row, out) in slot_row.row::<i32>(token).iter().zip(out.row_mut::<T>(token)) {
            *out = within(row, rows).map_or(T::zeroed(), |row| {
                let piece = starts.partition_point(|&start| start <= row) - 1;
                pieces[piece].row(row - starts[piece])[0]
            });
        }
    }
    plan.check_host_rows(op, "rows", rows)
}

/// Calls `visit` with the token, the slot and the expert of each sound id. Returns the first fault.
fn for_each_expert(
    op: Op<'_>,
    ids: View<'_, Dyn>,
    experts: usize,
    mut visit: impl FnMut(usize, usize, usize),
) -> Result<()> {
    let mut first_fault = None;
    for token in 0..ids.rows() {
        for k in 0..ids.cols() {
            let row = token as i64;
            let value = index_at(ids, token, k);
            let limit = experts as i64;
            if value == -1 {
                continue;
            } else if !(0..limit).contains(&value) {
                first_fault.get_or_insert(Fault::OutOfRange { row, value, limit });
            } else if (0..k).any(|earlier| index_at(ids, token, earlier) == value) {
                first_fault.get_or_insert(Fault::Repeated { row, value });
            } else {
                visit(token, k, value as usize);
            }
        }
    }
    first_fault.map_or(Ok(()), |fault| Err(fault.at(op.site("ids", "expert"))))
}

fn fill<T: Element>(out: &mut ViewMut<'_, T>, value: T) {
    (0..out.rows()).for_each(|row| out.row_mut(row).fill(value));
}

/// Writes the value of each token's slot at its expert, and zero elsewhere.
pub(super) fn scatter<T: Element>(
    op: Op<'_>,
    ids: View<'_, Dyn>,
    value: impl Fn(usize, usize) -> T,
    mut out: ViewMut<'_, T>,
) -> Result<()> {
    fill(&mut out, T::zeroed());
    for_each_expert(op, ids, out.cols(), |token, k, expert| {
        out.row_mut(token)[expert] = value(token, k);
    })
}

pub(super) fn dense_to_slots<T: Float>(
    op: Op<'_>,
    ids: View<'_, Dyn>,
    dense: View<'_, T>,
    mut out: ViewMut<'_, T>,
) -> Result<()> {
    fill(&mut out, T::zeroed());
    for_each_expert(op, ids, dense.cols(), |token, k, expert| {
        out.row_mut::<T>(token)[k] = dense.row(token)[expert];
    })
}

pub(super) fn rowmap(plan: &Plan, mut out: ViewMut<'_, i32>) {
    fill(&mut out, -1);
    let row_expert = plan.row_expert();
    for (row, &token) in plan.host_row_tokens().iter().enumerate() {
        if let Some(token) = within(token, out.rows()) {
            out.row_mut(token)[row_expert.row::<i32>(row)[0] as usize] = row as i32;
        }
    }
}
