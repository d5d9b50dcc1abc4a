//! When an optimised runner plans, and what it does if it cannot.

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use candle_transformers::models::llama;
use cuda_graph_candle::{Graphed, Optimization, Stepper};
use cuda_graph_tests::models::configs::{self, VOCABULARY};
use cuda_graph_tests::models::{noise, tokens, weights};

use crate::controls::Fault;
use crate::double::{DOUBLE, drain, isolated};
use crate::evaluator::ensure_optimized;
use crate::oracle::Oracle;
use crate::runners::{Runner, Under, read, under};

#[test]
fn a_growing_cache_needs_no_plan_for_each_token() -> Result<()> {
    const PROMPT: usize = 70;
    const SETTLED: usize = PROMPT + 8;
    const END: usize = 128;
    isolated(|| {
        let (device, config) = (Device::new_cuda(0)?, configs::small_llama());
        let model = llama::Llama::load(weights(DType::BF16, &device), &config)?;
        let mut cache = llama::Cache::new(true, DType::BF16, &config, &device)?;
        let mut next = |ids: &Tensor, position| {
            model
                .forward(ids, position, &mut cache)?
                .argmax_keepdim(D::Minus1)
        };
        let mut stepper = Stepper::new(&device)?.optimized();
        let prompt = tokens(0, (1, PROMPT), VOCABULARY, &device)?;
        let mut token = stepper.run(|| next(&prompt, 0))?;
        let mut settled = Optimization::default();
        for position in PROMPT..END {
            token = stepper.run(|| next(&token, position))?;
            let now = stepper.optimization();
            ensure_optimized(&now)?;
            ensure!(
                position <= SETTLED || now == settled,
                "at position {position}: {now}\nbefore: {settled}"
            );
            settled = now;
            drain();
        }
        ensure!(2 * settled.kernels < settled.ops, "{settled}");
        ensure!(
            stepper.report().fallbacks.is_empty(),
            "{}",
            stepper.report()
        );
        Ok(())
    })
}

fn step(x: &Tensor) -> candle_core::Result<Tensor> {
    x.matmul(x)?.affine(2.0, 1.0)?.tanh()? + x
}

/// An optimised runner that has had its eager call.
struct Subject {
    runner: Runner,
    x: Tensor,
    oracle: Oracle,
}

impl Subject {
    fn new(under: Under) -> Result<Self> {
        let device = Device::new_cuda(0)?;
        let x = noise(0, (4, 4), DType::F32, &device)?;
        let mut runner = match under {
            Under::Graphed => {
                Runner::Graphed(Graphed::new(&device, |[x]| step(x))?.optimized().into())
            }
            _ => Runner::Stepper(Stepper::new(&device)?.optimized().into(), Box::new(step)),
        };
        let mut oracle = Oracle::default();
        runner.run(&x)?;
        oracle.skip(&drain())?;
        Ok(Self { runner, x, oracle })
    }

    /// Checks the call that has given `output`, and some more.
    fn runs_unoptimized(mut self, mut output: Tensor, reason: &str) -> Result<()> {
        for _ in 0..4 {
            let optimization = self.runner.optimization();
            let failure = optimization.failure.as_deref().unwrap_or_default();
            ensure!(failure.contains(reason), "{optimization}");
            ensure!(optimization.to_string().contains(failure), "{optimization}");
            ensure!(
                (optimization.ops, optimization.kernels) == (4, 4),
                "{optimization}"
            );

            read(&output)?;
            let found = drain();
            read(&step(&self.x)?)?;
            let kernels = self.oracle.compare(&drain(), &found)?;
            ensure!(
                kernels.iter().all(|kernel| kernel.launch.is_some()),
                "it ran eagerly"
            );
            output = self.runner.run(&self.x)?;
        }
        Ok(())
    }
}

// candle links NVRTC, so a program that lacks it does not start. One that cannot be used fails alike.
under!(without_a_usable_nvrtc_a_step_runs_unoptimized: stepper = Stepper, graphed = Graphed);
fn without_a_usable_nvrtc_a_step_runs_unoptimized(under: Under) -> Result<()> {
    (DOUBLE.set_obsolete)(true);
    let mut subject = Subject::new(under)?;
    let output = subject.runner.run(&subject.x)?;
    subject.runs_unoptimized(output, "NVRTC cannot compile for compute capability 5.9")
}

under!(if_a_kernel_does_not_load_a_step_runs_unoptimized: stepper = Stepper, graphed = Graphed);
fn if_a_kernel_does_not_load_a_step_runs_unoptimized(under: Under) -> Result<()> {
    let mut failing = 0;
    loop {
        let mut subject = Subject::new(under)?;
        failing += 1;
        (DOUBLE.arm)(Fault::Once, failing);
        let output = subject.runner.run(&subject.x);
        let struck = (DOUBLE.disarm)().context("no load has made the optimiser fail")?;
        if struck == "cuModuleLoadData" && subject.runner.optimization().failure.is_some() {
            return subject.runs_unoptimized(output?, "could not be loaded");
        }
        drop((output, subject));
        drain();
    }
}
