//! Frees and destructions, which wait for the steps and graphs that need their object.

use std::sync::Arc;

use cuda_graph::cudarc::driver::CudaContext;

use super::process::{self, TABLE};
use super::stop::Stop;
use super::{neighbours, recorder};
use crate::device::gpu::Gpu;
use crate::device::raw::{self, Event, InContext, Stream};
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
            let context = raw::id_of(&pin.context.1);
            let turns = (!process::is_caught_up()).then(|| process::last_turns(context));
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

/// The device of some memory, if it has a runner and another context is current. `context` is the
/// memory's, if that has left the table.
pub(super) fn other_gpu(address: u64, context: Option<usize>) -> Option<Arc<Gpu>> {
    if process::has_one_context() {
        return None;
    }
    let context = (context.or_else(|| TABLE.context_of(Resource::Memory(address))))
        .filter(|&context| context != raw::current_context())?;
    process::gpus_in(context).into_iter().next()
}

/// Calls `free` with `stream`, or with a better one if the memory is of an [`other_gpu`].
///
/// cudarc frees without binding its context, so the thread's stream is then the wrong device's, and
/// the free would overtake the runner's launches. Yet that stream may have a copy from the memory.
/// A side stream follows both, so that neither device's work waits for the other's.
pub(super) fn free_on(stream: Stream, owner: Option<&Gpu>, free: impl Fn(Stream) -> u32) -> u32 {
    let on_side_stream = |gpu: &Gpu| -> cuda_graph::Result<u32> {
        let here = Event::after(stream, gpu.context())?;
        let there = work_so_far(stream, gpu.context());
        let _entered = InContext::enter(gpu.context())?;
        let side = gpu.frees.0;
        side.wait(&here)?;
        side.wait(there.as_ref().unwrap_or(&gpu.last_turn))?;
        Ok(free(side))
    };
    match owner.filter(|_| stream == Stream::PER_THREAD && !stream.is_capturing()) {
        Some(gpu) => on_side_stream(gpu).unwrap_or_else(|error| {
            tracing::warn!(%error, "a freed tensor's last use is unknown");
            free(stream)
        }),
        None => neighbours::call_beside(stream, free),
    }
}

/// Makes this thread's stream in the `source` context follow a copy that another device's `stream` makes
/// from it. Otherwise a runner could reuse the memory, once it is dropped, before the copy has run.
pub(super) fn follow_copy_from(source: usize, stream: Stream) -> cuda_graph::Result<()> {
    let is_other = source != raw::current_context() && !stream.is_capturing();
    let Some(gpu) = process::gpus_in(source).pop().filter(|_| is_other) else {
        return Ok(());
    };
    let copied = Event::after(stream, gpu.context())?;
    let _entered = InContext::enter(gpu.context())?;
    // A step that is open there would not let its stream wait.
    match gpu.raw_stream().is_capturing() {
        true => raw::in_relaxed_mode(|| copied.synchronize()),
        false => gpu.raw_stream().wait(&copied),
    }
}

/// Makes a handle's context current. cudarc does not, and a destruction waits for the context.
///
/// # Safety
///
/// The handle must be alive.
pub(super) unsafe fn enter_context_of(handle: usize) -> Option<InContext> {
    let context = TABLE.context_of(Resource::Library(handle));
    let context = context.filter(|&context| context != 0 && !process::has_one_context())?;
    // SAFETY: a handle does not outlive its context.
    unsafe { InContext::enter_by_id(context) }.ok()
}

/// Returns false if nothing needs `resource`, so that the caller destroys it.
pub(super) fn hold_back(
    resource: Resource,
    destroy: impl FnOnce() -> u32 + Send + 'static,
) -> bool {
    let Some(pin) = TABLE.free(resource, None).pin else {
        // A step holds back only what is in its context, but its capture forbids any destruction.
        if !process::has_one_context() {
            recorder::stop(Stop::OtherStream);
        }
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
