//! Makes NCCL's calls.
//!
//! # Why ranks cannot deadlock over graphs
//!
//! NCCL wants a collective to be captured on every rank or on none. But whether a runner replays,
//! traces or falls back depends on its own memory and cache. So `Stepper` and `Graphed` never capture
//! one. They make the step's own call, between the graphs of the work around it, once in each call
//! of the runner. All that the other ranks see is what eager code would show them.

use std::sync::Mutex;
use std::{ptr, thread};

use super::forward::{Raw, SUCCESS, real};
use super::groups;
use crate::sync::lock;
use crate::trace::{Collective, Routine};

pub(super) const INVALID_USAGE: u32 = 5;
const IN_PROGRESS: u32 = 7;

/// The communicators that were aborted while a trace had their calls.
static ABORTED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Says whether recorded calls on `communicator` have to fail. A new one may get the same handle.
pub(super) fn set_aborted(communicator: usize, is_aborted: bool) {
    let mut aborted = lock(&ABORTED);
    aborted.retain(|&other| other != communicator);
    aborted.extend(is_aborted.then_some(communicator));
}

/// Makes `calls` as one group, and returns NCCL's status once they are on their streams.
///
/// # Safety
///
/// Their memory must stay valid until they have run, and their communicators be alive or aborted.
pub(super) unsafe fn issue(calls: &[Collective]) -> u32 {
    // SAFETY: by the caller's contract.
    groups::claiming(calls, || unsafe { issue_claimed(calls) })
}

/// Passes on a call from outside any step, which a non-blocking communicator need not have launched.
///
/// # Safety
///
/// That of the call's routine.
pub(super) unsafe fn forward(call: Collective) -> u32 {
    // SAFETY: by the caller's contract.
    groups::claiming(&[call], || unsafe { make(&call) })
}

/// # Safety
///
/// That of [`issue`], and no other thread may be using the communicators.
unsafe fn issue_claimed(calls: &[Collective]) -> u32 {
    if (calls.iter()).any(|call| lock(&ABORTED).contains(&call.communicator)) {
        return INVALID_USAGE;
    }
    // SAFETY: by the caller's contract.
    unsafe {
        let status = match calls {
            [only] => make(only),
            _ => {
                real::ncclGroupStart();
                let failure = calls
                    .iter()
                    .map(|call| make(call))
                    .find(|&status| status != SUCCESS && status != IN_PROGRESS);
                let ended = real::ncclGroupEnd();
                failure.unwrap_or(ended)
            }
        };
        if status != IN_PROGRESS {
            return status;
        }
        let mut statuses = calls.iter().map(|call| await_launch(call.communicator));
        statuses
            .find(|&status| status != SUCCESS)
            .unwrap_or(SUCCESS)
    }
}

/// A non-blocking communicator launches from another thread, which the next graph must not overtake.
///
/// # Safety
///
/// The communicator must be alive.
unsafe fn await_launch(communicator: usize) -> u32 {
    loop {
        let (handle, mut state) = (ptr::with_exposed_provenance_mut(communicator), SUCCESS);
        // SAFETY: by the caller's contract.
        match unsafe { real::ncclCommGetAsyncError(handle, &mut state) } {
            SUCCESS if state == IN_PROGRESS => thread::yield_now(),
            SUCCESS => return state,
            failure => return failure,
        }
    }
}

/// # Safety
///
/// That of the call's routine.
unsafe fn make(call: &Collective) -> u32 {
    let Collective {
        from,
        to,
        count,
        element,
        reduction,
        peer,
        ..
    } = *call;
    let [comm, stream]: [Raw; 2] =
        [call.communicator, call.stream].map(ptr::with_exposed_provenance_mut);
    // SAFETY: by the caller's contract.
    unsafe {
        match call.routine {
            Routine::AllGather => real::ncclAllGather(from, to, count, element, comm, stream),
            Routine::AllReduce => {
                real::ncclAllReduce(from, to, count, element, reduction, comm, stream)
            }
            Routine::AlltoAll => real::ncclAlltoAll(from, to, count, element, comm, stream),
            Routine::Broadcast => real::ncclBroadcast(from, to, count, element, peer, comm, stream),
            Routine::Gather => real::ncclGather(from, to, count, element, peer, comm, stream),
            Routine::Recv => real::ncclRecv(to, count, element, peer, comm, stream),
            Routine::Reduce => {
                real::ncclReduce(from, to, count, element, reduction, peer, comm, stream)
            }
            Routine::ReduceScatter => {
                real::ncclReduceScatter(from, to, count, element, reduction, comm, stream)
            }
            Routine::Scatter => real::ncclScatter(from, to, count, element, peer, comm, stream),
            Routine::Send => real::ncclSend(from, count, element, peer, comm, stream),
        }
    }
}
