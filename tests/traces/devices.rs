//! Two devices in one process, each with its runner, do not disturb each other.
//!
//! The double ends the process if work reaches a stream of the wrong device, or spoils a capture.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{iter, ptr, thread};

use anyhow::{Context, Result, ensure};
use candle_core::cuda::cudarc::cublas::CudaBlas;
use candle_core::cuda::cudarc::driver::{CudaStream, sys};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{Graphed, Stepper};
use cuda_graph_tests::models::noise;

use crate::controls::{Action, Entry, Kind};
use crate::double::{DOUBLE, count, drain, ensure_nothing_is_left, isolated, settle};
use crate::evaluator::ensure_optimized;
use crate::holds::address_of;
use crate::oracle::Oracle;
use crate::runners::{Runner, Step, Under, read};

/// After this many calls, every runner has its graphs.
const WARM_UP: usize = 5;
/// Only so that a deadlock fails the test.
const GIVE_UP: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct Way {
    under: Under,
    optimizes: bool,
}

/// Makes a module for each function, with a test for each way to run a step.
macro_rules! in_every_way {
    ($($test:ident)*) => {$(
        mod $test {
            in_every_way!(@ $test: stepper Stepper false, graphed Graphed false,
                optimized_stepper Stepper true, optimized_graphed Graphed true);
        }
    )*};
    (@ $test:ident: $($name:ident $under:ident $optimizes:literal),*) => {$(
        #[test]
        fn $name() -> anyhow::Result<()> {
            let way = super::Way { under: super::Under::$under, optimizes: $optimizes };
            super::isolated(|| super::$test(way).and_then(|()| super::ensure_nothing_is_left()))
        }
    )*};
}

in_every_way! {
    runners_take_turns_on_one_thread
    runners_work_at_once_on_two_threads
    an_open_step_does_not_hold_up_the_other_device
    a_wait_in_progress_does_not_hold_up_the_other_device
    a_wait_leaves_the_other_device_in_flight
    a_held_back_free_does_not_follow_the_other_device
    a_tensor_is_freed_behind_its_own_device
    a_result_is_not_reused_before_its_copy_to_the_other_device
    running_out_of_memory_leaves_the_other_graphs
    dropping_a_runner_leaves_the_other_graphs
    a_step_may_drop_the_other_device
}

/// Something for the next step to do half way.
type Interlude = Arc<Mutex<Option<Box<dyn FnOnce() + Send>>>>;

/// A device with its runner.
struct Side {
    runner: Runner,
    way: Way,
    interlude: Interlude,
    device: Device,
}

fn matrix(seed: u64, rows: usize, device: &Device) -> Result<Tensor> {
    Ok(noise(seed, (rows, 32), DType::F32, device)?)
}

impl Side {
    fn new(way: Way, ordinal: usize) -> Result<Self> {
        let (device, interlude) = (Device::new_cuda(ordinal)?, Interlude::default());
        let (weights, planned) = (matrix(ordinal as u64, 32, &device)?, interlude.clone());
        let mut step: Step = Box::new(move |x| {
            let hidden = x.matmul(&weights)?.tanh()?;
            if let Some(interlude) = planned.lock().unwrap().take() {
                interlude();
            }
            (hidden.matmul(&weights)? + x)?.exp()
        });
        let runner = match (way.under, way.optimizes) {
            (Under::Stepper, true) => {
                Runner::Stepper(Stepper::new(&device)?.optimized().into(), step)
            }
            (Under::Graphed, true) => Runner::Graphed(
                Graphed::new(&device, move |[x]| step(x))?
                    .optimized()
                    .into(),
            ),
            (under, _) => Runner::new(under, &device, step)?,
        };
        Ok(Self {
            runner,
            way,
            interlude,
            device,
        })
    }

    fn warm(way: Way, ordinal: usize) -> Result<Self> {
        let mut side = Self::new(way, ordinal)?;
        (0..WARM_UP).try_for_each(|_| side.call_and_read())?;
        Ok(side)
    }

    fn stream(&self) -> Result<Arc<CudaStream>> {
        Ok(self.device.as_cuda_device()?.cuda_stream())
    }

