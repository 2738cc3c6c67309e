//! Describes a FlexCheckpoint of whole tensors.

use std::collections::HashSet;

use super::names::{DTYPES, NAME_TABLE, SPLIT_TABLE, pickled_as};
use crate::checkpoint::dtypes::is_fp8;
use crate::checkpoint::formats::pickle::{Writer, numpy};
use crate::checkpoint::formats::safetensors;
use crate::checkpoint::output::{OutputFile, OutputTensor, Segment, fill_files};
use crate::error::ensure;
use crate::shard::rect::Rect;
use crate::{DType, Result};

const MODULE: &str = "paddle.distributed.flex_checkpoint.dcp.metadata";

/// The most that Paddle can slice, as it does while it loads.
const MAX_AXES: usize = 6;

/// The files of a FlexCheckpoint with id 0, its index last. No data file has a name in `taken`.
/// `notes` is told if Paddle needs an argument to load it.
pub(crate) fn write<'a>(
    tensors: &[OutputTensor<'a>],
    max_file_bytes: usize,
    taken: &[String],
    notes: &mut Vec<String>,
) -> Result<Vec<OutputFile>> {
    for OutputTensor { key, dtype, shape } in tensors {
        // Paddle can save these two, but not load them.
        let loads = dtype_name(*dtype).is_some() && !matches!(dtype, DType::U32 | DType::U64);
        ensure!(loads, "{key:?} is {dtype}, a type that Paddle cannot load");
        let axes = shape.len();
        ensure!(axes <= MAX_AXES, "{key:?} has {axes} axes, and Paddle's limit is {MAX_AXES}");
    }
    let obstacle = tensors.iter().find_map(obstacle_to_pickle);
    notes.extend(obstacle.iter().map(|obstacle| {
        format!("the data is in safetensors files, because {obstacle}: pass safetensors=True to paddle.distributed.load_state_dict")
    }));
    let extension = if obstacle.is_some() { "safetensors" } else { "distcp" };
    let taken: HashSet<_> = taken.iter().collect();
    let names = (0..).map(|n| format!("{n}_0.{extension}")).filter(|name| !taken.contains(name));
    // In safetensors, Paddle fails on an empty tensor unless it is alone in its file and one byte
    // wide. The index keeps its type.
    let is_apart = |tensor: &OutputTensor<'_>| obstacle.is_some() && tensor.bytes() == 0;
    let stored = |&tensor: &OutputTensor<'a>| match is_apart(&tensor) {
        true => OutputTensor { dtype: DType::U8, ..tensor },
        false => tensor,
    };
    let stored: Vec<_> = tensors.iter().map(stored).collect();
    let (apart, together): (Vec<_>, Vec<_>) =
        (0..tensors.len()).partition(|&n| is_apart(&tensors[n]));
    let groups =
        fill_files(together.iter().map(|&n| (n, tensors[n].key)), max_file_bytes, |&(n, key)| {
            (key, tensors[n].bytes())
        });
    let groups = groups.into_iter().map(|group| group.into_iter().map(|(n, _)| n).collect());
    let groups: Vec<_> = names.zip(groups.chain(apart.into_iter().map(|n| vec![n]))).collect();

    let index = OutputFile { name: "0.metadata".to_owned(), segments: index(tensors, &groups) };
    let data = |(name, chosen): (String, Vec<usize>)| match obstacle {
        Some(_) => safetensors::whole_tensors(name, &[], &stored, chosen),
        None => Ok(OutputFile { name, segments: pickled(tensors, &chosen) }),
    };
    groups.into_iter().map(data).chain([Ok(index)]).collect()
}

fn dtype_name(dtype: DType) -> Option<&'static str> {
    DTYPES.iter().find(|row| row.0 == dtype).map(|row| row.1)
}

fn obstacle_to_pickle(&OutputTensor { key, dtype, .. }: &OutputTensor<'_>) -> Option<String> {
    if is_fp8(dtype) {
        return Some(format!("Paddle would load {key:?} from a pickle as int8"));
    }
    matches!(key, NAME_TABLE | SPLIT_TABLE)
        .then(|| format!("Paddle's pickles reserve the key {key:?}"))
}

fn pickled(tensors: &[OutputTensor<'_>], chosen: &[usize]) -> Vec<Segment> {
    Writer::pickle(|out| {
        out.dict(|out| {
            for &number in chosen {
                let tensor = tensors[number];
                let data = Segment::Data { tensor: number, rect: Rect::whole(tensor.shape) };
                let dtype = pickled_as(tensor.dtype);
                numpy::write_array(out.text(tensor.key), dtype, tensor.shape, |out| {
                    out.payload(tensor.bytes(), data)
                });
            }
            out
        })
    })
}

fn index(tensors: &[OutputTensor<'_>], files: &[(String, Vec<usize>)]) -> Vec<Segment> {
    let places =
        files.iter().flat_map(|(name, chosen)| chosen.iter().map(move |&n| (&tensors[n], name)));
    Writer::pickle(|out| {
        out.object(MODULE, "Metadata", |out| {
            out.text("state_dict_metadata").dict(|out| tensors.iter().fold(out, describe));
            out.text("storage_metadata")
                .dict(|out| places.fold(out, |out, (tensor, name)| place(out, tensor).text(name)));
            out.text("flat_mapping").dict(|out| {
                tensors
                    .iter()
                    .fold(out, |out, tensor| out.text(tensor.key).tuple(|out| out.text(tensor.key)))
            })
        })
    })
}

fn describe<'w>(out: &'w mut Writer, tensor: &OutputTensor<'_>) -> &'w mut Writer {
    let dtype = dtype_name(tensor.dtype).expect("the types have been checked");
    out.text(tensor.key).list(|out| {
        out.object(MODULE, "LocalTensorMetadata", |out| {
            whole(out, tensor).text("dtype").text(dtype).text("global_shape").sizes(tensor.shape)
        })
    })
}

fn place<'w>(out: &'w mut Writer, tensor: &OutputTensor<'_>) -> &'w mut Writer {
    out.object(MODULE, "LocalTensorIndex", |out| {
        whole(out, tensor).text("tensor_key").text(tensor.key).text("replica_id").none()
    })
}

/// The fields that both records of a piece have.
fn whole<'w>(out: &'w mut Writer, tensor: &OutputTensor<'_>) -> &'w mut Writer {
    let Rect { offset, shape } = Rect::whole(tensor.shape);
    out.text("global_offset").sizes(&offset).text("local_shape").sizes(&shape);
    out.text("is_flattened").bool(false).text("flattened_range").none()
}
