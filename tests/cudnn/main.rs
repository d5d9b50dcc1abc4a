//! candle's convolutions through cuDNN, under each runner and on changing threads.

cuda_graph_candle::install_hooks!();

mod check;
/// The comparisons of the model matrix.
#[path = "../candle/matrix"]
#[allow(dead_code, reason = "the matrix uses the rest")]
mod matrix {
    pub mod check;
}
mod nets;
mod threads;

use anyhow::Result;
use candle_core::Device;

use crate::check::{Runners, like_eager};
use crate::nets::Net;
use crate::threads::Threads;

fn check(nets: fn(&Device) -> Result<Vec<Net>>, runners: Runners, threads: Threads) -> Result<()> {
    let device = Device::new_cuda(0)?;
    like_eager(&nets(&device)?, &device, runners, threads)
}

#[test]
#[ignore = "needs a GPU"]
fn a_resnet_is_bit_equal() -> Result<()> {
    check(nets::resnets, Runners::Exact, Threads::One)
}

#[test]
#[ignore = "needs a GPU"]
fn each_kind_of_convolution_is_bit_equal() -> Result<()> {
    check(nets::kinds, Runners::Exact, Threads::One)
}

#[test]
#[ignore = "needs a GPU"]
fn each_algorithm_that_eager_accepts_is_bit_equal() -> Result<()> {
    check(nets::algorithms, Runners::Exact, Threads::One)
}

#[test]
#[ignore = "needs a GPU"]
fn an_optimised_resnet_is_close() -> Result<()> {
    check(nets::resnets, Runners::Optimized, Threads::One)
}

#[test]
#[ignore = "needs a GPU"]
fn each_kind_of_convolution_is_close_when_optimised() -> Result<()> {
    check(nets::kinds, Runners::Optimized, Threads::One)
}

/// candle makes a cuDNN handle in each traced call, and destroys it before the next.
#[test]
#[ignore = "needs a GPU"]
fn each_call_may_be_on_a_new_thread() -> Result<()> {
    check(nets::mixed, Runners::Exact, Threads::NewForEachCall)
}

/// The two traces that `Graphed` compares come from different handles.
#[test]
#[ignore = "needs a GPU"]
fn calls_may_alternate_between_two_threads() -> Result<()> {
    check(nets::mixed, Runners::Exact, Threads::Alternating)
}

#[test]
#[ignore = "needs a GPU"]
fn an_optimised_runner_may_move_to_a_new_thread_for_each_call() -> Result<()> {
    check(nets::resnets, Runners::Optimized, Threads::NewForEachCall)
}
