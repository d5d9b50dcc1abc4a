//! Changing and switching off single nodes of an executable.

mod captured_fills;
mod lifetimes;

use std::sync::Arc;

use anyhow::{Context, Result};
use cuda_graph::{
    Buffer, Capture, Error, Fill, Graph, Kernel, Memcpy, PinnedBuffer, Problem, RecordEvent,
    Refusal, Segment, WaitEvent,
};
use cuda_graph_tests::gpu::{Drops, Gpu, values};

use crate::updating::{Probes, add, build, capture_incs, first, refusal, run, shape, single};

/// Where a kernel can be.
#[derive(Clone, Copy, Debug)]
enum Place {
    Top,
    Grandchild,
    IfBody,
    LoopBody,
    SoleSegment,
    SegmentAmongNodes,
    SegmentInBody,
}

impl Place {
    const ALL: [Self; 7] = [
        Self::Top,
        Self::Grandchild,
        Self::IfBody,
        Self::LoopBody,
        Self::SoleSegment,
        Self::SegmentAmongNodes,
        Self::SegmentInBody,
    ];

    /// A graph whose only kernel is here, and adds 1 to `value` once a launch.
    fn graph(self, gpu: &Gpu, value: &Buffer<i32>) -> Result<Graph> {
        let yes = gpu.int(1)?;
        let inc = |g: &mut cuda_graph::Builder| g.launch(gpu.inc(value)).map(drop);
        let captured = |g: &mut cuda_graph::Builder| capture_incs(gpu, g, value, 1);
        match self {
            Self::Top => build(gpu, inc),
            Self::Grandchild => Ok(single(gpu, single(gpu, build(gpu, inc)?)?.0)?.0),
            Self::IfBody => build(gpu, |g| g.if_then(&yes, inc)),
            Self::LoopBody => build(gpu, |g| g.while_loop_capped(&yes, 1, inc)),
            Self::SoleSegment => build(gpu, captured),
            Self::SegmentAmongNodes => build(gpu, |g| g.fill(&yes, 1).and_then(|_| captured(g))),
            Self::SegmentInBody => build(gpu, |g| g.if_then(&yes, captured)),
        }
    }

