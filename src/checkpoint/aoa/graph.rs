//! The values of a program, each made of earlier ones by one plain operation. A value stands for a
//! parameter and all its optimizer entries, of which any may be absent.

use smallvec::SmallVec;

use super::fault::{Checked, fault, require};
use super::limits::{Budget, PIECES};
use crate::DType;
use crate::checkpoint::dtypes::is_castable;
use crate::shard::rect::{Dims, checked_bytes};

/// A place in the graph. The source's parameters come first, in their order.
pub(super) type ValueId = usize;

pub(super) enum Op {
    Source,
    Slice {
        axis: usize,
        start: usize,
    },
    /// Input i ends at `ends[i]`.
    Concat {
        axis: usize,
        ends: Vec<usize>,
    },
    Permute(Dims),
    Reshape,
    Cast(DType),
    /// Anything at all of inputs that do not all have a shape.
    Unknown,
}

pub(super) struct GraphValue {
    pub op: Op,
    pub inputs: SmallVec<[ValueId; 2]>,
    /// `None` if the source has only the beta powers of a parameter that it is made of.
    pub shape: Option<Dims>,
    /// `None` if the source has only optimizer entries of all that it is made of.
    pub dtype: Option<DType>,
    /// The step that made it.
    pub step: usize,
    /// An estimate, which stops a chain of doublings.
    pieces: usize,
}

pub(super) struct Graph {
    pub values: Vec<GraphValue>,
    /// The step that is running.
    pub step: usize,
    budget: Budget,
}

/// An axis of a value that draws on an axis of its inputs.
pub(super) struct Link {
    pub output: usize,
    pub input: usize,
    /// Whether the axis is carried over whole.
    pub intact: bool,
}

impl Graph {
    /// Takes the shape and the type of each of the source's parameters, where they are known.
    pub fn new(parameters: impl Iterator<Item = (Option<Dims>, Option<DType>)>) -> Self {
        let value = |(shape, dtype)| GraphValue {
            op: Op::Source,
            inputs: SmallVec::new(),
            shape,
            dtype,
            step: 0,
            pieces: 1,
        };
        let values = parameters.map(value).collect();
        Self { values, step: 0, budget: Budget::values() }
    }

    pub fn has_shape(&self, id: ValueId) -> bool {
        self.values[id].shape.is_some()
    }

    pub fn shape(&self, id: ValueId) -> &[usize] {
        self.values[id].shape.as_deref().unwrap_or_default()
    }

    pub fn len(&self, id: ValueId, axis: usize) -> Checked<usize> {
        let shape = self.shape(id);
        shape.get(axis).copied().ok_or_else(|| fault!(Shape, "{shape:?} has no axis {axis}"))
    }

    pub fn describe(&self, id: ValueId) -> String {
        match &self.values[id] {
            GraphValue { dtype: Some(dtype), shape: Some(shape), .. } => {
                format!("{dtype} {shape:?}")
            }
            GraphValue { shape: Some(shape), .. } => format!("{shape:?}"),
            _ => "of unknown shape".to_owned(),
        }
    }

    fn push(&mut self, op: Op, inputs: &[ValueId], shape: Option<Dims>) -> Checked<ValueId> {
        self.budget.spend(1)?;
        let mut dtype = inputs.iter().find_map(|&input| self.values[input].dtype);
        let mut pieces: usize = inputs.iter().map(|&input| self.values[input].pieces).sum();
        match (&op, &shape) {
            (&Op::Cast(to), _) => dtype = dtype.and(Some(to)),
            (&Op::Slice { axis, .. }, Some(shape)) => {
                pieces = pieces.div_ceil(self.shape(inputs[0])[axis] / shape[axis].max(1));
            }
            _ => {}
        }
        require!(pieces <= PIECES, Limit, "the result is made of more than {PIECES} pieces");
        if let Some(shape) = &shape {
            checked_bytes(shape, dtype.unwrap_or(DType::U8)).map_err(|e| fault!(Limit, "{e}"))?;
        }
        let inputs = SmallVec::from_slice(inputs);
        self.values.push(GraphValue { op, inputs, shape, dtype, step: self.step, pieces });
        Ok(self.values.len() - 1)
    }

    pub fn unknown(&mut self, inputs: &[ValueId]) -> Checked<ValueId> {
        self.push(Op::Unknown, inputs, None)
    }

    /// The range must lie on the axis.
    pub fn slice(
        &mut self,
        id: ValueId,
        axis: usize,
        start: usize,
        len: usize,
    ) -> Checked<ValueId> {
        let mut shape = Dims::from_slice(self.shape(id));
        if shape[axis] == len {
            // Callers loop over as many slices of an empty axis as a program asks for.
            return self.budget.spend(usize::from(len == 0)).map(|()| id);
        }
        shape[axis] = len;
        self.push(Op::Slice { axis, start }, &[id], Some(shape))
    }

    pub fn split(&mut self, id: ValueId, axis: usize, count: usize) -> Checked<Vec<ValueId>> {
        let len = self.len(id, axis)?;
        require!(
            len.is_multiple_of(count),
            Shape,
            "the length {len} of axis {axis} cannot be split into {count} equal parts"
        );
        (0..count).map(|part| self.slice(id, axis, part * (len / count), len / count)).collect()
    }

