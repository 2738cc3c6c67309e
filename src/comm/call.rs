//! The arguments of a collective call, checked in the same way for every communicator.

use std::ops::Range;

use crate::error::ensure;
use crate::{Context, Result, View, ViewMut};

pub(super) struct Collective<'a> {
    pub name: &'static str,
    pub send: View<'a, u8>,
    /// The rows of `send` that go to each rank.
    pub sent: Vec<Range<usize>>,
    pub recv: ViewMut<'a, u8>,
    /// The rows of `recv` that come from each rank.
    pub received: Vec<Range<usize>>,
}

impl<'a> Collective<'a> {
    pub const ALL_GATHER: &'static str = "all_gather";
    pub const ALL_TO_ALL: &'static str = "all_to_all";

    /// An all-to-all, or without `send_rows` an all-gather.
    pub fn new(
        ctx: &Context,
        ranks: usize,
        send: View<'a, u8>,
        send_rows: Option<&[usize]>,
        recv: ViewMut<'a, u8>,
        recv_rows: &[usize],
    ) -> Result<Self> {
        let name = if send_rows.is_some() { Self::ALL_TO_ALL } else { Self::ALL_GATHER };
        let sent = match send_rows {
            Some(rows) => parts(name, ranks, "send", send, rows)?,
            None => vec![0..send.rows(); ranks],
        };
        let op = ctx.op(name)?;
        op.expect_here("send", send)?;
        op.expect_cols("recv", recv.view(), send.cols())?;
        for (argument, buffer) in [("send", send), ("recv", recv.view())] {
            ensure!(
                buffer.region.is_contiguous(),
                "{name}: `{argument}` has gaps between its rows"
            );
        }
        let received = parts(name, ranks, "recv", recv.view(), recv_rows)?;
        Ok(Self { name, send, sent, recv, received })
    }
}

/// Checks a buffer against its counts, and gives each rank's rows.
fn parts(
    call: &str,
    ranks: usize,
    name: &str,
    buffer: View<'_, u8>,
    rows: &[usize],
) -> Result<Vec<Range<usize>>> {
    ensure!(
        rows.len() == ranks,
        "{call}: `{name}_rows` has {} counts for {ranks} ranks",
        rows.len()
    );
    let mut end = 0usize;
    let parts = rows.iter().map(|&rows| {
        let start = end;
        end = end.saturating_add(rows);
        start..end
    });
    let parts = parts.collect();
    ensure!(
        end == buffer.rows(),
        "{call}: `{name}` has {} rows, but its counts add up to {end}",
        buffer.rows()
    );
    Ok(parts)
}
