//! The hooks of NCCL. The functions that make a communicator have none, so the linker keeps the library.

use std::thread;
use std::time::{Duration, Instant};

use super::{Raw, SUCCESS, await_inputs, destroy, real};
use crate::device::raw::{self, InContext};
use crate::intercept::collectives::{self, INVALID_USAGE};
use crate::intercept::process::{self, TABLE};
use crate::intercept::stop::Stop;
use crate::intercept::{groups, recorder};
use crate::memory::pins::Resource;
use crate::trace::{Collective, Routine};

/// How long an abort waits for the collectives that runners have launched. After that they count as
/// stuck, and the abort is what ends them.
const ABORT_PATIENCE: Duration = Duration::from_secs(10);

unsafe fn call(call: Collective) -> u32 {
    collectives::set_aborted(call.communicator, false);
    let communicator = Resource::Communicator(call.communicator);
    if recorder::is_active() && !TABLE.contains(communicator) {
        TABLE.insert(communicator, 0, raw::current_context(), None);
    }
    match groups::hold(call) {
        true => SUCCESS,
        // SAFETY: the caller's own call.
        false => unsafe { submit(&[call]) }.unwrap_or(INVALID_USAGE),
    }
}

/// Records calls that take effect together, or else makes them behind the step's work so far. `None`
/// if the step is lost.
unsafe fn submit(calls: &[Collective]) -> Option<u32> {
    let addresses = || calls.iter().flat_map(|call| [call.from, call.to]);
    if !await_inputs(&|visit| addresses().for_each(visit)) {
        return Some(INVALID_USAGE);
    }
    if recorder::communicate(calls) {
        return Some(SUCCESS);
    }
    let make = || {
        process::catch_up();
        recorder::count_direct_work();
        // SAFETY: the caller's own calls.
        unsafe {
            match calls {
                [only] if !recorder::is_active() => collectives::forward(*only),
                _ => collectives::issue(calls),
            }
        }
    };
    recorder::paused(Stop::Collective, make).ok()
}

macro_rules! routines {
    ($($name:ident: $routine:ident($($argument:ident: $type:ty),*);)*) => {$(
        pub unsafe extern "C" fn $name($($argument: $type,)* communicator: Raw, stream: Raw) -> u32 {
            let blank = Collective {
                routine: Routine::$routine,
                communicator: communicator.expose_provenance(),
                stream: stream.expose_provenance(),
                from: 0, to: 0, count: 0, element: 0, reduction: 0, peer: 0,
            };
            // SAFETY: the caller's own call.
            unsafe { call(Collective { $($argument,)* ..blank }) }
        }
    )*};
}

routines! {
    ncclAllGather: AllGather(from: u64, to: u64, count: usize, element: u32);
    ncclAllReduce: AllReduce(from: u64, to: u64, count: usize, element: u32, reduction: u32);
    ncclAlltoAll: AlltoAll(from: u64, to: u64, count: usize, element: u32);
    ncclBroadcast: Broadcast(from: u64, to: u64, count: usize, element: u32, peer: i32);
    ncclGather: Gather(from: u64, to: u64, count: usize, element: u32, peer: i32);
    ncclRecv: Recv(to: u64, count: usize, element: u32, peer: i32);
    ncclReduce: Reduce(from: u64, to: u64, count: usize, element: u32, reduction: u32, peer: i32);
    ncclReduceScatter: ReduceScatter(from: u64, to: u64, count: usize, element: u32, reduction: u32);
    ncclScatter: Scatter(from: u64, to: u64, count: usize, element: u32, peer: i32);
    ncclSend: Send(from: u64, count: usize, element: u32, peer: i32);
}

pub unsafe extern "C" fn ncclBcast(
    data: u64,
    count: usize,
    element: u32,
    root: i32,
    communicator: Raw,
    stream: Raw,
) -> u32 {
    // SAFETY: it is the older name for a broadcast in place.
    unsafe { ncclBroadcast(data, data, count, element, root, communicator, stream) }
}

pub unsafe extern "C" fn ncclGroupStart() -> u32 {
    match groups::begin(recorder::is_active()) {
        true => SUCCESS,
        // SAFETY: the caller's own call.
        false => unsafe { real::ncclGroupStart() },
    }
}

pub unsafe extern "C" fn ncclGroupEnd() -> u32 {
    // SAFETY: the caller's own call.
    let end = || unsafe { real::ncclGroupEnd() };
    match groups::end_held() {
        Some(calls) if calls.is_empty() => SUCCESS,
        // cudarc panics if a group fails to end, and a lost step's runner reports the loss itself.
        // SAFETY: the caller's own calls.
        Some(calls) => unsafe { submit(&calls) }.unwrap_or(SUCCESS),
        None => {
            let status = recorder::paused(Stop::Collective, end).unwrap_or_else(|end| end());
            groups::end_forwarded();
            status
        }
    }
}

/// Makes a group fail that still holds calls on a communicator which is going.
fn disown(communicator: Raw) {
    if groups::holds_calls_on(communicator.addr()) {
        collectives::set_aborted(communicator.addr(), true);
    }
}

pub unsafe extern "C" fn ncclCommDestroy(communicator: Raw) -> u32 {
    disown(communicator);
    // SAFETY: the caller's own call.
    unsafe { destroy(Resource::Communicator, communicator, real::ncclCommDestroy) }
}

/// cudarc drops a communicator in this way, which would cut short what a runner has in flight.
pub unsafe extern "C" fn ncclCommAbort(communicator: Raw) -> u32 {
    disown(communicator);
    let resource = Resource::Communicator(communicator.addr());
    let is_stuck = !recorder::is_active() && TABLE.context_of(resource).is_some_and(stays_busy);
    // SAFETY: the caller's own call. After the first, no recorded call reaches NCCL.
    unsafe {
        if is_stuck {
            collectives::set_aborted(communicator.addr(), true);
            TABLE.free(resource, None);
            return real::ncclCommAbort(communicator);
        }
        destroy(Resource::Communicator, communicator, real::ncclCommAbort)
    }
}

/// Whether the runners' work so far in a context outlasts [`ABORT_PATIENCE`].
fn stays_busy(context: usize) -> bool {
    let start = Instant::now();
    process::gpus_in(context).iter().any(|gpu| {
        let _entered = InContext::enter(gpu.context());
        while gpu.last_turn.is_pending() {
            if start.elapsed() > ABORT_PATIENCE {
                return true;
            }
            thread::sleep(Duration::from_micros(100));
        }
        false
    })
}
