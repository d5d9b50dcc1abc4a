//! NCCL's all-reduce as a candle op. It knows nothing of graphs.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, Error, Layout, Result, Shape, bail};
use cuda_graph::Communicator;
use cuda_graph::cudarc::nccl::ReduceOp;

/// The sum of an `f32` tensor over all ranks. The communicator must be on the device's stream.
pub struct AllReduce(pub Communicator);

impl CustomOp1 for AllReduce {
    fn name(&self) -> &'static str {
        "all-reduce"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        bail!("an all-reduce needs a tensor on a GPU")
    }

    fn cuda_fwd(&self, storage: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        let Some((start, end)) = layout.contiguous_offsets() else {
            bail!("an all-reduce needs a contiguous tensor")
        };
        let device = storage.device();
        let part = storage.as_cuda_slice::<f32>()?.slice(start..end);
        let mut sum = device.alloc_zeros::<f32>(end - start)?;
        let comm = self.0.lock().map_err(Error::wrap)?;
        if let Err(error) = comm.all_reduce(&part, &mut sum, &ReduceOp::Sum) {
            bail!("NCCL failed ({:?}): NCCL_DEBUG=WARN says why", error.0)
        }
        let sum = CudaStorage::wrap_cuda_slice(sum, device.clone());
        Ok((sum, layout.shape().clone()))
    }
}
