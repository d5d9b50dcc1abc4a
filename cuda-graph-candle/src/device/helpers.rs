//! Calls of the kernels in `helpers.cu`.

use std::sync::Arc;

use candle_core::CudaDevice;
use cuda_graph::RawFunction;
use cuda_graph_compiler::nvrtc;

use crate::Result;
use crate::trace::{Attributes, Function, Kernel, Meaning};

const MAX_JOBS: usize = 8;
const WIDEST_UNIT: u64 = 16;
const THREADS: u32 = 256;
const MAX_BLOCKS: u64 = 2048;

const RECORD_BYTES: usize = 32;
const RECORD_CONTENT: usize = 16;
/// Small enough that the driver takes the upload without waiting for the device.
pub(crate) const TABLE_BYTES: usize = 32 << 10;

/// One of the copies that [`Helpers::transfers`] makes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub(crate) to: u64,
    pub(crate) from: u64,
    pub(crate) bytes: u64,
}

impl Transfer {
    /// The kernel's `Job`.
    fn job(&self) -> [u64; 4] {
        let unit = 1 << (self.to | self.from | self.bytes | WIDEST_UNIT).trailing_zeros();
        [self.to, self.from, self.bytes / unit, unit]
    }
}

/// The content of the table that `scatter` reads.
pub(crate) struct ScatterTable(Vec<u8>);

impl ScatterTable {
    pub(crate) fn new() -> Self {
        Self(vec![0; RECORD_BYTES])
    }

    pub(crate) fn has_room_for(&self, bytes: &[u8]) -> bool {
        self.0.len() + bytes.len().div_ceil(RECORD_CONTENT) * RECORD_BYTES <= TABLE_BYTES
    }

    /// `to` must be aligned to 16 bytes.
    pub(crate) fn add(&mut self, to: u64, bytes: &[u8]) {
        for (to, part) in (to..)
            .step_by(RECORD_CONTENT)
            .zip(bytes.chunks(RECORD_CONTENT))
        {
            let end = self.0.len() + RECORD_BYTES;
            self.0.extend(to.to_ne_bytes());
            self.0.extend((part.len() as u64).to_ne_bytes());
            self.0.extend(part);
            self.0.resize(end, 0);
        }
    }

    pub(crate) fn into_bytes(mut self) -> Vec<u8> {
        let records = (self.0.len() / RECORD_BYTES - 1) as u64;
        self.0[8..16].copy_from_slice(&records.to_ne_bytes());
        self.0
    }
}

pub(crate) struct Helpers {
    transfer: Arc<Function>,
    fill: Arc<Function>,
    scatter: Arc<Function>,
}

pub(crate) fn describe(handle: usize, loaded: RawFunction, is_candles: bool) -> Arc<Function> {
    let name = loaded.name();
    Arc::new(Function {
        meaning: Meaning::of(&name, loaded.parameter_sizes()).filter(|_| is_candles),
        name,
        handle,
        parameter_sizes: loaded.parameter_sizes().into(),
        loaded: Some(loaded),
    })
}

fn call(function: &Arc<Function>, grid: [u32; 3], arguments: Vec<u8>) -> Kernel {
    Kernel {
        function: function.clone(),
        grid,
        block: [THREADS, 1, 1],
        shared_bytes: 0,
        attributes: Attributes::default(),
        arguments,
    }
}

/// A power of two, since a new grid costs four times as much to patch as new arguments.
fn blocks_for(units: u64) -> u32 {
    units
        .div_ceil(THREADS.into())
        .min(MAX_BLOCKS)
        .next_power_of_two() as u32
}

impl Helpers {
    pub(crate) fn new(device: &CudaDevice) -> Result<Self> {
        let ptx = nvrtc::compile_ptx(include_str!("helpers.cu"), None)
            .map_err(candle_core::Error::wrap)?;
        let load = |name| -> Result<_> {
            let function =
                device.get_or_load_custom_func(name, "cuda_graph_candle::helpers", &ptx)?;
            let (function, stream) = (function.into_cuda_function(), device.cuda_stream());
            let handle = function.cu_function();
            // SAFETY: cudarc has loaded the function in this context, and keeps it so.
            let loaded = unsafe { RawFunction::new(stream.context(), handle.cast(), function) }?;
            Ok(describe(handle.expose_provenance(), loaded, false))
        };
        Ok(Self {
            transfer: load("transfer")?,
            fill: load("fill")?,
            scatter: load("scatter")?,
        })
    }

    /// Carries out the [`ScatterTable`] at `table`.
    pub(crate) fn scatter(&self, table: u64) -> Kernel {
        let blocks = (TABLE_BYTES / RECORD_BYTES) as u32 / THREADS;
        call(&self.scatter, [blocks, 1, 1], table.to_ne_bytes().into())
    }

    pub(crate) fn fill(&self, to: u64, value: u8, bytes: u64) -> Kernel {
        let arguments = cuda_graph::bytemuck::bytes_of(&[to, value.into(), bytes]).into();
        call(
            &self.fill,
            [blocks_for(bytes / WIDEST_UNIT), 1, 1],
            arguments,
        )
    }

    /// Makes the copies in as few launches as it can.
    pub(crate) fn transfers(&self, copies: &[Transfer]) -> impl Iterator<Item = Kernel> {
        copies.chunks(MAX_JOBS).map(|batch| {
            let mut jobs = [[0; 4]; MAX_JOBS];
            (jobs.iter_mut().zip(batch)).for_each(|(job, copy)| *job = copy.job());
            let longest = jobs
                .iter()
                .map(|[_, _, count, _]| *count)
                .max()
                .unwrap_or(0);
            let arguments = cuda_graph::bytemuck::bytes_of(&jobs).into();
            call(
                &self.transfer,
                [blocks_for(longest), batch.len() as u32, 1],
                arguments,
            )
        })
    }
}
