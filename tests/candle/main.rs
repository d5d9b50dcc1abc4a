//! The candle adapter: on the CPU, and with the `cuda` feature on a GPU.

cuda_graph_candle::install_hooks!();

mod cpu;
mod decode;
#[cfg(feature = "cuda")]
mod failures;
#[cfg(feature = "cuda")]
mod flash;
#[cfg(feature = "cuda")]
mod lifetimes;
mod matrix;
mod minilm;
mod optimized;
#[cfg(feature = "cuda")]
mod python;
mod random;
#[cfg(feature = "cuda")]
mod replay;
#[cfg(feature = "cuda")]
mod segments;
#[cfg(feature = "cuda")]
mod serving;
#[cfg(feature = "cuda")]
mod spread;
#[cfg(feature = "cuda")]
mod stale;
#[cfg(feature = "cuda")]
mod stepper;
#[cfg(feature = "cuda")]
mod support;
mod threads;
#[cfg(feature = "cuda")]
mod training;
#[cfg(feature = "cuda")]
mod transparency;
