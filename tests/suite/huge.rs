//! Matrices of more than 2³² elements. The simulator backs only the memory that is touched and runs
//! only the last blocks of each launch, so these check the last row of each op's output. On a GPU
//! they take up to 48 GiB.

use fused_moe::DType::{BF16, F32};
use fused_moe::ops::{self, GemmOptions, PlanOptions, SwigluGrads, WgradOptions, ZipGrads};
use fused_moe::{Context, Element, Matrix, View, ViewMut, bf16};

use crate::common::ops::{Backward, Gated, Ops, Reference, Routing, SwigluResults};
use crate::common::{Array, Outcome, Sim, skip, tests, tolerance};
use crate::gemm::{OWN_KERNELS, on_backends};
use crate::random::{floats, signed};

tests! {
    huge: dispatch_and_subbatch, swiglu, zip_bwd, swiglu_bwd, gemms,
        gemms_beyond_the_reach_of_tensor_cores;
}

/// The last block of 128 rows has a single one.
const ROWS: usize = 4688 * 128 + 1;
const COLS: usize = 7168;
const _: () = assert!((ROWS - 1) * COLS > 1 << 32);

/// Makes the simulator run only so many blocks at the end of each launch. A GPU runs all.
pub fn cut_launches_short(blocks: usize) {
    if let Some(sim) = Sim::find() {
        sim.run_only_last_blocks(Some(blocks as u64));
    }
}

fn last_row<T: Element>(ctx: &Context, view: View<'_, T>) -> Outcome<Array> {
    Array::read(ctx, view.slice_rows(view.rows() - 1..)?)
}

/// Zeros but for the last row, which is returned too. From here on, launches are cut short.
fn input(ctx: &Context, cols: usize) -> Outcome<(Matrix<bf16>, Array)> {
    let mut rng = fastrand::Rng::with_seed(1);
    let row = floats(BF16, [1, cols], |_, _| signed(&mut rng));
    let mut x = Matrix::zeros(ctx, [ROWS, cols])?;
    ctx.copy(View::new(&row.to_vec(), [1, cols])?, x.view_mut().slice_rows(ROWS - 1..)?)?;
    cut_launches_short(COLS / 128);
    Ok((x, row))
}

fn dispatch_and_subbatch(ctx: &Context) -> Outcome {
    // Row r is token r, so each of these ops copies the last row.
    let plan = ops::plan(ctx, &Matrix::<i32>::zeros(ctx, [ROWS, 1])?, PlanOptions::new(1))?;
    let all = plan.expert_rows(0, 0..ROWS)?;
    let (x, row) = input(ctx, COLS)?;
    let check = |name, op: &dyn Fn(ViewMut<'_, bf16>) -> fused_moe::Result<()>| {
        let mut out = Matrix::zeros(ctx, [ROWS, COLS])?;
        op(out.view_mut())?;
        last_row(ctx, out.view())?.expect(&row, name)
    };
    check("unzip", &|out| ops::unzip(ctx, &x, &plan, out))?;
    check("unzip of an expert", &|out| ops::unzip(ctx, &x, all, out))?;
    check("zip", &|out| ops::zip(ctx, &x, &plan, out, Default::default()))?;
    check("zip_add", &|acc| ops::tokens_zip_unique_add_subbatch(ctx, [acc], all, &x))?;
    check("merge", &|out| ops::merge_subbatch_cast(ctx, [&x], out))
}

fn swiglu(ctx: &Context) -> Outcome {
    let (x, row) = input(ctx, 2 * COLS)?;
    let mut out = Matrix::<bf16>::zeros(ctx, [ROWS, COLS])?;
    ops::swiglu(ctx, &x, &mut out, Default::default())?;
    let wanted = Reference.swiglu(Gated::new(&row), F32)?;
    tolerance::swiglu(&last_row(ctx, out.view())?, &wanted)
}

