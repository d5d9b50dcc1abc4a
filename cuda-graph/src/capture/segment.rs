//! The result of a capture.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::context::Context;
use crate::describe::{Op, Work};
use crate::driver::{self, Audit, Clusters, GraphRef, Outline, RawGraph};
use crate::error::unnamed;
use crate::own::{Activity, Deferred, Owner};
use crate::sync::{Mutex, MutexGuard, get_or_try_init};
use crate::{Access, CaptureError, Parameters, Problem, Result};

/// Captured work, ready to be [added](crate::Builder::add) to a graph.
pub struct Segment {
    recording: Arc<Recording>,
    accesses: Vec<Access>,
    owners: Vec<Owner>,
}

impl Segment {
    pub(super) fn audited(
        graph: Deferred<RawGraph>,
        accesses: Vec<Access>,
        context: Arc<Context>,
    ) -> Result<Self> {
        let graph = SharedGraph::new(graph);
        let audit = graph.with(driver::audit)?;
        tracing::debug!(nodes = audit.nodes, "capture ended");
        if audit.nodes == 0 {
            return Err(CaptureError::Empty.into());
        }
        if let Some(bytes) = audit.pageable_copy {
            return Err(CaptureError::PageableCopy { bytes }.into());
        }
        if let Some(bytes) = audit.unfreed {
            return Err(CaptureError::UnfreedAllocation { bytes }.into());
        }
        let recording = Recording {
            graph,
            context,
            audit,
            spent: AtomicBool::new(false),
            is_locked: AtomicBool::new(false),
            clusters: OnceLock::new(),
            outline: OnceLock::new(),
            parameters: OnceLock::new(),
        };
        Ok(Self {
            recording: Arc::new(recording),
            accesses,
            owners: Vec::new(),
        })
    }

    /// Keeps `value` alive for as long as any graph, executable or launch has this segment.
    #[must_use]
    pub fn keep(mut self, value: impl Send + 'static) -> Self {
        self.owners.push(Owner::new(value));
        self
    }

    /// Refuses to let its nodes be replaced or disabled one by one.
    ///
    /// A library that hands its segments to safe code needs this if they rely on each other. Updates
    /// between two locked segments are quicker too: only their cluster sizes are compared before
    /// the driver is asked, so a changed hint, such as a cache policy, may keep its old value.
    #[must_use]
    pub fn locked(self) -> Self {
        self.recording.is_locked.store(true, Ordering::Relaxed);
        self
    }

    /// The parameters of the captured nodes, in the order of recording.
    pub fn parameters(&self) -> Result<&[Parameters]> {
        self.recording.parameters()
    }

    pub(crate) fn into_op(self) -> Op {
        Op {
            work: Work::Segment(self.recording),
            accesses: self.accesses,
            owners: self.owners,
        }
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Segment")
            .field("nodes", &self.recording.audit.nodes)
            .field("accesses", &self.accesses)
            .finish_non_exhaustive()
    }
}

/// A driver graph that a segment and the executables made from it take turns to use.
#[derive(Clone)]
pub(crate) struct SharedGraph(Arc<Mutex<Deferred<RawGraph>>>);

impl SharedGraph {
    pub(crate) fn new(graph: Deferred<RawGraph>) -> Self {
        Self(Arc::new(Mutex::new(graph)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Deferred<RawGraph>> {
        self.0.lock()
    }

    pub(crate) fn with<R, E: From<crate::Error>>(
        &self,
        use_graph: impl FnOnce(GraphRef<'_>) -> Result<R, E>,
    ) -> Result<R, E> {
        use_graph(
            self.lock()
                .get()
                .ok_or_else(|| unnamed(Problem::SingleUse))?,
        )
    }
}

/// A captured driver graph. It never changes, so what is read from it is cached.
pub(crate) struct Recording {
    pub(crate) graph: SharedGraph,
    pub(crate) context: Arc<Context>,
    pub(crate) audit: Audit,
    spent: AtomicBool,
    is_locked: AtomicBool,
    clusters: OnceLock<Option<Clusters>>,
    outline: OnceLock<Outline>,
    parameters: OnceLock<Vec<Parameters>>,
}

impl Recording {
    fn read<R>(&self, read: fn(GraphRef<'_>) -> Result<R>) -> Result<R> {
        Activity::allow_driver()?;
        self.context.bind()?;
        self.graph.with(read)
    }

    pub(crate) fn clusters(&self) -> Result<Option<&Clusters>> {
        get_or_try_init(&self.clusters, || self.read(driver::clusters)).map(Option::as_ref)
    }

    pub(crate) fn outline(&self) -> Result<&Outline> {
        get_or_try_init(&self.outline, || self.read(driver::outline))
    }

    pub(crate) fn parameters(&self) -> Result<&[Parameters]> {
        Ok(get_or_try_init(&self.parameters, || {
            self.read(driver::parameters)
        })?)
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.is_locked.load(Ordering::Relaxed)
    }

    /// Takes the one use that a graph has if the driver cannot copy it.
    pub(crate) fn spend(&self) -> Result<()> {
        if self.spent.swap(true, Ordering::AcqRel) {
            return Err(unnamed(Problem::SingleUse));
        }
        Ok(())
    }

    /// Gives the use back, after the driver has refused it.
    pub(crate) fn refund(&self) {
        self.spent.store(false, Ordering::Release);
    }
}
