//! How the partials of a tensor become its value.

use std::ops::{Add, Div, Mul};

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{DType, Error, ErrorKind, Result};

/// How partials are combined, element by element and in the order of their indices.
///
/// f16, bf16 and f32 partials are combined in f32, and rounded once. Integers are exact, or
/// overflow is an error. FP8 cannot be reduced.
#[doc(alias("ReduceOp", "ReduceType"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum.
    #[default]
    Sum,
    /// The sum divided by the number of partials. Only for floats.
    Avg,
    /// The largest partial, or NaN if any is.
    Max,
    /// The smallest partial, or NaN if any is.
    Min,
    /// The product.
    Product,
    /// 1 if any partial is not zero. Only for integers and `bool`.
    Any,
    /// 1 if no partial is zero. Only for integers and `bool`.
    All,
}

impl Reduction {
    pub(crate) fn supports(self, dtype: DType) -> bool {
        match dtype {
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 => {
                !matches!(self, Self::Any | Self::All)
            }
            DType::Bool => matches!(self, Self::Any | Self::All | Self::Max | Self::Min),
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => self != Self::Avg,
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => self != Self::Avg,
            _ => false,
        }
    }

    /// `partials` is `count` runs of elements of a [supported](Self::supports) type. The first run
    /// gets the result.
    pub(crate) fn apply(self, dtype: DType, partials: &mut [u8], count: usize) -> Result<()> {
        match dtype {
            DType::F16 => self.floats(partials, count, count as f32, f16::to_f32, f16::from_f32),
            DType::BF16 => self.floats(partials, count, count as f32, bf16::to_f32, bf16::from_f32),
            DType::F32 => self.floats(partials, count, count as f32, |x: f32| x, |x| x),
            DType::F64 => self.floats(partials, count, count as f64, |x: f64| x, |x| x),
            DType::I8 => return self.integers::<i8>(partials, count),
            DType::I16 => return self.integers::<i16>(partials, count),
            DType::U16 => return self.integers::<u16>(partials, count),
            DType::I32 => return self.integers::<i32>(partials, count),
            DType::U32 => return self.integers::<u32>(partials, count),
            DType::I64 => return self.integers::<i64>(partials, count),
            DType::U64 => return self.integers::<u64>(partials, count),
            _ => return self.integers::<u8>(partials, count),
        }
        Ok(())
    }

    fn floats<T: bytemuck::Pod, W>(
        self,
        partials: &mut [u8],
        count: usize,
        divisor: W,
        widen: impl Fn(T) -> W,
        narrow: impl Fn(W) -> T,
    ) where
        W: Copy + PartialOrd + Add<Output = W> + Mul<Output = W> + Div<Output = W>,
    {
        let (first, rest) = partials.split_at_mut(partials.len() / count);
        let mut totals: Vec<W> = elements(first).map(&widen).collect();
        let is_nan = |x: W| x.partial_cmp(&x).is_none();
        for partial in rest.chunks_exact(first.len().max(1)) {
            let pairs = totals.iter_mut().zip(elements(partial).map(&widen));
            match self {
                Self::Max => {
                    pairs.filter(|(a, b)| *b > **a || is_nan(*b)).for_each(|(a, b)| *a = b)
                }
                Self::Min => {
                    pairs.filter(|(a, b)| *b < **a || is_nan(*b)).for_each(|(a, b)| *a = b)
                }
                Self::Product => pairs.for_each(|(a, b)| *a = *a * b),
                _ => pairs.for_each(|(a, b)| *a = *a + b),
            }
        }
        for (out, total) in first.chunks_exact_mut(size_of::<T>()).zip(totals) {
            let total = if self == Self::Avg { total / divisor } else { total };
            out.copy_from_slice(bytemuck::bytes_of(&narrow(total)));
        }
    }

    fn integers<T>(self, partials: &mut [u8], count: usize) -> Result<()>
    where
        T: bytemuck::Pod + Into<i128> + TryFrom<i128>,
    {
        let len = partials.len() / count;
        let size = size_of::<T>();
        for at in (0..len).step_by(size) {
            let partial =
                |i: usize| bytemuck::pod_read_unaligned::<T>(&partials[i * len + at..][..size]);
            let mut values = (0..count).map(|i| partial(i).into());
            let total: Option<i128> = match self {
                Self::Max => values.max(),
                Self::Min => values.min(),
                Self::Any => Some(values.any(|value| value != 0).into()),
                Self::All => Some(values.all(|value| value != 0).into()),
                // Saturating, so that a later zero still gives zero.
                Self::Product => values.reduce(i128::saturating_mul),
                _ => Some(values.sum()),
            };
            let total = total.and_then(|total| T::try_from(total).ok()).ok_or_else(|| {
                let name = std::any::type_name::<T>();
                Error::new(
                    ErrorKind::Argument,
                    format!("the {self:?} of its partials overflows {name}"),
                )
            })?;
            partials[at..at + size].copy_from_slice(bytemuck::bytes_of(&total));
        }
        Ok(())
    }
}

fn elements<T: bytemuck::Pod>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned)
}