    fn call(&mut self) -> Result<Tensor> {
        self.runner.run(&matrix(2, 32, &self.device)?)
    }

    fn call_and_read(&mut self) -> Result<()> {
        Ok(read(&self.call()?)?)
    }

    /// Calls with a new shape until the step is traced, and has it run `interlude` then.
    fn trace_with(&mut self, interlude: impl FnOnce() + Send + 'static) -> Result<()> {
        let x = matrix(2, 16, &self.device)?;
        // The first call with a shape may be eager.
        read(&self.runner.run(&x)?)?;
        *self.interlude.lock().unwrap() = Some(Box::new(interlude));
        read(&self.runner.run(&x)?)?;
        ensure!(
            self.interlude.lock().unwrap().is_none(),
            "it was not traced"
        );
        Ok(())
    }

    fn ensure_no_fallback(&self) -> Result<()> {
        let report = self.runner.report();
        ensure!(report.fallbacks.is_empty(), "{report}");
        match self.way.optimizes {
            true => ensure_optimized(&self.runner.optimization()),
            false => Ok(()),
        }
    }

    /// A call must launch graphs that it has already, and no kernel of the step by itself.
    fn ensure_replays(&mut self) -> Result<()> {
        let x = matrix(2, 32, &self.device)?;
        drain();
        let before = (self.runner.report().replays, count(Kind::Executable));
        let _output = self.runner.run(&x)?;
        let (log, report) = (drain(), self.runner.report());
        let launches = Vec::from_iter(kernels(&log).map(|(_, launch)| launch));
        ensure!(
            !launches.is_empty() && launches.iter().all(Option::is_some),
            "the kernels were in the launches {launches:?}\n{report}"
        );
        ensure!(
            count(Kind::Executable) <= before.1,
            "it built a graph\n{report}"
        );
        ensure!(
            self.way.under != Under::Graphed || report.replays == before.0 + 1,
            "it traced the step again\n{report}"
        );
        self.ensure_no_fallback()
    }
}

fn warm_sides(way: Way) -> Result<[Side; 2]> {
    Ok([Side::warm(way, 0)?, Side::warm(way, 1)?])
}

/// The name and the graph launch of each kernel that does more than move data for the adapter.
fn kernels(log: &[Entry]) -> impl Iterator<Item = (&str, Option<u64>)> {
    log.iter().filter_map(|entry| match &entry.action {
        Action::Kernel(call) if !["transfer", "fill", "scatter"].contains(&&*call.name) => {
            Some((&*call.name, entry.launch))
        }
        _ => None,
    })
}

fn sorted_kernels(log: &[Entry]) -> Vec<&str> {
    let mut names = Vec::from_iter(kernels(log).map(|(name, _)| name));
    names.sort_unstable();
    names
}

/// What `way` must do the work of: eager code, or if it optimises, a runner that was alone.
fn reference(way: Way, ordinal: usize) -> Result<Side> {
    let under = if way.optimizes {
        way.under
    } else {
        Under::Nothing
    };
    Side::new(Way { under, ..way }, ordinal)
}

fn runners_take_turns_on_one_thread(way: Way) -> Result<()> {
    const CALLS: usize = WARM_UP + 3;
    let mut oracle = Oracle::default();
    let log_of = |side: &mut Side| side.call_and_read().map(|()| drain());
    let mut expected = Vec::new();
    for ordinal in 0..2 {
        let mut alone = reference(way, ordinal)?;
        oracle.skip(&drain())?;
        let logs: Result<Vec<_>> = (0..CALLS).map(|_| log_of(&mut alone)).collect();
        expected.push(logs?);
    }
    let mut sides = [Side::new(way, 0)?, Side::new(way, 1)?];
    oracle.skip(&drain())?;
    for call in 0..CALLS {
        for (side, expected) in iter::zip(&mut sides, &expected) {
            let (expected, found) = (&expected[call], log_of(side)?);
            if way.optimizes {
                ensure!(
                    sorted_kernels(expected) == sorted_kernels(&found),
                    "in call {call}"
                );
            } else {
                (oracle.compare(expected, &found)).with_context(|| format!("in call {call}"))?;
            }
        }
    }
    sides.iter_mut().try_for_each(Side::ensure_replays)
}

