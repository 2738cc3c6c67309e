//! The `moe_layer` example, compiled into the tests so that they can run it anywhere.

#[path = "../../examples/moe_layer/backward.rs"]
mod backward;
#[path = "../../examples/moe_layer/files.rs"]
mod files;
#[path = "../../examples/moe_layer/job.rs"]
mod job;
#[path = "../../examples/moe_layer/model.rs"]
mod model;
#[path = "../../examples/moe_layer/report.rs"]
mod report;
#[path = "../../examples/moe_layer/tensors.rs"]
mod tensors;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use clap::Parser;
use fused_moe::Context;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::Outcome;

pub struct Run {
    pub printed: String,
    pub output: Vec<f32>,
    pub output_shape: Vec<usize>,
    pub ids: Vec<i32>,
    pub ids_shape: Vec<usize>,
    /// The shape and the values of each tensor whose name begins with `grad_`.
    pub grads: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    /// The same for `grad.`.
    pub stored_grads: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

impl Run {
    pub fn output_bits(&self) -> &[u32] {
        bytemuck::cast_slice(&self.output)
    }
}

/// Runs the example with these flags and paths, and gives what it prints.
pub fn run(flags: &str, paths: &[(&str, &Path)]) -> Outcome<String> {
    let mut line: Vec<OsString> =
        format!("moe_layer {flags}").split_whitespace().map(Into::into).collect();
    line.extend(paths.iter().flat_map(|&(flag, path)| [flag.into(), path.into()]));
    Ok(job::run(&job::Args::try_parse_from(line)?)?.to_string())
}

/// Runs the example on the device of `ctx`, and reads its output file back.
pub fn run_on(ctx: &Context, flags: &str, model: &Path, input: &Path) -> Outcome<Run> {
    run_with(ctx, flags, &[("--model", model), ("--input", input)])
}

pub fn run_with(ctx: &Context, flags: &str, paths: &[(&str, &Path)]) -> Outcome<Run> {
    let folder = tempfile::tempdir()?;
    let output = folder.path().join("out put.safetensors");
    let flags = format!("{flags} --device {}", if ctx.is_cuda() { "cuda" } else { "cpu" });
    let printed = run(&flags, &[paths, &[("--output", &*output)]].concat())?;
    let bytes = std::fs::read(output)?;
    let file = SafeTensors::deserialize(&bytes)?;
    let (output, ids) = (file.tensor("output")?, file.tensor("topk_experts")?);
    assert_eq!([output.dtype(), ids.dtype()], [Dtype::F32, Dtype::I32]);
    let grads = |prefix| {
        let named = file.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(name, grad)| {
            assert_eq!(grad.dtype(), Dtype::F32);
            (name.to_owned(), (grad.shape().to_vec(), bytemuck::pod_collect_to_vec(grad.data())))
        });
        named.collect()
    };
    Ok(Run {
        grads: grads("grad_"),
        stored_grads: grads("grad."),
        printed,
        output: bytemuck::pod_collect_to_vec(output.data()),
        output_shape: output.shape().to_vec(),
        ids: bytemuck::pod_collect_to_vec(ids.data()),
        ids_shape: ids.shape().to_vec(),
    })
}

/// Writes named tensors of these shapes as bf16.
pub fn write_bf16(path: &Path, tensors: &[(&str, &[usize], &[f32])]) -> Outcome {
    let narrow = |values: &[f32]| {
        values.iter().flat_map(|&v| fused_moe::bf16::from_f32(v).to_le_bytes()).collect()
    };
    let data: Vec<Vec<u8>> = tensors.iter().map(|(_, _, values)| narrow(values)).collect();
    let view = |((name, shape, _), data): (&(&str, &[usize], _), _)| {
        Ok((name.to_string(), TensorView::new(Dtype::BF16, shape.to_vec(), data)?))
    };
    let views: Vec<_> =
        tensors.iter().zip(data.iter().map(Vec::as_slice)).map(view).collect::<Outcome<_>>()?;
    Ok(safetensors::serialize_to_file(views, None, path)?)
}
