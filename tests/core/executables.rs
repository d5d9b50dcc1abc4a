//! Instantiation options, launches and waiting for them.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use anyhow::{Context as _, Result};
use cuda_graph::{Callback, Completion, InstantiateOptions, Kernel, Parameters};
use cuda_graph_tests::gpu::{Gpu, ONE_THREAD, compile, values};

use crate::support::{How, build, counters};
use crate::updating::{capture_incs, first};

/// The smallest executor: it polls one future, and learns of wake-ups through a channel.
pub struct Task {
    future: Completion,
    waker: Waker,
    wake_ups: mpsc::Receiver<()>,
}

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        // The task may be gone already.
        let _ = self.0.send(());
    }
}

impl Task {
    pub fn new(future: Completion) -> Self {
        let (sender, wake_ups) = mpsc::channel();
        Self {
            future,
            waker: Arc::new(Signal(sender)).into(),
            wake_ups,
        }
    }

    pub fn poll(&mut self) -> Poll<cuda_graph::Result<()>> {
        Pin::new(&mut self.future).poll(&mut Context::from_waker(&self.waker))
    }

    /// Waits for the wake-up that a pending poll has promised, and polls again.
    pub fn poll_when_woken(&mut self) -> Result<Poll<cuda_graph::Result<()>>> {
        let woken = self.wake_ups.recv_timeout(Duration::from_secs(10));
        woken.context("the task was never woken")?;
        Ok(self.poll())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_instantiation_option_gives_the_same_result() -> Result<()> {
    let gpu = Gpu::new()?;
    let none = InstantiateOptions::default();
    for options in [
        none.auto_free(true),
        none.upload(true),
        none.node_priority(true),
        none.device_launch(true),
        none.device_launch(true).upload(true),
        none.auto_free(true).upload(true).node_priority(true),
    ] {
        for how in How::BOTH {
            let case = format!("{how:?}, {options:?}");
            let a = gpu.int(0)?;
            let graph = build(&gpu, |g| how.incs(&gpu, g, &a, 3))?;
            let mut executable = graph.instantiate_with(options).context(case.clone())?;
            assert_eq!(values([&a])?, [0], "{case}");
            (0..2)
                .try_for_each(|_| executable.launch())
                .context(case.clone())?;
            assert_eq!(values([&a])?, [6], "{case}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_of_different_priorities_run_side_by_side() -> Result<()> {
    let gpu = Gpu::new()?;
    let [a, b] = counters(&gpu)?;
    let graph = build(&gpu, |g| {
        g.launch(gpu.inc(&a).priority(-1))?;
        g.after(&[])?.launch(gpu.inc(&b))
    })?;
    let priorities = graph
        .nodes()?
        .into_iter()
        .map(|node| match node.parameters {
            Parameters::Kernel(kernel) => kernel.priority,
            other => panic!("{other} is no kernel"),
        });
    assert_eq!(Vec::from_iter(priorities), [-1, 0]);
    let options = InstantiateOptions::default().node_priority(true);
    graph.instantiate_with(options)?.launch()?;
    assert_eq!(values([&a, &b])?, [1, 1]);
    Ok(())
}

// launcher: launch_at_tail ~~> target: inc a -> inc a -> inc a
#[test]
#[ignore = "needs a GPU"]
fn a_kernel_launches_another_executable_from_the_device() -> Result<()> {
    let gpu = Gpu::new()?;
    let module = compile(&gpu.context, include_str!("device_launch.cu"))?;
    let (a, status) = (gpu.int(0)?, gpu.int(-1)?);
    let options = InstantiateOptions::default()
        .device_launch(true)
        .upload(true);
    let target = build(&gpu, |g| How::Explicit.incs(&gpu, g, &a, 3))?.instantiate_with(options)?;
    // SAFETY: the call keeps the target, declares what it writes, and writes one integer itself.
    let call = unsafe { Kernel::new(&module.load_function("launch_at_tail")?, ONE_THREAD) };
    let call = call.arg(target.as_raw().addr()).writes(&status);
    let call = call.also(a.writes()).keep(target);
    let mut launcher = build(&gpu, |g| g.launch(call))?.instantiate_with(options)?;
    for launch in 1..=2 {
        launcher.launch()?;
        assert_eq!(values([&status, &a])?, [0, 3 * launch]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_executable_launches_on_any_stream_of_its_context() -> Result<()> {
    let gpu = Gpu::new()?;
    let other = gpu.context.new_stream()?;
    let streams = [
        &other,
        &gpu.context.default_stream(),
        &gpu.context.per_thread_stream(),
    ];
    for how in How::BOTH {
        let a = gpu.int(0)?;
        let mut executable = build(&gpu, |g| how.incs(&gpu, g, &a, 1))?.instantiate()?;
        for _ in 0..25 {
            streams.iter().try_for_each(|s| executable.launch_on(s))?;
            executable.launch()?;
        }
        assert_eq!(values([&a])?, [100], "{how:?}");

        let gate = gpu.close_gate(&other)?;
        executable.launch_on(&other)?;
        assert!(
            !executable.completion()?.is_done()?,
            "{how:?}: it ran elsewhere"
        );
        gate.open()?;
        assert_eq!(values([&a])?, [101], "{how:?}");
    }
    Ok(())
}

// launch -> first -> gate -> launch -> second
#[test]
#[ignore = "needs a GPU"]
fn a_completion_covers_earlier_launches_only_and_outlives_its_executable() -> Result<()> {
    let gpu = Gpu::new()?;
    let a = gpu.int(0)?;
    let mut executable = build(&gpu, |g| g.launch(gpu.inc(&a)))?.instantiate()?;
    assert!(executable.completion()?.is_done()?, "before any launch");
    executable.synchronize()?;

    executable.launch()?;
    let first = executable.completion()?;
    let gate = gpu.close_gate(&gpu.stream)?;
    executable.launch()?;
    let second = executable.completion()?;
    drop(executable);
    first.wait()?;
    assert_eq!((first.is_done()?, second.is_done()?), (true, false));
    gate.open()?;
    let waited = std::thread::spawn(move || second.wait().and_then(|()| second.is_done()));
    assert!(waited.join().expect("no panic")?);
    assert_eq!(values([&a])?, [2]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_awaited_completion_wakes_its_task_with_the_outcome() -> Result<()> {
    let gpu = Gpu::new()?;
    for panics in [false, true] {
        let callback = Callback::new(move || assert!(!panics, "no"));
        let mut executable = build(&gpu, |g| g.add(callback))?.instantiate()?;
        executable.launch()?;
        assert_eq!(executable.synchronize().is_err(), panics);

        let gate = gpu.close_gate(&gpu.stream)?;
        executable.launch()?;
        let mut abandoned = Task::new(executable.completion()?);
        let mut task = Task::new(executable.completion()?);
        for poll in [abandoned.poll(), task.poll(), task.poll()] {
            assert!(poll.is_pending(), "{poll:?} behind the gate");
        }
        drop(abandoned);
        gate.open()?;
        let outcome = task
            .poll_when_woken()?
            .map(|result| result.map_err(|e| e.to_string()));
        let expected = if panics {
            Err(r#"callback #0 panicked: "no""#.into())
        } else {
            Ok(())
        };
        assert_eq!(outcome, Poll::Ready(expected));
    }
    Ok(())
}

/// The driver links all of these to one captured graph, and does not lock the links.
#[test]
#[ignore = "needs a GPU"]
fn threads_copy_instantiate_update_and_drop_one_segment_at_once() -> Result<()> {
    const THREADS: i32 = 8;
    const ROUNDS: i32 = 300;
    let gpu = Gpu::new()?;
    let a = gpu.int(0)?;
    let segment = build(&gpu, |g| capture_incs(&gpu, g, &a, 3))?;
    let round = |number: i32| -> Result<()> {
        let graph = match number % 2 {
            0 => segment.clone(),
            _ => build(&gpu, |g| g.add(segment.clone()))?,
        };
        let mut executable = graph.instantiate()?;
        executable.update(&graph)?;
        executable.set_enabled(first::<Kernel>(&graph)?, false)?;
        Ok(executable.launch()?)
    };
    std::thread::scope(|scope| {
        let threads =
            [(); THREADS as usize].map(|()| scope.spawn(|| (0..ROUNDS).try_for_each(round)));
        (threads.into_iter()).try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    assert_eq!(values([&a])?, [2 * THREADS * ROUNDS]);
    Ok(())
}
