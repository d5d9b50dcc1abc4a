//! Lends a buffer to cudarc, for eager or captured work.
#![allow(unsafe_code)]

use std::cell::{Cell, OnceCell};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};

use super::Access;
use super::declared::{self, StreamMode};
use crate::driver::{ContextId, StreamRef};
use crate::order::{Lane, Opener};
use crate::own::{Activity, Fence};
use crate::{Error, Result};

/// A buffer that is open on a stream.
pub(super) struct Opened {
    access: Access,
    address: u64,
    stream: Arc<CudaStream>,
    lane: Arc<Lane>,
    /// False while the work is being recorded, and so needs no ordering yet.
    is_eager: Cell<bool>,
    /// The per-thread stream would be another stream on another thread.
    same_thread: PhantomData<*const ()>,
}

impl Opened {
    pub(super) fn new(access: Access, home: &Arc<Lane>, stream: &Arc<CudaStream>) -> Result<Self> {
        Activity::allow_driver()?;
        if access.allocation().map(|memory| memory.context) != Some(ContextId::of(stream.context()))
        {
            return Err(Error::ForeignContext);
        }
        let opened = Self {
            address: access.address().unwrap_or_default(),
            access,
            stream: stream.clone(),
            lane: if home.serves(stream) {
                home.clone()
            } else {
                Lane::of(stream)
            },
            is_eager: Cell::new(false),
            same_thread: PhantomData,
        };
        opened.lane.context().bind()?;
        if declared::declare_if_captured(&opened.lane, std::slice::from_ref(&opened.access))?
            == StreamMode::Eager
        {
            opened.order()?;
        }
        Ok(opened)
    }

    /// Makes the stream wait for earlier work on the buffer, and holds off later work.
    fn order(&self) -> Result<()> {
        let Some(allocation) = self.access.allocation() else {
            return Ok(());
        };
        let opener = opener(&self.lane, &self.access);
        let earlier = allocation.usage.open(opener)?;
        (earlier.iter().try_for_each(|mark| mark.precede(&self.lane)))
            .inspect_err(|_| allocation.usage.close(opener, None))?;
        self.is_eager.set(true);
        Ok(())
    }

    /// Puts one driver call on the stream, and closes the buffer.
    pub(super) fn call(self, call: impl FnOnce(StreamRef<'_>, u64) -> Result<()>) -> Result<()> {
        if self.is_eager.get() {
            self.lane.call(|raw| call(raw, self.address))
        } else {
            call(StreamRef::of(&self.stream), self.address)
        }
    }

    /// A capture may have begun or ended since the guard was made. So each use declares the access
    /// to the open capture, or orders it if its work is no longer being captured.
    fn address(&self) -> &u64 {
        declared::declare(&self.access);
        if !self.is_eager.get() && matches!(StreamRef::of(&self.stream).is_capturing(), Ok(false)) {
            // cudarc's traits cannot return an error, and going on would be a race.
            self.order()
                .expect("a guard was used after its capture, while its buffer was busy");
        }
        &self.address
    }

    /// cudarc's safe calls may name any stream. If it is not the guard's, waits keep the order.
    fn pointer_for<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let (address, raw) = (*self.address(), StreamRef::of(stream));
        if *self.stream == *stream || raw.is_captured() {
            return (address, SyncOnDrop::Sync(None));
        }
        declared::note_stray_work();
        let mark = self.lane.mark();
        if let Err(error) = mark.precede_stream(raw).or_else(|_| mark.wait()) {
            tracing::warn!(%error, "a guard's work on another stream could not be ordered");
        }
        (address, SyncOnDrop::sync_stream(stream))
    }
}

fn opener(lane: &Arc<Lane>, access: &Access) -> Opener {
    Opener {
        lane_id: Some(lane.id()),
        writes: access.writes,
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if let Some(allocation) = self.access.allocation().filter(|_| self.is_eager.get()) {
            allocation
                .usage
                .close(opener(&self.lane, &self.access), Some(self.lane.mark()));
        }
    }
}

macro_rules! guard {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// It works wherever cudarc takes a device pointer or a kernel argument. The stream waits
        /// for earlier conflicting work when the guard is made, and later work waits for whatever
        /// is on the stream when it is dropped. Until then, a launch or a guard on another stream
        /// that conflicts with it is refused with [`Error::Busy`].
        ///
        /// Made during a capture, it declares the access and keeps the buffer alive for the graph.
        /// Using such a guard after the capture panics if a new guard would have been refused.
        pub struct $name<T> {
            opened: Opened,
            len: usize,
            alias: OnceCell<CudaSlice<T>>,
        }

        impl<T> $name<T> {
            pub(super) fn new(opened: Opened, len: usize) -> Self {
                Self { opened, len, alias: OnceCell::new() }
            }

            /// The device address of the first element.
            pub fn address(&self) -> u64 {
                *self.opened.address()
            }

            /// The memory as a cudarc slice, for code that takes nothing else.
            ///
            /// # Safety
            ///
            /// The slice must be used on the guard's stream only.
            pub unsafe fn as_cuda_slice(&self) -> &CudaSlice<T> {
                let (stream, address) = (&self.opened.stream, self.address());
                // SAFETY: the guard keeps the memory alive, and leaks the alias when it is dropped.
                self.alias.get_or_init(|| unsafe { stream.upgrade_device_ptr(address, self.len) })
            }
        }

        impl<T> Drop for $name<T> {
            fn drop(&mut self) {
                self.alias.take().map(CudaSlice::leak);
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.opened.access).finish()
            }
        }

        impl<T> DeviceSlice<T> for $name<T> {
            fn len(&self) -> usize {
                self.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.opened.stream
            }
        }

        impl<T> DevicePtr<T> for $name<T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self.opened.pointer_for(stream)
            }
        }

        // SAFETY: the argument is the device address, which lives as long as the borrow.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $name<T>> for LaunchArgs<'a> {
            fn arg(&mut self, guard: &'b $name<T>) -> &mut Self {
                self.arg(guard.opened.address())
            }
        }
    };
}

guard! {
    /// A buffer that is open for reading on a stream.
    ReadGuard
}

guard! {
    /// A buffer that is open for reading and writing on a stream.
    WriteGuard
}

impl<T> WriteGuard<T> {
    /// The memory as a mutable cudarc slice, for code that takes nothing else.
    ///
    /// # Safety
    ///
    /// The slice must be used on the guard's stream only, and not be replaced or swapped.
    pub unsafe fn as_cuda_slice_mut(&mut self) -> &mut CudaSlice<T> {
        // SAFETY: by the caller's contract.
        unsafe { self.as_cuda_slice() };
        self.alias.get_mut().expect("the alias has just been made")
    }
}

impl<T> DevicePtrMut<T> for WriteGuard<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.opened.pointer_for(stream)
    }
}

// SAFETY: as for the shared borrow.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut WriteGuard<T>> for LaunchArgs<'a> {
    fn arg(&mut self, guard: &'b mut WriteGuard<T>) -> &mut Self {
        self.arg(guard.opened.address())
    }
}
