//! candle steps as parts of a core graph.

use std::fmt;

use candle_core::Tensor;
use cuda_graph::{Buffer, Builder, Node, NodeId, Segment};

use crate::execute::Runner;
use crate::{Error, Optimization, Result, Target};

/// Adds candle steps to a [`cuda_graph::Graph`], also as the bodies of conditionals and loops.
///
/// A step is called once, to record it, and its work runs at each launch. So it carries state by
/// writing tensors in place, and host values are frozen. Run a model once beforehand, so that it
/// fills its caches. Launch on the device's stream to be ordered with candle's own work.
///
/// ```no_run
/// # use candle_core::{Device, Tensor};
/// # use cuda_graph_candle::Segments;
/// # cuda_graph_candle::install_hooks!();
/// # fn main() -> anyhow::Result<()> {
/// let device = Device::new_cuda(0)?;
/// let x = Tensor::new(&[1.0_f32], &device)?;
/// let is_small = x.lt(100.0)?;
///
/// let steps = Segments::new(&device)?;
/// let mut g = steps.builder();
/// steps.while_loop_capped(&mut g, &is_small, 1000, |g| {
///     steps.add(g, || {
///         x.slice_set(&(&x * 2.0)?, 0, 0)?;
///         is_small.slice_set(&x.lt(100.0)?, 0, 0)
///     })?;
///     Ok(())
/// })?;
/// g.finish()?.instantiate()?.launch()?;
/// assert_eq!(x.to_vec1::<f32>()?, [128.0]);
/// # Ok(()) }
/// ```
pub struct Segments {
    runner: Runner,
    target: Target,
}

impl Segments {
    /// The device must be a CUDA one, since a graph cannot run eagerly.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] for any other device, and those of
    /// [`Stepper::new`](crate::Stepper::new).
    pub fn new(device: impl Into<Target>) -> Result<Self> {
        let target = device.into();
        let runner =
            Runner::new(&target)?.ok_or(Error::Unsupported("a graph needs a CUDA device"))?;
        Ok(Self { runner, target })
    }

    /// Fuses the step's work into fewer, generated kernels.
    ///
    /// Results then differ from eager's in their rounding: against `f64`, the error is at most twice
    /// eager's. The first traced call compiles for a second or so. If that fails, the step runs
    /// unoptimised, and [`optimization`](Self::optimization) says why.
    #[must_use]
    pub fn optimized(mut self) -> Self {
        self.runner.start_optimizing();
        self
    }

    /// What [`optimized`](Self::optimized) has made of the latest traced step.
    pub fn optimization(&self) -> Optimization {
        self.runner.optimization()
    }

    /// Starts a graph on the device's stream.
    pub fn builder(&self) -> Builder {
        self.runner.builder()
    }

    /// Records `step` as the graph's next node, and returns that with the step's result.
    ///
    /// Tensors that the step makes and returns are zeros now, and are written by each launch. It
    /// cannot read to the host or draw random numbers. Steps of one device share cuBLAS's
    /// workspace, so two of them on different branches of a fork are refused as a race.
    ///
    /// # Errors
    ///
    /// The step's own error, or [`Error::NotRecordable`] if it needs the host or is inside another
    /// step. Nothing is added then. If it has left tensors behind, as when it replaces its own state,
    /// the error is [`Error::StateSpoilt`].
    pub fn add<R>(
        &self,
        builder: &mut Builder,
        step: impl FnMut() -> candle_core::Result<R>,
    ) -> Result<(Node<Segment>, R)> {
        self.runner.segment(builder, step)
    }

    /// Adds a body that runs if `condition`, one element, is not zero when it is reached.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`] or [`Error::ConditionLength`] for an unsuitable condition, and the
    /// error of `body`. Nothing is added then.
    pub fn if_then(
        &self,
        builder: &mut Builder,
        condition: &Tensor,
        body: impl FnOnce(&mut Builder) -> cuda_graph::Result<()>,
    ) -> Result<NodeId> {
        self.branch(builder, condition, |g, flag| g.if_then(flag, body))
    }

    /// Adds a body that repeats while `condition`, one element, is not zero, up to `max_passes`.
    ///
    /// # Errors
    ///
    /// Those of [`if_then`](Self::if_then).
    pub fn while_loop_capped(
        &self,
        builder: &mut Builder,
        condition: &Tensor,
        max_passes: u32,
        body: impl FnOnce(&mut Builder) -> cuda_graph::Result<()>,
    ) -> Result<NodeId> {
        self.branch(builder, condition, |g, flag| {
            g.while_loop_capped(flag, max_passes, |g| {
                body(g)?;
                Ok(self.runner.test(g, condition, flag)?)
            })
        })
    }

    fn branch(
        &self,
        builder: &mut Builder,
        condition: &Tensor,
        add: impl FnOnce(&mut Builder, &Buffer<u8>) -> cuda_graph::Result<NodeId>,
    ) -> Result<NodeId> {
        self.target.check(condition, || "the condition".into())?;
        if condition.elem_count() != 1 {
            return Err(Error::ConditionLength {
                len: condition.elem_count(),
            });
        }
        let flag = Buffer::zeros(builder.stream(), 1)?;
        // A fork with one branch is used for its rollback: if the body fails, the test is removed
        // too.
        let added = builder.fork(|fork| {
            fork.branch(|g| {
                self.runner.test(g, condition, &flag)?;
                add(g, &flag)
            })
        });
        added.map_err(|error| match error {
            cuda_graph::Error::External(other) => match other.downcast() {
                Ok(ours) => *ours,
                Err(other) => cuda_graph::Error::External(other).into(),
            },
            core => core.into(),
        })
    }
}

impl fmt::Debug for Segments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Segments")
            .field("device", &self.target.device)
            .finish_non_exhaustive()
    }
}
