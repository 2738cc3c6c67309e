//! The outputs of all GEMMs of a call are cut into tiles, which the threads share out. Each tile goes
//! to the kernel that suits its shape, and all kernels give the same bits.

mod arithmetic;
mod codes;
mod decode;
mod direct;
mod kernel;
#[cfg(target_arch = "x86_64")]
mod lookup;
mod pack;
mod prefetch;
mod skinny;
#[cfg(test)]
mod tests;
mod tile;
mod transpose;

use std::ops::Range;

use kernel::{MC, NC};
use tile::{MAX_AREA, Tile};

use super::{Affine, GroupedGemm, MatmulOperand};
use crate::device::cpu::share_tasks;
use crate::tensor::Region;
use crate::{Dyn, Result, ViewMut};

/// The [cost](Gemm::cost) that takes about as long as waking a thread.
const TASK_COST: usize = 1 << 23;

/// `out = a · b`, for host matrices that are not empty.
pub(super) struct Gemm<'a> {
    a: MatmulOperand<'a>,
    b: MatmulOperand<'a>,
    /// It is lent uniquely for `'a`.
    out: Region,
    affine: Affine<'a>,
}

impl<'a> Gemm<'a> {
    /// Any bias has one row.
    pub fn new([a, b]: [MatmulOperand<'a>; 2], out: ViewMut<'a, Dyn>, affine: Affine<'a>) -> Self {
        Self { a, b, out: out.region, affine }
    }

    /// In multiply-adds. Reading a weight, or updating an output, takes as long as about 16.
    fn cost(&self) -> usize {
        let [rows, k] = self.a.shape();
        (rows + 16) * (k + 16) * self.out.cols.max(16)
    }

    /// Cuts the output evenly into parts of about `area` elements, or into those of the least size.
    fn parts(&self, area: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
        let [rows, cols] = self.out.shape();
        let width = match direct::takes([self.a, self.b]) {
            true => (area / rows.min(MC)).clamp(NC, direct::MAX_COLS),
            false => NC,
        };
        let width = cols.div_ceil(cols.div_ceil(width)).next_multiple_of(NC);
        let height = (area / width.min(cols)).next_multiple_of(MC).min(MAX_AREA / width / MC * MC);
        let height = rows.div_ceil(rows.div_ceil(height.max(MC))).next_multiple_of(MC);
        (0..rows).step_by(height).flat_map(move |row| {
            let part = move |col| [row..rows.min(row + height), col..cols.min(col + width)];
            (0..cols).step_by(width).map(part)
        })
    }
}

/// The groups' rows must not overlap.
pub(super) fn grouped_gemm(problem: GroupedGemm<'_>) -> Result<()> {
    let GroupedGemm { groups, a, b, out, affine } = problem;
    let mut gemms = Vec::with_capacity(groups.len());
    for group in groups.iter().filter(|group| !group.rows.is_empty()) {
        let rows = &group.rows;
        let bias = affine.bias.map(|bias| bias.slice_rows(group.expert..=group.expert));
        let affine = Affine { bias: bias.transpose()?, ..affine };
        gemms.push(Gemm {
            a: a.part(rows.clone(), 0..a.shape()[1])?,
            b: b(group.expert)?,
            out: out.region.slice_rows(rows.clone())?,
            affine: affine.part(rows.clone(), 0..out.cols())?,
        });
    }
    run(&gemms)
}

pub(super) fn run(gemms: &[Gemm<'_>]) -> Result<()> {
    let cost: usize = gemms.iter().map(Gemm::cost).sum();
    let threads = (cost / TASK_COST).clamp(1, rayon::current_num_threads());
    let area: usize = gemms.iter().map(|gemm| gemm.out.len()).sum();
    let share = if threads == 1 { area } else { area.div_ceil(2 * threads) };
    let mut tasks = Vec::with_capacity(gemms.iter().map(|gemm| gemm.parts(share).count()).sum());
    tasks.extend(gemms.iter().flat_map(|gemm| gemm.parts(share).map(move |part| (gemm, part))));
    share_tasks(&tasks, threads, |(gemm, [rows, cols]), next| {
        let k = gemm.a.shape()[1];
        let following =
            next.map(|(next, [_, cols])| next.b.part(0..next.b.shape()[0], cols.clone()));
        let out = gemm.out.slice_rows(rows.clone())?.slice_cols(cols.clone())?;
        let tile = Tile {
            operands: [gemm.a.part(rows.clone(), 0..k)?, gemm.b.part(0..k, cols.clone())?],
            following: following.transpose()?,
            affine: gemm.affine.part(rows.clone(), cols.clone())?,
        };
        // SAFETY: the output was lent uniquely, the tiles are disjoint, and each is made once.
        tile.write(unsafe { ViewMut::wrap(out) })
    })
}
