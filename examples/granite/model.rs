//! Granite MoE in f32. The routers and the last block's experts are variables, and the rest is frozen.
//!
//! candle's fused `rope`, `softmax_last_dim` and `rms_norm` have no gradient and do not say so: every
//! router before them would silently stop learning. So this uses their composed forms.

use std::path::Path;

use anyhow::{Context as _, ensure};
use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Embedding, Linear, VarBuilder, VarMap, linear_no_bias};
use fused_moe::candle_0_11::{MoeLayer, RouterOptions, Weights, var_builder};
use fused_moe::checkpoint::Checkpoint;
use fused_moe::layer::LayerConfig;
use fused_moe::shard::ExpertMap;
use serde::Deserialize;
use serde_json::{Value as Json, json};

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    num_local_experts: usize,
    num_experts_per_tok: usize,
    attention_multiplier: f64,
    embedding_multiplier: f64,
    residual_multiplier: f64,
    logits_scaling: f64,
    rms_norm_eps: f32,
    rope_theta: f32,
    tie_word_embeddings: bool,
}

impl Config {
    fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let mut config: Json =
            serde_json::from_slice(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes))?;
        // What this model does not compute must not be asked for.
        for (pointer, known) in [
            ("/model_type", json!("granitemoe")),
            ("/hidden_act", json!("silu")),
            ("/attention_bias", json!(false)),
            ("/rope_scaling", Json::Null),
            ("/rope_parameters/rope_type", json!("default")),
        ] {
            let found = config.pointer(pointer).unwrap_or(&known);
            ensure!(*found == known, "{} is {found}, expected {known}", &pointer[1..]);
        }
        if let Some(theta) = config.pointer("/rope_parameters/rope_theta").cloned() {
            config["rope_theta"] = theta;
        }
        let config: Self = serde_json::from_value(config)?;
        let hidden = config.hidden_size;
        let heads = config.num_attention_heads;
        let shared = config.num_key_value_heads;
        ensure!(
            hidden > 0 && heads > 0 && hidden.is_multiple_of(heads) && heads.is_multiple_of(shared),
            "a hidden size of {hidden} does not fit {heads} heads with {shared} keys"
        );
        Ok(config)
    }

    fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }
}

pub struct Granite {
    config: Config,
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: Tensor,
    head: Linear,
    pub trained: VarMap,
}

struct Block {
    norms: [Tensor; 2],
    /// Query, key, value and output.
    projections: [Linear; 4],
    moe: MoeLayer,
}

/// What attention needs to know of the positions.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Granite {
    pub fn load(folder: &Path, device: &Device) -> anyhow::Result<Self> {
        let checkpoint = Checkpoint::open(folder)?;
        let config =
            Config::parse(&checkpoint.attachment("config.json")?).context("in config.json")?;
        let stored = var_builder(checkpoint, DType::F32, device);
        let trained = VarMap::new();
        let vocabulary = config.vocab_size;
        let hidden = config.hidden_size;
        let model = stored.pp("model");
        let embedding = candle_nn::embedding(vocabulary, hidden, model.pp("embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            true => Linear::new(embedding.embeddings().clone(), None),
            false => linear_no_bias(hidden, vocabulary, stored.pp("lm_head"))?,
        };
        let layers = config.num_hidden_layers;
        let block =
            |at| Block::load(&config, model.pp("layers").pp(at), &trained, at + 1 == layers);
        let blocks = (0..layers).map(block).collect::<Result<_>>()?;
        Ok(Self {
            norm: model.get(hidden, "norm.weight")?,
            config,
            embedding,
            blocks,
            head,
            trained,
        })
    }

    /// `[B, S, vocabulary]` for `tokens` `[B, S]`.
    pub fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        let config = &self.config;
        let positions = Positions::new(config, tokens.dim(1)?, tokens.device())?;
        let mut x = (self.embedding.forward(tokens)? * config.embedding_multiplier)?;
        let normed =
            |x: &Tensor, weight| candle_nn::ops::rms_norm_slow(x, weight, config.rms_norm_eps);
        for block in &self.blocks {
            let attended = block.attention(config, &normed(&x, &block.norms[0])?, &positions)?;
            x = (x + attended * config.residual_multiplier)?;
            let mixed = block.moe.forward(&normed(&x, &block.norms[1])?)?;
            x = (x + mixed * config.residual_multiplier)?;
        }
        self.head.forward(&normed(&x, &self.norm)?)? / config.logits_scaling
    }

    /// The mean cross-entropy of each token but the first, given those before it.
    pub fn loss(&self, tokens: &Tensor) -> Result<Tensor> {
        let length = tokens.dim(1)? - 1;
        let logits = self.logits(&tokens.narrow(1, 0, length)?)?;
        candle_nn::loss::cross_entropy(
            &logits.flatten_to(1)?,
            &tokens.narrow(1, 1, length)?.flatten_all()?,
        )
    }
}

