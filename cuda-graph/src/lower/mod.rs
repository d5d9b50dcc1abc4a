//! Turns a description into a driver graph.
//!
//! - A child's nodes are added to its parent, since the driver nests no graph with conditionals.
//! - A conditional gets a setter kernel before it, and a loop another at the end of its body.
//! - A temporary in a body becomes memory that the executable owns.
//! - A segment becomes a child node, or the whole graph if nothing else is in it.
//! - Branches beyond a fork's width of 128 are queued behind earlier ones.
//!
//! # Safety
//!
//! Every `unsafe` block here adds to a driver graph, and rests on the same facts. Node handles come
//! from the graph that they are used with, because edges stay within a scope. Arguments were checked
//! against their kernels. All that a node names is owned by the description or the [`Bindings`],
//! which an executable keeps until its launches have ended.
#![allow(unsafe_code)]

mod bindings;
mod callback;
mod export;
mod trim;
mod width;

use std::collections::BTreeSet;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use cuda_graph_sys::{CUgraphConditionalNodeType as ConditionalType, Version};

use self::width::Width;
use crate::builtins::Setter;
use crate::describe::{Control, Description, Scope, Site, Work};
use crate::driver::{self, GraphRef, Handle, NodeHandle, NodeParams, RawGraph};
use crate::error::{blame, unnamed};
use crate::memory::check_room;
use crate::own::Deferred;
use crate::recording::{Recording, SharedGraph};
use crate::{Graph, Problem, Result};

pub(crate) use self::bindings::Bindings;
pub(crate) use self::callback::{HostCall, Panics};
pub use self::export::ExportedGraph;
pub(crate) use self::trim::trimmed;

pub(crate) struct Lowered {
    pub(crate) source: Source,
    pub(crate) bindings: Bindings,
    /// The addresses of the allocation nodes that have no free node.
    pub(crate) unfreed: Vec<u64>,
    pub(crate) reservation: Reservation,
}

/// A driver graph, and the node in it for each node of the description.
pub(crate) struct Source {
    pub(crate) graph: SharedGraph,
    /// Empty when the graph is the description's only segment.
    pub(crate) nodes: Vec<NodeHandle>,
}

impl Source {
    /// The nodes of the segment at `index`. `graph` is this source's, locked.
    pub(crate) fn captured_nodes(
        &self,
        graph: GraphRef<'_>,
        index: usize,
    ) -> Result<Vec<NodeHandle>> {
        match self.nodes.get(index) {
            // SAFETY: the node is one of this graph's, and the driver checks that it is a child.
            Some(&node) => unsafe { graph.child(node) }?.nodes(),
            None => graph.nodes(),
        }
    }

    /// Finds a node that the driver has named in an error.
    pub(crate) fn site_of(&self, node: NodeHandle) -> Option<Site> {
        if self.nodes.is_empty() {
            let nodes = self.graph.with(|graph| graph.nodes()).ok()?;
            let part = Some(nodes.iter().position(|other| *other == node)?);
            return Some(Site { index: 0, part });
        }
        // A child shares its last node's handle, and comes before it.
        self.nodes
            .iter()
            .rposition(|other| *other == node)
            .map(Site::from)
    }
}

/// Reserves a single-use segment for one lowering. Dropping it cancels the reservation, so call
/// `keep` once the driver has accepted the graph.
#[derive(Default)]
pub(crate) struct Reservation(Option<Arc<Recording>>);

impl Reservation {
    pub(crate) fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(recording) = &self.0 {
            recording.cancel_reservation();
        }
    }
}

