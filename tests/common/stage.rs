//! Puts an op's operands on a device, in awkward places and between guard bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::bail;
use fastrand::Rng;
use fused_moe::{Context, DType, Element, Error, Matrix, View, ViewMut};

use super::probe::{Notes, Probe, Purpose, fill_gaussian};
use super::{Array, Outcome};

/// Evaluates an expression with each name standing for the type that its `DType` names.
///
/// `typed!(float X = x.dtype, float Out = dtype => ops::f::<X, Out>(..))`, or `fp8`, or `index`.
macro_rules! typed {
    ($kind:ident $T:ident = $dtype:expr, $($rest:tt)+) => {
        typed!($kind $T = $dtype => typed!($($rest)+))
    };
    (float $T:ident = $dtype:expr => $body:expr) => {
        typed!([F32 f32, BF16 fused_moe::bf16] $T = $dtype => $body)
    };
    (fp8 $T:ident = $dtype:expr => $body:expr) => {
        typed!([F8E4M3 fused_moe::F8E4M3, F8E5M2 fused_moe::F8E5M2] $T = $dtype => $body)
    };
    (index $T:ident = $dtype:expr => $body:expr) => {
        typed!([I32 i32, I64 i64] $T = $dtype => $body)
    };
    ([$($variant:ident $type:ty),+] $T:ident = $dtype:expr => $body:expr) => {
        match $dtype {
            $(fused_moe::DType::$variant => {
                type $T = $type;
                $body
            })+
            other => panic!("unexpected type {other}"),
        }
    };
}
pub(crate) use typed;

/// How operands lie in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    /// Without gaps. On CUDA the allocation ends with the matrix, so a checker sees any overrun.
    Tight,
    /// With gaps that keep 16-byte alignment and differ between operands.
    Strided,
    /// Every operand starts off a 16-byte boundary, and its rows are an odd distance apart.
    Skewed,
    /// Any of these, or only an odd start or stride, for each operand anew.
    Mixed,
}

impl Placement {
    pub const ALL: [Self; 4] = [Self::Tight, Self::Strided, Self::Skewed, Self::Mixed];
}

/// Places the operands of one case, and is its source of random data.
pub struct Stage<'a> {
    pub ctx: &'a Context,
    pub rng: Rng,
    /// If this is a list, faults are expected: they are added to it, and the op's output is read.
    pub faults: Option<Vec<Error>>,
    pub probe: Option<Probe<'a>>,
    pub notes: Notes,
    pub(super) placement: Placement,
}

/// Around inputs: huge as f32 and bf16, NaN as e4m3, and out of range as an index.
const POISON: u8 = 0x7F;
/// Around outputs. It differs from [`POISON`], so a copy that overruns both shows.
const GUARD: u8 = 0xA5;

impl<'a> Stage<'a> {
    pub fn new(ctx: &'a Context, placement: Placement, seed: u64) -> Self {
        let rng = Rng::with_seed(seed);
        Self { ctx, rng, faults: None, probe: None, notes: Notes::default(), placement }
    }

    pub fn tight(ctx: &'a Context) -> Self {
        Self::new(ctx, Placement::Tight, 1)
    }

    /// Waits for an op, so that a fault shows in the same way on every device.
    pub fn settle(&mut self, result: fused_moe::Result<()>) -> Outcome {
        let Err(error) = result.and_then(|()| self.ctx.wait()) else { return Ok(()) };
        let Some(faults) = &mut self.faults else { bail!(error) };
        faults.push(error);
        Ok(self.ctx.clear_fault()?)
    }

    pub fn input(&mut self, array: &Array) -> Outcome<Placed> {
        self.place(array, POISON)
    }

    /// An operand that is read and written.
    pub fn in_place(&mut self, array: &Array) -> Outcome<Placed> {
        self.place(array, GUARD)
    }

    /// A dirty output.
    pub fn output(&mut self, dtype: DType, shape: [usize; 2]) -> Outcome<Placed> {
        if self.probe.is_none() {
            return self.in_place(&Array::dirty(dtype, shape));
        }
        let (ctx, shape) = self.next_operand(shape);
        self.watched(Placed::zeros(ctx, dtype, shape)?)
    }

    /// An operand that may be left out.
    pub fn optional_input(&mut self, name: &str, array: Option<&Array>) -> Outcome<Option<Placed>> {
        array.map(|array| self.named(name).input(array)).transpose()
    }

    fn place_for_probe(&mut self, array: &Array) -> Outcome<Placed> {
        let (ctx, shape) = self.next_operand(array.shape());
        if shape == array.shape() && !array.is_blank() {
            return self.watched(Stage::tight(ctx).in_place(array)?);
        }
        let mut placed = Placed::zeros(ctx, array.dtype, shape)?;
        if self.fills_blanks() && matches!(array.dtype, DType::F32 | DType::BF16) {
            typed!(float T = array.dtype => fill_gaussian(ctx, placed.view_mut::<T>()))?;
        }
        self.watched(placed)
    }

