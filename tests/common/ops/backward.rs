//! The gradients of the dispatch ops and of SwiGLU, on a device and by the reference.

use fused_moe::DType::{self, F32};
use fused_moe::ops::{self, SwigluGrads, ZipGrads, ZipOptions};

use super::{Array, Gated, Ops, Outcome, Reference, Routing};
use crate::common::{Placed, Stage, typed};
use crate::reference::{dispatch, swiglu};

/// Which results to ask of `swiglu_bwd` besides `dx`.
#[derive(Clone, Copy, Debug)]
pub enum Outputs {
    Apart { dweights: bool, y: bool },
    InPlace { dweights: bool },
}

impl Outputs {
    pub const ALL: Self = Self::Apart { dweights: true, y: true };
}

/// A result that was not asked for comes back dirty.
pub struct SwigluResults {
    pub dx: Array,
    pub dweights: Array,
    pub y: Array,
}

pub trait Backward {
    fn unzip_bwd(&mut self, dout: &Array, routing: &Routing, to: DType) -> Outcome<Array>;
    /// `dy`, in the type and shape of `y`, and `dweights`, which stays dirty unless it is wanted.
    fn zip_bwd(
        &mut self,
        dout: &Array,
        y: &Array,
        routing: &Routing,
        weights: Option<&Array>,
        wants_dweights: bool,
    ) -> Outcome<[Array; 2]>;
    /// The reference gives every result, apart and in f32.
    fn swiglu_bwd(
        &mut self,
        input: Gated<'_>,
        dy: &Array,
        outputs: Outputs,
    ) -> Outcome<SwigluResults>;
}

impl Backward for Stage<'_> {
    fn unzip_bwd(&mut self, dout: &Array, routing: &Routing, to: DType) -> Outcome<Array> {
        let mut dx = self.named("dx").output(to, [routing.ids.rows(), dout.cols])?;
        let dout = self.named("dout").input(dout)?;
        let plan = self.make_plan(routing)?;
        self.call(|ctx| {
            typed!(float Out = dout.dtype, float X = to => {
                ops::unzip_bwd(ctx, dout.view::<Out>(), &plan, dx.view_mut::<X>())
            })
        })?;
        dx.read()
    }

    fn zip_bwd(
        &mut self,
        dout: &Array,
        y: &Array,
        routing: &Routing,
        weights: Option<&Array>,
        wants_dweights: bool,
    ) -> Outcome<[Array; 2]> {
        let mut dy = self.named("dy").output(y.dtype, y.shape())?;
        let mut dweights =
            self.named_if(wants_dweights, "dweights").output(F32, routing.ids.shape())?;
        let dout = self.named("dout").input(dout)?;
        let y = self.named_if(wants_dweights, "y").input(y)?;
        let plan = self.make_plan(routing)?;
        let weights = self.optional_input("weights", weights)?;
        let options =
            weights.iter().map(Placed::view).fold(Default::default(), ZipOptions::weights);
        self.call(|ctx| {
            typed!(float Out = dout.dtype, float Y = y.dtype => {
                let mut grads = ZipGrads::new(dy.view_mut::<Y>());
                if wants_dweights {
                    grads = grads.dweights(dweights.view_mut(), y.view());
                }
                ops::zip_bwd(ctx, dout.view::<Out>(), &plan, grads, options)
            })
        })?;
        Ok([dy.read()?, dweights.read()?])
    }

    fn swiglu_bwd(
        &mut self,
        input: Gated<'_>,
        dy: &Array,
        outputs: Outputs,
    ) -> Outcome<SwigluResults> {
        let dtype = dy.dtype;
        let options = self.swiglu_options(input)?;
        let mut dweights = self.named("dweights").output(F32, [dy.rows(), 1])?;
        let (mut dx, mut y);
        match outputs {
            Outputs::Apart { dweights: wants_dweights, y: wants_y } => {
                let dirty =
                    self.draw(dtype, input.x.shape(), |_, dtype, shape| Array::dirty(dtype, shape));
                dx = self.gate_up("dx", &dirty, Self::in_place)?;
                y = self.named("y").output(dtype, dy.shape())?;
                let x = self.gate_up("x", input.x, Self::input)?;
                let dy = self.named("dy").input(dy)?;
                self.call(|ctx| {
                    typed!(float T = dtype => {
                        let mut grads = SwigluGrads::new(dx.view_mut::<T>());
                        if wants_dweights {
                            grads = grads.dweights(dweights.view_mut());
                        }
                        if wants_y {
                            grads = grads.y(y.view_mut());
                        }
                        ops::swiglu_bwd(ctx, x.view(), dy.view(), grads, options.get())
                    })
                })?;
            }
            Outputs::InPlace { dweights: wanted } => {
                dx = self.gate_up("x", input.x, Self::in_place)?;
                y = self.named("dy").in_place(dy)?;
                self.call(|ctx| typed!(float T = dtype => {
                    let dweights = wanted.then(|| dweights.view_mut());
                    ops::swiglu_bwd_in_place(ctx, dx.view_mut::<T>(), y.view_mut(), dweights, options.get())
                }))?;
            }
        }
        Ok(SwigluResults { dx: dx.read()?, dweights: dweights.read()?, y: y.read()? })
    }
}

impl Backward for Reference {
    fn unzip_bwd(&mut self, dout: &Array, routing: &Routing, to: DType) -> Outcome<Array> {
        self.zip(dout, routing, None, to)
    }

    fn zip_bwd(
        &mut self,
        dout: &Array,
        y: &Array,
        routing: &Routing,
        weights: Option<&Array>,
        wants_dweights: bool,
    ) -> Outcome<[Array; 2]> {
        let (dout, slot_row) = (dout.floats(), routing.tables().slot_row);
        let (weights, rows) = (weights.map(Array::floats), routing.rows().min(y.rows()));
        let dy = dispatch::zip_dy(&dout, y.cols, &slot_row, weights.as_deref(), rows);
        let dweights = match wants_dweights {
            true => dispatch::zip_dweights(&dout, &y.floats(), &slot_row),
            false => Vec::new(),
        };
        Ok([
            Array::of_floats(y.dtype, y.cols, &dy).resized(y.rows()),
            Array::of_floats(F32, routing.ids.cols, &dweights).resized(dout.len()),
        ])
    }

    fn swiglu_bwd(&mut self, input: Gated<'_>, dy: &Array, _: Outputs) -> Outcome<SwigluResults> {
        let (x, dy, rows) = (input.x.floats(), dy.floats(), dy.rows());
        let weights = input.weights.map_or(vec![1.0; rows], |weights| weights.floats().concat());
        let limit = input.clamp.unwrap_or(f32::INFINITY);
        let (dx, dweights): (Vec<_>, Vec<_>) = (0..rows.min(input.stop_at.unwrap_or(rows)))
            .map(|r| swiglu::swiglu_bwd(&x[r], &dy[r], weights[r], limit))
            .map(|(dx, dweight)| (dx, vec![dweight]))
            .unzip();
        Ok(SwigluResults {
            dx: Array::of_floats(F32, input.x.cols, &dx).resized(rows),
            dweights: Array::of_floats(F32, 1, &dweights).resized(rows),
            y: self.swiglu(input, F32)?,
        })
    }
}
