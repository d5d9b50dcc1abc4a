//! Bindings to the CUDA driver's graph, capture and user-object API, loaded at run time.
//!
//! ```
//! match cuda_graph_sys::Driver::get() {
//!     Ok(driver) => println!("the driver supports CUDA {}", driver.version()),
//!     Err(error) => println!("{error}"),
//! }
//! ```
//!
//! Most programs want the safe `cuda-graph` crate instead. This one differs from cudarc's bindings
//! in three ways:
//!
//! - It has one ABI, whichever CUDA version cudarc was built for: functions go by their versioned
//!   symbol names.
//! - A missing driver or symbol is a [`LoadError`], not a panic.
//! - C enums are integer newtypes, because a newer driver returns values that older headers lack.
//!
//! The generated code is committed, so a build needs neither the toolkit nor clang. Its types are
//! those of CUDA 13.0's headers, and stay so.

#[macro_use]
mod table;
mod load;
mod version;

#[allow(unsafe_code, missing_docs, missing_debug_implementations)]
#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!("generated/types.rs");
    include!("generated/functions.rs");
}

pub use generated::*;
pub use load::{Driver, LoadError};
pub use version::Version;
