//! What all runners on one candle device share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use candle_core::CudaDevice;
use cuda_graph::cudarc::driver::{CudaContext, CudaStream};
use cuda_graph::sys::CUstream_flags;

use super::blas::Blas;
use super::helpers::Helpers;
use super::raw::{Event, SideStream, Stream};
use crate::Result;
use crate::sync::lock;

pub(crate) struct Gpu {
    /// The thread whose turn was the last. Its lock is held for the length of a turn.
    turn: Mutex<ThreadId>,
    pub(crate) last_turn: Arc<Event>,
    /// Counts the turns of all devices, so that other threads can tell cheaply when to catch up.
    turns: &'static AtomicU64,
    pub(crate) blas: Blas,
    pub(crate) downloads: SideStream,
    /// For frees by a thread whose own stream is being captured.
    pub(crate) frees: Arc<SideStream>,
    /// Takes the default stream's work while a capture makes the driver refuse that. It is a
    /// blocking stream, so it is ordered with the default one before and after.
    pub(crate) detour: SideStream,
    pub(crate) helpers: Helpers,
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) device: CudaDevice,
}

impl Gpu {
    pub(crate) fn new(device: &CudaDevice, turns: &'static AtomicU64) -> Result<Self> {
        let stream = device.cuda_stream();
        let side = |flags| SideStream::new(stream.context(), flags);
        Ok(Self {
            turn: Mutex::new(thread::current().id()),
            last_turn: Arc::new(Event::after(Stream::of(&stream), stream.context())?),
            turns,
            blas: Blas::new(&stream)?,
            downloads: side(CUstream_flags::CU_STREAM_NON_BLOCKING)?,
            frees: Arc::new(side(CUstream_flags::CU_STREAM_NON_BLOCKING)?),
            detour: side(CUstream_flags::CU_STREAM_DEFAULT)?,
            helpers: Helpers::new(device)?,
            stream,
            device: device.clone(),
        })
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    pub(crate) fn raw_stream(&self) -> Stream {
        Stream::of(&self.stream)
    }

    /// Whether the last turn is known to be on this thread's stream.
    pub(crate) fn is_followed_here(&self) -> bool {
        (self.turn.try_lock()).is_ok_and(|last| *last == thread::current().id())
    }

    /// Takes an empty turn: this thread's next work follows all earlier turns, and later turns
    /// follow its work so far.
    pub(crate) fn take_turn(&self) -> Result<()> {
        self.in_turn(|| Ok(()))
    }

    /// For the launch of a segment, which may use cuBLAS's workspace without having declared it.
    pub(crate) fn using_workspace(
        &self,
        launch: &mut dyn FnMut() -> cuda_graph::Result<()>,
    ) -> Result<()> {
        let order = || self.blas.workspace.write(&self.stream).map(drop);
        Ok(order().and_then(|()| launch()).and_then(|()| order())?)
    }

    /// Queues `work` after every earlier turn, from whichever thread.
    ///
    /// Graphs on one device share cuBLAS's workspace and candle's quantized scratch, and a runner
    /// that moves to another thread moves to another stream. `work` must not run users' code.
    pub(crate) fn in_turn<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let (mut last, this) = (lock(&self.turn), thread::current().id());
        if *last != this {
            self.raw_stream().wait(&self.last_turn)?;
            *last = this;
        }
        let result = work();
        self.last_turn.record(self.raw_stream())?;
        self.turns.fetch_add(1, Ordering::Release);
        result
    }
}
