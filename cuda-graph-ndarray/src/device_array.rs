//! Arrays that stay on a backend between runs.

use std::fmt;
use std::marker::PhantomData;

use cuda_graph::Buffer;
use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::host::{HostArray, ensure_room};
use ndarray::{Array, ArrayRef, Dimension, IntoDimension};

use crate::backend::Backend;
use crate::element::Element;
use crate::error::{Error, Result, too_large};
use crate::gpu::DeviceBytes;
use crate::trace::checked_len;

/// An array in a backend's memory, in row-major order.
///
/// Passing it from one run to the next, of the same pipeline or another, transfers nothing. On the
/// CPU backend it is host memory, so the same code works there.
pub struct DeviceArray<T, D> {
    pub(crate) resident: Resident,
    types: PhantomData<(T, D)>,
}

/// A device array without its static type.
pub(crate) struct Resident {
    pub(crate) shape: Vec<usize>,
    pub(crate) storage: Storage,
}

pub(crate) enum Storage {
    Cpu(HostArray),
    Gpu(DeviceBytes),
}

impl<T: Element, D: Dimension> DeviceArray<T, D> {
    /// Copies a host array of any layout to `backend`.
    ///
    /// # Errors
    ///
    /// If it does not fit in the device's memory.
    pub fn from_array(backend: &Backend, array: &ArrayRef<T, D>) -> Result<Self> {
        let bytes = len_of(array.shape())? * T::KIND.bytes();
        let storage = match backend.as_gpu() {
            Some(gpu) => Storage::Gpu(DeviceBytes::new(
                gpu,
                gpu.upload(&gpu.stream, &*T::reader(array.view()), bytes)?,
            )?),
            None => {
                ensure_room(T::KIND, array.shape()).map_err(too_large)?;
                Storage::Cpu(T::reader(array.view()).to_host())
            }
        };
        Ok(Self::new(Resident {
            shape: array.shape().to_vec(),
            storage,
        }))
    }

    /// An array of zeros, or of `false`.
    ///
    /// # Errors
    ///
    /// If it does not fit in the device's memory.
    pub fn zeros(backend: &Backend, shape: impl IntoDimension<Dim = D>) -> Result<Self> {
        Resident::zeros(backend, T::KIND, shape.into_dimension().slice()).map(Self::new)
    }

    /// Views `buffer` as an array in row-major order, without a copy.
    ///
    /// # Errors
    ///
    /// On the CPU backend, or if `shape` has another number of elements than `buffer`.
    pub fn from_buffer(
        backend: &Backend,
        buffer: Buffer<T::Stored>,
        shape: impl IntoDimension<Dim = D>,
    ) -> Result<Self> {
        let gpu = backend.as_gpu().ok_or(Error::NotOnGpu)?;
        let shape = shape.into_dimension().slice().to_vec();
        if len_of(&shape)? != buffer.len() {
            return Err(Error::BufferLength {
                len: buffer.len(),
                shape,
            });
        }
        Ok(Self::new(Resident {
            shape,
            storage: Storage::Gpu(DeviceBytes::new(gpu, buffer.cast()?)?),
        }))
    }

    /// The array's memory, for your own kernels and graphs. It is shared, not copied, and the core
    /// orders work on it with the pipelines' runs.
    ///
    /// # Errors
    ///
    /// On the CPU backend.
    pub fn buffer(&self) -> Result<Buffer<T::Stored>> {
        match &self.resident.storage {
            Storage::Gpu(bytes) => Ok(bytes.buffer.cast()?),
            Storage::Cpu(_) => Err(Error::NotOnGpu),
        }
    }

    /// Copies the array to the host, once the runs that write it have ended.
    ///
    /// # Errors
    ///
    /// If the device reports a failure, or the host has no memory for the copy.
    pub fn to_array(&self) -> Result<Array<T, D>> {
        ensure_room(T::KIND, self.shape()).map_err(too_large)?;
        let array = match &self.resident.storage {
            Storage::Gpu(bytes) => bytes.download(T::KIND, self.shape())?,
            Storage::Cpu(array) => array.clone(),
        };
        Ok(T::typed(array))
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.resident.shape
    }

    pub(crate) fn new(resident: Resident) -> Self {
        Self {
            resident,
            types: PhantomData,
        }
    }
}

impl Resident {
    pub(crate) fn zeros(backend: &Backend, kind: Kind, shape: &[usize]) -> Result<Self> {
        let bytes = len_of(shape)? * kind.bytes();
        let storage = match backend.as_gpu() {
            Some(gpu) => Storage::Gpu(DeviceBytes::new(gpu, Buffer::zeros(&gpu.stream, bytes)?)?),
            None => {
                ensure_room(kind, shape).map_err(too_large)?;
                Storage::Cpu(HostArray::zeros(kind, shape))
            }
        };
        Ok(Self {
            shape: shape.to_vec(),
            storage,
        })
    }
}

fn len_of(shape: &[usize]) -> Result<usize> {
    checked_len(shape).map_err(|_| Error::TooLarge {
        shape: shape.to_vec(),
    })
}

impl<T: Element, D: Dimension> fmt::Debug for DeviceArray<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "DeviceArray<{}>{:?}",
            std::any::type_name::<T>(),
            self.shape()
        )
    }
}
