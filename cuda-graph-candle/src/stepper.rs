//! The runner for steps that change from call to call.

use std::fmt;
use std::num::NonZeroUsize;

use candle_core::{Tensor, WithDType};
use cuda_graph::{Fallback, GraphCache, Mode, Report};

use crate::cuda::{Download, Runner};
use crate::{MemoryUse, Result, Target};

/// Runs any step as one graph launch, by capturing it anew at each call and applying an update.
///
/// The step's host code runs every time, so growing caches, host scalars and tensors that outlive it
/// all work. Recording is cheaper than launching, and the next step is recorded while this one runs.
/// To keep that overlap, read results with [`read_later`](Self::read_later), one step behind:
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use cuda_graph_candle::Stepper;
/// # cuda_graph_candle::install_hooks!();
/// # fn main() -> anyhow::Result<()> {
/// # let device = Device::cuda_if_available(0)?;
/// # let next_token = |token: &Tensor, _position: usize| token + 1.0;
/// # const END: u32 = 5;
/// let mut stepper = Stepper::new(&device)?;
/// let mut token = Tensor::new(&[1_u32], &device)?;
/// let mut text = Vec::new();
/// for position in 0..100 {
///     let previous = stepper.read_later(&token)?;
///     token = stepper.run(|| next_token(&token, position))?;
///     match previous.to_vec::<u32>()?[0] {
///         END => break, // one step too many has been queued, and is ignored
///         id => text.push(id),
///     }
/// }
/// assert_eq!(text, [1, 2, 3, 4]);
/// # Ok(()) }
/// ```
pub struct Stepper {
    /// Dropped first, which waits for the device so that the graphs release everything at once.
    runner: Option<Runner>,
    cache: GraphCache<()>,
    target: Target,
}

impl Stepper {
    /// A runner for one sequence of similar steps.
    pub fn new(device: impl Into<Target>) -> Result<Self> {
        let target = device.into();
        Ok(Self {
            cache: GraphCache::default().capacity(NonZeroUsize::MIN),
            runner: Runner::new(&target)?,
            target,
        })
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
    /// The first call is eager. If a step reads a tensor to the host, fails or panics, what it has
    /// recorded is launched, and it goes on eagerly. After three such steps in a row, all are eager.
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
    pub fn read_later(&self, tensor: &Tensor) -> Result<Readback> {
        self.target.check(tensor, || "the tensor to read".into())?;
        self.runner.as_ref().map_or(Ok(()), Runner::catch_up)?;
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

    /// The graph that was launched last, as a readable tree.
    pub fn summary(&self) -> Option<String> {
        self.cache.summary()
    }

    /// The device memory that the runner holds.
    pub fn memory(&self) -> MemoryUse {
        self.runner.as_ref().map(Runner::memory).unwrap_or_default()
    }

    /// Drops the graph, gives back unused memory, and makes the next call a first one.
    pub fn clear(&mut self) {
        self.runner.iter().for_each(Runner::wait_until_idle);
        self.cache.clear();
        self.runner.iter().for_each(Runner::trim);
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
