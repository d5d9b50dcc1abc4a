//! Owned, page-locked host memory.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, ptr};

use bytemuck::Pod;
use cudarc::driver::{CudaStream, PinnedHostSlice, ValidAsZeroBits};

use super::guard::Opened;
use super::span::{Span, bytes_of, check_length, span_methods};
use super::{Access, Allocation, Memory, ReadGuard, WriteGuard};
use crate::driver::{ContextId, HostMemory, RelaxedMode};
use crate::order::{Lane, Opener};
use crate::own::{Activity, Fence};
use crate::reclaim::ReclaimOnDrop;
use crate::{Error, Result};

/// Host memory that graphs can copy to and from, and that kernels can address.
///
/// The host reaches it through guards that wait for the device. While one is open, a launch that
/// conflicts with it is refused. Sharing and ordering are as for a [`Buffer`](super::Buffer).
pub struct PinnedBuffer<T> {
    span: Span<T>,
    home: Arc<Lane>,
    reclaim: ReclaimOnDrop,
}

span_methods!(PinnedBuffer { home, reclaim });

impl<T: Pod> PinnedBuffer<T> {
    fn new(allocation: Arc<Allocation>, len: usize, home: Arc<Lane>) -> Result<Self> {
        Ok(Self {
            span: Span::new(Memory::Allocated(allocation), len).aligned()?,
            home,
            reclaim: ReclaimOnDrop,
        })
    }

    /// Allocates `len` zeros in the stream's context.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`] if the size overflows, [`Error::Driver`] if the memory cannot be had, and
    /// [`Error::InCapture`] in a capture.
    pub fn zeros(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        Activity::allow_eager()?;
        crate::reclaim::drain();
        let home = Lane::of(stream);
        home.context().bind()?;
        let memory = HostMemory::zeroed(stream.context(), bytes_of::<T>(len)?)?;
        // SAFETY: `memory` owns what it has just allocated.
        let allocation = unsafe { Allocation::pinned(home.context(), memory.start(), memory) }?;
        Self::new(allocation, len, home)
    }

    /// Allocates a copy of `data` in the stream's context.
    ///
    /// # Errors
    ///
    /// Those of [`zeros`](Self::zeros).
    pub fn from_slice(stream: &Arc<CudaStream>, data: &[T]) -> Result<Self> {
        let buffer = Self::zeros(stream, data.len())?;
        buffer.host_mut()?.copy_from_slice(data)?;
        Ok(buffer)
    }

    /// Takes over a cudarc slice of the stream's context without copying.
    ///
    /// cudarc's `alloc_pinned` gives write-combined memory, which is slow for the host to read.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignContext`] if the slice is another context's, and [`Error::InCapture`] in a
    /// capture. The slice is then released.
    pub fn adopt(stream: &Arc<CudaStream>, mut slice: PinnedHostSlice<T>) -> Result<Self>
    where
        T: ValidAsZeroBits,
    {
        let (home, len) = (Lane::of(stream), slice.len());
        let start = Activity::allow_eager().and_then(|()| {
            if ContextId::of(slice.context()) != home.context().id() {
                return Err(Error::ForeignContext);
            }
            home.context().bind()?;
            // This waits for the work that cudarc has tracked.
            let _relaxed = RelaxedMode::enter()?;
            Ok(slice.as_mut_ptr()?)
        });
        match start {
            Ok(start) => {
                // SAFETY: `slice` owns the memory, and nobody else can reach it any more.
                let allocation =
                    unsafe { Allocation::pinned(home.context(), start.cast(), slice) }?;
                Self::new(allocation, len, home)
            }
            Err(error) => {
                crate::release_later(slice);
                Err(error)
            }
        }
    }

    /// Waits for earlier writes, and opens the buffer for the host to read.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] if a guard that conflicts is open, or a device fault.
    pub fn host(&self) -> Result<HostGuard<T>> {
        HostGuard::open(self.reads(), self.len())
    }

    /// Waits for all earlier use, and opens the buffer for the host to write.
    ///
    /// # Errors
    ///
    /// Those of [`host`](Self::host).
    pub fn host_mut(&self) -> Result<HostGuardMut<T>> {
        HostGuard::open(self.writes(), self.len()).map(HostGuardMut)
    }

