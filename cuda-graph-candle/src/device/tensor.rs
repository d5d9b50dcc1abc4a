//! Where a tensor is in device memory.

use candle_core::cuda::CudaStorageSlice;
use candle_core::{Storage, Tensor};
use cuda_graph::cudarc::driver::DevicePtr;

use crate::trace::Input;
use crate::{Error, Result};

/// Whether each element has an address of its own.
fn has_whole_bytes(tensor: &Tensor) -> bool {
    tensor.dtype().size_in_bytes() > 0
}

/// Finds a tensor, and checks that it lies within its storage. A tensor with elements smaller than
/// a byte is taken to cover its whole storage.
pub(crate) fn locate(tensor: &Tensor) -> Result<Input> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        return Err(Error::WrongDevice {
            what: "a tensor".into(),
        });
    };
    macro_rules! extent {
        ($($variant:ident)*) => {
            match &storage.slice {
                $(CudaStorageSlice::$variant(slice) => (slice.device_ptr(slice.stream()).0, slice.num_bytes()),)*
            }
        };
    }
    let (start, bytes) =
        extent!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0);
    let element = tensor.dtype().size_in_bytes();
    let first = layout.start_offset().saturating_mul(element);
    let steps = (layout.dims().iter().zip(layout.stride()))
        .map(|(dim, stride)| dim.saturating_sub(1).saturating_mul(*stride));
    let span = steps.fold(1, usize::saturating_add).saturating_mul(element);
    let view = match element {
        0 => 0..bytes,
        _ if layout.dims().contains(&0) => 0..0,
        _ => first..first.saturating_add(span),
    };
    if view.end > bytes {
        return Err(Error::Invalid {
            what: "a tensor's storage",
            expected: format!(
                "at least {} bytes, for the shape {:?}",
                view.end,
                layout.dims()
            ),
            found: bytes.to_string(),
        });
    }
    Ok(Input {
        view: start + view.start as u64..start + view.end as u64,
        storage: start..start + bytes as u64,
        strides: layout.stride().into(),
    })
}

/// The address of the first element of a tensor that is to be copied byte by byte.
pub(crate) fn address_of(tensor: &Tensor) -> Result<u64> {
    if !has_whole_bytes(tensor) {
        return Err(Error::Invalid {
            what: "a tensor's elements",
            expected: "whole bytes".into(),
            found: format!("{:?}", tensor.dtype()),
        });
    }
    Ok(locate(tensor)?.view.start)
}
