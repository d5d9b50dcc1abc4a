//! Allocations, copies and fills. Device memory has addresses but no contents, and reads as zeros
//! unless a test says otherwise.

use std::mem;

use cuda_graph_sys::{CUDA_MEMCPY3D, CUpointer_attribute, CUresult};

use crate::work::Work;
use crate::{Action, Driver, Kind, array};

impl Driver {
    /// Null for no bytes.
    fn allocate(&mut self, bytes: usize) -> Result<u64, CUresult> {
        self.require_context();
        self.forbid_in_strict_capture();
        if bytes == 0 {
            return Ok(0);
        }
        if mem::take(&mut self.is_out_of_memory) {
            return Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        }
        let address = self.create_in_context(Kind::DeviceMemory);
        self.objects.map(address, bytes);
        self.device.note(Action::Allocate { address, bytes }, None);
        Ok(address)
    }

    /// Whether this is an eager copy with ordinary host memory, which the driver has done with when
    /// the call returns.
    fn is_staged(&self, host: *const u8, stream: u64) -> bool {
        self.objects.find(host.addr() as u64).is_none() && self.capture_of(stream).is_none()
    }
}

entry_points! {
    fn cuMemAlloc_v2(driver, address: &mut u64, bytes: usize) { *address = driver.allocate(bytes)? }
    // The real one may wait for the device, but does not promise to.
    fn cuMemFree_v2(driver, address: u64) {
        driver.forbid_in_strict_capture();
        driver.objects.release(address, Kind::DeviceMemory);
    }
    fn cuMemAllocAsync(driver, address: &mut u64, bytes: usize, stream: u64) {
        if driver.capture_of(stream).is_some() {
            *address = driver.objects.reserve();
            driver.queue(stream, Work::Alloc { address: *address, bytes });
        } else {
            *address = driver.allocate(bytes)?;
        }
    }
    fn cuMemFreeAsync(driver, address: u64, stream: u64) {
        if let Some(capture) = driver.capture_of(stream) {
            let allocates = |node| {
                matches!(driver.nodes[node].work, Work::Alloc { address: at, .. } if at == address)
            };
            let is_own = driver.graphs[&capture.graph].nodes.iter().any(allocates);
            require!(is_own, "freeing older memory is illegal in a capture");
        } else {
            driver.forbid_in_strict_capture();
        }
        if address != 0 {
            driver.queue(stream, Work::Free(address));
        }
    }

    fn cuMemHostAlloc(driver, start: &mut *mut u64, bytes: usize, _: u32) {
        driver.require_context();
        driver.forbid_in_strict_capture();
        // Never given back, so that no address is reused.
        *start = vec![0; bytes.div_ceil(8)].leak().as_mut_ptr();
        driver.objects.insert(start.expose_provenance() as u64, Kind::PinnedMemory, bytes as u64);
    }
    fn cuMemFreeHost(driver, start: u64) {
        driver.forbid_in_strict_capture();
        driver.objects.release(start, Kind::PinnedMemory);
    }
    fn cuPointerGetAttribute(driver, value: *mut u64, which: CUpointer_attribute, address: u64) {
        driver.objects.find(address).ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        if which == CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER {
            // SAFETY: the caller gives room for the attribute, which is 8 bytes.
            unsafe { value.write(address) };
        }
    }

    fn cuMemsetD8Async(driver, to: u64, value: u8, bytes: usize, stream: u64) {
        driver.queue(stream, Work::Fill { to, pattern: vec![value], bytes });
    }
    fn cuMemcpyDtoDAsync_v2(driver, to: u64, from: u64, bytes: usize, stream: u64) {
        driver.queue(stream, Work::Copy { from, to, bytes });
    }
    fn cuMemcpy3DAsync_v2(driver, params: &CUDA_MEMCPY3D, stream: u64) {
        driver.queue(stream, Work::copy(params));
    }
    fn cuMemcpyHtoDAsync_v2(driver, to: u64, from: *const u8, bytes: usize, stream: u64) {
        let work = match driver.is_staged(from, stream) {
            // SAFETY: the caller passes that many bytes.
            true => Work::Upload { to, data: unsafe { array(from, bytes) }.to_vec() },
            false => Work::Copy { from: from.addr() as u64, to, bytes },
        };
        driver.queue(stream, work);
    }
    fn cuMemcpyDtoHAsync_v2(driver, to: *mut u8, from: u64, bytes: usize, stream: u64) {
        driver.queue(stream, Work::Copy { from, to: to.addr() as u64, bytes });
        if driver.is_staged(to, stream) {
            driver.wait_for_stream(stream);
            let answer = driver.answers.pop_front().unwrap_or(0).to_le_bytes();
            // SAFETY: the caller gives room for that many bytes.
            unsafe {
                to.write_bytes(0, bytes);
                to.copy_from(answer.as_ptr(), bytes.min(answer.len()));
            }
        }
    }
}