fn runners_work_at_once_on_two_threads(way: Way) -> Result<()> {
    let work = |side: &mut Side| (0..40).try_for_each(|_| side.call_and_read());
    (0..2).try_for_each(|ordinal| work(&mut reference(way, ordinal)?))?;
    let expected = drain();

    let mut sides = [Side::new(way, 0)?, Side::new(way, 1)?];
    thread::scope(|scope| {
        let threads = sides.each_mut().map(|side| scope.spawn(move || work(side)));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })?;
    ensure!(
        sorted_kernels(&expected) == sorted_kernels(&drain()),
        "other kernels ran"
    );
    sides.iter_mut().try_for_each(Side::ensure_replays)
}

fn an_open_step_does_not_hold_up_the_other_device(way: Way) -> Result<()> {
    let [mut open, mut other] = warm_sides(way)?;
    let (blas, first_stream) = (CudaBlas::new(other.stream()?)?, open.stream()?);
    let ((has_opened, opened), (end, ended)) = (mpsc::channel(), mpsc::channel::<()>());
    let hold = move || {
        has_opened.send(()).unwrap();
        assert_eq!(
            ended.recv_timeout(GIVE_UP),
            Err(mpsc::RecvTimeoutError::Disconnected)
        );
    };
    thread::scope(|scope| {
        let (step, _end) = (scope.spawn(|| open.trace_with(hold)), end);
        opened.recv_timeout(GIVE_UP)?;
        ensure!(count(Kind::Capture) == 1, "the step is not being captured");

        other
            .stream()?
            .context()
            .synchronize()
            .context("the wait was refused")?;
        // cudarc destroys a handle in whichever context is current.
        let handles = count(Kind::BlasHandle);
        first_stream.context().bind_to_thread()?;
        drop(blas);
        ensure!(
            count(Kind::BlasHandle) == handles - 1,
            "the handle is held back"
        );
        other.ensure_replays()?;
        other.trace_with(|| assert_eq!(count(Kind::Capture), 2))?;

        drop(_end);
        step.join().unwrap()
    })?;
    open.ensure_replays()?;
    other.ensure_replays()
}

/// Keeps a stream busy, as a collective does until the other ranks have joined it.
struct Obstacle {
    has_begun: Sender<()>,
    end: Receiver<()>,
}

impl Obstacle {
    fn queue(self, stream: &CudaStream) -> Result<()> {
        unsafe extern "C" fn block(data: *mut c_void) {
            // SAFETY: it is the box below, and the driver calls this once.
            let obstacle = unsafe { Box::from_raw(data.cast::<Obstacle>()) };
            obstacle.has_begun.send(()).unwrap();
            obstacle
                .end
                .recv_timeout(GIVE_UP)
                .expect("the other device is held up");
        }
        let data = ptr::from_mut(Box::leak(Box::new(self))).cast();
        // SAFETY: the stream is alive, and `block` takes the box.
        Ok(unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(block), data) }.result()?)
    }
}

fn a_wait_in_progress_does_not_hold_up_the_other_device(way: Way) -> Result<()> {
    let [mut waiting, mut other] = warm_sides(way)?;
    let ((has_begun, begun), (finish, end)) = (mpsc::channel(), mpsc::channel());
    let (stream, _in_flight) = (waiting.stream()?, waiting.call()?);
    Obstacle { has_begun, end }.queue(&stream)?;
    thread::scope(|scope| {
        let wait = scope.spawn(|| stream.context().synchronize());
        begun.recv_timeout(GIVE_UP)?;
        other.trace_with(|| assert_eq!(count(Kind::Capture), 1))?;
        finish.send(())?;
        anyhow::Ok(wait.join().unwrap()?)
    })?;
    waiting.ensure_replays()?;
    other.ensure_replays()
}

/// Waits for the device with this ordinal, which must leave the other's work as it is.
fn ensure_waits_alone(ordinal: usize, wait: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = (DOUBLE.in_flight)(1 - ordinal);
    ensure!(before > 0, "the other device is idle");
    wait()?;
    ensure!((DOUBLE.in_flight)(ordinal) == 0, "it did not wait");
    ensure!(
        (DOUBLE.in_flight)(1 - ordinal) == before,
        "it waited for the other device"
    );
    Ok(())
}

