//! Matrices of more than 2³² elements. The simulator backs only the memory that is touched and runs
//! only the last blocks of each launch, so these check what is made of the input's last rows.

use anyhow::Context as _;
use fused_moe::DType::{BF16, F32, I32};
use fused_moe::ops::{self, PlanOptions, QuantizeOptions, SwigluOptions};
use fused_moe::{
    Block, Context, Element, F8E4M3, Matrix, Quantized, Recipe, ScaleLayout, View, bf16,
};

use crate::common::ops::{Form, Fp8, Gated, Input, Ops, Quantizing, Reference, Stack};
use crate::common::{Array, Outcome, Stage, tests, typed};
use crate::huge::cut_launches_short;
use crate::random::{floats, signed};

tests! {
    huge: quantize_and_back, transposed_and_from_fp8, stacked_and_grouped, unzipped, swiglu;
}

/// The rows before those that are checked: whole runs of squares, and whole words of scales.
const HEAD: usize = 4688 * 128;
const COLS: usize = 7168;
const _: () = assert!(HEAD * COLS > 1 << 32 && HEAD.is_multiple_of(512));

const ROWS: Form = Form::new(Block::B1x128, Recipe::PaddlePow2);
const COLUMNS: Form = Form::new(Block::B128x1, Recipe::PaddlePow2);
const SQUARES: Form = Form::new(Block::B128x128, Recipe::PaddlePow2);

/// Zeros but for the last `rows` rows, which are returned too. From here on, launches are cut short.
fn input(ctx: &Context, [rows, cols]: [usize; 2]) -> Outcome<(Matrix<bf16>, Array)> {
    let mut rng = fastrand::Rng::with_seed(1);
    let tail = floats(BF16, [rows, cols], |_, _| signed(&mut rng));
    let mut x = Matrix::zeros(ctx, [HEAD + rows, cols])?;
    ctx.copy(View::new(&tail.to_vec(), tail.shape())?, x.view_mut().slice_rows(HEAD..)?)?;
    cut_launches_short(COLS / 128);
    Ok((x, tail))
}

fn output(ctx: &Context, rows: usize, form: Form) -> Outcome<Quantized<F8E4M3>> {
    Ok(Quantized::zeros(ctx, form.stored([rows, COLS]), form.scheme(Stack::Single))?)
}

/// Compares the last rows and columns of `found` with `wanted`.
fn expect_corner<T: Element>(ctx: &Context, found: View<'_, T>, wanted: &Array) -> Outcome {
    let corner = found.slice_rows(found.rows() - wanted.rows()..)?;
    Array::read(ctx, corner.slice_cols(found.cols() - wanted.cols..)?)?.expect(wanted, "the end")
}

fn expect_end(ctx: &Context, out: &Quantized<F8E4M3>, tail: Input<'_>, form: Form) -> Outcome<Fp8> {
    let (out, wanted) = (out.view(), Reference.quantize_to(tail, form)?);
    typed!([F32 f32, I32 i32] S = form.scale_dtype() => {
        expect_corner(ctx, out.scales::<S>()?, &wanted.scales)
    })
    .and_then(|()| expect_corner(ctx, out.codes(), &wanted.codes))
    .with_context(|| format!("{form:?}"))?;
    Ok(wanted)
}

fn quantize_and_back(ctx: &Context) -> Outcome {
    let (x, tail) = input(ctx, [1, COLS])?;
    let packed = Form::new(Block::B1x32, Recipe::Mx).with_layout(ScaleLayout::PackedUe8m0);
    [ROWS, packed, COLUMNS, SQUARES].into_iter().try_for_each(|form| {
        let mut out = output(ctx, x.rows(), form)?;
        ops::quantize(ctx, &x, &mut out, Default::default())?;
        let end = expect_end(ctx, &out, Input::new(&tail), form)?;
        let mut back = Matrix::<bf16>::zeros(ctx, x.shape())?;
        ops::dequantize(ctx, &out, &mut back, Default::default())?;
        let wanted = Reference.dequantize_from(Input::of_fp8(&end, form), BF16)?;
        expect_corner(ctx, back.view(), &wanted)
    })
}

