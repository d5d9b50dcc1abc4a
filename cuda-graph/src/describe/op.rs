//! What a node does. An [`Op`] never changes: an update puts another in its place.

use std::sync::Arc;

use cuda_graph_sys::{CUevent_st, CUfunc_st};
use cudarc::driver::LaunchConfig;

use crate::Access;
use crate::driver::{ContextId, FunctionFacts, Handle};
use crate::memory::Allocation;
use crate::node::{Attributes, Form, Kind};
use crate::own::{Deferred, Owner};
use crate::recording::Recording;

pub(crate) struct Op {
    pub(crate) work: Work,
    /// For a copy: the source, then the destination. For a conditional: its flag.
    pub(crate) accesses: Vec<Access>,
    pub(crate) owners: Vec<Owner>,
}

pub(crate) enum Work {
    Kernel(KernelCall),
    Copy,
    Fill {
        value: u64,
        element_bytes: usize,
    },
    Callback(Arc<Deferred<Box<dyn Fn() + Send + Sync>>>),
    RecordEvent(Handle<CUevent_st>, ContextId),
    WaitEvent(Handle<CUevent_st>),
    Empty,
    Alloc,
    Free,
    /// The child's nodes are part of the same description.
    Child,
    Conditional(Control),
    Segment(Arc<Recording>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    If,
    IfElse,
    Switch {
        cases: usize,
    },
    While {
        max_passes: Option<u32>,
    },
    /// The one conditional that has no flag.
    Repeat {
        passes: u32,
    },
}

impl Control {
    pub(crate) fn bodies(self) -> usize {
        match self {
            Self::If | Self::While { .. } | Self::Repeat { .. } => 1,
            Self::IfElse => 2,
            Self::Switch { cases } => cases,
        }
    }

    pub(crate) fn is_loop(self) -> bool {
        matches!(self, Self::While { .. } | Self::Repeat { .. })
    }
}

pub(crate) struct KernelCall {
    pub(crate) function: Arc<Function>,
    pub(crate) config: LaunchConfig,
    pub(crate) attributes: Attributes,
    /// Back to back, with the sizes that the function declares.
    pub(crate) arguments: Vec<u8>,
    /// The offsets in `arguments` of the 8-byte values that only lowering knows.
    pub(crate) late: Vec<(usize, LateArgument)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum LateArgument {
    /// The address of a temporary, given by its index in the op's accesses.
    Address(usize),
    LoopHandle,
}

pub(crate) struct Function {
    pub(crate) handle: Handle<CUfunc_st>,
    pub(crate) facts: FunctionFacts,
    pub(crate) context: ContextId,
    pub(crate) _module: Owner,
}

impl Op {
    pub(crate) fn new(work: Work, accesses: Vec<Access>) -> Self {
        let owners = Vec::new();
        Self {
            work,
            accesses,
            owners,
        }
    }

    pub(crate) fn kind(&self) -> Kind {
        match self.work {
            Work::Kernel(_) => Kind::Kernel,
            Work::Copy => Kind::Copy,
            Work::Fill { .. } => Kind::Fill,
            Work::Callback(_) => Kind::Callback,
            Work::RecordEvent(..) => Kind::RecordEvent,
            Work::WaitEvent(_) => Kind::WaitEvent,
            Work::Empty => Kind::Empty,
            Work::Alloc => Kind::Alloc,
            Work::Free => Kind::Free,
            Work::Child => Kind::Child,
            Work::Conditional(_) => Kind::Conditional,
            Work::Segment(_) => Kind::Segment,
        }
    }

    pub(crate) fn form(&self) -> Form {
        match &self.work {
            // The driver refuses work of size zero.
            Work::Kernel(call) if <[u32; 3]>::from(call.config.grid_dim).contains(&0) => {
                Form::of(Kind::Empty)
            }
            Work::Copy | Work::Fill { .. } if self.accesses[0].footprint.is_empty() => {
                Form::of(Kind::Empty)
            }
            // The driver's fills have elements of up to 4 bytes, so this one is always a kernel,
            // and cannot replace a captured fill.
            Work::Fill {
                element_bytes: 8, ..
            } => Form::of(Kind::Kernel),
            Work::Kernel(call) => Form {
                kind: Kind::Kernel,
                attributes: call.attributes,
            },
            _ => Form::of(self.kind()),
        }
    }

    /// False for two conditionals that differ in more than a cap or a count.
    pub(crate) fn has_bodies_of(&self, other: &Self) -> bool {
        match (&self.work, &other.work) {
            (
                Work::Conditional(Control::While { .. }),
                Work::Conditional(Control::While { .. }),
            ) => true,
            (
                Work::Conditional(Control::Repeat { .. }),
                Work::Conditional(Control::Repeat { .. }),
            ) => true,
            (Work::Conditional(ours), Work::Conditional(theirs)) => ours == theirs,
            _ => true,
        }
    }

    pub(crate) fn recording(&self) -> Option<&Arc<Recording>> {
        match &self.work {
            Work::Segment(recording) => Some(recording),
            _ => None,
        }
    }

    pub(crate) fn is_single_use(&self) -> bool {
        self.recording()
            .is_some_and(|recording| recording.audit.single_use)
    }

    /// The memory that it uses besides temporaries, and whether it writes each.
    pub(crate) fn allocations(&self) -> impl Iterator<Item = (&Arc<Allocation>, bool)> {
        self.accesses
            .iter()
            .filter_map(|access| Some((access.allocation()?, access.writes)))
    }

    /// The contexts of all that it uses. An event of any context can be waited for.
    pub(crate) fn contexts(&self) -> impl Iterator<Item = ContextId> {
        let own = match &self.work {
            Work::Kernel(call) => Some(call.function.context),
            Work::RecordEvent(_, context) => Some(*context),
            Work::Segment(recording) => Some(recording.context.id()),
            _ => None,
        };
        self.allocations()
            .map(|(allocation, _)| allocation.context)
            .chain(own)
    }
}
