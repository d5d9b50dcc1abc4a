//! Frees and destructions, which wait for the steps and graphs that need their object.

use std::sync::Arc;

use cuda_graph::cudarc::driver::CudaContext;

use super::process::{self, TABLE};
use super::{neighbours, recorder};
use crate::device::raw::{Event, InContext, Stream};
use crate::memory::pins::{Freed, Resource};
use crate::memory::registry::Held;

/// An event after the work that has run on `stream`. While that is captured there is none, and the
/// step's watch stands in for it.
fn work_so_far(stream: Stream, context: &Arc<CudaContext>) -> Option<Arc<Event>> {
    let mut event = None;
    let recorded = InContext::enter(context).and_then(|_entered| {
        let mut result = Ok(());
        neighbours::call_beside(stream, |stream| {
            if !stream.is_capturing() {
                result = (Event::after(stream, context).map(|new| event = Some(Arc::new(new))))
                    .or_else(|_| stream.synchronize());
            }
            0
        });
        result
    });
    if let Err(error) = recorded {
        tracing::warn!(%error, "a freed tensor's last use is unknown");
    }
    event
}

/// Returns false if the memory is the driver's and nothing needs it, so that the caller frees it.
///
/// # Safety
///
/// The caller must own `address`, and `stream` must be alive and follow the caller's use of it.
pub(super) unsafe fn free_memory(address: u64, stream: Stream) -> bool {
    let freed =
        recorder::free(address).unwrap_or_else(|| TABLE.free(Resource::Memory(address), None));
    match freed {
        Freed {
            block: None,
            pin: None,
        } => return false,
        // Its only users are the step's own ops, and the block's next user will follow them.
        Freed {
            block: Some((_, true)),
            ..
        } => {}
        Freed {
            block: Some((block, false)),
            pin: None,
        } => {
            work_so_far(stream, block.chunk.context())
                .into_iter()
                .for_each(|event| block.used_until(event));
        }
        Freed {
            block,
            pin: Some(pin),
        } => {
            if neighbours::count() > usize::from(recorder::is_active()) {
                neighbours::excuse(&pin, recorder::watch());
            }
            // A step that was excused may have launched work on it, which this also follows.
            let last_uses = work_so_far(stream, &pin.context.1).into_iter();
            let turns = (!process::is_caught_up()).then(process::last_turns);
            let mut release = pin.release();
            last_uses
                .chain(turns.into_iter().flatten())
                .for_each(|event| release.follow(&event));
            let what = block.map_or(Held::Memory(address), |(block, _)| Held::Block(block));
            // SAFETY: by the caller's contract.
            unsafe { release.hold(&pin.context, what) };
        }
    }
    true
}

/// Returns false if nothing needs `resource`, so that the caller destroys it.
pub(super) fn hold_back(
    resource: Resource,
    destroy: impl FnOnce() -> u32 + Send + 'static,
) -> bool {
    let Some(pin) = TABLE.free(resource, None).pin else {
        return false;
    };
    let destroy = move || {
        let status = destroy();
        tracing::debug!(?resource, status, "released");
    };
    // SAFETY: it is not memory.
    unsafe {
        pin.release()
            .hold(&pin.context, Held::Handle(Box::new(destroy)))
    };
    true
}
