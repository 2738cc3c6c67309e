//! How PyTorch pickles a type and a tensor.

use crate::checkpoint::formats::pickle::Object;
use crate::shard::rect::Dims;
use crate::{DType, Result};

/// The name of each type, and of its class of storage if it has one.
const DTYPES: [(DType, &str, Option<&str>); 16] = [
    (DType::Bool, "bool", Some("BoolStorage")),
    (DType::U8, "uint8", Some("ByteStorage")),
    (DType::I8, "int8", Some("CharStorage")),
    (DType::U16, "uint16", None),
    (DType::I16, "int16", Some("ShortStorage")),
    (DType::U32, "uint32", None),
    (DType::I32, "int32", Some("IntStorage")),
    (DType::U64, "uint64", None),
    (DType::I64, "int64", Some("LongStorage")),
    (DType::F16, "float16", Some("HalfStorage")),
    (DType::BF16, "bfloat16", Some("BFloat16Storage")),
    (DType::F32, "float32", Some("FloatStorage")),
    (DType::F64, "float64", Some("DoubleStorage")),
    (DType::F8E4M3, "float8_e4m3fn", None),
    (DType::F8E5M2, "float8_e5m2", None),
    (DType::F8E8M0, "float8_e8m0fnu", None),
];

/// The type that a dtype or a class of storage stands for.
pub(super) fn dtype(object: Object<'_>) -> Result<DType> {
    let Some(("torch", name)) = object.global() else { return Err(object.is_not("a dtype")) };
    let found = DTYPES.iter().find(|row| row.1 == name || row.2 == Some(name)).map(|row| row.0);
    found.ok_or_else(|| object.unsupported(format_args!("a tensor has the type {object}")))
}

/// A view of a storage. The offset and the strides count elements.
pub(super) struct PickledTensor<'p> {
    pub dtype: DType,
    pub storage: &'p str,
    pub offset: u64,
    pub shape: Dims,
    pub strides: Dims,
}

impl<'p> PickledTensor<'p> {
    pub fn read(mut object: Object<'p>) -> Result<Self> {
        if object.class() == Some(("torch._utils", "_rebuild_parameter")) {
            [object, _, _] = object.arguments()?;
        }
        let names_dtype = match object.class() {
            Some(("torch._utils", "_rebuild_tensor_v2")) => false,
            Some(("torch._utils", "_rebuild_tensor_v3")) => true,
            Some(_) => {
                return Err(object
                    .unsupported(format_args!("a tensor is not a plain dense one, but {object}")));
            }
            None => return Err(object.is_not("a tensor")),
        };
        let arguments: Vec<_> = object.argument_list()?.items()?.collect();
        let ([storage, offset, shape, strides, _requires_grad, _hooks], rest) = arguments
            .split_first_chunk()
            .ok_or_else(|| object.is_not("a call with six arguments"))?;
        let [_, class, name, _device, _len] = storage.persistent_id()?.tuple()?;
        let (element, flags) = match rest {
            [element, flags @ ..] if names_dtype => (*element, flags),
            flags => (class, flags),
        };
        for flags in flags.iter().filter(|flags| !flags.is_none()) {
            // Such a flag changes the values that the stored elements stand for.
            if let Some((flag, _)) = flags.pairs()?.next() {
                return Err(object.unsupported(format_args!(
                    "a tensor is a view with the flag {:?}",
                    flag.text()?
                )));
            }
        }
        Ok(Self {
            dtype: dtype(element)?,
            storage: name.text()?,
            offset: offset.size()?,
            shape: shape.dims()?,
            strides: strides.dims()?,
        })
    }
}
