//! `a · weightsᵀ` for a few rows of `a`, as in decoding, where reading the weights is the cost.
//!
//! Nothing of them is packed: a cache line of each row of a panel is transposed, and used at once. The
//! panels are taken from end to end, while the next is prefetched in the order of memory, which is
//! the fastest. The sums are those of the [`kernel`](super::kernel).

use fearless_simd::prelude::*;

use super::arithmetic::{Arithmetic, with_arithmetic};
use super::codes;
use super::decode::{STRIP_LEN, decode};
use super::kernel::{KC, MAX_VECTORS, has_32_registers, store};
use super::pack::pack_a;
use super::prefetch::Prefetcher;
use super::transpose::{LINE_WORDS, Lanes, Line, MAX_LANES, Squares};
use crate::device::cpu::{LINE_BYTES, by_rows, rows_mut, unroll, vector, vectorize};
use crate::ops::matmul::{Accumulate, MatmulOperand, Stored};
use crate::{DType, Dyn, Result, View, ViewMut};

/// With more rows, packing the weights pays.
pub(super) const MAX_ROWS: usize = 24;
/// Of a panel of plain weights. Taller ones are read more slowly, from the second-level cache.
const PLAIN_ROWS: usize = MAX_LANES;
/// The most steps that a [`Decoder`] finds in a word.
pub(super) const MAX_STEPS: usize = 8;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Scratch {
    /// Of one block along K, for each row of `a`. Those of real rows are zeros between blocks.
    sums: [[Lanes; MAX_VECTORS]; MAX_ROWS],
    words: [Line; MAX_VECTORS],
}
const SCRATCH_LEN: usize = size_of::<Scratch>() / size_of::<f32>();

