//! What other threads can do while a runner is busy with a step that it has traced.

use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{Graphed, Mode};
use cuda_graph_tests::events::OnEvent;

use crate::double::{DOUBLE, isolated};
use crate::holds::address_of;
use crate::runners::read;

/// Holds `work` at its first `tracing` event that has `message`, and calls `meanwhile` there.
fn at_event<R>(
    message: &'static str,
    meanwhile: impl FnOnce() + Send + 'static,
    work: impl FnOnce() -> R,
) -> R {
    let meanwhile = Mutex::new(Some(meanwhile));
    let watcher = OnEvent(move |_: &str, line: String| {
        if line.contains(message)
            && let Some(meanwhile) = meanwhile.lock().unwrap().take()
        {
            meanwhile();
        }
    });
    tracing::subscriber::with_default(watcher, work)
}

/// Starts a reader of a step's tensor while the step's graph is being built, and holds the runner
/// there for as long as `hold` takes.
fn with_a_reader_during_a_build<R: Send + 'static>(
    hold: impl FnOnce(JoinHandle<candle_core::Result<()>>) -> R + Send + 'static,
) -> Result<R> {
    let (device, logged) = (Device::new_cuda(0)?, Arc::new(Mutex::new(None)));
    let x = Tensor::ones(4096, DType::F32, &device)?;
    let mut graphed = Graphed::new(&device, |[x]| {
        let doubled = (x * 2.0)?;
        *logged.lock().unwrap() = Some(doubled.clone());
        doubled.exp()
    })?;
    graphed.run([&x])?;

    let (logged, (send, held)) = (logged.clone(), mpsc::channel());
    let read_meanwhile = move || {
        let doubled = logged.lock().unwrap().take().unwrap();
        let reader = thread::spawn(move || read(&doubled));
        send.send(hold(reader)).unwrap();
    };
    at_event("installed a capture", read_meanwhile, || graphed.run([&x]))?;
    held.try_recv().context("no graph was built")
}

#[test]
fn a_reader_waits_for_a_graph_that_is_slow_to_build() -> Result<()> {
    /// More than a thread waits for a step's own code.
    const SLOW: Duration = Duration::from_millis(2500);
    isolated(|| {
        let reader = with_a_reader_during_a_build(|reader| {
            thread::sleep(SLOW);
            reader
        })?;
        Ok(reader.join().unwrap()?)
    })
}

#[test]
fn a_reader_that_blocks_the_runners_logger_gets_an_error() -> Result<()> {
    isolated(|| {
        let outcome = with_a_reader_during_a_build(|reader| reader.join().unwrap())?;
        ensure!(outcome.is_err(), "read a tensor that was not computed");
        Ok(())
    })
}

#[test]
fn what_is_freed_while_a_step_compiles_is_held_only_if_the_step_uses_it() -> Result<()> {
    isolated(|| {
        let device = Device::new_cuda(0)?;
        let vector = || Tensor::ones(4096, DType::F32, &device);
        let (x, weights) = (vector()?, Arc::new(Mutex::new(Some(vector()?))));
        let mut graphed = Graphed::new(&device, |[x]| {
            (x * weights.lock().unwrap().as_ref().unwrap())?.exp()
        })?
        .optimized();
        graphed.run([&x])?;

        let (weights, other, (send, seen)) = (weights.clone(), vector()?, mpsc::channel());
        let free_meanwhile = move || {
            let tensors = [weights.lock().unwrap().take().unwrap(), other];
            let addresses = tensors.each_ref().map(address_of);
            thread::spawn(|| drop(tensors)).join().unwrap();
            (DOUBLE.finish)();
            send.send(addresses.map(DOUBLE.is_allocated)).unwrap();
        };
        at_event("compiling", free_meanwhile, || graphed.run([&x]))?;
        let is_allocated = seen.try_recv().context("nothing was compiled")?;
        ensure!(is_allocated == [true, false], "{is_allocated:?}");
        Ok(())
    })
}

#[test]
fn runners_in_one_context_capture_at_once_and_all_come_to_replay() -> Result<()> {
    let serve = |device: Device| -> Result<()> {
        let filled = |rows: usize| Tensor::from_vec(vec![1_f32; rows * 64], (rows, 64), &device);
        let weights = filled(64)?;
        let mut graphed = Graphed::new(&device, |[x]| x.matmul(&weights)?.relu())?;
        for call in 0..100 {
            read(&graphed.run([&filled(1 + call % 7)?])?)?;
        }
        let report = graphed.report();
        let replays = report.last == Some(Mode::Replayed) && report.fallbacks.is_empty();
        ensure!(replays, "{report}");
        Ok(())
    };
    isolated(|| {
        // Three threads share a candle device, and three have one each.
        let mut devices = vec![Device::new_cuda(0)?; 3];
        for _ in 0..3 {
            devices.push(Device::new_cuda(0)?);
        }
        thread::scope(|scope| {
            let spawn = |device| scope.spawn(move || serve(device));
            let threads = Vec::from_iter(devices.into_iter().map(spawn));
            (threads.into_iter()).try_for_each(|thread| thread.join().unwrap())
        })
    })
}
