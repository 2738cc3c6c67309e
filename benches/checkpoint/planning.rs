//! DeepSeek-V3's shapes going from 1,024 ranks to 384, from metadata alone.
//!
//! The checkpoint is a real manifest over files that are all holes, and nothing reads them.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use fused_moe::checkpoint::{Checkpoint, ConvertOptions, LoadOptions, convert};
use fused_moe::comm::ThreadComm;
use fused_moe::shard::{Layout, ShardingV2, StateDict, TensorSpec};
use fused_moe::{Context, DType, Matrix};

use crate::measure::with_peak;
use crate::scratch;

const HIDDEN: usize = 7168;
const BLOCK_BYTES: usize = 4 << 20;

/// Each weight with its master and two moments.
fn tensors(layers: usize, experts: usize) -> Vec<TensorSpec> {
    let mut weights = vec![
        ("model.embed_tokens".to_owned(), vec![129_280, HIDDEN]),
        ("lm_head".into(), vec![129_280, HIDDEN]),
    ];
    for layer in 0..layers {
        let mut add = |name: &str, shape: &[usize]| {
            weights.push((format!("model.layers.{layer}.{name}"), shape.to_vec()))
        };
        ["input_layernorm", "post_attention_layernorm"]
            .iter()
            .for_each(|name| add(name, &[HIDDEN]));
        add("self_attn.q_a_proj", &[1536, HIDDEN]);
        add("self_attn.q_b_proj", &[24_576, 1536]);
        add("self_attn.kv_a_proj_with_mqa", &[576, HIDDEN]);
        add("self_attn.kv_b_proj", &[32_768, 512]);
        add("self_attn.o_proj", &[HIDDEN, 16_384]);
        let mut blocks = vec![("mlp".to_owned(), 18_432)];
        if layer >= 3 {
            add("mlp.gate", &[experts, HIDDEN]);
            blocks = (0..experts).map(|expert| (format!("mlp.experts.{expert}"), 2048)).collect();
            blocks.push(("mlp.shared_experts".into(), 2048));
        }
        for (block, inner) in blocks {
            ["gate", "up"]
                .iter()
                .for_each(|name| add(&format!("{block}.{name}_proj"), &[inner, HIDDEN]));
            add(&format!("{block}.down_proj"), &[HIDDEN, inner]);
        }
    }
    let states = [
        ("", DType::BF16),
        (".w_0", DType::F32),
        (".moment1_0", DType::F32),
        (".moment2_0", DType::F32),
    ];
    let with_state = |(name, shape): (String, Vec<_>)| {
        states.map(|(end, dtype)| TensorSpec::new(format!("{name}.weight{end}"), dtype, &*shape))
    };
    weights.into_iter().flat_map(with_state).collect()
}

fn layout([stages, tp, dp, ep]: [usize; 4]) -> Result<Layout> {
    let degrees =
        Layout::builder().stages(stages).tensor_parallel(tp).data_parallel(dp).expert_parallel(ep);
    Ok(degrees.sharding(ShardingV2::default()).build()?)
}