fn zip_bwd(ctx: &Context) -> Outcome {
    let plan = ops::plan(ctx, &Matrix::<i32>::zeros(ctx, [ROWS, 1])?, PlanOptions::new(1))?;
    let (x, row) = input(ctx, COLS)?;
    let (mut dy, mut dweights) = (Matrix::zeros(ctx, x.shape())?, Matrix::zeros(ctx, [ROWS, 1])?);
    let grads = ZipGrads::new(&mut dy).dweights(&mut dweights, &x);
    ops::zip_bwd(ctx, &x, &plan, grads, Default::default())?;
    last_row(ctx, dy.view())?.expect(&row, "dy")?;
    let [_, squares] = Reference.zip_bwd(&row, &row, &Routing::identity(1), None, true)?;
    tolerance::sums(&last_row(ctx, dweights.view())?, &squares, &squares, "dweights")
}

fn swiglu_bwd(ctx: &Context) -> Outcome {
    let ((x, x_row), (dy, dy_row)) = (input(ctx, 2 * COLS)?, input(ctx, COLS)?);
    let (mut dx, mut y) = (Matrix::<bf16>::zeros(ctx, x.shape())?, Matrix::zeros(ctx, dy.shape())?);
    let mut dweights = Matrix::zeros(ctx, [ROWS, 1])?;
    let grads = SwigluGrads::new(&mut dx).y(&mut y).dweights(&mut dweights);
    ops::swiglu_bwd(ctx, &x, &dy, grads, Default::default())?;
    let found = SwigluResults {
        dx: last_row(ctx, dx.view())?,
        dweights: last_row(ctx, dweights.view())?,
        y: last_row(ctx, y.view())?,
    };
    crate::table::ops::swiglu::expect_gradients(&found, Gated::new(&x_row), &dy_row)
}

/// Tensor-core kernels count 16 bytes in 32 bits, of which the last row needs all.
fn gemms(ctx: &Context) -> Outcome {
    gemms_on_rows_a_gibibyte_apart(ctx, 41)
}

fn gemms_beyond_the_reach_of_tensor_cores(ctx: &Context) -> Outcome {
    Sim::find().ok_or_else(|| skip("a GPU would need 66 GiB"))?;
    gemms_on_rows_a_gibibyte_apart(ctx, 66)
}

/// Row r holds r + 1 throughout, and the weights are ones.
fn gemms_on_rows_a_gibibyte_apart(ctx: &Context, rows: usize) -> Outcome {
    const WIDTH: usize = 16;
    let plan = ops::plan(ctx, &Matrix::<i32>::zeros(ctx, [rows, 1])?, PlanOptions::new(1))?;
    let ones = Matrix::from_slice(ctx, &[bf16::ONE; WIDTH * WIDTH], [WIDTH, WIDTH])?;
    let multiples =
        |of: usize| (1..=rows).flat_map(move |r| [bf16::from_f32((of * r) as f32); WIDTH]);
    on_backends(ctx, OWN_KERNELS, || {
        let mut memory = Matrix::<bf16>::zeros(ctx, [rows, 1 << 29])?;
        let (mut x, mut out) = memory.view_mut().slice_cols(..2 * WIDTH)?.split_cols(WIDTH)?;
        ctx.copy(View::new(&Vec::from_iter(multiples(1)), x.shape())?, &mut x)?;
        ops::grouped_gemm(ctx, x.view(), &ones, &plan, &mut out, GemmOptions::default().gather())?;
        assert_eq!(out.view().to_vec(ctx)?, Vec::from_iter(multiples(WIDTH)));

        let mut dweights = Matrix::zeros(ctx, ones.shape())?;
        let options = WgradOptions::default().gather_x();
        ops::grouped_gemm_wgrad(ctx, x.view(), x.view(), &plan, &mut dweights, options)?;
        let squares: usize = (1..=rows).map(|r| r * r).sum();
        assert_eq!(dweights.to_vec(ctx)?, [squares as f32; WIDTH * WIDTH]);
        Ok(())
    })
}
