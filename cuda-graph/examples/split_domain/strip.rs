//! One rank's rows of the grid, and a pass of conjugate gradients over them.

use std::ops::Range;
use std::sync::Arc;

use cuda_graph::cudarc::driver::{CudaModule, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use cuda_graph::cudarc::nccl::result::NcclError;
use cuda_graph::cudarc::nccl::{Comm, ReduceOp};
use cuda_graph::{BoxError, Buffer, Communicator};

/// The grid's width and height. It is small, since on a shared GPU a collective takes milliseconds.
pub const SIDE: usize = 32;

/// The state of the solver for `A x = b`, on some rows.
pub struct Strip {
    module: Arc<CudaModule>,
    /// None if this strip is the whole grid.
    communicator: Option<Communicator>,
    rows: Range<usize>,
    x: Buffer<f64>,
    r: Buffer<f64>,
    p: Buffer<f64>,
    q: Buffer<f64>,
    /// The rows of `p` above and below the strip. They stay zero at the grid's edge.
    halo: [Buffer<f64>; 2],
    // Dot products, as a sum for each row of the whole grid.
    rr: Buffer<f64>,
    next_rr: Buffer<f64>,
    pq: Buffer<f64>,
}

impl Strip {
    /// Starts from `x = 0`. `b` covers the whole grid, and there are at most `SIDE` ranks.
    pub fn new(
        stream: &Arc<CudaStream>,
        module: &Arc<CudaModule>,
        communicator: Option<Communicator>,
        b: &[f64],
    ) -> cuda_graph::Result<Self> {
        let (rank, count) = (communicator.as_ref()).map_or((0, 1), |c| (c.rank(), c.world_size()));
        let rows = SIDE * rank / count..SIDE * (rank + 1) / count;
        let own = &b[rows.start * SIDE..rows.end * SIDE];
        let squares = |row: &[f64]| row.iter().map(|value| value * value).sum();
        let rr: Vec<f64> = b.chunks(SIDE).map(squares).collect();
        let zeros = |len| Buffer::zeros(stream, len);
        Ok(Self {
            module: module.clone(),
            communicator,
            rows,
            x: zeros(own.len())?,
            r: Buffer::from_slice(stream, own)?,
            p: Buffer::from_slice(stream, own)?,
            q: zeros(own.len())?,
            halo: [zeros(SIDE)?, zeros(SIDE)?],
            rr: Buffer::from_slice(stream, &rr)?,
            next_rr: zeros(SIDE)?,
            pq: zeros(SIDE)?,
        })
    }

    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub fn module(&self) -> Arc<CudaModule> {
        self.module.clone()
    }

    pub fn solution(&self) -> cuda_graph::Result<Vec<f64>> {
        self.x.to_vec()
    }

    /// The norm of the residual over the whole grid, with the same bits on every rank.
    pub fn residual(&self) -> cuda_graph::Result<f64> {
        Ok(self.rr.to_vec()?.iter().sum::<f64>().sqrt())
    }

    /// Puts one pass on the communicator's stream. It is plain cudarc code, captured or not.
    pub fn pass(&self, stream: &Arc<CudaStream>) -> Result<(), BoxError> {
        // In a capture, opening the buffers and the communicator makes the graph own them.
        let comm = (self.communicator.as_ref().map(Communicator::lock)).transpose()?;
        let [above, below] = &self.halo;
        let (mut above, mut below) = (above.write(stream)?, below.write(stream)?);
        let (mut x, mut r) = (self.x.write(stream)?, self.r.write(stream)?);
        let (mut p, mut q) = (self.p.write(stream)?, self.q.write(stream)?);
        let (mut rr, mut next_rr) = (self.rr.write(stream)?, self.next_rr.write(stream)?);
        let mut pq = self.pq.write(stream)?;
        let guards = [
            &mut above,
            &mut below,
            &mut x,
            &mut r,
            &mut p,
            &mut q,
            &mut rr,
            &mut next_rr,
            &mut pq,
        ];
        // SAFETY: the slices are used on `stream` only, and none is replaced.
        let slices = guards.map(|guard| unsafe { guard.as_cuda_slice_mut() });
        let [above, below, x, r, p, q, rr, next_rr, pq] = slices;

        let [laplace, dot, advance, turn] =
            ["laplace", "dot", "advance", "turn"].map(|name| self.module.load_function(name));
        let (laplace, dot, advance, turn) = (laplace?, dot?, advance?, turn?);
        let shape = |blocks: usize| LaunchConfig {
            grid_dim: (blocks as u32, 1, 1),
            block_dim: (SIDE as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        let points = shape(self.rows.len());
        let (first_row, end_row) = (self.rows.start as u32, self.rows.end as u32);
        let dot = |a: &CudaSlice<f64>, b: &CudaSlice<f64>, sums: &mut CudaSlice<f64>| {
            let mut launch = stream.launch_builder(&dot);
            launch
                .arg(a)
                .arg(b)
                .arg(&first_row)
                .arg(&end_row)
                .arg(&mut *sums);
            // SAFETY: `a` and `b` hold the strip's rows, and `sums` has an element for each thread.
            unsafe { launch.launch(shape(1)) }?;
            if let Some(comm) = &comm {
                (comm.all_reduce_in_place(sums, &ReduceOp::Sum)).map_err(explain)?;
            }
            Ok::<_, BoxError>(())
        };

        if let Some(comm) = &comm {
            exchange_halo(comm, p, above, below).map_err(explain)?;
        }
        let mut launch = stream.launch_builder(&laplace);
        launch.arg(&*p).arg(&*above).arg(&*below).arg(&mut *q);
        // SAFETY: `p` and `q` have an element for each thread, and the halos one for each column.
        unsafe { launch.launch(points) }?;
        dot(p, q, pq)?;

        let mut launch = stream.launch_builder(&advance);
        launch
            .arg(&*rr)
            .arg(&*pq)
            .arg(&*p)
            .arg(&*q)
            .arg(&mut *x)
            .arg(&mut *r);
        // SAFETY: the vectors have an element for each thread, and the dot products `SIDE`.
        unsafe { launch.launch(points) }?;
        dot(r, r, next_rr)?;

        let mut launch = stream.launch_builder(&turn);
        launch.arg(&*next_rr).arg(&*rr).arg(&*r).arg(&mut *p);
        // SAFETY: as for `advance`.
        unsafe { launch.launch(points) }?;
        Ok(stream.memcpy_dtod(&*next_rr, rr)?)
    }
}

/// Swaps the first and last rows of `p` with the neighbours.
fn exchange_halo(
    comm: &Comm,
    p: &CudaSlice<f64>,
    above: &mut CudaSlice<f64>,
    below: &mut CudaSlice<f64>,
) -> Result<(), NcclError> {
    let rank = comm.rank() as i32;
    // Outside a group, each rank's send would wait for the other's receive.
    let mut group = comm.group();
    if rank > 0 {
        group.send(p.slice(..SIDE), rank - 1)?;
        group.recv(above.as_view_mut(), rank - 1)?;
    }
    if comm.rank() + 1 < comm.world_size() {
        group.send(p.slice(p.len() - SIDE..), rank + 1)?;
        group.recv(below.as_view_mut(), rank + 1)?;
    }
    Ok(())
}

fn explain(error: NcclError) -> String {
    format!("NCCL failed ({:?}): NCCL_DEBUG=WARN says why", error.0)
}
