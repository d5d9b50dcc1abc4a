//! Replaces the ops of a piece with fewer and better ones. Nothing here calls the driver.
//!
//! A `reading` takes the piece apart. For a structure that is new, a `scheme` cuts it into runs, has
//! each `lift`ed to a program through a model of its `memory`, and plans that. A scheme serves all
//! later pieces whose numbers fit it and whose `footprint`s have no new overlap.

mod cache;
mod footprint;
mod history;
mod lift;
mod memory;
mod reading;
mod scheme;

use std::ops::Range;
use std::sync::Arc;

use cuda_graph_compiler::emit::Source;
use cuda_graph_compiler::specialize::{Argument, Gpu, Launch, Place, Product, Step};

use self::cache::{Cache, Compiled};
pub(crate) use self::footprint::Footprint;
use self::reading::Reading;
use self::scheme::{Part, Run};
use crate::trace::{Attributes, Function, Kernel, Op};

/// Makes a function of each source, which comes with its shared memory, or says why it cannot.
pub(crate) type Compile<'a> =
    dyn FnMut(&[(&Source, u32)]) -> Result<Vec<Arc<Function>>, String> + 'a;

/// What becomes of the new ops.
#[derive(Clone, Copy)]
pub(crate) enum Usage<'a> {
    Once,
    /// Pointers into this memory may be moved, as long as the footprints stay disjoint.
    Replayed(&'a [Range<u64>]),
}

impl<'a> Usage<'a> {
    pub(crate) fn movable(self) -> &'a [Range<u64>] {
        match self {
            Self::Once => &[],
            Self::Replayed(movable) => movable,
        }
    }
}

pub(crate) struct Planner {
    gpu: Gpu,
    reading: Reading,
    cache: Cache,
}

/// A scheme, with the numbers and addresses of one piece.
pub(crate) struct Fitted {
    compiled: Arc<Compiled>,
    symbols: Vec<i64>,
    /// One for each run.
    pub(crate) footprints: Vec<Footprint>,
}

pub(crate) struct Rewritten {
    pub(crate) ops: Vec<Op>,
    /// The places of products that do not depend on each other.
    pub(crate) siblings: Vec<Range<usize>>,
}

impl Planner {
    pub(crate) fn new(gpu: Gpu) -> Self {
        Self {
            gpu,
            reading: Reading::default(),
            cache: Cache::default(),
        }
    }

    pub(crate) fn start_step(&mut self) {
        self.cache.start_step();
    }

    /// How many schemes it has made.
    pub(crate) fn plans(&self) -> u64 {
        self.cache.plans
    }

    /// The error says why the ops have to run as they are.
    pub(crate) fn fit(
        &mut self,
        ops: &[Op],
        usage: Usage<'_>,
        compile: &mut Compile<'_>,
    ) -> Result<Fitted, String> {
        self.reading.read(ops, usage.movable());
        self.cache.fit(&self.reading, usage, self.gpu, compile)
    }
}

impl Fitted {
    /// The ops that take the place of `ops`. Its products come without their kernels. Its kernels
    /// start early if they `await_predecessors`.
    pub(crate) fn rewrite(
        &self,
        ops: &[Op],
        workspace: u64,
        await_predecessors: bool,
    ) -> Rewritten {
        let Compiled { scheme, functions } = &*self.compiled;
        let mut new = Vec::from_iter(scheme.uploads.iter().map(|&op| ops[op].clone()));
        let (mut siblings, mut follows_run) = (Vec::new(), false);
        let mut runs = self.footprints.iter().zip(functions);
        for part in &scheme.parts {
            let (run, (footprint, functions)) = match part {
                Part::Run(run) => (run, runs.next().expect("each run has its footprint")),
                &Part::LeftAlone { op, .. } => {
                    let mut op = ops[op].clone();
                    // It must not start early after a run: generated kernels signal their successor
                    // far sooner than the kernels that it was written to follow.
                    if let Op::Kernel(kernel) = &mut op {
                        kernel.attributes.programmatic &= !follows_run;
                    }
                    new.push(op);
                    follows_run = false;
                    continue;
                }
            };
            (run.observed).note_call(&run.plan, &self.symbols, footprint.starts());
            let call = Call {
                run,
                footprint,
                symbols: &self.symbols,
                workspace,
            };
            // A kernel reads the run's inputs at once, so the first has to start behind all else.
            let mut is_early = false;
            follows_run = true;
            for step in &run.plan.steps {
                match step {
                    Step::Products(products) => {
                        siblings.push(new.len()..new.len() + products.len());
                        new.extend(products.iter().map(|product| call.product(product, ops)));
                    }
                    Step::Launch(launch) => {
                        new.push(call.kernel(launch, &functions[launch.source], is_early));
                        is_early = await_predecessors;
                    }
                }
            }
        }
        Rewritten { ops: new, siblings }
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        let each = self
            .compiled
            .scheme
            .runs()
            .map(|run| run.plan.workspace_bytes);
        each.max().unwrap_or(0)
    }

    /// The place of each op that runs as it is, and why it does.
    pub(crate) fn left_alone(&self) -> impl Iterator<Item = (usize, &'static str)> {
        self.compiled
            .scheme
            .parts
            .iter()
            .filter_map(|part| match *part {
                Part::LeftAlone { op, reason } => Some((op, reason)),
                Part::Run(_) => None,
            })
    }
}

struct Call<'a> {
    run: &'a Run,
    footprint: &'a Footprint,
    symbols: &'a [i64],
    workspace: u64,
}

impl Call<'_> {
    fn address(&self, place: Place) -> u64 {
        match place {
            Place::Input(number) => self.footprint.input(number),
            Place::Output(number) => self.footprint.output(number),
            Place::Workspace { offset } => self.workspace + offset as u64,
        }
    }

    fn kernel(&self, launch: &Launch, function: &Arc<Function>, programmatic: bool) -> Op {
        let mut arguments = Vec::with_capacity(8 * launch.arguments.len());
        for argument in &launch.arguments {
            match argument {
                Argument::Address(place) => arguments.extend(self.address(*place).to_ne_bytes()),
                Argument::Bits32(size) => {
                    arguments.extend((size.at(self.symbols) as u32).to_ne_bytes())
                }
                Argument::Bits64(size) => arguments.extend(size.at(self.symbols).to_ne_bytes()),
            }
        }
        Op::Kernel(Kernel {
            function: function.clone(),
            grid: [launch.blocks, 1, 1],
            block: [launch.threads, 1, 1],
            shared_bytes: launch.shared_bytes,
            attributes: Attributes {
                programmatic,
                ..Attributes::default()
            },
            arguments,
        })
    }

    /// candle's own call, on the plan's memory.
    fn product(&self, product: &Product, ops: &[Op]) -> Op {
        let Op::Product(call, _) = &ops[self.run.products[product.number]] else {
            unreachable!("a product is lifted only from a product");
        };
        let mut call = call.clone();
        for (side, (place, offset)) in [1, 0, 2].into_iter().zip(&product.matrices) {
            call.matrices[side].address = self
                .address(*place)
                .wrapping_add_signed(offset.at(self.symbols));
        }
        Op::Product(call, Arc::default())
    }
}
