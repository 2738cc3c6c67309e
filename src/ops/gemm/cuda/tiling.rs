//! The choice of a GEMM's tiles and stages, which changes no bit of its result.
//!
//! `winners.csv` has the fastest tiling for each kind of GEMM, from some number of rows for each
//! expert on. The sweep in `benches/ops` writes the lines of the GPU that it runs on, and they replace
//! those of `any` there.

use std::sync::LazyLock;

use super::abi;
use crate::Context;
use crate::device::cuda::Cuda;

/// A GEMM that cannot have its tiling gets the usual one.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::ops::gemm) enum Tiling {
    /// 128x256. `mma` has this many stages if they fit, and `wgmma` always all that fit.
    Large { stages: u32 },
    /// 16x64, for the forward GEMM of bf16 tokens. Few rows then still fill the GPU.
    Small,
    /// Packed weights are widened once for all tiles, and the GEMM is that of bf16.
    Widened,
}

const TILINGS: [(&str, Tiling); 5] = [
    ("128x256 in 3 stages", Tiling::USUAL),
    ("128x256 in 2 stages", Tiling::Large { stages: 2 }),
    ("128x256 in 4 stages", Tiling::Large { stages: 4 }),
    ("16x64", Tiling::Small),
    ("widened", Tiling::Widened),
];

struct Winner {
    /// An architecture and a backend, or `any`.
    gpu: &'static str,
    gemm: [&'static str; 2],
    from_rows: usize,
    tiling: Tiling,
}

static WINNERS: LazyLock<Vec<Winner>> = LazyLock::new(|| {
    let parse = |line: &'static str| {
        let [gpu, gemm, from_rows, name] = Vec::from_iter(line.split(',')).try_into().ok()?;
        let (_, tiling) = TILINGS.into_iter().find(|&(known, _)| known == name)?;
        Some(Winner {
            gpu,
            gemm: gemm.split_once(' ')?.into(),
            from_rows: from_rows.parse().ok()?,
            tiling,
        })
    };
    let lines = include_str!("winners.csv").lines().skip(1);
    lines.map(|line| parse(line).expect("the sweep wrote this line")).collect()
});

impl Tiling {
    pub const USUAL: Self = Self::Large { stages: 3 };

    pub(super) fn stages(self) -> u32 {
        match self {
            Self::Large { stages } => stages,
            _ => Self::USUAL.stages(),
        }
    }

    pub(super) fn of(cuda: &Cuda, params: &abi::GemmParams) -> Self {
        if let Some(number) = cuda.shape.gemm_tiling() {
            return TILINGS[number].1;
        }
        let abi::GemmParams { groups, b, epilogue, .. } = params;
        let weights = match b.type_ {
            _ if b.packed.group != 0 => "packed",
            abi::kE4m3 => "fp8",
            _ => "bf16",
        };
        let pass = match epilogue.kind {
            abi::kWeightGrad => "wgrad",
            abi::kActivationGrad => "dgrad",
            _ if b.major == abi::kMajorMn => "dgrad",
            _ => "forward",
        };
        let experts = if groups.offsets.is_null() { groups.uniform_groups } else { groups.groups };
        let rows = (groups.rows / experts.max(1)) as usize;
        let winner = |is_gpu: &dyn Fn(&str) -> bool| {
            let suits = |line: &&Winner| {
                line.gemm == [weights, pass] && line.from_rows <= rows && is_gpu(line.gpu)
            };
            WINNERS.iter().filter(suits).max_by_key(|line| line.from_rows)
        };
        let is_own = |gpu: &str| {
            gpu.split_once(' ').is_some_and(|(arch, name)| {
                arch.parse() == Ok(cuda.arch()) && name == cuda.gemm_backend().name()
            })
        };
        winner(&is_own)
            .or_else(|| winner(&|gpu| gpu == "any"))
            .map_or(Self::USUAL, |line| line.tiling)
    }

    /// Gives it to all later GEMMs of `ctx`.
    pub fn force(self, ctx: &Context) {
        ctx.set_gemm_tiling(TILINGS.iter().position(|&(_, known)| known == self));
    }
}

impl Context {
    /// For the sweep in `benches/ops`; not part of the API. Gives later GEMMs the tiling of this
    /// number, of which 0 is the usual one, and names it. If there is none, they get the winners.
    #[doc(hidden)]
    pub fn set_gemm_tiling(&self, number: Option<usize>) -> Option<&'static str> {
        let number = number.filter(|&number| number < TILINGS.len());
        self.as_cuda()?.shape.set_gemm_tiling(number);
        Some(TILINGS[number?].0)
    }

    /// What the winners of this context's GEMMs are listed under. Also not part of the API.
    #[doc(hidden)]
    pub fn gemm_winners_key(&self) -> Option<String> {
        Some(format!("{} {}", self.as_cuda()?.arch(), self.gemm_backend()?.name()))
    }
}
