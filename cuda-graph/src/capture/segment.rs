//! The result of a capture, or a driver graph from elsewhere.

use std::fmt;
use std::sync::Arc;

use cuda_graph_sys::{CUgraph, CUresult};
use cudarc::driver::CudaContext;

use crate::context::Context;
use crate::describe::{Op, Work};
use crate::driver::RawGraph;
use crate::memory::declared::Uses;
use crate::node::Kind;
use crate::operation::{Describe, Functions};
use crate::own::{Activity, Deferred, Owner};
use crate::reclaim::ReclaimOnDrop;
use crate::recording::{Recording, SharedGraph};
use crate::{Access, DriverError, Graph, Operation, Parameters, Result};

/// Captured work, ready to be [added](crate::Builder::add) to a graph.
pub struct Segment {
    recording: Arc<Recording>,
    accesses: Vec<Access>,
    owners: Vec<Owner>,
}

impl Segment {
    pub(super) fn audited(
        graph: Deferred<RawGraph>,
        Uses { accesses, owners }: Uses,
        context: Arc<Context>,
    ) -> Result<Self> {
        Ok(Self {
            recording: Arc::new(Recording::audited(SharedGraph::new(graph), context)?),
            accesses,
            owners,
        })
    }

    /// Takes over a driver graph that other code has made, and audits it like a capture.
    ///
    /// A `cudaGraph_t` is the same handle. To keep the original, pass a clone of it. Declare the
    /// buffers that it uses with [`also`](Self::also).
    ///
    /// # Errors
    ///
    /// If `graph` is null, or a [`CaptureError`](crate::CaptureError) if it is empty, copies
    /// pageable memory or leaves an allocation unfreed. A graph that is refused is destroyed.
    ///
    /// # Safety
    ///
    /// - `graph` must be a live graph whose nodes all belong to `context`. The caller gives it up,
    ///   and nothing else may use it, or have an executable of it.
    /// - Its work must keep the contract of [`Capture::begin`](crate::Capture::begin), with
    ///   [`also`](Self::also) in place of opening a buffer.
    #[doc(alias = "CUgraph", alias = "cudaGraph_t")]
    pub unsafe fn from_raw(context: &Arc<CudaContext>, graph: CUgraph) -> Result<Self> {
        let _reclaim = ReclaimOnDrop;
        if graph.is_null() {
            let invalid = CUresult::CUDA_ERROR_INVALID_VALUE;
            return Err(DriverError::new("adopting a null graph", invalid).into());
        }
        // SAFETY: by the caller's contract.
        let graph = Deferred::new(unsafe { RawGraph::adopt(graph, context) });
        Activity::allow_driver()?;
        let context = Context::of(context);
        context.bind()?;
        Self::audited(graph, Uses::default(), context)
    }

    /// Declares memory that the work uses, which is then kept alive, ordered and checked for races.
    #[must_use]
    pub fn also(mut self, access: Access) -> Self {
        self.accesses.push(access);
        self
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
        self.recording.lock();
        self
    }

    /// The parameters of the captured nodes, in the order of recording.
    ///
    /// # Errors
    ///
    /// If the driver cannot read the nodes.
    pub fn parameters(&self) -> Result<&[Parameters]> {
        self.recording.parameters()
    }
}

impl Operation for Segment {}

impl Describe for Segment {
    const KIND: Kind = Kind::Segment;

    fn describe(self, _: &mut Functions) -> Result<(Op, Option<Graph>)> {
        let op = Op {
            work: Work::Segment(self.recording),
            accesses: self.accesses,
            owners: self.owners,
        };
        Ok((op, None))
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
