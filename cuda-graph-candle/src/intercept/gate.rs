//! Keeps a context's captures apart from the calls that the driver does not allow beside one:
//! context-wide waits, which end every capture, and work on the default stream.
//!
//! The two sides take turns, so that neither can starve the other. Contexts never wait for each
//! other: a wait on one may be behind a collective that needs the next step of another.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use cuda_graph::cudarc::driver::CudaContext;

use crate::device::raw;
use crate::sync::lock;

/// A step may itself be waiting for the thread that waits for it.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// A call with no current context may be for any, since the runtime then chooses one.
fn may_be_same(one: usize, other: usize) -> bool {
    one == other || one == 0 || other == 0
}

/// The context of each thing that is counted.
struct Tally(Vec<usize>);

impl Tally {
    fn of(&self, context: usize) -> usize {
        let counts = |other: &&usize| may_be_same(context, **other);
        self.0.iter().filter(counts).count()
    }

    fn add(&mut self, context: usize) {
        self.0.push(context);
    }

    fn remove(&mut self, context: usize) {
        if let Some(at) = self.0.iter().position(|&other| other == context) {
            self.0.swap_remove(at);
        }
    }
}

struct Counts {
    captures: Tally,
    /// Captures that wait for the calls in progress, and go before any new one.
    queued: Tally,
    calls: Tally,
}

static COUNTS: Mutex<Counts> = Mutex::new(Counts {
    captures: Tally(Vec::new()),
    queued: Tally(Vec::new()),
    calls: Tally(Vec::new()),
});
static CHANGED: Condvar = Condvar::new();

thread_local! {
    /// The context of this thread's capture. Ending one releases values, which can come here before
    /// the capture has left the count.
    static OWN_CAPTURE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Makes the call when no capture of the current context is open. `None` if one stays open, which
/// the call would spoil.
pub(super) fn between_captures<R>(call: impl FnOnce() -> R) -> Option<R> {
    before_new_captures(|_| {
        let context = raw::current_context();
        let has_own = (OWN_CAPTURE.get()).is_some_and(|own| may_be_same(own, context));
        let waited = CHANGED.wait_timeout_while(lock(&COUNTS), PATIENCE, |counts| {
            counts.captures.of(context) > usize::from(has_own)
        });
        let has_timed_out = waited.unwrap_or_else(PoisonError::into_inner).1.timed_out();
        (!has_timed_out).then(call)
    })
}

/// No capture of the current context starts during the call, which is told whether one is open.
pub(super) fn before_new_captures<R>(call: impl FnOnce(bool) -> R) -> R {
    let context = raw::current_context();
    let waited = CHANGED.wait_timeout_while(lock(&COUNTS), PATIENCE, |counts| {
        counts.queued.of(context) > 0
    });
    let (mut counts, _) = waited.unwrap_or_else(PoisonError::into_inner);
    counts.calls.add(context);
    let is_capture_open = counts.captures.of(context) > 0;
    drop(counts);
    let result = call(is_capture_open);
    lock(&COUNTS).calls.remove(context);
    CHANGED.notify_all();
    result
}

/// Stands for one open capture in a context.
pub(super) struct Capturing(usize);

impl Capturing {
    /// Returns once no such call is in progress there.
    pub(super) fn enter(context: &CudaContext) -> Self {
        let (context, mut counts) = (raw::id_of(context), lock(&COUNTS));
        if counts.calls.of(context) > 0 {
            counts.queued.add(context);
            let waited = CHANGED.wait_while(counts, |counts| counts.calls.of(context) > 0);
            counts = waited.unwrap_or_else(PoisonError::into_inner);
            counts.queued.remove(context);
            CHANGED.notify_all();
        }
        counts.captures.add(context);
        OWN_CAPTURE.set(Some(context));
        Self(context)
    }
}

impl Drop for Capturing {
    fn drop(&mut self) {
        OWN_CAPTURE.set(None);
        let mut counts = lock(&COUNTS);
        counts.captures.remove(self.0);
        if counts.calls.of(self.0) > 0 {
            CHANGED.notify_all();
        }
    }
}
