//! Moves whole arrays to and from the device, outside any graph.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use cuda_graph::{Buffer, PinnedBuffer};
use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::host::{HostArray, HostRead};
use cudarc::driver::CudaStream;

use super::{Gpu, lock};
use crate::error::Result;

/// Pinning is slow, so a staging buffer up to this size is kept for the next transfer.
const KEPT_STAGING_BYTES: usize = 64 << 20;

/// The memory of a device array.
pub(crate) struct DeviceBytes {
    gpu: Arc<Gpu>,
    pub(crate) buffer: Buffer<u8>,
    pub(super) addresses: Range<u64>,
    /// Lets a pipeline tell whether the array still exists.
    pub(super) alive: Arc<()>,
}

impl DeviceBytes {
    pub(crate) fn new(gpu: &Arc<Gpu>, buffer: Buffer<u8>) -> Result<Self> {
        let start = buffer.read(&gpu.stream)?.address();
        Ok(Self {
            gpu: Arc::clone(gpu),
            addresses: start..start + buffer.len() as u64,
            buffer,
            alive: Arc::default(),
        })
    }

    pub(crate) fn download(&self, kind: Kind, shape: &[usize]) -> Result<HostArray> {
        if self.buffer.is_empty() {
            return Ok(HostArray::zeros(kind, shape));
        }
        let stream = &self.gpu.stream;
        self.gpu.with_staging(stream, self.buffer.len(), |staging| {
            stream.memcpy_dtod(&self.buffer.read(stream)?, &mut staging.write(stream)?)?;
            let guard = staging.host()?;
            // SAFETY: the host copies the slice, and no device work is given it.
            let bytes = unsafe { guard.as_slice() };
            Ok(HostArray::unpacked(kind, shape, bytes))
        })
    }
}

impl Gpu {
    pub(crate) fn upload(
        &self,
        stream: &Arc<CudaStream>,
        array: &dyn HostRead,
        bytes: usize,
    ) -> Result<Buffer<u8>> {
        let buffer = Buffer::zeros(stream, bytes)?;
        if bytes > 0 {
            self.with_staging(stream, bytes, |staging| {
                let mut guard = staging.host_mut()?;
                // SAFETY: the host fills the slice, and no device work is given it.
                array.pack(unsafe { guard.as_mut_slice() });
                drop(guard);
                Ok(stream.memcpy_dtod(&staging.read(stream)?, &mut buffer.write(stream)?)?)
            })?;
        }
        Ok(buffer)
    }

    fn with_staging<R>(
        &self,
        stream: &Arc<CudaStream>,
        bytes: usize,
        transfer: impl FnOnce(&PinnedBuffer<u8>) -> Result<R>,
    ) -> Result<R> {
        if bytes > KEPT_STAGING_BYTES {
            return transfer(&PinnedBuffer::zeros(stream, bytes)?);
        }
        // Allocating or dropping a buffer can run a user's destructor, so neither is under the lock.
        let kept = lock(&self.staging).take();
        let staging = match kept.filter(|staging| staging.len() >= bytes) {
            Some(staging) => staging,
            None => PinnedBuffer::zeros(stream, bytes.next_power_of_two())?,
        };
        let result = transfer(&staging.slice(..bytes)?);
        let _other = lock(&self.staging).replace(staging);
        result
    }
}
