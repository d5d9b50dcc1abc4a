//! Code shared by the cross-crate tests, and the benchmarks.

pub mod bare;
pub mod bench;
pub mod bystander;
pub mod communicator;
pub mod events;
pub mod gpu;
#[cfg(feature = "candle")]
pub mod models;
pub mod seeds;
#[cfg(feature = "candle")]
pub mod varied;
