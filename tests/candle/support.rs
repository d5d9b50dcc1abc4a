//! Short ways to make, read and watch tensors.
#![allow(unsafe_code)]

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use cuda_graph::cudarc::driver::{result, sys};
use cuda_graph_candle::{Mode, Report};

/// Too many `f32`s for a slot, so that such a tensor comes from the arena.
pub const LARGE: usize = 1000;
/// A warm-up, two captures and two replays.
pub const CALLS: usize = 5;
pub const MIB: usize = 1 << 20;

pub fn gpu() -> Result<Device> {
    Ok(Device::new_cuda(0)?)
}

pub fn full(value: f32, len: usize, device: &Device) -> candle_core::Result<Tensor> {
    Tensor::from_vec(vec![value; len], len, device)
}

pub fn read(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}

/// The value that all elements share.
pub fn only(tensor: &Tensor) -> Result<f32> {
    let values = read(tensor)?;
    let odd = values.iter().find(|value| **value != values[0]);
    ensure!(
        odd.is_none(),
        "the elements differ: {} and {odd:?}",
        values[0]
    );
    Ok(values[0])
}

#[track_caller]
pub fn assert_replayed(report: &Report) {
    assert!(
        report.last == Some(Mode::Replayed) && report.fallbacks.is_empty(),
        "{report}"
    );
}

#[track_caller]
pub fn assert_fell_back(report: &Report, reason: &str) {
    let is_it =
        matches!(&report.last, Some(Mode::Fallback(last)) if last.to_string().contains(reason));
    assert!(
        is_it,
        "expected {reason:?}, but the last call was {:?}\n{report}",
        report.last
    );
}

/// What this process has allocated through candle and not freed, once the device is idle.
pub fn pool_bytes(device: &Device) -> Result<usize> {
    device.synchronize()?;
    cuda_graph::reclaim();
    device.synchronize()?;
    let mut bytes = 0_u64;
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
    // SAFETY: the device is open, and the attribute is 8 bytes.
    unsafe {
        let pool = result::device::get_default_mem_pool(result::device::get(0)?)?;
        sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut bytes).cast()).result()?;
    }
    Ok(bytes as usize)
}

/// Fails unless the pool gets down to `limit`. The driver releases on a thread of its own.
pub fn pool_shrinks_to(device: &Device, limit: usize) -> Result<()> {
    for _ in 0..2000 {
        if pool_bytes(device)? <= limit {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    anyhow::bail!("{} bytes are allocated, not {limit}", pool_bytes(device)?)
}

/// What is free on the whole device. Only a test that runs alone can rely on it.
pub fn free_bytes(device: &Device) -> Result<usize> {
    let stream = device.as_cuda_device()?.cuda_stream();
    Ok(stream.context().mem_get_info()?.0)
}

/// Fills the device until about `bytes` are free, for as long as the result lives.
pub fn leave_free(bytes: usize, device: &Device) -> Result<Tensor> {
    // The pool gives back what it has spare at a synchronisation.
    pool_bytes(device)?;
    let excess = free_bytes(device)?.checked_sub(bytes);
    let ballast = Tensor::zeros(excess.context("the device is too full")?, DType::U8, device)?;
    device.synchronize()?;
    let free = free_bytes(device)?;
    ensure!(
        free.abs_diff(bytes) <= 64 * MIB,
        "{free} bytes are free, not {bytes}"
    );
    Ok(ballast)
}

/// What this process holds in host memory.
pub fn resident_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let kib = line.context("no VmRSS")?.trim_end_matches("kB").trim();
    Ok(kib.parse::<usize>()? << 10)
}

/// Calls `work` on a new thread, and waits for that thread but not for its stream.
pub fn on_another_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|scope| scope.spawn(work).join().expect("the other thread panicked"))
}

/// Synchronises the context from another thread, past the hooks, which ends every open capture.
pub fn spoil_open_captures(device: &Device) {
    let context = device
        .as_cuda_device()
        .unwrap()
        .cuda_stream()
        .context()
        .clone();
    let spoil = move || {
        context.bind_to_thread().unwrap();
        // SAFETY: the context is current. The call fails if it meets a capture.
        unsafe { cuda_graph::sys::Driver::get().unwrap().cuCtxSynchronize() };
    };
    std::thread::spawn(spoil).join().unwrap();
}
