//! What the core's GPU tests and benchmarks share.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use cuda_graph::cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaStream, LaunchConfig, PinnedHostSlice, PushKernelArg,
};
use cuda_graph::cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use cuda_graph::{BoxError, Buffer, Kernel, Operand};

/// One block of one thread.
pub const ONE_THREAD: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (1, 1, 1),
    shared_mem_bytes: 0,
};

/// GPU 0, a stream on it, and the kernels of `kernels.cu`.
#[derive(Debug)]
pub struct Gpu {
    /// The primary context.
    pub context: Arc<CudaContext>,
    /// A stream of its own, which makes cudarc track events.
    pub stream: Arc<CudaStream>,
    module: Arc<CudaModule>,
    inc: CudaFunction,
}

impl Gpu {
    /// Fails without a GPU.
    pub fn new() -> Result<Self> {
        let context = cuda_graph::context(0)?;
        let module = compile(&context, include_str!("kernels.cu"))?;
        Ok(Self {
            stream: context.new_stream()?,
            inc: module.load_function("inc")?,
            context,
            module,
        })
    }

    /// A kernel of `kernels.cu`.
    pub fn function(&self, name: &str) -> Result<CudaFunction> {
        Ok(self.module.load_function(name)?)
    }

    /// One integer.
    pub fn int(&self, value: i32) -> Result<Buffer<i32>> {
        Ok(Buffer::from_slice(&self.stream, &[value])?)
    }

    /// A node that adds 1 to the first element.
    pub fn inc(&self, value: &impl Operand<i32>) -> Kernel {
        // SAFETY: `inc` updates one integer, and no test passes an empty buffer.
        unsafe { Kernel::new(&self.inc, ONE_THREAD) }.writes(value)
    }

    /// The same through cudarc: run at once, or recorded if `stream` is being captured.
    pub fn inc_on(&self, stream: &Arc<CudaStream>, value: &Buffer<i32>) -> Result<(), BoxError> {
        let mut value = value.write(stream)?;
        // SAFETY: as for `inc`.
        unsafe {
            stream
                .launch_builder(&self.inc)
                .arg(&mut value)
                .launch(ONE_THREAD)
        }?;
        Ok(())
    }

    /// Holds up all later work on `stream` until the gate is opened.
    ///
    /// Meanwhile, do nothing that waits for the whole device: loading a kernel (its first use),
    /// unloading a module, or allocating or freeing pinned memory.
    pub fn close_gate(&self, stream: &Arc<CudaStream>) -> Result<Gate> {
        let is_blocking = std::env::var_os("CUDA_LAUNCH_BLOCKING").is_some();
        ensure!(!is_blocking, "nothing stays in flight while launches block");
        let wait_at_gate = self.function("wait_at_gate")?;
        // SAFETY: both words are written below. Memory without flags has one address everywhere.
        let mut words = unsafe { self.context.alloc_pinned_with_flags::<i32>(2, 0) }?;
        words.as_mut_slice()?.fill(0);
        let is_open = words.as_mut_ptr()?;
        let addresses = [is_open as u64, is_open as u64 + 4];
        let mut launch = stream.launch_builder(&wait_at_gate);
        // SAFETY: the gate keeps the words until the stream has passed the kernel.
        unsafe {
            launch
                .arg(&addresses[0])
                .arg(&addresses[1])
                .launch(ONE_THREAD)
        }?;
        Ok(Gate {
            is_open,
            words,
            stream: stream.clone(),
        })
    }
}

/// Keeps launches in flight for as long as a test needs, without relying on timing.
#[derive(Debug)]
pub struct Gate {
    is_open: *mut i32,
    words: PinnedHostSlice<i32>,
    stream: Arc<CudaStream>,
}

impl Gate {
    /// Opens the gate and waits for its stream. Fails if the gate had given up already, which shows
    /// that something waited for the device while it was closed.
    pub fn open(self) -> Result<()> {
        self.let_through()?;
        ensure!(
            self.words.as_slice()?[1] == 0,
            "something waited for the closed gate"
        );
        Ok(())
    }

    fn let_through(&self) -> Result<()> {
        // SAFETY: `words` keeps the memory, and the kernel reads it as volatile.
        unsafe { AtomicI32::from_ptr(self.is_open) }.store(1, Ordering::SeqCst);
        Ok(self.stream.synchronize()?)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // After a fault the kernel is gone, so the words can be freed either way.
        let _ = self.let_through();
    }
}

/// Compiles CUDA C++ for the context's GPU, and loads it.
pub fn compile(context: &Arc<CudaContext>, source: &str) -> Result<Arc<CudaModule>> {
    let (major, minor) = context.compute_capability()?;
    let options = CompileOptions {
        options: vec![format!("--gpu-architecture=compute_{major}{minor}")],
        ..CompileOptions::default()
    };
    let ptx = compile_ptx_with_opts(source, options).map_err(|error| anyhow!("{error}"))?;
    Ok(context.load_module(ptx)?)
}

/// The first element of each buffer.
pub fn values<const N: usize>(buffers: [&Buffer<i32>; N]) -> Result<[i32; N]> {
    let mut values = [0; N];
    for (value, buffer) in values.iter_mut().zip(buffers) {
        *value = buffer.to_vec()?[0];
    }
    Ok(values)
}

/// Counts how many of its tokens have been dropped.
#[derive(Clone, Debug, Default)]
pub struct Drops(Arc<AtomicUsize>);

/// A value for a graph to keep.
#[derive(Debug)]
pub struct Token(Drops);

impl Drop for Token {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl Drops {
    /// Another token.
    pub fn token(&self) -> Token {
        Token(self.clone())
    }

    /// The count after reclaiming what can be.
    pub fn count(&self) -> usize {
        cuda_graph::reclaim();
        self.0.load(Ordering::SeqCst)
    }

    /// Fails unless the count gets to exactly `expected`. The driver releases on its own thread.
    pub fn reaches(&self, expected: usize) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(5);
        while self.count() < expected && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        let count = self.count();
        ensure!(
            count == expected,
            "{count} values were dropped, not {expected}"
        );
        Ok(())
    }
}
