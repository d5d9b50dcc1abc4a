//! The values that exist only for one lowering, and the driver parameters made from them.

use std::borrow::Cow;
use std::sync::Arc;

use cuda_graph_sys::CUDA_MEMSET_NODE_PARAMS;
use rustc_hash::FxHashMap;

use super::callback::{HostCall, Panics};
use crate::context::Context;
use crate::describe::{Description, LateArgument, Op, Scope, Site, Work};
use crate::driver::{NodeParams, copy_params};
use crate::error::unnamed;
use crate::memory::Allocation;
use crate::node::Kind;
use crate::{Access, Problem, Result};

/// What a lowered graph needs besides its description. It has to outlive every launch.
pub(crate) struct Bindings {
    pub(super) context: Arc<Context>,
    pub(super) panics: Panics,
    /// By the scope that allocates it, since a child that is added twice has the same serials.
    pub(crate) temporaries: FxHashMap<(Scope, u64), u64>,
    /// The driver's handle for each conditional node.
    pub(crate) conditions: FxHashMap<usize, u64>,
    /// Loop counters, and the temporaries of bodies.
    pub(super) scratch: Vec<Arc<Allocation>>,
    pub(crate) host_calls: FxHashMap<Site, Arc<HostCall>>,
}

impl Bindings {
    pub(crate) fn new(context: &Arc<Context>, panics: &Panics) -> Self {
        Self {
            context: context.clone(),
            panics: panics.clone(),
            temporaries: FxHashMap::default(),
            conditions: FxHashMap::default(),
            scratch: Vec::new(),
            host_calls: FxHashMap::default(),
        }
    }

    pub(super) fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let allocation = Allocation::ready(&self.context, bytes)?;
        let address = allocation.address;
        self.scratch.push(allocation);
        Ok(address)
    }

    pub(crate) fn address(
        &self,
        description: &Description,
        scope: Scope,
        access: &Access,
    ) -> Result<u64> {
        let temporary = || {
            let outer = description
                .enclosing(scope)
                .map(|owner| description.nodes[owner].scope);
            let mut scopes = [scope].into_iter().chain(outer);
            let start = scopes.find_map(|scope| self.temporaries.get(&(scope, access.serial())))?;
            Some(start + access.footprint.offset as u64)
        };
        access
            .address()
            .or_else(temporary)
            .ok_or_else(|| unnamed(Problem::DeadTemporary))
    }

    /// The parameters of `op` at `site`. A callback's come with the call that they point to.
    pub(crate) fn params<'a>(
        &self,
        description: &Description,
        site: Site,
        op: &'a Op,
    ) -> Result<(NodeParams<'a>, Option<Arc<HostCall>>)> {
        let scope = description.nodes[site.index].scope;
        let address = |access| self.address(description, scope, access);
        let params = match &op.work {
            _ if op.form().kind == Kind::Empty => NodeParams::Empty,
            Work::Kernel(call) => {
                let mut arguments = Cow::Borrowed(&call.arguments[..]);
                for &(offset, late) in &call.late {
                    let value = match late {
                        LateArgument::Address(index) => address(&op.accesses[index])?,
                        LateArgument::LoopHandle => *(description.innermost_loop(scope))
                            .and_then(|owner| self.conditions.get(&owner))
                            .ok_or_else(|| unnamed(Problem::NoLoop))?,
                    };
                    arguments.to_mut()[offset..][..8].copy_from_slice(&value.to_ne_bytes());
                }
                NodeParams::Kernel {
                    function: call.function.handle,
                    config: call.config,
                    arguments,
                    sizes: &call.function.facts.parameter_sizes,
                    attributes: call.attributes,
                }
            }
            Work::Copy => {
                let side = |access: &'a Access| match access.host_address() {
                    Some(host) => Ok((host as u64, true, &access.footprint)),
                    None => address(access).map(|device| (device, false, &access.footprint)),
                };
                NodeParams::Copy(copy_params([
                    side(&op.accesses[0])?,
                    side(&op.accesses[1])?,
                ]))
            }
            &Work::Fill {
                value,
                element_bytes,
            } => {
                let (start, footprint) = (address(&op.accesses[0])?, &op.accesses[0].footprint);
                // The driver's own fills cannot be disabled reliably, so one only replaces another.
                if site.part.is_none() || element_bytes == 8 {
                    (self.context.builtins()?).fill(start, footprint, value, element_bytes)
                } else {
                    NodeParams::Fill(CUDA_MEMSET_NODE_PARAMS {
                        dst: start,
                        pitch: if footprint.is_one_row() {
                            0
                        } else {
                            footprint.pitch
                        },
                        value: value as u32,
                        elementSize: element_bytes as u32,
                        width: footprint.width / element_bytes,
                        height: footprint.height,
                    })
                }
            }
            Work::Callback(run) => {
                let call = Arc::new(HostCall {
                    run: run.clone(),
                    node: description.name(site),
                    panics: self.panics.clone(),
                });
                return Ok((NodeParams::Host(call.params()), Some(call)));
            }
            Work::RecordEvent(event, _) => NodeParams::RecordEvent(*event),
            Work::WaitEvent(event) => NodeParams::WaitEvent(*event),
            Work::Empty
            | Work::Alloc
            | Work::Free
            | Work::Child
            | Work::Conditional(_)
            | Work::Segment(_) => NodeParams::Empty,
        };
        Ok((params, None))
    }
}
