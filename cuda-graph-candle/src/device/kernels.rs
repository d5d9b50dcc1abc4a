//! Compiles and loads generated kernels, each only once while it is in use.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;

use cuda_graph::RawFunction;
use cuda_graph::cudarc::driver::CudaContext;
use cuda_graph::cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};
use cuda_graph::cudarc::driver::sys::CUfunction_attribute::{
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
};
use cuda_graph::cudarc::nvrtc::Ptx;
use cuda_graph_compiler::emit::Source;
use cuda_graph_compiler::nvrtc::Compiler;
use cuda_graph_compiler::specialize::{self, Gpu};
use rustc_hash::FxHashMap;

use super::helpers::describe;
use crate::trace::Function;

/// The shared memory that is left for a kernel's own static declarations.
const STATIC_SHARED_BYTES: i32 = 8 << 10;
/// Kernels overlap on a multiprocessor only if they divide its cache and shared memory alike.
const SHARED_PERCENT: i32 = 25;
/// If a block needs more shared memory than this, too few blocks fit in `SHARED_PERCENT`.
const LITTLE_SHARED_BYTES: u32 = 24 << 10;

pub(crate) struct Kernels {
    context: Arc<CudaContext>,
    compiler: Compiler,
    pub(crate) gpu: Gpu,
    /// By name, which has a hash of the text.
    loaded: FxHashMap<String, Weak<Function>>,
    pub(crate) compiled: u64,
}

impl Kernels {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self, String> {
        let attribute = |attribute| {
            context
                .attribute(attribute)
                .map_err(|error| error.to_string())
        };
        let capability = context
            .compute_capability()
            .map_err(|error| error.to_string())?;
        Ok(Self {
            context: context.clone(),
            compiler: Compiler::new(capability).map_err(|error| error.to_string())?,
            gpu: Gpu {
                multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                    .max(1)
                    .into(),
                shared_bytes: (attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                    - STATIC_SHARED_BYTES)
                    .into(),
            },
            loaded: FxHashMap::default(),
            compiled: 0,
        })
    }

    pub(crate) fn await_predecessors(&self) -> bool {
        self.compiler.awaits_predecessor()
    }

    /// Each source comes with the shared memory that its launches ask for.
    pub(crate) fn load(
        &mut self,
        sources: &[(&Source, u32)],
    ) -> Result<Vec<Arc<Function>>, String> {
        self.loaded
            .retain(|_, function| function.strong_count() > 0);
        let (mut ready, mut missing) = (FxHashMap::default(), FxHashMap::default());
        for &(source, shared_bytes) in sources {
            match self.loaded.get(&source.name).and_then(Weak::upgrade) {
                Some(function) => _ = ready.insert(&source.name, function),
                None => _ = missing.insert(&source.name, (source, shared_bytes)),
            }
        }
        let missing = Vec::from_iter(missing.into_values());
        for (&(source, shared_bytes), code) in missing.iter().zip(self.compile(&missing)) {
            let function = (self.function(code?, &source.name, shared_bytes))
                .map_err(|error| format!("{} could not be loaded: {error}", source.name))?;
            self.compiled += 1;
            self.loaded
                .insert(source.name.clone(), Arc::downgrade(&function));
            ready.insert(&source.name, function);
        }
        Ok(sources
            .iter()
            .map(|(source, _)| ready[&source.name].clone())
            .collect())
    }

    /// Uses all cores.
    fn compile(
        &self,
        sources: &[(&Source, u32)],
    ) -> impl Iterator<Item = Result<Ptx, String>> + use<> {
        let (results, next) = (
            Vec::from_iter(sources.iter().map(|_| OnceLock::new())),
            AtomicUsize::new(0),
        );
        let compiler = &self.compiler;
        let work = || {
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            for number in numbers.take_while(|&number| number < sources.len()) {
                let source = sources[number].0;
                tracing::trace!(source.name, source.text, "compiling");
                let code = compiler.compile(&specialize::module([source]));
                _ = results[number].set(code.map_err(|error| error.to_string()));
            }
        };
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        thread::scope(|scope| {
            // If a thread cannot start, the others do its share.
            (1..cores.min(sources.len()))
                .for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
            work();
        });
        results.into_iter().filter_map(OnceLock::into_inner)
    }

    fn function(
        &self,
        code: Ptx,
        name: &str,
        shared_bytes: u32,
    ) -> cuda_graph::Result<Arc<Function>> {
        let function = self.context.load_module(code)?.load_function(name)?;
        let (attribute, value) = match shared_bytes {
            ..=LITTLE_SHARED_BYTES => (
                CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                SHARED_PERCENT,
            ),
            _ => (
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_bytes.cast_signed(),
            ),
        };
        function.set_attribute(attribute, value)?;
        let handle = function.cu_function();
        // SAFETY: the function is of this context, and keeps its module loaded.
        let loaded = unsafe { RawFunction::new(&self.context, handle.cast(), function) }?;
        Ok(describe(handle.expose_provenance(), loaded, false))
    }
}