impl Block {
    fn load(
        config: &Config,
        stored: VarBuilder<'_>,
        trained: &VarMap,
        is_last: bool,
    ) -> Result<Self> {
        let hidden = config.hidden_size;
        let inner = config.intermediate_size;
        let experts = config.num_local_experts;
        let attention = stored.pp("self_attn");
        let moe = stored.pp("block_sparse_moe");
        let get = |shape: &[usize], name: &str, is_trained: bool| {
            let tensor = moe.get(shape, name)?;
            if !is_trained {
                return Ok(tensor);
            }
            let key = format!("{}.{name}", moe.prefix());
            let variable = Var::from_tensor(&tensor)?;
            trained.data().lock().expect("no thread has panicked").insert(key, variable.clone());
            Result::Ok(variable.into_inner())
        };
        let weights = Weights::new(
            &get(&[experts, hidden], "router.layer.weight", true)?,
            &get(&[experts, 2 * inner, hidden], "input_linear.weight", is_last)?,
            &get(&[experts, hidden, inner], "output_linear.weight", is_last)?,
        );
        let layer =
            LayerConfig::new(hidden, config.num_experts_per_tok, ExpertMap::blocks(experts, 1)?);
        let shared = config.num_key_value_heads * config.head_size();
        let linear = |width, name| linear_no_bias(hidden, width, attention.pp(name));
        Ok(Self {
            norms: [
                stored.get(hidden, "input_layernorm.weight")?,
                stored.get(hidden, "post_attention_layernorm.weight")?,
            ],
            projections: [
                linear(hidden, "q_proj")?,
                linear(shared, "k_proj")?,
                linear(shared, "v_proj")?,
                linear(hidden, "o_proj")?,
            ],
            moe: MoeLayer::new(
                layer.keep_activations(),
                weights,
                RouterOptions::softmax().normalized(),
            )?,
        })
    }

    fn attention(&self, config: &Config, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let [query, key, value, output] = &self.projections;
        let heads = |linear: &Linear| {
            linear.forward(x)?.reshape((batch, length, (), config.head_size()))?.transpose(1, 2)
        };
        let rotated = |x| candle_nn::rotary_emb::rope_slow(&x, &positions.cos, &positions.sin);
        // The queries of one key head lie one below the other.
        let grouped = (batch, config.num_key_value_heads, (), config.head_size());
        let query = rotated(heads(query)?)?.reshape(grouped)?;
        let key = rotated(heads(key)?)?.contiguous()?;
        let scores = (query.matmul(&key.t()?)? * config.attention_multiplier)?;
        let weights = candle_nn::ops::softmax(&scores.broadcast_add(&positions.mask)?, D::Minus1)?;
        let attended = weights.matmul(&heads(value)?.contiguous()?)?;
        let attended =
            attended.reshape((batch, (), length, config.head_size()))?.transpose(1, 2)?;
        output.forward(&attended.reshape(x.shape())?)
    }
}

impl Positions {
    fn new(config: &Config, length: usize, device: &Device) -> Result<Self> {
        let pairs = config.head_size() / 2;
        let angle = |at: usize| {
            (at / pairs) as f32 / config.rope_theta.powf((at % pairs) as f32 / pairs as f32)
        };
        let angles =
            Tensor::from_iter((0..length * pairs).map(angle), device)?.reshape((length, pairs))?;
        let rows = config.num_attention_heads / config.num_key_value_heads * length;
        let hidden =
            |at: usize| if at % length > at / length % length { f32::NEG_INFINITY } else { 0.0 };
        let mask =
            Tensor::from_iter((0..rows * length).map(hidden), device)?.reshape((rows, length))?;
        Ok(Self { cos: angles.cos()?, sin: angles.sin()?, mask })
    }
}
