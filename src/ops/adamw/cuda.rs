use std::ptr::{null, null_mut};

use super::{AdamwOperands, AdamwOptions, abi};
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::ops::elementwise::body_and_tail;
use crate::{DType, Result, View, ViewMut};

fn address(clip: Option<View<'_, f32>>) -> *const f32 {
    clip.map_or(null(), |clip| clip.as_ptr())
}

pub(super) fn adamw(
    cuda: &Cuda,
    operands: AdamwOperands<'_>,
    powers: View<'_, f32>,
    clip: Option<View<'_, f32>>,
    options: &AdamwOptions,
) -> Result<()> {
    body_and_tail(operands.regions()).into_iter().try_for_each(|part| {
        let [gradient, master, weight, moment1, moment2] = part;
        let (grid, tile_grid) = Grid::warp_tiles(weight.shape(), abi::kAdamwTileCols, None)?;
        let kernel = Kernel::tiled("adamw", "adamw", [weight.dtype, moment1.dtype], part);
        let params = abi::AdamwParams {
            tile_grid,
            gradient: gradient.into(),
            master: master.into(),
            weight: weight.into(),
            moment1: moment1.into(),
            moment2: moment2.into(),
            powers: powers.as_ptr(),
            clip: address(clip),
            learning_rate: options.learning_rate,
            decay_factor: options.decay_factor(),
            beta1: options.betas[0],
            beta2: options.betas[1],
            epsilon: options.epsilon,
            follow_weight: options.follow_weight.into(),
        };
        // SAFETY: the matrices have the tile grid's shape, and `powers` and `clip` two elements
        // each.
        unsafe { cuda.launch(kernel, grid, &params) }
    })
}

pub(super) fn advance(
    cuda: &Cuda,
    powers: ViewMut<'_, f32>,
    steps: Option<ViewMut<'_, i32>>,
    clip: Option<View<'_, f32>>,
    [beta1, beta2]: [f32; 2],
) -> Result<()> {
    let params = abi::AdvanceParams {
        powers: powers.region.into(),
        rows: powers.rows() as i64,
        steps: steps.map_or(null_mut(), |steps| steps.as_ptr().cast()),
        clip: address(clip),
        beta1,
        beta2,
    };
    let grid = Grid::threads(powers.rows().max(1))?;
    // SAFETY: `powers` has `rows` rows of two, `steps` one element and `clip` two.
    unsafe { cuda.launch(Kernel::new("adamw", "advance_betas"), grid, &params) }
}

pub(super) fn ema(
    cuda: &Cuda,
    ema: ViewMut<'_, f32>,
    master: View<'_, f32>,
    decay: f32,
    every: u32,
    steps: View<'_, i32>,
    clip: Option<View<'_, f32>>,
) -> Result<()> {
    body_and_tail([ema.region, master.region]).into_iter().try_for_each(|part| {
        let (grid, tile_grid) = Grid::warp_tiles(part[0].shape(), abi::kWarpTileCols, None)?;
        let [ema, master] = part.map(Into::into);
        let steps = steps.as_ptr().cast();
        let params =
            abi::EmaParams { tile_grid, ema, master, steps, clip: address(clip), every, decay };
        // SAFETY: the matrices have the tile grid's shape, `steps` one element and `clip` two.
        unsafe { cuda.launch(Kernel::tiled("adamw", "ema", [DType::F32; 2], part), grid, &params) }
    })
}
