//! The runner for steps that can be replayed.

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::num::{NonZeroU64, NonZeroUsize};

use candle_core::Tensor;
use cuda_graph::{Executable, Fallback, Graph, GraphCache, Mode, Profile, Report};

use crate::execute::{Replay, Runner};
use crate::options::{Key, Options};
use crate::{Buckets, MemoryUse, Optimization, Outputs, Result, Target, inspect};

type Step<'a, const N: usize, O, K> =
    dyn FnMut(&K, [&Tensor; N]) -> candle_core::Result<O> + Send + 'a;
type LocalStep<'a, const N: usize, O, K> =
    dyn FnMut(&K, [&Tensor; N]) -> candle_core::Result<O> + 'a;

/// A [`Graphed`] whose step is not `Send`, from [`Graphed::local`].
pub type LocalGraphed<'a, const N: usize, O = Tensor, K = ()> =
    Graphed<'a, N, O, K, LocalStep<'a, N, O, K>>;

/// Runs a pure function of `N` tensors by graph replay, without calling it.
///
/// It has one graph for each set of shapes, strides and dtypes. For each set, the first call is eager.
/// The second and third are traced, launched and compared, and later ones replay. Every call has its
/// effects once, in-place writes to inputs and state included. Outputs are new tensors, without
/// gradients, that later calls do not change. Only on a card with no room for such a copy is an output
/// what the step has returned.
///
/// **A replay freezes whatever the step takes from the host.** The comparison finds a value that
/// differs between calls two and three, but not one that changes later, such as:
///
/// - a learning rate that decays every 100 steps;
/// - a model that is swapped for another, while the old one's weights are still alive;
/// - something that a worker thread computes for the step.
///
/// [`Stepper`](crate::Stepper) is right for all of these. To stay with replay, pass the value as a
/// tensor or a [key](Self::keyed). [`check_every`](Self::check_every) finds one that you have missed.
///
/// The weights stay allocated while a graph uses them. If one is dropped, the next call is traced
/// again. A step that cannot be replayed, such as one that reads a tensor to the host, runs as it would
/// under `Stepper`, and the [`report`](Self::report) says why. If the driver loses a trace, the step is
/// called a second time in that call, eagerly, so it should keep no state on the host.
pub struct Graphed<'a, const N: usize, O = Tensor, K = (), S: ?Sized = Step<'a, N, O, K>> {
    /// Dropped first, which waits for the device so that the graphs release everything at once.
    runner: Option<Runner>,
    cache: GraphCache<Key<K>, Replay>,
    target: Target,
    options: Options,
    axes: Vec<Buckets>,
    step: Box<S>,
    borrows: PhantomData<&'a ()>,
    outputs: PhantomData<fn() -> O>,
}

impl<'a, const N: usize, O: Outputs> Graphed<'a, N, O> {
    /// Wraps `step`, which takes its inputs as an array.
    ///
    /// # Errors
    ///
    /// On a CUDA device, [`Error::MissingHooks`](crate::Error::MissingHooks) without
    /// [`install_hooks!`](crate::install_hooks),
    /// [`Error::MissingFeature`](crate::Error::MissingFeature) without the `cuda` feature, and
    /// [`Error::SharedStream`](crate::Error::SharedStream) if threads share its stream. Also if
    /// NVRTC is missing.
    pub fn new(
        device: impl Into<Target>,
        mut step: impl FnMut([&Tensor; N]) -> candle_core::Result<O> + Send + 'a,
    ) -> Result<Self> {
        Self::keyed(device, move |(), inputs| step(inputs))
    }
}

impl<'a, const N: usize, O: Outputs> LocalGraphed<'a, N, O> {
    /// [`new`](Graphed::new) for a step that is not `Send`, as one with an `Rc` of NCCL's communicator
    /// is not. The runner then stays on its thread too.
    ///
    /// # Errors
    ///
    /// Those of `new`.
    pub fn local(
        device: impl Into<Target>,
        mut step: impl FnMut([&Tensor; N]) -> candle_core::Result<O> + 'a,
    ) -> Result<Self> {
        Self::local_keyed(device, move |(), inputs| step(inputs))
    }
}

