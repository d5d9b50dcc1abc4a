//! Builds descriptions without a driver.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::LaunchConfig;

use super::{Control, Description, Function, KernelCall, Op, Schedule, Scope, Work};
use crate::driver::{FunctionFacts, Handle};
use crate::memory::{Allocation, Memory};
use crate::node::{Attributes, Footprint};
use crate::own::Owner;
use crate::sync::next_serial;
use crate::{Access, Result};

pub(crate) struct Bytes(Memory);

pub(crate) fn buffer(address: u64) -> Bytes {
    Bytes(Memory::Allocated(Allocation::imaginary(address, None)))
}

pub(crate) fn pinned() -> Bytes {
    Bytes(Memory::Allocated(Allocation::imaginary(4096, Some(4096))))
}

pub(crate) fn temporary() -> Bytes {
    Bytes(Memory::Temporary(next_serial(), Default::default()))
}

impl Bytes {
    pub(crate) fn access(&self, footprint: Footprint, writes: bool) -> Access {
        let memory = self.0.clone();
        Access {
            memory,
            footprint,
            writes,
            is_atomic: false,
        }
    }

    pub(crate) fn reads(&self, bytes: Range<usize>) -> Access {
        self.access(Footprint::row(bytes.start, bytes.len()), false)
    }

    pub(crate) fn writes(&self, bytes: Range<usize>) -> Access {
        self.access(Footprint::row(bytes.start, bytes.len()), true)
    }
}

pub(crate) fn kernel(name: &str, accesses: impl Into<Vec<Access>>) -> Op {
    kernel_with(name, accesses, Attributes::default())
}

pub(crate) fn kernel_with(
    name: &str,
    accesses: impl Into<Vec<Access>>,
    attributes: Attributes,
) -> Op {
    let function = Function {
        handle: Handle(ptr::null_mut()),
        facts: FunctionFacts {
            mangled_name: name.into(),
            ..FunctionFacts::default()
        },
        context: Default::default(),
        _module: Owner::new(()),
    };
    let call = KernelCall {
        function: Arc::new(function),
        config: LaunchConfig {
            grid_dim: (4, 2, 1),
            block_dim: (128, 1, 1),
            shared_mem_bytes: 0,
        },
        attributes,
        arguments: Vec::new(),
        late: Vec::new(),
    };
    Op::new(Work::Kernel(call), accesses.into())
}

pub(crate) fn fill(destination: Access) -> Op {
    Op::new(
        Work::Fill {
            value: 0,
            element_bytes: 4,
        },
        vec![destination],
    )
}

pub(crate) fn conditional(control: Control) -> Op {
    Op::new(Work::Conditional(control), vec![buffer(0).reads(0..4)])
}

#[derive(Default)]
pub(crate) struct Sketch(pub(crate) Description);

impl Sketch {
    /// An empty `label` means that the node has none.
    pub(crate) fn try_add(
        &mut self,
        label: &str,
        op: Op,
        scope: Scope,
        after: &[usize],
    ) -> Result<usize> {
        let label = Some(label)
            .filter(|label| !label.is_empty())
            .map(Into::into);
        self.0.push(Arc::new(op), label, scope, after.to_vec())
    }

    pub(crate) fn add(&mut self, label: &str, op: Op, scope: Scope, after: &[usize]) -> usize {
        self.try_add(label, op, scope, after).unwrap()
    }

    /// Adds a node after the latest one at the top level.
    pub(crate) fn then(&mut self, label: &str, op: Op) -> usize {
        let latest = self.0.nodes.iter().rposition(|node| node.scope.is_none());
        self.add(label, op, None, latest.as_slice())
    }

    /// The message with which finishing the graph fails, or an empty one.
    pub(crate) fn finish_error(&self) -> String {
        let checked =
            Schedule::new(&self.0).and_then(|schedule| super::check_accesses(&self.0, &schedule));
        checked
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default()
    }
}
