//! cuDNN's convolution, as one kernel. A descriptor is a number of elements.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::Kind;
use crate::streams::PER_THREAD_STREAM;

/// Stands for the uninitialised padding in the real kernels' arguments.
static PADDING: AtomicU64 = AtomicU64::new(0);

infallible_entry_points! {
    fn cudnnGetStream(_, _: u64, stream: &mut u64) { *stream = PER_THREAD_STREAM }
    fn cudnnGetTensorNdDescriptor(
        _, form: u64, _: i32, _: usize, count: &mut i32, size: &mut i32, stride: &mut i32,
    ) {
        (*count, *size, *stride) = (1, form as i32, 1);
    }
    fn cudnnGetFilterNdDescriptor(_, form: u64, _: i32, _: usize, _: usize, count: &mut i32, size: &mut i32) {
        (*count, *size) = (1, form as i32);
    }
    fn cudnnGetConvolutionNdDescriptor(_) {}
    fn cudnnGetConvolutionGroupCount(_) {}
    fn cudnnGetConvolutionMathType(_) {}
    fn cudnnConvolutionForward(
        driver, handle: u64, _: usize, _: u64, x: u64, _: u64, filter: u64, _: u64, _: i32, _: u64,
        _: usize, _: usize, _: u64, y: u64,
    ) {
        driver.objects.check(handle, Kind::DnnHandle);
        let padding = PADDING.fetch_add(1, Ordering::Relaxed);
        driver.launch_own(PER_THREAD_STREAM, c"convolve", [1; 3], &[x, filter, y, padding]);
    }
}