    pub(super) fn fills_blanks(&self) -> bool {
        !matches!(self.purpose(), Some(Purpose::Traffic))
    }

    /// Makes it an operand of a probe, which reads no results.
    pub(super) fn watched(&self, mut placed: Placed) -> Outcome<Placed> {
        placed.is_probed = true;
        if let Some(Purpose::Arguments(_)) = self.purpose() {
            let before = placed.memory.to_vec(&placed.ctx)?;
            placed.witness = Some((before, self.notes.written.clone()));
        }
        Ok(placed)
    }

    fn place(&mut self, array: &Array, guard: u8) -> Outcome<Placed> {
        if self.probe.is_some() {
            return self.place_for_probe(array);
        }
        let aligned = 16 * self.rng.usize(1..3);
        let odd = 1 + 2 * self.rng.usize(..2);
        let [offset, gap] = match self.placement {
            Placement::Tight => [0, 0],
            Placement::Strided => [aligned, aligned],
            Placement::Skewed => [odd, odd + array.cols % 2],
            Placement::Mixed => [(); 2].map(|()| [0, 0, aligned, odd, 2, 4][self.rng.usize(..6)]),
        };
        let margin = if self.placement == Placement::Tight && self.ctx.is_cuda() { 0 } else { 64 };
        let size = array.dtype.size();
        let start = margin + offset * size;
        let stride = (array.cols + gap) * size;
        let mut bytes = vec![guard; start + array.rows() * stride + margin];
        for (r, row) in array.bits.iter().enumerate() {
            for (element, bits) in bytes[start + r * stride..].chunks_exact_mut(size).zip(row) {
                element.copy_from_slice(&bits.to_le_bytes()[..size]);
            }
        }
        Ok(Placed {
            ctx: self.ctx.clone(),
            memory: Matrix::from_slice(self.ctx, &bytes, [1, bytes.len()])?,
            dtype: array.dtype,
            shape: array.shape(),
            start,
            stride,
            guard,
            is_probed: false,
            witness: None,
        })
    }
}

/// A matrix somewhere inside an allocation.
pub struct Placed {
    ctx: Context,
    memory: Matrix<u8>,
    pub dtype: DType,
    pub shape: [usize; 2],
    /// In bytes, like `stride`.
    start: usize,
    stride: usize,
    guard: u8,
    pub(super) is_probed: bool,
    /// Its bytes before the call, and a flag that dropping it raises if they have changed.
    witness: Option<(Vec<u8>, Arc<AtomicBool>)>,
}

impl Drop for Placed {
    fn drop(&mut self) {
        if let Some((before, written)) = &self.witness {
            let is_intact = self.memory.to_vec(&self.ctx).is_ok_and(|now| now == *before);
            written.fetch_or(!is_intact, Ordering::Relaxed);
        }
    }
}

/// Narrows a view of the whole allocation down to the matrix.
macro_rules! narrow {
    ($placed:expr, $view:ident) => {{
        let &Placed { dtype, shape: [rows, cols], start, stride, .. } = &*$placed;
        ($placed.memory.$view().slice_cols(start..start + rows * stride))
            .and_then(|bytes| bytes.reshape([rows, stride])?.reinterpret_as(dtype))
            .and_then(|view| view.slice_cols(..cols)?.typed())
            .unwrap()
    }};
}

impl Placed {
    /// Laid out as a [`Matrix`] is.
    pub(super) fn zeros(ctx: &Context, dtype: DType, shape: [usize; 2]) -> Outcome<Self> {
        let stride = shape[1] * dtype.size();
        Ok(Self {
            ctx: ctx.clone(),
            memory: Matrix::zeros(ctx, [1, shape[0] * stride])?,
            dtype,
            shape,
            start: 0,
            stride,
            guard: GUARD,
            is_probed: false,
            witness: None,
        })
    }

    pub fn view<T: Element>(&self) -> View<'_, T> {
        narrow!(self, view)
    }

    pub fn view_mut<T: Element>(&mut self) -> ViewMut<'_, T> {
        narrow!(self, view_mut)
    }

    /// Reads the matrix back, and fails if a byte around it or between its rows has changed.
    pub fn read(&self) -> Outcome<Array> {
        if self.is_probed {
            return Ok(Array::blank(self.dtype, self.shape));
        }
        let mut bytes = self.memory.to_vec(&self.ctx)?;
        let mut inside = Vec::new();
        for r in 0..self.shape[0] {
            let row =
                &mut bytes[self.start + r * self.stride..][..self.shape[1] * self.dtype.size()];
            inside.extend_from_slice(row);
            row.fill(self.guard);
        }
        if let Some(at) = bytes.iter().position(|&byte| byte != self.guard) {
            let Self { dtype, shape, start, stride, .. } = self;
            bail!("byte {at} was written, outside {shape:?} {dtype} at {start} + {stride} a row");
        }
        Ok(Array::from_bytes(self.dtype, self.shape, &inside))
    }
}
