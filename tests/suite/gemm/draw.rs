//! Groups and operands whose sums are exact, even in the 13 bits of an FP8 tensor core.

use std::ops::Range;

use fastrand::Rng;
use fused_moe::DType::{self, F8E4M3, F32};
use fused_moe::ops::{self, Activation, Groups, Plan, PlanOptions};
use fused_moe::{Block, Context, Matrix, PackedWeights, Recipe, Scheme};

use crate::common::property::pick;
use crate::common::{Array, Outcome, Placed, Placement, Stage};
use crate::reference::activation::{self, Function};
use crate::reference::layer::Rows;

pub struct Routing {
    plan: Plan,
    /// Whether the op gets the plan's offsets alone. It then has no padding, and cannot gather.
    by_offsets: bool,
    /// Of the ops' dense matrices, with some to spare.
    pub rows: usize,
    pub groups: Vec<Range<usize>>,
    row_token: Vec<i32>,
}

impl Routing {
    /// Expert `e` gets `counts[e]` tokens, and a token has up to two experts.
    pub fn new(ctx: &Context, rng: &mut Rng, counts: &[usize]) -> Outcome<Self> {
        let mut slots =
            Vec::from_iter(counts.iter().enumerate().flat_map(|(e, &n)| vec![e as i32; n]));
        let tokens = slots.len().div_ceil(2).max(counts.iter().copied().max().unwrap_or(0)) + 1;
        slots.resize(2 * tokens, -1);
        let mut ids = Vec::from_iter((0..tokens).map(|t| [slots[t], slots[tokens + t]]));
        rng.shuffle(&mut ids);
        let ids = Matrix::<i32>::from_slice(ctx, ids.as_flattened(), [tokens, 2])?;

        let by_offsets = rng.usize(..4) == 0;
        let alignment = if by_offsets { 1 } else { pick(rng, &[1, 1, 5, 16]) };
        let plan = ops::plan(ctx, &ids, PlanOptions::new(counts.len()).alignment(alignment))?;
        let starts = plan.offsets().to_vec(ctx)?;
        let groups =
            counts.iter().zip(&starts).map(|(n, &start)| start as usize..start as usize + n);
        Ok(Self {
            rows: plan.read_rows(ctx)? + pick(rng, &[0, 0, 3]),
            groups: groups.collect(),
            row_token: plan.row_token().to_vec(ctx)?,
            plan,
            by_offsets,
        })
    }

    pub fn groups(&self) -> Groups<'_> {
        if self.by_offsets {
            Groups::from_offsets(self.plan.offsets())
        } else {
            (&self.plan).into()
        }
    }

    /// Each row of each group, with its expert.
    pub fn live_rows(&self) -> impl Iterator<Item = (usize, usize)> {
        let groups = self.groups.iter().cloned().enumerate();
        groups.flat_map(|(expert, rows)| rows.map(move |row| (expert, row)))
    }

    /// Those rows of a matrix.
    pub fn live(&self, array: &Array) -> Array {
        array.with_bits(self.live_rows().map(|(_, row)| array.bits[row].clone()).collect())
    }

    /// An operand with a row for each row or each token. What no group reads is NaN.
    pub fn operand(
        &self,
        stage: &mut Stage<'_>,
        dtype: DType,
        cols: usize,
    ) -> Outcome<Activations> {
        let gather = !self.by_offsets && stage.rng.bool();
        let source = |row: usize| if gather { self.row_token[row] as usize } else { row };
        let mut is_read = vec![false; if gather { self.plan.tokens() } else { self.rows }];
        self.live_rows().for_each(|(_, row)| is_read[source(row)] = true);
        let matrix =
            Drawn::new(stage, dtype, Block::B1x128, 1, [is_read.len(), cols], |r| is_read[r])?;
        let mut by_row = vec![Vec::new(); self.rows];
        self.live_rows().for_each(|(_, row)| by_row[row] = matrix.values[source(row)].clone());
        Ok(Activations { matrix, gather, by_row })
    }
}

pub struct Activations {
    pub matrix: Drawn,
    pub gather: bool,
    /// The values of each row that is in a group.
    pub by_row: Rows,
}

/// A stack of matrices on the device, and the values that they stand for.
pub struct Drawn {
    pub data: Placed,
    pub scales: Option<(Placed, Scheme)>,
    pub values: Rows,
}

impl Drawn {
    pub fn new(
        stage: &mut Stage<'_>,
        dtype: DType,
        block: Block,
        members: usize,
        [rows, cols]: [usize; 2],
        is_finite: impl Fn(usize) -> bool,
    ) -> Outcome<Self> {
        let rng = &mut stage.rng;
        let mut digit = |r| if is_finite(r) { rng.i32(-3..=3) as f32 / 4.0 } else { f32::NAN };
        let mut values =
            Rows::from_iter((0..members * rows).map(|r| (0..cols).map(|_| digit(r)).collect()));
        let data = stage.input(&Array::of_floats(dtype, cols, &values))?;
        if dtype != F8E4M3 {
            return Ok(Self { data, scales: None, values });
        }

        let (recipe, choices) = match stage.rng.usize(..4) {
            0 => (Recipe::DeepSeek, [0.75, 1.25, 1.0]),
            _ => (Recipe::PaddlePow2, [0.5, 2.0, 1.0]),
        };
        let single = Scheme::new(block, recipe);
        let scheme = if block == Block::B128x128 { single.stacked(members) } else { single };
        let [down, across] = single.scale_shape([rows, cols]);
        let mut scale_row = |_| Vec::from_iter((0..across).map(|_| pick(&mut stage.rng, &choices)));
        let scales = Rows::from_iter((0..members * down).map(&mut scale_row));
        for (r, row) in values.iter_mut().enumerate() {
            let own = &scales[r / rows * down + r % rows / block.shape()[0]];
            row.iter_mut().enumerate().for_each(|(c, value)| *value *= own[c / 128]);
        }
        let scales = stage.input(&Array::of_floats(F32, across, &scales))?;
        Ok(Self { data, scales: Some((scales, scheme)), values })
    }

