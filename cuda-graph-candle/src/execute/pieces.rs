//! Launches the pieces of traced steps, each as a cached graph that is patched to fit.
//!
//! A cached graph holds no memory. Its addresses are stale between launches, and every one is
//! compared with the new piece's before the next.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::mem;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use cuda_graph::{Call, Fallback, Graph, GraphCache, Mode, Patch, Profile, Report, Segment, Slot};
use rustc_hash::{FxHashMap, FxHasher};

use super::lower::{Chain, Lowered};
use super::optimizer::Optimizer;
use crate::Result;
use crate::device::gpu::Gpu;
use crate::intercept::catalog::Catalog;
use crate::intercept::forward;
use crate::intercept::piece::{self, Launcher, Piece};
use crate::intercept::stop::Stop;
use crate::optimize::Usage;
use crate::sync::lock;
use crate::trace::{Kernel, Op};

/// The graphs that a runner keeps for pieces. A step of 1,000 ops takes about 22.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(512).unwrap();

/// A hash of a piece's structure, and how often the step has had that structure before. A model's
/// layers thus get a graph each, and keep their weights' addresses in it.
type Key = (u64, usize);

pub(super) struct Pieces {
    cache: GraphCache<Key, Chain>,
    gpu: Arc<Gpu>,
    catalog: Arc<Mutex<Catalog>>,
    pub(super) optimizer: Option<Optimizer>,
    occurrences: FxHashMap<u64, usize>,
    /// The graphs of the latest step, in order.
    launched: Vec<Key>,
    /// The cache's counts when they were last handed over: pieces, patched nodes, rebuilds and evictions.
    reported: [u64; 4],
    rebuilds: u64,
}

/// Holds on to the libraries that a segment may use.
type Libraries<'a> = &'a dyn Fn() -> Box<dyn Send>;

impl Pieces {
    pub(super) fn new(gpu: &Arc<Gpu>, catalog: &Arc<Mutex<Catalog>>) -> Self {
        Self {
            cache: GraphCache::default().capacity(CAPACITY).retrying(),
            gpu: gpu.clone(),
            catalog: catalog.clone(),
            optimizer: None,
            occurrences: FxHashMap::default(),
            launched: Vec::new(),
            reported: [0; 4],
            rebuilds: 0,
        }
    }

    pub(super) fn start_step(&mut self) {
        self.occurrences.clear();
        self.launched.clear();
        self.optimizer.iter_mut().for_each(Optimizer::start_step);
    }

    pub(super) fn clear(&mut self) {
        self.start_step();
        self.cache.clear();
        self.optimizer.iter_mut().for_each(Optimizer::clear);
    }

    /// Adds what has happened since the last time to a runner's report. Returns whether that
    /// includes a rebuild.
    pub(super) fn report_to(&mut self, report: &mut Report) -> bool {
        let own = self.cache.report();
        let counts = [
            own.replays + own.captures,
            own.patched_nodes,
            self.rebuilds,
            own.evictions,
        ];
        let [pieces, patched_nodes, rebuilds, evictions] = mem::replace(&mut self.reported, counts);
        report.pieces += counts[0] - pieces;
        report.patched_nodes += counts[1] - patched_nodes;
        report.rebuilds += counts[2] - rebuilds;
        report.evictions += counts[3] - evictions;
        self.rebuilds > rebuilds
    }

    pub(super) fn start_profile(&mut self) {
        self.cache.start_profile();
    }

    pub(super) fn finish_profile(&mut self) -> Result<Profile> {
        Ok(self.cache.finish_profile()?)
    }

    /// The graphs that the latest step has launched.
    pub(super) fn latest(&self) -> Vec<Graph> {
        let executables = self.launched.iter().filter_map(|key| self.cache.get(key));
        executables
            .map(|executable| executable.graph().clone())
            .collect()
    }

    fn key(&mut self, structure: impl Iterator<Item = impl Hash>) -> Key {
        let mut hasher = FxHasher::default();
        structure.for_each(|part| part.hash(&mut hasher));
        let seen = self.occurrences.entry(hasher.finish()).or_default();
        *seen += 1;
        (hasher.finish(), *seen)
    }

