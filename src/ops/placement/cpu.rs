use super::PaddedTokens;
use crate::device::{Fault, Site, cpu};
use crate::ops::slots::Ids;
use crate::{Result, View, ViewMut};

pub(super) fn token_ranks(
    ids: Ids<'_>,
    expert_rank: View<'_, i32>,
    token_in_rank: ViewMut<'_, u8>,
    mut tokens_per_rank: ViewMut<'_, i32>,
    bad_rank: Site,
) -> Result<()> {
    cpu::rows_mut(tokens_per_rank.view_mut()).for_each(|count| count.fill(0i32));
    let mut error = None;
    for (token, flags) in cpu::rows_mut::<u8, _>(token_in_rank).enumerate() {
        flags.fill(0);
        for expert in ids.host_experts(token, &mut error).flatten() {
            let value = i64::from(expert_rank.row::<i32>(expert)[0]);
            if let Some(rank) = usize::try_from(value).ok().filter(|&rank| rank < flags.len()) {
                tokens_per_rank.row_mut::<i32>(rank)[0] += i32::from(flags[rank] == 0);
                flags[rank] = 1;
            } else if value != -1 {
                let row = expert as i64;
                let limit = flags.len() as i64;
                error.get_or_insert_with(|| Fault::OutOfRange { row, value, limit }.at(bad_rank));
            }
        }
    }
    error.map_or(Ok(()), Err)
}

pub(super) fn map_experts(ids: Ids<'_>, table: View<'_, i32>, out: ViewMut<'_, i32>) -> Result<()> {
    let mut error = None;
    for (token, out) in cpu::rows_mut::<i32, _>(out).enumerate() {
        for (k, expert) in ids.host_experts(token, &mut error).enumerate() {
            let entry = expert.map(|expert| table.row(expert)[0]);
            out[k] = entry.filter(|entry| !out[..k].contains(entry)).unwrap_or(-1);
        }
    }
    error.map_or(Ok(()), Err)
}

pub(super) fn find_padding(ids: View<'_, i32>, out: &mut PaddedTokens) -> Result<()> {
    let masks = cpu::rows_mut::<u8, _>(out.mask.view_mut());
    let singles = cpu::rows_mut::<i32, _>(out.single_expert.view_mut());
    for (token, (mask, single)) in masks.zip(singles).enumerate() {
        let is_padding = ids.row::<i32>(token).iter().all(|&id| id < 0);
        mask[0] = is_padding.into();
        single[0] = -i32::from(is_padding);
    }
    Ok(())
}
