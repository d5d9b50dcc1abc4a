//! The model that Python calls, and its runner.

use anyhow::{Result, bail};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{LayerNorm, Linear, layer_norm, linear};
use cuda_graph_candle::{Graphed, Stepper};
use cuda_graph_tests::models::weights;
use serde_json::{Value, json};

const WIDTH: usize = 64;

/// A feed-forward block, which has both candle's own kernels and cuBLAS's.
#[derive(Clone)]
struct Block {
    norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let hidden = x.apply(&self.norm)?.apply(&self.up)?.gelu()?;
        (hidden.apply(&self.down)? + x)?.tanh()
    }
}

enum Runner {
    Stepper(Box<Stepper>),
    Graphed(Box<Graphed<'static, 1>>),
}

pub struct Model {
    runner: Runner,
    block: Block,
    device: Device,
}

impl Model {
    pub fn new(runner: &str) -> Result<Self> {
        let device = Device::new_cuda(0)?;
        let weights = weights(DType::F32, &device);
        let block = Block {
            norm: layer_norm(WIDTH, 1e-5, weights.pp("norm"))?,
            up: linear(WIDTH, 4 * WIDTH, weights.pp("up"))?,
            down: linear(4 * WIDTH, WIDTH, weights.pp("down"))?,
        };
        // Any thread may use the weights next.
        device.synchronize()?;
        let shared = block.clone();
        let step = move |[x]: [&Tensor; 1]| shared.forward(x);
        let runner = match runner {
            "stepper" => Runner::Stepper(Stepper::new(&device)?.into()),
            "graphed" => Runner::Graphed(Graphed::new(&device, step)?.into()),
            "optimized" => Runner::Graphed(Graphed::new(&device, step)?.optimized().into()),
            _ => bail!("there is no runner called {runner:?}"),
        };
        Ok(Self {
            runner,
            block,
            device,
        })
    }

    fn upload(&self, values: &[f32]) -> Result<Tensor> {
        Ok(Tensor::new(values, &self.device)?.reshape(((), WIDTH))?)
    }

    pub fn run(&mut self, input: &[f32]) -> Result<Vec<f32>> {
        let x = self.upload(input)?;
        let output = match &mut self.runner {
            Runner::Stepper(stepper) => stepper.run(|| self.block.forward(&x))?,
            Runner::Graphed(graphed) => graphed.run([&x])?,
        };
        Ok(output.flatten_all()?.to_vec1()?)
    }

    pub fn run_eagerly(&self, input: &[f32]) -> Result<Vec<f32>> {
        let output = self.block.forward(&self.upload(input)?)?;
        Ok(output.flatten_all()?.to_vec1()?)
    }

    pub fn report(&self) -> Value {
        let (report, optimization) = match &self.runner {
            Runner::Stepper(stepper) => (stepper.report(), stepper.optimization()),
            Runner::Graphed(graphed) => (graphed.report(), graphed.optimization()),
        };
        json!({
            "captures": report.captures,
            "replays": report.replays,
            "fused": optimization.failure.is_none() && optimization.kernels < optimization.ops,
            "text": format!("{report}; {optimization}"),
        })
    }
}
