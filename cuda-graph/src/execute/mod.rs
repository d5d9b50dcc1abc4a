//! Executables: instantiation, launch and waiting. Changes are in `set`, `switch` and `update`.
#![allow(unsafe_code)]

mod compare;
mod completion;
mod node_by_node;
mod options;
mod patch;
mod profile;
mod set;
mod switch;
mod update;
mod version;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use rustc_hash::FxHashMap;

use self::version::Version;
use crate::describe::Site;
use crate::driver::{ContextId, NodeHandle, RawExecutable, Rejection, StreamRef};
use crate::error::blame;
use crate::lower::{Panics, Source, lower};
use crate::memory::Allocation;
use crate::order::{Claims, Lane, Mark, Position};
use crate::own::{Activity, Deferred, Fence, Owner, Retirement};
use crate::reclaim::{Anchored, ReclaimOnDrop};
use crate::{Error, Graph, Problem, Result};

pub use self::completion::Completion;
pub use self::options::InstantiateOptions;
pub use self::patch::Patch;
pub(crate) use self::profile::PendingProfile;
pub use self::update::Updated;

/// A graph that is ready to launch. It owns all that its launches use.
///
/// Its launches run one after another, on whichever streams. Dropping it does not wait for them or
/// stop them. Executables are independent of each other and of the [`Graph`] that they came from.
pub struct Executable {
    /// Deferred, because giving claims up takes locks. A host callback that drops the executable
    /// must not wait for those.
    claims: Deferred<Claims<Mark>>,
    /// Anchored too, because destroying a running executable with conditionals waits for it.
    instance: Anchored<Instance>,
    version: Anchored<Version>,
    /// One entry for each earlier version that the driver holds for launches in flight.
    old_versions: Retirement<Mark, (), ()>,
    disabled: BTreeSet<Site>,
    /// The nodes whose state in the driver may differ from `disabled`. They are switched before the
    /// next launch.
    pending_switches: BTreeSet<Site>,
    /// The driver still has part of a refused patch. That is undone before the next launch.
    is_half_patched: bool,
    options: InstantiateOptions,
    panics: Panics,
    /// The lane of the latest launch, kept to save looking it up.
    lane: Arc<Lane>,
    _reclaim: ReclaimOnDrop,
}

/// The driver's executable, and the graph that it was instantiated from.
///
/// Node setters want that graph's handles, even after whole-graph updates.
struct Instance {
    raw: Deferred<RawExecutable>,
    /// `None` once an update has had to release [`kept`](Self::kept).
    source: Option<Source>,
    /// The values that were kept for the source's captured work, which must outlive it.
    kept: Vec<Owner>,
    captured_nodes: FxHashMap<usize, Vec<NodeHandle>>,
    /// What disabled fills write to, with the size of each.
    sinks: Vec<(Arc<Allocation>, usize)>,
}

impl Instance {
    fn new(
        graph: &Graph,
        options: InstantiateOptions,
        panics: &Panics,
        disabled: &BTreeSet<Site>,
    ) -> Result<(Anchored<Self>, Anchored<Version>)> {
        let _span =
            tracing::debug_span!("instantiate", nodes = graph.description.nodes.len()).entered();
        Activity::allow_eager()?;
        crate::reclaim::drain();
        if let Some(index) = graph
            .description
            .first_unfreed()
            .filter(|_| !options.auto_free)
        {
            return Err(Problem::UnfreedTemporary.at(graph.description.name(index)));
        }
        let lowered = lower(graph, panics)?;
        let source = lowered.source;
        let version = Version::anchored(graph, &source, lowered.bindings, &lowered.unfreed);
        let instantiate = |stream: Option<StreamRef<'_>>| {
            (source
                .graph
                .with(|raw| RawExecutable::new(raw, options.flags(), stream)))
            .map_err(|rejection| explain(rejection, graph, &source))
        };
        let raw = if options.upload {
            graph
                .home
                .lane()
                .for_this_thread()
                .call(|stream| instantiate(Some(stream)))
        } else {
            instantiate(None)
        }?;
        let mut instance = Self {
            raw: Deferred::new(raw),
            source: Some(source),
            kept: Vec::from_iter(graph.description.kept_for_captures().cloned()),
            captured_nodes: FxHashMap::default(),
            sinks: Vec::new(),
        };
        for &site in disabled {
            instance.set_enabled(&version, site, false)?;
        }
        lowered.reservation.keep();
        Ok((Anchored::new(instance), version))
    }
}

/// Puts the node's name to an error about `source`, which was lowered from `graph`.
fn explain(rejection: Rejection, graph: &Graph, source: &Source) -> Error {
    match rejection.node.and_then(|node| source.site_of(node)) {
        Some(site) => blame(rejection.error, || graph.description.name(site)),
        None => rejection.error,
    }
}

impl Graph {
    /// Makes an executable. This costs a few microseconds for each node.
    ///
    /// # Errors
    ///
    /// [`Problem::UnfreedTemporary`] or [`Problem::DeadTemporary`] for a temporary that the graph
    /// does not free or does not allocate, and [`Problem::SingleUse`] if a segment that captured
    /// allocations already serves an executable. Also if the temporaries exceed the free memory, or
    /// the driver refuses the graph.
    #[doc(alias = "cuGraphInstantiate")]
    pub fn instantiate(&self) -> Result<Executable> {
        self.instantiate_with(InstantiateOptions::default())
    }

