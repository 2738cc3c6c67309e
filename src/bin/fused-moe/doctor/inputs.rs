//! The self-check's data, which is the same on every machine, and reading results back.

use fused_moe::ops::{self, Plan, PlanOptions};
use fused_moe::{
    Block, Context, Element, F8E4M3, Float, Matrix, Quantized, Recipe, Result, Scheme, View, bf16,
};

pub const TOKENS: usize = 40;
pub const TOPK: usize = 2;
pub const EXPERTS: usize = 8;
/// One block of FP8.
pub const HIDDEN: usize = 128;
pub const INNER: usize = HIDDEN / 2;

pub const SLOTS: [usize; 2] = [TOKENS, TOPK];
pub const DENSE: [usize; 2] = [TOKENS, EXPERTS];
pub const WIDE: [usize; 2] = [TOKENS, HIDDEN];
pub const NARROW: [usize; 2] = [TOKENS, INNER];
pub const WEIGHTS: [usize; 2] = [EXPERTS * INNER, HIDDEN];
pub const COUNTS: [i32; EXPERTS] = [9, 14, 20, 3, 10, 11, 13, 0];

/// Multiples of 1/64 in [−2, 2). They are exact in bf16, and f32 adds up a row's products of them
/// exactly in any order.
fn values(seed: u32, len: usize) -> Vec<f32> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let states = std::iter::successors(Some(seed), next).skip(3).take(len);
    states.map(|state| f32::from((state >> 24) as i8) / 64.0).collect()
}

/// Uneven, with some empty slots, and none for the last expert.
fn ids() -> Vec<i32> {
    let slots = |t: i32| [t * t % 7, if t % 5 == 0 { -1 } else { (t * t + 1 + t % 6) % 7 }];
    (0..TOKENS as i32).flat_map(slots).collect()
}

/// An element that an f32 can stand for without loss.
pub trait Number: Element {
    fn widen(self) -> f32;
}

macro_rules! numbers {
    ($($Type:ty: $widen:expr;)*) => {
        $(impl Number for $Type {
            fn widen(self) -> f32 {
                $widen(self)
            }
        })*
    };
}

numbers! {
    f32: f32::from;
    bf16: f32::from;
    u8: f32::from;
    i32: |small| small as f32;
    F8E4M3: |code: F8E4M3| f32::from(code.to_bits());
}

pub struct Inputs<'a> {
    pub ctx: &'a Context,
    /// `[T, H]`, of seed 1.
    pub x: Matrix<bf16>,
    /// `[T, E]`.
    pub logits: Matrix<f32>,
    /// `[T, K]`.
    pub ids: Matrix<i32>,
    /// `[T, K]`, of seed 3.
    pub weights: Matrix<f32>,
}

fn drawn<T: Element>(
    ctx: &Context,
    seed: u32,
    shape: [usize; 2],
    make: impl Fn(f32) -> T,
) -> Result<Matrix<T>> {
    let values = values(seed, shape[0] * shape[1]);
    Matrix::from_slice(ctx, &Vec::from_iter(values.into_iter().map(make)), shape)
}

impl<'a> Inputs<'a> {
    pub fn new(ctx: &'a Context) -> Result<Self> {
        Ok(Self {
            ctx,
            x: drawn(ctx, 1, [TOKENS, HIDDEN], bf16::from_f32)?,
            logits: drawn(ctx, 2, [TOKENS, EXPERTS], |value| value * 1.7)?,
            ids: Matrix::from_slice(ctx, &ids(), [TOKENS, TOPK])?,
            weights: drawn(ctx, 3, [TOKENS, TOPK], f32::from)?,
        })
    }

    pub fn draw<T: Float>(
        &self,
        seed: u32,
        shape: [usize; 2],
        make: fn(f32) -> T,
    ) -> Result<Matrix<T>> {
        drawn(self.ctx, seed, shape, make)
    }

    pub fn column(&self, values: [i32; EXPERTS]) -> Result<Matrix<i32>> {
        Matrix::from_slice(self.ctx, &values, [EXPERTS, 1])
    }

    /// A plan of the ids, and its number of rows.
    pub fn plan(&self) -> Result<(Plan, usize)> {
        self.plan_with(PlanOptions::new(EXPERTS).alignment(4))
    }

    pub fn unpadded_plan(&self) -> Result<(Plan, usize)> {
        self.plan_with(PlanOptions::new(EXPERTS))
    }

    fn plan_with(&self, options: PlanOptions) -> Result<(Plan, usize)> {
        let plan = ops::plan(self.ctx, &self.ids, options)?;
        let rows = plan.read_rows(self.ctx)?;
        Ok((plan, rows))
    }

    pub fn zeros<T: Element>(&self, shape: [usize; 2]) -> Result<Matrix<T>> {
        Matrix::zeros(self.ctx, shape)
    }

    pub fn fp8(&self, shape: [usize; 2], scheme: Scheme) -> Result<Quantized<F8E4M3>> {
        Quantized::zeros(self.ctx, shape, scheme)
    }

    pub fn fp8_rows(&self, shape: [usize; 2]) -> Result<Quantized<F8E4M3>> {
        self.fp8(shape, Scheme::new(Block::B1x128, Recipe::DeepSeek))
    }

    pub fn read<'b, T: Number>(&self, view: impl Into<View<'b, T>>) -> Result<Vec<f32>> {
        Ok(view.into().to_vec(self.ctx)?.into_iter().map(T::widen).collect())
    }

    pub fn read_fp8(&self, matrix: &Quantized<F8E4M3>) -> Result<Vec<f32>> {
        let view = matrix.view();
        Ok([self.read(view.codes())?, self.read(view.scales::<f32>()?)?].concat())
    }

    /// What `op` writes into zeros of this shape.
    pub fn output<T: Number>(
        &self,
        shape: [usize; 2],
        op: impl FnOnce(&mut Matrix<T>) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let mut out = self.zeros(shape)?;
        op(&mut out)?;
        self.read(&out)
    }
}
