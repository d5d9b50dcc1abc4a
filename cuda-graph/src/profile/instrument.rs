//! Makes the copy of a graph that has a stamp before and after each node.
//!
//! Every edge of the copy passes through a stamp, so a node's time never includes that of a node
//! that it waits for. In a chain, one stamp ends a node and starts the next.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::readings::{Layout, Probe, Readings, Slot};
use crate::builtins::Clock;
use crate::describe::{Description, Function, KernelCall, Op, Schedule, Scope, Site, Work};
use crate::driver::{FunctionFacts, GraphRef, NodeParams};
use crate::error::blame;
use crate::own::{Deferred, Owner};
use crate::recording::{Recording, SharedGraph};
use crate::{Buffer, Graph, NodeId, Problem, Result};

/// The stamps in a row that show what a stamp itself takes.
pub(super) const CALIBRATION_STAMPS: usize = 10;
/// The host may still be sending a launch when it starts, and nodes would be charged for that wait.
/// So the copy first pauses, this long for each node.
const HEAD_START: Duration = Duration::from_micros(20);
const LONGEST_HEAD_START: Duration = Duration::from_millis(20);

pub(crate) struct Instrumented {
    pub(crate) graph: Graph,
    /// Where the disabled nodes are in `graph`.
    pub(crate) disabled: BTreeSet<Site>,
    /// They are valid after one launch of `graph`, on its stream and from this thread.
    pub(crate) readings: Readings,
}

pub(crate) fn instrument(graph: &Graph, disabled: &BTreeSet<Site>) -> Result<Instrumented> {
    let original = &*graph.description;
    if let Some(index) = original.first_single_use() {
        return Err(Problem::SingleUse.at(original.name(index)));
    }
    let context = graph.home.lane().context();
    context.bind()?;
    let mut layout = Layout::new(graph.nodes()?);
    let log = Buffer::zeros(graph.home.stream(), layout.words())?;
    let address = log.writes().address().unwrap_or_default();
    let clock = context.builtins()?.clock();
    let mut copier = Copier::new(original, &graph.schedule, clock, address, &mut layout);
    copier.run()?;
    let (mut copy, places) = (copier.copy, copier.places);
    copy.owners.push(Owner::new(log.writes()));

    for &site in disabled {
        layout.probes.remove(&original.id(site));
    }
    let moved = |site: &Site| Site {
        index: places[site.index],
        ..*site
    };
    Ok(Instrumented {
        graph: Graph::new(copy, graph.home.clone())?,
        disabled: disabled.iter().map(moved).collect(),
        readings: Readings::new(layout, log),
    })
}

/// A node of the copy that others can follow, with its slot if it is a stamp.
type Point = (usize, Option<Slot>);

pub(super) struct Copier<'a> {
    original: &'a Description,
    schedule: &'a Schedule,
    clock: Clock,
    log: u64,
    layout: &'a mut Layout,
    /// The executable's bindings keep the clock's module loaded, so this owner is empty.
    module: Owner,
    pub(super) copy: Description,
    /// For each node of the original, its index in the copy.
    places: Vec<usize>,
}

impl<'a> Copier<'a> {
    pub(super) fn new(
        original: &'a Description,
        schedule: &'a Schedule,
        clock: Clock,
        log: u64,
        layout: &'a mut Layout,
    ) -> Self {
        let mut copy = Description::default();
        (copy.context, copy.owners) = (original.context, original.owners.clone());
        Self {
            original,
            schedule,
            clock,
            log,
            layout,
            module: Owner::new(()),
            copy,
            places: vec![0; original.nodes.len()],
        }
    }

    pub(super) fn run(&mut self) -> Result<()> {
        let nodes = u32::try_from(self.layout.nodes.len()).unwrap_or(u32::MAX);
        let pause = self
            .clock
            .pause(HEAD_START.saturating_mul(nodes).min(LONGEST_HEAD_START));
        let first = self.add_builtin("pause", pause, None, Vec::new())?;
        let mut last = self.scope(None, None, Some((first, None)))?;
        for _ in 0..CALIBRATION_STAMPS {
            let (index, slot) = self.stamp(None, last)?;
            self.layout.calibration.push(slot);
            last = vec![index];
        }
        Ok(())
    }

    /// Copies the nodes of `from` into `to`, after `entry`. Returns the copy's last nodes there.
    fn scope(&mut self, from: Scope, to: Scope, entry: Option<Point>) -> Result<Vec<usize>> {
        let (original, order) = (self.original, self.schedule.order(from));
        // `None` stands for the entry.
        let mut followers = FxHashMap::<Option<usize>, usize>::default();
        for after in order.iter().map(|&index| &original.nodes[index].after) {
            let entered = after.is_empty().then_some(None);
            for earlier in after.iter().copied().map(Some).chain(entered) {
                *followers.entry(earlier).or_default() += 1;
            }
        }

        let mut ends = FxHashMap::<usize, Point>::default();
        let mut previous = None;
        for &index in order {
            let after = &original.nodes[index].after;
            let points = match &after[..] {
                [] => Vec::from_iter(entry),
                _ => after.iter().map(|earlier| ends[earlier]).collect(),
            };
            // Some bodies are lowered as chains, so nothing may come between the two in the order.
            let continues = after[..] == *previous.as_slice() && followers[&previous] == 1;
            let start = match points[..] {
                [(stamp, Some(slot))] if continues => (stamp, slot),
                _ => self.stamp(to, points.iter().map(|point| point.0).collect())?,
            };
            let bodies = self.node(index, to, start.0)?;
            let end = self.stamp(to, vec![self.places[index]])?;
            let probe = Probe {
                start: start.1,
                end: end.1,
                bodies,
            };
            self.layout.probes.insert(original.id(index), probe);
            ends.insert(index, (end.0, Some(end.1)));
            previous = Some(index);
        }
        let last = (order.iter()).filter(|&&index| !followers.contains_key(&Some(index)));
        Ok(last.map(|index| ends[index].0).collect())
    }

