//! Owned device memory.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream};

use super::guard::Opened;
use super::span::{Span, bytes_of, check_length, layout_error, span_methods};
use super::{Allocation, Memory, ReadGuard, WriteGuard};
use crate::driver::{StreamRef, is_known_to_driver};
use crate::order::Lane;
use crate::own::{Activity, Deferred};
use crate::reclaim::ReclaimOnDrop;
use crate::{Error, Result};

/// Device memory that lives as long as any handle, graph or launch can reach it.
///
/// Clones and slices share the memory. Launches and eager work on it are ordered for you, on any
/// stream of its context: a read sees every earlier write. That order is kept for the allocation as
/// a whole, so use separate buffers for work that should overlap across streams.
///
/// ```no_run
/// # use cuda_graph::Buffer;
/// let stream = cuda_graph::context(0)?.new_stream()?;
/// let x = Buffer::adopt(stream.clone_htod(&[1.0_f32, 2.0])?)?;
/// stream.memset_zeros(&mut x.slice(1..)?.write(&stream)?)?; // eager cudarc work
/// assert_eq!(x.to_vec()?, [1.0, 0.0]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
pub struct Buffer<T> {
    span: Span<T>,
    home: Arc<Lane>,
    reclaim: ReclaimOnDrop,
}

span_methods!(Buffer { home, reclaim });

/// Why [`Buffer::into_cuda_slice`] failed, with the buffer as it was.
#[derive(thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct IntoSliceError<T> {
    /// The buffer.
    pub buffer: Buffer<T>,
    /// What stood in the way.
    pub reason: Error,
}

impl<T> fmt::Debug for IntoSliceError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IntoSliceError")
            .field("buffer", &self.buffer)
            .field("reason", &self.reason)
            .finish()
    }
}

impl<T> From<IntoSliceError<T>> for Error {
    fn from(error: IntoSliceError<T>) -> Self {
        error.reason
    }
}

impl<T: Pod> Buffer<T> {
    fn new(allocation: Arc<Allocation>, len: usize, home: Arc<Lane>) -> Result<Self> {
        Ok(Self {
            span: Span::new(Memory::Allocated(allocation), len).aligned()?,
            home,
            reclaim: ReclaimOnDrop,
        })
    }

    /// Takes over memory whose pending work is all on `home`.
    ///
    /// # Safety
    ///
    /// `address` must be a device allocation of `len` elements that the caller gives up.
    unsafe fn take_over(address: u64, len: usize, home: Arc<Lane>) -> Result<Self> {
        // SAFETY: by the caller's contract.
        let allocation = unsafe { Allocation::on_device(home.context(), address) };
        allocation.usage.note_write(home.mark());
        Self::new(allocation, len, home)
    }

    fn uninitialised(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        let bytes = bytes_of::<T>(len)?;
        crate::reclaim::drain();
        let home = Lane::of(stream);
        home.context().bind()?;
        if StreamRef::of(stream).is_capturing()? {
            // On the stream this would be an allocation node, which lasts for one launch only.
            return Self::new(Allocation::ready(home.context(), bytes)?, len, home);
        }
        let address = home.call(|raw| raw.allocate(stream.context(), bytes))?;
        // SAFETY: it has just been allocated.
        unsafe { Self::take_over(address, len, home) }
    }

    /// Allocates `len` zeros. Transfers will use `stream`.
    ///
    /// In a capture of `stream` the memory is allocated once and outlives the capture, and the
    /// zeroing is recorded.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`] if the size overflows, and [`Error::Driver`] if the device has no room.
    pub fn zeros(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        Activity::allow_driver()?;
        let buffer = Self::uninitialised(stream, len)?;
        let bytes = buffer.span.bytes();
        let opened = buffer.open(stream, true)?;
        // SAFETY: the guard keeps the range alive and ordered.
        opened.call(|raw, address| unsafe { raw.zero(address, bytes) })?;
        Ok(buffer)
    }

    /// Allocates a copy of `data`. Transfers will use `stream`.
    ///
    /// # Errors
    ///
    /// Those of [`zeros`](Self::zeros), and [`Error::InCapture`] in a capture.
    pub fn from_slice(stream: &Arc<CudaStream>, data: &[T]) -> Result<Self> {
        Activity::allow_eager()?;
        let buffer = Self::uninitialised(stream, data.len())?;
        buffer.copy_from_slice(data)?;
        Ok(buffer)
    }

    /// Takes over a cudarc slice without copying. Transfers will use the slice's stream.
    ///
    /// # Errors
    ///
    /// [`Error::InCapture`] or [`Error::StreamCapturing`] in a capture. The slice is then released.
    pub fn adopt(slice: CudaSlice<T>) -> Result<Self> {
        let home = Lane::of(slice.stream());
        let idle = Activity::allow_eager().and_then(|()| home.context().bind());
        if let Err(error) = idle.and_then(|()| home.call(|raw| raw.require_eager())) {
            crate::release_later(slice);
            return Err(error);
        }
        let len = slice.len();
        // SAFETY: `leak` gives the memory up, once its stream waits for all that cudarc tracked.
        unsafe { Self::take_over(slice.leak(), len, home) }
    }

