//! The published layouts of quantised weights, a row each.

use serde::{Deserialize, Serialize};

use crate::DType;
use crate::checkpoint::dtypes::is_castable;
use crate::shard::names::SCALE_SUFFIX;

/// What a stored tensor is to its weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    Codes,
    Scales,
    /// Packed 4-bit zero points, one for each scale.
    Zeros,
    /// A second scale, which all the others share.
    GlobalScale,
    /// A static scale of the activations. The weight's values do not depend on it.
    InputScale,
    /// The weight's shape, which padding hides.
    Shape,
}

/// What a code stands for. Of packed ones, the low nibble comes first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Code {
    /// e4m3 or e5m2, as its tensor's type says.
    Fp8,
    /// Two in a byte.
    E2m1,
    /// Eight in an `i32`. The zero point is 8 unless one is stored.
    Int4,
}

impl Code {
    /// How many are in one element of their tensor.
    pub fn packing(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::E2m1 => 2,
            Self::Int4 => 8,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Fp8 => "fp8",
            Self::E2m1 => "e2m1",
            Self::Int4 => "int4",
        }
    }
}

/// How a part's key follows from the weight's.
#[derive(Clone, Copy)]
enum PartName {
    Suffix(&'static str),
    /// In place of a last `weight`, or else a suffix after `_`.
    Sibling(&'static str),
}

struct Row {
    code: Code,
    codes: &'static str,
    scales: PartName,
    /// The parts that not every layout has.
    others: &'static [(Role, PartName)],
}

/// A layout of a quantised weight in a file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Storage {
    /// DeepSeek-V3's block FP8, MXFP8, and what this crate saves.
    Fp8ScaleInv,
    /// Static FP8, and the FP8 of compressed-tensors and ModelOpt.
    Fp8WeightScale,
    DeepseekV4Fp8,
    DeepseekV4Fp4,
    GptOssMxfp4,
    ModeloptNvfp4,
    CtNvfp4,
    CtMxfp4,
    CtInt4,
}

/// What may follow a weight's key in that of its codes.
pub(super) const CODE_SUFFIXES: [&str; 3] = ["_packed", "_blocks", ""];

impl Storage {
    fn row(self) -> Row {
        use PartName::{Sibling, Suffix};
        const INPUT: (Role, PartName) = (Role::InputScale, Sibling("input_scale"));
        const SCALE: PartName = Suffix("_scale");
        let row = |code, codes, scales, others| Row { code, codes, scales, others };
        match self {
            Self::Fp8ScaleInv => {
                let others = &[(Role::InputScale, Sibling("activation_scale"))];
                row(Code::Fp8, "", Suffix(SCALE_SUFFIX), others)
            }
            Self::Fp8WeightScale => row(Code::Fp8, "", SCALE, &[INPUT]),
            Self::DeepseekV4Fp8 => row(Code::Fp8, "", Sibling("scale"), &[]),
            Self::DeepseekV4Fp4 => row(Code::E2m1, "", Sibling("scale"), &[]),
            Self::GptOssMxfp4 => row(Code::E2m1, "_blocks", Suffix("_scales"), &[]),
            Self::ModeloptNvfp4 => {
                row(Code::E2m1, "", SCALE, &[(Role::GlobalScale, Suffix("_scale_2")), INPUT])
            }
            Self::CtNvfp4 => {
                let others = &[
                    (Role::GlobalScale, Suffix("_global_scale")),
                    (Role::InputScale, Sibling("input_global_scale")),
                ];
                row(Code::E2m1, "_packed", SCALE, others)
            }
            Self::CtMxfp4 => row(Code::E2m1, "_packed", SCALE, &[]),
            Self::CtInt4 => {
                let others =
                    &[(Role::Zeros, Suffix("_zero_point")), (Role::Shape, Suffix("_shape")), INPUT];
                row(Code::Int4, "_packed", SCALE, others)
            }
        }
    }

    pub fn code(self) -> Code {
        self.row().code
    }

    /// Whether the global scale divides the others.
    pub fn divides(self) -> bool {
        self == Self::CtNvfp4
    }

    /// The shape of a part that is one number.
    pub(super) fn lone_shape(self) -> &'static [usize] {
        if self == Self::CtNvfp4 { &[1] } else { &[] }
    }

    /// Whether the parts of a weight of this name have its last two axes swapped.
    pub(super) fn transposes(self, weight: &str) -> bool {
        self == Self::GptOssMxfp4 && !weight.ends_with(".weight")
    }

    /// The key of the weight whose codes would have this one.
    pub fn weight_key(self, codes: &str) -> Option<&str> {
        codes.strip_suffix(self.row().codes)
    }

    /// The key of a part of a weight, if this layout has such a part.
    pub fn key(self, weight: &str, role: Role) -> Option<String> {
        let row = self.row();
        let name = match role {
            Role::Codes => PartName::Suffix(row.codes),
            Role::Scales => row.scales,
            _ => row.others.iter().find(|other| other.0 == role)?.1,
        };
        Some(match (name, weight.strip_suffix(".weight")) {
            (PartName::Suffix(suffix), _) => format!("{weight}{suffix}"),
            (PartName::Sibling(name), Some(module)) => format!("{module}.{name}"),
            (PartName::Sibling(name), None) => format!("{weight}_{name}"),
        })
    }

    /// Whether a part may have this type. Scales in bytes are e8m0.
    pub(crate) fn takes(self, role: Role, dtype: DType) -> bool {
        let is_exponent = matches!(dtype, DType::U8 | DType::F8E8M0);
        match (role, self.code()) {
            (Role::Codes, Code::Fp8) => matches!(dtype, DType::F8E4M3 | DType::F8E5M2),
            (Role::Codes, Code::E2m1) => matches!(dtype, DType::U8 | DType::I8 | DType::F4E2M1x2),
            (Role::Codes, Code::Int4) | (Role::Zeros, _) => dtype == DType::I32,
            (Role::Scales, _) => match self {
                Self::ModeloptNvfp4 | Self::CtNvfp4 => dtype == DType::F8E4M3,
                Self::GptOssMxfp4 | Self::CtMxfp4 => is_exponent,
                Self::CtInt4 => is_castable(dtype),
                _ => is_castable(dtype) || is_exponent,
            },
            (Role::GlobalScale | Role::InputScale, _) => is_castable(dtype),
            (Role::Shape, _) => matches!(dtype, DType::I32 | DType::I64),
        }
    }
}
