//! Streams, events, captures, and the eager work that a capture can record.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, ThreadId};

use cuda_graph_sys::{
    CUgraphEdgeData, CUhostFn, CUlaunchAttributeID, CUlaunchConfig, CUresult,
    CUstreamCaptureMode as Mode, CUstreamCaptureStatus as Status,
};

use crate::context::DEVICES;
use crate::device::Job;
use crate::work::{HostFunction, Shape, Work};
use crate::{Driver, Kind, array};

pub(crate) const PER_THREAD_STREAM: u64 = 2;

static NEXT_THREAD_STREAM: AtomicU64 = AtomicU64::new(PER_THREAD_STREAM + 1);

thread_local! {
    /// With the current device, this gives what [`PER_THREAD_STREAM`] stands for on this thread.
    static THREAD_STREAM: u64 = NEXT_THREAD_STREAM.fetch_add(1, Ordering::Relaxed);
    static MODE: Cell<Mode> = const { Cell::new(Mode::CU_STREAM_CAPTURE_MODE_GLOBAL) };
}

/// Forks are not modelled, so what a capture records is a chain.
pub(crate) struct Capture {
    id: u64,
    pub(crate) graph: u64,
    thread: ThreadId,
    mode: Mode,
    /// The node that the next one will follow, if any. It is lent to the caller.
    last: Vec<u64>,
}

impl Driver {
    fn own_captures(&self) -> impl Iterator<Item = &Capture> {
        let captures = self.captures.values();
        captures.filter(|capture| capture.thread == thread::current().id())
    }

    /// For the calls that need relaxed mode in the thread's own capture, or beside a global one.
    pub(crate) fn forbid_in_strict_capture(&self) {
        let is_relaxed = |mode| mode == Mode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let is_global = |mode| mode == Mode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        require!(
            is_relaxed(MODE.get()) || self.own_captures().all(|own| is_relaxed(own.mode)),
            "the call is illegal in a capture"
        );
        require!(
            !is_global(MODE.get()) || !self.captures.values().any(|any| is_global(any.mode)),
            "the call invalidates another thread's capture"
        );
    }

    pub(crate) fn forbid_in_capture(&self) {
        require!(
            self.own_captures().next().is_none(),
            "the call is illegal in a capture"
        );
    }

    /// The key under which captures and the device know the stream that this thread means.
    pub(crate) fn resolve(&self, stream: u64) -> u64 {
        if stream == PER_THREAD_STREAM {
            return THREAD_STREAM.with(|own| own * DEVICES as u64) + self.current_device() as u64;
        }
        self.objects.check(stream, Kind::Stream);
        stream
    }

    /// The ordinal for a stream that has been resolved.
    pub(crate) fn device_of(&self, stream: u64) -> usize {
        let of_a_thread = stream as usize % DEVICES;
        self.homes.get(&stream).copied().unwrap_or(of_a_thread)
    }

    pub(crate) fn capture_of(&self, stream: u64) -> Option<&Capture> {
        self.captures.get(&self.resolve(stream))
    }

    /// Resolves a stream that must not be capturing.
    pub(crate) fn require_eager(&self, stream: u64) -> u64 {
        require!(
            self.capture_of(stream).is_none(),
            "the call is illegal in a capture"
        );
        self.resolve(stream)
    }

    pub(crate) fn wait_for_stream(&mut self, stream: u64) {
        self.forbid_in_strict_capture();
        self.wait_for(self.require_eager(stream));
    }

    /// Returns the node, if the work was recorded.
    pub(crate) fn queue(&mut self, stream: u64, work: Work) -> Option<u64> {
        let stream = self.resolve(stream);
        self.require_local(&work, stream);
        let Some(capture) = self.captures.get(&stream) else {
            let job = Job {
                is_held: matches!(work, Work::Kernel(_)),
                work: vec![work],
                ..Job::default()
            };
            self.device.submit(stream, job);
            return None;
        };
        let node = self.add_node(capture.graph, &capture.last.clone(), work);
        self.captures.get_mut(&stream)?.last = vec![node];
        Some(node)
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
        driver.wait_for_stream(stream);
    }
    // In a capture this could only be a fork, or a wait for outside work.
    fn cuStreamWaitEvent(driver, stream: u64, event: u64, _: u32) {
        let stream = driver.require_eager(stream);
        driver.objects.check(event, Kind::Event);
        let after = vec![driver.device.latest(event)];
        driver.device.submit(stream, Job { after, ..Job::default() });
    }

    fn cuMemcpyPeerAsync(driver, to: u64, _: u64, from: u64, _: u64, bytes: usize, stream: u64) {
        let (stream, work) = (driver.require_eager(stream), vec![Work::Copy { from, to, bytes }]);
        driver.device.submit(stream, Job { work, is_held: true, ..Job::default() });
    }

    fn cuStreamQuery(driver, stream: u64) {
        driver.forbid_in_strict_capture();
        if driver.device.is_busy(driver.require_eager(stream)) {
            return Err(CUresult::CUDA_ERROR_NOT_READY);
        }
    }

