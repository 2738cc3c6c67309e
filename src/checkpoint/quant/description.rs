//! How one quantised weight is stored, and whether some tensors fit that.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Code, Role, Storage};
use crate::DType;

use crate::shard::rect::{Dims, Rect, block_per_axis, checked_bytes};

/// As a span: all of the axis, however it is cut.
pub(crate) const WHOLE: usize = 0;
/// The longest side of a block that a configuration may give.
pub(super) const MAX_BLOCK: usize = 4096;
/// gpt-oss gives the bytes of each group an axis of their own.
const GROUP_BYTES: usize = 16;

/// What recognition knows of a tensor.
#[derive(Clone, Copy)]
pub(crate) struct Spec<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    /// For FP8 codes: the block that this crate's own files give.
    pub block: Option<[usize; 2]>,
}

pub(crate) type Specs<'a> = BTreeMap<&'a str, Spec<'a>>;

/// A weight is `(code - zero point) * scale`, and each of those is a grid that is laid over it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Description {
    pub storage: Storage,
    /// The weight's, with its axes in the order of the parts'.
    pub shape: Dims,
    /// Whether the weight has the last two of those axes swapped.
    pub transposed: bool,
    /// For each part, how many elements of the weight one of its own covers on each axis.
    pub spans: BTreeMap<Role, Dims>,
}

/// The shape of a part with this span.
pub(super) fn grid(shape: &[usize], span: &[usize]) -> Dims {
    let cells = |(&len, &span): (&usize, _)| if span == WHOLE { 1 } else { len.div_ceil(span) };
    shape.iter().zip(span).map(cells).collect()
}

/// Equal for any two spans that cover an axis in the same way.
pub(super) fn covered(len: usize, span: usize) -> usize {
    if span == WHOLE { len } else { span.min(len) }
}

/// The order of axes that swaps the last two.
pub(super) fn swapped(axes: usize) -> Dims {
    (0..axes - 2).chain([axes - 1, axes - 2]).collect()
}

impl Description {
    /// The weight `key` as `storage` is published, with a scale for each `block` of its matrices. It
    /// has the optional parts that are among `tensors`. `stated` is what its part [`Role::Shape`] holds.
    pub(super) fn published(
        storage: Storage,
        block: [usize; 2],
        key: &str,
        tensors: &Specs<'_>,
        stated: Option<&Dims>,
    ) -> Result<Self, String> {
        let part = |role| tensors.get(&*storage.key(key, role)?);
        let packing = storage.code().packing();
        let mut shape = Dims::from_slice(part(Role::Codes).map_or(&[], |codes| codes.shape));
        if let (Storage::GptOssMxfp4, [.., groups, GROUP_BYTES]) = (storage, &mut shape[..]) {
            *groups = groups.saturating_mul(GROUP_BYTES);
            shape.pop();
        }
        let axes = shape.len();
        if axes < 2 {
            return Err("its codes are not a matrix".into());
        }
        shape[axes - 1] = shape[axes - 1].saturating_mul(packing);
        if part(Role::Shape).is_some() {
            shape = stated.cloned().ok_or("its shape cannot be read")?;
        }
        // A single number may also serve a whole stack.
        let span = |role, block: [usize; 2]| match part(role) {
            Some(part) if block == [WHOLE; 2] && part.shape.iter().all(|&len| len == 1) => {
                Dims::from_elem(WHOLE, axes)
            }
            _ => block_per_axis(block, axes),
        };
        let mut spans = BTreeMap::from([
            (Role::Codes, block_per_axis([1, packing], axes)),
            (Role::Scales, span(Role::Scales, block)),
        ]);
        if storage.key(key, Role::GlobalScale).is_some() {
            spans.insert(Role::GlobalScale, span(Role::GlobalScale, [WHOLE; 2]));
        }
        for (role, span) in [
            (Role::Zeros, block_per_axis([packing, block[1]], axes)),
            (Role::InputScale, span(Role::InputScale, [WHOLE; 2])),
            (Role::Shape, Dims::from_elem(WHOLE, axes)),
        ] {
            spans.extend(part(role).map(|_| (role, span)));
        }
        let description = Self { storage, shape, transposed: storage.transposes(key), spans };
        description.fit(key, tensors).map(|()| description)
    }

