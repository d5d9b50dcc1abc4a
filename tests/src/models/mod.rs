//! Stock candle-transformers models with seeded weights, and inputs for them.
//!
//! The same call always gives the same numbers, on any device, so a second copy of a model can be
//! the eager reference of the first.

pub mod configs;
mod quantized;
mod seeded;

pub use quantized::{quantized_llama, quantized_llama_of};
pub use seeded::{noise, padding_mask, tokens, weights, widened_weights};