    /// # Safety
    ///
    /// That of [`Launcher::launch`].
    unsafe fn launch_kernels(
        &mut self,
        kernels: &[Cow<'_, Kernel>],
        prelude: &mut Vec<Op>,
    ) -> Result<Option<Fallback>> {
        if kernels.is_empty() {
            return Ok(None);
        }
        let key = self.key(
            kernels
                .iter()
                .map(|kernel| (kernel.function.handle, kernel.attributes)),
        );
        // The step has had its warm-up. A full cache takes only a piece that comes back.
        if self.cache.len() < CAPACITY.get() && self.cache.get(&key).is_none() {
            _ = self.cache.call(&key, &[]);
        }
        let gpu = &*self.gpu;
        let fallback = match self.cache.call(&key, &[]) {
            Call::Eager(Mode::Fallback(reason)) => Some(reason),
            Call::Eager(_) => None,
            Call::Graph(mut slot) => {
                // SAFETY: by the caller's contract, and after a failure the graph is dropped.
                let reason = match unsafe { fit(&mut slot, kernels, gpu) } {
                    Err(error) => Fallback::Instantiate(error.to_string()),
                    Ok(is_rebuilt) => {
                        self.rebuilds += u64::from(is_rebuilt);
                        // SAFETY: by the caller's contract.
                        let launch = || unsafe { send(prelude, gpu) }.map(|()| slot.launch());
                        match gpu.in_turn(launch)? {
                            Ok(_) => {
                                self.launched.push(key);
                                return Ok(None);
                            }
                            Err(error) => Fallback::Launch(error.to_string()),
                        }
                    }
                };
                slot.fall_back(reason.clone());
                Some(reason)
            }
        };
        // SAFETY: by the caller's contract.
        gpu.in_turn(|| unsafe {
            send(prelude, gpu)?;
            Ok(kernels
                .iter()
                .try_for_each(|kernel| gpu.raw_stream().launch(kernel))?)
        })?;
        Ok(fallback)
    }

    /// Makes NCCL's calls, each behind a graph of the kernels up to its place.
    ///
    /// # Safety
    ///
    /// That of [`Launcher::launch`].
    pub(super) unsafe fn launch_lead(
        &mut self,
        kernels: &[Cow<'_, Kernel>],
        collectives: &[(usize, Op)],
        prelude: &mut Vec<Op>,
    ) -> Result<Option<Fallback>> {
        let (mut done, mut fallback) = (0, None);
        for (place, calls) in collectives {
            // SAFETY: by the caller's contract.
            unsafe {
                fallback = fallback.or(self.launch_kernels(&kernels[done..*place], prelude)?);
                self.gpu.in_turn(|| forward::issue(&self.gpu, [calls]))?;
            }
            done = *place;
        }
        Ok(fallback)
    }

    /// # Safety
    ///
    /// That of [`Launcher::launch`].
    unsafe fn launch_segment(
        &mut self,
        segment: Segment,
        prelude: &mut Vec<Op>,
        libraries: Libraries<'_>,
    ) -> Result<()> {
        let key = self.key(segment.parameters()?.iter().map(mem::discriminant));
        let (gpu, mut builder) = (&*self.gpu, Graph::builder(&self.gpu.stream));
        builder.add(segment.keep(libraries()).locked())?;
        let graph = builder.finish()?;
        let instantiations = self.cache.report().instantiations;
        // It has no other way to run, so it cannot have a warm-up.
        _ = self.cache.call(&key, &[]);
        let mut launch = |graph: &mut dyn FnMut() -> cuda_graph::Result<()>| {
            // SAFETY: by the caller's contract.
            gpu.in_turn(|| unsafe { send(prelude, gpu) }.and_then(|()| gpu.using_workspace(graph)))
        };
        match self.cache.call(&key, &[]) {
            Call::Graph(mut slot) => {
                slot.install(&graph, Chain::default())?;
                launch(&mut || slot.launch().map(drop))?;
                self.launched.push(key);
            }
            Call::Eager(_) => {
                let mut executable = graph.instantiate()?;
                launch(&mut || executable.launch())?;
            }
        }
        self.rebuilds += self.cache.report().instantiations - instantiations;
        Ok(())
    }

    /// Returns whether all of the piece's products now have their kernels.
    fn optimize(&mut self, piece: &mut Piece) -> bool {
        let Some(optimizer) = &mut self.optimizer else {
            return true;
        };
        let ops = mem::take(&mut piece.ops);
        let Some(optimized) = optimizer.optimize(&ops, piece, Usage::Once) else {
            piece.ops = ops;
            return (lock(&self.catalog).expand_all(&mut piece.ops, &self.gpu)).unwrap_or(false);
        };
        (piece.ops, piece.captured_from) = (optimized.ops, optimized.captured_from);
        true
    }

    /// For a piece that no graph can hold, as when its uploads have found no room to wait in.
    ///
    /// # Safety
    ///
    /// That of [`Launcher::launch`].
    unsafe fn launch_one_by_one(
        &mut self,
        mut piece: Piece,
        libraries: Libraries<'_>,
    ) -> Result<()> {
        let mut segments = mem::take(&mut piece.segments).into_iter();
        for op in piece::work(&piece.ops, piece.captured_from) {
            let Some(segment) = matches!(op, Op::Foreign(_))
                .then(|| segments.next())
                .flatten()
            else {
                // SAFETY: by the caller's contract.
                let issue = || unsafe { forward::issue(&self.gpu, [op]) };
                self.gpu.in_turn(issue)?;
                continue;
            };
            let is_last = segments.len() == 0;
            let mut prelude = if is_last {
                piece.staging.take_prelude()
            } else {
                Vec::new()
            };
            // SAFETY: by the caller's contract.
            unsafe { self.launch_segment(segment, &mut prelude, libraries) }?;
        }
        Ok(())
    }
}

/// Makes the slot's graph run `kernels`, and returns whether it had to be built for that.
///
/// # Safety
///
/// All that the kernels use must be valid for the next launch. After an error there must be none.
unsafe fn fit(
    slot: &mut Slot<'_, Key, Chain>,
    kernels: &[Cow<'_, Kernel>],
    gpu: &Gpu,
) -> Result<bool> {
    if let Some(chain) = slot
        .state()
        .filter(|chain| chain.len() == kernels.len() && chain.can_take(0, kernels))
    {
        let mut patch = Patch::new();
        // SAFETY: by the caller's contract, and a graph whose patch is refused is replaced.
        unsafe { chain.change(0, kernels, &mut patch, gpu) }?;
        match slot.patch(patch) {
            Ok(()) => return Ok(false),
            Err(error) => tracing::debug!(%error, "a piece could not be patched"),
        }
    }
    let mut builder = Graph::builder(&gpu.stream);
    // SAFETY: by the caller's contract, and each later launch comes after another fit.
    let chain = unsafe { Chain::build(&mut builder, kernels, [], gpu) }?;
    slot.install(&builder.finish()?, chain)?;
    Ok(true)
}

/// Makes what is left of a piece's uploads and draws.
///
/// # Safety
///
/// That of [`forward::issue`].
unsafe fn send(prelude: &mut Vec<Op>, gpu: &Gpu) -> Result<()> {
    // SAFETY: by the caller's contract.
    unsafe { forward::issue(gpu, &mem::take(prelude)) }
}

impl Launcher for Pieces {
    unsafe fn launch(
        &mut self,
        mut piece: Piece,
        libraries: Libraries<'_>,
    ) -> Result<Option<Fallback>> {
        let _span = tracing::trace_span!("piece", ops = piece.ops.len()).entered();
        if !self.optimize(&mut piece) {
            piece.settle(&self.gpu)?;
            // SAFETY: by the caller's contract.
            unsafe { self.launch_one_by_one(piece, libraries) }?;
            return Ok(Some(Stop::DriverRefused.fallback()));
        }
        let lowered = Lowered::new(
            &piece.ops,
            piece.captured_from,
            &mut piece.staging,
            &self.gpu.helpers,
        );
        piece.settle(&self.gpu)?;
        let mut done = lowered.as_ref().map_or(0, Lowered::lead);
        let Lowered {
            mut prelude,
            kernels,
            segment_places,
            collectives,
            ..
        } = match lowered {
            Ok(lowered) => lowered,
            Err(shortage) => {
                // SAFETY: by the caller's contract.
                unsafe { self.launch_one_by_one(piece, libraries) }?;
                return Ok(Some(Stop::from(shortage).fallback()));
            }
        };
        // SAFETY: by the caller's contract.
        let mut fallback = unsafe { self.launch_lead(&kernels, &collectives, &mut prelude) }?;
        for (place, segment) in segment_places
            .into_iter()
            .zip(mem::take(&mut piece.segments))
        {
            // SAFETY: by the caller's contract.
            unsafe {
                fallback = self
                    .launch_kernels(&kernels[done..place], &mut prelude)?
                    .or(fallback);
                self.launch_segment(segment, &mut prelude, libraries)?;
            }
            done = place;
        }
        // SAFETY: by the caller's contract.
        Ok(unsafe { self.launch_kernels(&kernels[done..], &mut prelude) }?.or(fallback))
    }
}
