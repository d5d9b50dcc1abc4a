//! Carries a script out on the GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use cuda_graph::cudarc::driver::sys::cuMemsetD32Async;
use cuda_graph::cudarc::driver::{CudaFunction, CudaStream, PushKernelArg};
use cuda_graph::{
    Buffer, Builder, Executable, Fill, Graph, Kernel, Memcpy, NodeId, Operand, Updated,
};
use cuda_graph_tests::gpu::{Drops, Gpu, ONE_THREAD, compile};

use super::model::{CELLS, Control, Leaf, Source, Step, Work};
use super::script::{Action, Script};

/// What all scripts share, on any thread.
pub struct Stage {
    mix: CudaFunction,
    pick: CudaFunction,
    idle: CudaFunction,
    /// Each graph keeps one token.
    drops: Drops,
    built: AtomicUsize,
    updated_in_place: AtomicUsize,
}

impl Stage {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = compile(&gpu.context, include_str!("kernels.cu"))?;
        Ok(Self {
            mix: module.load_function("mix")?,
            pick: module.load_function("pick")?,
            idle: module.load_function("idle")?,
            drops: Drops::default(),
            built: AtomicUsize::new(0),
            updated_in_place: AtomicUsize::new(0),
        })
    }

    /// Builds on the first stream, and launches on both.
    pub fn play(&self, seed: u64, streams: &[Arc<CudaStream>; 2]) -> Result<()> {
        // A crash in the driver leaves no other trace of it.
        println!("seed {seed}");
        let script = Script::new(seed);
        // Half of the cells are parts of one allocation, which forks then write side by side.
        let (apart, together) = script.start.split_at(CELLS / 2);
        let block = Buffer::from_slice(&streams[0], together)?;
        let apart = apart.iter().map(|&n| Buffer::from_slice(&streams[0], &[n]));
        let parts = (0..block.len()).map(|index| block.slice(index..=index));
        let mut player = Player {
            stage: self,
            streams,
            side: streams[0].context().new_stream()?,
            cells: apart.chain(parts).collect::<Result<_, _>>()?,
            graphs: Vec::new(),
            executables: Vec::new(),
        };
        for (number, action) in script.actions.iter().enumerate() {
            player.act(action).with_context(|| {
                let action = format!("{action:?}");
                format!("seed {seed}, action {number}: {action:.60}")
            })?;
        }
        Ok(())
    }

    pub fn built(&self) -> usize {
        self.built.load(Ordering::SeqCst)
    }

    pub fn updated_in_place(&self) -> usize {
        self.updated_in_place.load(Ordering::SeqCst)
    }

    /// How many graphs have been built and not yet released.
    pub fn unreleased(&self) -> usize {
        self.built().saturating_sub(self.drops.count())
    }

    /// Fails unless every graph is released, once.
    pub fn empties(&self) -> Result<()> {
        self.drops.reaches(self.built())
    }
}

struct Player<'a> {
    stage: &'a Stage,
    streams: &'a [Arc<CudaStream>; 2],
    /// For a branch inside a capture.
    side: Arc<CudaStream>,
    cells: Vec<Buffer<u32>>,
    graphs: Vec<Graph>,
    executables: Vec<Executable>,
}

