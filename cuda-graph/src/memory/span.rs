//! A typed range of an allocation: what the three kinds of buffer have in common.

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use super::{Access, Allocation, Memory};
use crate::node::Footprint;
use crate::{Error, Result};

pub(super) struct Span<T> {
    memory: Memory,
    offset: usize,
    pub(super) len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T> Clone for Span<T> {
    fn clone(&self) -> Self {
        Self {
            memory: self.memory.clone(),
            ..*self
        }
    }
}

pub(super) fn layout_error<T>() -> Error {
    Error::Layout {
        element: type_name::<T>(),
    }
}

/// The size of `len` elements, if a slice could have it.
pub(super) fn bytes_of<T>(len: usize) -> Result<usize> {
    let layout = std::alloc::Layout::array::<T>(len).map_err(|_| layout_error::<T>())?;
    Ok(layout.size())
}

impl<T> Span<T> {
    pub(super) fn new(memory: Memory, len: usize) -> Self {
        Self {
            memory,
            offset: 0,
            len,
            element: PhantomData,
        }
    }

    /// The allocation, if this is its only user and starts where it does.
    pub(super) fn sole_allocation(&mut self) -> Result<&mut Allocation> {
        let shared = Error::NotSoleOwner("drop the other handles, guards and graphs that use it");
        match &mut self.memory {
            _ if self.offset != 0 => Err(Error::NotSoleOwner("it starts within its allocation")),
            Memory::Allocated(allocation) => Arc::get_mut(allocation).ok_or(shared),
            _ => Err(shared),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    pub(super) fn access(&self, writes: bool) -> Access {
        Access {
            memory: self.memory.clone(),
            footprint: Footprint::row(self.offset, self.bytes()),
            writes,
            is_atomic: false,
        }
    }

    pub(super) fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let len = self.len;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        if start > end || end > len {
            return Err(Error::OutOfBounds { start, end, len });
        }
        Ok(Self {
            offset: self.offset + start * size_of::<T>(),
            len: end - start,
            ..self.clone()
        })
    }

    pub(super) fn cast<U>(&self) -> Result<Span<U>> {
        let len = self.bytes().checked_div(size_of::<U>());
        let len = len.filter(|len| len * size_of::<U>() == self.bytes());
        let cast = Span {
            memory: self.memory.clone(),
            offset: self.offset,
            len: len.ok_or_else(layout_error::<U>)?,
            element: PhantomData,
        };
        cast.aligned()
    }

    pub(super) fn aligned(self) -> Result<Self> {
        let access = self.access(false);
        let device = access
            .address()
            .map_or(self.offset, |address| address as usize);
        let starts = device | access.host_address().unwrap_or(0);
        if starts.is_multiple_of(align_of::<T>()) {
            Ok(self)
        } else {
            Err(layout_error::<T>())
        }
    }
}

pub(super) fn check_length(expected: usize, found: usize) -> Result<()> {
    if found != expected {
        return Err(Error::Length { expected, found });
    }
    Ok(())
}

/// Gives a type with a `span` field the methods that need nothing else.
macro_rules! span_methods {
    ($name:ident { $($field:ident),* }) => {
        impl<T: bytemuck::Pod> $name<T> {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.span.len
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.span.len == 0
            }

            /// A part of the same memory.
            ///
            /// # Errors
            ///
            /// [`Error::OutOfBounds`](crate::Error::OutOfBounds) if the range does not fit.
            pub fn slice(&self, range: impl std::ops::RangeBounds<usize>) -> crate::Result<Self> {
                let span = self.span.slice(range)?;
                Ok(Self { span, $($field: self.$field.clone()),* })
            }

            /// The same bytes as another element type.
            ///
            /// # Errors
            ///
            /// [`Error::Layout`](crate::Error::Layout) unless the bytes are a whole number of `U`,
            /// and aligned for it.
            pub fn cast<U: bytemuck::Pod>(&self) -> crate::Result<$name<U>> {
                let span = self.span.cast()?;
                Ok($name { span, $($field: self.$field.clone()),* })
            }

            /// Declares a read of every element.
            pub fn reads(&self) -> crate::Access {
                self.span.access(false)
            }

            /// Declares a write, and perhaps a read, of every element.
            pub fn writes(&self) -> crate::Access {
                self.span.access(true)
            }

            /// Declares atomic updates of every element, as [`Kernel::accumulates`] does.
            ///
            /// [`Kernel::accumulates`]: crate::Kernel::accumulates
            pub fn accumulates(&self) -> crate::Access {
                self.writes().accumulating()
            }
        }

        /// Another handle to the same memory.
        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                Self { span: self.span.clone(), $($field: self.$field.clone()),* }
            }
        }

        impl<T> std::fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let element = std::any::type_name::<T>();
                write!(f, "{}<{element}>[{}]", stringify!($name), self.span.len)
            }
        }

        impl<T: bytemuck::Pod> crate::Operand<T> for $name<T> {}

        impl<T> crate::memory::access::Sealed<T> for $name<T> {
            fn access(&self, writes: bool) -> crate::Access {
                self.span.access(writes)
            }

            fn elements(&self) -> usize {
                self.span.len
            }
        }
    };
}

pub(super) use span_methods;

#[cfg(test)]
mod tests {
    use super::*;

    fn ten<T>() -> Span<T> {
        Span::new(Memory::Allocated(Allocation::imaginary(4096, None)), 10)
    }

    #[test]
    fn slices_of_slices_add_up_and_stay_in_bounds() {
        let inner = ten::<f32>().slice(2..8).unwrap().slice(1..=2).unwrap();
        assert_eq!(
            (inner.access(false).address(), inner.len),
            (Some(4096 + 12), 2)
        );
        assert_eq!(ten::<f32>().slice(10..).unwrap().len, 0);
        let error = ten::<f32>().slice(4..11).err().unwrap();
        assert_eq!(
            error.to_string(),
            "the range 4..11 does not fit a buffer of 10 elements"
        );
        assert!(ten::<f32>().slice(..=usize::MAX).is_err());
        assert!(
            ten::<f32>()
                .slice((Bound::Included(5), Bound::Excluded(4)))
                .is_err()
        );
    }

    #[test]
    fn a_cast_needs_whole_aligned_elements() {
        assert_eq!(ten::<u32>().cast::<u64>().unwrap().len, 5);
        assert!(ten::<u32>().slice(..9).unwrap().cast::<u64>().is_err());
        assert!(ten::<u32>().slice(1..9).unwrap().cast::<u64>().is_err());
        assert!(ten::<u32>().cast::<()>().is_err());
        assert!(bytes_of::<u64>(usize::MAX / 8).is_err());
    }
}
