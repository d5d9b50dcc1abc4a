//! Records candle's elementwise kernels in smaller blocks.
//!
//! candle launches them in blocks of 1,024 threads, so a small tensor occupies few of the
//! multiprocessors. Eagerly the host hides that, but a replay is bound by the kernels. The same
//! threads in more blocks give the same bits, provided that the module's PTX is [flat](crate::flat).

use std::ffi::c_void;
use std::sync::{Mutex, OnceLock};

use candle_core::cuda::kernels::{self, Module};

use super::{lock, raw};
use crate::flat::is_flat;

const CANDLE_THREADS: u32 = 1024;
const THREADS: u32 = 256;
const MAX_BLOCKS: u32 = i32::MAX as u32;

static ELEMENTWISE: [Module; 8] = [
    kernels::AFFINE,
    kernels::BINARY,
    kernels::CAST,
    kernels::CONV,
    kernels::FILL,
    kernels::INDEXING,
    kernels::TERNARY,
    kernels::UNARY,
];
static IS_FLAT: [OnceLock<bool>; 8] = [const { OnceLock::new() }; 8];

/// Each loaded copy of those modules: its handle, and which one it is.
static LOADED: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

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
    if let Some(which) = ELEMENTWISE.iter().position(is_image) {
        lock(&LOADED).push((module.addr(), which));
    }
}

/// Comes before the unload, after which the handle may stand for another module.
pub(super) fn note_unload(module: *mut c_void) {
    lock(&LOADED).retain(|&(handle, _)| handle != module.addr());
}

/// Another number of blocks and of threads for a one-dimensional launch, if it can have them.
///
/// # Safety
///
/// `function` must be a kernel that can be launched.
pub(super) unsafe fn shape(function: *mut c_void, blocks: u32, threads: u32) -> Option<[u32; 2]> {
    let blocks = (blocks.checked_mul(CANDLE_THREADS / THREADS))
        .filter(|&blocks| threads == CANDLE_THREADS && blocks <= MAX_BLOCKS)?;
    // SAFETY: by the caller's contract.
    let module = unsafe { raw::module_of(function) }?;
    let (_, which) = *lock(&LOADED).iter().find(|known| known.0 == module)?;
    let is_flat = IS_FLAT[which].get_or_init(|| is_flat(ELEMENTWISE[which].ptx()));
    is_flat.then_some([blocks, THREADS])
}