impl<const N: usize, O: Outputs, S> Graphed<'_, N, O, (), S>
where
    S: FnMut(&(), [&Tensor; N]) -> candle_core::Result<O> + ?Sized,
{
    /// Runs the step once. Like candle's own operations, it does not wait for the device.
    ///
    /// # Errors
    ///
    /// The step's own error, as [`Error::Candle`](crate::Error::Candle), or a device fault. A graph
    /// that cannot be made is usually a fallback in the [`report`](Self::report) instead. Besides:
    ///
    /// - [`Error::WrongDevice`](crate::Error::WrongDevice),
    ///   [`Error::NoBucket`](crate::Error::NoBucket) or [`Error::Buckets`](crate::Error::Buckets)
    ///   if the inputs do not suit the runner.
    /// - [`Error::FrozenValue`](crate::Error::FrozenValue) or
    ///   [`Error::ReplacesState`](crate::Error::ReplacesState) if the step cannot be replayed. The
    ///   call has had its effects.
    /// - [`Error::StateSpoilt`](crate::Error::StateSpoilt) if the driver has lost the step's work,
    ///   and the step cannot be called again.
    /// - [`Error::ForeignCapture`](crate::Error::ForeignCapture) inside a capture that is not a
    ///   runner's.
    pub fn run(&mut self, inputs: [&Tensor; N]) -> Result<O> {
        self.run_keyed(&(), inputs)
    }

    /// Captures ahead of time, for these shapes or for every bucket that they fit.
    ///
    /// This runs the step three times for each, with its effects. The third time the step may be shown
    /// copies of the inputs, to learn that its graph can serve other tensors.
    ///
    /// # Errors
    ///
    /// Those of [`run`](Self::run).
    pub fn prepare(&mut self, inputs: [&Tensor; N]) -> Result<()> {
        self.prepare_keyed(&(), inputs)
    }
}

impl<'a, const N: usize, O: Outputs, K: Hash + Eq + Clone> Graphed<'a, N, O, K> {
    /// Wraps a step that also depends on a host value. Each value gets its own graphs.
    ///
    /// # Errors
    ///
    /// Those of [`Graphed::new`].
    pub fn keyed(
        device: impl Into<Target>,
        step: impl FnMut(&K, [&Tensor; N]) -> candle_core::Result<O> + Send + 'a,
    ) -> Result<Self> {
        Self::with_step(device.into(), Box::new(step))
    }
}

impl<'a, const N: usize, O: Outputs, K: Hash + Eq + Clone> LocalGraphed<'a, N, O, K> {
    /// [`keyed`](Graphed::keyed) for a step that is not `Send`.
    ///
    /// # Errors
    ///
    /// Those of [`Graphed::new`].
    pub fn local_keyed(
        device: impl Into<Target>,
        step: impl FnMut(&K, [&Tensor; N]) -> candle_core::Result<O> + 'a,
    ) -> Result<Self> {
        Self::with_step(device.into(), Box::new(step))
    }
}

