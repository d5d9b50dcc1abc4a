//! One way to call a step, eagerly or through either optimised runner.

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use cuda_graph_candle::{Graphed, Mode, Optimization, Outputs, Report, Stepper};

use super::contract::{was_fused, was_optimized};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Eager,
    Graphed,
    Stepper,
}

type Check = fn(&Optimization) -> Result<()>;
type Step<'a, const N: usize, O> = Box<dyn FnMut([&Tensor; N]) -> candle_core::Result<O> + 'a>;

pub enum Runner<'a, const N: usize, O> {
    Eager(Step<'a, N, O>),
    Graphed(Box<Graphed<'a, N, O>>),
    Stepper(Box<Stepper>, Step<'a, N, O>),
}

impl<'a, const N: usize, O: Outputs> Runner<'a, N, O> {
    pub fn new(
        way: Way,
        device: &Device,
        step: impl FnMut([&Tensor; N]) -> candle_core::Result<O> + Send + 'a,
    ) -> Result<Self> {
        Ok(match way {
            Way::Eager => Self::Eager(Box::new(step)),
            Way::Graphed => Self::Graphed(Box::new(Graphed::new(device, step)?.optimized())),
            Way::Stepper => {
                Self::Stepper(Box::new(Stepper::new(device)?.optimized()), Box::new(step))
            }
        })
    }

    pub fn run(&mut self, inputs: [&Tensor; N]) -> Result<O> {
        Ok(match self {
            Self::Eager(step) => step(inputs)?,
            Self::Graphed(graphed) => graphed.run(inputs)?,
            Self::Stepper(stepper, step) => stepper.run(|| step(inputs))?,
        })
    }

    /// Fails unless an optimised runner has got as far as fused graphs, and `Graphed` to replays.
    pub fn finish(self) -> Result<Optimization> {
        self.finish_with(was_fused)
    }

    /// The same, for a step that may have nothing to fuse.
    pub fn finish_fused_or_not(self) -> Result<Optimization> {
        self.finish_with(was_optimized)
    }

    fn finish_with(self, check: Check) -> Result<Optimization> {
        match self {
            Self::Eager(_) => Ok(Optimization::default()),
            Self::Graphed(graphed) => ran(
                check,
                graphed.optimization(),
                graphed.report(),
                Mode::Replayed,
            ),
            Self::Stepper(stepper, _) => ran(
                check,
                stepper.optimization(),
                stepper.report(),
                Mode::Captured,
            ),
        }
    }
}

/// Fails unless the stepper has got as far as fused graphs.
pub fn finish(stepper: &Stepper) -> Result<Optimization> {
    ran(
        was_fused,
        stepper.optimization(),
        stepper.report(),
        Mode::Captured,
    )
}

fn ran(
    check: Check,
    optimization: Optimization,
    report: &Report,
    last: Mode,
) -> Result<Optimization> {
    check(&optimization).with_context(|| format!("[{report}]"))?;
    ensure!(report.fallbacks.is_empty(), "it fell back: {report}");
    ensure!(
        report.last.as_ref() == Some(&last),
        "the latest call was {:?}, not {last:?}: {report}",
        report.last
    );
    Ok(optimization)
}
