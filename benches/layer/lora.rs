//! A LoRA step beside a frozen one and full gradients, and the memory of experts in 4 and 8 bits.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use fused_moe::checkpoint::Checkpoint;
use fused_moe::comm::ThreadComm;
use fused_moe::model::{LoraConfig, Model, MoeBlock};
use fused_moe::{Context, Matrix, bf16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::files::{Real, random, upload};
use crate::measure::{median, timed, with_peak};

const RANK: usize = 8;
const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy)]
struct Sizes {
    hidden: usize,
    inner: usize,
    experts: usize,
    topk: usize,
    tokens: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Storage {
    Bf16,
    Fp8,
    Mxfp4,
}

/// Writes one Qwen3-MoE block with seeded weights, stored as publishers do.
fn write_model(folder: &Path, sizes: Sizes, storage: Storage) -> Result<()> {
    let Sizes { hidden, inner, experts, topk, .. } = sizes;
    let mut rng = fastrand::Rng::with_seed(1);
    let floats = |seed, len| bytemuck::cast_slice(&random::<bf16>(seed, len, 0.03)).to_vec();
    let mut tensors = vec![(
        "gate.weight".to_owned(),
        Dtype::BF16,
        vec![experts, hidden],
        floats(0, experts * hidden),
    )];
    for expert in 0..experts {
        for (name, rows, cols) in
            [("gate", inner, hidden), ("up", inner, hidden), ("down", hidden, inner)]
        {
            let seed = tensors.len() as u64;
            let mut add = |suffix: &str, dtype, shape: [usize; 2], bytes| {
                tensors.push((
                    format!("experts.{expert}.{name}_proj.{suffix}"),
                    dtype,
                    shape.into(),
                    bytes,
                ));
            };
            let mut codes = |len, mask: u8| Vec::from_iter((0..len).map(|_| rng.u8(..) & mask));
            match storage {
                Storage::Bf16 => {
                    add("weight", Dtype::BF16, [rows, cols], floats(seed, rows * cols))
                }
                Storage::Fp8 => {
                    let grid = [rows, cols].map(|side| side.div_ceil(128));
                    add("weight", Dtype::F8_E4M3, [rows, cols], codes(rows * cols, 0xF7));
                    add(
                        "weight_scale_inv",
                        Dtype::F32,
                        grid,
                        3e-4f32.to_le_bytes().repeat(grid[0] * grid[1]),
                    );
                }
                Storage::Mxfp4 => {
                    add("weight_packed", Dtype::U8, [rows, cols / 2], codes(rows * cols / 2, 0xFF));
                    add("weight_scale", Dtype::U8, [rows, cols / 32], vec![120; rows * cols / 32]);
                }
            }
        }
    }
    let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
        Ok((format!("model.layers.0.mlp.{name}"), TensorView::new(*dtype, shape.clone(), bytes)?))
    });
    safetensors::serialize_to_file(
        views.collect::<Result<Vec<_>>>()?,
        None,
        &folder.join("model.safetensors"),
    )?;

    let mut config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": hidden, "norm_topk_prob": true,
        "moe_intermediate_size": inner, "num_experts": experts, "num_experts_per_tok": topk,
    });
    let weights = json!({"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": true});
    match storage {
        Storage::Bf16 => {}
        Storage::Fp8 => {
            config["quantization_config"] =
                json!({"quant_method": "fp8", "weight_block_size": [128, 128]})
        }
        Storage::Mxfp4 => {
            config["quantization_config"] = json!({
                "quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized",
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            });
        }
    }
    Ok(fs::write(folder.join("config.json"), config.to_string())?)
}

/// A block with its inputs, in a context of its own.
struct Contender<T> {
    ctx: Context,
    block: MoeBlock<T>,
    x: Matrix<T>,
    out: Matrix<T>,
    dx: Matrix<T>,
    /// MiB by which resident memory peaked while it was loaded and took its first step.
    peak: f64,
}

impl<T: Real> Contender<T> {
    fn new(model: &Model, sizes: Sizes) -> Result<Self> {
        let values = random(1, sizes.tokens * sizes.hidden, 1.0);
        let (_, peak, this) = with_peak(|| {
            let ctx = Context::cpu();
            let block = MoeBlock::load(&ctx, &mut ThreadComm::solo(), model, 0)?;
            let x = upload(&ctx, &values, sizes.hidden)?;
            let out = Matrix::zeros(&ctx, x.shape())?;
            let dx = Matrix::zeros(&ctx, x.shape())?;
            let mut this = Self { ctx, block, x, out, dx, peak: 0.0 };
            this.step().map(|()| this)
        })?;
        Ok(Self { peak, ..this })
    }