    pub fn weights(
        stage: &mut Stage<'_>,
        dtype: DType,
        experts: usize,
        shape: [usize; 2],
    ) -> Outcome<Self> {
        Self::new(stage, dtype, Block::B128x128, experts, shape, |_| true)
    }

    pub fn plain(stage: &mut Stage<'_>, dtype: DType, shape: [usize; 2]) -> Outcome<Self> {
        Self::weights(stage, dtype, 1, shape)
    }
}

/// Evaluates `$body` with `$name` as the operand that a [`Drawn`] is, or several of one type.
macro_rules! with_operands {
    ($($name:ident = $drawn:expr),+ => $body:expr) => {
        match [$($drawn.data.dtype),+][0] {
            fused_moe::DType::F8E4M3 => {
                $(
                    let (scales, scheme) = $drawn.scales.as_ref().unwrap();
                    let codes = $drawn.data.view::<fused_moe::F8E4M3>();
                    let $name = fused_moe::QuantizedView::new(codes, scales.view::<f32>(), *scheme)?;
                )+
                $body
            }
            dtype => crate::common::typed!(float Operand = dtype => {
                $(let $name = $drawn.data.view::<Operand>();)+
                $body
            }),
        }
    };
}
pub(super) use with_operands;

/// The weights of a forward GEMM or a dgrad.
pub enum Weights {
    Stack(Drawn),
    Packed(PackedWeights, Rows),
}

impl Weights {
    /// For activations of `dtype`. Some are packed, where that is allowed.
    pub fn draw(
        stage: &mut Stage<'_>,
        dtype: DType,
        experts: usize,
        shape: [usize; 2],
    ) -> Outcome<Self> {
        if dtype == F8E4M3 || stage.rng.bool() {
            return Drawn::weights(stage, dtype, experts, shape).map(Self::Stack);
        }
        let (packed, values) = super::packed::draw(stage.ctx, &mut stage.rng, experts, shape)?;
        Ok(Self::Packed(packed, values))
    }

    pub fn values(&self) -> &Rows {
        match self {
            Self::Stack(Drawn { values, .. }) | Self::Packed(_, values) => values,
        }
    }
}

/// As `with_operands!`, for activations and their [`Weights`].
macro_rules! with_weights {
    ($x:ident = $drawn:expr, $weights:ident = $of:expr => $body:expr) => {
        match &$of {
            Weights::Stack(stack) => with_operands!($x = $drawn, $weights = stack => $body),
            Weights::Packed($weights, _) => crate::common::typed!(float X = $drawn.data.dtype => {
                let $x = $drawn.data.view::<X>();
                $body
            }),
        }
    };
}
pub(super) use with_weights;

/// An activation for the op, and the same for the reference. Many are SwiGLU, which has paths of
/// its own. Only one without `has_bias` may have its weights on the input.
pub fn activation(
    rng: &mut Rng,
    limit: f32,
    has_bias: bool,
) -> (Activation, activation::Activation) {
    let is_swiglu = rng.usize(..3) == 0;
    let choices = [
        (Activation::silu(), Function::Silu { alpha: 1.0 }),
        (Activation::silu().alpha(1.702), Function::Silu { alpha: 1.702 }),
        (Activation::gelu_tanh(), Function::GeluTanh),
        (Activation::relu2(), Function::Relu2),
    ];
    let (plain, function) = if is_swiglu { choices[0] } else { pick(rng, &choices) };
    let is_gated = is_swiglu || rng.usize(..3) > 0;
    let up_offset = if is_gated && !is_swiglu && rng.bool() { 1.0 } else { 0.0 };
    let limit = pick(rng, &[f32::INFINITY, limit]);
    let weights_input = !is_swiglu && !has_bias && rng.bool();
    let op = if is_gated { plain.up_offset(up_offset) } else { plain.ungated() };
    (
        op.clamp(limit),
        activation::Activation { function, is_gated, limit, up_offset, weights_input },
    )
}

/// The sizes of one case, and where its matrices lie.
#[derive(Clone, Debug)]
pub struct Sizes {
    pub counts: Vec<usize>,
    pub n: usize,
    pub k: usize,
    pub dtype: DType,
    pub placement: Placement,
}

impl Sizes {
    /// Most suit tensor cores. One of the three sizes spans several tiles or steps.
    pub fn draw(rng: &mut Rng) -> Self {
        let large = rng.usize(..4);
        let is_odd = rng.usize(..5) == 0;
        let mut side = |is_large| {
            let base =
                pick(rng, if is_large { &[128, 160, 288, 656] } else { &[16, 32, 32, 64, 96] });
            if is_odd { base - rng.usize(..16) } else { base }
        };
        let [n, k] = [side(large == 0), side(large == 1)];
        let choices: &[usize] =
            if large == 2 { &[0, 64, 65, 128, 129, 270] } else { &[0, 1, 7, 17] };
        Self {
            counts: (0..rng.usize(1..4)).map(|_| pick(rng, choices)).collect(),
            n,
            k,
            dtype: pick(rng, &[F32, DType::BF16, DType::BF16, F8E4M3, F8E4M3]),
            placement: match is_odd {
                true => pick(rng, &Placement::ALL),
                false => pick(rng, &[Placement::Tight, Placement::Strided]),
            },
        }
    }

    /// What an activation's input is rounded to.
    pub fn activation_type(&self) -> DType {
        if self.dtype == F32 { F32 } else { DType::BF16 }
    }
}
