//! One way to call a step, whichever runner it is under.

use anyhow::Result;
use candle_core::{Device, Tensor};
use cuda_graph_candle::{Graphed, Optimization, Report, Segments, Stepper};

pub type Step = Box<dyn FnMut(&Tensor) -> candle_core::Result<Tensor> + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Under {
    Nothing,
    Stepper,
    Graphed,
    Segments,
}

pub enum Runner {
    Eager(Step),
    Stepper(Box<Stepper>, Step),
    Graphed(Box<Graphed<'static, 1>>),
    /// The first call is eager, as under the others. Each later one builds and launches a graph.
    Segments {
        segments: Box<Segments>,
        step: Step,
        is_warm: bool,
    },
}

impl Runner {
    pub fn new(under: Under, device: &Device, mut step: Step) -> Result<Self> {
        Ok(match under {
            Under::Nothing => Self::Eager(step),
            Under::Stepper => Self::Stepper(Stepper::new(device)?.into(), step),
            Under::Graphed => Self::Graphed(Graphed::new(device, move |[x]| step(x))?.into()),
            Under::Segments => Self::Segments {
                segments: Segments::new(device)?.into(),
                step,
                is_warm: false,
            },
        })
    }

    pub fn run(&mut self, x: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Eager(step) => step(x)?,
            Self::Stepper(stepper, step) => stepper.run(|| step(x))?,
            Self::Graphed(graphed) => graphed.run([x])?,
            Self::Segments {
                step,
                is_warm: is_warm @ false,
                ..
            } => {
                *is_warm = true;
                step(x)?
            }
            Self::Segments { segments, step, .. } => {
                let mut builder = segments.builder();
                let (_, output) = segments.add(&mut builder, || step(x))?;
                builder.finish()?.instantiate()?.launch()?;
                output
            }
        })
    }

    pub fn optimization(&self) -> Optimization {
        match self {
            Self::Stepper(stepper, _) => stepper.optimization(),
            Self::Graphed(graphed) => graphed.optimization(),
            Self::Eager(_) => Optimization::default(),
            Self::Segments { segments, .. } => segments.optimization(),
        }
    }

    /// Empty unless the runner keeps one.
    pub fn report(&self) -> Report {
        match self {
            Self::Stepper(stepper, _) => stepper.report().clone(),
            Self::Graphed(graphed) => graphed.report().clone(),
            Self::Eager(_) | Self::Segments { .. } => Report::default(),
        }
    }
}

/// Downloads a tensor, so that the log shows where a step's result has ended up.
pub fn read(tensor: &Tensor) -> candle_core::Result<()> {
    tensor.to_device(&Device::Cpu).map(drop)
}

/// Makes a module with one test for each of these runners, from a function that takes an [`Under`].
macro_rules! under {
    ($test:ident: $($name:ident = $under:ident),+) => {
        mod $test {$(
            #[test]
            fn $name() -> anyhow::Result<()> {
                crate::double::isolated(|| super::$test(crate::runners::Under::$under))
            }
        )+}
    };
}

pub(crate) use under;