    fn step(&mut self) -> Result<()> {
        let Self { ctx, block, x, out, dx, .. } = self;
        let comm = &mut ThreadComm::solo();
        let saved = block.forward(ctx, comm, &*x, &mut *out, Default::default())?;
        Ok(block.backward(ctx, comm, &saved, &*x, &*out, dx).map(drop)?)
    }
}

fn compare<T: Real>(folders: &[tempfile::TempDir; 3], sizes: Sizes, rounds: usize) -> Result<()> {
    let [plain, fp8, mxfp4] = folders.each_ref().map(Model::open);
    let plain = plain?;
    let lora = |model: Model| model.with_new_adapter(LoraConfig::new(RANK));
    let models = [
        ("Full gradients", plain.clone()),
        ("Frozen", plain.clone().frozen_experts()),
        ("LoRA", lora(plain)?),
        ("LoRA on FP8", lora(fp8?)?),
        ("LoRA on MXFP4", lora(mxfp4?)?),
    ];
    let mut all = models
        .iter()
        .map(|(_, model)| Contender::<T>::new(model, sizes))
        .collect::<Result<Vec<_>>>()?;
    // A new adapter adds zeros.
    let [frozen, adapted] = [1, 2].map(|at| all[at].out.to_vec(&all[at].ctx));
    ensure!(
        frozen?.into_iter().map(T::to_f32).eq(adapted?.into_iter().map(T::to_f32)),
        "a new adapter changes the output"
    );

    let mut round =
        |_| all.iter_mut().map(|own| Ok(timed(|| own.step())?.0)).collect::<Result<Vec<_>>>();
    let times = (0..rounds).map(&mut round).collect::<Result<Vec<_>>>()?;
    for (at, (name, _)) in models.iter().enumerate().filter(|_| rounds > 0) {
        let seconds = median(times.iter().map(|round| round[at]));
        let ratio = median(times.iter().map(|round| round[at] / round[0]));
        let peak = all[at].peak;
        println!(
            "| {} | {name} | {seconds:.3} | {ratio:.2} | {peak:.0} | {:.2} |",
            T::DTYPE,
            peak / all[1].peak
        );
    }
    Ok(())
}

pub fn run(is_timed: bool) -> Result<()> {
    let sizes = match is_timed {
        true => Sizes { hidden: 1024, inner: 512, experts: 32, topk: 8, tokens: 2048 },
        false => Sizes { hidden: 128, inner: 128, experts: 4, topk: 2, tokens: 16 },
    };
    let folders = [tempfile::tempdir()?, tempfile::tempdir()?, tempfile::tempdir()?];
    for (folder, storage) in folders.iter().zip([Storage::Bf16, Storage::Fp8, Storage::Mxfp4]) {
        write_model(folder.path(), sizes, storage)?;
    }
    let Sizes { hidden, inner, experts, topk, tokens } = sizes;
    println!(
        "\nA step of {tokens} tokens, H {hidden}, I {inner}, top-{topk} of {experts}, with LoRA of rank {RANK}."
    );
    println!(
        "The targets for LoRA are 0.8 of the time of full gradients, and 1.15 of the frozen step's memory.\n"
    );
    println!("| Type | Experts | Seconds | Of full gradients | Peak, MiB | Of frozen |");
    println!("|---|---|--:|--:|--:|--:|");
    let rounds = if is_timed { 5 } else { 0 };
    compare::<f32>(&folders, sizes, rounds)?;
    compare::<bf16>(&folders, sizes, rounds)?;

    println!("\nThe target for a loaded block is 1.1 of its file.\n");
    println!("| Experts | File, MiB | Peak while loading, MiB | Of the file |");
    println!("|---|--:|--:|--:|");
    for (name, folder) in ["FP8", "MXFP4"].into_iter().zip(&folders[1..]) {
        let file = Checkpoint::open(folder)?.tensors().map(|tensor| tensor.bytes()).sum::<usize>()
            as f64
            / MIB;
        let model = Model::open(folder)?;
        let load =
            || Ok(MoeBlock::<bf16>::load(&Context::cpu(), &mut ThreadComm::solo(), &model, 0)?);
        let (_, peak, _block) = with_peak(load)?;
        if is_timed {
            println!("| {name} | {file:.1} | {peak:.1} | {:.2} |", peak / file);
        }
    }
    Ok(())
}
