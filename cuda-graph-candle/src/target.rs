//! The device that a runner works on.
#![allow(unsafe_code)]

use candle_core::{Device, Tensor};

use crate::{Error, Result};

/// A device to run on. Any `&Device` converts to one.
///
/// That is all that `Device::new_cuda` needs, since each thread has a stream of its own there. A
/// device from `Device::new_cuda_with_stream` needs [`exclusive`](Self::exclusive).
#[derive(Clone, Debug)]
pub struct Target {
    pub(crate) device: Device,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) is_exclusive: bool,
}

impl Target {
    /// A device whose threads share one stream.
    ///
    /// # Safety
    ///
    /// While a runner made from this is in a call, no other thread may use the device or drop its
    /// tensors. That work would be recorded instead of run. Tensors that a step makes are not
    /// covered by cudarc's event tracking, so they must be used on the device's own stream only.
    pub unsafe fn exclusive(device: &Device) -> Self {
        Self {
            device: device.clone(),
            is_exclusive: true,
        }
    }

    pub(crate) fn check(&self, tensor: &Tensor, what: impl FnOnce() -> String) -> Result<()> {
        if tensor.device().same_device(&self.device) {
            return Ok(());
        }
        Err(Error::WrongDevice { what: what() })
    }
}

impl From<&Device> for Target {
    fn from(device: &Device) -> Self {
        Self {
            device: device.clone(),
            is_exclusive: false,
        }
    }
}

/// The device memory that a runner holds for its graphs, in bytes. Weights are not part of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// All that it holds. This is what a budget limits.
    pub reserved: usize,
    /// The part of that for the steps' temporaries, which its graphs share.
    pub arena: usize,
    /// The most that temporaries have needed at one time.
    pub peak_live: usize,
    /// The largest of the chunks in which the arena has grown.
    pub largest_chunk: usize,
}
