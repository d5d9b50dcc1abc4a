//! Optimised runners keep the numerical contract.
//!
//! Models and random programs are measured against a more exact reference. The other tests compare
//! with eager candle, on steps in which rounding hardly matters.

mod contract;
#[cfg(feature = "cuda")]
mod kernels;
#[cfg(feature = "cuda")]
mod left_alone;
mod matrix;
#[cfg(feature = "cuda")]
mod memory;
#[cfg(feature = "cuda")]
mod models;
#[cfg(feature = "cuda")]
mod numbers;
mod random;
mod runner;
#[cfg(feature = "cuda")]
mod scenario;
#[cfg(feature = "cuda")]
mod segments;
mod varied;
