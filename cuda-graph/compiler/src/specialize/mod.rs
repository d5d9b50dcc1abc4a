//! Plans a program without control flow, for sizes of which most never change.
//!
//! Those are compiled in, and the others are arguments. Knowing them, the planner can follow an
//! element through any chain of views, and so fuses work into the kernels of products too.
//!
//! `anchors` starts a kernel at each product and reduction, `stores` decides what passes through
//! memory, `order` makes steps of the kernels, and `write` generates their source.
//!
//! Every array must have fewer than 2³¹ elements and at least one, and every view must stay within
//! its source. The outputs must overlap neither each other nor the inputs.

mod anchors;
mod attention;
pub mod few_rows;
mod graph;
mod index;
mod order;
mod stores;
mod tiled;
mod write;

use std::collections::HashMap;

use self::anchors::{Anchors, Frame};
use self::graph::Graph;
use self::stores::Stores;
pub use self::write::module;
use crate::emit::Source;
use crate::program::{Op, Program, Value};
use crate::size::{Assumptions, Size};

/// The widest load or store of one thread.
const VECTOR_BYTES: usize = 16;

/// For a count and a positive divisor. `i64::div_ceil` is not stable.
fn div_ceil(count: i64, divisor: i64) -> i64 {
    (count + divisor - 1) / divisor
}

#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    pub multiprocessors: i64,
    /// The most that one block may ask for.
    pub shared_bytes: i64,
}

#[derive(Clone, Debug)]
pub struct Destination {
    /// In bytes.
    pub alignment: usize,
    /// The width of its rows and the distance between them, if there are gaps.
    pub rows: Option<[Size; 2]>,
}

#[derive(Debug)]
pub struct Problem<'a> {
    pub program: &'a Program<Size>,
    /// In bytes.
    pub input_alignments: &'a [usize],
    pub outputs: &'a [Destination],
    pub gpu: Gpu,
    /// Planning adds whatever it assumes to this.
    pub assumptions: &'a Assumptions,
}

#[derive(Debug)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The distinct kernels.
    pub sources: Vec<Source>,
    pub workspace_bytes: usize,
}

#[derive(Debug)]
pub enum Step {
    Launch(Launch),
    /// Products for cuBLAS, which may run at the same time.
    Products(Vec<Product>),
}

#[derive(Debug)]
pub struct Launch {
    /// An index into [`Plan::sources`].
    pub source: usize,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub arguments: Vec<Argument>,
}

#[derive(Debug)]
pub struct Product {
    /// How many of the program's products come before it.
    pub number: usize,
    /// The first elements of the two factors and of the result, each as a place and an offset in
    /// bytes.
    pub matrices: [(Place, Size); 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Input(usize),
    Output(usize),
    Workspace { offset: usize },
}

#[derive(Clone, Debug)]
pub enum Argument {
    Address(Place),
    Bits32(Size),
    Bits64(Size),
}

/// All that has been decided before the kernels are written.
struct Layout<'a> {
    problem: &'a Problem<'a>,
    graph: &'a Graph<'a>,
    stores: &'a Stores,
    offsets: HashMap<Value, usize>,
}

impl Layout<'_> {
    fn place(&self, value: Value) -> Place {
        match (&self.graph.program[value].op, self.graph.output(value)) {
            (&Op::Input(number), _) => Place::Input(number),
            (_, Some(number)) => Place::Output(number),
            _ => Place::Workspace {
                offset: self.offsets[&value],
            },
        }
    }

    fn product(&self, dot: Value, dots: &[Value]) -> Product {
        let bytes = self.graph.program[dot].kind.bytes() as i64;
        let [left, right] = [0, 1].map(|side| {
            let (source, offset, _) = self.graph.factor(self.graph.operands(dot)[side]);
            (self.place(source), offset * bytes)
        });
        Product {
            number: dots.partition_point(|&other| other < dot),
            matrices: [left, right, (self.place(dot), 0.into())],
        }
    }
}

impl Plan {
    /// Each source, with the dynamic shared memory that its launches ask for.
    pub fn sources_with_shared_bytes(&self) -> impl Iterator<Item = (&Source, u32)> {
        let mut bytes = vec![0; self.sources.len()];
        for step in &self.steps {
            if let Step::Launch(launch) = step {
                bytes[launch.source] = launch.shared_bytes;
            }
        }
        self.sources.iter().zip(bytes)
    }

    /// Its kernels wait for their predecessors themselves, but read the program's inputs before
    /// that. So all but the first may be launched early.
    pub fn new(problem: &Problem<'_>) -> Self {
        let (program, graph) = (problem.program, &Graph::new(problem));
        let stores = &Stores::new(graph, Anchors::new(graph, problem));
        let steps = order::steps(stores);
        let (offsets, workspace_bytes) = order::lay_out(graph, stores, &steps);
        let layout = Layout {
            problem,
            graph,
            stores,
            offsets,
        };

        let dots = Vec::from_iter(
            program
                .values()
                .filter(|&value| matches!(program[value].op, Op::Dot(_))),
        );
        let (mut sources, mut numbers) = (Vec::new(), HashMap::new());
        let step = |kernels: &Vec<usize>| {
            let product = |&kernel: &usize| match stores.anchors.kernels[kernel].frame {
                Frame::Library { dot } => Some(layout.product(dot, &dots)),
                _ => None,
            };
            if let Some(products) = kernels.iter().map(product).collect() {
                return Step::Products(products);
            }
            let (source, mut launch) = write::launch(&layout, kernels);
            launch.source = *numbers.entry(source.name.clone()).or_insert_with(|| {
                sources.push(source);
                sources.len() - 1
            });
            Step::Launch(launch)
        };
        Self {
            steps: steps.iter().map(step).collect(),
            sources,
            workspace_bytes,
        }
    }
}
