//! The operations that a node can be given, when it is added and when it is updated.

mod function;
mod host;
mod kernel;
mod lookup;
mod transfer;

use crate::describe::{Op, Work};
use crate::error::unnamed;
use crate::node::Kind;
use crate::{Graph, Result};

pub(crate) use self::function::Functions;
pub use self::function::RawFunction;
pub use self::host::{Callback, RecordEvent, WaitEvent};
pub use self::kernel::Kernel;
pub use self::transfer::{Fill, Memcpy};

/// What a node does: a [`Kernel`], [`Memcpy`], [`Fill`], [`Callback`], [`RecordEvent`],
/// [`WaitEvent`], captured [`Segment`](crate::Segment), or a child [`Graph`].
///
/// Mistakes in one are reported when it is added or set, under the node's label.
#[expect(private_bounds, reason = "sealed")]
pub trait Operation: Describe {}

/// The operations that an executable can [switch off](crate::Executable::set_enabled).
pub trait Switchable: Operation {}

impl Switchable for Kernel {}
impl Switchable for Memcpy {}
impl Switchable for Fill {}

pub(crate) trait Describe {
    const KIND: Kind;

    /// Returns the op, and the nodes that go inside it. The caller adds the node's name to errors.
    fn describe(self, functions: &mut Functions) -> Result<(Op, Option<Graph>)>;
}

/// Makes an operation of a type that needs no driver to describe itself.
macro_rules! operations {
    ($($type:ident as $kind:ident: $op:expr;)*) => {$(
        impl Operation for $type {}

        impl Describe for $type {
            const KIND: Kind = Kind::$kind;

            fn describe(self, _: &mut Functions) -> Result<(Op, Option<Graph>)> {
                let op: fn(Self) -> Result<Op, crate::Problem> = $op;
                Ok((op(self).map_err(unnamed)?, None))
            }
        }
    )*};
}

operations! {
    Memcpy as Copy: Memcpy::into_op;
    Fill as Fill: Fill::into_op;
    Callback as Callback: |callback| Ok(callback.into_op());
    RecordEvent as RecordEvent: |record| Ok(record.into_op());
    WaitEvent as WaitEvent: |wait| Ok(wait.into_op());
}

impl Operation for Graph {}

impl Describe for Graph {
    const KIND: Kind = Kind::Child;

    fn describe(self, _: &mut Functions) -> Result<(Op, Option<Graph>)> {
        let op = Op {
            owners: self.description.owners.clone(),
            ..Op::new(Work::Child, Vec::new())
        };
        Ok((op, Some(self)))
    }
}
