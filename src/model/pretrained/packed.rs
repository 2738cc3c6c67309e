//! Quantised experts, with their codes and scales as they are stored.

use super::Model;
use super::block::{Block, Located};
use super::mapping::Mapping;
use super::read::{check_experts, fill, select, to_vec};
use crate::checkpoint::dtypes::is_castable;
use crate::checkpoint::expr::{Expr, ExprOp};
use crate::checkpoint::plan::check_quantizable;
use crate::checkpoint::quant::{self, Code, WHOLE, Weight};
use crate::error::ensure;
use crate::model::{Held, Role};
use crate::{Context, DType, Dyn, Matrix, PackedCodes, PackedFormat, PackedWeights, Result};
use crate::{View, ViewMut};

/// A part of a stored weight, as `[matrices, rows, cols]` with the inputs along the columns.
struct Grid {
    cells: Expr,
    /// How many rows and columns of the weight share a cell.
    span: [usize; 2],
}

/// One stored weight.
struct Parts {
    codes: Grid,
    scales: Grid,
    global_scale: Option<Grid>,
    divides: bool,
    format: PackedFormat,
}

/// The stored weights of one tensor of a block, all of one format.
pub(super) struct Packing {
    /// Its shape is `[experts, rows, cols]`.
    mapping: Mapping,
    parts: Vec<Parts>,
}

impl Grid {
    fn of(weight: &Weight, role: quant::Role, is_transposed: bool) -> Option<Self> {
        let description = &weight.description;
        let (matrices, &[rows, cols]) = description.shape.split_last_chunk()?;
        let spans = description.spans.get(&role)?;
        let [down, across] = description.block(role);
        let mut span = [(down, rows), (across, cols)]
            .map(|(span, len)| if span == WHOLE { len } else { span });
        let matrices = matrices.first().filter(|_| spans[0] == 1).copied().unwrap_or(1);
        let shape = [matrices, rows.div_ceil(span[0]), cols.div_ceil(span[1])];
        let mut cells = weight.parts[&role].reshape(&shape).ok()?;
        if is_castable(cells.dtype) {
            cells = cells.cast(DType::F32).ok()?;
        }
        if description.transposed != is_transposed {
            cells = cells.permute(&[0, 2, 1]).ok()?;
            span.reverse();
        }
        Some(Self { cells, span })
    }

    /// Adds the bytes of the cells of each of a matrix's rows.
    fn repeat_down(&self, matrix: usize, rows: usize, out: &mut Vec<u8>) -> Result<()> {
        let matrix = if self.cells.shape[0] == 1 { 0 } else { matrix };
        let bytes = to_vec::<u8>(&self.cells.slice(0, matrix..matrix + 1)?)?;
        let cell_rows = bytes.chunks(bytes.len() / self.cells.shape[1]);
        let repeated = cell_rows.flat_map(|row| std::iter::repeat_n(row, self.span[0]));
        repeated.take(rows).for_each(|row| out.extend_from_slice(row));
        Ok(())
    }
}

impl Parts {
    fn of(stored: &Expr, is_transposed: bool, cols: usize) -> Option<Self> {
        let ExprOp::Weight(weight) = &stored.op else { return None };
        let storage = weight.description.storage;
        let grid = |role| Grid::of(weight, role, is_transposed);
        let codes = grid(quant::Role::Codes)?;
        let scales = grid(quant::Role::Scales)?;
        let global_scale = match weight.parts.contains_key(&quant::Role::GlobalScale) {
            true => Some(grid(quant::Role::GlobalScale).filter(|grid| grid.span[1] >= cols)?),
            false => None,
        };
        let format = PackedFormat {
            codes: match (storage.code(), codes.cells.dtype) {
                (Code::Fp8, DType::F8E4M3) => PackedCodes::E4m3,
                (Code::E2m1, _) if codes.span == [1, 2] && cols.is_multiple_of(2) => {
                    PackedCodes::E2m1
                }
                _ => return None,
            },
            scales: if scales.cells.dtype == DType::U8 {
                DType::F8E8M0
            } else {
                scales.cells.dtype
            },
            group: scales.span[1],
            has_row_scales: global_scale.is_some(),
        };
        let divides = storage.divides();
        let fits = format.group.is_multiple_of(16) || format.group >= cols;
        fits.then_some(Self { codes, scales, global_scale, divides, format })
    }
}

impl Packing {
    /// None unless a GEMM can take all of these weights as they are.
    pub fn of(mapping: &Mapping, stored: &[Expr]) -> Option<Self> {
        let is_transposed = !mapping.axes.is_sorted();
        let mut shape = mapping.shape.clone();
        if shape.len() == 2 {
            shape.insert(0, 1);
        }
        let parts = stored.iter().map(|stored| Parts::of(stored, is_transposed, shape[2]));
        let parts = parts.collect::<Option<Vec<_>>>()?;
        let kind = |parts: &Parts| (parts.format, parts.divides, parts.codes.cells.dtype);
        let is_uniform = parts.iter().all(|other| kind(other) == kind(&parts[0]));
        let mapping = Mapping { shape, axes: vec![0, 1, 2], ..mapping.clone() };
        is_uniform.then_some(Self { mapping, parts })
    }