    /// Runs `check` for every place, and reports all that fail.
    fn check_all(check: impl Fn(Self) -> Result<()>) {
        let failures: Vec<_> = (Self::ALL.into_iter())
            .filter_map(|place| Some(format!("{place:?}: {:#}", check(place).err()?)))
            .collect();
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_anywhere_can_be_set_and_switched_off() -> Result<()> {
    let gpu = Gpu::new()?;
    Place::check_all(|place| {
        let (a, b) = (gpu.int(0)?, gpu.int(0)?);
        let graph = place.graph(&gpu, &a)?;
        let (mut executable, node) = (graph.instantiate()?, first::<Kernel>(&graph)?);
        run(&mut executable)?;
        executable.set(node, add(&gpu, &b, 10)?).context("set")?;
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, [1, 10], "{place:?}, set");

        executable.set_enabled(node, false).context("disable")?;
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, [1, 10], "{place:?}, off");
        executable.set_enabled(node, true).context("enable")?;
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, [1, 20], "{place:?}, on again");

        run(&mut executable.graph().instantiate()?).context("the changed graph")?;
        run(&mut graph.instantiate()?).context("the original graph")?;
        assert_eq!(values([&a, &b])?, [2, 30], "{place:?}, new executables");
        Ok(())
    });
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn after_a_whole_update_the_new_handles_work_anywhere() -> Result<()> {
    let gpu = Gpu::new()?;
    Place::check_all(|place| {
        let (a, b, c) = (gpu.int(0)?, gpu.int(0)?, gpu.int(0)?);
        let mut executable = place.graph(&gpu, &a)?.instantiate()?;
        let old_node = first::<Kernel>(executable.graph())?;
        executable.set(old_node, add(&gpu, &a, 5)?)?;
        run(&mut executable)?;

        executable
            .update(&place.graph(&gpu, &b)?)
            .context("update")?;
        run(&mut executable)?;
        assert_eq!(values([&a, &b, &c])?, [5, 1, 0], "{place:?}, updated");
        let stale = executable.set(old_node, gpu.inc(&a));
        assert!(
            matches!(stale, Err(Error::ForeignNode)),
            "{place:?}: {stale:?}"
        );

        let node = first::<Kernel>(executable.graph())?;
        executable.set(node, add(&gpu, &c, 10)?).context("set")?;
        run(&mut executable)?;
        executable.set_enabled(node, false).context("disable")?;
        run(&mut executable)?;
        assert_eq!(values([&a, &b, &c])?, [5, 1, 10], "{place:?}, set");
        Ok(())
    });
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_takes_new_arguments_function_and_shape_in_one_executable_only() -> Result<()> {
    let gpu = Gpu::new()?;
    let (probes, a, b) = (Probes::new(&gpu)?, gpu.int(0)?, gpu.int(0)?);
    let (graph, node) = single(&gpu, add(&gpu, &a, 1)?)?;
    let (mut changed, mut other, nodes) =
        (graph.instantiate()?, graph.instantiate()?, graph.nodes()?);

    changed.set(node, add(&gpu, &b, 1000)?)?;
    run(&mut changed)?;
    assert_eq!(values([&a, &b])?, [0, 1000], "new arguments");
    changed.set(node, probes.report("count_threads", shape(3, 64, 0), &b)?)?;
    run(&mut changed)?;
    assert_eq!(values([&a, &b])?, [0, 1192], "a new function and shape");
    changed.set(node, probes.report("shared_bytes", shape(1, 1, 4096), &b)?)?;
    run(&mut changed)?;
    assert_eq!(values([&a, &b])?, [0, 4096], "new shared memory");

    run(&mut other)?;
    assert_eq!(values([&a, &b])?, [1, 4096], "the other executable");
    assert_eq!(graph.nodes()?, nodes);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_fill_takes_a_new_value_and_destination() -> Result<()> {
    let gpu = Gpu::new()?;
    for is_captured in [false, true] {
        let bytes = || Buffer::from_slice(&gpu.stream, &[9_u8; 4]);
        let (a, b) = (bytes()?, bytes()?);
        let graph = build(&gpu, |g| match is_captured {
            // SAFETY: the closure opens its buffer.
            true => unsafe { g.capture(|s| Ok(s.memset_zeros(&mut a.write(s)?)?)) }.map(drop),
            false => g.fill(&a, 0).map(drop),
        })?;
        let (mut executable, node) = (graph.instantiate()?, first::<Fill>(&graph)?);
        for (destination, value) in [(&a, 1), (&b, 2)] {
            executable.set(node, Fill::new(destination, value))?;
            run(&mut executable)?;
        }
        let found = [a.to_vec()?, b.to_vec()?];
        assert_eq!(found, [[1; 4], [2; 4]], "captured: {is_captured}");
    }

    let wide = Buffer::<u64>::zeros(&gpu.stream, 3)?;
    let (graph, node) = single(&gpu, Fill::new(&wide, 1))?;
    let mut executable = graph.instantiate()?;
    executable.set(node, Fill::new(&wide.slice(1..)?, 1 << 40))?;
    run(&mut executable)?;
    assert_eq!(wide.to_vec()?, [0, 1 << 40, 1 << 40]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_takes_a_new_source_destination_and_size() -> Result<()> {
    let gpu = Gpu::new()?;
    let ints = |data: [i32; 4]| Buffer::from_slice(&gpu.stream, &data);
    let (low, high) = (ints([1, 2, 3, 4])?, ints([5, 6, 7, 8])?);
    for is_captured in [false, true] {
        let (a, b) = (ints([0; 4])?, ints([0; 4])?);
        let graph = build(&gpu, |g| match is_captured {
            // SAFETY: the closure opens its buffers.
            true => unsafe { g.capture(|s| Ok(s.memcpy_dtod(&low.read(s)?, &mut a.write(s)?)?)) }
                .map(drop),
            false => g.copy(&low, &a).map(drop),
        })?;
        let (mut executable, node) = (graph.instantiate()?, first::<Memcpy>(&graph)?);
        for copy in [
            Memcpy::new(&high, &a),
            Memcpy::new(&high, &b),
            Memcpy::new(&low.slice(..2)?, &b.slice(1..3)?),
        ] {
            executable.set(node, copy)?;
            run(&mut executable)?;
        }
        let found = [a.to_vec()?, b.to_vec()?];
        assert_eq!(
            found,
            [[5, 6, 7, 8], [5, 1, 2, 8]],
            "captured: {is_captured}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_2d_copy_takes_new_buffers_or_is_refused_whole() -> Result<()> {
    let gpu = Gpu::new()?;
    let ints = |data: [i32; 4]| Buffer::from_slice(&gpu.stream, &data);
    let (low, high, out) = (ints([1, 2, 3, 4])?, ints([5, 6, 7, 8])?, ints([0; 4])?);
    let column = |source| Memcpy::new_2d(source, 2, &out, 2, [1, 2]);
    let (graph, node) = single(&gpu, column(&low))?;
    let mut executable = graph.instantiate()?;
    // NVIDIA documents only 1D copies as updatable.
    let expected = match executable.set(node, column(&high)) {
        Ok(()) => [5, 0, 7, 0],
        refused => {
            println!("refused: {:?}", refusal(refused)?);
            [1, 0, 3, 0]
        }
    };
    run(&mut executable)?;
    assert_eq!(out.to_vec()?, expected);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn children_and_segments_are_replaced_whole_and_other_node_updates_stay() -> Result<()> {
    let gpu = Gpu::new()?;
    let (a, b, c) = (gpu.int(0)?, gpu.int(0)?, gpu.int(0)?);
    let segment = |value| -> Result<Segment> {
        // SAFETY: the work opens its buffer, and `gpu` keeps the module.
        let capture = unsafe { Capture::begin(&gpu.stream) }?;
        gpu.inc_on(&gpu.stream, value).map_err(Error::from)?;
        Ok(capture.end()?)
    };
    let (child, inner) = single(&gpu, gpu.inc(&a))?;
    let mut g = Graph::builder(&gpu.stream);
    let (left, right) = (g.add(child.clone())?, g.add(child)?);
    let captured = g.add(segment(&a)?)?;
    let graph = g.finish()?;
    let mut executable = graph.instantiate()?;

    executable.set(graph.nested(right, inner)?, add(&gpu, &b, 100)?)?;
    run(&mut executable)?;
    assert_eq!(values([&a, &b, &c])?, [2, 100, 0], "one copy of the child");
    executable.set(left, single(&gpu, add(&gpu, &c, 10)?)?.0)?;
    executable.set(captured, segment(&c)?)?;
    run(&mut executable)?;
    assert_eq!(values([&a, &b, &c])?, [2, 200, 11], "all three replaced");

    let longer = build(&gpu, |g| g.launch(gpu.inc(&a)).and_then(|_| g.empty()))?;
    assert_eq!(
        refusal(executable.set(left, longer))?,
        ("child #0".into(), Refusal::Topology)
    );
    run(&mut executable)?;
    assert_eq!(values([&a, &b, &c])?, [2, 300, 22], "after the refusal");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn event_nodes_take_other_events() -> Result<()> {
    let gpu = Gpu::new()?;
    let (side, a) = (gpu.context.new_stream()?, gpu.int(0)?);
    let event = || gpu.context.new_event(None).map(Arc::new);
    let (held, free, old, new) = (event()?, event()?, event()?, event()?);
    held.record(&side)?;
    free.record(&side)?;
    let mut g = Graph::builder(&gpu.stream);
    let wait = g.add(WaitEvent::new(&held))?;
    g.launch(gpu.inc(&a))?;
    let record = g.add(RecordEvent::new(&old))?;
    let mut executable = g.finish()?.instantiate()?;
    run(&mut executable)?;

    let gate = gpu.close_gate(&side)?;
    held.record(&side)?;
    executable.set(wait, WaitEvent::new(&free))?;
    run(&mut executable)?;

    executable.set(wait, WaitEvent::new(&held))?;
    executable.set(record, RecordEvent::new(&new))?;
    executable.launch()?;
    let fired = [old.try_is_complete()?, new.try_is_complete()?];
    gate.open()
        .context("the replaced wait still held the launch")?;
    assert_eq!(
        fired,
        [true, false],
        "only the new event is behind the wait"
    );
    new.synchronize()?;
    assert_eq!(values([&a])?, [3]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_copies_and_fills_switch_off_and_on_twice_over() -> Result<()> {
    let gpu = Gpu::new()?;
    let (five, a, b, c) = (gpu.int(5)?, gpu.int(0)?, gpu.int(0)?, gpu.int(0)?);
    let mut g = Graph::builder(&gpu.stream);
    let (kernel, copy, fill) = (g.launch(gpu.inc(&a))?, g.copy(&five, &b)?, g.fill(&c, 7)?);
    let graph = g.finish()?;
    let (mut executable, other) = (graph.instantiate()?, graph.instantiate()?);
    for (step, on) in [false, false, true, true, false, true]
        .into_iter()
        .enumerate()
    {
        executable.set_enabled(kernel, on)?;
        executable.set_enabled(copy, on)?;
        executable.set_enabled(fill, on)?;
        assert_eq!(
            [executable.is_enabled(copy)?, other.is_enabled(copy)?],
            [on, true]
        );
        for buffer in [&a, &b, &c] {
            buffer.copy_from_slice(&[0])?;
        }
        run(&mut executable)?;
        let expected = if on { [1, 5, 7] } else { [0; 3] };
        assert_eq!(values([&a, &b, &c])?, expected, "step {step}");
    }

    executable.set_enabled(kernel, false)?;
    executable.set(kernel, add(&gpu, &a, 10)?)?;
    run(&mut executable)?;
    assert_eq!(values([&a])?, [1], "an update leaves a node switched off");
    executable.set_enabled(kernel, true)?;
    run(&mut executable)?;
    assert_eq!(values([&a])?, [11], "but it counts afterwards");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_refused_node_update_changes_nothing_and_releases_what_it_brought() -> Result<()> {
    let gpu = Gpu::new()?;
    let (a, b, five, drops) = (gpu.int(0)?, gpu.int(0)?, gpu.int(5)?, Drops::default());
    let mut g = Graph::builder(&gpu.stream);
    let (kernel, copy) = g.fork(|fork| {
        let kernel = fork.branch(|g| g.label("count").launch(gpu.inc(&a)))?;
        Ok((kernel, fork.branch(|g| g.label("move").copy(&five, &b))?))
    })?;
    let mut executable = g.finish()?.instantiate()?;
    let inc = |value| gpu.inc(value).keep(drops.token());

    let foreign = executable.set(single(&gpu, gpu.inc(&a))?.1, inc(&a));
    assert!(matches!(foreign, Err(Error::ForeignNode)), "{foreign:?}");
    let race = executable.set(kernel, inc(&b));
    assert!(matches!(race, Err(Error::Hazard { .. })), "{race:?}");
    let extra = executable.set(kernel, inc(&a).arg(1));
    assert!(
        matches!(&extra, Err(Error::Node { node, problem: Problem::ArgumentCount { .. }, .. })
            if node == r#"kernel "count""#),
        "{extra:?}"
    );
    let named = |reason| (r#"kernel "count""#.to_owned(), reason);
    let clustered = executable.set(kernel, inc(&a).cluster((1, 1, 1)));
    assert_eq!(refusal(clustered)?, named(Refusal::ClusterSize));
    let urgent = executable.set(kernel, inc(&a).priority(-1));
    assert_eq!(refusal(urgent)?, named(Refusal::LaunchAttributes));
    assert_eq!(drops.count(), 5);

    let named = |reason| (r#"copy "move""#.to_owned(), reason);
    let nothing = executable.set(copy, Memcpy::new(&five.slice(..0)?, &b.slice(..0)?));
    assert_eq!(refusal(nothing)?, named(Refusal::NodeKind));
    let pinned = PinnedBuffer::from_slice(&gpu.stream, &[9])?;
    let other_direction = executable.set(copy, Memcpy::new(&pinned, &b));
    assert_eq!(refusal(other_direction)?, named(Refusal::Parameters));

    run(&mut executable)?;
    assert_eq!(values([&a, &b])?, [1, 5]);
    Ok(())
}

// The driver's own fill, disabled here, gives wrong results or a fault.
//
//   inc a, inc a, inc a | fill b, inc b, inc b
//   if { inc a }
#[test]
#[ignore = "needs a GPU"]
fn a_fill_on_a_branch_switches_off() -> Result<()> {
    let gpu = Gpu::new()?;
    let (a, b, yes) = (gpu.int(0)?, gpu.int(0)?, gpu.int(1)?);
    let mut g = Graph::builder(&gpu.stream);
    let fill = g.fork(|fork| {
        fork.branch(|g| (0..3).try_for_each(|_| g.launch(gpu.inc(&a)).map(drop)))?;
        fork.branch(|g| {
            let fill = g.fill(&b, 100)?;
            (0..2).try_for_each(|_| g.launch(gpu.inc(&b)).map(drop))?;
            Ok(fill)
        })
    })?;
    g.if_then(&yes, |g| g.launch(gpu.inc(&a)).map(drop))?;
    let mut executable = g.finish()?.instantiate()?;
    for (on, expected) in [(false, [4, 2]), (true, [8, 102]), (false, [12, 104])] {
        executable.set_enabled(fill, on)?;
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, expected);
    }
    Ok(())
}
