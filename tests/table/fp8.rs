//! What the families that read or write FP8 share: its forms, and their limits.

use fused_moe::ScaleLayout::{self, ColumnMajor, RowMajor};
use fused_moe::{Block, Recipe};
use serde_json::{Value, json};

use super::traffic::{Job, Limits};
use crate::common::ops::Form;

pub const ROW_BLOCKS: [Block; 2] = [Block::B1x128, Block::B1x32];
pub const LAYOUTS: [ScaleLayout; 3] =
    [ScaleLayout::RowMajor, ScaleLayout::ColumnMajor, ScaleLayout::PackedUe8m0];

pub const ROWS: Form = Form::new(Block::B1x128, Recipe::PaddlePow2);
pub const COLUMNS: Form = Form::new(Block::B128x1, Recipe::PaddlePow2);
pub const TRANSPOSED: [Form; 2] =
    [COLUMNS.transposed(), COLUMNS.transposed().with_layout(ColumnMajor)];
/// What a GEMM takes on Hopper.
pub const OPERAND: Form = ROWS.with_layout(ColumnMajor);
/// One run of block tiles, where it goes down.
pub const TALL: usize = 256;

pub fn name(form: Form) -> String {
    let way =
        if form.grouped { " grouped" } else { ["", " transposed"][usize::from(form.transposed)] };
    format!("{} {} {:?}{way}", form.dtype, form.block, form.layout)
}

/// `forms` in each of the job's formats.
pub fn in_formats(job: &Job<'_>, forms: impl IntoIterator<Item = Form>) -> Vec<Form> {
    let formats = job.formats();
    forms
        .into_iter()
        .flat_map(|form| formats.iter().map(move |&dtype| Form { dtype, ..form }))
        .collect()
}

pub fn row_forms() -> impl Iterator<Item = Form> {
    ROW_BLOCKS.into_iter().flat_map(|block| LAYOUTS.map(|layout| Form { block, layout, ..ROWS }))
}

/// A token's rows lie far apart. In a layout in which neighbouring scales belong to different rows,
/// each scale, or word of packed ones, can therefore take a sector to itself. These are the figures
/// that `unzip` and `quantize_unzip` reach on the first model.
pub fn scattered(form: Form) -> [Limits; 2] {
    let figures = match (form.block, form.layout) {
        (_, RowMajor) => return [Limits::USUAL; 2],
        (Block::B1x128, ColumnMajor) => [(1.11, 0.92), (1.19, 0.84)],
        (Block::B1x128, _) => [(1.05, 0.95), (1.06, 0.95)],
        (_, ColumnMajor) => [(1.39, 0.78), (1.69, 0.59)],
        _ => [(1.17, 0.88), (1.19, 0.84)],
    };
    figures.map(|(traffic, used)| Limits { traffic, used, ..Limits::USUAL })
}

pub fn unzipped_forms(job: &Job<'_>) -> Vec<Form> {
    row_forms().filter(|form| form.layout == RowMajor || job.is_first()).collect()
}

/// A form for the peer, which names blocks as they lie in the input.
pub fn for_peer(form: Form) -> Value {
    json!({
        "block": form.stored(form.block.shape()), "pow2": form.recipe.is_pow2(),
        "codes": form.dtype.name(), "layout": format!("{:?}", form.layout),
        "transposed": form.transposed
    })
}
