//! Plain data about one node, which every layer from the driver up uses.

mod footprint;
mod form;
mod handle;
mod parameters;

pub use self::handle::{Node, NodeId};
pub use self::parameters::{KernelParameters, Parameters, Place};

pub(crate) use self::footprint::Footprint;
#[cfg(test)]
pub(crate) use self::footprint::tests as footprint_tests;
pub(crate) use self::form::{Attributes, Form, Kind};
pub(crate) use self::parameters::{demangled, one_line};
