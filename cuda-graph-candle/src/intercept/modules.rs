//! What is known of the modules that the process has loaded.
//!
//! candle launches its elementwise kernels in blocks of 1,024 threads, so a small tensor occupies few
//! of the multiprocessors. Eagerly the host hides that, but a graph is bound by the kernels. The same
//! threads in more blocks give the same bits, provided that the module's PTX is [flat](is_flat).

use std::ffi::c_void;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use candle_core::cuda::kernels::{self, Module};
use rustc_hash::FxHashMap;

use crate::device::raw;
use crate::sync::lock;
use crate::trace::{Kernel, is_flat};

const CANDLE_THREADS: u32 = 1024;
const THREADS: u32 = 256;
const MAX_BLOCKS: u32 = i32::MAX as u32;

static CANDLES: [Module; 9] = [
    kernels::AFFINE,
    kernels::BINARY,
    kernels::CAST,
    kernels::CONV,
    kernels::FILL,
    kernels::INDEXING,
    kernels::REDUCE,
    kernels::TERNARY,
    kernels::UNARY,
];
static IS_FLAT: [OnceLock<bool>; 9] = [const { OnceLock::new() }; 9];

/// Each loaded copy of those modules: its handle, and which one it is.
static LOADED: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

/// The parameter sizes of the kernels that threads have launched beside a step.
static SIZES: LazyLock<Mutex<FxHashMap<usize, Arc<[usize]>>>> = LazyLock::new(Mutex::default);

/// # Safety
///
/// `image` must be what the driver has just loaded as `module`.
pub(super) unsafe fn note_load(module: *mut c_void, image: *const c_void) {
    let is_image = |known: &Module| {
        let text = known.ptx().bytes().chain([0]);
        // SAFETY: reading stops at the first difference. Up to there the image is PTX, which goes
        // on until a NUL.
        (text.enumerate()).all(|(at, byte)| unsafe { image.cast::<u8>().add(at).read() } == byte)
    };
    if let Some(which) = CANDLES.iter().position(is_image) {
        lock(&LOADED).push((module.addr(), which));
    }
}

/// Comes before the unload, after which the handle may stand for another module.
pub(super) fn note_unload(module: *mut c_void) {
    lock(&LOADED).retain(|&(handle, _)| handle != module.addr());
    lock(&SIZES).clear();
}

/// # Safety
///
/// `function` must be a kernel that can be launched.
pub(super) unsafe fn parameter_sizes(function: *mut c_void) -> Arc<[usize]> {
    // SAFETY: by the caller's contract.
    let ask = || unsafe { raw::parameter_sizes(function) }.into();
    lock(&SIZES)
        .entry(function.addr())
        .or_insert_with(ask)
        .clone()
}

fn which(module: usize) -> Option<usize> {
    lock(&LOADED)
        .iter()
        .find(|known| known.0 == module)
        .map(|known| known.1)
}

/// Whether the names of the module's kernels mean what they do in candle.
pub(super) fn is_candles(module: usize) -> bool {
    which(module).is_some()
}

/// Whether the module's kernels compute the same in blocks of any size.
pub(super) fn can_spread(module: usize) -> bool {
    which(module).is_some_and(|which| *IS_FLAT[which].get_or_init(|| is_flat(CANDLES[which].ptx())))
}

/// Gives a one-dimensional launch of such a module's kernel smaller blocks.
pub(super) fn spread(kernel: &mut Kernel) {
    let ([blocks, 1, 1], [CANDLE_THREADS, 1, 1]) = (kernel.grid, kernel.block) else {
        return;
    };
    let blocks = blocks.checked_mul(CANDLE_THREADS / THREADS);
    if let Some(blocks) = blocks.filter(|&blocks| blocks <= MAX_BLOCKS) {
        (kernel.grid[0], kernel.block[0]) = (blocks, THREADS);
    }
}
