//! Reading a few counts back with one wait. A copy into ordinary host memory would be a second.

use super::Mapped;
use crate::device::lock;
use crate::{Context, Result, View, ViewMut};

/// Page-locked memory and its length in counts. It is made on first use, and grows as needed.
pub(super) type Readback = Option<(Mapped, usize)>;

impl Context {
    /// Waits for the device, and lends `read` the counts, which have no gaps between their rows.
    pub(crate) fn read_counts<R>(
        &self,
        counts: View<'_, i32>,
        read: impl FnOnce(&[i32]) -> R,
    ) -> Result<R> {
        let Some(cuda) = self.as_cuda() else { return counts.as_slice().map(read) };
        let mut slot = lock(&cuda.readback);
        let len = counts.region.len();
        let (memory, _) = match &mut *slot {
            Some(memory) if memory.1 >= len => memory,
            slot => {
                let capacity = len.next_power_of_two().max(1024);
                slot.insert((Mapped::zeroed(cuda, 4 * capacity)?, capacity))
            }
        };
        // SAFETY: the memory is aligned, initialised and long enough. The lock makes it ours, and
        // the copy is over when it returns.
        let host = unsafe { std::slice::from_raw_parts_mut(memory.host_address().cast(), len) };
        self.copy(counts, ViewMut::new(host, counts.shape())?)?;
        Ok(read(host))
    }
}
