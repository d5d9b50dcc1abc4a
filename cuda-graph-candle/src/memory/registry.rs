//! The pin table as it is used on a device, and the releases that it holds back.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::arena::Block;
use super::pins::{self, Resource, WatchId};
use crate::device::gpu::Gpu;
use crate::device::raw::{self, Event, InContext, SideStream, Stream};
use crate::device::when_no_capture_is_open;

/// A context, with a stream to free its memory on.
pub(crate) type Home = Arc<SideStream>;
pub(crate) type Table = pins::Table<Arc<Block>, Home, Release>;
pub(crate) type Pin = pins::Pin<Home, Release>;
pub(crate) type Pins = pins::Pins<Home, Release>;

/// Whether something that a trace has used is gone. Libraries are ignored, since every one is
/// pinned whether it is used or not.
pub(crate) fn any_is_freed(pins: &Pins) -> bool {
    pins.iter()
        .any(|pin| pin.is_freed() && !matches!(pin.resource, Resource::Library(_)))
}

/// When dropped, releases something behind all the work that has used it.
#[derive(Default)]
pub(crate) struct Release {
    last_uses: Vec<Arc<Event>>,
    what: Option<(Home, Held)>,
}

pub(crate) enum Held {
    /// An allocation of the driver's, which its owner has given up.
    Memory(u64),
    Block(Arc<Block>),
    /// Destroys a module, a library's handle, a generator or a communicator.
    Handle(Box<dyn FnOnce() + Send>),
}

impl Release {
    pub(crate) fn follow(&mut self, last_use: &Arc<Event>) {
        if !self
            .last_uses
            .iter()
            .any(|known| Arc::ptr_eq(known, last_use))
        {
            self.last_uses.push(last_use.clone());
        }
    }

    /// # Safety
    ///
    /// Memory must be the caller's to free, once the pin is gone and the noted uses have ended.
    pub(crate) unsafe fn hold(&mut self, home: &Home, what: Held) {
        self.what = Some((home.clone(), what));
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        let last_uses = std::mem::take(&mut self.last_uses);
        match self.what.take() {
            None => {}
            Some((_, Held::Block(block))) => last_uses
                .into_iter()
                .for_each(|event| block.used_until(event)),
            Some((home, Held::Memory(address))) => {
                // SAFETY: graphs kept the pin until they ended, and `last_uses` has all other work.
                raw::warn(unsafe { free(address, &last_uses, &home) })
            }
            Some((home, Held::Handle(destroy))) => when_no_capture_is_open(&home.1, move || {
                let waited = last_uses.iter().try_for_each(|event| event.synchronize());
                destroy();
                waited
            }),
        }
    }
}

/// Frees memory without waiting for other threads' captures to end, since they may keep
/// overlapping.
///
/// # Safety
///
/// The memory must be the caller's to free, behind `last_uses`.
unsafe fn free(address: u64, last_uses: &[Arc<Event>], home: &Home) -> cuda_graph::Result<()> {
    let _entered = InContext::enter(&home.1)?;
    // The thread's own stream gets the memory back soonest.
    let stream = if Stream::PER_THREAD.is_capturing() {
        home.0
    } else {
        Stream::PER_THREAD
    };
    let free = || {
        (last_uses.iter())
            .try_for_each(|event| stream.wait(event).or_else(|_| event.synchronize()))?;
        // SAFETY: by the caller's contract.
        unsafe { stream.free(address) }
    };
    raw::in_relaxed_mode(|| Ok(free())).unwrap_or_else(|_| free())
}

/// Holds back every release in a context until the step has launched what might use it.
pub(crate) struct Watch {
    pub(crate) id: WatchId,
    table: &'static Table,
    last_turn: Arc<Event>,
}

impl Watch {
    pub(crate) fn new(table: &'static Table, gpu: &Gpu) -> Self {
        Self {
            id: table.watch(raw::id_of(gpu.context()), gpu.frees.clone()),
            table,
            last_turn: gpu.last_turn.clone(),
        }
    }

    /// Pins each resource for which `is_used` holds. That is also given the resource's range of
    /// memory.
    pub(crate) fn pin(&self, is_used: impl Fn(Resource, Range<u64>) -> bool) -> Pins {
        self.table.pin(self.id, is_used)
    }

    pub(crate) fn pin_libraries(&self) -> Pins {
        self.pin(|resource, _| matches!(resource, Resource::Library(_)))
    }

    /// Says that all ops so far have been launched.
    pub(crate) fn let_go(&self) {
        self.release(self.table.take_held(self.id));
    }

    fn release(&self, held: Pins) {
        held.iter()
            .for_each(|pin| pin.release().follow(&self.last_turn));
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.release(self.table.unwatch(self.id));
    }
}
