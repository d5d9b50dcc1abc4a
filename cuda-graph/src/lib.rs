//! Safe CUDA graphs: record GPU work once, and replay it without launch overhead.
//!
//! ```no_run
//! use cuda_graph::{Buffer, Graph};
//!
//! let stream = cuda_graph::context(0)?.new_stream()?;
//! let x = Buffer::zeros(&stream, 1024)?;
//! let y = Buffer::zeros(&stream, 1024)?;
//!
//! let mut g = Graph::builder(&stream);
//! g.fill(&x, 1.0_f32)?;
//! g.label("keep a copy").copy(&x, &y)?;
//! let graph = g.finish()?;
//! println!("{graph}");
//!
//! let mut executable = graph.instantiate()?;
//! drop(x); // the executable keeps what it uses alive
//! executable.launch()?;
//! assert_eq!(y.to_vec()?, [1.0; 1024]);
//! # Ok::<(), cuda_graph::Error>(())
//! ```
//!
//! Start with [the guide](guide::core). Others cover [profiling](guide::profiling) and
//! [safety](guide::safety).
//!
//! # Scope
//!
//! The crate works on [cudarc]'s contexts and streams, and needs a driver for CUDA 12.4 or later at
//! run time. A graph owns its buffers, modules and callbacks for as long as any launch can use
//! them. Races between its nodes are refused when it is built, and its launches are ordered against
//! other work on the same buffers, on any stream.
//!
//! Two things cannot be checked, and are `unsafe`: describing a kernel call ([`Kernel::new`]), and
//! taking in foreign work or memory ([`Builder::capture`], [`Capture::begin`], [`AutoGraph::run`],
//! [`Segment::from_raw`], [`Buffer::from_raw`]).
//!
//! # Where to look
//!
//! | To | Use |
//! |---|---|
//! | replay existing cudarc, cuBLAS or NCCL code | [`Builder::capture`], or [`AutoGraph`] |
//! | add kernels, copies, callbacks, events or children | [`Builder::add`], [`Operation`] |
//! | run work side by side | [`Builder::fork`], [`Builder::after`] |
//! | branch or loop on the device | [`Builder::if_then`], [`Builder::while_loop`], [`Builder::repeat`] |
//! | point a node at other buffers | [`Executable::set`], or [`Executable::set_all`] for many |
//! | change everything but the shape | [`Executable::update`] |
//! | tie any value's life to a graph | [`Builder::keep`] |
//! | wait, poll or await | [`Executable::synchronize`], [`Completion`] |
//! | see what is in a graph | `Display`, [`Graph::to_dot`], [`Graph::nodes`] |
//! | see where its time goes | [`Executable::profile`] |
//! | show its kernels to ncu, cuda-gdb or the sanitizer | [`Graph::run_node_by_node`] |
//! | share memory or graphs with C++ | [`Buffer::from_raw`], [`Segment::from_raw`], [`Graph::export`] |

#[cfg(doc)]
pub mod guide;

mod auto;
mod build;
mod builtins;
mod capture;
#[cfg(feature = "nccl")]
mod communicator;
mod context;
mod describe;
mod driver;
mod error;
mod execute;
mod graph;
mod inspect;
mod lower;
mod memory;
mod node;
mod operation;
mod order;
mod own;
mod profile;
mod reclaim;
mod recording;
mod sync;

pub use {bytemuck, cuda_graph_sys as sys, cudarc};

pub use crate::auto::{AutoGraph, Call, Fallback, GraphCache, Mode, Report, Slot};
pub use crate::build::{Builder, Flag, Fork};
pub use crate::capture::{Capture, Segment};
#[cfg(feature = "nccl")]
pub use crate::communicator::{Communicator, CommunicatorGuard};
pub use crate::context::context;
pub use crate::error::{BoxError, CaptureError, DriverError, Error, Problem, Refusal, Result};
pub use crate::execute::{Completion, Executable, InstantiateOptions, Patch, Updated};
pub use crate::graph::Graph;
pub use crate::inspect::{DriverDotOptions, Edge, NodeInfo};
pub use crate::lower::ExportedGraph;
pub use crate::memory::{
    Access, Buffer, GraphMemory, HostGuard, HostGuardMut, IntoSliceError, Operand, PinnedBuffer,
    ReadGuard, Temporary, WriteGuard,
};
pub use crate::node::{KernelParameters, Node, NodeId, Parameters, Place};
pub use crate::operation::{
    Callback, Fill, Kernel, Memcpy, Operation, RawFunction, RecordEvent, Switchable, WaitEvent,
};
pub use crate::own::release_later;
pub use crate::profile::{NodeProfile, Profile};
pub use crate::reclaim::reclaim;

/// The same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x0067_7261_7068),
        failure_persistence: None,
        ..Default::default()
    }
}
