//! The array compiler behind `cuda-graph-ndarray` and `cuda-graph-candle`.
//!
//! **This crate is internal.** Any release may change any of it, so use one of those two instead.
//!
//! A front end builds a [`program::Program`], and checks its shapes. [`evaluate`] runs it on the
//! CPU. [`plan`] turns it into kernels that take every size as an argument, and [`specialize`] into
//! kernels that have most sizes compiled in. [`nvrtc`] compiles either. Nothing here needs a GPU.

#![allow(missing_docs, reason = "only the adapters use this API")]

pub mod element;
pub mod emit;
pub mod evaluate;
pub mod host;
pub mod library;
pub mod nvrtc;
pub mod observe;
pub mod plan;
pub mod program;
pub mod rewrite;
mod schedule;
pub mod size;
pub mod specialize;
