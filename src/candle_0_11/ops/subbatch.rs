//! Sums that are kept in chunks.

use candle_core::{DType, Result, Tensor};

use crate::candle_0_11::autograd::{expect_no_gradient, record};
use crate::candle_0_11::memory::{
    Output, cast, expect_apart, expect_float, floats, in_rows, typed, with_float, write,
};
use crate::candle_0_11::{argument_error, borrow, context};
use crate::interop::{take_fault, with_ids};
use crate::ops::{self, DistinctIndices};

/// Checks that there are chunks, all matrices of one type. Gives the first, and their rows together.
fn check_chunks<'a>(op: &str, name: &str, chunks: &'a [Tensor]) -> Result<(&'a Tensor, usize)> {
    let first = chunks.first().ok_or_else(|| argument_error(format!("{op}: `{name}` is empty")))?;
    expect_float(op, name, first.dtype())?;
    let rows = chunks.iter().map(|chunk| Ok(typed(op, name, chunk, first.dtype())?.dims2()?.0));
    Ok((first, rows.sum::<Result<_>>()?))
}

/// Adds the rows `y` `[n, H]` to their tokens **in place**: `acc[index[r]] += y[r]`. It has no
/// gradient. See [`ops::tokens_zip_unique_add_subbatch`].
///
/// The chunks `acc` are separate tensors. `index` `[n]` names no token twice.
pub fn tokens_zip_unique_add_subbatch(acc: &[Tensor], index: &Tensor, y: &Tensor) -> Result<()> {
    const OP: &str = "tokens_zip_unique_add_subbatch";
    let (first, tokens) = check_chunks(OP, "acc", acc)?;
    let chunks = Vec::from_iter(acc);
    acc.iter().try_for_each(|chunk| expect_no_gradient(OP, "acc", chunk))?;
    expect_no_gradient(OP, "y", y)?;
    let ctx = context(first.device())?;
    let index = in_rows(index)?;
    let y = floats(OP, "y", y)?;
    expect_apart(OP, "y", &y, &chunks)?;
    let index = {
        let index = borrow(&index)?;
        with_ids!(OP, "index", index.untyped(), index => take_fault(&ctx, DistinctIndices::new(&ctx, index, tokens))?)
    };
    write(&chunks, |chunks| {
        with_float!(first.dtype(), A => with_float!(y.dtype(), Y => {
            let acc = chunks.into_iter().map(|chunk| chunk.typed::<A>());
            let acc = acc.collect::<crate::Result<Vec<_>>>()?;
            Ok(ops::tokens_zip_unique_add_subbatch(&ctx, acc, &index, borrow(&y)?.view::<Y>()?)?)
        }))
    })
}

/// Joins matrices, one below the other, as `dtype`. All have one shape, but the last may have fewer
/// rows. See [`ops::merge_subbatch_cast`].
pub fn merge_subbatch_cast(chunks: &[Tensor], dtype: DType) -> Result<Tensor> {
    const OP: &str = "merge_subbatch_cast";
    expect_float(OP, "dtype", dtype)?;
    let chunks = chunks.iter().map(in_rows).collect::<Result<Vec<_>>>()?;
    let (first, rows) = check_chunks(OP, "chunks", &chunks)?;
    let ctx = context(first.device())?;
    let mut out = Output::new(first.device(), dtype, (rows, first.dim(1)?))?;
    let chunk_type = first.dtype();
    let chunk_rows = first.dim(0)?;
    with_float!(chunk_type, X => with_float!(dtype, Y => {
        let borrowed = chunks.iter().map(borrow).collect::<Result<Vec<_>>>()?;
        let views = borrowed.iter().map(|chunk| chunk.view::<X>()).collect::<Result<Vec<_>>>()?;
        ops::merge_subbatch_cast(&ctx, views, out.view::<Y>()?)?
    }));

    let count = chunks.len();
    record(OP, out, &chunks, move |dout| {
        let dout = cast(dout, chunk_type)?;
        let starts = (0..count).map(|chunk| chunk * chunk_rows);
        starts.map(|start| dout.narrow(0, start, chunk_rows.min(rows - start)).map(Some)).collect()
    })
}
