//! Allocations, which buffers, graphs and launches share, and how they are freed.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::context::Context;
use crate::driver::{self, ContextId, StreamRef};
use crate::order::{Mark, Opener, Usage};
use crate::own::{Deferred, Fence, Owner};
use crate::sync::next_serial;
use crate::{Error, Result};

/// It conflicts with every other use, so opening an allocation with it returns them all.
const HOST_WRITER: Opener = Opener {
    lane_id: None,
    writes: true,
};

pub(crate) struct Allocation {
    pub(crate) serial: u64,
    pub(crate) address: u64,
    /// Where the host sees it, if it is pinned. The pointer's provenance is exposed.
    pub(crate) host_address: Option<usize>,
    pub(crate) context: ContextId,
    pub(crate) usage: Arc<Usage<Mark>>,
    backing: Backing,
}

enum Backing {
    /// Device memory that we free.
    Ours(Deferred<DeviceBacking>),
    /// Memory that goes when this does.
    Kept(#[expect(dead_code, reason = "held for its drop")] Owner),
}

impl Allocation {
    /// # Safety
    ///
    /// `address` must be a device allocation of `context` that the caller gives up.
    pub(super) unsafe fn on_device(context: &Arc<Context>, address: u64) -> Arc<Self> {
        let usage = Arc::<Usage<Mark>>::default();
        let backing = DeviceBacking {
            address: Some(address),
            context: context.clone(),
            usage: usage.clone(),
        };
        let backing = Backing::Ours(Deferred::new(backing));
        Self::new(context.id(), address, None, usage, backing)
    }

    /// # Safety
    ///
    /// `address` must be memory that `context` can use for as long as `owner` lives.
    pub(super) unsafe fn lent(
        context: &Context,
        address: u64,
        owner: impl Send + 'static,
    ) -> Arc<Self> {
        let usage = Arc::<Usage<Mark>>::default();
        let backing = Backing::kept(owner, "borrowed buffer", &usage);
        Self::new(context.id(), address, None, usage, backing)
    }

    pub(super) fn wait_for_uses(&self) -> Result<()> {
        let uses = self.usage.open(HOST_WRITER)?;
        self.usage.close(HOST_WRITER, None);
        uses.iter().try_for_each(Mark::wait)
    }

    /// Waits for all work on the memory, and leaves freeing it to the caller.
    pub(super) fn give_up(&mut self) -> Result<()> {
        self.wait_for_uses()?;
        let Backing::Ours(backing) = &mut self.backing else {
            return Err(Error::NotSoleOwner("its memory has another owner"));
        };
        backing.address = None;
        Ok(())
    }

    /// Uninitialised device memory that any stream may use at once. It works during a capture.
    pub(crate) fn ready(context: &Arc<Context>, bytes: usize) -> Result<Arc<Self>> {
        context.bind()?;
        let stream = context.allocation_stream()?;
        let address = stream.allocate(context.cudarc(), bytes)?;
        // SAFETY: it has just been allocated.
        let allocation = unsafe { Self::on_device(context, address) };
        stream.synchronize()?;
        Ok(allocation)
    }

    /// # Safety
    ///
    /// `start` must be pinned memory of `context` that only `backing` owns, and frees on drop.
    pub(super) unsafe fn pinned(
        context: &Context,
        start: *mut u8,
        backing: impl Send + 'static,
    ) -> Result<Arc<Self>> {
        let usage = Arc::<Usage<Mark>>::default();
        let backing = Backing::kept(backing, "pinned buffer", &usage);
        let address = driver::device_address_of(start)?;
        let host_address = Some(start.expose_provenance());
        Ok(Self::new(
            context.id(),
            address,
            host_address,
            usage,
            backing,
        ))
    }

    fn new(
        context: ContextId,
        address: u64,
        host_address: Option<usize>,
        usage: Arc<Usage<Mark>>,
        backing: Backing,
    ) -> Arc<Self> {
        Arc::new(Self {
            serial: next_serial(),
            address,
            host_address,
            context,
            usage,
            backing,
        })
    }

    /// An allocation with no memory behind it, for descriptions that are never lowered.
    #[cfg(test)]
    pub(crate) fn imaginary(address: u64, host_address: Option<usize>) -> Arc<Self> {
        Self::new(
            ContextId::default(),
            address,
            host_address,
            Arc::default(),
            Backing::Kept(Owner::new(())),
        )
    }
}

/// The eager work that may still be using a dying allocation.
fn last_uses(usage: &Usage<Mark>) -> Result<Vec<Mark>> {
    usage.open(HOST_WRITER)
}

/// Frees device memory once the device has passed `uses`.
///
/// # Safety
///
/// The caller must own the allocation, and nothing after `uses` may touch it.
pub(crate) unsafe fn free_after(context: &Context, uses: &[Mark], address: u64) -> Result<()> {
    let behind_uses = || {
        context.bind()?;
        let stream = context.free_stream()?;
        uses.iter()
            .try_for_each(|mark| mark.precede_stream(stream))?;
        Ok(stream)
    };
    // That may have to create a stream and events, and a free must work when memory has run out.
    let stream = behind_uses().or_else(|error: Error| {
        tracing::debug!(%error, "a free has to wait on the host");
        uses.iter().try_for_each(Mark::wait)?;
        context.bind()?;
        let stream = StreamRef::per_thread();
        stream.require_eager().map(|()| stream)
    })?;
    // SAFETY: by the caller's contract, and the stream is ordered after `uses`.
    unsafe { driver::free_on(stream, context.cudarc(), address) }
}

struct DeviceBacking {
    /// `None` once the memory has been given away.
    address: Option<u64>,
    context: Arc<Context>,
    usage: Arc<Usage<Mark>>,
}

impl DeviceBacking {
    fn free(&self) -> Result<()> {
        let Some(address) = self.address else {
            return Ok(());
        };
        // SAFETY: we own the allocation. Launches held it alive, and these are its other uses.
        unsafe { free_after(&self.context, &last_uses(&self.usage)?, address) }
    }
}

impl Drop for DeviceBacking {
    fn drop(&mut self) {
        if let Err(error) = self.free() {
            tracing::warn!(%error, "a buffer could not be freed");
        }
    }
}

impl Backing {
    fn kept(memory: impl Send + 'static, what: &'static str, usage: &Arc<Usage<Mark>>) -> Self {
        Self::Kept(Owner::new(KeptBacking {
            memory: Some(memory),
            what,
            usage: usage.clone(),
        }))
    }
}

/// Memory whose destructor knows of no stream, so the host waits for its last uses.
struct KeptBacking<M> {
    memory: Option<M>,
    what: &'static str,
    usage: Arc<Usage<Mark>>,
}

impl<M> Drop for KeptBacking<M> {
    fn drop(&mut self) {
        let waited = last_uses(&self.usage).and_then(|uses| uses.iter().try_for_each(Mark::wait));
        // After a fault nothing is running any more.
        if let Err(error) = waited
            && !error.is_device_fault()
        {
            tracing::warn!(%error, "a {} may still be in use, and is not freed", self.what);
            std::mem::forget(self.memory.take());
        }
    }
}
