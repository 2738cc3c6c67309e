//! Between token order and expert order.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use crate::candle_0_11::autograd::record;
use crate::candle_0_11::memory::{Output, floats, in_rows, leading, read_all, typed, with_float};
use crate::candle_0_11::{borrow, context, ensure};
use crate::interop::{expect_same_tokens, take_fault, with_ids};
use crate::ops::{self, PlanOptions, ZipGrads, ZipOptions};
use crate::{Dyn, View};

/// An [`ops::Plan`] whose sizes the host knows. Clones share it.
#[derive(Clone, Debug)]
pub struct Plan {
    tables: Arc<ops::Plan>,
    offsets: Arc<[usize]>,
    /// The leading axes of the ids.
    tokens: Vec<usize>,
}

/// Sorts the slots of `ids` `[.., K]` by expert. It waits for the device, since a tensor's shape
/// must be known on the host.
pub fn plan(ids: &Tensor, options: PlanOptions) -> Result<Plan> {
    ensure!(ids.rank() >= 2, "plan: `ids` has shape {:?}, expected [.., K]", ids.dims());
    let tokens = leading(ids).to_vec();
    let ctx = context(ids.device())?;
    let ids = in_rows(ids)?;
    let ids = borrow(&ids)?;
    let tables = with_ids!("plan", "ids", ids.untyped(), ids => take_fault(&ctx, ops::plan(&ctx, ids, options))?);
    let offsets = tables.offsets().to_vec(&ctx)?.into_iter().map(|row| row as usize).collect();
    Ok(Plan { tables: Arc::new(tables), offsets, tokens })
}

impl Plan {
    /// M: the rows of all experts, padding included.
    pub fn rows(&self) -> usize {
        self.offsets.last().copied().unwrap_or(0)
    }

    /// Each expert that has rows, ascending, and its rows with their padding.
    pub fn groups(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let ranges = self.offsets.windows(2).map(|pair| pair[0]..pair[1]);
        ranges.enumerate().filter(|(_, rows)| !rows.is_empty())
    }

    /// The tables on the device, for the crate's other ops.
    pub fn tables(&self) -> &ops::Plan {
        &self.tables
    }
}

/// Copies the tokens `x` `[.., H]` into expert order, `[M, H]`, with zeros for padding.
pub fn unzip(x: &Tensor, plan: &Plan) -> Result<Tensor> {
    let x = floats("unzip", "x", x)?;
    expect_same_tokens("unzip", "x", leading(&x), &plan.tokens)?;
    let mut rows = Output::new(x.device(), x.dtype(), (plan.rows(), x.dims()[x.rank() - 1]))?;
    let ctx = context(x.device())?;
    with_float!(x.dtype(), T => ops::unzip(&ctx, borrow(&x)?.view::<T>()?, plan.tables(), rows.view::<T>()?)?);

    let plan = plan.clone();
    let shape = x.shape().clone();
    record("unzip", rows, &[x], move |drows| {
        let ctx = context(drows.device())?;
        let mut dx = Output::new(drows.device(), drows.dtype(), &shape)?;
        with_float!(drows.dtype(), T => ops::unzip_bwd(&ctx, borrow(drows)?.view::<T>()?, plan.tables(), dx.view::<T>()?)?);
        Ok(vec![Some(dx.tensor()?)])
    })
}

fn weighted(weights: Option<View<'_, Dyn>>) -> crate::Result<ZipOptions<'_>> {
    let options = ZipOptions::default();
    weights.map_or(Ok(options), |weights| Ok(options.weights(weights.typed()?)))
}

/// Adds up each token's rows of `y` `[M, H]`, times their `weights` `[.., K]` of f32 if there are
/// any. The result has the leading axes of the plan's ids.
pub fn zip(y: &Tensor, plan: &Plan, weights: Option<&Tensor>) -> Result<Tensor> {
    let y = floats("zip", "y", y)?;
    let (shape, rows) = (y.dims(), plan.rows());
    ensure!(leading(&y) == [rows], "zip: `y` has shape {shape:?}, expected [{rows}, H]");
    let weights =
        weights.map(|weights| typed("zip", "weights", weights, DType::F32)).transpose()?;
    weights.iter().try_for_each(|weights| {
        expect_same_tokens("zip", "weights", leading(weights), &plan.tokens)
    })?;
    let mut out = Output::new(y.device(), y.dtype(), [&plan.tokens, &y.dims()[1..]].concat())?;
    let ctx = context(y.device())?;
    with_float!(y.dtype(), T => read_all([weights.as_ref(), Some(&y)], |views| {
        let y = views[1].expect("it was given").typed::<T>()?;
        ops::zip(&ctx, y, plan.tables(), out.untyped().typed::<T>()?, weighted(views[0])?)
    }))?;

    let plan = plan.clone();
    let inputs = Vec::from_iter([y.clone()].into_iter().chain(weights.clone()));
    record("zip", out, &inputs, move |dout| {
        let ctx = context(y.device())?;
        let mut dy = Output::like(&y)?;
        let mut dweights =
            weights.as_ref().filter(|weights| weights.track_op()).map(Output::like).transpose()?;
        with_float!(y.dtype(), T => {
            let dout = borrow(dout)?;
            let y = borrow(&y)?;
            let mut grads = ZipGrads::new(dy.view::<T>()?);
            if let Some(dweights) = &mut dweights {
                grads = grads.dweights(dweights.view()?, y.view()?);
            }
            let dout = dout.view::<T>()?;
            read_all([weights.as_ref()], |w| ops::zip_bwd(&ctx, dout, plan.tables(), grads, weighted(w[0])?))?
        });
        Ok(vec![Some(dy.tensor()?), dweights.map(Output::tensor).transpose()?])
    })
}
