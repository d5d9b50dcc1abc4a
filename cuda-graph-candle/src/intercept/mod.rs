//! Gets between candle and the driver. All of the process's state is here.
//!
//! The `hooks` hand a call to this thread's `recorder`, whose `tracer` writes it into a `piece`. What
//! is not recorded goes on to the real function (`forward`), once the `neighbours`, the steps of
//! other threads, have been taken care of.
#![allow(unsafe_code)]

#[cfg(not(target_os = "linux"))]
compile_error!("the `cuda` feature of cuda-graph-candle needs Linux, for its hooks");

#[macro_use]
mod exports;

pub(crate) mod catalog;
mod collectives;
pub(crate) mod forward;
mod frees;
mod gate;
pub(crate) mod groups;
pub mod hooks;
mod modules;
pub(crate) mod neighbours;
pub(crate) mod net;
pub(crate) mod piece;
pub(crate) mod process;
mod random;
pub(crate) mod recorder;
mod seams;
pub(crate) mod stop;
pub(crate) mod tracer;
