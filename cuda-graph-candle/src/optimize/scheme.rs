//! Cuts a piece into runs that are pure functions, and plans each.

use std::ops::Range;

use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::observe::Observed;
use cuda_graph_compiler::rewrite::simplify_layouts;
use cuda_graph_compiler::size::{Assumptions, Conditions, Fit};
use cuda_graph_compiler::specialize::{Gpu, Plan, Problem};

use super::history::Guess;
use super::lift::lift;
use super::memory::{Facts, LiftedRun, Memory, Span};
use super::reading::{Reading, Structure, Work};
use crate::trace::{Meaning, Operation};

/// Keeps the time to plan in proportion to a step's length.
const MAX_RUN_LEN: usize = 2048;
const ALONE: &str = "nothing around it can be fused with it";

/// How to run the pieces of one structure, for the numbers that it fits.
pub(super) struct Scheme {
    pub(super) fit: Fit,
    /// The least alignment that each base may have.
    pub(super) alignments: Vec<u8>,
    /// The ops that come before all parts.
    pub(super) uploads: Vec<usize>,
    pub(super) parts: Vec<Part>,
}

pub(super) enum Part {
    Run(Box<Run>),
    LeftAlone { op: usize, reason: &'static str },
}

pub(super) struct Run {
    pub(super) plan: Plan,
    pub(super) observed: Observed,
    pub(super) inputs: Vec<Span>,
    pub(super) outputs: Vec<Span>,
    /// The op of each of its products.
    pub(super) products: Vec<usize>,
    pub(super) conditions: Conditions,
}

/// Items that have been lifted together, or one that cannot be.
enum Stretch {
    LiftedRun(Range<usize>, Box<(LiftedRun, Assumptions)>),
    LeftAlone(usize, &'static str),
}

impl Scheme {
    pub(super) fn new(reading: &Reading, guess: Guess, gpu: Gpu) -> Self {
        let Structure {
            items,
            bases,
            pointers,
            ..
        } = &reading.structure;
        let mut is_in_memory = Vec::from_iter(bases.iter().map(|base| base.escapes));
        let part = |stretch| match stretch {
            Stretch::LeftAlone(item, reason) => {
                let item = &items[item];
                let used = pointers[item.pointers.clone()]
                    .iter()
                    .filter_map(|pointer| pointer.base());
                used.chain(item.layout_base)
                    .for_each(|base| is_in_memory[base] = true);
                Part::LeftAlone {
                    op: item.op,
                    reason,
                }
            }
            Stretch::LiftedRun(range, lifted) => {
                let (pure, mut assumptions) = *lifted;
                assumptions.also_serve(&guess.others);
                (pure.inputs.iter().chain(&pure.outputs))
                    .for_each(|span| is_in_memory[span.base] = true);
                let problem = Problem {
                    program: &simplify_layouts(&pure.program),
                    input_alignments: &pure.input_alignments,
                    outputs: &pure.destinations,
                    gpu,
                    assumptions: &assumptions,
                };
                let products = items[range]
                    .iter()
                    .filter(|item| matches!(item.work, Work::Product(_)));
                Part::Run(Box::new(Run {
                    plan: Plan::new(&problem),
                    observed: Observed::new(&pure.program, &problem),
                    inputs: pure.inputs,
                    outputs: pure.outputs,
                    products: products.map(|item| item.op).collect(),
                    conditions: assumptions.into_conditions(),
                }))
            }
        };
        let parts = stretches(reading, &guess).into_iter().map(part).collect();
        let needed = bases
            .iter()
            .zip(is_in_memory)
            .filter(|(_, is_needed)| *is_needed);
        let uploads = needed.filter_map(|(base, _)| base.upload).collect();
        Self {
            fit: guess.fit,
            alignments: guess.alignments,
            uploads,
            parts,
        }
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.parts.iter().filter_map(|part| match part {
            Part::Run(run) => Some(&**run),
            Part::LeftAlone { .. } => None,
        })
    }
}

fn stretches(reading: &Reading, guess: &Guess) -> Vec<Stretch> {
    let (items, facts) = (&reading.structure.items, &Facts::new(reading, guess));
    let symbols = guess.fit.symbols(&reading.numbers);
    let (mut stretches, mut start) = (Vec::new(), 0);
    while start < items.len() {
        let known = items[start..]
            .iter()
            .take(MAX_RUN_LEN)
            .take_while(|item| item.work != Work::Other);
        let mut end = start + known.count().max(1);
        // A shorter run has more outputs, so it may meet an earlier obstacle.
        let stretch = loop {
            let assumptions = Assumptions::new(symbols.clone());
            let mut memory = Memory::new(facts, start..end, &assumptions);
            let obstacle = (start..end).find_map(|item| {
                memory.items.start = item;
                lift(&mut memory, &items[item])
                    .err()
                    .map(|reason| (item, reason))
            });
            let is_transfer = matches!(items[start].work, Work::Copy | Work::Zero);
            match obstacle {
                Some((item, reason)) if item == start => break Stretch::LeftAlone(start, reason),
                Some((item, _)) => end = item,
                None if is_transfer && end == start + 1 => break Stretch::LeftAlone(start, ALONE),
                None => {
                    break Stretch::LiftedRun(start..end, Box::new((memory.finish(), assumptions)));
                }
            }
        };
        start = match stretch {
            Stretch::LiftedRun(..) => end,
            Stretch::LeftAlone(..) => start + 1,
        };
        stretches.push(stretch);
    }
    stretches
}

impl<'a> Facts<'a> {
    fn new(reading: &'a Reading, guess: &'a Guess) -> Self {
        let Structure {
            items,
            bases,
            pointers,
            ..
        } = &reading.structure;
        let (mut uses, mut kinds) = (vec![None; bases.len()], vec![None; bases.len()]);
        for (number, item) in items.iter().enumerate() {
            let own = &pointers[item.pointers.clone()];
            for (place, pointer) in own.iter().enumerate() {
                let Some(base) = pointer.base() else { continue };
                uses[base].get_or_insert([number; 2])[1] = number;
                let copied = || own[0].base().and_then(|source| kinds[source]);
                let kind = match item.work {
                    Work::Kernel(meaning) => Some(kind_at(meaning, place, own.len())),
                    Work::Product(kind) => Some(kind),
                    Work::Copy => copied(),
                    Work::Zero | Work::Other => None,
                };
                kinds[base] = kinds[base].or(kind);
            }
        }
        Self {
            reading,
            sizes: &guess.fit.sizes,
            alignments: &guess.alignments,
            uses,
            kinds,
        }
    }
}

/// The type behind one of a kernel's `count` pointers.
fn kind_at(Meaning { operation, kind }: Meaning, place: usize, count: usize) -> Kind {
    match operation {
        Operation::Where { condition: first } | Operation::Select { indices: first }
            if place == 0 =>
        {
            first
        }
        Operation::Cast { to } if place + 1 == count => to,
        Operation::Position(_) if place + 1 == count => Kind::U32,
        Operation::Compare(_) if place + 1 == count => Kind::U8,
        _ => kind,
    }
}