fn a_wait_leaves_the_other_device_in_flight(way: Way) -> Result<()> {
    let [mut busy, mut own] = warm_sides(way)?;
    let _in_flight = busy.call()?;
    ensure_waits_alone(1, || own.call_and_read())?;
    let _output = own.call()?;
    ensure_waits_alone(1, || Ok(own.stream()?.context().synchronize()?))?;
    // A new thread has to catch up with the runners of both.
    let output = own.call()?;
    thread::scope(|scope| {
        let read = scope.spawn(|| ensure_waits_alone(1, || Ok(read(&output)?)));
        read.join().unwrap()
    })?;
    settle();
    Ok(())
}

fn a_held_back_free_does_not_follow_the_other_device(way: Way) -> Result<()> {
    let [mut busy, mut own] = warm_sides(way)?;
    let (unused, _in_flight) = (matrix(3, 32, &own.device)?, busy.call()?);
    ensure_waits_alone(1, || {
        // A thread that is in a step cannot catch up, so its frees follow the latest turns instead.
        let newer = Arc::new(Mutex::new(Side::warm(way, 1)?));
        let (elsewhere, stream) = (newer.clone(), own.stream()?);
        own.trace_with(move || {
            let turn = thread::spawn(move || elsewhere.lock().unwrap().call_and_read());
            turn.join().unwrap().unwrap();
            drop(unused);
        })?;
        Ok(stream.context().synchronize()?)
    })?;
    settle();
    Ok(())
}

fn a_tensor_is_freed_behind_its_own_device(way: Way) -> Result<()> {
    let [mut busy, mut own] = warm_sides(way)?;
    let input = matrix(2, 32, &busy.device)?;
    let output = busy.runner.run(&input)?;
    let eager = output.sin()?;
    // cudarc frees on the stream of whichever context is current, and that is now the other's.
    let _own_output = own.call()?;
    ensure_waits_alone(1, || {
        drop((input, output, eager));
        own.call_and_read()
    })?;
    busy.ensure_replays()
}

fn a_result_is_not_reused_before_its_copy_to_the_other_device(way: Way) -> Result<()> {
    let [mut source, target] = warm_sides(way)?;
    let copy = source.call()?.to_device(&target.device)?;
    source.call_and_read()?;
    let is_copy =
        |entry: &Entry| matches!(entry.action, Action::Copy { to, .. } if to == address_of(&copy));
    ensure!(
        (DOUBLE.take_log)().iter().any(is_copy),
        "the next call has overtaken it"
    );
    Ok(())
}

fn running_out_of_memory_leaves_the_other_graphs(way: Way) -> Result<()> {
    let [mut short, mut other] = warm_sides(way)?;
    settle();
    let before = count(Kind::DeviceMemory);
    (DOUBLE.run_out_of_memory)();
    matrix(3, 32, &short.device)?;
    settle();
    ensure!(
        way.under != Under::Graphed || count(Kind::DeviceMemory) < before,
        "nothing was given back"
    );
    other.ensure_replays()?;
    (0..WARM_UP).try_for_each(|_| short.call_and_read())?;
    other.ensure_replays()
}

fn dropping_a_runner_leaves_the_other_graphs(way: Way) -> Result<()> {
    let [mut dropped, mut other] = warm_sides(way)?;
    dropped.call()?;
    let _in_flight = other.call()?;
    ensure_waits_alone(0, || {
        dropped.stream()?.context().bind_to_thread()?;
        drop(dropped);
        cuda_graph::reclaim();
        Ok(())
    })?;
    settle();
    ensure!(count(Kind::Context) == 1, "the first context is still held");
    other.ensure_replays()
}

fn a_step_may_drop_the_other_device(way: Way) -> Result<()> {
    let (other, mut own) = (Device::new_cuda(0)?, Side::warm(way, 1)?);
    let handles = count(Kind::BlasHandle);
    own.trace_with(|| drop(other))?;
    settle();
    ensure!(
        count(Kind::BlasHandle) == handles - 1,
        "its handle is still held"
    );
    Ok(())
}
