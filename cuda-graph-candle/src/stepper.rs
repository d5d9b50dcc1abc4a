//! The runner for steps that change from call to call.

use std::fmt;

use candle_core::{Tensor, WithDType};
use cuda_graph::{Fallback, GraphCache, Mode, Profile, Report};

use crate::execute::{Download, Runner};
use crate::{MemoryUse, Optimization, Result, Target, inspect};

/// Runs any step as graphs, by tracing it anew at each call.
///
/// The step's host code runs every time, so growing caches, host scalars, reads to the host and tensors
/// that outlive it all work. Its operations are written down instead of launched, which is several
/// times quicker. They go to the device in pieces while the step is still running, each as a cached
/// graph in which only what has changed is patched.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use cuda_graph_candle::Stepper;
/// # cuda_graph_candle::install_hooks!();
/// # fn main() -> anyhow::Result<()> {
/// # let device = Device::cuda_if_available(0)?;
/// # let next_token = |token: &Tensor, _position: usize| token + 1.0;
/// let mut stepper = Stepper::new(&device)?;
/// let mut text = vec![1_u32];
/// for position in 0..3 {
///     let token = Tensor::new(text[position], &device)?;
///     text.push(stepper.run(|| next_token(&token, position))?.to_scalar()?);
/// }
/// assert_eq!(text, [1, 2, 3, 4]);
/// # Ok(()) }
/// ```
pub struct Stepper {
    /// Dropped first, which waits for the device so that the graphs release everything at once.
    runner: Option<Runner>,
    /// Holds no graph. It counts the calls, and says which are eager.
    cache: GraphCache<()>,
    target: Target,
}

impl Stepper {
    /// A runner for any steps on this device, in any order.
    ///
    /// # Errors
    ///
    /// On a CUDA device, [`Error::MissingHooks`](crate::Error::MissingHooks) without
    /// [`install_hooks!`](crate::install_hooks),
    /// [`Error::MissingFeature`](crate::Error::MissingFeature) without the `cuda` feature, and
    /// [`Error::SharedStream`](crate::Error::SharedStream) if threads share its stream. Also if
    /// NVRTC is missing.
    pub fn new(device: impl Into<Target>) -> Result<Self> {
        let target = device.into();
        Ok(Self {
            cache: GraphCache::default(),
            runner: Runner::new(&target)?,
            target,
        })
    }

    /// Fuses the step's work into fewer, generated kernels.
    ///
    /// Results then differ from eager's in their rounding: against `f64`, the error is at most twice
    /// eager's. The first traced call compiles for a second or so. If that fails, the step runs
    /// unoptimised, and [`optimization`](Self::optimization) says why. It does nothing on the CPU.
    #[must_use]
    pub fn optimized(mut self) -> Self {
        self.runner.iter_mut().for_each(Runner::start_optimizing);
        self
    }

    /// What [`optimized`](Self::optimized) has made of the latest traced step.
    pub fn optimization(&self) -> Optimization {
        self.runner
            .as_ref()
            .map(Runner::optimization)
            .unwrap_or_default()
    }

    /// Limits [`MemoryUse::reserved`], which includes the tensors that steps leave behind. A step
    /// that would exceed it finishes eagerly.
    #[must_use]
    pub fn memory_budget(self, bytes: usize) -> Self {
        self.runner
            .iter()
            .for_each(|runner| runner.set_budget(bytes));
        self
    }

