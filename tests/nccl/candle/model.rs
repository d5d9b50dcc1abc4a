//! One rank's share of a small model, and the comparison of a runner with eager candle.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use cuda_graph_candle::{Mode, Report};
use cudarc::nccl::Comm;

use super::ops::{Link, all_reduce, exchange};
use crate::pair::{Rank, connect};

const WIDTH: usize = 64;
pub const ROWS: usize = 16;
/// For `Graphed`: a warm-up, two traces and five replays.
pub const CALLS: usize = 8;

pub struct Model {
    pub device: Device,
    weights: [Tensor; 2],
    random: fastrand::Rng,
}

fn uniform(rows: usize, random: &mut fastrand::Rng, device: &Device) -> Result<Tensor> {
    let values = Vec::from_iter((0..rows * WIDTH).map(|_| random.f32() - 0.5));
    Ok(Tensor::from_vec(values, (rows, WIDTH), device)?)
}

impl Model {
    /// Each rank has weights and inputs of its own.
    pub fn new(rank: &Rank) -> Result<Self> {
        let device = Device::new_cuda(rank.device)?;
        let mut random = fastrand::Rng::with_seed(rank.index as u64);
        let mut weight = || uniform(WIDTH, &mut random, &device);
        Ok(Self {
            weights: [weight()?, weight()?],
            device,
            random,
        })
    }

    pub fn connect(&self, rank: &Rank) -> Result<Comm> {
        connect(rank, &self.device.as_cuda_device()?.cuda_stream())
    }

    /// New inputs with these numbers of rows.
    pub fn inputs(&mut self, rows: &[usize]) -> Result<Vec<Tensor>> {
        (rows.iter())
            .map(|&rows| uniform(rows, &mut self.random, &self.device))
            .collect()
    }

    /// Has collectives directly on the input, between layers, on a view, and as the output.
    pub fn forward(&self, x: &Tensor, link: &impl Link) -> candle_core::Result<Tensor> {
        let mut hidden = all_reduce(x, link)?;
        for weight in &self.weights {
            let share = hidden.matmul(weight)?.affine(0.5, 0.1)?.tanh()?;
            hidden = (all_reduce(&share, link)? * 0.5)?;
        }
        let own = (hidden + x)?;
        let halo = exchange(&own.narrow(0, own.dim(0)? - 1, 1)?, link)?;
        all_reduce(&own.broadcast_sub(&halo)?.affine(0.5, 0.0)?.tanh()?, link)
    }
}

/// Calls `run` on each input. Nothing is read in between, so the calls overlap on the device.
pub fn run_all(
    inputs: &[Tensor],
    run: impl FnMut(&Tensor) -> cuda_graph_candle::Result<Tensor>,
) -> Result<Vec<Tensor>> {
    Ok(inputs.iter().map(run).collect::<Result<_, _>>()?)
}

/// Fails unless each output is within `tolerance` of eager's. With 0, the bits must be the same.
pub fn compare(
    inputs: &[Tensor],
    outputs: &[Tensor],
    tolerance: f32,
    eager: impl Fn(&Tensor) -> candle_core::Result<Tensor>,
) -> Result<()> {
    ensure!(inputs.len() == outputs.len(), "an output is missing");
    for (call, (x, output)) in inputs.iter().zip(outputs).enumerate() {
        let expected = eager(x)?;
        ensure!(output.dims() == expected.dims(), "call {call}: {output:?}");
        let [found, expected] = [output, &expected].map(|y| y.flatten_all()?.to_vec1::<f32>());
        for (i, (found, expected)) in found?.into_iter().zip(expected?).enumerate() {
            let is_same = found.is_finite() && found.to_bits() == expected.to_bits();
            ensure!(
                is_same || (found - expected).abs() < tolerance,
                "call {call}: element {i} is {found}, but eagerly {expected}"
            );
        }
    }
    Ok(())
}

/// Fails unless a `Stepper` has run every call but the first as graphs.
pub fn ran_in_pieces(report: &Report) -> Result<()> {
    let is_traced = report.warm_ups == 1 && report.last == Some(Mode::Captured);
    ensure!(
        is_traced && report.pieces > 0 && report.fallbacks.is_empty(),
        "it did not run as graphs: {report}"
    );
    Ok(())
}

/// Fails unless a `Graphed` has got to replays, with no fallback on the way.
pub fn replayed(report: &Report) -> Result<()> {
    ensure!(
        report.last == Some(Mode::Replayed) && report.replays > 1 && report.fallbacks.is_empty(),
        "it did not replay: {report}"
    );
    Ok(())
}
