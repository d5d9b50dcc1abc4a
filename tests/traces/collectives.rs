//! Whatever a runner does with a step, NCCL sees the calls that eager code makes, and no capture.
//! That is what keeps ranks in step.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{Graphed, Stepper};
use cuda_graph_tests::models::noise;

use crate::controls::{Action, Entry, Fault, Kind};
use crate::double::{DOUBLE, count, drain, ensure_nothing_is_left, isolated, settle};
use crate::holds::address_of;
use crate::oracle::Oracle;
use crate::runners::{Runner, Step, Under, read, under};

const PER_THREAD: usize = 2;
const FLOAT: u32 = 7;
const SUM: u32 = 0;
/// What [`layers`] asks for.
const CALLS: [&str; 5] = [
    "ncclAllReduce",
    "ncclAllReduce",
    "ncclSend",
    "ncclRecv",
    "ncclAllReduce",
];

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> *const c_void;
    fn ncclAllReduce(_: u64, _: u64, _: usize, _: u32, _: u32, comm: usize, stream: usize) -> u32;
    fn ncclSend(_: u64, _: usize, _: u32, _: i32, comm: usize, stream: usize) -> u32;
    fn ncclRecv(_: u64, _: usize, _: u32, _: i32, comm: usize, stream: usize) -> u32;
    fn ncclGroupStart() -> u32;
    fn ncclGroupEnd() -> u32;
    fn ncclCommAbort(comm: usize) -> u32;
}

struct Comm(usize);

fn check(status: u32) -> candle_core::Result<()> {
    match status {
        0 => Ok(()),
        _ => candle_core::bail!("NCCL has status {status}"),
    }
}

impl Comm {
    /// A device's context must be current.
    fn new() -> Self {
        let mut handle = 0;
        // SAFETY: the double defines it so. It has no hook, and these tests do not link NCCL.
        unsafe {
            let found = dlsym(ptr::null_mut(), c"ncclCommInitAll".as_ptr());
            mem::transmute::<*const c_void, extern "C" fn(&mut usize) -> u32>(found)(&mut handle);
        }
        Self(handle)
    }

    fn all_reduce(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let y = x.zeros_like()?;
        let (from, to, count) = (address_of(x), address_of(&y), x.elem_count());
        // SAFETY: both tensors are that long.
        check(unsafe { ncclAllReduce(from, to, count, FLOAT, SUM, self.0, PER_THREAD) }).map(|()| y)
    }

    /// It computes what it sends inside the group.
    fn exchange(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        // SAFETY: the group ends below.
        check(unsafe { ncclGroupStart() })?;
        let tensors = x.sin().and_then(|sent| Ok((sent, x.zeros_like()?)));
        // SAFETY: both tensors are that long, and outlive the group.
        unsafe {
            if let Ok((sent, received)) = &tensors {
                let count = x.elem_count();
                ncclSend(address_of(sent), count, FLOAT, 1, self.0, PER_THREAD);
                ncclRecv(address_of(received), count, FLOAT, 1, self.0, PER_THREAD);
            }
            check(ncclGroupEnd())?;
        }
        Ok(tensors?.1)
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { ncclCommAbort(self.0) };
    }
}

/// It has a collective on its input, one on its result, and uses the input before and between them.
fn layers(comm: &Comm, x: &Tensor) -> candle_core::Result<Tensor> {
    let hidden = (x.exp()? + comm.all_reduce(x)?)?;
    let hidden = comm.all_reduce(&hidden.matmul(&x.t()?)?.tanh()?.sqr()?)?;
    comm.all_reduce(&comm.exchange(&hidden)?.matmul(x)?)
}

fn step(comm: &Arc<Comm>) -> Step {
    let comm = comm.clone();
    Box::new(move |x| layers(&comm, x))
}

fn input(seed: usize, rows: usize, device: &Device) -> candle_core::Result<Tensor> {
    noise(seed as u64, (rows, 32), DType::F32, device)
}

fn name_of(entry: &Entry) -> Option<&str> {
    match &entry.action {
        Action::Kernel(call) => Some(&call.name),
        _ => None,
    }
}

fn is_nccl(entry: &Entry) -> bool {
    name_of(entry).is_some_and(|name| name.starts_with("nccl"))
}

/// Fails if a graph has made one.
fn nccl_calls(log: &[Entry]) -> Result<Vec<&str>> {
    let calls = || log.iter().filter(|entry| is_nccl(entry));
    ensure!(calls().all(|call| call.launch.is_none()), "it was captured");
    Ok(calls().filter_map(name_of).collect())
}

