//! The types of the example's tensors, and how it writes its output.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use fused_moe::{Context, Matrix, bf16};

/// The types that this example computes in.
pub trait Real: fused_moe::Float {
    fn from_f32(value: f32) -> Self;
    fn to_f32(self) -> f32;
}

impl Real for f32 {
    fn from_f32(value: f32) -> Self {
        value
    }

    fn to_f32(self) -> f32 {
        self
    }
}

impl Real for bf16 {
    fn from_f32(value: f32) -> Self {
        bf16::from_f32(value)
    }

    fn to_f32(self) -> f32 {
        bf16::to_f32(self)
    }
}

pub fn upload<T: Real>(ctx: &Context, values: &[f32], cols: usize) -> Result<Matrix<T>> {
    let rounded: Vec<T> = values.iter().map(|&value| T::from_f32(value)).collect();
    Ok(Matrix::from_slice(ctx, &rounded, [values.len() / cols, cols])?)
}

pub fn download<T: Real>(ctx: &Context, matrix: &Matrix<T>) -> Result<Vec<f32>> {
    Ok(matrix.to_vec(ctx)?.into_iter().map(T::to_f32).collect())
}

/// Writes a file beside its place and then renames it, so that it is never there in part.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let create = |path: &Path| File::create_new(path);
    let mut file = tempfile::Builder::new().make_in(path.parent().unwrap_or(path), create)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}

/// Uniform values with a mean of 0 and this standard deviation.
pub fn random<T: Real>(seed: u64, len: usize, deviation: f32) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let width = deviation * 12f32.sqrt();
    (0..len).map(|_| T::from_f32((rng.f32() - 0.5) * width)).collect()
}