    fn read(&self, ctx: &Context, experts: &[usize]) -> Result<PackedWeights> {
        let first = &self.parts[0];
        let rows = self.mapping.shape[1];
        let cols = self.mapping.shape[2];
        let mut packed = PackedWeights::zeros(ctx, first.format, experts.len(), [rows, cols])?;
        if experts.is_empty() {
            return Ok(packed);
        }
        let mut of_codes = self.mapping.clone();
        of_codes.shape[2] = first.codes.cells.shape[2];
        let codes = of_codes.join(self.parts.iter().map(|of| of.codes.cells.clone()).collect())?;
        fill(ctx, &select(&codes, experts)?, packed.codes_mut().reinterpret_as(codes.dtype)?)?;

        for (local, &expert) in experts.iter().enumerate() {
            let own = local * rows..(local + 1) * rows;
            let scales = self.by_row(expert, |parts| Some(&parts.scales))?;
            upload(ctx, &scales, packed.scales_mut().slice_rows(own.clone())?)?;
            if let Some(out) = packed.row_scales_mut() {
                let bytes = self.by_row(expert, |parts| parts.global_scale.as_ref())?;
                let mut scales: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
                if first.divides {
                    scales.iter_mut().for_each(|scale| *scale = scale.recip());
                }
                ctx.copy(View::new(&scales, [rows, 1])?, out.slice_rows(own)?)?;
            }
        }
        Ok(packed)
    }

    /// The bytes of an expert's scales, with a row of them for each row of its matrix.
    fn by_row(&self, expert: usize, grid: fn(&Parts) -> Option<&Grid>) -> Result<Vec<u8>> {
        let rows = self.mapping.shape[1];
        let each = (self.parts.len() / self.mapping.shape[0]).max(1);
        let first = if self.parts.len() == 1 { 0 } else { expert * each };
        let mut bytes = Vec::new();
        for grid in self.parts[first..][..each].iter().filter_map(grid) {
            grid.repeat_down(expert, rows / each, &mut bytes)?;
        }
        if !self.mapping.alternates {
            return Ok(bytes);
        }
        let half = |first| bytes.chunks(bytes.len() / rows).skip(first).step_by(2);
        Ok(Vec::from_iter(half(0).chain(half(1))).concat())
    }
}

fn upload(ctx: &Context, bytes: &[u8], out: ViewMut<'_, Dyn>) -> Result<()> {
    let shape = out.region.shape();
    match out.region.dtype {
        DType::F32 => {
            let scales: Vec<f32> = bytemuck::pod_collect_to_vec(bytes);
            ctx.copy(View::new(&scales, shape)?, out.typed::<f32>()?)
        }
        _ => ctx.copy(View::new(bytes, shape)?, out.reinterpret::<u8>()?),
    }
}

impl Model {
    /// Reads a tensor that is [`Held::Packed`]: these routed experts, which are global numbers in
    /// ascending order, or a shared expert as a stack of one.
    ///
    /// Codes and scales are the stored ones. A global scale that divides becomes its reciprocal. For
    /// [`with_fp8_experts`](Self::with_fp8_experts), one expert at a time is held in f32.
    pub fn read_packed(
        &self,
        ctx: &Context,
        layer: usize,
        role: Role,
        experts: &[usize],
    ) -> Result<PackedWeights> {
        let block = self.block(layer)?;
        let located = block.get(role)?;
        let tensor = &located.tensor;
        ensure!(tensor.held == Held::Packed, "{:?} is not packed: use `read`", tensor.key);
        let experts = if role.is_expert_parallel() { experts } else { &[0] };
        check_experts(&tensor.key, experts, tensor.shape[0])?;
        match located.packing().filter(|_| !self.is_dequantized) {
            Some(packing) => packing.read(ctx, experts),
            None => quantize(ctx, &block, located, experts),
        }
    }
}

fn quantize(
    ctx: &Context,
    block: &Block,
    located: &Located,
    experts: &[usize],
) -> Result<PackedWeights> {
    let rows = located.tensor.shape[1];
    let cols = located.tensor.shape[2];
    let none = Matrix::<f32>::zeros(ctx, [0, cols])?;
    let format = PackedWeights::quantize_fp8(ctx, none.view(), 0)?.format();
    let mut packed = PackedWeights::zeros(ctx, format, experts.len(), [rows, cols])?;
    for (local, &expert) in experts.iter().enumerate() {
        let source = block.values(located, &[expert], DType::F32)?;
        let values = to_vec::<f32>(&source)?;
        check_quantizable(&values, &source)?;
        let values = Matrix::from_slice(ctx, &values, [rows, cols])?;
        let one = PackedWeights::quantize_fp8(ctx, values.view(), 1)?;
        let own = local * rows..(local + 1) * rows;
        ctx.copy(one.codes(), packed.codes_mut().slice_rows(own.clone())?)?;
        ctx.copy(one.scales(), packed.scales_mut().slice_rows(own)?)?;
    }
    Ok(packed)
}
