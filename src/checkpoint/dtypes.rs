//! The classes of element types that conversions tell apart.

use crate::DType;

/// Whether casts lead from and to this type.
pub(crate) fn is_castable(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

/// Whether this is a type of codes that may have scales.
pub(crate) fn is_fp8(dtype: DType) -> bool {
    matches!(dtype, DType::F8E4M3 | DType::F8E5M2)
}
