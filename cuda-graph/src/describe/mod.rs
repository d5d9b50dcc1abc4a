//! A graph as plain data: nodes, edges, labels, accesses and owners. No driver is involved.

mod change;
mod description;
mod handle;
mod hazards;
mod op;
mod schedule;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

pub use self::handle::{Node, NodeId};
pub(crate) use self::op::{Kind, Op};

pub(crate) use self::description::{Description, MAX_NODES, Scope, Site};
pub(crate) use self::hazards::check_accesses;
pub(crate) use self::op::{Attributes, Control, Form, Function, KernelCall, Late, Work};
pub(crate) use self::schedule::Schedule;
