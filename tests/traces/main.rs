//! What the candle adapter asks of the driver, with stock candle running on the driver double.
//!
//! These tests need no GPU. `cargo xtask ci traces` runs them, with the double on the library path.

cuda_graph_candle::install_hooks!();

mod collectives;
#[path = "../faults/double/controls.rs"]
#[allow(dead_code, reason = "the fault tests use the rest")]
mod controls;
mod convolutions;
mod devices;
mod double;
mod evaluator;
mod failures;
mod holds;
/// The models of the matrix, as the GPU tests call them.
#[path = "../candle/matrix"]
#[allow(dead_code, reason = "the GPU tests use the rest")]
mod matrix {
    pub mod check;
    pub mod models;
}
mod memory;
mod neighbours;
mod optimized;
mod optimized_models;
mod optimized_programs;
mod oracle;
mod pieces;
mod python;
mod runners;
mod same_work;
