//! The choices about a launch that change no result, and that only hardware can settle.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Grid, abi};
use crate::Context;

#[derive(Clone, Copy)]
enum Candidate {
    Usual,
    /// The block size of the kernels whose warps work alone.
    Threads(u32),
    /// How many tiles a thread block of the quantiser, or a warp of the norm, takes in turn. A
    /// power of two.
    Tiles(u32),
}

const CANDIDATES: [(&str, Candidate); 7] = [
    ("usual", Candidate::Usual),
    ("64 threads", Candidate::Threads(64)),
    ("256 threads", Candidate::Threads(abi::kMaxWarpTileThreads)),
    ("1 tile", Candidate::Tiles(1)),
    ("2 tiles", Candidate::Tiles(2)),
    ("4 tiles", Candidate::Tiles(4)),
    ("16 tiles", Candidate::Tiles(16)),
];

#[derive(Default)]
pub(crate) struct LaunchShape {
    /// The number of the one in use.
    candidate: AtomicUsize,
    /// One more than the number of a tiling that all GEMMs get, or 0.
    gemm_tiling: AtomicUsize,
}

impl LaunchShape {
    fn candidate(&self) -> Candidate {
        CANDIDATES[self.candidate.load(Relaxed)].1
    }

    pub fn gemm_tiling(&self) -> Option<usize> {
        self.gemm_tiling.load(Relaxed).checked_sub(1)
    }

    pub fn set_gemm_tiling(&self, number: Option<usize>) {
        self.gemm_tiling.store(number.map_or(0, |number| number + 1), Relaxed);
    }

    /// The same warps in blocks of the chosen size, if the kernel does not mind.
    pub(super) fn regroup(&self, grid: Grid) -> Grid {
        match (self.candidate(), grid.lone_warps) {
            // Blocks of half the usual size still number fewer than 2^31.
            (Candidate::Threads(threads), Some(warps)) => {
                Grid { blocks: warps.div_ceil(threads / abi::kWarpSize), threads, ..grid }
            }
            _ => grid,
        }
    }

    /// How many tiles are taken in turn, in a kernel that allows `most`.
    pub fn tiles_in_turn(&self, usual: u32, most: u32) -> u32 {
        match self.candidate() {
            Candidate::Tiles(tiles) => tiles.min(most),
            _ => usual,
        }
    }
}

impl Context {
    /// For the sweep in `benches/ops`; not part of the API. Gives later launches the shape of this
    /// number, of which 0 is the usual one, and names it. `None` if this device has no such shape.
    #[doc(hidden)]
    pub fn set_launch_shape(&self, number: usize) -> Option<&'static str> {
        let (name, _) = CANDIDATES.get(number)?;
        self.as_cuda()?.shape.candidate.store(number, Relaxed);
        Some(name)
    }
}