    /// Checks the numbers, which may come from a file, and that `tensors` has each part of `key`.
    pub(super) fn fit(&self, key: &str, tensors: &Specs<'_>) -> Result<(), String> {
        self.check()?;
        for &role in self.spans.keys() {
            let name = self.storage.key(key, role).ok_or("it has a part that its layout lacks")?;
            let Spec { dtype, shape, .. } =
                *tensors.get(&*name).ok_or_else(|| format!("there is no {name:?}"))?;
            let wanted = self.stored_shape(role);
            // Last axes of length 1 may be left out.
            let is_short = |rest: &[usize]| rest.iter().all(|&len| len == 1);
            if !self.storage.takes(role, dtype) {
                return Err(format!("{name:?} is {dtype}"));
            } else if !wanted.strip_prefix(shape).is_some_and(is_short) {
                return Err(format!("{name:?} is {dtype} {shape:?}, expected {dtype} {wanted:?}"));
            }
        }
        Ok(())
    }

    /// Whether a kernel can read it a matrix at a time.
    pub(super) fn check(&self) -> Result<(), &'static str> {
        let axes = self.shape.len();
        let is_complete = axes >= 2
            && checked_bytes(&self.shape, DType::F32).is_ok()
            && self.spans.values().all(|span| span.len() == axes)
            && [Role::Codes, Role::Scales].iter().all(|role| self.spans.contains_key(role));
        if !is_complete {
            return Err("it lacks parts or axes");
        }
        let is_plain = |span: &Dims| {
            let mut leading = self.shape.iter().zip(span).take(axes - 2);
            leading.all(|(&len, &span)| span == 1 || covered(len, span) == len)
        };
        let packing = self.storage.code().packing();
        let packed = |role| {
            let mut span = match role {
                Role::Codes => Dims::from_elem(1, axes),
                _ => self.spans[&Role::Scales].clone(),
            };
            let unpacked = std::mem::replace(&mut span[axes - 2 + self.packed_axis(role)], packing);
            unpacked == 1 && span == self.spans[&role]
        };
        let has_zeros = self.spans.contains_key(&Role::Zeros);
        match self.spans.values().all(is_plain)
            && packed(Role::Codes)
            && (!has_zeros || packed(Role::Zeros))
        {
            true => Ok(()),
            false => Err("its blocks are not in the last two axes"),
        }
    }

    /// For the codes or the zero points: 0 if they are packed along a matrix's rows, and else 1.
    pub fn packed_axis(&self, role: Role) -> usize {
        let unpacked = if role == Role::Codes { 1 } else { self.block(Role::Scales)[0] };
        usize::from(self.block(role)[0] == unpacked)
    }

    /// A part's span on the last two axes.
    pub fn block(&self, role: Role) -> [usize; 2] {
        *self.spans[&role].last_chunk().expect("a weight has two axes")
    }

    /// The block, if a manifest's `block` can state it.
    pub fn fp8_block(&self) -> Option<[usize; 2]> {
        self.fixed_block().filter(|_| self.storage == Storage::Fp8ScaleInv)
    }

    /// The block, if a configuration's `weight_block_size` can state it.
    pub fn fixed_block(&self) -> Option<[usize; 2]> {
        let block = self.block(Role::Scales);
        let is_fixed = self.storage.code() == Code::Fp8
            && block.iter().all(|side| (1..=MAX_BLOCK).contains(side))
            && self.spans[&Role::Scales] == block_per_axis(block, self.shape.len());
        is_fixed.then_some(block)
    }

    /// Whether its scales are one for each matrix, and not a grid that happens to have one block.
    pub(super) fn is_per_matrix(&self) -> bool {
        let covers = |(&len, &span): (&usize, &usize)| covered(len, span) == len;
        self.block(Role::Scales).contains(&WHOLE)
            && self.shape.iter().zip(&self.spans[&Role::Scales]).all(covers)
    }

    /// Whether the same parts have the same values under both.
    pub fn means(&self, other: &Self) -> bool {
        let meaning = |of: &Self| {
            let span = |role| {
                let covers = of.shape.iter().zip(&of.spans[&role]);
                (role, Dims::from_iter(covers.map(|(&len, &span)| covered(len, span))))
            };
            let spans = Vec::from_iter(of.value_roles().map(span));
            (of.storage.code(), of.storage.divides(), of.shape.clone(), of.transposed, spans)
        };
        self == other || meaning(self) == meaning(other)
    }

    /// The parts that the values depend on.
    pub fn value_roles(&self) -> impl Iterator<Item = Role> {
        self.spans.keys().copied().filter(|&role| role <= Role::GlobalScale)
    }

    /// Each part of the weight that has this key, and its own key.
    pub fn keys(&self, weight: &str) -> impl Iterator<Item = (Role, String)> {
        self.spans.keys().filter_map(move |&role| Some((role, self.storage.key(weight, role)?)))
    }

    /// Turns numbers for the parts' axes into those for the weight's, and back.
    pub fn turned(&self, numbers: &[usize]) -> Dims {
        let mut numbers = Dims::from_slice(numbers);
        if self.transposed {
            numbers.swap(self.shape.len() - 2, self.shape.len() - 1);
        }
        numbers
    }

    /// A part's shape in a file.
    pub(super) fn stored_shape(&self, role: Role) -> Dims {
        let last = self.shape.len() - 1;
        let mut shape = grid(&self.shape, &self.spans[&role]);
        if role == Role::Shape {
            shape = Dims::from_elem(self.shape.len(), 1);
        } else if self.has_group_axis(role) {
            shape[last] /= GROUP_BYTES;
            shape.push(GROUP_BYTES);
        }
        shape
    }

    fn has_group_axis(&self, role: Role) -> bool {
        (self.storage, role) == (Storage::GptOssMxfp4, Role::Codes)
            && self.packed_axis(role) == 1
            && self.shape[self.shape.len() - 1].is_multiple_of(2 * GROUP_BYTES)
    }

    /// The box of a part's grid that some elements need.
    pub fn cells(&self, role: Role, rect: &Rect) -> Rect {
        let cells = |(axis, &span): (usize, &usize)| match span {
            WHOLE => 0..1,
            _ => rect.offset[axis] / span..rect.range(axis).end.div_ceil(span),
        };
        self.spans[&role].iter().enumerate().map(cells).collect()
    }

    /// The box of a stored part of this `shape` that goes with a box of the weight.
    pub fn stored_cells(&self, role: Role, shape: &[usize], rect: &Rect) -> Rect {
        if role == Role::Shape {
            return Rect::whole(shape);
        }
        let cells =
            self.cells(role, &Rect::new(&self.turned(&rect.offset), &self.turned(&rect.shape)));
        let mut ranges = Vec::from_iter((0..cells.axes()).map(|axis| cells.range(axis)));
        if self.has_group_axis(role)
            && let Some(bytes) = ranges.pop()
        {
            ranges.push(bytes.start / GROUP_BYTES..bytes.end.div_ceil(GROUP_BYTES));
            ranges.push(0..GROUP_BYTES);
        }
        ranges.into_iter().take(shape.len()).collect()
    }

    /// On the weight's last two axes, the least length that holds whole blocks and whole words.
    pub fn unit(&self) -> [usize; 2] {
        let mut unit = self.block(Role::Scales).map(|side| side.max(1));
        for role in
            [Role::Codes, Role::Zeros].into_iter().filter(|role| self.spans.contains_key(role))
        {
            let side = &mut unit[self.packed_axis(role)];
            let packing = self.storage.code().packing();
            *side = side.saturating_mul(packing >> side.trailing_zeros().min(packing.ilog2()));
        }
        if self.transposed { [unit[1], unit[0]] } else { unit }
    }
}

/// Such as `int4 [64, 96] in 1x32 with zero points`.
impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = self.turned(&self.shape);
        let span = self.turned(&self.spans[&Role::Scales]);
        let side = |axis: usize| if span[axis] == WHOLE { shape[axis] } else { span[axis] };
        let [rows, cols] = [2, 1].map(|from_end| side(shape.len() - from_end));
        write!(f, "{} {shape:?} in {rows}x{cols}", self.storage.code().name())?;
        f.write_str(if self.spans.contains_key(&Role::Zeros) { " with zero points" } else { "" })
    }
}