/// Whether [`gemm`] takes these operands, with this much memory.
pub(super) fn takes([a, b]: [MatmulOperand<'_>; 2], memory: &[f32]) -> bool {
    let [rows, k] = a.shape();
    let fits =
        STRIP_LEN + SCRATCH_LEN + rows * k.next_multiple_of(KC) + MAX_ROWS * KC <= memory.len();
    // The short rows of a low-rank factor would be mostly padding.
    let fills_a_line = k * a.stored.source().dtype().size() >= LINE_BYTES;
    rows <= MAX_ROWS && fits && fills_a_line && b.transposed && !a.transposed
}

/// Like [`kernel::gemm`](super::kernel::gemm). The weights at `following` will be read next.
pub(super) fn gemm(
    [a, b]: [MatmulOperand<'_>; 2],
    mut out: ViewMut<'_, f32>,
    accumulate: Accumulate,
    following: Option<MatmulOperand<'_>>,
    memory: &mut [f32],
) -> Result<()> {
    let [rows, k] = a.shape();
    let cols = out.cols();
    let dtype = a.stored.source().dtype();
    let (strip, memory) = memory.split_at_mut(STRIP_LEN);
    let (scratch, packed_a) = memory.split_at_mut(SCRATCH_LEN);
    let scratch: &mut Scratch = &mut bytemuck::cast_slice_mut(scratch)[0];
    scratch.sums[..rows].fill([[0.0; _]; _]);
    for (first, packed) in (0..k).step_by(KC).zip(packed_a.chunks_mut(rows * KC)) {
        let k_block = first..k.min(first + KC);
        if k_block.len() % MAX_STEPS != 0 {
            with_arithmetic!(dtype, simd, math => fill_neutral(simd, math, packed));
        }
        pack_a(a.part(0..rows, k_block)?, strip, packed)?;
    }
    let packed_a = packed_a.as_chunks().0;

    let height = match b.stored {
        Stored::Plain(_) => PLAIN_ROWS,
        Stored::Packed(_) => vectorize!(simd => packed_rows(simd)),
    };
    for col in (0..cols).step_by(height) {
        let end = cols.min(col + height);
        let next = if end < cols { b.part(0..k, end..cols)? } else { following.unwrap_or(b) };
        let next = next.corner([usize::MAX, height])?;
        if let Stored::Packed(block) = next.stored {
            block.prefetch_scales()?;
        }
        let ahead = &mut Prefetcher::of(next)?;
        let mut out = out.view_mut().slice_cols(col..end)?;
        let block = match b.part(0..k, col..end)?.stored {
            Stored::Packed(block) => block,
            Stored::Plain(weights) => {
                let panel = Panel {
                    a: packed_a,
                    weights: weights.view,
                    out,
                    accumulate,
                    scratch,
                    ahead,
                    growth: 1,
                };
                with_arithmetic!(dtype, simd, math => panel.run(simd, math, Plain::<false>));
                continue;
            }
        };
        let weights = block.codes()?.erase();
        let panel = Panel {
            a: packed_a,
            weights,
            out: out.view_mut(),
            accumulate,
            scratch,
            ahead,
            growth: 1,
        };
        // Each four rows decode the codes again, which only wide vectors can afford.
        let is_few = rows <= 8 || height == MAX_VECTORS * MAX_LANES;
        if dtype == DType::BF16 && is_few && codes::multiply(block, panel)? {
            continue;
        }
        for first in (0..k).step_by(KC) {
            let panel = Panel {
                a: &packed_a[first / KC * rows..],
                weights: decode(block.part(0..end - col, first..k.min(first + KC))?, dtype, strip)?,
                out: out.view_mut(),
                accumulate: if first == 0 { accumulate } else { Accumulate::Yes },
                scratch,
                ahead,
                growth: dtype.size() * block.stack.format.codes.per_byte(),
            };
            with_arithmetic!(dtype, simd, math => panel.run(simd, math, Plain::<true>));
        }
    }
    Ok(())
}

/// Of a panel of packed weights. Each step of a sum waits for the one before, and the other vectors
/// hide that latency.
fn packed_rows<S: Simd>(_: S) -> usize {
    MAX_VECTORS * S::f32s::LEN
}

/// The steps that fill the last word must change no sum.
fn fill_neutral<S: Simd, A: Arithmetic<S>>(_: S, _: A, lanes: &mut [f32]) {
    lanes.fill(A::NEUTRAL);
}

/// Makes the lanes of `b` from transposed words of a panel, which have a lane for each of its rows.
pub(super) trait Decoder<S: Simd, A: Arithmetic<S>> {
    /// The steps in a word.
    const STEPS: usize;
    /// Those of a panel.
    const VECTORS: usize = MAX_VECTORS;

    /// Comes before the words of each line, in their order.
    #[inline(always)]
    fn begin_line(&mut self, _line: usize) {}

    /// `words` are those at the place `word` of a line, in the panel's vector `v`.
    fn lanes(&self, words: S::f32s, v: usize, word: usize) -> [S::f32s; MAX_STEPS];
}

/// For weights of the type of `a`.
struct Plain<const WERE_PACKED: bool>;

impl<S: Simd, A: Arithmetic<S>, const WERE_PACKED: bool> Decoder<S, A> for Plain<WERE_PACKED> {
    const STEPS: usize = A::STEPS_PER_WORD;
    const VECTORS: usize = if WERE_PACKED { MAX_VECTORS } else { PLAIN_ROWS / S::f32s::LEN };

    #[inline(always)]
    fn lanes(&self, words: S::f32s, _: usize, _: usize) -> [S::f32s; MAX_STEPS] {
        let mut lanes = [words; MAX_STEPS];
        unroll!(step < A::STEPS_PER_WORD => { lanes[step] = A::unpack(words, step) });
        lanes
    }
}

/// Some whole blocks along K of one panel.
pub(super) struct Panel<'a, 'b> {
    /// All rows for one block, and then for the next.
    a: &'a [[f32; KC]],
    weights: View<'a, Dyn>,
    out: ViewMut<'a, f32>,
    accumulate: Accumulate,
    scratch: &'a mut Scratch,
    ahead: &'a mut Prefetcher<'b>,
    /// How many times larger `weights` are than they were stored.
    growth: usize,
}

impl Panel<'_, '_> {
    #[inline(always)]
    pub fn run<S: Simd, A: Arithmetic<S>, D: Decoder<S, A>>(
        self,
        simd: S,
        math: A,
        mut decoder: D,
    ) {
        let Self { a, mut out, mut accumulate, scratch, .. } = self;
        let weights = Squares::new(self.weights);
        let lanes = S::f32s::LEN;
        let rows = out.rows();
        let line_steps = LINE_WORDS * D::STEPS;
        let block_lines = KC / A::DEPTH / line_steps;
        let lines = weights.row_bytes().div_ceil(LINE_BYTES);

        let passes = match D::VECTORS {
            1 => rows.div_ceil(12),
            _ => rows.div_ceil(4) * D::VECTORS.div_ceil(vectors_at_once::<S>(rows)),
        };
        // Half of the prefetches go beside the transposition, and half beside the products.
        let mut ahead = *self.ahead;
        let square_pace = lanes * LINE_BYTES / 2 / self.growth;
        let word_pace = (D::VECTORS * square_pace).div_ceil(passes * LINE_WORDS);
        for line in 0..lines {
            decoder.begin_line(line);
            for (v, words) in scratch.words[..D::VECTORS].iter_mut().enumerate() {
                ahead.advance(square_pace);
                weights.read_line(simd, v * lanes, line, words);
            }
            let mut products = Products {
                a: &a[line / block_lines * rows..].as_flattened()
                    [line % block_lines * line_steps..],
                words: LINE_WORDS.min((weights.row_bytes() - line * LINE_BYTES).div_ceil(4)),
                scratch,
                ahead: &mut ahead,
                pace: word_pace,
            };
            if const { D::VECTORS == 1 } {
                // What is made of any rows past the last is dropped.
                by_rows!(row, ROWS in rows, [1 4 8] 12 => { products.add::<S, A, D, ROWS>(simd, math, &decoder, row) });
            } else {
                by_rows!(row, ROWS in rows, [1 2 3] 4 => { products.add::<S, A, D, ROWS>(simd, math, &decoder, row) });
            }

            if (line + 1) % block_lines == 0 || line + 1 == lines {
                for (sums, out) in scratch.sums.iter_mut().zip(rows_mut(out.view_mut())) {
                    for (sum, out) in sums[..D::VECTORS].iter_mut().zip(out.chunks_mut(lanes)) {
                        store::<S, 1>(simd, [vector(simd, sum, 0).bitcast()], out, accumulate);
                    }
                    sums[..D::VECTORS].fill([0.0; _]);
                }
                accumulate = Accumulate::Yes;
            }
        }
        *self.ahead = ahead;
    }
}

/// Those of one line of a panel.
struct Products<'a, 'b> {
    /// It begins at the line's first step.
    a: &'a [f32],
    /// Of a row that the line has.
    words: usize,
    scratch: &'a mut Scratch,
    ahead: &'a mut Prefetcher<'b>,
    /// Of the prefetches, for each word.
    pace: usize,
}

impl Products<'_, '_> {
    /// For `ROWS` rows from `row` on.
    #[inline(always)]
    fn add<S: Simd, A: Arithmetic<S>, D: Decoder<S, A>, const ROWS: usize>(
        &mut self,
        simd: S,
        math: A,
        decoder: &D,
        row: usize,
    ) {
        let Scratch { sums: kept, words } = self.scratch;
        let kept = &mut kept[row..][..ROWS];
        let a = &self.a[row * KC..][..(ROWS - 1) * KC + LINE_WORDS * D::STEPS];
        macro_rules! for_vectors {
            ($v:ident => $body:block) => {
                unroll!($v < vectors_at_once::<S>(ROWS) => { if $v < D::VECTORS $body })
            };
        }
        for first in (0..D::VECTORS).step_by(vectors_at_once::<S>(ROWS)) {
            let mut sums = [[S::f32s::splat(simd, 0.0); ROWS]; MAX_VECTORS];
            for_vectors!(v => {
                unroll!(i < ROWS => { sums[v][i] = vector(simd, &kept[i][first + v], 0).bitcast() });
            });
            for word in 0..self.words.min(LINE_WORDS) {
                self.ahead.advance(self.pace);
                for_vectors!(v => {
                    let words = vector(simd, &words[first + v][word], 0).bitcast();
                    let b = decoder.lanes(words, first + v, word);
                    for step in 0..D::STEPS {
                        for i in 0..ROWS {
                            let a = &a[i * KC + word * D::STEPS + step];
                            sums[v][i] = match const { D::VECTORS > 1 && ROWS > 2 } {
                                true => math.mul_add_one(a, b[step], sums[v][i]),
                                false => math.mul_add(S::f32s::splat(simd, *a), b[step], sums[v][i]),
                            };
                        }
                    }
                });
            }
            for_vectors!(v => {
                unroll!(i < ROWS => { sums[v][i].store_slice(&mut kept[i][first + v][..S::f32s::LEN]) });
            });
        }
    }
}

/// Of a panel, whose sums for this many rows fit in registers.
const fn vectors_at_once<S: Simd>(rows: usize) -> usize {
    if has_32_registers::<S>() || rows <= 2 { MAX_VECTORS } else { 2 }
}
