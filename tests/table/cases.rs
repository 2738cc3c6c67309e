//! The sizes at which every op is tested on every device.

use anyhow::Context as _;
use fused_moe::Context;
use fused_moe::DType::{self, BF16, F32};
use proptest::prelude::*;
use proptest::sample::select;

use crate::common::ops::Routing;
use crate::common::property::for_values;
use crate::common::{Outcome, Placement, Stage};

pub const FLOATS: [DType; 2] = [BF16, F32];
pub const TYPE_PAIRS: [[DType; 2]; 4] = [[BF16, F32], [F32, BF16], [BF16, BF16], [F32, F32]];

/// Sizes and types, of which each op takes what it needs. Data and options follow from the seed.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub rows: usize,
    pub cols: usize,
    pub experts: usize,
    /// At most `experts`.
    pub topk: usize,
    pub alignment: usize,
    /// Of the input and of the output.
    pub types: [DType; 2],
    pub placement: Placement,
    pub seed: u64,
}

impl Case {
    pub const PLAIN: Self = Self {
        rows: 9,
        cols: 16,
        experts: 5,
        topk: 3,
        alignment: 4,
        types: TYPE_PAIRS[0],
        placement: Placement::Tight,
        seed: 1,
    };

    /// The sizes of a routing.
    pub fn of(routing: &Routing, cols: usize, types: [DType; 2]) -> Self {
        let [rows, topk] = routing.ids.shape();
        let Routing { experts, alignment, .. } = *routing;
        Self { rows, cols, experts, topk, alignment, types, ..Self::PLAIN }
    }

    pub fn with_shape(self, [rows, cols]: [usize; 2]) -> Self {
        Self { rows, cols, ..self }
    }

    pub fn slots(&self) -> usize {
        self.rows * self.topk
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    pub fn run(self, ctx: &Context, check: impl Fn(&mut Stage<'_>, Case) -> Outcome) -> Outcome {
        check(&mut Stage::new(ctx, self.placement, self.seed), self).context(format!("{self:?}"))
    }

    pub fn run_everywhere(
        self,
        ctx: &Context,
        check: impl Fn(&mut Stage<'_>, Case) -> Outcome,
    ) -> Outcome {
        (Placement::ALL.into_iter())
            .try_for_each(|placement| Self { placement, ..self }.run(ctx, &check))
    }
}

/// Cases are large in one way at a time, which keeps them quick.
fn any_case() -> impl Strategy<Value = Case> {
    let times = |factor: usize| move |n: usize| n * factor;
    // Wide rows make several strips of 512, 1024 or 4096 columns, mostly with a ragged last one.
    let wide = prop_oneof![
        (30..300usize).prop_map(times(16)),
        (1..20usize).prop_map(times(128)),
        500..2200usize
    ];
    let medium = prop_oneof![(0..18usize).prop_map(times(16)), 0..280usize];
    let narrow = prop_oneof![Just(16usize), 0..20usize];
    let sizes = prop_oneof![
        (0..7usize, wide, 1..7usize, 0..5usize, 1..5usize),
        (0..270usize, medium, 1..5usize, 0..3usize, select(&[1, 8, 128][..])),
        (0..70usize, narrow, 0..300usize, 0..33usize, 1..6usize),
    ];
    (sizes, select(&TYPE_PAIRS[..]), select(&Placement::ALL[..]), any::<u64>().no_shrink())
        .prop_map(|((rows, cols, experts, topk, alignment), types, placement, seed)| Case {
            rows,
            cols,
            experts,
            topk: topk.min(experts),
            alignment,
            types,
            placement,
            seed,
        })
}

/// Runs `check` on empty cases, on one case for each of an op's kernels, and on random ones.
pub fn for_all(ctx: &Context, check: impl Fn(&mut Stage<'_>, Case) -> Outcome) -> Outcome {
    let plain = Case::PLAIN;
    let no_slots = Case { topk: 0, ..plain };
    for case in [
        Case { rows: 0, ..plain },
        Case { cols: 0, ..plain },
        no_slots,
        Case { experts: 0, ..no_slots },
    ] {
        case.run_everywhere(ctx, &check)?;
    }
    for types in TYPE_PAIRS {
        for cols in [4096 + 144, 1024 + 132, 512 + 2, 256 + 1] {
            Case { rows: 3, cols, types, ..plain }.run(ctx, &check)?;
        }
    }
    for_random(ctx, any_case(), 96, check)
}

/// Runs `check` on `count` seeded cases, and shrinks one that fails.
pub fn for_random(
    ctx: &Context,
    strategy: impl Strategy<Value = Case>,
    count: u32,
    check: impl Fn(&mut Stage<'_>, Case) -> Outcome,
) -> Outcome {
    for_values(count, strategy, |case: Case| {
        // A case that failed may have left a fault.
        ctx.clear_fault()?;
        // Small inputs would never get the launch shapes of large ones.
        let shapes = (0..).map_while(|number| ctx.set_launch_shape(number)).count();
        ctx.set_launch_shape(case.seed as usize % shapes.max(1));
        let outcome = case.run(ctx, &check);
        ctx.set_launch_shape(0);
        outcome
    })
}
