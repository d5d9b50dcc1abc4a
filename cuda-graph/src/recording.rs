//! A driver graph that foreign code has made, and what has been read from it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::context::Context;
use crate::driver::{self, Audit, Clusters, GraphRef, Outline, RawGraph};
use crate::error::unnamed;
use crate::own::{Activity, Deferred, Owner};
use crate::sync::{Mutex, MutexGuard, get_or_try_init};
use crate::{CaptureError, Parameters, Problem, Result};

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

    /// Copies the driver graph. `clone` only shares it.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        let clone = self.with(|graph| graph.try_clone())?;
        Ok(Self::new(Deferred::new(clone)))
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
    is_reserved: AtomicBool,
    is_locked: AtomicBool,
    clusters: OnceLock<Option<Clusters>>,
    outline: OnceLock<Outline>,
    parameters: OnceLock<Vec<Parameters>>,
    _memory: Option<Owner>,
}

impl Recording {
    /// Refuses a graph that cannot be replayed.
    pub(crate) fn audited(graph: SharedGraph, context: Arc<Context>) -> Result<Self> {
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
        Ok(Self {
            graph,
            context,
            audit,
            is_reserved: AtomicBool::new(false),
            is_locked: AtomicBool::new(false),
            clusters: OnceLock::new(),
            outline: OnceLock::new(),
            parameters: OnceLock::new(),
            _memory: None,
        })
    }

    /// Keeps memory that the graph names, and that no launch uses.
    pub(crate) fn holding(self, memory: Owner) -> Self {
        let _memory = Some(memory);
        Self { _memory, ..self }
    }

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

    pub(crate) fn lock(&self) {
        self.is_locked.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.is_locked.load(Ordering::Relaxed)
    }

    /// Reserves a graph that the driver cannot copy, and that so serves one executable only.
    pub(crate) fn reserve(&self) -> Result<()> {
        if self.is_reserved.swap(true, Ordering::AcqRel) {
            return Err(unnamed(Problem::SingleUse));
        }
        Ok(())
    }

    /// Makes the graph available again, after the driver has refused it.
    pub(crate) fn cancel_reservation(&self) {
        self.is_reserved.store(false, Ordering::Release);
    }
}
