//! Pinned and device memory for the host arrays of a run.

use std::ops::Range;
use std::sync::Arc;

use cuda_graph::{Buffer, PinnedBuffer};
use cuda_graph_compiler::plan::ALIGNMENT;
use cudarc::driver::CudaStream;

use crate::error::Result;

/// The host arrays of one direction, packed side by side.
#[derive(Default)]
pub(super) struct Mailbox {
    memory: Option<(PinnedBuffer<u8>, Buffer<u8>)>,
    /// The index of each input or output, with its bytes.
    pub(super) contents: Vec<(usize, Range<usize>)>,
}

impl Mailbox {
    /// Makes room for `arrays`, each an index with a size in bytes.
    pub(super) fn arrange(
        &mut self,
        stream: &Arc<CudaStream>,
        arrays: &[(usize, usize)],
    ) -> Result<()> {
        self.contents.clear();
        for &(index, bytes) in arrays {
            let start = self.len().next_multiple_of(ALIGNMENT);
            self.contents.push((index, start..start + bytes));
        }
        let len = self.len();
        self.memory
            .take_if(|(_, device)| !is_right_size(device.len(), len));
        if self.memory.is_none() && !arrays.is_empty() {
            let device = Buffer::zeros(stream, len)?;
            self.memory = Some((PinnedBuffer::zeros(stream, len)?, device));
        }
        Ok(())
    }

    fn len(&self) -> usize {
        self.contents.last().map_or(0, |(_, range)| range.end)
    }

    /// The bytes to copy, on the host and on the device, unless there are none.
    pub(super) fn in_use(&self) -> Result<Option<(PinnedBuffer<u8>, Buffer<u8>)>> {
        match (&self.memory, self.len()) {
            (None, _) | (_, 0) => Ok(None),
            (Some((pinned, device)), len) => Ok(Some((pinned.slice(..len)?, device.slice(..len)?))),
        }
    }

    pub(super) fn on_device(&self, index: usize) -> Result<Option<Buffer<u8>>> {
        let found = self
            .contents
            .iter()
            .find(|(own, _)| *own == index)
            .zip(self.memory.as_ref());
        Ok(found
            .map(|((_, range), (_, device))| device.slice(range.clone()))
            .transpose()?)
    }
}

/// Whether memory of size `capacity` is enough, and not wasteful.
pub(super) fn is_right_size(capacity: usize, needed: usize) -> bool {
    const SLACK: usize = 1 << 20;
    (needed..=2 * needed + SLACK).contains(&capacity)
}
