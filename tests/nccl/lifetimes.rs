//! NCCL destroys a communicator only when no graph has its work, so a wrong order would hang.
//!
//! None of these tests calls `reclaim`.

use anyhow::Result;
use cuda_graph::{Communicator, Graph};
use cuda_graph_tests::gpu::Gpu;

use crate::pair::{Rank, barrier, connect, on_two_ranks};
use crate::support::Sum;

#[derive(Clone, Copy, Debug)]
enum Part {
    Comm,
    Graph,
    Exec,
}

/// Launches with a new communicator, and drops the three parts in `order`.
fn drop_in_order(gpu: &Gpu, rank: &Rank, order: [Part; 3], is_in_flight: bool) -> Result<()> {
    println!("{order:?}, in flight: {is_in_flight}");
    let comm = Communicator::new(connect(rank, &gpu.stream)?);
    let sum = Sum::new(gpu, rank.index)?;
    let graph = sum.graph(&comm)?;
    let mut executable = graph.instantiate()?;
    // The first launch loads kernels, which would wait for the gate.
    sum.load(1)?;
    executable.launch()?;
    sum.check(1)?;

    sum.load(2)?;
    let gate = is_in_flight.then(|| gpu.close_gate(&gpu.stream));
    let gate = gate.transpose()?;
    executable.launch()?;
    if !is_in_flight {
        executable.synchronize()?;
        barrier(rank)?;
    }
    let mut parts = (Some(comm), Some(graph), Some(executable));
    for part in order {
        match part {
            Part::Comm => parts.0 = None,
            Part::Graph => parts.1 = None,
            Part::Exec => parts.2 = None,
        }
        println!("dropped {part:?}");
    }
    gate.map(|gate| gate.open()).transpose()?;
    // The check releases the communicator, which must not cut off a slower rank.
    gpu.stream.synchronize()?;
    barrier(rank)?;
    sum.check(2)
}

fn drop_in_every_order(is_in_flight: bool) -> Result<()> {
    on_two_ranks(|rank| {
        let gpu = Gpu::new()?;
        let mut parts = [Part::Comm, Part::Graph, Part::Exec];
        for _ in 0..3 {
            let [first, second, third] = parts;
            drop_in_order(&gpu, rank, [first, second, third], is_in_flight)?;
            drop_in_order(&gpu, rank, [first, third, second], is_in_flight)?;
            parts.rotate_left(1);
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn any_order_of_drops_works_after_a_wait() -> Result<()> {
    drop_in_every_order(false)
}

#[test]
#[ignore = "needs a GPU"]
fn any_order_of_drops_works_with_a_launch_in_flight() -> Result<()> {
    drop_in_every_order(true)
}

#[test]
#[ignore = "needs a GPU"]
fn a_plain_comm_can_be_dropped_last_after_a_finished_launch() -> Result<()> {
    on_two_ranks(|rank| {
        let gpu = Gpu::new()?;
        let comm = connect(rank, &gpu.stream)?;
        let sum = Sum::new(&gpu, rank.index)?;
        let graph = sum.finish(Graph::builder(&gpu.stream), |g| {
            // SAFETY: `comm` outlives the launches, and the rest is buffers that the closure opens.
            unsafe { g.capture(|_| sum.all_reduce(&comm)) }.map(drop)
        })?;
        let mut executable = graph.instantiate()?;
        for round in 1..=3 {
            sum.load(round)?;
            executable.launch()?;
            sum.check(round)?;
        }
        barrier(rank)?;
        drop((executable, graph));
        println!("dropping the communicator");
        drop(comm);
        sum.check(3)
    })
}
