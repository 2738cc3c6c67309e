//! The outputs of every op that quantises a matrix, and their checks.

use crate::device::Op;
use crate::error::ensure;
use crate::ops::Plan;
use crate::tensor::Arrangement;
use crate::{Dyn, QuantizedViewMut, Result, Scheme};

/// The quantised forms to be made of one input. There is at least one, and both have one type.
pub(in crate::ops) struct QuantizeOutputs<'a> {
    pub untransposed: Option<QuantizedViewMut<'a, Dyn>>,
    pub transposed: Option<QuantizedViewMut<'a, Dyn>>,
}

impl<'a> QuantizeOutputs<'a> {
    pub fn one(out: QuantizedViewMut<'a, Dyn>, transposed: bool) -> Self {
        if transposed {
            Self { untransposed: None, transposed: Some(out) }
        } else {
            Self { untransposed: Some(out), transposed: None }
        }
    }

    /// The forms that there are, each with whether it is the transposed one.
    pub fn iter(&self) -> impl Iterator<Item = (&QuantizedViewMut<'a, Dyn>, bool)> {
        let outputs = [(&self.untransposed, false), (&self.transposed, true)];
        outputs.into_iter().filter_map(|(output, transposed)| Some((output.as_ref()?, transposed)))
    }

    pub fn bytes(&self) -> usize {
        self.iter().map(|(output, _)| output.view().bytes()).sum()
    }

    pub fn is_grouped(&self) -> bool {
        self.iter().any(|(output, _)| output.scheme.arrangement == Arrangement::Groups)
    }

    /// The one form, if it is a single matrix, as it is, in blocks along its rows.
    pub fn in_row_blocks(&mut self) -> Option<QuantizedViewMut<'_, Dyn>> {
        let output = self.untransposed.as_mut().filter(|_| self.transposed.is_none())?;
        (output.scheme.block().shape()[0] == 1 && output.scheme.members() == 1)
            .then(|| output.view_mut())
    }

    /// The forms of one matrix of a stack.
    pub fn member(&mut self, index: usize) -> Result<QuantizeOutputs<'_>> {
        let [untransposed, transposed] =
            [&mut self.untransposed, &mut self.transposed].map(|output| {
                let output = output.as_mut().map(QuantizedViewMut::view_mut);
                output
                    .map(|output| {
                        if output.scheme.members() == 1 { Ok(output) } else { output.member(index) }
                    })
                    .transpose()
            });
        Ok(QuantizeOutputs { untransposed: untransposed?, transposed: transposed? })
    }

    /// Checks the forms against an input of `count` matrices of `shape`. Then zeroes the padding of
    /// codes and scales, and leaves it out of the codes' views.
    pub fn prepare(
        self,
        op: Op<'_>,
        shape: [usize; 2],
        count: usize,
        stop_at: Option<&Plan>,
        pad_to_8: bool,
    ) -> Result<Self> {
        Plan::row_limit(stop_at, op)?;
        ensure!(stop_at.is_none() || count == 1, "{op}: a stack cannot stop at a plan");
        let stored = |transposed: bool| if transposed { [shape[1], shape[0]] } else { shape };
        for (output, transposed) in self.iter() {
            let name =
                if transposed && self.untransposed.is_some() { "out_transposed" } else { "out" };
            let [rows, cols] = stored(transposed);
            let members = output.scheme.members();
            ensure!(
                members == count,
                "{op}: there are {count} matrices, but `{name}` is a stack of {members}"
            );
            let cols = match count {
                0 => output.codes.cols(),
                _ => cols.next_multiple_of(if pad_to_8 { 8 } else { 1 }),
            };
            op.expect(name, output.codes.view(), [rows.saturating_mul(count), cols])?;
            if output.scheme.arrangement == Arrangement::Groups {
                ensure!(
                    transposed && !pad_to_8,
                    "{op}: `{name}` is grouped, so it must be transposed and not padded"
                );
                let alignment = stop_at.map(Plan::alignment);
                ensure!(
                    alignment.is_some(),
                    "{op}: `{name}` is grouped, so it needs a plan in `stop_at`"
                );
                let alignment = alignment.unwrap_or_default();
                ensure!(
                    alignment.is_multiple_of(128),
                    "{op}: the plan has an alignment of {alignment}, but groups need a multiple of 128"
                );
            }
        }

        let clear = |output: Option<QuantizedViewMut<'a, Dyn>>, transposed: bool| -> Result<_> {
            let Some(mut output) = output else { return Ok(None) };
            let cols = stored(transposed)[1].min(output.codes.cols());
            output.clear_unused_scales(op.context(), cols)?;
            let (codes, padding) = output.codes.split_cols(cols)?;
            op.context().fill(padding, 0)?;
            Ok(Some(QuantizedViewMut { codes, ..output }))
        };
        Ok(Self {
            untransposed: clear(self.untransposed, false)?,
            transposed: clear(self.transposed, true)?,
        })
    }
}

/// Checks that each row of a matrix is quantised by itself, so that rows can be moved.
pub(in crate::ops) fn expect_row_blocks(op: Op<'_>, argument: &str, scheme: Scheme) -> Result<()> {
    let block = scheme.block();
    ensure!(block.shape()[0] == 1, "{op}: `{argument}` has {block} blocks, expected 1x128 or 1x32");
    ensure!(
        scheme.arrangement == Arrangement::Single,
        "{op}: `{argument}` is a stack or grouped, expected one matrix"
    );
    Ok(())
}
