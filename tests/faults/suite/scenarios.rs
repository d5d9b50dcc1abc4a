//! Building, capturing, launching and dropping, with each driver call failing in turn.
//!
//! A scenario returns at its first error, and so drops whatever it has, in flight or not.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use cuda_graph::cudarc::driver::sys::CUstreamCaptureMode;
use cuda_graph::{
    AutoGraph, Buffer, Callback, Error, InstantiateOptions, Mode, PinnedBuffer, RecordEvent,
    Result, WaitEvent,
};
use driver_double::Kind;

use crate::rig::{NEWEST, Rig};
use crate::sweep::sweeps;

sweeps! {
    plain_nodes, conditionals, temporaries, captures, captured_allocations, foreign_capture,
    two_streams, per_thread_stream, drops_in_flight, drops_in_a_capture, auto_graph,
}

fn plain_nodes(rig: &Rig) -> Result<()> {
    let (x, wide) = (rig.buffer()?, Buffer::from_slice(&rig.stream, &[0_u64])?);
    let pinned = PinnedBuffer::zeros(&rig.stream, 1)?;
    let event = Arc::new(rig.context.new_event(None)?);
    let mut child = rig.builder();
    child.launch(rig.kernel_of_new_module(&x)?.priority(-1))?;
    child.launch(rig.kernel(&x).programmatic())?;

    let mut g = rig.builder();
    g.keep(rig.owner()).add(WaitEvent::new(&event))?;
    g.fork(|fork| {
        fork.branch(|g| g.fill(&x, 1))?;
        fork.branch(|g| g.fill(&wide, 1))
    })?;
    g.add(child.finish()?)?;
    g.copy(&x, &pinned)?;
    g.add(Callback::with_buffer(&pinned, |calls| {
        calls[0].update(|calls| calls + 1)
    }))?;
    g.add(RecordEvent::new(&event))?;
    let options = InstantiateOptions::default().upload(true);
    let mut executable = g.finish()?.instantiate_with(options)?;
    executable.launch()?;
    executable.upload()?;
    executable.launch()?;
    assert_eq!(
        pinned.host()?.to_vec(),
        [2],
        "the host did not wait for both launches"
    );
    executable.synchronize()
}

fn conditionals(rig: &Rig) -> Result<()> {
    let (flag, x) = (rig.buffer()?, rig.buffer()?);
    let mut g = rig.builder();
    g.if_then(&flag, |_| Ok(()))?;
    g.while_loop_capped(&flag, 3, |g| {
        let scratch = g.alloc(1)?;
        g.launch(rig.kernel(&scratch))?;
        g.free(&scratch)?;
        rig.capture(g, |stream| rig.touch(stream, &x)).map(drop)
    })?;
    if rig.version == NEWEST {
        g.switch(&flag, 2, |g, _| g.fill(&x, 1).map(drop))?;
    }
    g.finish()?.instantiate()?.launch()
}

fn temporaries(rig: &Rig) -> Result<()> {
    let mut g = rig.builder();
    let (freed, unfreed) = (g.alloc(1)?, g.alloc(1)?);
    g.launch(rig.kernel(&unfreed))?;
    g.copy(&unfreed, &freed)?;
    g.free(&freed)?;
    let options = InstantiateOptions::default().auto_free(true);
    g.finish()?.instantiate_with(options)?.launch()
}

fn captures(rig: &Rig) -> Result<()> {
    let (x, pinned) = (rig.buffer()?, PinnedBuffer::<u32>::zeros(&rig.stream, 1)?);
    let mut g = rig.builder();
    rig.capture(&mut g, |stream| {
        let made_inside = rig.buffer()?;
        stream.memcpy_dtod(&pinned.read(stream)?, &mut made_inside.write(stream)?)?;
        rig.touch(stream, &x)
    })?;
    let graph = g.finish()?;
    assert_eq!(graph.nodes()?.len(), 4, "a segment and its three nodes");
    graph.instantiate()?.launch()
}

fn captured_allocations(rig: &Rig) -> Result<()> {
    let mut g = rig.builder();
    rig.capture(&mut g, |stream| {
        // SAFETY: the memory is never read.
        Ok(unsafe { stream.alloc::<u32>(1) }.map(drop)?)
    })?;
    if rig.version == NEWEST {
        g.launch(rig.kernel(&rig.buffer()?))?;
    }
    g.finish()?.instantiate()?.launch()
}

/// The graph of a capture that other code began has to own the buffers that are opened in it.
fn foreign_capture(rig: &Rig) -> Result<()> {
    use cuda_graph::cudarc::driver::result::{graph, stream};

    let (x, raw) = (rig.buffer()?, rig.stream.cu_stream());
    // SAFETY: the stream is alive, and the capture ends below.
    unsafe {
        stream::begin_capture(
            raw,
            CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        )
    }?;
    let recorded = rig.touch(&rig.stream, &x);
    // SAFETY: this thread began it.
    let captured = unsafe { stream::end_capture(raw) }?;
    drop(x);
    let buffers = rig.count(Kind::DeviceMemory);
    // SAFETY: the graph is ours.
    unsafe { graph::destroy(captured) }?;
    recorded?;
    assert_eq!(buffers, 1, "the graph did not keep its buffer");
    Ok(())
}

