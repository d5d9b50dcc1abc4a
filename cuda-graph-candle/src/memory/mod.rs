//! The memory that steps work in, and the pins and watches that delay frees of all other memory.

#[cfg(feature = "cuda")]
pub(crate) mod arena;
mod classes;
pub(crate) mod leases;
pub(crate) mod pins;
#[cfg(feature = "cuda")]
pub(crate) mod pools;
mod ranges;
#[cfg(feature = "cuda")]
pub(crate) mod registry;
#[cfg(feature = "cuda")]
pub(crate) mod staging;
