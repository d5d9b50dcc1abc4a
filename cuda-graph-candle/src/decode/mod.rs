//! Blocks for a language model whose step has a fixed shape, so that a text is one graph launch.
//!
//! ```no_run
//! use candle_core::{DType, Device};
//! use candle_nn::VarBuilder;
//! use cuda_graph_candle::decode::{Generator, Llama, LlamaConfig, GeneratorOptions};
//!
//! cuda_graph_candle::install_hooks!();
//!
//! # fn main() -> anyhow::Result<()> {
//! let device = Device::cuda_if_available(0)?;
//! let config: LlamaConfig = serde_json::from_slice(&std::fs::read("config.json")?)?;
//! let file = std::fs::read("model.safetensors")?;
//! let weights = VarBuilder::from_buffered_safetensors(file, DType::BF16, &device)?;
//! let model = Llama::load(&weights, &config)?;
//!
//! let options = GeneratorOptions::default().end_tokens(config.end_tokens());
//! let mut generator = Generator::new(&device, &model, model.cache(1, 2048)?, &options)?;
//! generator.start(&[[1, 4093, 198]], 200)?;
//! while let Some(chunk) = generator.next_chunk()? {
//!     println!("{:?}", chunk[0]);
//! }
//! # Ok(()) }
//! ```
//!
//! | Block | Does |
//! |---|---|
//! | [`Linear`] | joined projections, with an RMS norm before and a gate or a residual after |
//! | [`KvCache`] | rotary embedding, append and attention, at positions that stay on the device |
//! | [`Sampler`] | greedy, temperature, top-k and top-p |
//! | [`Generator`] | the loop, around any [`Model`] |
//!
//! They take f32, f16 and bf16, on the CPU or a CUDA GPU, and compute no gradients.

mod attention;
mod cache;
mod check;
mod generator;
mod kernel;
mod linear;
mod llama;
mod progress;
mod sampler;

pub use self::cache::{AttentionConfig, KvCache};
pub use self::generator::{Generator, GeneratorOptions, Model};
pub use self::linear::{Linear, LinearBuilder};
pub use self::llama::{Llama, LlamaConfig};
pub use self::progress::Stop;
pub use self::sampler::{Sampler, Sampling};
