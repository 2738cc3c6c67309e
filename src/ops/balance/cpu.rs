use std::cmp::Ordering;

use super::{DropOptions, Scope, abi};
use crate::device::cpu;
use crate::ops::Plan;
use crate::ops::plan::index_at;
use crate::ops::router::score::PackedScoreIndex;
use crate::ops::slots::Ids;
use crate::{Dyn, Result, View, ViewMut};

pub(super) fn count_experts(
    ids: Ids<'_>,
    mut counts: ViewMut<'_, i32>,
    scope: Scope,
) -> Result<()> {
    cpu::rows_mut(counts.view_mut()).for_each(|row| row.fill(0i32));
    let tokens = ids.view.rows();
    let mut error = None;
    for token in 0..tokens {
        let sequence = token / scope.sequence_len(tokens);
        for expert in ids.host_experts(token, &mut error).flatten() {
            let [row, col] = scope.position(sequence, expert);
            counts.row_mut::<i32>(row)[col] += 1;
        }
    }
    error.map_or(Ok(()), Err)
}

pub(super) fn update_bias(counts: View<'_, Dyn>, bias: ViewMut<'_, f32>, rate: f32) -> Result<()> {
    let experts = counts.rows();
    let count = |expert| i128::from(index_at(counts, expert, 0));
    let total: i128 = (0..experts).map(count).sum();
    for (expert, bias) in cpu::rows_mut::<f32, _>(bias).enumerate() {
        match (experts as i128 * count(expert)).cmp(&total) {
            Ordering::Less => bias[0] += rate,
            Ordering::Equal => {}
            Ordering::Greater => bias[0] -= rate,
        }
    }
    Ok(())
}

pub(super) fn drop_over_capacity(
    plan: &Plan,
    mut ids: ViewMut<'_, i32>,
    mut weights: ViewMut<'_, f32>,
    options: DropOptions<'_>,
) -> Result<()> {
    let topk = plan.topk();
    let experts = plan.experts();
    let slot_row = plan.slot_row();
    let row_expert = plan.row_expert();
    // Each expert's slots, by their number in `ids`. Without weights all of them tie.
    let mut slots = vec![Vec::new(); experts];
    for token in 0..plan.tokens() {
        for (k, &row) in slot_row.row::<i32>(token).iter().enumerate() {
            let Ok(row) = usize::try_from(row) else { continue };
            let weight = if options.by_weight { weights.view().row(token)[k] } else { 0.0 };
            slots[row_expert.row::<i32>(row)[0] as usize]
                .push(PackedScoreIndex::new(weight, token * topk + k));
        }
    }

    let live_slots = options.padding.host_count_live(0..plan.tokens()) * topk;
    let demand = u64::from(options.millionths(experts)) * live_slots as u64;
    let capacity = demand.div_ceil(u64::from(abi::kFactorUnit) * experts.max(1) as u64) as usize;
    for slots in slots.iter_mut().filter(|slots| slots.len() > capacity) {
        slots.select_nth_unstable(capacity);
        for slot in &slots[capacity..] {
            let token = slot.index() / topk;
            let k = slot.index() % topk;
            (ids.row_mut(token)[k], weights.row_mut(token)[k]) = (-1i32, 0f32);
        }
    }
    Ok(())
}