/// Gives the number of pieces.
fn write_hollow(folder: &Path, tensors: &[TensorSpec], layout: &Layout) -> Result<usize> {
    let assignment = layout.assign(tensors)?;
    let mut ends = vec![0; layout.ranks()];
    let mut count = 0;
    let mut text = format!(
        r#"{{"format":"fused-moe","version":1,"ranks":{},"attachments":{{}},"state":{{}},"tensors":{{"#,
        ends.len()
    );
    for (i, tensor) in tensors.iter().enumerate() {
        let mut pieces = Vec::new();
        for (share, ranks) in assignment.holders(i) {
            let file = ranks[i % ranks.len()];
            for piece in share.pieces() {
                let start = ends[file];
                let offset = piece.offset();
                let shape = piece.shape();
                pieces.push(format!(
                    r#"{{"file":{file},"start":{start},"offset":{offset:?},"shape":{shape:?}}}"#
                ));
                ends[file] += (piece.len() * tensor.dtype().size()).next_multiple_of(8);
            }
        }
        let comma = if i == 0 { "" } else { "," };
        let dtype = tensor.dtype().name().to_uppercase();
        write!(
            text,
            r#"{comma}"{}":{{"dtype":"{dtype}","shape":{:?},"pieces":[{}]}}"#,
            tensor.key(),
            tensor.shape(),
            pieces.join(",")
        )?;
        count += pieces.len();
    }
    let mut files = Vec::new();
    for (rank, bytes) in ends.into_iter().enumerate() {
        File::create_new(folder.join(rank.to_string()))?.set_len(bytes as u64)?;
        let sums = "00000000".repeat(bytes.div_ceil(BLOCK_BYTES));
        files.push(format!(r#"{{"name":"{rank}","rank":{rank},"bytes":{bytes},"block_bytes":{BLOCK_BYTES},"crc32c":"{sums}"}}"#));
    }
    let text = format!(r#"{text}}},"files":[{}]"#, files.join(",")).replace(' ', "");
    let sealed = format!(r#"{text},"crc32c":"{:08x}"}}"#, crc_fast::crc32_iscsi(text.as_bytes()));
    fs::write(folder.join("fused-moe.manifest.json"), sealed)?;
    Ok(count)
}

pub fn run(full: bool) -> Result<()> {
    if !full {
        return plan(4, 4, [1, 1, 4, 2], [1, 2, 3, 2]);
    }
    plan(16, 256, [1, 1, 256, 64], [1, 2, 48, 32])?;
    plan(61, 256, [4, 1, 256, 64], [3, 2, 64, 32])
}

fn plan(layers: usize, experts: usize, from: [usize; 4], to: [usize; 4]) -> Result<()> {
    let folder = scratch()?;
    let tensors = tensors(layers, experts);
    let from = layout(from)?;
    let to = layout(to)?;
    let pieces = write_hollow(folder.path(), &tensors, &from)?;
    let manifest = fs::metadata(folder.path().join("fused-moe.manifest.json"))?.len() >> 20;
    let keys = tensors.len();
    let old = from.ranks();
    let new = to.ranks();
    println!(
        "  {layers} layers, {old} ranks to {new}: {keys} tensors, {pieces} pieces, a manifest of {manifest} MiB"
    );
    let report =
        |what: &str, seconds: f64, peak: f64| println!("    {what}: {seconds:.3} s, {peak:.0} MiB");

    let (seconds, peak, checkpoint) = with_peak(|| Ok(Checkpoint::open(&folder)?))?;
    report("open", seconds, peak);
    let ctx = Context::cpu();
    let assignment = to.assign(&tensors)?;
    let mut slowest = [0f64; 2];
    let mut total = 0.0;
    for rank in 0..new {
        let own = tensors
            .iter()
            .enumerate()
            .filter_map(|(i, tensor)| Some((tensor, assignment.share(i, rank)?)));
        // Memory that is never touched is never backed.
        let room = |(tensor, share): (_, fused_moe::shard::Share)| {
            let data =
                Matrix::<u8>::zeros(&ctx, [1, share.len() * TensorSpec::dtype(tensor).size()])?;
            anyhow::Ok((tensor, share, data))
        };
        let mut own = own.map(room).collect::<Result<Vec<_>>>()?;
        let (seconds, peak, _) = with_peak(|| {
            let mut state = StateDict::new();
            for (tensor, share, data) in &mut own {
                state.insert_mut(
                    tensor.key(),
                    &*share,
                    data.view_mut().reinterpret_as(tensor.dtype())?,
                )?;
            }
            Ok(checkpoint.load(
                &ctx,
                &mut ThreadComm::solo(),
                &mut state,
                &LoadOptions::default().subset().dry_run(),
            )?)
        })?;
        slowest = [slowest[0].max(seconds), slowest[1].max(peak)];
        total += seconds;
    }
    report(
        &format!("the slowest rank's plan of its load (all: {total:.1} s)"),
        slowest[0],
        slowest[1],
    );
    let options = ConvertOptions::default().layout(to).dry_run();
    let (seconds, peak, _) =
        with_peak(|| Ok(convert(&checkpoint, folder.path().join("new"), &options)?))?;
    report("the plan of a conversion, with every rank's files", seconds, peak);
    Ok(())
}
