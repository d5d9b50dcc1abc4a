//! The shapes of published models, for the benchmarks, and small ones for the tests.

use candle_nn::Activation;
use candle_transformers::models::stable_diffusion::unet_2d::{
    BlockConfig, UNet2DConditionModelConfig,
};
use candle_transformers::models::{bert, llama, mixtral, modernbert, qwen3, t5, vit, whisper};
use cuda_graph_candle::decode::LlamaConfig;

/// The vocabulary of every small model.
pub const VOCABULARY: usize = 320;

const HIDDEN: usize = 64;
const INTERMEDIATE: usize = 128;
const LAYERS: usize = 2;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const POSITIONS: usize = 256;

/// all-MiniLM-L6-v2.
pub fn minilm() -> bert::Config {
    bert::Config {
        hidden_size: 384,
        intermediate_size: 1536,
        num_hidden_layers: 6,
        num_attention_heads: 12,
        vocab_size: 30_522,
        ..Default::default()
    }
}

/// A small BERT.
pub fn small_bert() -> bert::Config {
    bert::Config {
        hidden_size: HIDDEN,
        intermediate_size: INTERMEDIATE,
        num_hidden_layers: LAYERS,
        num_attention_heads: HEADS,
        vocab_size: VOCABULARY,
        ..Default::default()
    }
}

/// ModernBERT-base.
pub fn modernbert_base() -> modernbert::Config {
    modernbert::Config {
        hidden_size: 768,
        intermediate_size: 1152,
        num_hidden_layers: 22,
        num_attention_heads: 12,
        vocab_size: 50_368,
        max_position_embeddings: 8192,
        layer_norm_eps: 1e-5,
        pad_token_id: 0,
        global_attn_every_n_layers: 3,
        global_rope_theta: 160_000.0,
        local_attention: 128,
        local_rope_theta: 10_000.0,
        classifier_config: None,
    }
}

/// A small ModernBERT, with one global layer and one local one.
pub fn small_modernbert() -> modernbert::Config {
    modernbert::Config {
        hidden_size: HIDDEN,
        intermediate_size: INTERMEDIATE,
        num_hidden_layers: LAYERS,
        num_attention_heads: HEADS,
        vocab_size: VOCABULARY,
        max_position_embeddings: POSITIONS,
        local_attention: 16,
        ..modernbert_base()
    }
}

/// SmolLM2-135M.
pub fn smollm() -> llama::Config {
    llama::Config {
        hidden_size: 576,
        intermediate_size: 1536,
        num_hidden_layers: 30,
        num_attention_heads: 9,
        num_key_value_heads: 3,
        vocab_size: 49_152,
        tie_word_embeddings: true,
        ..llama::Config::config_7b_v2(false)
    }
}

/// Llama-3.2-1B.
pub fn llama1b() -> llama::Config {
    llama::Config {
        hidden_size: 2048,
        intermediate_size: 8192,
        num_hidden_layers: 16,
        num_attention_heads: 32,
        num_key_value_heads: 8,
        vocab_size: 128_256,
        ..smollm()
    }
}

/// A small Llama.
pub fn small_llama() -> llama::Config {
    llama::Config {
        hidden_size: HIDDEN,
        intermediate_size: INTERMEDIATE,
        num_hidden_layers: LAYERS,
        num_attention_heads: HEADS,
        num_key_value_heads: KV_HEADS,
        vocab_size: VOCABULARY,
        max_position_embeddings: POSITIONS,
        ..llama::Config::config_7b_v2(false)
    }
}

/// The same model for the `decode` module, without rotary scaling.
pub fn fixed_shape(stock: &llama::Config) -> serde_json::Result<LlamaConfig> {
    serde_json::from_value(llama_json(stock))
}

/// A `config.json` for `stock`, without rotary scaling.
pub fn llama_json(stock: &llama::Config) -> serde_json::Value {
    serde_json::json!({
        "hidden_size": stock.hidden_size,
        "intermediate_size": stock.intermediate_size,
        "num_hidden_layers": stock.num_hidden_layers,
        "num_attention_heads": stock.num_attention_heads,
        "num_key_value_heads": stock.num_key_value_heads,
        "vocab_size": stock.vocab_size,
        "max_position_embeddings": stock.max_position_embeddings,
        "rms_norm_eps": stock.rms_norm_eps,
        "rope_theta": stock.rope_theta,
        "tie_word_embeddings": stock.tie_word_embeddings,
    })
}

/// A small Qwen3.
pub fn small_qwen3() -> qwen3::Config {
    qwen3::Config {
        hidden_size: HIDDEN,
        intermediate_size: INTERMEDIATE,
        num_hidden_layers: LAYERS,
        num_attention_heads: HEADS,
        num_key_value_heads: KV_HEADS,
        head_dim: 32,
        vocab_size: VOCABULARY,
        max_position_embeddings: POSITIONS,
        attention_bias: false,
        sliding_window: None,
        use_sliding_window: false,
        max_window_layers: LAYERS,
        tie_word_embeddings: false,
        rope_theta: 1e6,
        rms_norm_eps: 1e-6,
        hidden_act: Activation::Silu,
    }
}

/// A small Mixtral. The fields are private, so it has to be parsed.
pub fn small_mixtral() -> serde_json::Result<mixtral::Config> {
    serde_json::from_value(serde_json::json!({
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": POSITIONS,
        "sliding_window": POSITIONS,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "use_flash_attn": false,
    }))
}

/// A small T5.
pub fn small_t5() -> t5::Config {
    t5::Config {
        d_model: HIDDEN,
        d_ff: INTERMEDIATE,
        d_kv: HIDDEN / HEADS,
        num_layers: LAYERS,
        num_heads: HEADS,
        vocab_size: VOCABULARY,
        ..Default::default()
    }
}

/// A small Whisper, for up to 64 frames.
pub fn small_whisper() -> whisper::Config {
    whisper::Config {
        d_model: HIDDEN,
        encoder_layers: LAYERS,
        decoder_layers: LAYERS,
        encoder_attention_heads: HEADS,
        decoder_attention_heads: HEADS,
        vocab_size: VOCABULARY,
        num_mel_bins: 16,
        max_source_positions: 32,
        max_target_positions: 32,
        suppress_tokens: Vec::new(),
    }
}

/// A small ViT.
pub fn small_vit() -> vit::Config {
    vit::Config {
        hidden_size: HIDDEN,
        intermediate_size: INTERMEDIATE,
        num_hidden_layers: LAYERS,
        num_attention_heads: HEADS,
        image_size: 32,
        patch_size: 8,
        ..vit::Config::vit_base_patch16_224()
    }
}

/// A small Stable Diffusion UNet, with one level that attends to the prompt and one that does not.
pub fn small_unet() -> UNet2DConditionModelConfig {
    let block = |out_channels, use_cross_attn| BlockConfig {
        out_channels,
        use_cross_attn,
        attention_head_dim: HEADS,
    };
    UNet2DConditionModelConfig {
        blocks: vec![block(32, Some(1)), block(64, None)],
        layers_per_block: 1,
        norm_num_groups: 8,
        cross_attention_dim: HIDDEN,
        ..Default::default()
    }
}
