//! Collectives in the core's captured segments.

use anyhow::{Result, anyhow, ensure};
use cuda_graph::{Buffer, Communicator, Graph};
use cuda_graph_tests::gpu::Gpu;
use cudarc::nccl::{Comm, ReduceOp, group_end, group_start};

use crate::pair::{barrier, connect, on_two_ranks};
use crate::support::{LEN, Sum, check, described, numbers, sums};

// inc a -> captured { all-reduce a to b -> all-gather b to c -> broadcast c to d } -> inc d
#[test]
#[ignore = "needs a GPU"]
fn captured_collectives_of_one_rank_replay_on_new_inputs() -> Result<()> {
    let gpu = Gpu::new()?;
    let ranks = Comm::from_devices(vec![gpu.stream.clone()]);
    let comm = ranks.map_err(|error| anyhow!("{error:?}"))?.remove(0);
    let comm = Communicator::new(comm);
    let zeros = || Buffer::<i32>::zeros(&gpu.stream, 1024);
    let a = Buffer::from_slice(&gpu.stream, &[7; 1024])?;
    let (b, c, d) = (zeros()?, zeros()?, zeros()?);

    let mut g = Graph::builder(&gpu.stream);
    g.launch(gpu.inc(&a))?;
    // SAFETY: the segment owns the communicator, and the buffers that the closure opens.
    unsafe {
        g.capture(|s| {
            let comm = comm.lock()?;
            (comm.all_reduce(&a.read(s)?, &mut b.write(s)?, &ReduceOp::Sum)).map_err(described)?;
            (comm.all_gather(&b.read(s)?, &mut c.write(s)?)).map_err(described)?;
            (comm.broadcast(Some(&c.read(s)?), &mut d.write(s)?, 0)).map_err(described)?;
            Ok(())
        })
    }?;
    g.launch(gpu.inc(&d))?;
    let graph = g.finish()?;
    assert_eq!(b.to_vec()?, [0; 1024], "the capture ran its work");

    let mut executable = graph.instantiate()?;
    for start in [10, 2000, 30_000] {
        let mut expected = Vec::from_iter(start..start + 1024);
        a.copy_from_slice(&expected)?;
        executable.launch()?;
        expected[0] += 2;
        assert_eq!(d.to_vec()?, expected, "{graph:#}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn captured_collectives_of_two_ranks_replay_on_new_inputs() -> Result<()> {
    on_two_ranks(|rank| {
        let gpu = Gpu::new()?;
        let comm = Communicator::new(connect(rank, &gpu.stream)?);
        assert_eq!((comm.rank(), comm.world_size()), (rank.index, 2));
        let peer = 1 - rank.index;
        let zeros = |len| Buffer::<i32>::zeros(&gpu.stream, len);
        let (input, sum, received) = (zeros(LEN)?, zeros(LEN)?, zeros(LEN)?);
        let (gathered, spread, share) = (zeros(2 * LEN)?, zeros(LEN)?, zeros(LEN / 2)?);

        let mut g = Graph::builder(&gpu.stream);
        // SAFETY: the segment owns the communicator, and the buffers that the closure opens.
        unsafe {
            g.capture(|s| {
                let (comm, input, add) = (comm.lock()?, input.read(s)?, ReduceOp::Sum);
                (comm.all_reduce(&input, &mut sum.write(s)?, &add)).map_err(described)?;
                (comm.all_gather(&input, &mut gathered.write(s)?)).map_err(described)?;
                (comm.broadcast(Some(&input), &mut spread.write(s)?, 1)).map_err(described)?;
                (comm.reduce_scatter(&input, &mut share.write(s)?, &add)).map_err(described)?;
                // The group's work is issued at its end, so the guard must last until then.
                let mut received = received.write(s)?;
                group_start().map_err(described)?;
                comm.send(&input, peer as i32).map_err(described)?;
                comm.recv(&mut received, peer as i32).map_err(described)?;
                group_end().map_err(described)?;
                Ok(())
            })
        }?;
        let graph = g.finish()?;
        println!("{graph:#}");

        let mut executable = graph.instantiate()?;
        for round in 1..=5 {
            println!("round {round}");
            input.copy_from_slice(&numbers(rank.index, round))?;
            executable.launch()?;
            let (both, sums) = ([0, 1].map(|rank| numbers(rank, round)), sums(round));
            let own_share = &sums[rank.index * LEN / 2..][..LEN / 2];
            check("all-reduce", &sum, &sums)?;
            check("all-gather", &gathered, &both.concat())?;
            check("broadcast", &spread, &both[1])?;
            check("reduce-scatter", &share, own_share)?;
            check("receive", &received, &both[peer])?;
        }
        barrier(rank)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn an_update_moves_a_collective_to_other_buffers() -> Result<()> {
    on_two_ranks(|rank| {
        let gpu = Gpu::new()?;
        let comm = Communicator::new(connect(rank, &gpu.stream)?);
        let mut old = Sum::new(&gpu, rank.index)?;
        let mut executable = old.graph(&comm)?.instantiate()?;
        old.load(0)?;
        executable.launch()?;
        old.check(0)?;

        for (round, is_in_flight) in [(10, false), (20, true), (30, true), (40, false)] {
            let new = Sum::new(&gpu, rank.index)?;
            let graph = new.graph(&comm)?;
            old.load(round)?;
            new.load(round + 1)?;
            let gate = is_in_flight.then(|| gpu.close_gate(&gpu.stream));
            let gate = gate.transpose()?;
            executable.launch()?;
            if !is_in_flight {
                executable.synchronize()?;
            }
            let updated = executable.update_or_reinstantiate(&graph)?;
            println!("round {round}, in flight: {is_in_flight}, {updated:?}");
            drop(graph);
            gate.map(|gate| gate.open()).transpose()?;
            executable.launch()?;
            new.check(round + 1)?;
            old.check(round)?;
            old = new;
        }
        barrier(rank)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_collective_in_a_loop_is_refused_by_name_and_spoils_nothing() -> Result<()> {
    on_two_ranks(|rank| {
        let gpu = Gpu::new()?;
        let comm = Communicator::new(connect(rank, &gpu.stream)?);
        let (sum, goes_on) = (Sum::new(&gpu, rank.index)?, gpu.int(1)?);

        let mut g = Graph::builder(&gpu.stream);
        let looped = g.while_loop_capped(&goes_on, 3, |g| sum.capture(g.label("residual"), &comm));
        let message = looped.expect_err("the loop took a collective").to_string();
        println!("{message}");
        let kinds = ["event wait", "event record", "callback"];
        ensure!(message.contains("residual"), "no label in: {message}");
        let has_kind = kinds.iter().any(|kind| message.contains(kind));
        ensure!(has_kind, "no kind of node in: {message}");

        let graph = sum.finish(g, |g| sum.capture(g, &comm))?;
        let mut executable = graph.instantiate()?;
        for round in 1..=3 {
            sum.load(round)?;
            executable.launch()?;
            sum.check(round)?;
        }
        barrier(rank)
    })
}
