//! Hands a graph to code that speaks to the driver itself.

use std::fmt;
use std::sync::Arc;

use cuda_graph_sys::{CUgraph, CUgraph_st};
use cudarc::driver::CudaStream;

use super::{Panics, lower};
use crate::driver::{ContextId, Handle, StreamRef, UserObject};
use crate::memory::declared::{self, StreamMode};
use crate::order::Lane;
use crate::own::{Activity, Deferred};
use crate::reclaim::ReclaimOnDrop;
use crate::recording::SharedGraph;
use crate::{CaptureError, Error, Graph, Problem, Result};

/// A driver graph with the work of a [`Graph`], from [`Graph::export`]. Dropping it destroys that.
pub struct ExportedGraph {
    handle: Handle<CUgraph_st>,
    graph: SharedGraph,
    origin: Graph,
    _reclaim: ReclaimOnDrop,
}

impl Graph {
    /// Makes a `CUgraph` of this graph, for other code to instantiate, clone or add as a child.
    ///
    /// A driver user object keeps the graph's buffers, modules and callbacks alive for as long as
    /// any such copy, executable or launch exists. If it has conditionals or temporaries, the driver
    /// allows only one executable of it, and no clone.
    ///
    /// Those launches are not ordered against other users of the buffers: hold a guard on each, on
    /// the launch's stream, while you queue one. Two of them must not run at once, since they share
    /// loop counters and temporaries. A callback's panic is contained, but reported to nobody.
    ///
    /// # Errors
    ///
    /// [`Problem::UnfreedTemporary`], or [`Problem::SingleUse`] for a segment that captured
    /// allocations or conditionals.
    #[doc(alias = "CUgraph", alias = "cudaGraph_t")]
    pub fn export(&self) -> Result<ExportedGraph> {
        Activity::allow_eager()?;
        let description = &self.description;
        if let Some(index) = description.first_unfreed() {
            return Err(Problem::UnfreedTemporary.at(description.name(index)));
        }
        if let Some(index) = description.first_single_use() {
            return Err(Problem::SingleUse.at(description.name(index)));
        }
        let lowered = lower(self, &Panics::default())?;
        let mut graph = lowered.source.graph;
        if description.sole_segment().is_some() {
            // That may be the segment's own graph, which nobody else may change.
            graph = graph.try_clone()?;
        }
        let owners = UserObject::new(Box::new(Deferred::new((self.clone(), lowered.bindings))))?;
        Ok(ExportedGraph {
            handle: graph.with(|graph| graph.attach(&owners).map(|()| graph.handle()))?,
            graph,
            origin: self.clone(),
            _reclaim: ReclaimOnDrop,
        })
    }
}

impl ExportedGraph {
    /// The driver's handle, which is also a `cudaGraph_t`. It is valid until `self` is dropped.
    ///
    /// Do not destroy it, or use it from two threads at once.
    pub fn as_raw(&self) -> CUgraph {
        self.handle.0
    }

    /// Adds the work to the capture that is open on `stream`, as one child node.
    ///
    /// The capture declares the graph's buffers as if guards had opened them, and keeps all that
    /// the work uses.
    ///
    /// # Errors
    ///
    /// [`CaptureError::NotCapturing`] if the stream is not being captured, and
    /// [`Error::ForeignContext`] if it is another context's. The driver refuses a child that has
    /// conditionals or temporaries.
    pub fn record(&self, stream: &Arc<CudaStream>) -> Result<()> {
        Activity::allow_driver()?;
        let description = &self.origin.description;
        if ContextId::of(stream.context()) != description.context {
            return Err(Error::ForeignContext);
        }
        let accesses: Vec<_> = (description.ops().flat_map(|op| &op.accesses))
            .filter(|access| access.allocation().is_some())
            .cloned()
            .collect();
        let lane = Lane::of(stream);
        lane.context().bind()?;
        match declared::declare_if_captured(&lane, &accesses)? {
            StreamMode::Eager => Err(CaptureError::NotCapturing.into()),
            StreamMode::Recorded => {
                (self.graph).with(|graph| StreamRef::of(stream).record_child(graph))
            }
        }
    }
}

impl fmt::Debug for ExportedGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExportedGraph").field(&self.handle).finish()
    }
}
