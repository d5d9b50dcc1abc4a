//! Does a node's work on a stream, with no graph.

use std::ptr;

use cuda_graph_sys::{CUlaunchAttribute, CUlaunchAttributeID as Id, CUlaunchConfig};

use super::node::point_at_arguments;
use super::{NodeParams, StreamRef};
use crate::Result;
use crate::node::Attributes;

impl StreamRef<'_> {
    /// Queues the work of a node. The caller turns a fill into a kernel.
    ///
    /// # Safety
    ///
    /// - A kernel's `sizes` must be its function's, and add up to the length of `arguments`.
    /// - Whatever the parameters name must outlive the work, and be ordered against it.
    pub(crate) unsafe fn run(self, params: &NodeParams<'_>) -> Result<()> {
        // SAFETY: by the caller's contract. The driver copies the parameters during each call.
        unsafe {
            match params {
                NodeParams::Kernel {
                    function,
                    config,
                    arguments,
                    sizes,
                    attributes,
                } => {
                    let mut attributes = launch_attributes(attributes);
                    let config = CUlaunchConfig {
                        gridDimX: config.grid_dim.0,
                        gridDimY: config.grid_dim.1,
                        gridDimZ: config.grid_dim.2,
                        blockDimX: config.block_dim.0,
                        blockDimY: config.block_dim.1,
                        blockDimZ: config.block_dim.2,
                        sharedMemBytes: config.shared_mem_bytes,
                        hStream: self.0,
                        numAttrs: attributes.len() as u32,
                        attrs: first_or_null(&mut attributes),
                    };
                    let mut pointers = vec![ptr::null_mut(); sizes.len()];
                    point_at_arguments(&mut pointers, arguments, sizes);
                    let (pointers, extra) = (first_or_null(&mut pointers), ptr::null_mut());
                    call!(cuLaunchKernelEx(&config, function.0, pointers, extra))
                }
                NodeParams::Copy(copy) => call!(cuMemcpy3DAsync_v2(copy, self.0)),
                NodeParams::Fill(_) => unreachable!("the caller turns a fill into a kernel"),
                NodeParams::Host(host) => call!(cuLaunchHostFunc(self.0, host.fn_, host.userData)),
                NodeParams::RecordEvent(event) => call!(cuEventRecord(event.0, self.0)),
                NodeParams::WaitEvent(event) => call!(cuStreamWaitEvent(self.0, event.0, 0)),
                NodeParams::Empty => Ok(()),
            }
        }
    }
}

fn first_or_null<T>(items: &mut [T]) -> *mut T {
    match items {
        [] => ptr::null_mut(),
        _ => items.as_mut_ptr(),
    }
}

/// The attributes that a kernel's result can depend on. The others matter only when it runs beside
/// other kernels.
fn launch_attributes(attributes: &Attributes) -> Vec<CUlaunchAttribute> {
    let zeroed = |id| CUlaunchAttribute {
        id,
        ..Default::default()
    };
    let mut all = Vec::new();
    if let Some([x, y, z]) = attributes.cluster {
        let mut cluster = zeroed(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        let value = &mut cluster.value;
        (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (x, y, z);
        all.push(cluster);
    }
    if attributes.cooperative {
        let mut cooperative = zeroed(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
        cooperative.value.cooperative = 1;
        all.push(cooperative);
    }
    all
}