/// Makes the driver graph. This uses up a single-use segment, unless that is the whole graph, in
/// which case it is only reserved.
pub(crate) fn lower(graph: &Graph, panics: &Panics) -> Result<Lowered> {
    graph.require_complete()?;
    let context = graph.home.lane().context();
    context.bind()?;
    let mut lowering = Lowering {
        graph,
        description: &graph.description,
        bindings: Bindings::new(context, panics),
        nodes: Vec::new(),
        unfreed: BTreeSet::new(),
        allocations: Vec::new(),
    };
    let mut reservation = Reservation::default();
    let driver_graph = match graph
        .description
        .sole_segment()
        .and_then(|node| node.op.recording())
    {
        Some(recording) => (lowering.sole_segment(recording, &mut reservation))
            .map_err(|e| blame(e, || graph.description.name(0)))?,
        None => {
            lowering.nodes = vec![Handle(ptr::null_mut()); graph.description.nodes.len()];
            let root = SharedGraph::new(Deferred::new(RawGraph::new(context.cudarc())?));
            root.with(|root| lowering.scope(root, None, &[], false))?;
            root
        }
    };
    let recordings = graph
        .description
        .nodes
        .iter()
        .filter_map(|node| node.op.recording());
    let captured = recordings.flat_map(|recording| &recording.audit.allocations);
    lowering.allocations.extend(captured.cloned());
    check_room(context.cudarc(), lowering.allocations)?;
    Ok(Lowered {
        source: Source {
            graph: driver_graph,
            nodes: lowering.nodes,
        },
        bindings: lowering.bindings,
        unfreed: Vec::from_iter(lowering.unfreed),
        reservation,
    })
}

struct Lowering<'a> {
    graph: &'a Graph,
    description: &'a Description,
    bindings: Bindings,
    /// For each node, the driver node whose end is its end.
    nodes: Vec<NodeHandle>,
    unfreed: BTreeSet<u64>,
    allocations: Vec<Range<u64>>,
}

