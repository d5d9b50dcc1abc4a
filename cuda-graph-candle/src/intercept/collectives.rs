//! Makes NCCL's calls, and holds those of a step's group until it ends.
//!
//! # Why ranks cannot deadlock over graphs
//!
//! NCCL wants a collective to be captured on every rank or on none. But whether a runner replays,
//! traces or falls back depends on its own memory and cache. So `Stepper` and `Graphed` never capture
//! one. They make the step's own call, between the graphs of the work around it, once in each call
//! of the runner. All that the other ranks see is what eager code would show them.

use std::cell::RefCell;
use std::sync::Mutex;
use std::{mem, ptr, thread};

use super::forward::{Raw, SUCCESS, real};
use crate::sync::lock;
use crate::trace::{Collective, Routine};

pub(super) const INVALID_USAGE: u32 = 5;
const IN_PROGRESS: u32 = 7;

/// A group that has begun in a step. NCCL is not told of it yet, or it would take in the earlier
/// calls of a trace that is launched in the meantime.
#[derive(Default)]
struct Group {
    depth: usize,
    calls: Vec<Collective>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

/// The communicators that were aborted while a trace had their calls.
static ABORTED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// `None` on a thread that is exiting.
fn with_group<R>(work: impl FnOnce(&mut Group) -> Option<R>) -> Option<R> {
    GROUP.try_with(|group| work(&mut group.borrow_mut())).ok()?
}

pub(super) fn is_group_open() -> bool {
    with_group(|group| Some(group.depth > 0)).unwrap_or(false)
}

/// Returns false if NCCL has to keep the group itself.
pub(super) fn begin_group() -> bool {
    with_group(|group| {
        group.depth += 1;
        Some(())
    })
    .is_some()
}

/// Returns false if no group is open.
pub(super) fn join_group(call: Collective) -> bool {
    with_group(|group| (group.depth > 0).then(|| group.calls.push(call))).is_some()
}

/// The calls that are due now, if a group was open.
pub(super) fn end_group() -> Option<Vec<Collective>> {
    with_group(|group| {
        group.depth = group.depth.checked_sub(1)?;
        Some(match group.depth {
            0 => mem::take(&mut group.calls),
            _ => Vec::new(),
        })
    })
}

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
pub(super) unsafe fn make(call: &Collective) -> u32 {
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