    fn cuEventCreate(driver, event: &mut u64, _: u32) {
        *event = driver.create_in_context(Kind::Event);
    }
    fn cuEventDestroy_v2(driver, event: u64) { driver.objects.release(event, Kind::Event) }
    fn cuLaunchHostFunc(driver, stream: u64, function: CUhostFn, data: *mut c_void) {
        driver.require_eager(stream);
        // The one without data only starts the driver's thread, once, and is no test's work.
        if !data.is_null() {
            // SAFETY: the caller keeps the data until the function has run.
            driver.queue(stream, Work::Host(unsafe { HostFunction::new(function, data) }));
        }
    }
    fn cuEventRecord(driver, event: u64, stream: u64) {
        let stream = driver.require_eager(stream);
        driver.objects.check(event, Kind::Event);
        driver.require_same_context(event, Kind::Event, stream);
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
    fn cuStreamBeginCapture_v2(driver, stream: u64, mode: Mode) {
        let stream = driver.require_eager(stream);
        let capture = Capture {
            id: driver.objects.create(Kind::Capture),
            graph: driver.new_graph(),
            thread: thread::current().id(),
            mode,
            last: Vec::new(),
        };
        driver.captures.insert(stream, capture);
    }
    fn cuStreamIsCapturing(driver, stream: u64, status: &mut Status) {
        *status = match driver.capture_of(stream) {
            Some(_) => Status::CU_STREAM_CAPTURE_STATUS_ACTIVE,
            None => Status::CU_STREAM_CAPTURE_STATUS_NONE,
        };
    }
    fn cuStreamGetCaptureInfo_v3(
        driver, stream: u64, status: &mut Status, id: Option<&mut u64>, graph: Option<&mut u64>,
        last: Option<&mut *const u64>, edges: Option<&mut *const CUgraphEdgeData>,
        count: Option<&mut usize>,
    ) {
        static PLAIN_EDGE: u64 = 0;
        *status = Status::CU_STREAM_CAPTURE_STATUS_NONE;
        if let Some(capture) = driver.capture_of(stream) {
            *status = Status::CU_STREAM_CAPTURE_STATUS_ACTIVE;
            answer(id, capture.id);
            answer(graph, capture.graph);
            answer(last, capture.last.as_ptr());
            answer(edges, ptr::from_ref(&PLAIN_EDGE).cast());
            answer(count, capture.last.len());
        }
    }
    fn cuStreamUpdateCaptureDependencies_v2(
        driver, stream: u64, last: *const u64, _: usize, count: usize, flags: u32,
    ) {
        require!(flags == 1, "only replacing the dependencies is modelled");
        let stream = driver.resolve(stream);
        let capture = driver.captures.get_mut(&stream).ok_or(CUresult::CUDA_ERROR_ILLEGAL_STATE)?;
        // SAFETY: the caller passes `count` nodes.
        capture.last = unsafe { array(last, count) }.to_vec();
    }
    fn cuStreamEndCapture(driver, stream: u64, graph: &mut u64) {
        let stream = driver.resolve(stream);
        let capture = driver.captures.remove(&stream).ok_or(CUresult::CUDA_ERROR_ILLEGAL_STATE)?;
        require!(capture.thread == thread::current().id(), "another thread began the capture");
        driver.objects.release(capture.id, Kind::Capture);
        if driver.is_failing {
            driver.destroy_graph(capture.graph);
        } else {
            *graph = capture.graph;
        }
    }

    fn cuLaunchKernel(
        driver, function: u64, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared_bytes: u32, stream: u64, arguments: *mut *mut c_void, _: usize,
    ) {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let shape = Shape { grid, block, shared_bytes };
        // SAFETY: the caller passes the function's arguments.
        driver.queue(stream, unsafe { driver.kernel(function, shape, arguments) });
    }
    fn cuLaunchKernelEx(
        driver, config: &CUlaunchConfig, function: u64, arguments: *mut *mut c_void, _: usize,
    ) {
        let shape = Shape {
            grid: [config.gridDimX, config.gridDimY, config.gridDimZ],
            block: [config.blockDimX, config.blockDimY, config.blockDimZ],
            shared_bytes: config.sharedMemBytes,
        };
        // SAFETY: the caller passes the function's arguments, and that many attributes.
        let (work, attributes) = unsafe {
            let attributes = array(config.attrs, config.numAttrs as usize);
            (driver.kernel(function, shape, arguments), attributes)
        };
        let Some(node) = driver.queue(config.hStream.addr() as u64, work) else { return Ok(()) };
        for attribute in attributes {
            if attribute.id != CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION {
                // SAFETY: the caller has zeroed the union before it set a member.
                driver.node(node).attributes.insert(attribute.id.0, unsafe { attribute.value.pad });
            // SAFETY: the id selects this member.
            } else if unsafe { attribute.value.programmaticStreamSerializationAllowed } != 0 {
                driver.make_programmatic(node);
            }
        }
    }
}

/// Writes a result that the caller need not ask for.
fn answer<T>(place: Option<&mut T>, value: T) {
    if let Some(place) = place {
        *place = value;
    }
}