impl<const N: usize, O: Outputs, K: Hash + Eq + Clone, S> Graphed<'_, N, O, K, S>
where
    S: FnMut(&K, [&Tensor; N]) -> candle_core::Result<O> + ?Sized,
{
    fn with_step(target: Target, step: Box<S>) -> Result<Self> {
        Ok(Self {
            cache: GraphCache::default().retrying(),
            runner: Runner::new(&target)?,
            target,
            options: Options::default(),
            axes: Vec::new(),
            step,
            borrows: PhantomData,
            outputs: PhantomData,
        })
    }

    /// Fuses the step's work into fewer, generated kernels.
    ///
    /// Results then differ from eager's in their rounding: against `f64`, the error is at most twice
    /// eager's. The first traced call compiles for a second or so. If that fails, the step runs
    /// unoptimised, and [`optimization`](Self::optimization) says why. It drops the graphs that
    /// it has, and does nothing on the CPU.
    #[must_use]
    pub fn optimized(mut self) -> Self {
        self.runner.iter_mut().for_each(Runner::start_optimizing);
        self.cache.clear();
        self
    }

    /// What [`optimized`](Self::optimized) has made of the latest traced step.
    pub fn optimization(&self) -> Optimization {
        self.runner
            .as_ref()
            .map(Runner::optimization)
            .unwrap_or_default()
    }

    /// Keeps this many graphs instead of 64, and evicts the least recently used. It drops any that
    /// it has.
    #[must_use]
    pub fn capacity(mut self, graphs: NonZeroUsize) -> Self {
        self.cache = self.cache.capacity(graphs);
        self
    }

    /// Limits [`MemoryUse::reserved`]. A capture that would exceed it finishes eagerly, and the older
    /// half of the graphs is evicted before the next try.
    #[must_use]
    pub fn memory_budget(self, bytes: usize) -> Self {
        self.runner
            .iter()
            .for_each(|runner| runner.set_budget(bytes));
        self
    }

    /// Traces every `calls`th call of a shape again, and compares it, to find a frozen host value.
    #[must_use]
    pub fn check_every(mut self, calls: NonZeroU64) -> Self {
        self.options.check_every = Some(calls);
        self
    }

    /// Rounds one axis of the inputs up. Call it once for each axis.
    #[must_use]
    pub fn buckets(mut self, buckets: Buckets) -> Self {
        self.axes.push(buckets);
        self
    }

    /// Skips the copies of the outputs.
    ///
    /// A graph then belongs to the very tensors that it was captured with: write new values into
    /// them, with `slice_set`, and pass them again. Each replay overwrites the outputs that the one
    /// before returned. Graphs no longer share memory, and buckets are of no use.
    #[must_use]
    pub fn without_copies(mut self) -> Self {
        self.options.skips_copies = true;
        self.cache.clear();
        self
    }

    /// [`run`](Self::run), for a step with a key.
    ///
    /// # Errors
    ///
    /// Those of `run`.
    pub fn run_keyed(&mut self, key: &K, inputs: [&Tensor; N]) -> Result<O> {
        let mut inputs = self.checked(inputs)?;
        let mut sizes = Vec::new();
        for axis in &mut self.axes {
            let (size, fitting) = axis.fit(&inputs)?;
            axis.pad_to(&mut inputs, fitting[0])?;
            sizes.push(size);
        }
        let mut outputs = self.call(key, &inputs, self.options)?;
        for (axis, size) in self.axes.iter().zip(sizes) {
            axis.trim_to(&mut outputs, size)?;
        }
        if let Some(runner) = self.runner.as_ref().filter(|_| !self.axes.is_empty()) {
            runner.publish()?;
        }
        let count = outputs.len();
        O::rebuild(outputs).ok_or_else(|| {
            candle_core::Error::msg(format!("{count} outputs are not the step's")).into()
        })
    }

    /// [`prepare`](Self::prepare), for a step with a key.
    ///
    /// # Errors
    ///
    /// Those of [`run`](Self::run).
    pub fn prepare_keyed(&mut self, key: &K, inputs: [&Tensor; N]) -> Result<()> {
        let mut shapes = vec![self.checked(inputs)?];
        for axis in &mut self.axes {
            for inputs in std::mem::take(&mut shapes) {
                for bucket in axis.fit(&inputs)?.1.to_vec() {
                    let mut padded = inputs.clone();
                    axis.pad_to(&mut padded, bucket)?;
                    shapes.push(padded);
                }
            }
        }
        // The largest goes first, so that the others fit in the memory that it takes.
        for inputs in shapes.iter().rev() {
            // A warm-up, and two traces to compare.
            for may_probe in [false, false, !self.options.skips_copies] {
                self.call(
                    key,
                    inputs,
                    Options {
                        may_probe,
                        ..self.options
                    },
                )?;
            }
        }
        Ok(())
    }

    fn checked(&self, inputs: [&Tensor; N]) -> Result<[Tensor; N]> {
        for (index, input) in inputs.iter().enumerate() {
            self.target.check(input, || format!("input {index}"))?;
        }
        Ok(inputs.map(Tensor::clone))
    }

    fn call(&mut self, key: &K, inputs: &[Tensor], options: Options) -> Result<Vec<Tensor>> {
        let _span = tracing::trace_span!("graphed").entered();
        let mut step = |inputs: &[Tensor]| {
            (self.step)(key, std::array::from_fn(|i| &inputs[i])).map(O::flatten)
        };
        match &mut self.runner {
            Some(runner) => runner.replay(&mut self.cache, &options, key, inputs, &mut step),
            None => {
                self.cache.count(Mode::Fallback(Fallback::NotCuda));
                options.own(step(inputs)?)
            }
        }
    }

    /// While off, every call is eager. `CUDA_GRAPH_DISABLE=1` does that for every runner.
    pub fn set_enabled(&mut self, enabled: bool) {
        self.cache.set_enabled(enabled);
    }

    /// The counts so far, and the reason for each eager call.
    pub fn report(&self) -> &Report {
        self.cache.report()
    }

    /// The graph that was launched last, as a readable tree. If the latest call ran in pieces, it is
    /// each of those.
    pub fn summary(&self) -> Option<String> {
        inspect::summary(&self.latest_graphs())
    }

    /// The same in Graphviz's DOT language.
    ///
    /// # Errors
    ///
    /// If the driver cannot read the nodes of a captured segment.
    pub fn to_dot(&self) -> Result<Option<String>> {
        inspect::to_dot(&self.latest_graphs(), self.runner.as_ref())
    }

    fn latest_graphs(&self) -> Vec<Graph> {
        let mut graphs = self
            .runner
            .as_ref()
            .map(Runner::latest_pieces)
            .unwrap_or_default();
        if graphs.is_empty() || self.runner.as_ref().is_some_and(Runner::has_replayed) {
            graphs.extend(self.cache.latest().map(Executable::graph).cloned());
        }
        graphs
    }

    /// The graph that was replayed or captured last, for its nodes. A step that calls NCCL has several,
    /// and gives `None`.
    ///
    /// # Safety
    ///
    /// It works in the runner's own memory. If you instantiate it, its launches must not overlap a
    /// call of the runner, and may come only while the runner's latest call is of this graph.
    #[allow(unsafe_code)]
    pub unsafe fn graph(&self) -> Option<&Graph> {
        self.runner.iter().for_each(Runner::expose_graphs);
        let is_split = self.runner.as_ref().is_some_and(Runner::is_latest_split);
        self.cache
            .latest()
            .filter(|_| !is_split)
            .map(Executable::graph)
    }

    /// Times every node of the graphs that calls launch from now on. They have their effects as usual.
    pub fn start_profile(&mut self) {
        self.cache.start_profile();
        self.runner.iter().for_each(Runner::start_profile);
    }

    /// Waits for those launches, and gives their times. Eager calls, such as the first, are not in it.
    ///
    /// # Errors
    ///
    /// If a launch could not be timed, or the device has faulted.
    pub fn finish_profile(&mut self) -> Result<Profile> {
        let in_pieces = self.runner.as_ref().map(Runner::finish_profile);
        let mut profile = self.cache.finish_profile()?;
        profile.append(in_pieces.transpose()?.unwrap_or_default());
        Ok(profile)
    }

    /// The device memory that the graphs hold.
    pub fn memory(&self) -> MemoryUse {
        self.runner.as_ref().map(Runner::memory).unwrap_or_default()
    }

    /// Drops every graph, and gives back the memory and weights that they held.
    pub fn clear(&mut self) {
        if let Some(runner) = &mut self.runner {
            runner.clear(|| self.cache.clear());
        }
    }
}

impl<const N: usize, O, K, S: ?Sized> fmt::Debug for Graphed<'_, N, O, K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graphed")
            .field("device", &self.target.device)
            .field("options", &self.options)
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}
