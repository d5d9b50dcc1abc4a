//! Runs each net through both runners, and compares it with eager.

use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{Graphed, Mode, Stepper};

use crate::matrix::check::{bits, each, steps};
use crate::nets::Net;
use crate::threads::Threads;

/// Each of cuDNN's convolutions launches a kernel with one of these in its name.
const CUDNN_WORDS: [&str; 6] = ["cudnn", "fprop", "convolve", "direct", "fft", "winograd"];
/// What candle launches without cuDNN. Each name ends in a dtype.
const CANDLE_KERNELS: [&str; 4] = ["im2col", "im2col1d", "conv1d", "conv2d"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runners {
    Exact,
    Optimized,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Stepper,
    Graphed,
}

enum Runner<'a> {
    Stepper(Box<Stepper>),
    Graphed(Box<Graphed<'a, 1>>),
}

/// Calls a method that both runners have.
macro_rules! either {
    ($runner:expr, $method:ident) => {
        match $runner {
            Runner::Stepper(runner) => runner.$method(),
            Runner::Graphed(runner) => runner.$method(),
        }
    };
}

impl<'a> Runner<'a> {
    fn new(kind: Kind, runners: Runners, net: &'a Net, device: &Device) -> Result<Self> {
        let graphed = || Graphed::new(device, |[x]: [&Tensor; 1]| (net.forward)(x));
        Ok(match (kind, runners) {
            (Kind::Stepper, Runners::Exact) => Self::Stepper(Stepper::new(device)?.into()),
            (Kind::Stepper, Runners::Optimized) => {
                Self::Stepper(Stepper::new(device)?.optimized().into())
            }
            (Kind::Graphed, Runners::Exact) => Self::Graphed(graphed()?.into()),
            (Kind::Graphed, Runners::Optimized) => Self::Graphed(graphed()?.optimized().into()),
        })
    }

    fn run(&mut self, net: &Net, x: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Stepper(stepper) => stepper.run(|| (net.forward)(x))?,
            Self::Graphed(graphed) => graphed.run([x])?,
        })
    }

    fn must_have_used_graphs(&self) -> Result<()> {
        let best = match self {
            Self::Stepper(_) => Mode::Captured,
            Self::Graphed(_) => Mode::Replayed,
        };
        let report = either!(self, report);
        ensure!(report.fallbacks.is_empty(), "it fell back");
        ensure!(
            report.last.as_ref() == Some(&best),
            "the last call was not {best:?}"
        );
        Ok(())
    }

    /// This reads the DOT text, since a summary leaves out the middle of a long graph.
    fn must_have_used_cudnn(&self, dtype: DType) -> Result<()> {
        let nodes = either!(self, to_dot)?
            .context("there is no graph")?
            .to_lowercase();
        for kernel in CANDLE_KERNELS {
            let name = format!("{kernel}_{}", dtype.as_str());
            ensure!(!nodes.contains(&name), "candle's own {name} has run");
        }
        let has_cudnn = CUDNN_WORDS.iter().any(|word| nodes.contains(word));
        ensure!(has_cudnn, "no kernel is cuDNN's");
        Ok(())
    }

    fn must_have_optimized(&self) -> Result<()> {
        let optimization = either!(self, optimization);
        let is_optimized = optimization.failure.is_none() && optimization.plans > 0;
        ensure!(is_optimized, "{optimization}");
        Ok(())
    }
}

/// Goes on after a failure, so that one log shows them all.
pub fn like_eager(nets: &[Net], device: &Device, runners: Runners, threads: Threads) -> Result<()> {
    let mut failures = Vec::new();
    for net in nets {
        let name = format!("{}, {:?}", net.name, net.dtype);
        let outcome = each(&name, &[Kind::Stepper, Kind::Graphed], |label, kind| {
            let runner = Mutex::new(Runner::new(kind, runners, net, device)?);
            let outcome = compare(&runner, net, device, runners, threads);
            let runner = &*runner.lock().unwrap();
            println!("{label}: {}", either!(runner, report));
            let outcome = outcome
                .and_then(|()| runner.must_have_used_graphs())
                .and_then(|()| runner.must_have_used_cudnn(net.dtype))
                .and_then(|()| match runners {
                    Runners::Exact => Ok(()),
                    Runners::Optimized => runner.must_have_optimized(),
                });
            if outcome.is_err() {
                println!("{}", either!(runner, summary).unwrap_or_default());
            }
            outcome.with_context(|| format!("[{}]", either!(runner, report)))
        });
        failures.extend(outcome.err().map(|error| error.to_string()));
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn compare(
    runner: &Mutex<Runner<'_>>,
    net: &Net,
    device: &Device,
    runners: Runners,
    threads: Threads,
) -> Result<()> {
    let inputs = steps(|index| net.input(index as u64, device))?;
    // Other threads are about to use them.
    device.synchronize()?;
    let actual = threads.call(|index| {
        let output = runner.lock().unwrap().run(net, &inputs[index])?;
        Ok(output.to_device(&Device::Cpu)?)
    })?;
    let eager = steps(|index| Ok((net.forward)(&inputs[index])?.to_device(&Device::Cpu)?));
    let eager = eager.context("eager")?;
    steps(|index| {
        let (actual, expected) = (&actual[index], &eager[index]);
        let error = distance(actual, expected)?;
        match runners {
            Runners::Exact => bits(actual)?.must_equal(&bits(expected)?)?,
            Runners::Optimized => {
                let share = error / distance(expected, &expected.zeros_like()?)?;
                ensure!(
                    share <= tolerance(net.dtype),
                    "it is off by {share:e} of eager's norm"
                );
            }
        }
        let other = distance(actual, &eager[(index + eager.len() - 1) % eager.len()])?;
        ensure!(
            error < other,
            "it is as near to another call's result: {error:e} and {other:e}"
        );
        Ok(())
    })?;
    Ok(())
}

/// cuDNN rounds f32 operands to 10 bits, and candle has it sum f16 in f16.
fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::F32 => 5e-3,
        _ => 5e-2,
    }
}

fn distance(a: &Tensor, b: &Tensor) -> Result<f32> {
    let difference = (a.to_dtype(DType::F32)? - b.to_dtype(DType::F32)?)?;
    Ok(difference.sqr()?.sum_all()?.sqrt()?.to_scalar()?)
}
