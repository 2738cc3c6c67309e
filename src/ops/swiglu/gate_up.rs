//! The gate and up halves of SwiGLU's input, side by side or apart.

use crate::device::Op;
use crate::error::ensure;
use crate::{Dyn, Matrix, Result, View, ViewMut};

/// The gate and up: one `[M, 2I]` matrix or view with the gate first, or a pair of `[M, I]` ones.
#[derive(Clone, Copy, Debug)]
pub struct GateUp<'a, T> {
    first: View<'a, T>,
    up: Option<View<'a, T>>,
}

/// A [`GateUp`] that may be written to.
#[derive(Debug)]
pub struct GateUpMut<'a, T> {
    first: ViewMut<'a, T>,
    up: Option<ViewMut<'a, T>>,
}

impl<'a, T> GateUp<'a, T> {
    /// The gate and up, checked to have one shape and to be in the context's memory. Without a
    /// gate, both are the one input.
    pub(super) fn split(
        self,
        op: Op<'_>,
        argument: &str,
        is_gated: bool,
    ) -> Result<[View<'a, Dyn>; 2]> {
        let first = self.first.erase();
        let cols = self.first.cols();
        op.expect_here(argument, first)?;
        if !is_gated {
            return Ok([first; 2]);
        }
        if let Some(up) = self.up {
            op.expect(format_args!("{argument}.1"), up, first.shape())?;
            return Ok([first, up.erase()]);
        }
        ensure!(
            cols.is_multiple_of(2),
            "{op}: `{argument}` has {cols} columns, expected an even number"
        );
        Ok([first.slice_cols(..cols / 2)?, first.slice_cols(cols / 2..)?])
    }
}

/// A checked [`GateUpMut`].
pub(super) struct Halves<'a> {
    pub gate: ViewMut<'a, Dyn>,
    /// There if the activation is gated.
    pub up: Option<ViewMut<'a, Dyn>>,
}

impl<'a, T> GateUpMut<'a, T> {
    /// Like [`GateUp::split`].
    pub(super) fn split(self, op: Op<'_>, argument: &str, is_gated: bool) -> Result<Halves<'a>> {
        let readable = GateUp { first: self.first.view(), up: self.up.as_ref().map(ViewMut::view) };
        let inner = readable.split(op, argument, is_gated)?[0].cols();
        let (gate, rest) = self.first.erase().split_cols(inner)?;
        Ok(Halves { gate, up: is_gated.then(|| self.up.map_or(rest, ViewMut::erase)) })
    }
}

macro_rules! conversions {
    ($GateUp:ident, $View:ident, [$($fused:ty),*]) => {
        $(impl<'a, T> From<$fused> for $GateUp<'a, T> {
            fn from(fused: $fused) -> Self {
                Self { first: $View::from(fused), up: None }
            }
        })*

        impl<'a, T, G: Into<$View<'a, T>>, U: Into<$View<'a, T>>> From<(G, U)> for $GateUp<'a, T> {
            fn from((gate, up): (G, U)) -> Self {
                Self { first: gate.into(), up: Some(up.into()) }
            }
        }
    };
}

conversions!(GateUp, View, [View<'a, T>, &'a ViewMut<'_, T>, &'a Matrix<T>]);
conversions!(GateUpMut, ViewMut, [ViewMut<'a, T>, &'a mut ViewMut<'_, T>, &'a mut Matrix<T>]);
