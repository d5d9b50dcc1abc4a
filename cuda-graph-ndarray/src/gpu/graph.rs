//! Adds a plan's steps to a graph.
//!
//! Why the kernels are safe: every index that they compute follows from shapes, or is read from an
//! array and compared with its axis's length before use. Tracing checked the shapes, and each slot's
//! buffer has its array's size.

#![allow(unsafe_code)]

use std::sync::Arc;

use cuda_graph::{Buffer, Builder, Kernel, Result};
use cuda_graph_compiler::emit::{Argument, THREADS};
use cuda_graph_compiler::plan::{Launch, Step};
use cudarc::driver::{CudaFunction, LaunchConfig};

use super::blas::Blas;

pub(super) struct Lowering<'a> {
    /// For each of the plan's sources.
    pub(super) functions: &'a [CudaFunction],
    /// For each of the plan's slots.
    pub(super) buffers: &'a [Buffer<u8>],
    pub(super) blas: Option<&'a Arc<Blas>>,
    /// Whether the functions may be launched before their predecessor has ended.
    pub(super) programmatic: bool,
}

impl Lowering<'_> {
    pub(super) fn add(&self, g: &mut Builder, steps: &[Step]) -> Result<()> {
        for step in steps {
            match step {
                Step::Launch(launch) => {
                    g.launch(self.kernel(launch))?;
                }
                Step::Product(product) => {
                    let blas = self
                        .blas
                        .expect("a plan with a product is loaded with cuBLAS");
                    let slots = [product.factors[0].0, product.factors[1].0, product.output];
                    g.label("dot")
                        .add(blas.record(product, slots.map(|slot| &self.buffers[slot.0]))?)?;
                }
                Step::Together(steps) => g.fork(|fork| {
                    steps
                        .chunks(1)
                        .try_for_each(|step| fork.branch(|g| self.add(g, step)))
                })?,
                Step::Loop { enter, body } => {
                    g.while_loop(&self.buffers[enter.0], |g| self.add(g, body))?;
                }
                Step::Branch {
                    predicate,
                    bodies: [then, otherwise],
                } => {
                    g.if_else(
                        &self.buffers[predicate.0],
                        |g| self.add(g, then),
                        |g| self.add(g, otherwise),
                    )?;
                }
            }
        }
        Ok(())
    }

    fn kernel(&self, launch: &Launch) -> Kernel {
        let config = LaunchConfig {
            grid_dim: (launch.grid.0, launch.grid.1, 1),
            block_dim: (THREADS as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the generator made the arguments together with the parameters, and declares each
        // pointer as it uses it. The module's note covers the bounds. Every kernel begins with
        // `await_predecessor`, and each pass of a loop has one thread set its handle.
        let kernel = unsafe { Kernel::new(&self.functions[launch.source], config) };
        let kernel = if self.programmatic {
            kernel.programmatic()
        } else {
            kernel
        };
        launch
            .arguments
            .iter()
            .fold(kernel, |kernel, argument| match *argument {
                Argument::Read(slot) => kernel.reads(&self.buffers[slot.0]),
                Argument::Write(slot) => kernel.writes(&self.buffers[slot.0]),
                Argument::Bits32(bits) => kernel.arg(bits),
                Argument::Bits64(bits) => kernel.arg(bits),
                Argument::LoopHandle => kernel.loop_handle(),
            })
    }
}
