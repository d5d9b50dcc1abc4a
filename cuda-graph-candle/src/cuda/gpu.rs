//! What all runners on one candle device share.

use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, ThreadId};

use candle_core::CudaDevice;
use candle_core::cuda::DeviceId;
use cuda_graph::cudarc::driver::{CudaContext, CudaStream, DevicePtr};

use super::blas::Blas;
use super::lock;
use super::raw::{Event, SideStream, Stream};
use super::registry::TABLE;
use super::transfer::Transfers;
use crate::pins::Thing;
use crate::{Error, Result};

pub(super) struct Gpu {
    /// The thread whose turn was the last. Its lock is held for the length of a turn.
    turn: Mutex<ThreadId>,
    pub(super) last_turn: Arc<Event>,
    pub(super) blas: Blas,
    pub(super) downloads: SideStream,
    pub(super) transfers: Transfers,
    pub(super) stream: Arc<CudaStream>,
    pub(super) device: CudaDevice,
}

impl Gpu {
    pub(super) fn of(device: &CudaDevice) -> Result<Arc<Self>> {
        static GPUS: Mutex<Vec<(DeviceId, Weak<Gpu>)>> = Mutex::new(Vec::new());
        let find =
            |gpus: &[(_, Weak<Self>)]| gpus.iter().find(|(id, _)| *id == device.id())?.1.upgrade();
        let known = find(&lock(&GPUS));
        if let Some(known) = known {
            return Ok(known);
        }
        // Making one can release users' values, which must not happen under the lock.
        let new = Arc::new(Self::new(device)?);
        let mut gpus = lock(&GPUS);
        gpus.retain(|(_, gpu)| gpu.strong_count() > 0);
        let winner = find(&gpus).unwrap_or_else(|| {
            gpus.push((device.id(), Arc::downgrade(&new)));
            new.clone()
        });
        drop(gpus);
        Ok(winner)
    }

    fn new(device: &CudaDevice) -> Result<Self> {
        cuda_graph::sys::Driver::get().map_err(cuda_graph::Error::from)?;
        let stream = device.cuda_stream();
        if !stream.context().has_async_alloc() {
            return Err(Error::Unsupported("it has no stream-ordered allocator"));
        }
        let probe = device.alloc_zeros::<u8>(1)?;
        if !TABLE.contains(Thing::Memory(probe.device_ptr(&stream).0)) {
            return Err(Error::MissingHooks);
        }
        Ok(Self {
            turn: Mutex::new(thread::current().id()),
            last_turn: Arc::new(Event::after(Stream::of(&stream), stream.context())?),
            blas: Blas::new(&stream)?,
            downloads: SideStream::new(stream.context())?,
            transfers: Transfers::new(device)?,
            stream,
            device: device.clone(),
        })
    }

    pub(super) fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    pub(super) fn raw_stream(&self) -> Stream {
        Stream::of(&self.stream)
    }

    /// Queues `work` after every earlier turn, from whichever thread.
    ///
    /// Graphs on one device share cuBLAS's workspace and candle's quantized scratch, and a runner
    /// that moves to another thread moves to another stream. `work` must not run users' code.
    pub(super) fn in_turn<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let (mut last, this) = (lock(&self.turn), thread::current().id());
        if *last != this {
            self.raw_stream().wait(&self.last_turn)?;
            *last = this;
        }
        let result = work();
        self.last_turn.record(self.raw_stream())?;
        result
    }
}
