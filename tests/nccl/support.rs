//! A small graph around an all-reduce, and the numbers that go through it.

use anyhow::{Result, ensure};
use cuda_graph::{BoxError, Buffer, Builder, Communicator, Graph};
use cuda_graph_tests::gpu::Gpu;
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, ReduceOp};

pub const LEN: usize = 1024;

pub fn described(error: NcclError) -> BoxError {
    format!("{error:?}").into()
}

/// Numbers that differ between ranks, rounds and positions.
pub fn numbers(rank: usize, round: usize) -> Vec<i32> {
    Vec::from_iter((0..LEN).map(|i| (100_000 * round + (rank + 1) * (i + 7)) as i32))
}

/// The sum of both ranks' [`numbers`].
pub fn sums(round: usize) -> Vec<i32> {
    let pairs = numbers(0, round).into_iter().zip(numbers(1, round));
    pairs.map(|(a, b)| a + b).collect()
}

/// Fails with the first element that is wrong.
pub fn check(what: &str, buffer: &Buffer<i32>, expected: &[i32]) -> Result<()> {
    let found = buffer.to_vec()?;
    ensure!(found.len() == expected.len(), "{what}: the lengths differ");
    for (i, (found, expected)) in found.iter().zip(expected).enumerate() {
        ensure!(found == expected, "{what}[{i}] is {found}, not {expected}");
    }
    Ok(())
}

/// The buffers of the graph `inc input -> captured { all-reduce input to output } -> inc output`.
pub struct Sum<'a> {
    gpu: &'a Gpu,
    rank: usize,
    input: Buffer<i32>,
    output: Buffer<i32>,
}

impl<'a> Sum<'a> {
    pub fn new(gpu: &'a Gpu, rank: usize) -> Result<Self> {
        Ok(Self {
            gpu,
            rank,
            input: Buffer::zeros(&gpu.stream, LEN)?,
            output: Buffer::zeros(&gpu.stream, LEN)?,
        })
    }

    /// The all-reduce alone: run at once, or recorded in a capture.
    pub fn all_reduce(&self, comm: &Comm) -> Result<(), BoxError> {
        let stream = &self.gpu.stream;
        let (input, mut output) = (self.input.read(stream)?, self.output.write(stream)?);
        (comm.all_reduce(&input, &mut output, &ReduceOp::Sum)).map_err(described)?;
        Ok(())
    }

    /// Adds the all-reduce alone, as a segment.
    pub fn capture(&self, g: &mut Builder, comm: &Communicator) -> cuda_graph::Result<()> {
        // SAFETY: the segment owns the communicator, and the buffers that the closure opens.
        unsafe { g.capture(|_| self.all_reduce(&*comm.lock()?)) }.map(drop)
    }

    pub fn graph(&self, comm: &Communicator) -> Result<Graph> {
        self.finish(Graph::builder(&self.gpu.stream), |g| self.capture(g, comm))
    }

    /// Adds the whole graph to `g`, with the segment that `capture` adds.
    pub fn finish(
        &self,
        mut g: Builder,
        capture: impl FnOnce(&mut Builder) -> cuda_graph::Result<()>,
    ) -> Result<Graph> {
        g.launch(self.gpu.inc(&self.input))?;
        capture(&mut g)?;
        g.launch(self.gpu.inc(&self.output))?;
        Ok(g.finish()?)
    }

    pub fn load(&self, round: usize) -> Result<()> {
        Ok(self.input.copy_from_slice(&numbers(self.rank, round))?)
    }

    /// Fails unless the graph has run once on the numbers of `round`, on both ranks.
    pub fn check(&self, round: usize) -> Result<()> {
        let mut expected = sums(round);
        // Each rank's first node adds 1, and so does this rank's last.
        expected[0] += 3;
        check(&format!("round {round}: sum"), &self.output, &expected)
    }
}
