//! Launches, eager work and the host take turns on a buffer, whatever their streams and threads.

use std::sync::{Arc, mpsc};
use std::{mem, thread};

use anyhow::{Result, anyhow};
use cuda_graph::cudarc::driver::{CudaStream, PushKernelArg};
use cuda_graph::{Buffer, Error, Executable, Graph, PinnedBuffer};
use cuda_graph_tests::gpu::{Gpu, ONE_THREAD, values};

use crate::support::{How, assert_fails, build, counters};

/// A copy that runs as an explicit graph, as a captured one, or eagerly.
struct Copier<'a> {
    stream: &'a Arc<CudaStream>,
    buffers: [&'a Buffer<i32>; 2],
    executable: Option<Executable>,
}

impl<'a> Copier<'a> {
    fn new(
        how: Option<How>,
        stream: &'a Arc<CudaStream>,
        buffers @ [from, to]: [&'a Buffer<i32>; 2],
    ) -> Result<Self> {
        let instantiate = |how| {
            let mut g = Graph::builder(stream);
            if how == How::Explicit {
                g.copy(from, to)?;
            } else {
                // SAFETY: the copy touches only buffers that the closure opens.
                unsafe { g.capture(|s| Ok(s.memcpy_dtod(&from.read(s)?, &mut to.write(s)?)?)) }?;
            }
            g.finish()?.instantiate()
        };
        Ok(Self {
            stream,
            buffers,
            executable: how.map(instantiate).transpose()?,
        })
    }

    fn start(&mut self) -> Result<()> {
        let (s, [from, to]) = (self.stream, self.buffers);
        match &mut self.executable {
            Some(executable) => Ok(executable.launch()?),
            None => Ok(s.memcpy_dtod(&from.read(s)?, &mut to.write(s)?)?),
        }
    }
}

// one stream:      gate -> first copy
// another stream:                     second copy, which conflicts with it
#[test]
#[ignore = "needs a GPU"]
fn conflicting_work_on_another_stream_waits_its_turn() -> Result<()> {
    let gpu = Gpu::new()?;
    let (one, another) = (gpu.context.new_stream()?, gpu.context.new_stream()?);
    let [x, y, z] = counters(&gpu)?;
    let ways = [None, Some(How::Explicit), Some(How::Captured)];
    for (conflict, first, second, expected) in [
        ("read after write", [&z, &x], [&x, &y], [3, 3]),
        ("write after read", [&x, &y], [&z, &x], [3, 1]),
        ("write after write", [&z, &x], [&y, &x], [2, 2]),
    ] {
        for (first_way, second_way) in ways.into_iter().flat_map(|a| ways.map(|b| (a, b))) {
            let case = format!("{conflict}, {first_way:?} then {second_way:?}");
            let mut first = Copier::new(first_way, &one, first)?;
            let mut second = Copier::new(second_way, &another, second)?;
            first.start().and(second.start())?;
            for (buffer, value) in [(&x, 1), (&y, 2), (&z, 3)] {
                buffer.copy_from_slice(&[value])?;
            }
            gpu.context.synchronize()?;

            let gate = gpu.close_gate(&one)?;
            first.start().and(second.start())?;
            let end = another.record_event(None)?;
            assert!(!end.try_is_complete()?, "{case}: the second did not wait");
            gate.open()?;
            assert_eq!(values([&x, &y])?, expected, "{case}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_that_only_read_the_same_buffer_do_not_wait_for_each_other() -> Result<()> {
    let gpu = Gpu::new()?;
    let other = gpu.context.new_stream()?;
    let (shared, [a, b]) = (gpu.int(0)?, counters(&gpu)?);
    let mut held = build(&gpu, |g| g.copy(&shared, &a))?.instantiate()?;
    let mut free = build(&gpu, |g| g.copy(&shared, &b))?.instantiate()?;
    shared.copy_from_slice(&[7])?;
    held.launch().and(free.launch_on(&other))?;
    gpu.context.synchronize()?;

    let gate = gpu.close_gate(&gpu.stream)?;
    held.launch().and(free.launch_on(&other))?;
    free.synchronize()?;
    assert!(!held.completion()?.is_done()?);
    gate.open()?;
    assert_eq!(values([&a, &b])?, [7, 7]);
    Ok(())
}

// The inc is not atomic, so two launches that overlapped could lose a count.
#[test]
#[ignore = "needs a GPU"]
fn threads_that_launch_on_one_buffer_lose_no_update() -> Result<()> {
    let gpu = Gpu::new()?;
    let a = gpu.int(0)?;
    let work = |number: usize| -> Result<()> {
        let stream = match number % 2 {
            0 => gpu.context.per_thread_stream(),
            _ => gpu.context.new_stream()?,
        };
        let mut g = Graph::builder(&stream);
        g.launch(gpu.inc(&a))?;
        let mut executable = g.finish()?.instantiate()?;
        Ok((0..200).try_for_each(|_| executable.launch())?)
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|number| scope.spawn(move || work(number)));
        (threads.into_iter()).try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    assert_eq!(values([&a])?, [800]);
    Ok(())
}

// this thread's stream:  gate -> a = 10                       the executable
// another thread's:                     the executable, 3 times
#[test]
#[ignore = "needs a GPU"]
fn a_graph_of_the_per_thread_stream_moves_between_threads() -> Result<()> {
    let gpu = Gpu::new()?;
    let stream = gpu.context.per_thread_stream();
    for how in How::BOTH {
        let (a, seen) = (Buffer::from_slice(&stream, &[0])?, gpu.int(0)?);
        let mut g = Graph::builder(&stream);
        g.copy(&a, &seen)?;
        how.incs(&gpu, &mut g, &a, 1)?;
        let mut executable = g.finish()?.instantiate()?;
        executable.launch()?;
        executable.synchronize()?;

        let gate = gpu.close_gate(&stream)?;
        a.copy_from_slice(&[10])?;
        let (sender, launched) = mpsc::channel();
        let worker = thread::spawn(move || -> Result<_> {
            (0..3).try_for_each(|_| executable.launch())?;
            sender.send(executable.completion()?.is_done()?)?;
            Ok(executable)
        });
        let was_done = launched.recv();
        gate.open()?;
        let mut executable = worker.join().expect("no panic")?;
        assert!(!was_done?, "{how:?}: the other thread did not wait");
        executable.launch()?;
        assert_eq!(values([&seen, &a])?, [13, 14], "{how:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn values_written_between_queued_launches_reach_their_own_launch() -> Result<()> {
    let gpu = Gpu::new()?;
    let input = gpu.int(0)?;
    let history = Buffer::<i32>::zeros(&gpu.stream, 8)?;
    let shifted = Buffer::<i32>::zeros(&gpu.stream, 7)?;
    let graph = build(&gpu, |g| {
        g.copy(&history.slice(1..)?, &shifted)?;
        g.copy(&shifted, &history.slice(..7)?)?;
        g.copy(&input, &history.slice(7..)?)
    })?;
    let mut executable = graph.instantiate()?;
    executable.launch()?;
    executable.synchronize()?;

    let gate = gpu.close_gate(&gpu.stream)?;
    for step in 1..=8 {
        input.copy_from_slice(&[step])?;
        executable.launch()?;
    }
    gate.open()?;
    assert_eq!(history.to_vec()?, [1, 2, 3, 4, 5, 6, 7, 8]);
    Ok(())
}

// gate -> input to the device -> inc -> to the output, while threads rewrite one and read the other
#[test]
#[ignore = "needs a GPU"]
fn host_guards_wait_for_the_launch_that_uses_their_buffer() -> Result<()> {
    let gpu = Gpu::new()?;
    let input = PinnedBuffer::from_slice(&gpu.stream, &[0])?;
    let (a, output) = (gpu.int(0)?, PinnedBuffer::zeros(&gpu.stream, 1)?);
    let graph = build(&gpu, |g| {
        g.copy(&input, &a)?;
        g.launch(gpu.inc(&a))?;
        g.copy(&a, &output)
    })?;
    let mut executable = graph.instantiate()?;
    executable.launch()?;
    input.host_mut()?.cells()[0].set(10);

    thread::scope(|scope| -> Result<()> {
        let gate = gpu.close_gate(&gpu.stream)?;
        executable.launch()?;
        assert_eq!(
            input.host()?.to_vec(),
            [10],
            "reading beside a reader needs no wait"
        );
        let writer = scope.spawn(|| {
            loop {
                match input.host_mut() {
                    Err(Error::Busy) => thread::yield_now(),
                    opened => break opened.map(|mut input| input.cells()[0].set(20)),
                }
            }
        });
        let reader = scope.spawn(|| output.host().map(|output| output.iter().sum::<i32>()));
        // The writer is waiting once its buffer refuses other guards.
        while !writer.is_finished() && input.host().is_ok() {
            thread::yield_now();
        }
        gate.open()?;
        writer.join().expect("no panic")?;
        assert_eq!(reader.join().expect("no panic")?, 11);
        Ok(())
    })?;
    executable.launch()?;
    assert_eq!(output.host()?.to_vec(), [21]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_open_guard_refuses_exactly_what_conflicts_with_it() -> Result<()> {
    let gpu = Gpu::new()?;
    let other = gpu.context.new_stream()?;
    let (x, out) = (PinnedBuffer::from_slice(&gpu.stream, &[0])?, gpu.int(0)?);
    let mut reader = build(&gpu, |g| g.copy(&x, &out))?.instantiate()?;
    let mut writer = build(&gpu, |g| g.launch(gpu.inc(&x)))?.instantiate()?;
    type Open<'a> = &'a dyn Fn() -> cuda_graph::Result<Box<dyn std::fmt::Debug>>;
    let guards: [(&str, bool, Open<'_>); 4] = [
        ("host", false, &|| Ok(Box::new(x.host()?))),
        ("host_mut", true, &|| Ok(Box::new(x.host_mut()?))),
        ("read", false, &|| Ok(Box::new(x.read(&other)?))),
        ("write", true, &|| Ok(Box::new(x.write(&other)?))),
    ];
    for (name, writes, open) in guards {
        writer.launch()?;
        let guard = open()?;
        assert_fails!(writer.launch(), Error::Busy, "{name}");
        assert_fails!(x.host_mut(), Error::Busy, "{name}");
        assert_fails!(x.write(&gpu.stream), Error::Busy, "{name}");
        for read in [
            reader.launch(),
            x.host().map(drop),
            x.read(&gpu.stream).map(drop),
        ] {
            match writes {
                true => assert_fails!(read, Error::Busy, "{name}"),
                false => read?,
            }
        }
        drop(guard);
    }
    reader.launch()?;
    assert_eq!(values([&out])?, [4], "a refused launch must not run");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn forgotten_guards_and_handles_leak_or_refuse() -> Result<()> {
    let gpu = Gpu::new()?;
    let [a, b] = counters(&gpu)?;
    let pinned = PinnedBuffer::from_slice(&gpu.stream, &[0])?;
    let mut on_device = build(&gpu, |g| g.launch(gpu.inc(&a)))?.instantiate()?;
    let mut on_host = build(&gpu, |g| g.launch(gpu.inc(&pinned)))?.instantiate()?;
    mem::forget((a.write(&gpu.stream)?, pinned.host()?));
    assert_fails!(on_device.launch(), Error::Busy);
    assert_fails!(on_host.launch(), Error::Busy);
    drop((on_device, on_host, a, pinned));

    let mut executable = build(&gpu, |g| g.launch(gpu.inc(&b)))?.instantiate()?;
    executable.launch()?;
    mem::forget((executable.completion()?, executable));
    assert_eq!(values([&b])?, [1]);
    Ok(())
}

// another stream:  gate -> cudarc's inc of the slice
// its own stream:                                     the adopted buffer's first use
#[test]
#[ignore = "needs a GPU"]
fn an_adopted_slice_keeps_its_pending_work_and_stays_usable_by_cudarc() -> Result<()> {
    let gpu = Gpu::new()?;
    let (other, inc) = (gpu.context.new_stream()?, gpu.function("inc")?);
    let (out, mut slice) = (gpu.int(0)?, gpu.stream.clone_htod(&[5])?);
    gpu.inc_on(&gpu.stream, &out).map_err(|e| anyhow!(e))?;

    let gate = gpu.close_gate(&other)?;
    // SAFETY: `inc` updates one integer.
    unsafe {
        other
            .launch_builder(&inc)
            .arg(&mut slice)
            .launch(ONE_THREAD)
    }?;
    let x = Buffer::adopt(slice)?;
    let opened = x.read(&gpu.stream)?;
    assert!(
        !gpu.stream.record_event(None)?.try_is_complete()?,
        "no wait"
    );
    drop(opened);
    gate.open()?;

    build(&gpu, |g| g.copy(&x, &out))?.instantiate()?.launch()?;
    gpu.inc_on(&other, &x).map_err(|e| anyhow!(e))?;
    assert_eq!(values([&out, &x])?, [6, 7]);
    let guard = x.read(&other)?;
    // SAFETY: the slice is used on the guard's stream.
    let downloaded = other.clone_dtoh(unsafe { guard.as_cuda_slice() })?;
    other.synchronize()?;
    assert_eq!(downloaded, [7]);
    drop(guard);

    // SAFETY: the graph writes it before the host reads it.
    let pinned = PinnedBuffer::adopt(&gpu.stream, unsafe { gpu.context.alloc_pinned(1) }?)?;
    build(&gpu, |g| g.copy(&x, &pinned))?
        .instantiate()?
        .launch()?;
    assert_eq!(pinned.host()?.to_vec(), [7]);
    Ok(gpu.context.check_err()?)
}

/// The driver crashes if it is asked for a capture's details just as that ends.
#[test]
#[ignore = "needs a GPU"]
fn launches_that_race_with_captures_of_their_stream_run_or_are_refused() -> Result<()> {
    let gpu = Gpu::new()?;
    let (launched, recorded) = (gpu.int(0)?, gpu.int(0)?);
    let mut executable = build(&gpu, |g| g.launch(gpu.inc(&launched)))?.instantiate()?;
    // SAFETY: what is captured never runs, and the other thread only launches an executable.
    let capture = || build(&gpu, |g| unsafe { g.capture(|s| gpu.inc_on(s, &recorded)) }).map(drop);
    let mut launches = 0;
    thread::scope(|scope| {
        let capturing = scope.spawn(|| (0..20_000).try_for_each(|_| capture()));
        while !capturing.is_finished() {
            match executable.launch() {
                Err(Error::StreamCapturing) => {}
                launch => launches += launch.map(|()| 1)?,
            }
        }
        capturing
            .join()
            .expect("no panic")
            .map_err(anyhow::Error::from)
    })?;
    assert_eq!(values([&launched, &recorded])?, [launches, 0]);
    Ok(())
}