    /// Copies a node and all inside it. Returns the slots that count the passes of its bodies.
    fn node(&mut self, index: usize, to: Scope, start: usize) -> Result<Vec<Slot>> {
        let (original, node) = (self.original, &self.original.nodes[index]);
        let op = match node.op.recording() {
            Some(recording) => {
                let stamped = self.segment(index, recording);
                let stamped = stamped.map_err(|error| blame(error, || original.name(index)))?;
                let mut op = Op::new(Work::Segment(Arc::new(stamped)), node.op.accesses.clone());
                // Not deferred, or the original's graph could outlast a kept value whose drop waits
                // for that graph.
                op.owners.push(Owner::shared(node.op.clone()));
                Arc::new(op)
            }
            None => node.op.clone(),
        };
        // An error would otherwise give the node's position in the copy.
        let label = (node.label.clone()).unwrap_or_else(|| format!("#{index}").into());
        let place = self.copy.push(op, Some(label), to, vec![start])?;
        self.copy.nodes[place].edits = node.edits.clone();
        self.places[index] = place;

        match node.op.work {
            Work::Child => {
                self.scope(Some((index, 0)), Some((place, 0)), None)?;
                Ok(Vec::new())
            }
            Work::Conditional(control) => (0..control.bodies())
                .map(|body| {
                    let (entry, slot) = self.stamp(Some((place, body)), Vec::new())?;
                    let entry = Some((entry, Some(slot)));
                    self.scope(Some((index, body)), Some((place, body)), entry)?;
                    Ok(slot)
                })
                .collect(),
            _ => Ok(Vec::new()),
        }
    }

    /// The stamps come after the captured nodes in the order of creation, so those keep their parts.
    fn segment(&mut self, index: usize, recording: &Recording) -> Result<Recording> {
        let mut clone = Deferred::new(recording.graph.with(|graph| graph.try_clone())?);
        let graph = clone.get().expect("a clone has no parent");
        let original = self.original;
        let id = |part| original.id(Site { index, part });
        self.stamp_captured(graph, &recording.outline()?.edges, id)?;
        Recording::audited(SharedGraph::new(clone), recording.context.clone())
    }

    fn stamp_captured(
        &mut self,
        graph: GraphRef<'_>,
        edges: &[(usize, usize, bool)],
        id: impl Fn(Option<usize>) -> NodeId,
    ) -> Result<()> {
        let nodes = graph.nodes()?;
        let (mut after, mut followers) = (vec![Vec::new(); nodes.len()], vec![0; nodes.len()]);
        for &(from, to, _) in edges {
            // Two nodes can be joined by edges of several kinds.
            if after[to].last() != Some(&from) {
                after[to].push(from);
                followers[from] += 1;
            }
        }
        graph.remove_edges()?;

        let mut stamp = |after: &[_]| {
            let (params, slot) = self.next_stamp();
            // SAFETY: `after` are nodes of `graph`. A stamp writes only within the log, which the
            // copy's description owns.
            unsafe { graph.add(after, &params) }.map(|node| (node, slot))
        };
        let ends: Vec<_> = (nodes.iter().map(|&node| stamp(&[node]))).collect::<Result<_>>()?;
        let mut probes = Vec::new();
        for (part, &node) in nodes.iter().enumerate() {
            let start = match after[part][..] {
                [only] if followers[only] == 1 => ends[only],
                ref all => stamp(&Vec::from_iter(all.iter().map(|&from| ends[from].0)))?,
            };
            // SAFETY: both are nodes of `graph`. With this, every removed edge has a path again.
            unsafe { graph.add_edge(start.0, node) }?;
            let probe = Probe {
                start: start.1,
                end: ends[part].1,
                bodies: Vec::new(),
            };
            probes.push((id(Some(part)), probe));
        }
        self.layout.probes.extend(probes);
        Ok(())
    }

    fn next_stamp(&mut self) -> (NodeParams<'static>, Slot) {
        let stamp = self.layout.next_stamp(self.log);
        (self.clock.stamp(stamp), stamp.slot)
    }

    fn stamp(&mut self, scope: Scope, after: Vec<usize>) -> Result<(usize, Slot)> {
        let (params, slot) = self.next_stamp();
        Ok((self.add_builtin("stamp", params, scope, after)?, slot))
    }

    fn add_builtin(
        &mut self,
        name: &str,
        params: NodeParams<'static>,
        scope: Scope,
        mut after: Vec<usize>,
    ) -> Result<usize> {
        let NodeParams::Kernel {
            function: handle,
            config,
            arguments,
            sizes,
            attributes,
        } = params
        else {
            unreachable!("the clock has only kernels")
        };
        let function = Function {
            handle,
            facts: FunctionFacts {
                mangled_name: name.into(),
                parameter_sizes: sizes.to_vec(),
                ..FunctionFacts::default()
            },
            context: self.copy.context,
            _module: self.module.clone(),
        };
        let call = KernelCall {
            function: Arc::new(function),
            config,
            attributes,
            arguments: arguments.into_owned(),
            late: Vec::new(),
        };
        after.sort_unstable();
        let op = Arc::new(Op::new(Work::Kernel(call), Vec::new()));
        self.copy
            .push(op, Some("of the profile".into()), scope, after)
    }
}