    /// Wraps `len` elements of device memory that belongs to other code, without copying.
    ///
    /// `owner` is whatever keeps the memory allocated, such as a handle of a C++ library. It is
    /// dropped on one of your threads, after the last handle, graph and launch that can reach the
    /// memory. That thread first waits for eager work on it. Transfers will use `stream`.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`] if the address is misaligned, or the range is unknown to the driver.
    ///
    /// # Safety
    ///
    /// - The range must be memory that the stream's context can read and write, and stay so for as
    ///   long as `owner` lives.
    /// - Earlier work on it must have ended, or be on `stream`.
    /// - Until `owner` is dropped, other code may use the memory only under a guard from
    ///   [`read`](Self::read) or [`write`](Self::write), on that guard's stream. So no other
    ///   `from_raw` may cover any of it: clone or slice this buffer instead.
    pub unsafe fn from_raw(
        stream: &Arc<CudaStream>,
        address: u64,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        // Even after an error, the owner is dropped only where its destructor may call CUDA.
        let _reclaim = ReclaimOnDrop;
        let owner = Deferred::last(owner);
        Activity::allow_eager()?;
        let home = Lane::of(stream);
        home.context().bind()?;
        home.call(|raw| raw.require_eager())?;
        if let Some(last) = (bytes_of::<T>(len)? as u64).checked_sub(1) {
            let last = address.checked_add(last).ok_or_else(layout_error::<T>)?;
            if !(is_known_to_driver(address)? && is_known_to_driver(last)?) {
                return Err(layout_error::<T>());
            }
        }
        // SAFETY: by the caller's contract.
        let allocation = unsafe { Allocation::lent(home.context(), address, owner) };
        allocation.usage.note_write(home.mark());
        Self::new(allocation, len, home)
    }

    /// Gives the memory to a cudarc slice without copying, once all work on it has ended. It is the
    /// reverse of [`adopt`](Self::adopt).
    ///
    /// No other handle, guard, graph or executable may hold the memory. The buffer must start where
    /// its allocation does, and not come from [`from_raw`](Self::from_raw).
    ///
    /// # Errors
    ///
    /// [`Error::NotSoleOwner`] if one of those does not hold. The error hands the buffer back.
    pub fn into_cuda_slice(mut self) -> Result<CudaSlice<T>, IntoSliceError<T>> {
        match self.give_up() {
            Ok(address) => {
                // SAFETY: the memory is idle and nobody else's, and it was allocated as cudarc would.
                Ok(unsafe { self.home.stream().upgrade_device_ptr(address, self.len()) })
            }
            Err(reason) => Err(IntoSliceError {
                buffer: self,
                reason,
            }),
        }
    }

    fn give_up(&mut self) -> Result<u64> {
        Activity::allow_eager()?;
        // cudarc would panic at an error that it has stored, when it makes the slice's events.
        self.home.stream().context().check_err()?;
        self.home.context().bind()?;
        // An executable that was dropped in flight holds the memory until its launch has ended.
        if let Some(allocation) = self.reads().allocation() {
            allocation.wait_for_uses()?;
        }
        crate::reclaim();
        let allocation = self.span.sole_allocation()?;
        allocation.give_up().map(|()| allocation.address)
    }

    fn open(&self, stream: &Arc<CudaStream>, writes: bool) -> Result<Opened> {
        Opened::new(self.span.access(writes), &self.home, stream)
    }

    /// Opens the buffer for cudarc work on `stream` that reads it.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] if a guard that conflicts is open on the host or on another stream, and
    /// [`Error::ForeignContext`] if `stream` is another context's. [`Error::StreamCapturing`] if
    /// the work would have to wait for a stream that is being captured.
    pub fn read(&self, stream: &Arc<CudaStream>) -> Result<ReadGuard<T>> {
        Ok(ReadGuard::new(self.open(stream, false)?, self.len()))
    }

    /// Opens the buffer for cudarc work on `stream` that writes it.
    ///
    /// # Errors
    ///
    /// Those of [`read`](Self::read).
    pub fn write(&self, stream: &Arc<CudaStream>) -> Result<WriteGuard<T>> {
        Ok(WriteGuard::new(self.open(stream, true)?, self.len()))
    }

    /// Opens the buffer for cudarc work on `stream` that only updates it atomically.
    ///
    /// In a capture this declares what [`Kernel::accumulates`](crate::Kernel::accumulates) does.
    /// Otherwise it is [`write`](Self::write).
    ///
    /// # Errors
    ///
    /// Those of [`read`](Self::read).
    pub fn accumulate(&self, stream: &Arc<CudaStream>) -> Result<WriteGuard<T>> {
        let opened = Opened::new(self.accumulates(), &self.home, stream)?;
        Ok(WriteGuard::new(opened, self.len()))
    }

    /// Overwrites the buffer, after earlier launches that use it and before later ones.
    ///
    /// Up to 64 KiB, this does not wait for the device. That makes it the way to pass a time step
    /// or coefficients to a graph: write them into a small buffer before each launch.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] unless `data` is as long as the buffer, [`Error::InCapture`] in a capture,
    /// and those of [`write`](Self::write).
    pub fn copy_from_slice(&self, data: &[T]) -> Result<()> {
        check_length(self.len(), data.len())?;
        Activity::allow_eager()?;
        self.open(self.home.stream(), true)?.call(|raw, address| {
            raw.require_eager()?;
            // SAFETY: the guard keeps the range alive and ordered, and it is as long as `data`.
            unsafe { raw.upload(address, bytemuck::cast_slice(data)) }
        })
    }

    /// Waits for earlier writes, and copies the elements to the host.
    ///
    /// # Errors
    ///
    /// A device fault, [`Error::InCapture`] in a capture, and those of [`read`](Self::read).
    pub fn to_vec(&self) -> Result<Vec<T>> {
        Activity::allow_eager()?;
        let mut data = vec![T::zeroed(); self.len()];
        self.open(self.home.stream(), false)?.call(|raw, address| {
            raw.require_eager()?;
            // SAFETY: the guard keeps the range alive and ordered, and it is as long as `data`.
            unsafe { raw.download(address, bytemuck::cast_slice_mut(&mut data)) }
        })?;
        crate::reclaim::drain();
        Ok(data)
    }
}
