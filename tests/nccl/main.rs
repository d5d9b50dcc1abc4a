//! NCCL through cudarc: in the core's segments, and with the `cuda` feature in candle steps.
//!
//! Most tests start two ranks. On one GPU these talk over loopback sockets, which shows that the
//! results are right, and nothing about speed.
#![cfg(feature = "nccl")]
#![allow(unsafe_code)]

#[cfg(feature = "cuda")]
cuda_graph_candle::install_hooks!();

#[cfg(feature = "cuda")]
mod candle;
mod failures;
mod lifetimes;
mod pair;
#[path = "../../cuda-graph/examples/common/ranks.rs"]
mod ranks;
mod segments;
mod support;