    /// Takes at least one part.
    pub fn concat(&mut self, parts: &[ValueId], axis: usize) -> Checked<ValueId> {
        self.len(parts[0], axis)?;
        if let [only] = *parts {
            return Ok(only);
        }
        let dtype = parts.iter().find_map(|&part| self.values[part].dtype);
        let mut shape = Dims::from_slice(self.shape(parts[0]));
        let mut ends = Vec::with_capacity(parts.len());
        let mut end = 0usize;
        for &part in parts {
            if let (Some(first), Some(own)) = (dtype, self.values[part].dtype) {
                require!(first == own, Dtype, "{first} and {own} cannot be joined");
            }
            let own = self.shape(part);
            require!(
                own.len() == shape.len() && (0..own.len()).all(|a| a == axis || own[a] == shape[a]),
                Shape,
                "{shape:?} and {own:?} cannot be joined on axis {axis}"
            );
            end = end.saturating_add(own[axis]);
            ends.push(end);
        }
        shape[axis] = end;
        self.push(Op::Concat { axis, ends }, parts, Some(shape))
    }

    /// Takes a permutation.
    pub fn permute(&mut self, id: ValueId, order: &[usize]) -> Checked<ValueId> {
        let shape = self.shape(id);
        require!(
            shape.len() == order.len(),
            Shape,
            "{order:?} does not order the axes of {shape:?}"
        );
        if order.is_sorted() {
            return Ok(id);
        }
        let shape = order.iter().map(|&axis| shape[axis]).collect();
        self.push(Op::Permute(Dims::from_slice(order)), &[id], Some(shape))
    }

    pub fn transpose(&mut self, id: ValueId) -> Checked<ValueId> {
        self.permute(id, &(0..self.shape(id).len()).rev().collect::<Dims>())
    }

    /// The number of elements must stay.
    pub fn reshape(&mut self, id: ValueId, shape: &[usize]) -> Checked<ValueId> {
        if self.shape(id) == shape {
            return Ok(id);
        }
        self.push(Op::Reshape, &[id], Some(Dims::from_slice(shape)))
    }

    pub fn cast(&mut self, id: ValueId, from: Option<DType>, to: DType) -> Checked<ValueId> {
        let Some(dtype) = self.values[id].dtype else { return Ok(id) };
        let from = from.unwrap_or(dtype);
        require!(from == dtype, Dtype, "the cast is from {from}, but its input is {dtype}");
        require!(
            is_castable(dtype),
            Dtype,
            "{dtype} cannot be cast; if it is a quantised weight, `--dequantize` makes floats of it"
        );
        if dtype == to {
            return Ok(id);
        }
        self.push(Op::Cast(to), &[id], self.values[id].shape.clone())
    }

    pub fn stack(&mut self, members: &[ValueId], axis: usize) -> Checked<ValueId> {
        let mut shape = Dims::from_slice(self.shape(members[0]));
        require!(axis <= shape.len(), Shape, "a stack of {shape:?} has no axis {axis}");
        for own in members.iter().map(|&member| self.shape(member)) {
            require!(own == &shape[..], Shape, "{shape:?} and {own:?} cannot be stacked");
        }
        shape.insert(axis, 1);
        let layers = members.iter().map(|&member| self.reshape(member, &shape));
        let layers = layers.collect::<Checked<Vec<_>>>()?;
        self.concat(&layers, axis)
    }

    /// The index must lie on the axis.
    pub fn member(&mut self, stack: ValueId, axis: usize, index: usize) -> Checked<ValueId> {
        let layer = self.slice(stack, axis, index, 1)?;
        let mut shape = Dims::from_slice(self.shape(stack));
        shape.remove(axis);
        self.reshape(layer, &shape)
    }

    pub fn links(&self, id: ValueId) -> SmallVec<[Link; 4]> {
        let value = &self.values[id];
        let axes = 0..self.shape(id).len();
        let link = |output, input, intact| Link { output, input, intact };
        match &value.op {
            Op::Source | Op::Unknown => SmallVec::new(),
            Op::Cast(_) => axes.map(|a| link(a, a, true)).collect(),
            Op::Slice { axis, .. } | Op::Concat { axis, .. } => {
                axes.map(|a| link(a, a, a != *axis)).collect()
            }
            Op::Permute(order) => axes.map(|a| link(a, order[a], true)).collect(),
            Op::Reshape => {
                // An axis spans from the product of the lengths before it to the product with its own.
                let span = |id: ValueId, axis: usize| {
                    let lengths = self.shape(id).iter().map(|&len| len.max(1));
                    [axis, axis + 1].map(|end| lengths.clone().take(end).product::<usize>())
                };
                let from = value.inputs[0];
                let pairs = axes.flat_map(|a| (0..self.shape(from).len()).map(move |b| (a, b)));
                let overlap = |(output, input)| {
                    let (a, b) = (span(id, output), span(from, input));
                    (a[0].max(b[0]) < a[1].min(b[1])).then(|| link(output, input, a == b))
                };
                pairs.filter_map(overlap).collect()
            }
        }
    }
}