impl Lowering<'_> {
    /// Adds the nodes of `scope`, its first ones after `entry`, and returns its last ones.
    fn scope(
        &mut self,
        graph: GraphRef<'_>,
        scope: Scope,
        entry: &[NodeHandle],
        as_chain: bool,
    ) -> Result<Vec<NodeHandle>> {
        let (description, order) = (self.description, self.graph.schedule.order(scope));
        let mut after = Vec::new();
        let mut width = (!as_chain && !self.graph.schedule.is_sequential).then(Width::default);
        for (position, &index) in order.iter().enumerate() {
            let earlier = &description.nodes[index].after;
            let in_full = earlier
                .iter()
                .filter(|&&from| !description.is_programmatic(from, index));
            after.clear();
            let starts_early =
                |from| earlier.contains(from) && description.is_programmatic(*from, index);
            let queued_behind = (width.as_mut()).and_then(|width| width.place(description, index));
            match order[..position]
                .last()
                .filter(|_| as_chain)
                .or(queued_behind.as_ref())
            {
                Some(previous) if !starts_early(previous) => after.push(self.nodes[*previous]),
                _ if earlier.is_empty() => after.extend(entry),
                _ => after.extend(in_full.map(|&from| self.nodes[from])),
            }
            self.nodes[index] = (self.node(graph, index, &after, as_chain))
                .map_err(|error| blame(error, || description.name(index)))?;
        }
        if scope.is_none() {
            return Ok(Vec::new());
        }
        if as_chain {
            return Ok(Vec::from_iter(order.last().map(|&index| self.nodes[index])));
        }
        let followed: rustc_hash::FxHashSet<_> = order
            .iter()
            .flat_map(|&index| &description.nodes[index].after)
            .collect();
        let last = order.iter().filter(|index| !followed.contains(index));
        Ok(last.map(|&index| self.nodes[index]).collect())
    }

    /// Whether there is a conditional among the nodes of `scope`, or of its children.
    fn holds_conditional(&self, scope: Scope) -> bool {
        let order = self.graph.schedule.order(scope);
        order
            .iter()
            .any(|&index| match self.description.nodes[index].op.work {
                Work::Conditional(_) => true,
                Work::Child => self.holds_conditional(Some((index, 0))),
                _ => false,
            })
    }

    fn node(
        &mut self,
        graph: GraphRef<'_>,
        index: usize,
        after: &[NodeHandle],
        as_chain: bool,
    ) -> Result<NodeHandle> {
        let description = self.description;
        let node = &description.nodes[index];
        match &node.op.work {
            Work::Child => {
                let entry = (!after.is_empty())
                    .then(|| join(graph, after))
                    .transpose()?;
                match &self.scope(graph, Some((index, 0)), entry.as_slice(), as_chain)?[..] {
                    // It needs a node of its own, or a follower could wait for `entry` twice.
                    [] => add(graph, entry.as_slice(), &NodeParams::Empty),
                    last => join(graph, last),
                }
            }
            Work::Conditional(control) => self.conditional(graph, index, *control, after),
            Work::Segment(recording) => self.segment(graph, index, recording, after, as_chain),
            Work::Alloc | Work::Free => self.temporary(graph, index, after),
            _ => {
                let (params, call) = self.bindings.params(description, index.into(), &node.op)?;
                self.bindings
                    .host_calls
                    .extend(call.map(|call| (index.into(), call)));
                let added = add(graph, after, &params)?;
                for &from in node
                    .after
                    .iter()
                    .filter(|&&from| description.is_programmatic(from, index))
                {
                    // SAFETY: see the module. The kernel's author has promised the wait.
                    unsafe { graph.add_programmatic_edge(self.nodes[from], added) }?;
                }
                Ok(added)
            }
        }
    }

    fn temporary(
        &mut self,
        graph: GraphRef<'_>,
        index: usize,
        after: &[NodeHandle],
    ) -> Result<NodeHandle> {
        let node = &self.description.nodes[index];
        let access = &node.op.accesses[0];
        let (key, bytes) = ((node.scope, access.serial()), access.footprint.width);
        let (added, address) = match (&node.op.work, self.description.is_in_body(node.scope)) {
            (Work::Alloc, true) => (
                add(graph, after, &NodeParams::Empty)?,
                self.bindings.allocate(bytes)?,
            ),
            (Work::Alloc, false) => {
                // SAFETY: see the module.
                let (added, address) = unsafe { graph.add_alloc(after, bytes) }?;
                self.unfreed.insert(address);
                self.allocations.push(address..address + bytes as u64);
                (added, address)
            }
            (_, true) => return add(graph, after, &NodeParams::Empty),
            (_, false) => {
                let address = self.bindings.temporaries[&key];
                self.unfreed.remove(&address);
                // SAFETY: see the module. The hazard check has put it after every use.
                return unsafe { graph.add_free(after, address) };
            }
        };
        self.bindings.temporaries.insert(key, address);
        Ok(added)
    }

    fn conditional(
        &mut self,
        graph: GraphRef<'_>,
        index: usize,
        control: Control,
        after: &[NodeHandle],
    ) -> Result<NodeHandle> {
        let (description, context) = (self.description, self.bindings.context.clone());
        let (node, builtins) = (&description.nodes[index], context.builtins()?);
        let (kind, max_passes) = match control {
            Control::If | Control::IfElse => (ConditionalType::CU_GRAPH_COND_TYPE_IF, None),
            Control::Switch { .. } => (ConditionalType::CU_GRAPH_COND_TYPE_SWITCH, None),
            Control::While { max_passes } => {
                (ConditionalType::CU_GRAPH_COND_TYPE_WHILE, max_passes)
            }
            Control::Repeat { passes } => (ConditionalType::CU_GRAPH_COND_TYPE_WHILE, Some(passes)),
        };
        let flag = node.op.accesses.first();
        let setter = Setter {
            condition: graph.new_condition()?,
            flag: flag.map_or(Ok(0), |flag| {
                self.bindings.address(description, node.scope, flag)
            })?,
            flag_is_byte: flag.is_some_and(|flag| flag.footprint.width == 1),
            is_selector: matches!(control, Control::Switch { .. }),
            cap: match max_passes {
                Some(max) => Some((self.bindings.allocate(size_of::<u32>())?, max)),
                None => None,
            },
            ends_pass: false,
            starts_count: flag.is_none(),
        };
        self.bindings.conditions.insert(index, setter.condition);
        let armed = add(graph, after, &builtins.set_condition(setter))?;
        // SAFETY: see the module. The condition has just been made for this node.
        let (added, bodies) =
            unsafe { graph.add_conditional(&[armed], setter.condition, kind, control.bodies()) }?;

        for (number, body) in bodies.into_iter().enumerate() {
            let scope = Some((index, number));
            // The device can hang in a body that has both branches and a conditional.
            let last = self.scope(body, scope, &[], self.holds_conditional(scope))?;
            let closing = match control {
                _ if control.is_loop() => self.end_of_pass(index, setter),
                // An empty body hangs drivers before 12.8.
                _ => last.is_empty().then(Setter::default),
            };
            if let Some(closing) = closing {
                add(body, &last, &builtins.set_condition(closing))?;
            }
        }
        Ok(added)
    }

    /// The setter that ends each pass of the loop at `index`, if it needs one.
    fn end_of_pass(&self, index: usize, entry: Setter) -> Option<Setter> {
        let sets_itself = self.graph.schedule.self_setting_loops.contains(&index);
        (!sets_itself || entry.cap.is_some()).then_some(Setter {
            flag: if sets_itself { 0 } else { entry.flag },
            ends_pass: true,
            starts_count: false,
            ..entry
        })
    }

    fn segment(
        &mut self,
        graph: GraphRef<'_>,
        index: usize,
        recording: &Recording,
        after: &[NodeHandle],
        as_chain: bool,
    ) -> Result<NodeHandle> {
        let added = if recording.audit.single_use {
            let feature = "mixing captured allocations with other nodes";
            Problem::require(feature, Version::new(12, 9), driver::version()?).map_err(unnamed)?;
            // It can no longer be read once its parent has it.
            recording.outline().and(recording.parameters())?;
            recording.reserve()?;
            // SAFETY: see the module. `reserve` has shown that nothing else has used it.
            unsafe { graph.add_moved_child(after, &mut recording.graph.lock()) }
                .inspect_err(|_| recording.cancel_reservation())?
        } else {
            // SAFETY: see the module.
            let embed = |child: GraphRef<'_>| unsafe { graph.add_cloned_child(after, child) };
            if as_chain {
                let clone = recording.graph.try_clone()?;
                clone.with(|clone| driver::make_chain(clone).and_then(|()| embed(clone)))?
            } else {
                recording.graph.with(embed)?
            }
        };
        // SAFETY: see the module.
        self.apply_edits(unsafe { graph.child(added) }?, index)?;
        Ok(added)
    }

    fn sole_segment(
        &mut self,
        recording: &Arc<Recording>,
        reservation: &mut Reservation,
    ) -> Result<SharedGraph> {
        if recording.audit.single_use {
            recording.reserve()?;
            *reservation = Reservation(Some(recording.clone()));
        }
        if self.description.nodes[0].edits.is_empty() {
            return Ok(recording.graph.clone());
        }
        let copy = recording.graph.try_clone()?;
        copy.with(|copy| self.apply_edits(copy, 0))?;
        Ok(copy)
    }

    fn apply_edits(&mut self, copy: GraphRef<'_>, index: usize) -> Result<()> {
        let edits = &self.description.nodes[index].edits;
        if edits.is_empty() {
            return Ok(());
        }
        let captured = copy.nodes()?;
        for (&part, op) in edits {
            let site = Site {
                index,
                part: Some(part),
            };
            let (params, call) = self.bindings.params(self.description, site, op)?;
            self.bindings
                .host_calls
                .extend(call.map(|call| (site, call)));
            // SAFETY: see the module. An edit has the form of the node that it replaces.
            unsafe { copy.set(captured[part], &params) }?;
        }
        Ok(())
    }
}

fn add(graph: GraphRef<'_>, after: &[NodeHandle], params: &NodeParams<'_>) -> Result<NodeHandle> {
    // SAFETY: see the module.
    unsafe { graph.add(after, params) }
}

/// One node that ends when all of `nodes` have.
fn join(graph: GraphRef<'_>, nodes: &[NodeHandle]) -> Result<NodeHandle> {
    match nodes {
        [only] => Ok(*only),
        _ => add(graph, nodes, &NodeParams::Empty),
    }
}
