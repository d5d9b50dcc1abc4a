//! Runs a [`DevicePlan`](cuda_graph_compiler::plan::DevicePlan) as a graph of the core crate.

mod blas;
mod failures;
mod graph;
mod mailbox;
mod rotation;
mod runner;
mod stream;
mod transfer;

use std::collections::HashMap;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, thread};

use cuda_graph::sys::{Driver, Version};
use cuda_graph::{Capture, PinnedBuffer};
use cuda_graph_compiler::emit::{Dialect, Source};
use cuda_graph_compiler::nvrtc::Compiler;
use cudarc::driver::{CudaFunction, CudaStream};

use self::blas::Blas;
pub(crate) use self::runner::{RunKind, Runner};
pub(crate) use self::stream::new_stream;
pub(crate) use self::transfer::DeviceBytes;
use crate::error::{Error, Result, from_nvrtc};

/// What the pipelines and arrays of one backend share.
pub(crate) struct Gpu {
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) name: String,
    compiler: Compiler,
    /// By source text.
    kernels: Mutex<HashMap<(Dialect, String), CudaFunction>>,
    /// Made for the first product.
    blas: Mutex<Option<Arc<Blas>>>,
    staging: Mutex<Option<PinnedBuffer<u8>>>,
}

impl Gpu {
    pub(crate) fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let compiler = Compiler::new(stream.context().compute_capability()?).map_err(from_nvrtc)?;
        let (major, minor) = compiler.oldest_driver();
        let needed = Version::new(major, minor);
        let found = Driver::get().map_err(cuda_graph::Error::from)?.version();
        if found < needed {
            return Err(Error::NvrtcTooNew { needed, found });
        }
        Ok(Self {
            stream: Arc::clone(stream),
            name: stream.context().name()?,
            compiler,
            kernels: Mutex::default(),
            blas: Mutex::default(),
            staging: Mutex::default(),
        })
    }

    /// The function of each source, and how many of them had to be compiled.
    fn functions(
        &self,
        dialect: Dialect,
        sources: &[Source],
    ) -> Result<(Vec<CudaFunction>, usize)> {
        let key = |source: &Source| (dialect, source.text.clone());
        let missing: Vec<_> = {
            let kernels = lock(&self.kernels);
            sources
                .iter()
                .filter(|source| !kernels.contains_key(&key(source)))
                .collect()
        };
        if !missing.is_empty() {
            let _span = tracing::debug_span!("compile", kernels = missing.len()).entered();
            // They are compiled together, because NVRTC's fixed cost is that of several kernels.
            let code = self
                .compiler
                .compile(&dialect.module(missing.iter().copied()))
                .map_err(from_nvrtc)?;
            let module = self.stream.context().load_module(code)?;
            let loaded = missing.iter().try_for_each(|source| {
                let function = module.load_function(&source.name)?;
                lock(&self.kernels).entry(key(source)).or_insert(function);
                Ok::<_, Error>(())
            });
            // This is its last owner if another thread has loaded the same kernels meanwhile.
            cuda_graph::release_later(module);
            loaded?;
        }
        let kernels = lock(&self.kernels);
        Ok((
            sources
                .iter()
                .map(|source| kernels[&key(source)].clone())
                .collect(),
            missing.len(),
        ))
    }

    /// Runs `prepare`, which allocates and uploads on the stream that it is given.
    ///
    /// A capture forbids that to its own thread, so during one another thread does it.
    fn outside_capture<R: Send>(
        &self,
        prepare: impl FnOnce(&Arc<CudaStream>) -> Result<R> + Send,
    ) -> Result<R> {
        if !Capture::is_open_on(&self.stream)? {
            return prepare(&self.stream);
        }
        let on_helper_thread = || {
            let stream = self.stream.context().per_thread_stream();
            let prepared = prepare(&stream);
            stream.synchronize()?;
            prepared
        };
        thread::scope(|scope| {
            let helper = thread::Builder::new().spawn_scoped(scope, on_helper_thread);
            // If no thread can start, report the capture: the caller can still do this work before
            // it.
            let helper = helper.map_err(|_| cuda_graph::Error::InCapture)?;
            helper.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    fn blas(&self, stream: &Arc<CudaStream>) -> Result<Arc<Blas>> {
        match &mut *lock(&self.blas) {
            Some(blas) => Ok(Arc::clone(blas)),
            vacant => Ok(Arc::clone(vacant.insert(Arc::new(Blas::new(stream)?)))),
        }
    }
}

impl Drop for Gpu {
    /// Unloading a module or destroying cuBLAS's handle would end a capture.
    fn drop(&mut self) {
        let kernels = std::mem::take(&mut *lock(&self.kernels));
        cuda_graph::release_later((kernels, lock(&self.blas).take()));
        cuda_graph::reclaim();
    }
}

/// Ignores poisoning: a panic cannot leave any value behind these locks half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu")
            .field("name", &self.name)
            .field("compiler", &self.compiler)
            .finish_non_exhaustive()
    }
}
