//! A graph as plain data: nodes, edges, labels, accesses and owners. No driver is involved.

mod change;
mod description;
mod hazards;
mod op;
mod schedule;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

pub(crate) use self::description::{Description, MAX_NODES, Scope, Site};
pub(crate) use self::hazards::{Checker, check_accesses};
pub(crate) use self::op::{Control, Function, KernelCall, LateArgument, Op, Work};
pub(crate) use self::schedule::Schedule;
