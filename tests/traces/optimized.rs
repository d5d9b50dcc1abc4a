//! When an optimised runner plans, and what it does if it cannot.

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use candle_transformers::models::llama;
use cuda_graph_candle::{Graphed, Optimization, Segments, Stepper};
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

/// The report after each of `calls` steps, which are given a long vector and their number.
fn reports(
    calls: usize,
    step: impl Fn(&Tensor, usize) -> candle_core::Result<Tensor>,
) -> Result<Vec<Optimization>> {
    let device = Device::new_cuda(0)?;
    let (mut stepper, x) = (
        Stepper::new(&device)?.optimized(),
        noise(0, 4096, DType::F32, &device)?,
    );
    let report = |call| {
        stepper.run(|| step(&x, call))?;
        drain();
        Ok(stepper.optimization())
    };
    (0..calls).map(report).collect()
}

#[test]
fn views_that_never_simplify_and_long_stacks_are_cut_into_kernels() -> Result<()> {
    isolated(|| {
        let shuffled = reports(2, |x, _| {
            let shuffle = |x: Tensor, _| x.reshape((6, 35))?.t()?.contiguous()? + 1.0;
            (0..40).try_fold(x.narrow(0, 0, 210)?, shuffle)
        })?;
        let stacked = reports(2, |x, _| {
            let parts = (0..600).map(|part| x.narrow(0, 4 * part, 4));
            Tensor::stack(&parts.collect::<Result<Vec<_>, _>>()?, 0)
        })?;
        for last in [&shuffled[1], &stacked[1]] {
            ensure_optimized(last)?;
            ensure!((2..last.ops / 4).contains(&last.kernels), "{last}");
        }
        Ok(())
    })
}

#[test]
fn views_at_changing_alignments_settle() -> Result<()> {
    isolated(|| {
        let reports = reports(40, |x, call| {
            let part = |k: usize| x.narrow(0, 100 * k + call * (k + 1) % 7, 64)?.exp();
            (1..6).try_fold(part(0)?, |sum, k| sum + part(k)?)
        })?;
        ensure_optimized(&reports[39])?;
        ensure!(reports[39].plans == reports[8].plans, "{}", reports[39]);
        Ok(())
    })
}

#[test]
fn a_step_that_never_settles_stops_planning_and_says_so() -> Result<()> {
    isolated(|| {
        let reports = reports(45, |x, call| {
            x.narrow(0, 0, 4 * (call + 2))?
                .reshape((1, 1, 2, ()))?
                .max_pool2d(2)
        })?;
        let refusals = reports
            .iter()
            .filter_map(|report| report.failure.as_deref());
        ensure!(
            refusals
                .filter(|why| why.contains("too many plans"))
                .count()
                >= 20
        );
        ensure!((16..24).contains(&reports[44].plans), "{}", reports[44]);
        Ok(())
    })
}

#[test]
fn a_step_that_fails_is_not_planned() -> Result<()> {
    isolated(|| {
        let device = Device::new_cuda(0)?;
        let (mut stepper, x) = (
            Stepper::new(&device)?.optimized(),
            noise(0, (4, 4), DType::F32, &device)?,
        );
        stepper.run(|| step(&x))?;
        let mut kept = None;
        ensure!(stepper.run(|| kept.insert(step(&x)?).reshape(3)).is_err());
        let failed = stepper.optimization();
        ensure!(
            failed.failure.is_some() && (failed.plans, failed.kernels) == (0, 4),
            "{failed}"
        );
        stepper.run(|| step(&x))?;
        ensure_optimized(&stepper.optimization())
    })
}

#[test]
fn a_segment_whose_results_are_all_dropped_is_still_added() -> Result<()> {
    isolated(|| {
        let device = Device::new_cuda(0)?;
        let (segments, x) = (
            Segments::new(&device)?.optimized(),
            noise(0, 8, DType::F32, &device)?,
        );
        let mut builder = segments.builder();
        x.exp()?;
        segments.add(&mut builder, || x.exp().map(drop))?;
        let graph = builder.finish()?;
        drain();
        graph.instantiate()?.launch()?;
        ensure!(!drain().is_empty(), "nothing has run");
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
