//! Comparing two checkpoints.

mod extras;
mod report;

pub use report::{Diff, Difference};

use std::collections::BTreeSet;
use std::fmt;

use super::dtypes::is_castable;
use super::expr::Expr;
use super::plan::{batches, fill, read_box};
use super::{Checkpoint, TensorInfo};
use crate::device::zeroed_vec;
use crate::shard::rect::Rect;
use crate::{DType, Result};

const BATCH_BYTES: usize = 16 << 20;

/// A tensor that both sides have with one type and shape.
struct Pair<'a> {
    info: TensorInfo<'a>,
    sides: [Expr; 2],
    differing: usize,
    first: Vec<usize>,
    largest: f64,
}

impl Checkpoint {
    /// Compares the [tensors](Self::diff_tensors), the values and the attached files. JSON files
    /// are equal if they say the same.
    pub fn diff(&self, other: &Self) -> Result<Diff> {
        let mut found = self.diff_tensors(other)?;
        extras::compare([self, other], &mut found)?;
        Ok(found.sorted())
    }

    /// Compares only the whole tensors, bit for bit, whatever their layouts and formats.
    pub fn diff_tensors(&self, other: &Self) -> Result<Diff> {
        self.check_zip_checksums().and_then(|()| other.check_zip_checksums())?;
        let mut found = Diff::default();
        let mut pairs = Vec::new();
        let mut add = |key: &str, text, is_note| found.add(key, text, is_note);
        let only_in =
            |first: bool| format!("only in {:?}", if first { &self.path } else { &other.path });
        let [a, b] = [self, other].map(|side| &side.catalog);
        for key in a.tensors.keys().chain(b.tensors.keys()).collect::<BTreeSet<_>>() {
            let (Some(x), Some(y)) = (a.tensors.get(key), b.tensors.get(key)) else {
                add(key, only_in(a.tensors.contains_key(key)), false);
                continue;
            };
            if (x.dtype, &x.shape) != (y.dtype, &y.shape) {
                add(
                    key,
                    format!("{} {:?} against {} {:?}", x.dtype, x.shape, y.dtype, y.shape),
                    false,
                );
                continue;
            }
            match [x, y].map(|tensor| tensor.block) {
                [x, y] if x == y => {}
                [Some(x), Some(y)] => add(key, format!("blocks of {x:?} against {y:?}"), false),
                [x, _] => add(key, format!("a block size {}", only_in(x.is_some())), true),
            }
            let info = self.tensor(key)?;
            let sides = [x, y].map(Expr::stored);
            pairs.push(Pair { info, sides, differing: 0, first: Vec::new(), largest: 0.0 });
        }
        compare(&mut pairs, self)?;
        pairs
            .iter()
            .filter(|pair| pair.differing > 0)
            .for_each(|pair| add(pair.info.key(), pair.to_string(), false));
        Ok(found.sorted())
    }
}

fn compare(pairs: &mut [Pair<'_>], checkpoint: &Checkpoint) -> Result<()> {
    let progress = checkpoint.progress(pairs.iter().map(|pair| pair.info.bytes() as u64));
    let exprs: Vec<_> = pairs.iter().map(|pair| pair.sides.clone()).collect();
    let boxes = exprs.iter().enumerate().map(|(i, [expr, _])| (i, expr, Rect::whole(&expr.shape)));
    let mut buffers = [zeroed_vec::<u8>(BATCH_BYTES)?, zeroed_vec(BATCH_BYTES)?];
    for batch in batches(boxes, BATCH_BYTES) {
        for (side, buffer) in buffers.iter_mut().enumerate() {
            fill(
                buffer,
                batch.iter().map(|(i, rect, bytes)| (&exprs[*i][side], rect.clone(), bytes.start)),
            )?;
        }
        for (i, rect, bytes) in batch {
            progress.add(bytes.len());
            let [a, b] = buffers.each_ref().map(|buffer| &buffer[bytes.clone()]);
            if a != b {
                pairs[i].record(&rect, a, b)?;
            }
        }
    }
    Ok(())
}

impl Pair<'_> {
    /// Counts the differences in one box.
    fn record(&mut self, rect: &Rect, a: &[u8], b: &[u8]) -> Result<()> {
        let dtype = self.info.dtype();
        let elements = a.chunks(dtype.size()).zip(b.chunks(dtype.size()));
        let differing =
            || elements.clone().enumerate().filter(|(_, (a, b))| a != b).map(|(i, _)| i);
        if let Some(first) = differing().next().filter(|_| self.differing == 0) {
            self.first = rect.coordinates(first).to_vec();
        }
        self.differing += differing().count();
        if is_castable(dtype) {
            let [a, b] = self
                .sides
                .each_ref()
                .map(|side| read_box::<f64>(&side.cast(DType::F64)?, rect.clone()));
            let (a, b) = (a?, b?);
            let distances = differing().map(|i| (a[i] - b[i]).abs());
            self.largest = distances.chain([self.largest]).max_by(f64::total_cmp).unwrap_or(0.0);
        }
        Ok(())
    }
}

impl fmt::Display for Pair<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { differing, first, largest, .. } = self;
        write!(f, "{differing} of {} elements differ, first at {first:?}", self.sides[0].len())?;
        if is_castable(self.info.dtype()) {
            write!(f, ", by at most {largest:.3e}")
        } else {
            Ok(())
        }
    }
}
