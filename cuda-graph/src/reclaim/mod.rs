//! Drops what has been queued, at moments when that harms no capture and no launch.

mod anchor;

use crate::context::Context;
use crate::driver::RelaxedMode;
use crate::order::Lane;
use crate::own::{Activity, QUEUE, catch_panic};

pub(crate) use self::anchor::Anchored;

/// Drops the buffers, executables and kept values that nothing uses any more.
///
/// This crate does so by itself whenever you allocate, instantiate, update, wait or drop a handle.
/// Call it when you need the memory back and will do none of those.
///
/// Nothing is dropped while any thread has a capture open, or when called from a host callback. What
/// was dropped during a launch goes at once if that launch's stream is idle, and otherwise shortly
/// after the launch has ended.
pub fn reclaim() {
    if Activity::current() == Activity::Idle {
        anchor::recall_ended();
    }
    drain();
}

/// Drops what has been queued. Unlike [`reclaim`], it costs nothing for launches in flight.
pub(crate) fn drain() {
    // The queue knows of our own captures. Other code's can be seen only on the streams.
    if Activity::current() != Activity::Idle || !QUEUE.is_due() || Lane::is_any_captured() {
        return;
    }
    QUEUE.drain(|batch| {
        let _releasing = Activity::Releasing.enter();
        // Without a driver there is no capture to protect.
        let _relaxed = RelaxedMode::enter().ok();
        let current = Context::current();
        for payload in batch {
            if let Err(message) = catch_panic(|| drop(payload)) {
                tracing::error!(?message, "a kept value panicked when it was dropped");
            }
        }
        // Destructors bind their own contexts, and our caller may have bound one already.
        if let Some(Err(error)) = current.map(|context| context.bind()) {
            tracing::debug!(%error, "the thread's context could not be restored");
        }
    });
}

/// The last field of a public handle: it reclaims what the fields before it have queued.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReclaimOnDrop;

impl Drop for ReclaimOnDrop {
    fn drop(&mut self) {
        drain();
    }
}
