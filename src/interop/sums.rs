//! Gradients in their tensors' types.

use crate::model::ByRole;
use crate::{Context, DType, Dyn, Matrix, Result, ViewMut, bf16, ops};

/// Lends `add` zeros in f32, and writes what it makes of them to `grads`.
pub(super) fn sum_in_f32(
    ctx: &Context,
    mut grads: ByRole<ViewMut<'_, Dyn>>,
    add: impl FnOnce(&mut ByRole<ViewMut<'_, f32>>) -> Result<()>,
) -> Result<()> {
    let roles = Vec::from_iter(grads.iter().map(|(role, _)| role));
    let mut sums = ByRole::default();
    let mut narrow = Vec::new();
    for (role, grad) in roles.into_iter().filter_map(|role| Some((role, grads.take(role)?))) {
        match grad.dtype() {
            DType::F32 => sums.insert(role, cleared(ctx, grad.typed()?)?),
            _ => narrow.push((role, zeros(ctx, grad.shape())?, grad.typed::<bf16>()?)),
        }
    }
    for (role, sum, _) in &mut narrow {
        sums.insert(*role, sum.view_mut());
    }
    add(&mut sums)?;
    narrow.into_iter().try_for_each(|(_, sum, grad)| ops::cast(ctx, &sum, grad))
}

/// Mapping new host memory takes several times as long as clearing it. A GPU's driver has a pool, which
/// the framework can use too.
fn zeros(ctx: &Context, shape: [usize; 2]) -> Result<Matrix<f32>> {
    if ctx.is_cuda() {
        return Matrix::zeros(ctx, shape);
    }
    let mut zeros = Matrix::scratch(ctx, shape)?;
    ctx.fill(&mut zeros, 0).map(|()| zeros)
}

/// A binding's buffer may hold anything.
fn cleared<'a>(ctx: &Context, mut sum: ViewMut<'a, f32>) -> Result<ViewMut<'a, f32>> {
    ctx.fill(sum.view_mut(), 0).map(|()| sum)
}
