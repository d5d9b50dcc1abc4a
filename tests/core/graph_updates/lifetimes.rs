//! A whole-graph update lets go of the old graph, once its launches have ended.

use std::sync::Arc;

use anyhow::Result;
use cuda_graph::{Buffer, Graph, Refusal, Updated};
use cuda_graph_tests::gpu::{Drops, Gpu, ONE_THREAD, values};

use crate::updating::{
    MIB, Pool, Probes, Watch, add, build, capture_incs, first, mebibyte, refusal, resident_bytes,
    run, single,
};

#[test]
#[ignore = "needs a GPU"]
fn an_update_releases_the_old_callback_and_a_refused_one_the_new() -> Result<()> {
    let gpu = Gpu::new()?;
    let [old, refused, new] = <[Watch; 3]>::default();
    let mut executable = single(&gpu, old.callback())?.0.instantiate()?;

    let longer = build(&gpu, |g| g.add(refused.callback()).and_then(|_| g.empty()))?;
    assert_eq!(refusal(executable.update(&longer))?.1, Refusal::Topology);
    drop(longer);
    refused.drops.reaches(1)?;
    run(&mut executable)?;
    assert_eq!(old.drops.count(), 0);

    executable.update(&single(&gpu, new.callback())?.0)?;
    old.drops.reaches(1)?;
    run(&mut executable)?;
    assert_eq!([old.calls(), refused.calls(), new.calls()], [1, 0, 1]);
    assert_eq!(new.drops.count(), 0);
    drop(executable);
    new.drops.reaches(1)
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_that_is_replaced_before_any_launch_does_not_wait_for_an_older_one() -> Result<()> {
    let gpu = Gpu::new()?;
    let (count, drops) = (gpu.int(0)?, Drops::default());
    let counting = || build(&gpu, |g| g.keep(drops.token()).launch(gpu.inc(&count)));
    let mut executable = counting()?.instantiate()?;
    run(&mut executable)?;

    let gate = gpu.close_gate(&gpu.stream)?;
    executable.launch()?;
    for _ in 0..20 {
        executable.update(&counting()?)?;
    }
    assert_eq!(drops.count(), 19, "the launched and the current one stay");
    gate.open()?;
    drops.reaches(20)
}

#[test]
#[ignore = "needs a GPU"]
fn launches_in_flight_keep_the_graph_that_they_were_queued_with() -> Result<()> {
    let gpu = Gpu::new()?;
    let (probes, side) = (Probes::new(&gpu)?, gpu.context.new_stream()?);
    for in_place in [true, false] {
        let (total, drops) = (gpu.int(0)?, Drops::default());
        let adding = |amount, is_longer: bool| {
            let mut g = Graph::builder(&gpu.stream);
            g.launch(probes.add_from(&Buffer::from_slice(&side, &[amount])?, &total)?)?;
            if is_longer {
                g.empty()?;
            }
            g.keep(drops.token());
            anyhow::Ok(g.finish()?)
        };
        let mut executable = adding(1, false)?.instantiate()?;
        let (second, third) = (adding(10, false)?, adding(100, !in_place)?);
        run(&mut executable)?;

        let gate = gpu.close_gate(&gpu.stream)?;
        executable.launch()?;
        executable.update(&second)?;
        executable.launch()?;
        let updated = executable.update_or_reinstantiate(&third)?;
        executable.launch()?;
        drop((second, third));
        let squatters = (0..64).map(|_| Buffer::from_slice(&side, &[7000]));
        let _squatters = squatters.collect::<Result<Vec<_>, _>>()?;
        assert_eq!(drops.count(), 0, "{updated:?}");
        gate.open()?;

        assert_eq!(updated == Updated::InPlace, in_place, "{updated:?}");
        assert_eq!(values([&total])?, [112], "{updated:?}");
        drops.reaches(2)?;
    }
    Ok(())
}

/// The driver's setters still want the first graph, whose nodes name functions that are gone.
#[test]
#[ignore = "needs a GPU"]
fn a_node_can_be_set_after_the_first_graphs_module_is_unloaded() -> Result<()> {
    let gpu = Gpu::new()?;
    let (probes, a, b) = (Probes::new(&gpu)?, gpu.int(0)?, gpu.int(0)?);
    let module = Arc::downgrade(&probes.0);
    let old = probes.report("count_threads", ONE_THREAD, &a)?;
    let mut executable = single(&gpu, old)?.0.instantiate()?;
    drop(probes);
    run(&mut executable)?;
    assert_ne!(module.strong_count(), 0, "the executable needs the module");

    executable.update(&single(&gpu, gpu.inc(&b))?.0)?;
    assert_eq!(module.strong_count(), 0, "nothing needs the module now");
    run(&mut executable)?;
    let node = first(executable.graph())?;
    executable.set(node, add(&gpu, &b, 10)?)?;
    run(&mut executable)?;
    executable.set_enabled(node, false)?;
    run(&mut executable)?;
    assert_eq!(values([&a, &b])?, [1, 11]);
    Ok(())
}

/// It is exclusive because only the device's free memory shows what the driver holds for itself.
#[test]
#[ignore = "needs a GPU"]
fn exclusive_ten_thousand_updates_leave_host_and_device_memory_flat() -> Result<()> {
    const ROUNDS: usize = 10;
    const UPDATES: usize = 1000;
    let gpu = Gpu::new()?;
    let (probes, total, drops) = (Probes::new(&gpu)?, gpu.int(0)?, Drops::default());
    let graph = || {
        let (fresh, mut g) = (mebibyte(&gpu)?, Graph::builder(&gpu.stream));
        capture_incs(&gpu, &mut g, &fresh, 2)?;
        g.launch(probes.add_from(&fresh, &total)?.keep(drops.token()))?;
        anyhow::Ok(g.finish()?)
    };
    let mut executable = graph()?.instantiate()?;
    let (mut host, mut free) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        for _ in 0..UPDATES {
            executable.update(&graph()?)?;
            executable.launch()?;
        }
        executable.synchronize()?;
        drops.reaches(round * UPDATES)?;
        Pool::settles_at(&gpu, 1)?;
        host.push(resident_bytes()?);
        free.push(gpu.context.mem_get_info()?.0 as u64);
    }

    let pool = Pool::of(&gpu)?;
    println!("resident on the host: {host:?}\nfree on the device: {free:?}\n{pool:?}");
    assert_eq!(values([&total])?, [(2 * ROUNDS * UPDATES) as i32]);
    // Both move in steps, so the best of the last rounds counts. A leak would be in all of them.
    let (early, late) = (1, ROUNDS - 3..);
    let host_is_flat = host[late.clone()]
        .iter()
        .any(|&bytes| bytes < host[early] + 2 * MIB);
    assert!(host_is_flat, "resident on the host: {host:?}");
    let device_is_flat = free[late]
        .iter()
        .any(|&bytes| bytes + 4 * MIB > free[early]);
    assert!(device_is_flat, "free on the device: {free:?}");
    Ok(())
}