    /// Makes an executable, with options.
    ///
    /// # Errors
    ///
    /// Those of [`instantiate`](Self::instantiate), except that `auto_free` allows an unfreed
    /// temporary.
    pub fn instantiate_with(&self, options: InstantiateOptions) -> Result<Executable> {
        let panics = Panics::default();
        let (instance, version) = Instance::new(self, options, &panics, &BTreeSet::new())?;
        let mut claims = Claims::new();
        version.add_claims(&mut claims);
        Ok(Executable {
            claims: Deferred::new(claims),
            instance,
            version,
            old_versions: Retirement::default(),
            disabled: BTreeSet::new(),
            pending_switches: BTreeSet::new(),
            is_half_patched: false,
            options,
            panics,
            lane: self.home.lane().clone(),
            _reclaim: ReclaimOnDrop,
        })
    }
}

impl Executable {
    /// Queues a launch on the graph's stream, and returns without waiting for it.
    ///
    /// It runs after earlier work that conflicts with it on any of its buffers, on any stream.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] while a guard that conflicts is open, and [`Error::InCapture`] or
    /// [`Error::StreamCapturing`] in a capture. A fault of this launch is reported by a later call,
    /// such as [`synchronize`](Self::synchronize).
    #[doc(alias = "cuGraphLaunch")]
    pub fn launch(&mut self) -> Result<()> {
        let home = self.version.graph.home.stream();
        if !self.lane.serves(home) {
            self.lane = Lane::of(home);
        }
        self.launch_on_lane()
    }

    /// Queues a launch on another stream of the same context.
    ///
    /// # Errors
    ///
    /// Those of [`launch`](Self::launch), and [`Error::ForeignContext`] if `stream` is another
    /// context's.
    pub fn launch_on(&mut self, stream: &Arc<CudaStream>) -> Result<()> {
        if !self.lane.serves(stream) {
            if ContextId::of(stream.context()) != self.graph().description.context {
                return Err(Error::ForeignContext);
            }
            self.lane = Lane::of(stream);
        }
        self.launch_on_lane()
    }

    fn launch_on_lane(&mut self) -> Result<()> {
        let _span = tracing::trace_span!("launch").entered();
        Activity::allow_eager()?;
        self.lane.context().bind()?;
        self.undo_half_patch()?;
        self.apply_switches()?;
        let has_trimmed = self.trim_segments();
        let (lane, raw) = (&self.lane, &mut self.instance.raw);
        // The driver would refuse too, but spoil the capture in doing so.
        StreamRef::of(lane.stream()).require_eager()?;
        let has_released = self.version.retired.sweep() || has_trimmed;
        let submit = || {
            // SAFETY: `version` owns all that the nodes use and is anchored to the launch. The
            // claims have ordered the launch against every other user of its buffers.
            lane.call(|stream| unsafe { raw.launch(stream) })?;
            Ok(lane.mark())
        };
        self.claims.launch(
            &lane.context().claim_lock,
            |mark| mark.precede(lane),
            submit,
        )?;
        self.instance.note_use();
        self.version.note_use();
        self.version.note_launch();
        if has_released {
            crate::reclaim::drain();
        }
        Ok(())
    }

    /// Waits for every launch so far.
    ///
    /// # Errors
    ///
    /// A device fault, or [`Error::CallbackPanicked`] if a callback has panicked.
    pub fn synchronize(&mut self) -> Result<()> {
        Activity::allow_eager()?;
        self.claims.last().as_ref().map_or(Ok(()), Fence::wait)?;
        self.trim_segments();
        self.version.retired.sweep();
        crate::reclaim::drain();
        self.panics.report()
    }

    /// A handle for the end of every launch so far, to poll, wait on or await.
    ///
    /// # Errors
    ///
    /// If the driver cannot record an event behind the launches.
    pub fn completion(&self) -> Result<Completion> {
        Completion::after(
            self.claims.last(),
            &self.lane.for_this_thread(),
            self.panics.clone(),
        )
    }

    /// Sends the graph to the device, in order with the launches on its stream.
    ///
    /// That makes the next launch cheaper. A launch from the device needs it after every update.
    ///
    /// # Errors
    ///
    /// [`Error::InCapture`] or [`Error::StreamCapturing`] in a capture, or if the driver fails.
    #[doc(alias = "cuGraphUpload")]
    pub fn upload(&mut self) -> Result<()> {
        Activity::allow_eager()?;
        let lane = self.version.graph.home.lane().for_this_thread();
        lane.context().bind()?;
        self.undo_half_patch()?;
        self.apply_switches()?;
        lane.call(|stream| {
            stream
                .require_eager()
                .and_then(|()| self.instance.raw.upload(stream))
        })
    }

    /// What it runs now, with its node updates applied. Disabled nodes are still in it.
    pub fn graph(&self) -> &Graph {
        &self.version.graph
    }

    /// The driver's handle, as a kernel needs it for a launch from the device.
    ///
    /// Launches through it are neither ordered nor tracked: they have to end before the executable
    /// is updated or dropped. [`Kernel::keep`](crate::Kernel::keep) can hold it for that long.
    /// Ask again after any update, which may have instantiated anew.
    pub fn as_raw(&self) -> cuda_graph_sys::CUgraphExec {
        self.instance.raw.handle()
    }

    /// The end of the latest launch, unless it has ended.
    fn in_flight(&self) -> Option<Mark> {
        self.claims.last().filter(|last| !last.is_past())
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let in_flight = self.in_flight();
        self.instance.hold_with(&mut self.version, in_flight);
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executable")
            .field("graph", self.graph())
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
