use rayon::prelude::*;

use crate::device::cpu;
use crate::{Result, ViewMut};

/// So many sums stay in the first cache while the partials pass by.
const CHUNK: usize = 2048;

pub(super) fn sum_partials(partials: ViewMut<'_, f32>, divisor: f32) -> Result<()> {
    let task_chunks = cpu::task_rows(partials.rows() * CHUNK * size_of::<f32>());
    let (first, later) = partials.split_rows(1)?;
    let chunks = first.into_slice()?.par_chunks_mut(CHUNK).enumerate().with_min_len(task_chunks);
    chunks.for_each(|(chunk, sums)| {
        for row in 0..later.rows() {
            let partial = &later.view().row::<f32>(row)[chunk * CHUNK..];
            sums.iter_mut().zip(partial).for_each(|(sum, partial)| *sum += partial);
        }
        if divisor != 1.0 {
            sums.iter_mut().for_each(|sum| *sum /= divisor);
        }
    });
    Ok(())
}