impl Player<'_> {
    fn act(&mut self, action: &Action) -> Result<()> {
        match *action {
            Action::Build(ref steps) => self.graphs.push(self.graph(None, steps)?),
            Action::Nest(child, ref steps) => {
                let graph = self.graph(Some(&self.graphs[child]), steps)?;
                self.graphs.push(graph);
            }
            Action::Instantiate(graph) => self.executables.push(self.graphs[graph].instantiate()?),
            Action::Launch {
                executable,
                on_other_stream,
            } => self.executables[executable].launch_on(&self.streams[on_other_stream as usize])?,
            Action::Set(executable, ref leaf) => self.set(executable, leaf)?,
            Action::Enable(executable, ref leaf) => self.enable(executable, leaf)?,
            Action::Update(executable, ref steps) => {
                self.update(executable, &self.graph(None, steps)?)?;
            }
            Action::Replace { executable, graph } => {
                self.update(executable, &self.graphs[graph].clone())?;
            }
            Action::DropGraph(graph) => drop(self.graphs.remove(graph)),
            Action::DropExecutable(executable) => drop(self.executables.remove(executable)),
            Action::Check(expected) => {
                let found = self.cells.iter().map(Buffer::to_vec);
                let found = found.collect::<Result<Vec<_>, _>>()?.concat();
                ensure!(found == expected, "found {found:?}, not {expected:?}");
            }
        }
        Ok(())
    }

    /// The driver may refuse even a graph of the same shape, if that has allocations.
    fn update(&mut self, executable: usize, graph: &Graph) -> Result<()> {
        if self.executables[executable].update_or_reinstantiate(graph)? == Updated::InPlace {
            self.stage.updated_in_place.fetch_add(1, Ordering::SeqCst);
        }
        Ok(())
    }

    fn set(&mut self, executable: usize, leaf: &Leaf) -> Result<()> {
        let (from, to) = (self.source(leaf)?, &self.cells[leaf.to]);
        let mix = self.mix(leaf, &from);
        let executable = &mut self.executables[executable];
        let (id, graph) = (node_of(executable, leaf)?, executable.graph());
        Ok(match leaf.work {
            Work::Copy => executable.set(graph.node(id)?, Memcpy::new(&from, to)),
            Work::Fill => executable.set(graph.node(id)?, Fill::new(to, leaf.salt)),
            Work::Mix | Work::Staged => executable.set(graph.node(id)?, mix),
        }?)
    }

    fn enable(&mut self, executable: usize, leaf: &Leaf) -> Result<()> {
        let (executable, on) = (&mut self.executables[executable], leaf.is_enabled);
        let (id, graph) = (node_of(executable, leaf)?, executable.graph());
        Ok(match leaf.work {
            Work::Copy => executable.set_enabled(graph.node::<Memcpy>(id)?, on),
            Work::Fill => executable.set_enabled(graph.node::<Fill>(id)?, on),
            Work::Mix | Work::Staged => executable.set_enabled(graph.node::<Kernel>(id)?, on),
        }?)
    }

    fn graph(&self, child: Option<&Graph>, steps: &[Step]) -> cuda_graph::Result<Graph> {
        let mut g = Graph::builder(&self.streams[0]);
        self.stage.built.fetch_add(1, Ordering::SeqCst);
        g.keep(self.stage.drops.token());
        if let Some(child) = child {
            g.add(child.clone())?;
        }
        self.add(&mut g, steps)?;
        g.finish()
    }

    fn add(&self, g: &mut Builder, steps: &[Step]) -> cuda_graph::Result<()> {
        steps.iter().try_for_each(|step| match step {
            Step::Leaf(leaf) => self.leaf(g, leaf),
            Step::Fork(branches) => g.fork(|fork| {
                (branches.iter()).try_for_each(|steps| fork.branch(|g| self.add(g, steps)))
            }),
            Step::Child(steps) => g.add(self.graph(None, steps)?).map(drop),
            Step::Conditional {
                control,
                cell,
                bodies,
            } => self.conditional(g, *control, *cell, bodies).map(drop),
        })
    }

    fn conditional(
        &self,
        g: &mut Builder,
        control: Control,
        cell: usize,
        bodies: &[Vec<Step>],
    ) -> cuda_graph::Result<NodeId> {
        let flag = Buffer::<u32>::zeros(&self.streams[0], 1)?;
        // SAFETY: `pick` writes one integer and reads another.
        let pick = unsafe { Kernel::new(&self.stage.pick, ONE_THREAD) };
        let pick = pick.writes(&flag).reads(&self.cells[cell]);
        let pick = pick.arg(control.choices(bodies.len()));
        g.launch(pick.clone())?;
        let body = |g: &mut Builder, number: usize| self.add(g, &bodies[number]);
        match control {
            Control::If => g.if_then(&flag, |g| body(g, 0)),
            Control::IfElse => g.if_else(&flag, |g| body(g, 0), |g| body(g, 1)),
            Control::Switch => g.switch(&flag, bodies.len(), body),
            Control::While { cap } => g.while_loop_capped(&flag, cap, |g| {
                body(g, 0)?;
                g.launch(pick).map(drop)
            }),
        }
    }

    fn leaf(&self, g: &mut Builder, leaf: &Leaf) -> cuda_graph::Result<()> {
        let (from, to) = (self.source(leaf)?, &self.cells[leaf.to]);
        g.label(&leaf.label);
        match leaf.work {
            _ if leaf.is_captured => self.capture(g, leaf, &from),
            Work::Mix => g.launch(self.mix(leaf, &from)).map(drop),
            Work::Copy => g.copy(&from, to).map(drop),
            Work::Fill => g.fill(to, leaf.salt).map(drop),
            Work::Staged => {
                let temporary = g.alloc(1)?;
                g.copy(&from, &temporary)?;
                g.launch(self.mix(leaf, &temporary))?;
                g.free(&temporary).map(drop)
            }
        }
    }

    fn capture(&self, g: &mut Builder, leaf: &Leaf, from: &Buffer<u32>) -> cuda_graph::Result<()> {
        // SAFETY: the work touches one integer of each buffer that the closure opens, and the graph
        // keeps the module.
        unsafe {
            g.keep(self.stage.mix.clone()).capture(|s| {
                let (from, mut to) = (from.read(s)?, self.cells[leaf.to].write(s)?);
                if leaf.work == Work::Copy {
                    return Ok(s.memcpy_dtod(&from, &mut to)?);
                }
                if leaf.work == Work::Fill {
                    return Ok(
                        cuMemsetD32Async(to.address(), leaf.salt, 1, s.cu_stream()).result()?
                    );
                }
                let is_forked = leaf.label.ends_with(['0', '2', '4', '6', '8']);
                if is_forked {
                    self.side.join(s)?;
                }
                let mut launch = s.launch_builder(&self.stage.mix);
                launch.arg(&mut to).arg(&from).arg(&leaf.salt);
                launch.launch(ONE_THREAD)?;
                if is_forked {
                    self.side
                        .launch_builder(&self.stage.idle)
                        .launch(ONE_THREAD)?;
                    s.join(&self.side)?;
                }
                Ok(())
            })
        }
        .map(drop)
    }

    fn mix(&self, leaf: &Leaf, from: &impl Operand<u32>) -> Kernel {
        // SAFETY: `mix` updates one integer and reads another.
        let call = unsafe { Kernel::new(&self.stage.mix, ONE_THREAD) };
        call.writes(&self.cells[leaf.to]).reads(from).arg(leaf.salt)
    }

    fn source(&self, leaf: &Leaf) -> cuda_graph::Result<Buffer<u32>> {
        match leaf.from {
            Source::Cell(cell) => Ok(self.cells[cell].clone()),
            Source::Fresh(value) => Buffer::from_slice(&self.streams[0], &[value]),
        }
    }
}

/// A captured leaf's label is on its segment, which is listed just before the node in it.
fn node_of(executable: &Executable, leaf: &Leaf) -> Result<NodeId> {
    let nodes = executable.graph().nodes()?;
    let labelled = (nodes.iter()).position(|node| node.label.as_ref() == Some(&leaf.label));
    let labelled = labelled.context("no node has the label")?;
    Ok(nodes[labelled + usize::from(leaf.is_captured)].id)
}
