//! Collectives as custom ops, written as a user of candle would, with no thought of graphs.

use std::ops::Deref;
use std::rc::Rc;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, Error, Layout, Result, Shape, Tensor};
use cuda_graph::Communicator;
use cudarc::driver::{CudaSlice, CudaView};
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, ReduceOp, group_end, group_start};

/// A way to hold a communicator.
pub trait Link {
    fn comm(&self) -> Result<impl Deref<Target = Comm>>;
}

impl Link for Communicator {
    fn comm(&self) -> Result<impl Deref<Target = Comm>> {
        self.lock().map_err(Error::wrap)
    }
}

impl Link for Rc<Comm> {
    fn comm(&self) -> Result<impl Deref<Target = Comm>> {
        Ok(&**self)
    }
}

/// The sum of both ranks' `x`.
pub fn all_reduce(x: &Tensor, link: &impl Link) -> Result<Tensor> {
    x.apply_op1_no_bwd(&Collective(link, |comm, x, sum| {
        comm.all_reduce(x, sum, &ReduceOp::Sum).map(drop)
    }))
}

/// The other rank's `x`, by a grouped send and receive, as in a halo exchange.
pub fn exchange(x: &Tensor, link: &impl Link) -> Result<Tensor> {
    x.apply_op1_no_bwd(&Collective(link, |comm, x, received| {
        let peer = 1 - comm.rank() as i32;
        group_start()?;
        comm.send(x, peer)?;
        comm.recv(received, peer)?;
        group_end().map(drop)
    }))
}

/// Rank 1's `x`.
pub fn broadcast(x: &Tensor, link: &impl Link) -> Result<Tensor> {
    x.apply_op1_no_bwd(&Collective(link, |comm, x, received| {
        comm.broadcast(Some(x), received, 1).map(drop)
    }))
}

type Issue = fn(&Comm, &CudaView<f32>, &mut CudaSlice<f32>) -> std::result::Result<(), NcclError>;

/// An op whose result has the shape of its input, and is filled by NCCL.
struct Collective<'a, L>(&'a L, Issue);

impl<L: Link> CustomOp1 for Collective<'_, L> {
    fn name(&self) -> &'static str {
        "collective"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        candle_core::bail!("a collective runs only on a GPU")
    }

    fn cuda_fwd(&self, x: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        let Self(link, issue) = self;
        let Some((start, end)) = layout.contiguous_offsets() else {
            candle_core::bail!("a collective needs a contiguous tensor")
        };
        let input = x.as_cuda_slice::<f32>()?.slice(start..end);
        // SAFETY: the collective writes every element.
        let mut output = unsafe { x.device().alloc::<f32>(end - start) }?;
        issue(&*link.comm()?, &input, &mut output).map_err(Error::debug)?;
        let storage = CudaStorage::wrap_cuda_slice(output, x.device().clone());
        Ok((storage, layout.shape().clone()))
    }
}
