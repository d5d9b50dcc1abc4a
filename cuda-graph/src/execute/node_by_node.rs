//! Runs a description on a stream, one node at a time, for tools that cannot see into a graph.
//!
//! # Safety
//!
//! The work is that of a launch, in one of the orders that its edges allow, and rests on the same
//! facts: arguments were checked against their kernels, the claims order the buffers, and the
//! description and the bindings own all that a node names until the stream has passed the last.

use cuda_graph_sys::{CUDA_MEMSET_NODE_PARAMS, CUgraphConditionalNodeType as ConditionalType};
use rustc_hash::FxHashMap;

use crate::builtins::Setter;
use crate::context::Context;
use crate::describe::{Control, Description, Op, Scope, Site, Work};
use crate::driver::{self, NodeParams, NodeWork, RawExecutable, RawGraph, RelaxedMode, StreamRef};
use crate::error::{blame, unnamed};
use crate::lower::{Bindings, Panics};
use crate::node::Footprint;
use crate::order::{Claims, Position};
use crate::own::{Activity, Fence};
use crate::reclaim::Anchored;
use crate::{Graph, Problem, Result};

impl Graph {
    /// Does the work of one launch with ordinary stream calls, and waits after each node.
    ///
    /// This is for Nsight Compute, cuda-gdb and compute-sanitizer, which then see every kernel as a
    /// launch of its own, also inside loops and captured segments. Conditions are read back and
    /// decided on the host.
    ///
    /// Only a kernel that takes a [`loop_handle`](crate::Kernel::loop_handle) still runs in a
    /// driver graph, since the handle means nothing outside one.
    ///
    /// Other threads that use the graph's buffers, or launch meanwhile, may wait until it returns.
    ///
    /// # Errors
    ///
    /// [`Problem::NeedsDriverGraph`], before anything runs, for a segment that captured
    /// allocations, conditionals or semaphores. A device fault is an
    /// [`Error::Node`](crate::Error::Node) that names the node. After any error, the nodes before
    /// that one have had their effects.
    #[doc(alias = "ncu", alias = "eager")]
    pub fn run_node_by_node(&self) -> Result<()> {
        let _span = tracing::debug_span!("run_node_by_node").entered();
        Activity::allow_eager()?;
        self.require_complete()?;
        let (lane, panics) = (self.home.lane().for_this_thread(), Panics::default());
        let context = lane.context();
        context.bind()?;
        lane.call(|stream| stream.require_eager())?;
        let segments = read_segments(&self.description)?;
        let mut claims = Claims::new();
        for op in self.description.ops() {
            op.allocations()
                .for_each(|(allocation, writes)| claims.add(&allocation.usage, writes));
        }

        let mut owners = Anchored::new((self.clone(), Bindings::new(context, &panics)));
        let mut outcome = Ok(());
        let submit = || {
            outcome = lane.call(|stream| {
                let interpreter = Interpreter {
                    graph: self,
                    context,
                    stream,
                    segments: &segments,
                    bindings: &mut owners.1,
                    allocated: Vec::new(),
                    goes_on: FxHashMap::default(),
                };
                interpreter.run()
            });
            // Mark the lane even after an error, since a node may still be running.
            Ok(lane.mark())
        };
        claims.launch(&context.claim_lock, |mark| mark.precede(&lane), submit)?;
        let end = claims.last();
        let outcome = outcome.and_then(|()| end.as_ref().map_or(Ok(()), Fence::wait));
        owners.note_use();
        owners.hold_until(end.filter(|end| !end.is_past()));
        drop((claims, owners));
        crate::reclaim::drain();
        outcome.and_then(|()| panics.report())
    }
}

fn read_segments(description: &Description) -> Result<FxHashMap<usize, Vec<NodeWork>>> {
    let mut segments = FxHashMap::default();
    for (index, node) in description.nodes.iter().enumerate() {
        if let Some(recording) = node.op.recording() {
            let work = match node.op.is_single_use() {
                true => Err(unnamed(Problem::NeedsDriverGraph)),
                false => recording.graph.with(driver::work_in_order),
            };
            let work = work.map_err(|error| blame(error, || description.name(index)))?;
            segments.insert(index, work);
        }
    }
    Ok(segments)
}

