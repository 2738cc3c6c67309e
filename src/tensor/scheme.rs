//! How a matrix is quantised: its blocks, the choice of their scales, and where those lie.

use std::fmt;

use super::DType;

/// The rows and columns that share one scale. Blocks at the edges are smaller.
///
/// A block is named as it lies in the matrix that is stored. To quantise `x` in 128x1 blocks and
/// store it transposed is to quantise `xᵀ` in [`B1x128`](Self::B1x128) blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Block {
    /// 128 elements of one row, as used for activations.
    B1x128,
    /// 32 elements of one row, as in MXFP8.
    B1x32,
    /// 128 elements of one column.
    B128x1,
    /// 32 elements of one column.
    B32x1,
    /// 128 rows by 128 columns, as used for weights.
    B128x128,
}

impl Block {
    /// `[rows, cols]` of a whole block.
    pub const fn shape(self) -> [usize; 2] {
        match self {
            Self::B1x128 => [1, 128],
            Self::B1x32 => [1, 32],
            Self::B128x1 => [128, 1],
            Self::B32x1 => [32, 1],
            Self::B128x128 => [128, 128],
        }
    }

    /// The same elements in the transposed matrix.
    #[must_use]
    pub const fn transposed(self) -> Self {
        match self {
            Self::B1x128 => Self::B128x1,
            Self::B1x32 => Self::B32x1,
            Self::B128x1 => Self::B1x128,
            Self::B32x1 => Self::B1x32,
            Self::B128x128 => Self::B128x128,
        }
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, cols] = self.shape();
        write!(f, "{rows}x{cols}")
    }
}

/// How a block's largest magnitude `a` becomes the multiplier `m` for its data and the stored scale
/// `s`, which gives the data back. `F` is the largest finite code: 448 in e4m3, 57,344 in e5m2.
///
/// Each step is one f32 operation, so that the bits are those of the library that a recipe is named
/// for. All the power-of-two recipes agree for a finite `a` of at least 1e-4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recipe {
    /// `m = F / a` and `s = 1 / m`, as in Paddle.
    ///
    /// A block of zeros gets `m = 1`. Where `F / a` overflows, `m` is the largest bf16 for bf16
    /// input, and else the largest f32. An infinite `a` gives `m = 0` and `s = inf`, so the
    /// overflow stays visible.
    Paddle,
    /// [`Paddle`](Self::Paddle) with `m` rounded down to a power of two, which makes scaling exact.
    PaddlePow2,
    /// TransformerEngine's: like [`Paddle`](Self::Paddle), but an infinite `a` gives `m = s = 1`,
    /// which turns infinities into `±F`.
    Te,
    /// [`Te`](Self::Te) with `m` rounded down to a power of two.
    TePow2,
    /// TileKernels': `a` is at least 1e-4, `m = F / a` and `s = a / F`.
    DeepSeek,
    /// The `s` of [`DeepSeek`](Self::DeepSeek) rounded up to a power of two, and `m = 1 / s`.
    DeepSeekPow2,
    /// DeepGEMM's: the `s` of [`DeepSeek`](Self::DeepSeek), and `m = 1 / s`.
    DeepGemm,
    /// DeepEP's: `a` is at least 1e-4, `m = F / a` and `s = a · (1 / F)`.
    DeepEp,
    /// The `s` of [`DeepEp`](Self::DeepEp) rounded up to a power of two, and `m = 1 / s`.
    DeepEpPow2,
    /// TransformerEngine's MXFP8: `s = a · (1 / F)` rounded up to a power of two within 2⁻¹²⁷ to
    /// 2¹²⁷, and `m = 1 / s`.
    Mx,
}

impl Recipe {
    /// Whether every finite scale is a power of two, as [`ScaleLayout::PackedUe8m0`] needs.
    pub const fn is_pow2(self) -> bool {
        use Recipe::*;
        matches!(self, PaddlePow2 | TePow2 | DeepSeekPow2 | DeepEpPow2 | Mx)
    }
}

