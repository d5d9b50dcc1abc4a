//! Driver executables: instantiation, launch and updates.

use std::ptr;
use std::sync::Arc;

use cuda_graph_sys::{
    CUDA_GRAPH_INSTANTIATE_PARAMS, CUgraphExec, CUgraphExec_st, CUgraphExecUpdateResult,
    CUgraphExecUpdateResultInfo, CUgraphNode, CUresult,
};
use cudarc::driver::CudaContext;

use super::node::Target;
use super::{GraphRef, Handle, NodeHandle, NodeParams, StreamRef, destroy, links, raw_context};
use crate::{Error, Refusal, Result};

/// An error, with the node that the driver blames for it.
pub(crate) struct Rejection {
    pub(crate) error: Error,
    pub(crate) node: Option<NodeHandle>,
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        Self { error, node: None }
    }
}

impl Rejection {
    fn at(node: CUgraphNode, error: Error) -> Self {
        let node = (!node.is_null()).then_some(Handle(node));
        Self { error, node }
    }
}

pub(crate) struct RawExecutable {
    handle: Handle<CUgraphExec_st>,
    context: Arc<CudaContext>,
}

impl RawExecutable {
    pub(crate) fn new(
        graph: GraphRef<'_>,
        flags: u64,
        upload_on: Option<StreamRef<'_>>,
    ) -> Result<Self, Rejection> {
        let mut params = CUDA_GRAPH_INSTANTIATE_PARAMS {
            flags,
            hUploadStream: upload_on.map_or(ptr::null_mut(), |stream| stream.0),
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the graph is ours alone for now, and the stream is alive.
        links::following(|| unsafe {
            call_relaxed!(cuGraphInstantiateWithParams(
                &mut handle,
                graph.handle,
                &mut params
            ))
        })
        .map_err(|error| Rejection::at(params.hErrNode_out, error))?;
        Ok(Self {
            handle: Handle(handle),
            context: graph.context.clone(),
        })
    }

    pub(crate) fn handle(&self) -> CUgraphExec {
        self.handle.0
    }

    /// # Safety
    ///
    /// All that the nodes use must stay alive until the launch ends, and be ordered against it.
    #[inline]
    pub(crate) unsafe fn launch(&mut self, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: by the caller's contract.
        unsafe { call!(cuGraphLaunch(self.handle.0, stream.0)) }
    }

    pub(crate) fn upload(&mut self, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: both are alive, and an upload runs no node.
        unsafe { call_relaxed!(cuGraphUpload(self.handle.0, stream.0)) }
    }

    /// Takes on the parameters of `graph`.
    pub(crate) fn update(&mut self, graph: GraphRef<'_>) -> Result<(), Rejection> {
        let mut info = CUgraphExecUpdateResultInfo::default();
        // SAFETY: the executable and the graph are ours alone for now.
        let result = links::following(|| unsafe {
            call_relaxed!(cuGraphExecUpdate_v2(self.handle.0, graph.handle, &mut info))
        });
        result.map_err(|error| match error {
            Error::Driver(e) if e.code == CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE.0 => {
                Rejection::at(info.errorNode, refusal(info.result).of_graph())
            }
            other => other.into(),
        })
    }

    /// # Safety
    ///
    /// `node` must belong to the graph that this was instantiated from, which the caller must have
    /// locked. The contract of [`NodeParams::apply`] holds for the parameters.
    pub(crate) unsafe fn set(&mut self, node: NodeHandle, params: &NodeParams<'_>) -> Result<()> {
        let target = Target::Executable(self.handle.0, node.0);
        // SAFETY: by the caller's contract.
        links::following(|| unsafe { params.apply(target, raw_context(&self.context)) }).map(drop)
    }

    /// # Safety
    ///
    /// As for `node` in [`set`](Self::set).
    pub(crate) unsafe fn set_enabled(&mut self, node: NodeHandle, enabled: bool) -> Result<()> {
        // SAFETY: by the caller's contract.
        links::following(|| unsafe {
            call!(cuGraphNodeSetEnabled(self.handle.0, node.0, enabled.into()))
        })
    }
}

impl Drop for RawExecutable {
    fn drop(&mut self) {
        // SAFETY: we own the executable, and the driver lets running launches finish.
        destroy(&self.context, || unsafe {
            links::cutting(|| call!(cuGraphExecDestroy(self.handle.0)))
        });
    }
}

fn refusal(result: CUgraphExecUpdateResult) -> Refusal {
    use CUgraphExecUpdateResult as R;
    match result {
        R::CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED => Refusal::Topology,
        R::CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED => Refusal::NodeKind,
        R::CU_GRAPH_EXEC_UPDATE_ERROR_FUNCTION_CHANGED
        | R::CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE => Refusal::Function,
        R::CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED => Refusal::LaunchAttributes,
        _ => Refusal::Parameters,
    }
}