/// The wide kernels need a multiple of 16 rows here.
fn transposed_and_from_fp8(ctx: &Context) -> Outcome {
    [1, 16].into_iter().try_for_each(|rows| {
        let ((x, tail), form) = (input(ctx, [rows, COLS])?, COLUMNS.transposed());
        let (mut straight, mut out) = (output(ctx, x.rows(), ROWS)?, output(ctx, x.rows(), form)?);
        ops::quantize_both(ctx, &x, &mut straight, &mut out, Default::default())?;
        expect_end(ctx, &out, Input::new(&tail), form)?;
        let end = expect_end(ctx, &straight, Input::new(&tail), ROWS)?;

        let form = form.with_layout(ScaleLayout::ColumnMajor);
        let mut out = output(ctx, x.rows(), form)?;
        cut_launches_short(COLS / 512);
        ops::quantize(ctx, &straight, &mut out, QuantizeOptions::default().transposed())?;
        expect_end(ctx, &out, Input::of_fp8(&end, ROWS), form).map(drop)
    })
}

fn stacked_and_grouped(ctx: &Context) -> Outcome {
    let ids = Array::from_fn(I32, [HEAD + 128, 1], |t, _| (t >= HEAD).into());
    let ids = Matrix::<i32>::from_slice(ctx, &ids.to_vec(), ids.shape())?;
    let plan = ops::plan(ctx, &ids, PlanOptions::new(2).alignment(128))?;
    let (x, tail) = input(ctx, [128, COLS])?;
    let options = QuantizeOptions::default().transposed();

    let form = COLUMNS.transposed();
    let mut out = output(ctx, x.rows(), Form::grouped(form))?;
    ops::quantize(ctx, &x, &mut out, options.stop_at(&plan))?;
    let group = out.view().group(HEAD..HEAD + 128)?;
    let [codes, scales] =
        [Array::read(ctx, group.codes())?, Array::read(ctx, group.scales::<f32>()?)?];
    Fp8 { codes, scales }.expect(&Reference.quantize_to(Input::new(&tail), form)?, "the group")?;

    // The last of three members begins past 2³¹.
    let (form, rows) = (SQUARES.transposed(), (HEAD + 128) / 3);
    let scheme = form.scheme(Stack::Matrix(3));
    let mut out = Quantized::zeros(ctx, [3 * COLS, rows], scheme)?;
    ops::quantize(ctx, &x, &mut out, options)?;
    expect_end(ctx, &out, Input::new(&tail), form).map(drop)
}

fn unzipped(ctx: &Context) -> Outcome {
    // Row r is token r.
    let plan = ops::plan(ctx, &Matrix::<i32>::zeros(ctx, [HEAD + 1, 1])?, PlanOptions::new(1))?;
    let (x, tail) = input(ctx, [1, COLS])?;
    [(&plan).into(), plan.row_range(..HEAD + 1)?].into_iter().try_for_each(
        |rows: ops::PlanRows<'_>| {
            let mut first = output(ctx, x.rows(), ROWS)?;
            ops::quantize_unzip(ctx, &x, rows, &mut first)?;
            expect_end(ctx, &first, Input::new(&tail), ROWS)?;
            [ROWS, ROWS.with_layout(ScaleLayout::ColumnMajor)].into_iter().try_for_each(|form| {
                let mut out = output(ctx, x.rows(), form)?;
                ops::unzip(ctx, &first, rows, &mut out)?;
                expect_end(ctx, &out, Input::new(&tail), form).map(drop)
            })
        },
    )
}

fn swiglu(ctx: &Context) -> Outcome {
    let (x, tail) = input(ctx, [16, 2 * COLS])?;
    cut_launches_short(128);
    let y = Stage::tight(ctx).swiglu(Gated::new(&tail), F32)?;
    let straight = SwigluOptions::default();
    for (form, options) in [(ROWS, straight), (COLUMNS.transposed(), straight.transposed())] {
        let mut out = output(ctx, x.rows(), form)?;
        ops::swiglu(ctx, &x, &mut out, options)?;
        expect_end(ctx, &out, Input::new(&y), form)?;
    }
    Ok(())
}