/// Where the scale of block `(i, j)` lies, in a matrix of `P` by `Q` blocks. `P₄` is `P` rounded up
/// to a multiple of 4. Ops that write scales set the gaps to zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// f32 `[P, Q]`, at `[i, j]`. DeepGEMM takes weights like this on Hopper.
    #[default]
    RowMajor,
    /// f32 `[Q, P₄]`, at `[j, i]`. DeepGEMM on Hopper and cuBLASLt take activations like this.
    ColumnMajor,
    /// i32 `[⌈Q / 4⌉, P₄]`, in byte `j % 4` of `[j / 4, i]`, as `log2(s) + 127`. DeepGEMM takes
    /// this on Blackwell. An infinite scale becomes `0xFF`, which reads as NaN.
    PackedUe8m0,
}

/// How many matrices one quantised value holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Arrangement {
    Single,
    Stack(usize),
    Groups,
}

/// How a matrix is quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
#[doc(alias("blockwise", "MXFP8"))]
pub struct Scheme {
    block: Block,
    recipe: Recipe,
    layout: ScaleLayout,
    pub(crate) arrangement: Arrangement,
}

impl Scheme {
    /// One matrix in these blocks, with row-major scales that ops choose by `recipe`.
    pub const fn new(block: Block, recipe: Recipe) -> Self {
        Self { block, recipe, layout: ScaleLayout::RowMajor, arrangement: Arrangement::Single }
    }

    /// Lays the scales out in another way.
    pub const fn with_layout(self, layout: ScaleLayout) -> Self {
        Self { layout, ..self }
    }

    /// The rows are `count` matrices of one shape, such as the weights of several experts. Each has
    /// blocks of its own, whatever its shape, and their scales too lie one below the other.
    /// [`QuantizedView::member`](super::QuantizedView::member) gives one of them.
    pub const fn stacked(self, count: usize) -> Self {
        Self { arrangement: Arrangement::Stack(count), ..self }
    }

    /// The columns are the rows of a plan, and each expert's are a matrix of their own: in a
    /// `[C, R]` matrix without gaps, an expert with the rows `lo..hi` has the codes from `lo · C`
    /// on, as `[C, hi − lo]`. The scales are those of the whole matrix. Weight gradients take their
    /// operands like this. [`QuantizedView::group`](super::QuantizedView::group) gives one expert.
    ///
    /// Ops write it when told to transpose and to stop at a plan whose alignment is a multiple of
    /// 128.
    pub const fn grouped(self) -> Self {
        Self { arrangement: Arrangement::Groups, ..self }
    }

    /// The elements that share a scale.
    pub const fn block(self) -> Block {
        self.block
    }

    /// How ops that write the matrix choose its scales. Ops that read it ignore this.
    pub const fn recipe(self) -> Recipe {
        self.recipe
    }

    /// Where the scales lie.
    pub const fn layout(self) -> ScaleLayout {
        self.layout
    }

    /// The element type of the scales.
    pub const fn scale_dtype(self) -> DType {
        match self.layout {
            ScaleLayout::PackedUe8m0 => DType::I32,
            _ => DType::F32,
        }
    }

    /// The shape of the scales that codes of this shape have.
    pub fn scale_shape(self, [rows, cols]: [usize; 2]) -> [usize; 2] {
        let [p, q] = self.blocks([rows / self.members().max(1), cols]);
        let padded = p.div_ceil(4).saturating_mul(4);
        let [rows, cols] = match self.layout {
            ScaleLayout::RowMajor => [p, q],
            ScaleLayout::ColumnMajor => [q, padded],
            ScaleLayout::PackedUe8m0 => [q.div_ceil(4), padded],
        };
        [rows.saturating_mul(self.members()), cols]
    }

    /// `[P, Q]` of a single matrix.
    pub(crate) fn blocks(self, [rows, cols]: [usize; 2]) -> [usize; 2] {
        let [block_rows, block_cols] = self.block.shape();
        [rows.div_ceil(block_rows), cols.div_ceil(block_cols)]
    }

    /// How many matrices lie one below the other.
    pub(crate) fn members(self) -> usize {
        match self.arrangement {
            Arrangement::Stack(count) => count,
            _ => 1,
        }
    }

    /// The scheme of one member or group.
    pub(crate) fn single(self) -> Self {
        Self { arrangement: Arrangement::Single, ..self }
    }
}