/// It works under the claims' lock, so it must neither open a buffer nor drain the release queue.
struct Interpreter<'a> {
    graph: &'a Graph,
    context: &'a Context,
    stream: StreamRef<'a>,
    segments: &'a FxHashMap<usize, Vec<NodeWork>>,
    bindings: &'a mut Bindings,
    /// The memory that it has yet to free.
    allocated: Vec<u64>,
    /// For each loop whose kernels set its condition, the value so far.
    goes_on: FxHashMap<usize, bool>,
}

impl Interpreter<'_> {
    fn run(mut self) -> Result<()> {
        let _relaxed = RelaxedMode::enter()?;
        // Wait first, so that a fault of earlier work is not blamed on a node.
        self.stream.synchronize()?;
        let mut outcome = self.scope(None);
        while let Some(&address) = self.allocated.last() {
            outcome = outcome.and(self.free(address));
        }
        outcome
    }

    fn scope(&mut self, scope: Scope) -> Result<()> {
        let graph = self.graph;
        graph.schedule.order(scope).iter().try_for_each(|&index| {
            (self.node(index)).map_err(|error| blame(error, || graph.description.name(index)))
        })
    }

    fn node(&mut self, index: usize) -> Result<()> {
        let (description, segments) = (&*self.graph.description, self.segments);
        let node = &description.nodes[index];
        match &node.op.work {
            Work::Child => self.scope(Some((index, 0))),
            Work::Conditional(control) => self.conditional(index, *control),
            Work::Segment(_) => segments[&index].iter().try_for_each(|captured| {
                let part = Some(captured.part);
                let site = Site { index, part };
                match description.op(site) {
                    Some(edit) => self.op(site, edit),
                    None => self.work(&captured.params()),
                }
                .map_err(|error| blame(error, || description.name(site)))
            }),
            Work::Alloc => {
                let access = &node.op.accesses[0];
                let key = (node.scope, access.serial());
                // A body need not free it, and its next pass then has the same memory.
                if !self.bindings.temporaries.contains_key(&key) {
                    let address = self.allocate(access.footprint.width)?;
                    self.bindings.temporaries.insert(key, address);
                }
                Ok(())
            }
            Work::Free => {
                let key = (node.scope, node.op.accesses[0].serial());
                let address = self.bindings.temporaries.remove(&key);
                self.free(address.ok_or_else(|| unnamed(Problem::DeadTemporary))?)
            }
            _ if node.op.form().attributes.sets_loop => self.loop_setter(index),
            _ => self.op(index.into(), &node.op),
        }
    }

    fn op(&mut self, site: Site, op: &Op) -> Result<()> {
        let (params, call) = self.bindings.params(&self.graph.description, site, op)?;
        (self.bindings.host_calls).extend(call.map(|call| (site, call)));
        self.work(&params)
    }

    /// Does one node's work, and waits for it.
    fn work(&self, params: &NodeParams<'_>) -> Result<()> {
        match params {
            NodeParams::Empty => Ok(()),
            NodeParams::Fill(fill) => self.work(&self.fill(fill)?),
            _ => {
                // SAFETY: see the module.
                unsafe { self.stream.run(params) }?;
                self.stream.synchronize()
            }
        }
    }

    /// One of the driver's fills, as a kernel of ours.
    fn fill(&self, fill: &CUDA_MEMSET_NODE_PARAMS) -> Result<NodeParams<'static>> {
        let element = fill.elementSize.clamp(1, 4) as usize;
        if fill.width == 0 || fill.height == 0 {
            return Ok(NodeParams::Empty);
        }
        let footprint = Footprint {
            height: fill.height,
            pitch: fill.pitch,
            ..Footprint::row(0, fill.width * element)
        };
        let value = u64::from(fill.value) & ((1 << (8 * element)) - 1);
        Ok((self.context.builtins()?).fill(fill.dst, &footprint, value, element))
    }

    fn conditional(&mut self, index: usize, control: Control) -> Result<()> {
        let body = |number| Some((index, number));
        let max_passes = match control {
            Control::While { max_passes } => max_passes,
            Control::Repeat { passes } => Some(passes),
            Control::If | Control::IfElse | Control::Switch { .. } => {
                let number = match (control, self.condition(index)?) {
                    (Control::Switch { .. }, selector) => selector as usize,
                    (_, flag) => usize::from(flag == 0),
                };
                // A body that does not exist has no nodes.
                return self.scope(body(number));
            }
        };
        let sets_itself = self.graph.schedule.self_setting_loops.contains(&index);
        for pass in 0..max_passes.map_or(u64::MAX, u64::from) {
            let goes_on = match sets_itself && pass > 0 {
                true => self.goes_on[&index],
                false => self.condition(index)? != 0,
            };
            if !goes_on {
                break;
            }
            self.goes_on.insert(index, true);
            self.scope(body(0))?;
        }
        Ok(())
    }

    /// The value of a conditional's flag. A counted loop has none, and always goes on.
    fn condition(&self, index: usize) -> Result<u32> {
        let description = &*self.graph.description;
        let node = &description.nodes[index];
        node.op.accesses.first().map_or(Ok(1), |flag| {
            let address = self.bindings.address(description, node.scope, flag)?;
            self.read(address, flag.footprint.width)
        })
    }

    fn read(&self, address: u64, bytes: usize) -> Result<u32> {
        let mut value = [0; 4];
        // SAFETY: see the module. The stream is not being captured, and a flag has up to 4 bytes.
        unsafe { self.stream.download(address, &mut value[..bytes]) }?;
        Ok(u32::from_le_bytes(value))
    }

    /// Runs a kernel that may set its loop's condition. It gets the handle of an if node instead,
    /// whose body sets a flag to show that it ran.
    fn loop_setter(&mut self, index: usize) -> Result<()> {
        let (description, builtins) = (&*self.graph.description, self.context.builtins()?);
        let node = &description.nodes[index];
        let owner = description.innermost_loop(node.scope);
        let owner = owner.ok_or_else(|| unnamed(Problem::NoLoop))?;
        let word = self.allocate(size_of::<u32>())?;
        let store = |value: bool| builtins.fill(word, &Footprint::row(0, 4), value.into(), 4);

        // Neither object is deferred, or a long loop would pile them up. Dropping them here harms
        // no capture, since this thread is in relaxed mode.
        let mut raw = RawGraph::new(self.context.cudarc())?;
        let graph = raw.get().expect("a new graph has no parent");
        let condition = graph.new_condition()?;
        self.bindings.conditions.insert(owner, condition);
        let (kernel, _) = self.bindings.params(description, index.into(), &node.op)?;
        let arm = builtins.set_condition(Setter {
            condition,
            flag: word,
            ..Setter::default()
        });
        let mut last = Vec::new();
        // SAFETY: see the module. The nodes and the condition are this graph's, and `word` is freed
        // on the same stream.
        unsafe {
            for params in [store(self.goes_on[&owner]), arm, store(false), kernel] {
                last = vec![graph.add(&last, &params)?];
            }
            let kind = ConditionalType::CU_GRAPH_COND_TYPE_IF;
            let (_, bodies) = graph.add_conditional(&last, condition, kind, 1)?;
            bodies[0].add(&[], &store(true))?;
            let mut executable = RawExecutable::new(graph, 0, None).map_err(|e| e.error)?;
            executable.launch(self.stream)?;
            self.stream.synchronize()?;
        }
        let goes_on = self.read(word, size_of::<u32>())? != 0;
        self.goes_on.insert(owner, goes_on);
        self.free(word)
    }

    fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let address = self.stream.allocate(self.context.cudarc(), bytes)?;
        self.allocated.push(address);
        Ok(address)
    }

    fn free(&mut self, address: u64) -> Result<()> {
        if let Some(at) = self.allocated.iter().rposition(|other| *other == address) {
            self.allocated.swap_remove(at);
        }
        // SAFETY: it came from `allocate` and has left the list. Only this stream has used it.
        unsafe { driver::free_on(self.stream, self.context.cudarc(), address) }
    }
}