    /// Calls `step` once, and returns without waiting for its work. At most two steps are in flight.
    ///
    /// The first call is eager. If a step fails or panics, what it has done up to there is launched.
    ///
    /// # Errors
    ///
    /// The step's own error, as [`Error::Candle`](crate::Error::Candle), or a device fault.
    /// [`Error::StateSpoilt`](crate::Error::StateSpoilt) if the driver has lost the step's work,
    /// and [`Error::ForeignCapture`](crate::Error::ForeignCapture) inside a capture that is not a
    /// runner's. A graph that cannot be made is a fallback in the [`report`](Self::report) instead.
    pub fn run<R>(&mut self, step: impl FnOnce() -> candle_core::Result<R>) -> Result<R> {
        let _span = tracing::trace_span!("stepper").entered();
        match &mut self.runner {
            Some(runner) => runner.step(&mut self.cache, step),
            None => {
                self.cache.count(Mode::Fallback(Fallback::NotCuda));
                Ok(step()?)
            }
        }
    }

    /// Takes the value that `tensor` has now, to be read without waiting for later steps.
    ///
    /// A loop that reads each result one step late keeps the device busy between steps too.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice) if the tensor is on another device, or
    /// [`Error::Candle`](crate::Error::Candle) if it cannot be copied.
    pub fn read_later(&self, tensor: &Tensor) -> Result<Readback> {
        self.target.check(tensor, || "the tensor to read".into())?;
        let snapshot = tensor.force_contiguous()?;
        let download = self
            .runner
            .as_ref()
            .map(|runner| runner.download(&snapshot))
            .transpose()?;
        Ok(Readback { snapshot, download })
    }

    /// While off, every call is eager. `CUDA_GRAPH_DISABLE=1` does that for every runner.
    pub fn set_enabled(&mut self, enabled: bool) {
        self.cache.set_enabled(enabled);
    }

    /// The counts so far, and the reason for each eager call.
    pub fn report(&self) -> &Report {
        self.cache.report()
    }

    /// The graphs that the latest step has launched, as readable trees.
    pub fn summary(&self) -> Option<String> {
        inspect::summary(&self.runner.as_ref()?.latest_pieces())
    }

    /// The same in Graphviz's DOT language.
    ///
    /// # Errors
    ///
    /// If the driver cannot read the nodes of a captured segment.
    pub fn to_dot(&self) -> Result<Option<String>> {
        let runner = self.runner.as_ref();
        inspect::to_dot(
            &runner.map(Runner::latest_pieces).unwrap_or_default(),
            runner,
        )
    }

    /// Times every node of the graphs that calls launch from now on. They have their effects as usual.
    pub fn start_profile(&mut self) {
        self.runner.iter().for_each(Runner::start_profile);
    }

    /// Waits for those launches, and gives their times. Eager calls, such as the first, are not in it.
    ///
    /// # Errors
    ///
    /// If a launch could not be timed, or the device has faulted.
    pub fn finish_profile(&mut self) -> Result<Profile> {
        (self.runner.as_ref()).map_or_else(|| Ok(Profile::default()), Runner::finish_profile)
    }

    /// The device memory that the runner holds.
    pub fn memory(&self) -> MemoryUse {
        self.runner.as_ref().map(Runner::memory).unwrap_or_default()
    }

    /// Drops the graphs, gives back unused memory, and makes the next call a first one.
    pub fn clear(&mut self) {
        if let Some(runner) = &mut self.runner {
            runner.clear(|| self.cache.clear());
        }
    }
}

impl fmt::Debug for Stepper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stepper")
            .field("device", &self.target.device)
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}

/// A tensor's value, on its way to the host.
pub struct Readback {
    snapshot: Tensor,
    download: Option<Download>,
}

impl Readback {
    /// Waits for the value alone, and returns its elements in row-major order.
    ///
    /// # Errors
    ///
    /// [`Error::Candle`](crate::Error::Candle) if `T` is not the tensor's dtype, or a device fault.
    pub fn to_vec<T: WithDType>(&self) -> Result<Vec<T>> {
        match &self.download {
            Some(download) => download.wait(&self.snapshot),
            None => Ok(self.snapshot.flatten_all()?.to_vec1()?),
        }
    }
}

impl fmt::Debug for Readback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Readback")
            .field("shape", self.snapshot.shape())
            .finish_non_exhaustive()
    }
}