under!(a_step_does_eagers_work: stepper = Stepper, graphed = Graphed, segments = Segments);
fn a_step_does_eagers_work(under: Under) -> Result<()> {
    let devices = [Device::new_cuda(0)?, Device::new_cuda(0)?];
    let (comm, mut oracle) = (Arc::new(Comm::new()), Oracle::default());
    let mut eager = Runner::new(Under::Nothing, &devices[0], step(&comm))?;
    let mut actual = Runner::new(under, &devices[1], step(&comm))?;
    oracle.skip(&drain())?;
    for (call, rows) in [8, 8, 8, 8, 4, 4, 4, 8, 4, 8].into_iter().enumerate() {
        let log = |runner: &mut Runner, device| {
            read(&runner.run(&input(call, rows, device)?)?)?;
            anyhow::Ok(drain())
        };
        let warm_ups = actual.report().warm_ups;
        let expected = log(&mut eager, &devices[0])?;
        let found = log(&mut actual, &devices[1])?;
        let kernels = (oracle.compare(&expected, &found)).with_context(|| format!("in {call}"))?;
        let is_direct = |entry: &Entry| under != Under::Segments && is_nccl(entry);
        ensure!(
            call == 0
                || actual.report().warm_ups > warm_ups
                || (kernels.iter()).all(|entry| entry.launch.is_none() == is_direct(entry)),
            "call {call} ran {kernels:#?}"
        );
    }
    let report = actual.report();
    ensure!(report.fallbacks.is_empty(), "{report}");
    ensure!(under != Under::Graphed || report.replays == 4, "{report}");
    Ok(())
}

#[test]
fn memory_evictions_and_the_optimiser_change_none_of_the_calls() -> Result<()> {
    isolated(|| {
        let device = Device::new_cuda(0)?;
        let comm = Rc::new(Comm::new());
        let graphed = || Graphed::local(&device, |[x]| layers(&comm, x));
        let mut runners = [
            graphed()?.memory_budget(1),
            graphed()?.capacity(1.try_into()?),
            graphed()?.check_every(2.try_into()?),
            graphed()?.optimized(),
        ];
        let mut steppers = [
            Stepper::new(&device)?.memory_budget(1),
            Stepper::new(&device)?.optimized(),
        ];
        for (call, rows) in [8, 8, 8, 8, 8, 8, 4, 4, 8, 8].into_iter().enumerate() {
            let x = input(call, rows, &device)?;
            for (index, runner) in runners.iter_mut().enumerate() {
                runner.run([&x])?;
                ensure!(nccl_calls(&drain())? == CALLS, "{index} in call {call}");
            }
            for (index, stepper) in steppers.iter_mut().enumerate() {
                stepper.run(|| layers(&comm, &x))?;
                ensure!(nccl_calls(&drain())? == CALLS, "{index} in call {call}");
            }
        }
        let [short, small, _, optimized] = &mut runners;
        ensure!(!short.report().fallbacks.is_empty() && small.report().evictions > 0);
        let (report, made) = (optimized.report(), optimized.optimization());
        ensure!(
            report.replays > 0 && report.fallbacks.is_empty(),
            "{report}"
        );
        ensure!(made.failure.is_none() && made.kernels < made.ops, "{made}");
        let summary = optimized.summary().context("there is no graph")?;
        ensure!(summary.contains("piece 5 of 5"), "{summary}");

        optimized.prepare([&input(0, 2, &device)?])?;
        ensure!(nccl_calls(&drain())? == CALLS.repeat(3));
        Ok(())
    })
}

under!(no_failure_of_the_driver_repeats_a_call: stepper = Stepper, graphed = Graphed);
fn no_failure_of_the_driver_repeats_a_call(under: Under) -> Result<()> {
    let device = Device::new_cuda(0)?;
    let comm = Arc::new(Comm::new());
    let inputs = (0..4).map(|seed| input(seed, 8, &device));
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    let _keeps_the_gpu = Stepper::new(&device)?;
    let mut survived = 0;
    for failing_call in 1.. {
        let mut runner = Runner::new(under, &device, step(&comm))?;
        runner.run(&inputs[0])?;
        drain();
        (DOUBLE.arm)(Fault::Once, failing_call);
        let mut has_failed = false;
        for x in &inputs[1..] {
            let is_done = runner.run(x).is_ok();
            let log = drain();
            let calls = nccl_calls(&log)?;
            let is_right = calls == CALLS || (!is_done && CALLS.starts_with(&calls));
            ensure!(is_right, "with call {failing_call} failing: {calls:?}");
            has_failed |= !is_done;
        }
        if (DOUBLE.disarm)().is_none() {
            break;
        }
        survived += usize::from(!has_failed);
        // cudarc parks the error of a drop, for the next call to find.
        _ = device.synchronize();
    }
    ensure!(survived > 10, "only {survived} failures were survived");
    Ok(())
}

