//! Streams, events, captures, and the eager work that a capture can record.

use std::cell::Cell;
use std::ffi::c_void;
use std::thread::{self, ThreadId};

use cuda_graph_sys::{CUresult, CUstreamCaptureMode as Mode, CUstreamCaptureStatus as Status};

use crate::device::{Job, Work};
use crate::{Driver, Kind};

/// The double keeps one for all threads.
const PER_THREAD_STREAM: u64 = 2;

thread_local! {
    static MODE: Cell<Mode> = const { Cell::new(Mode::CU_STREAM_CAPTURE_MODE_GLOBAL) };
}

pub(crate) struct Capture {
    id: u64,
    graph: u64,
    thread: ThreadId,
}

impl Driver {
    /// For the calls that a capturing thread may make only in relaxed mode.
    pub(crate) fn forbid_in_strict_capture(&self) {
        if MODE.get() != Mode::CU_STREAM_CAPTURE_MODE_RELAXED {
            self.forbid_in_capture();
        }
    }

    pub(crate) fn forbid_in_capture(&self) {
        let is_ours = |capture: &Capture| capture.thread == thread::current().id();
        require!(
            !self.captures.values().any(is_ours),
            "the call is illegal in a capture"
        );
    }

    fn capture_of(&self, stream: u64) -> Option<&Capture> {
        if stream != PER_THREAD_STREAM {
            self.objects.check(stream, Kind::Stream);
        }
        self.captures.get(&stream)
    }

    pub(crate) fn require_eager(&self, stream: u64) {
        require!(
            self.capture_of(stream).is_none(),
            "the call is illegal in a capture"
        );
    }

    fn queue(&mut self, stream: u64, work: Work) {
        if let Some(&Capture { graph, .. }) = self.capture_of(stream) {
            let last = Vec::from_iter(self.graphs[&graph].nodes.last().copied());
            self.add_node(graph, &last, work);
        } else {
            let is_held = matches!(work, Work::Kernel { .. });
            let work = vec![work];
            self.device.submit(
                stream,
                Job {
                    work,
                    is_held,
                    ..Job::default()
                },
            );
        }
    }
}

entry_points! {
    fn cuStreamCreate(driver, stream: &mut u64, _: u32) {
        *stream = driver.create_in_context(Kind::Stream);
    }
    fn cuStreamDestroy_v2(driver, stream: u64) {
        driver.require_eager(stream);
        driver.objects.release(stream, Kind::Stream);
    }
    fn cuStreamSynchronize(driver, stream: u64) {
        driver.require_eager(stream);
        driver.forbid_in_strict_capture();
        driver.wait_for(stream);
    }
    // Forks within a capture are not modelled, so there this is always a wait for outside work.
    fn cuStreamWaitEvent(driver, stream: u64, event: u64, _: u32) {
        driver.require_eager(stream);
        driver.objects.check(event, Kind::Event);
        let after = vec![driver.device.latest(event)];
        driver.device.submit(stream, Job { after, ..Job::default() });
    }

    fn cuEventCreate(driver, event: &mut u64, _: u32) {
        *event = driver.create_in_context(Kind::Event);
    }
    fn cuEventDestroy_v2(driver, event: u64) { driver.objects.release(event, Kind::Event) }
    fn cuLaunchHostFunc(driver, stream: u64, _: usize, _: usize) { driver.require_eager(stream) }
    fn cuEventRecord(driver, event: u64, stream: u64) {
        driver.require_eager(stream);
        driver.objects.check(event, Kind::Event);
        driver.device.record(event, stream);
    }
    fn cuEventQuery(driver, event: u64) {
        driver.forbid_in_strict_capture();
        driver.objects.check(event, Kind::Event);
        if driver.device.is_busy(event) {
            return Err(CUresult::CUDA_ERROR_NOT_READY);
        }
    }
    fn cuEventSynchronize(driver, event: u64) {
        driver.forbid_in_strict_capture();
        driver.objects.check(event, Kind::Event);
        driver.wait_for(event);
    }

    fn cuThreadExchangeStreamCaptureMode(_, mode: &mut Mode) { *mode = MODE.replace(*mode) }
    fn cuStreamBeginCapture_v2(driver, stream: u64, _: Mode) {
        driver.require_eager(stream);
        let (id, graph) = (driver.objects.create(Kind::Capture), driver.new_graph());
        driver.captures.insert(stream, Capture { id, graph, thread: thread::current().id() });
    }
    fn cuStreamIsCapturing(driver, stream: u64, status: &mut Status) {
        *status = match driver.capture_of(stream) {
            Some(_) => Status::CU_STREAM_CAPTURE_STATUS_ACTIVE,
            None => Status::CU_STREAM_CAPTURE_STATUS_NONE,
        };
    }
    fn cuStreamGetCaptureInfo_v3(
        driver, stream: u64, status: &mut Status, id: &mut u64, graph: &mut u64,
        _: usize, _: usize, _: usize,
    ) {
        *status = Status::CU_STREAM_CAPTURE_STATUS_NONE;
        if let Some(capture) = driver.capture_of(stream) {
            *status = Status::CU_STREAM_CAPTURE_STATUS_ACTIVE;
            (*id, *graph) = (capture.id, capture.graph);
        }
    }
    fn cuStreamEndCapture(driver, stream: u64, graph: &mut u64) {
        let capture = driver.captures.remove(&stream).ok_or(CUresult::CUDA_ERROR_ILLEGAL_STATE)?;
        require!(capture.thread == thread::current().id(), "another thread began the capture");
        driver.objects.release(capture.id, Kind::Capture);
        if driver.is_failing {
            driver.destroy_graph(capture.graph);
        } else {
            *graph = capture.graph;
        }
    }

    fn cuMemAllocAsync(driver, address: &mut u64, _: usize, stream: u64) {
        if driver.capture_of(stream).is_some() {
            *address = driver.objects.reserve();
            driver.queue(stream, Work::Alloc(*address));
        } else {
            driver.forbid_in_strict_capture();
            *address = driver.create_in_context(Kind::DeviceMemory);
        }
    }
    fn cuMemFreeAsync(driver, address: u64, stream: u64) {
        if let Some(capture) = driver.capture_of(stream) {
            let allocates = |id| matches!(driver.nodes[id].work, Work::Alloc(at) if at == address);
            let is_own = driver.graphs[&capture.graph].nodes.iter().any(allocates);
            require!(is_own, "freeing older memory is illegal in a capture");
        }
        driver.queue(stream, Work::Free(address));
    }
    fn cuMemsetD8Async(driver, to: u64, _: u8, _: usize, stream: u64) {
        driver.queue(stream, Work::Fill(to));
    }
    fn cuMemcpyDtoDAsync_v2(driver, to: u64, from: u64, _: usize, stream: u64) {
        driver.queue(stream, Work::Copy { from, to });
    }
    fn cuMemcpyHtoDAsync_v2(driver, to: u64, from: u64, _: usize, stream: u64) {
        driver.queue(stream, Work::Copy { from, to });
    }
    fn cuMemcpyDtoHAsync_v2(driver, to: u64, from: u64, _: usize, stream: u64) {
        driver.queue(stream, Work::Copy { from, to });
    }
    fn cuLaunchKernel(
        driver, function: u64, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32,
        stream: u64, arguments: *mut *mut c_void, _: usize,
    ) {
        // SAFETY: the caller passes the function's arguments.
        driver.queue(stream, unsafe { driver.kernel(function, arguments) });
    }
}