    /// Opens the buffer for cudarc work on `stream` that reads it, such as `memcpy_dtod`.
    ///
    /// # Errors
    ///
    /// Those of [`Buffer::read`](crate::Buffer::read).
    pub fn read(&self, stream: &Arc<CudaStream>) -> Result<ReadGuard<T>> {
        Ok(ReadGuard::new(
            Opened::new(self.reads(), &self.home, stream)?,
            self.len(),
        ))
    }

    /// Opens the buffer for cudarc work on `stream` that writes it.
    ///
    /// # Errors
    ///
    /// Those of [`Buffer::read`](crate::Buffer::read).
    pub fn write(&self, stream: &Arc<CudaStream>) -> Result<WriteGuard<T>> {
        Ok(WriteGuard::new(
            Opened::new(self.writes(), &self.home, stream)?,
            self.len(),
        ))
    }
}

/// A [`PinnedBuffer`] that is open for the host to read.
///
/// It lends no plain slice to safe code. cudarc takes any such slice for pageable memory, and would
/// return from a copy of it that is still running.
pub struct HostGuard<T> {
    access: Access,
    elements: *mut [T],
}

impl<T> HostGuard<T> {
    fn opener(access: &Access) -> Opener {
        Opener {
            lane_id: None,
            writes: access.writes,
        }
    }

    fn open(access: Access, len: usize) -> Result<Self> {
        Activity::allow_eager()?;
        let (Some(allocation), Some(start)) = (access.allocation(), access.host_address()) else {
            unreachable!("a pinned buffer has a host address");
        };
        let earlier = allocation.usage.open(Self::opener(&access))?;
        let elements = ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(start), len);
        let guard = Self { access, elements };
        earlier.iter().try_for_each(Fence::wait)?;
        Ok(guard)
    }
}

impl<T> Drop for HostGuard<T> {
    fn drop(&mut self) {
        if let Some(allocation) = self.access.allocation() {
            allocation.usage.close(Self::opener(&self.access), None);
        }
    }
}

impl<T: Copy> HostGuard<T> {
    /// The elements, by value.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = T> + ExactSizeIterator {
        // SAFETY: only the host reads them.
        unsafe { self.as_slice() }.iter().copied()
    }

    /// A copy of the elements.
    pub fn to_vec(&self) -> Vec<T> {
        // SAFETY: only the host reads them.
        unsafe { self.as_slice() }.to_vec()
    }

    /// The elements, in place.
    ///
    /// # Safety
    ///
    /// Work on the device that is given the slice, as by `memcpy_htod`, must end within the borrow.
    pub unsafe fn as_slice(&self) -> &[T] {
        // SAFETY: the memory is alive, aligned and `Pod`. Earlier writers have ended, and later
        // ones are refused while this guard is open.
        unsafe { &*self.elements }
    }
}

impl<T> fmt::Debug for HostGuard<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostGuard").field(&self.access).finish()
    }
}

/// A [`PinnedBuffer`] that is open for the host to read and write.
#[derive(Debug)]
pub struct HostGuardMut<T>(HostGuard<T>);

impl<T> Deref for HostGuardMut<T> {
    type Target = HostGuard<T>;

    fn deref(&self) -> &HostGuard<T> {
        &self.0
    }
}

impl<T: Copy> HostGuardMut<T> {
    /// The elements, to get and set in place.
    pub fn cells(&mut self) -> &[Cell<T>] {
        // SAFETY: cudarc copies no cells.
        Cell::from_mut(unsafe { self.as_mut_slice() }).as_slice_of_cells()
    }

    /// Overwrites the elements with as many others.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] unless `data` is as long as the buffer.
    pub fn copy_from_slice(&mut self, data: &[T]) -> Result<()> {
        check_length(self.0.elements.len(), data.len())?;
        // SAFETY: only the host writes them.
        unsafe { self.as_mut_slice() }.copy_from_slice(data);
        Ok(())
    }

    /// The elements, in place.
    ///
    /// # Safety
    ///
    /// Work on the device that is given the slice, as by `memcpy_dtoh`, must end within the borrow.
    pub unsafe fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: as for reading, and a guard that writes excludes every other user.
        unsafe { &mut *self.0.elements }
    }
}
