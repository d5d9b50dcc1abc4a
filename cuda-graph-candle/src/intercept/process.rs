//! The process's allocations, devices and runners.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use candle_core::CudaDevice;
use candle_core::cuda::DeviceId;
use cuda_graph::cudarc::driver::DevicePtr;

use super::random;
use crate::device::gpu::Gpu;
use crate::device::raw::{self, Event, InContext, Stream};
use crate::memory::arena::Budget;
use crate::memory::pins::Resource;
use crate::memory::registry::Table;
use crate::sync::lock;
use crate::{Error, Result};

pub(crate) static TABLE: LazyLock<Table> = LazyLock::new(Table::new);

static GPUS: Mutex<Vec<(DeviceId, Weak<Gpu>)>> = Mutex::new(Vec::new());
/// Each runner's budget, with its context.
static BUDGETS: Mutex<Vec<(usize, Weak<Budget>)>> = Mutex::new(Vec::new());
static TURNS: AtomicU64 = AtomicU64::new(0);
static HAS_ONE_CONTEXT: AtomicBool = AtomicBool::new(true);

thread_local! {
    /// How many turns this thread's streams are known to follow.
    static TURNS_FOLLOWED: Cell<u64> = const { Cell::new(0) };
}

/// What all runners on `device` share. It makes the device's context current.
pub(crate) fn gpu_of(device: &CudaDevice) -> Result<Arc<Gpu>> {
    (device.cuda_stream().context().bind_to_thread()).map_err(cuda_graph::Error::from)?;
    let find =
        |gpus: &[(_, Weak<Gpu>)]| gpus.iter().find(|(id, _)| *id == device.id())?.1.upgrade();
    let known = find(&lock(&GPUS));
    if let Some(known) = known {
        return Ok(known);
    }
    // Making one can release users' values, which must not happen under the lock.
    let new = Arc::new(checked_gpu(device)?);
    let mut gpus = lock(&GPUS);
    gpus.retain(|(_, gpu)| gpu.strong_count() > 0);
    let winner = find(&gpus).unwrap_or_else(|| {
        gpus.push((device.id(), Arc::downgrade(&new)));
        new.clone()
    });
    drop(gpus);
    Ok(winner)
}

/// Checks each library's hooks. In a shared library, those of one that the process had loaded
/// before can be passed over.
fn checked_gpu(device: &CudaDevice) -> Result<Gpu> {
    unsafe extern "C" {
        fn curandSetGeneratorOffset(generator: *mut std::ffi::c_void, offset: u64) -> u32;
    }
    cuda_graph::sys::Driver::get().map_err(cuda_graph::Error::from)?;
    let stream = device.cuda_stream();
    if !stream.context().has_async_alloc() {
        return Err(Error::Unsupported("it has no stream-ordered allocator"));
    }
    let probe = device.alloc_zeros::<u8>(1)?;
    // SAFETY: cuRAND refuses a null generator.
    let hears_curand = || unsafe { curandSetGeneratorOffset(ptr::null_mut(), 0) } == random::HOOKED;
    if !TABLE.contains(Resource::Memory(probe.device_ptr(&stream).0)) || !hears_curand() {
        return Err(Error::MissingHooks);
    }
    let gpu = Gpu::new(device, &TURNS)?;
    match TABLE.contains(Resource::Library(gpu.blas.handle().addr())) {
        true => Ok(gpu),
        false => Err(Error::MissingHooks),
    }
}

fn gpus() -> Vec<Arc<Gpu>> {
    lock(&GPUS)
        .iter()
        .filter_map(|(_, gpu)| gpu.upgrade())
        .collect()
}

/// The oldest that is in the current context.
pub(super) fn current_gpu() -> Option<Arc<Gpu>> {
    gpus_in(raw::current_context()).into_iter().next()
}

/// The oldest comes first.
pub(super) fn gpus_in(context: usize) -> Vec<Arc<Gpu>> {
    let mut gpus = gpus();
    gpus.retain(|gpu| raw::id_of(gpu.context()) == context);
    gpus
}

/// Returns the current context, in which a module or a library's handle has just been made.
pub(super) fn note_context() -> usize {
    static FIRST: AtomicUsize = AtomicUsize::new(0);
    let context = raw::current_context();
    let first = FIRST.compare_exchange(0, context, Ordering::Relaxed, Ordering::Relaxed);
    if context != 0 && first.is_err_and(|first| first != context) {
        HAS_ONE_CONTEXT.store(false, Ordering::Relaxed);
    }
    context
}

/// Whether all of candle's devices so far have been in one context. Each makes a cuBLAS handle.
#[inline]
pub(super) fn has_one_context() -> bool {
    HAS_ONE_CONTEXT.load(Ordering::Relaxed)
}

/// Whether any runner has ever had a turn.
#[inline]
pub(super) fn has_had_turns() -> bool {
    TURNS.load(Ordering::Relaxed) > 0
}

#[inline]
pub(super) fn is_caught_up() -> bool {
    TURNS.load(Ordering::Acquire) == TURNS_FOLLOWED.get()
}

/// Makes this thread's work follow all that runners have launched.
///
/// Each thread has its own stream, and candle does not order them. Eagerly the device keeps up with
/// the host, so a result that is handed to another thread is usually ready. A graph is far ahead.
/// The thread has a stream in each context, and each follows only the turns of its own.
pub(crate) fn catch_up() {
    if is_caught_up() {
        return;
    }
    let (turns, mut is_done) = (TURNS.load(Ordering::Acquire), true);
    for gpu in gpus() {
        let follow = |last_turn: &Event| {
            let _entered = InContext::enter(gpu.context())?;
            if Stream::PER_THREAD.is_capturing() {
                return Ok(false);
            }
            Stream::PER_THREAD.wait(last_turn).map(|()| true)
        };
        let followed: cuda_graph::Result<_> = if gpu.is_followed_here() {
            Ok(true)
        } else {
            follow(&gpu.last_turn)
        };
        is_done &= matches!(followed, Ok(true));
        raw::warn(followed.map(drop));
    }
    if is_done {
        TURNS_FOLLOWED.set(turns);
    }
}

/// The budget's context must be current.
pub(crate) fn register_budget(budget: &Arc<Budget>) {
    let mut budgets = lock(&BUDGETS);
    budgets.retain(|(_, budget)| budget.strong_count() > 0);
    budgets.push((raw::current_context(), Arc::downgrade(budget)));
}

/// Frees all memory that the current context's runners hold for temporaries and are not using now.
pub(super) fn give_memory_back(stream: Stream) {
    stream.release_spare_memory();
    cuda_graph::reclaim();
    let current = raw::current_context();
    let budgets: Vec<_> = (lock(&BUDGETS).iter())
        .filter(|(context, _)| *context == current)
        .filter_map(|(_, budget)| budget.upgrade())
        .collect();
    for budget in budgets {
        budget.leases.revoke();
        budget.trim();
    }
    cuda_graph::reclaim();
}

/// The end of the latest turn on each of candle's devices in a context.
pub(super) fn last_turns(context: usize) -> Vec<Arc<Event>> {
    gpus_in(context)
        .iter()
        .map(|gpu| gpu.last_turn.clone())
        .collect()
}
