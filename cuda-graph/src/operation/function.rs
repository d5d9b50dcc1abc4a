//! The functions that kernel calls launch.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use cuda_graph_sys::CUfunction;
use cudarc::driver::{CudaContext, CudaFunction};

use crate::Result;
use crate::describe::{Function, Op, Work};
use crate::driver::{self, ContextId, FunctionFacts, Handle};
use crate::own::{Activity, Owner};

/// A kernel function that cudarc did not load, for [`Kernel::from_raw`](crate::Kernel::from_raw).
///
/// Making one asks the driver about the function. Clones share the answers.
#[derive(Clone)]
pub struct RawFunction(pub(super) Arc<Function>);

impl RawFunction {
    /// Wraps the driver's handle. `owner` lives as long as any clone, graph or launch needs it.
    ///
    /// # Errors
    ///
    /// If the driver cannot describe the function.
    ///
    /// # Safety
    ///
    /// `handle` must be a function of `context`, and stay loaded for as long as `owner` lives.
    pub unsafe fn new(
        context: &Arc<CudaContext>,
        handle: CUfunction,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let owner = Owner::new((owner, context.clone()));
        Activity::allow_driver()?;
        driver::bind(context)?;
        Ok(Self(Arc::new(Function {
            handle: Handle(handle),
            context: ContextId::of(context),
            // SAFETY: by the caller's contract.
            facts: unsafe { FunctionFacts::query(handle) }?,
            _module: owner,
        })))
    }

    /// The function's name, demangled if it is C++, without its parameter list.
    pub fn name(&self) -> String {
        crate::node::demangled(&self.0.facts.mangled_name)
    }

    /// The size in bytes of each of its parameters.
    pub fn parameter_sizes(&self) -> &[usize] {
        &self.0.facts.parameter_sizes
    }

    /// The most threads that one of its blocks can have.
    pub fn max_threads(&self) -> u32 {
        self.0.facts.max_threads
    }
}

impl fmt::Debug for RawFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawFunction").field(&self.name()).finish()
    }
}

/// The functions that have been looked up, so that a kernel used many times is queried once.
#[derive(Default)]
pub(crate) struct Functions(rustc_hash::FxHashMap<usize, Arc<Function>>);

impl Functions {
    /// Knows the function that `op` launches.
    pub(crate) fn of(op: Option<&Op>) -> Self {
        let mut functions = Self::default();
        if let Some(Work::Kernel(call)) = op.map(|op| &op.work) {
            functions
                .0
                .insert(call.function.handle.0.addr(), call.function.clone());
        }
        functions
    }

    pub(super) fn look_up(&mut self, function: &CudaFunction) -> Result<Arc<Function>> {
        let handle: Handle<cuda_graph_sys::CUfunc_st> = Handle(function.cu_function().cast());
        if let Some(known) = self.0.get(&handle.0.addr()) {
            return Ok(known.clone());
        }
        let new = Arc::new(Function {
            handle,
            context: driver::context_of(function)?,
            facts: FunctionFacts::of(function)?,
            _module: Owner::new(function.clone()),
        });
        self.0.insert(handle.0.addr(), new.clone());
        Ok(new)
    }
}
