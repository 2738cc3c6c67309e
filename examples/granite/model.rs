//! A decoder in f32, Granite MoE or Qwen3-MoE, around this crate's blocks. All else in it is frozen.
//!
//! candle's fused `rope`, `softmax_last_dim` and `rms_norm` have no gradient and do not say so: every
//! router before them would silently stop learning. So this uses their composed forms.

use anyhow::{Context as _, ensure};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, Linear, VarBuilder, VarMap, linear_no_bias};
use fused_moe::candle_0_11::{MoeLayer, Ranks, var_builder};
use fused_moe::model::Model;
use serde::Deserialize;
use serde_json::{Value as Json, json};

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    // Only Granite has these four.
    attention_multiplier: Option<f64>,
    embedding_multiplier: Option<f64>,
    residual_multiplier: Option<f64>,
    logits_scaling: Option<f64>,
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
            ("/use_sliding_window", json!(false)),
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
            hidden > 0
                && heads > 0
                && (config.head_dim.is_some() || hidden.is_multiple_of(heads))
                && heads.is_multiple_of(shared),
            "a hidden size of {hidden} does not fit {heads} heads with {shared} keys"
        );
        Ok(config)
    }

    fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }
}

pub struct Decoder {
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
    /// Qwen3 normalises each head of the query and of the key.
    head_norms: Option<[Tensor; 2]>,
    moe: MoeLayer,
}

/// What attention needs to know of the positions.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Decoder {
    /// With an adapter, only that is trained. Otherwise every router and the last block's experts are.
    pub fn load(ranks: &Ranks, pretrained: &Model, device: &Device) -> anyhow::Result<Self> {
        let family = pretrained.model_type();
        ensure!(
            ["granitemoe", "qwen3_moe"].contains(&family),
            "this example has the attention of granitemoe and qwen3_moe, not of {family}"
        );
        let checkpoint = pretrained.checkpoint();
        let config =
            Config::parse(&checkpoint.attachment("config.json")?).context("in config.json")?;
        let stored = var_builder(checkpoint.clone(), DType::F32, device);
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
        let frozen = pretrained.clone().frozen_experts();
        let block = |layer| {
            let source = if layer + 1 == layers { pretrained } else { &frozen };
            let moe = MoeLayer::from_pretrained_on_ranks(
                ranks,
                source,
                layer,
                None,
                &trained,
                DType::F32,
                device,
            )?;
            Block::load(&config, model.pp("layers").pp(layer), family == "qwen3_moe", moe)
        };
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
        let mut x = (self.embedding.forward(tokens)? * config.embedding_multiplier.unwrap_or(1.0))?;
        let normed =
            |x: &Tensor, weight| candle_nn::ops::rms_norm_slow(x, weight, config.rms_norm_eps);
        let residual = config.residual_multiplier.unwrap_or(1.0);
        for block in &self.blocks {
            let attended = block.attention(config, &normed(&x, &block.norms[0])?, &positions)?;
            x = (x + attended * residual)?;
            let mixed = block.moe.forward(&normed(&x, &block.norms[1])?)?;
            x = (x + mixed * residual)?;
        }
        self.head.forward(&normed(&x, &self.norm)?)? / config.logits_scaling.unwrap_or(1.0)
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
        has_head_norms: bool,
        moe: MoeLayer,
    ) -> Result<Self> {
        let hidden = config.hidden_size;
        let queries = config.num_attention_heads * config.head_size();
        let keys = config.num_key_value_heads * config.head_size();
        let attention = stored.pp("self_attn");
        let linear = |from, to, name| linear_no_bias(from, to, attention.pp(name));
        let head_norm = |name| attention.get(config.head_size(), name);
        Ok(Self {
            norms: [
                stored.get(hidden, "input_layernorm.weight")?,
                stored.get(hidden, "post_attention_layernorm.weight")?,
            ],
            projections: [
                linear(hidden, queries, "q_proj")?,
                linear(hidden, keys, "k_proj")?,
                linear(hidden, keys, "v_proj")?,
                linear(queries, hidden, "o_proj")?,
            ],
            head_norms: match has_head_norms {
                true => Some([head_norm("q_norm.weight")?, head_norm("k_norm.weight")?]),
                false => None,
            },
            moe,
        })
    }

    fn attention(&self, config: &Config, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let [query, key, value, output] = &self.projections;
        let heads = |linear: &Linear| {
            linear.forward(x)?.reshape((batch, length, (), config.head_size()))?.transpose(1, 2)
        };
        let rotated = |mut x, which: usize| {
            if let Some(norms) = &self.head_norms {
                x = candle_nn::ops::rms_norm_slow(&x, &norms[which], config.rms_norm_eps)?;
            }
            candle_nn::rotary_emb::rope_slow(&x, &positions.cos, &positions.sin)
        };
        // The queries of one key head lie one below the other.
        let grouped = (batch, config.num_key_value_heads, (), config.head_size());
        let query = rotated(heads(query)?, 0)?.reshape(grouped)?;
        let key = rotated(heads(key)?, 1)?.contiguous()?;
        let scale = config.attention_multiplier.unwrap_or((config.head_size() as f64).powf(-0.5));
        let scores = (query.matmul(&key.t()?)? * scale)?;
        let weights = candle_nn::ops::softmax(&scores.broadcast_add(&positions.mask)?, D::Minus1)?;
        let attended = weights.matmul(&heads(value)?.contiguous()?)?;
        let attended =
            attended.reshape((batch, (), length, config.head_size()))?.transpose(1, 2)?;
        output.forward(&attended.reshape((batch, length, ()))?)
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