under!(a_communicator_outlives_its_work: stepper = Stepper, graphed = Graphed, segments = Segments);
fn a_communicator_outlives_its_work(under: Under) -> Result<()> {
    let device = Device::new_cuda(0)?;
    let x = input(0, 8, &device)?;
    // The step that finds the communicator in the second place drops it.
    let places = Arc::new(Mutex::new((Some(Comm::new()), None::<Comm>)));
    let shared = places.clone();
    let step: Step = Box::new(move |x| match &mut *shared.lock().unwrap() {
        (Some(comm), _) => layers(comm, x),
        (None, last) => last
            .take()
            .map_or(Ok(()), |comm| layers(&comm, x).map(drop))
            .and(x.exp().map(|_| x.clone())),
    });
    let mut runner = Runner::new(under, &device, step)?;
    runner.run(&x)?;
    drain();
    {
        let (first, second) = &mut *places.lock().unwrap();
        mem::swap(first, second);
    }
    runner.run(&x)?;
    cuda_graph::reclaim();
    ensure!(drain().iter().filter(|entry| is_nccl(entry)).count() == CALLS.len());
    // A replay would use it again.
    runner.run(&x)?;
    ensure!(!drain().iter().any(is_nccl), "{}", runner.report());
    settle();
    ensure!(count(Kind::Communicator) == 0, "it is still held");
    drop((runner, x, device));
    ensure_nothing_is_left()
}

/// The double's work never ends unless it is waited for, as if the other rank had died.
#[test]
fn an_abort_is_not_held_back_behind_work_that_is_stuck() -> Result<()> {
    isolated(|| {
        let device = Device::new_cuda(0)?;
        let (x, comm) = (input(0, 8, &device)?, Mutex::new(Some(Comm::new())));
        let step = |[x]: [&Tensor; 1]| match &*comm.lock().unwrap() {
            Some(comm) => layers(comm, x),
            None => x.exp(),
        };
        let mut graphed = Graphed::new(&device, step)?;
        graphed.prepare([&x])?;
        drain();
        Stepper::new(&device).and_then(|mut other| {
            other.run(|| x.exp())?;
            *comm.lock().unwrap() = None;
            Ok(())
        })?;
        ensure!(count(Kind::Communicator) == 0, "the graph has held it");
        graphed.run([&x])?;
        ensure!(!drain().iter().any(is_nccl), "it was used after its abort");
        Ok(())
    })
}

#[test]
fn a_group_around_a_call_is_an_error() -> Result<()> {
    isolated(|| {
        let device = Device::new_cuda(0)?;
        let (x, comm) = (input(0, 8, &device)?, Comm::new());
        let mut graphed = Graphed::new(&device, |[x]| comm.all_reduce(x))?;
        graphed.prepare([&x])?;
        // SAFETY: the group ends below.
        check(unsafe { ncclGroupStart() })?;
        let error = graphed.run([&x]).err().context("it gave a stale output")?;
        // SAFETY: the graph holds the call's memory.
        check(unsafe { ncclGroupEnd() })?;
        ensure!(error.to_string().contains("group"), "{error}");
        drain();
        graphed.run([&x])?;
        ensure!(nccl_calls(&drain())? == ["ncclAllReduce"]);
        Ok(())
    })
}

#[test]
fn a_group_that_a_lost_trace_leaves_open_takes_no_later_calls() -> Result<()> {
    isolated(|| {
        let device = Device::new_cuda(0)?;
        let (x, comm, mut calls) = (input(0, 8, &device)?, Comm::new(), 0);
        let mut graphed = Graphed::new(&device, |[x]| {
            calls += 1;
            // SAFETY: the group ends below, unless the step fails.
            check(unsafe { ncclGroupStart() })?;
            // The third call is a trace that must not run, so it cannot read.
            if calls == 3 {
                read(x)?;
            }
            let y = comm.all_reduce(x)?;
            // SAFETY: it has begun above.
            check(unsafe { ncclGroupEnd() }).map(|()| y)
        })?;
        graphed.prepare([&x])?;
        ensure!(nccl_calls(&drain())? == ["ncclAllReduce"; 3]);
        drop(graphed);
        ensure!(calls == 4, "no trace was lost");
        Ok(())
    })
}
