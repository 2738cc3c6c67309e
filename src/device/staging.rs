//! Host memory on the way to or from a device.

use super::cuda::Pinned;
use super::{Context, zeroed_vec};
use crate::Result;

/// A host buffer that grows as needed. For a GPU it is page-locked, which copies at the bus's
/// speed.
pub(crate) struct Staging<'a> {
    ctx: &'a Context,
    plain: Vec<u8>,
    pinned: Option<Pinned>,
}

impl<'a> Staging<'a> {
    /// How much callers stage at a time.
    pub const BYTES: usize = 32 << 20;

    pub fn new(ctx: &'a Context) -> Self {
        Self { ctx, plain: Vec::new(), pinned: None }
    }

    pub fn context(&self) -> &'a Context {
        self.ctx
    }

    /// This many bytes, with any contents.
    pub fn bytes(&mut self, len: usize) -> Result<&mut [u8]> {
        let capacity = len.next_power_of_two().max(1 << 16);
        let Some(cuda) = self.ctx.as_cuda() else {
            if self.plain.len() < len {
                self.plain = zeroed_vec(capacity)?;
            }
            return Ok(&mut self.plain[..len]);
        };
        let pinned = match self.pinned.take().filter(|pinned| pinned.len() >= len) {
            Some(pinned) => pinned,
            None => Pinned::zeroed(cuda, capacity)?,
        };
        Ok(&mut self.pinned.insert(pinned).bytes()[..len])
    }
}