fn two_streams(rig: &Rig) -> Result<()> {
    let x = rig.buffer()?;
    let mut g = rig.builder();
    g.launch(rig.kernel(&x))?;
    let mut executable = g.finish()?.instantiate()?;
    executable.launch_on(&rig.other_stream)?;
    x.copy_from_slice(&[1])?;
    executable.launch()?;
    rig.touch(&rig.other_stream, &x)?;
    executable.launch_on(&rig.other_stream)?;
    let completion = executable.completion()?;
    assert!(!completion.is_done()?);
    x.to_vec()?;
    completion.wait()?;

    // A guard that is used on another stream than its own.
    rig.touch(&rig.stream, &x)?;
    rig.other_stream.memset_zeros(&mut x.write(&rig.stream)?)?;
    // The buffer goes while eager work on it is in flight.
    Ok(rig.touch(&rig.other_stream, &x)?)
}

fn per_thread_stream(rig: &Rig) -> Result<()> {
    let stream = rig.context.per_thread_stream();
    let (x, pinned) = (Buffer::zeros(&stream, 1)?, PinnedBuffer::zeros(&stream, 1)?);
    let mut g = cuda_graph::Graph::builder(&stream);
    rig.capture(&mut g, |stream| rig.touch(stream, &x))?;
    let mut executable = g.finish()?.instantiate()?;
    executable.launch()?;

    // The source goes while the stream is busy, so the upload must not be left to read it.
    let guard = pinned.host()?;
    // SAFETY: `copy_from_slice` has done with the slice when it returns.
    x.copy_from_slice(unsafe { guard.as_slice() })?;
    drop(guard);
    drop(pinned);
    executable.launch()
}

/// Everything goes during a launch: some on a thread without a context, and some in a callback.
fn drops_in_flight(rig: &Rig) -> Result<()> {
    let (x, pinned) = (rig.buffer()?, PinnedBuffer::zeros(&rig.stream, 1)?);
    let mut idle = rig.builder();
    idle.launch(rig.kernel(&rig.buffer()?))?;
    let idle = Mutex::new(Some(idle.finish()?.instantiate()?));
    let refusals = Arc::new(AtomicUsize::new(0));
    let (count, read) = (refusals.clone(), x.clone());

    let mut g = rig.builder();
    g.launch(rig.kernel_of_new_module(&x)?)?;
    g.copy(&x, &pinned)?;
    g.add(Callback::new(move || {
        drop(idle.lock().unwrap().take());
        let is_refused = matches!(read.to_vec(), Err(Error::InCallback));
        count.fetch_add(is_refused.into(), Ordering::Relaxed);
    }))?;
    let mut executable = g.finish()?.instantiate()?;
    executable.launch()?;
    thread::spawn(move || drop((x, pinned, executable)))
        .join()
        .unwrap();
    (rig.double.finish)();
    thread::spawn(cuda_graph::reclaim).join().unwrap();
    rig.stream.synchronize()?;
    assert_eq!(refusals.load(Ordering::Relaxed), 1);
    Ok(())
}

fn drops_in_a_capture(rig: &Rig) -> Result<()> {
    let (x, old) = (rig.buffer()?, rig.buffer()?);
    let mut g = rig.builder();
    g.launch(rig.kernel_of_new_module(&old)?)?;
    let mut running = g.finish()?.instantiate()?;
    running.launch()?;
    let mut g = rig.builder();
    rig.capture(&mut g, |stream| {
        drop((old, running));
        rig.touch(stream, &x)
    })?;
    g.finish()?.instantiate()?.launch()
}

fn auto_graph(rig: &Rig) -> Result<()> {
    let (x, y) = (rig.buffer()?, rig.buffer()?);
    let (mut auto, before) = (AutoGraph::new(&rig.stream), rig.kernels_run());
    let mut modes = Vec::new();
    let result = [&x, &x, &x, &y, &y].into_iter().try_for_each(|buffer| {
        // SAFETY: the double touches no memory, and the rig keeps its module loaded.
        let mode = unsafe { auto.run(&(), &[buffer.writes()], |s| rig.touch(s, buffer)) };
        mode.map(|mode| modes.push(mode))
    });
    rig.stream.synchronize()?;
    let kernels = rig.kernels_run() - before;
    assert_eq!(
        kernels,
        modes.len(),
        "each call that succeeds has its effect once"
    );
    result?;

    let report = auto.report();
    let fallbacks = modes
        .iter()
        .filter(|mode| matches!(mode, Mode::Fallback(_)));
    assert_eq!(fallbacks.count(), report.fallbacks.len());
    if report.fallbacks.is_empty() {
        assert_eq!(
            (report.replays, report.instantiations, report.updates),
            (2, 1, 1)
        );
    }
    Ok(())
}
