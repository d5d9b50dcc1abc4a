//! The device as the adapter uses it: raw calls, what runners share, and a checked view of a tensor.
#![allow(unsafe_code)]

pub(crate) mod blas;
pub(crate) mod gpu;
pub(crate) mod helpers;
pub(crate) mod kernels;
pub(crate) mod raw;
pub(crate) mod readback;
pub(crate) mod tensor;

use std::sync::Arc;

use cuda_graph::cudarc::driver::CudaContext;

/// Runs `release` later, with its context current. It may wait for the device.
pub(crate) fn when_no_capture_is_open(
    context: &Arc<CudaContext>,
    release: impl FnOnce() -> cuda_graph::Result<()> + Send + 'static,
) {
    struct ReleaseOnDrop<F: FnOnce() -> cuda_graph::Result<()>>(Arc<CudaContext>, Option<F>);

    impl<F: FnOnce() -> cuda_graph::Result<()>> Drop for ReleaseOnDrop<F> {
        fn drop(&mut self) {
            if let Some(release) = self.1.take() {
                raw::warn(raw::InContext::enter(&self.0).and_then(|_entered| release()));
            }
        }
    }

    cuda_graph::release_later(ReleaseOnDrop(context.clone(), Some(release)));
}
