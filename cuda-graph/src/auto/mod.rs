//! Automatic replay of a function that is called again and again.
#![allow(unsafe_code)]

mod cache;
mod policy;
mod recency;
mod report;

use std::fmt;
use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::driver::ContextId;
use crate::graph::Home;
use crate::memory::declared::{self, StreamMode};
use crate::own::Activity;
use crate::{Access, BoxError, CaptureError, Error, Graph, Result};

pub use self::cache::{Call, GraphCache, Slot};
pub use self::report::{Fallback, Mode, Report};

/// Replays a function as a graph whenever it can, and otherwise runs it eagerly and says why.
///
/// For each key the first call is eager, the second is captured and launched, and later ones replay.
/// Each call has its effects on the device exactly once.
///
/// ```no_run
/// # use cuda_graph::{AutoGraph, Buffer};
/// # let stream = cuda_graph::context(0)?.new_stream()?;
/// # let (x, y) = (Buffer::<f32>::zeros(&stream, 8)?, Buffer::<f32>::zeros(&stream, 8)?);
/// let mut auto = AutoGraph::new(&stream);
/// for _ in 0..100 {
///     // SAFETY: the copy touches only buffers that the closure opens.
///     unsafe {
///         auto.run(&(), &[x.reads(), y.writes()], |s| Ok(s.memcpy_dtod(&x.read(s)?, &mut y.write(s)?)?))
///     }?;
/// }
/// assert_eq!(auto.report().replays, 98);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
///
/// Setting `CUDA_GRAPH_DISABLE=1` makes every call of every `AutoGraph` eager.
pub struct AutoGraph<K = ()> {
    cache: GraphCache<K>,
    home: Home,
}

impl<K: Hash + Eq + Clone> AutoGraph<K> {
    /// Runs on `stream`, and keeps up to 64 graphs.
    pub fn new(stream: &Arc<CudaStream>) -> Self {
        let (cache, home) = (GraphCache::default(), Home::new(stream));
        Self { cache, home }
    }

    /// Keeps this many graphs instead of 64, and evicts the least recently used. It drops any that
    /// it has.
    #[must_use]
    pub fn capacity(mut self, graphs: NonZeroUsize) -> Self {
        self.cache = self.cache.capacity(graphs);
        self
    }

    /// Does `work` once on the stream: eagerly, by capture or by replay.
    ///
    /// A replay does not call `work`, so whatever it depends on has to reach the graph another way:
    ///
    /// - `key` stands for host values that change which work is done.
    /// - `tracked` lists the buffers that may differ between calls. When one moves or is resized,
    ///   the call is captured again and applied as an update. Up to four sets of buffers that take
    ///   turns get a graph each.
    /// - A number that changes, such as a time step, goes in a small buffer. Write it with
    ///   [`Buffer::copy_from_slice`](crate::Buffer::copy_from_slice) before the call.
    ///
    /// If the capture, instantiation or launch fails, `work` is called to run eagerly. Three
    /// failures in a row keep the key eager. If the stream is being captured already, the work
    /// joins that capture.
    ///
    /// # Errors
    ///
    /// A device fault, a failure of the eager call, or [`CaptureError::StrayWork`].
    /// [`Error::ForeignContext`] if a tracked buffer is another context's, or a temporary.
    ///
    /// # Safety
    ///
    /// That of [`Capture::begin`](crate::Capture::begin), for `work`. The graphs last until this
    /// object is dropped or cleared and their launches have ended.
    pub unsafe fn run(
        &mut self,
        key: &K,
        tracked: &[Access],
        mut work: impl FnMut(&Arc<CudaStream>) -> Result<(), BoxError>,
    ) -> Result<Mode> {
        Activity::allow_driver()?;
        let (stream, lane) = (self.home.stream(), self.home.lane().for_this_thread());
        let mut allocations = tracked.iter().map(Access::allocation);
        if allocations
            .any(|memory| memory.is_none_or(|m| m.context != ContextId::of(stream.context())))
        {
            return Err(Error::ForeignContext);
        }
        lane.context().bind()?;
        let mode = if declared::declare_if_captured(&lane, tracked)? == StreamMode::Recorded {
            self.cache.count(Mode::Inlined)
        } else {
            match self.cache.call(key, tracked) {
                Call::Eager(mode) => mode,
                Call::Graph(mut slot) => {
                    // SAFETY: by the caller's contract.
                    match unsafe { launch(&mut slot, stream, tracked, &mut work) } {
                        Ok(mode) => return Ok(mode),
                        Err((error, _)) if error.is_device_fault() => return Err(error),
                        // Part of the work has run, so an eager call would do that part twice.
                        Err((error @ Error::Capture(CaptureError::StrayWork), _)) => {
                            slot.give_up(error.to_string());
                            return Err(error);
                        }
                        Err((error, stage)) => slot.fall_back(stage(error.to_string())),
                    }
                }
            }
        };
        work(stream)?;
        Ok(mode)
    }

    /// While off, every call is eager. The graphs are kept.
    pub fn set_enabled(&mut self, enabled: bool) {
        self.cache.set_enabled(enabled);
    }

    /// The counts so far, and the reason for each fallback.
    pub fn report(&self) -> &Report {
        self.cache.report()
    }

    /// The graph that was launched last.
    pub fn graph(&self) -> Option<&Graph> {
        self.cache.latest().map(crate::Executable::graph)
    }

    /// Drops every graph, with the buffers that it holds, and forgets every key.
    pub fn clear(&mut self) {
        self.cache.clear();
    }
}

/// An error, and the kind of fallback for the stage at which it came.
type Failure = (Error, fn(String) -> Fallback);

/// Captures `work` if the slot has no graph for it, and launches. On failure nothing has run.
///
/// # Safety
///
/// That of [`AutoGraph::run`].
unsafe fn launch<K: Hash + Eq + Clone>(
    slot: &mut Slot<'_, K, ()>,
    stream: &Arc<CudaStream>,
    tracked: &[Access],
    work: impl FnOnce(&Arc<CudaStream>) -> Result<(), BoxError>,
) -> Result<Mode, Failure> {
    let at = |stage: fn(String) -> Fallback| move |error| (error, stage);
    if slot.state().is_none() {
        let mut builder = Graph::builder(stream);
        let record = |stream: &Arc<CudaStream>| {
            tracked.iter().for_each(declared::declare);
            work(stream)
        };
        // SAFETY: by the caller's contract.
        let captured = unsafe { builder.capture(record) };
        let graph = captured
            .and_then(|_| builder.finish())
            .map_err(at(Fallback::Capture))?;
        slot.install(&graph, ())
            .map_err(at(Fallback::Instantiate))?;
    }
    slot.launch().map_err(at(Fallback::Launch))
}

impl<K> fmt::Debug for AutoGraph<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AutoGraph")
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}
