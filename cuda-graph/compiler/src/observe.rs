//! Shows a test which programs a front end runs, and on what memory.
//!
//! Nothing is kept until [`start`] has been called. There is one record for the whole process.

use std::sync::{Mutex, OnceLock};

use crate::program::Program;
use crate::size::Size;
use crate::specialize::{Destination, Plan, Problem, Step};

static CALLS: OnceLock<Mutex<Vec<Call>>> = OnceLock::new();

/// One use of a plan.
#[derive(Debug)]
pub struct Call {
    /// Before and after the rewrites.
    pub programs: [Program; 2],
    /// The address of each input, and then of each output.
    pub addresses: Vec<u64>,
    /// For each output with gaps, the width of its rows and the distance between them.
    pub rows: Vec<Option<[usize; 2]>>,
    /// The name of each kernel that the plan launches, or `None` for a product.
    pub launches: Vec<Option<String>>,
}

/// What is kept beside a plan, if a test is watching.
#[derive(Debug)]
pub struct Observed(Option<Box<Kept>>);

#[derive(Debug)]
struct Kept {
    programs: [Program<Size>; 2],
    outputs: Vec<Destination>,
}

pub fn start() {
    CALLS.get_or_init(Mutex::default);
}

/// The calls since this was last asked, in order.
pub fn take() -> Vec<Call> {
    (CALLS.get()).map_or_else(Vec::new, |calls| std::mem::take(&mut calls.lock().unwrap()))
}

impl Observed {
    /// The problem's program has been rewritten from `original`.
    pub fn new(original: &Program<Size>, problem: &Problem<'_>) -> Self {
        let programs = || [original.clone(), problem.program.clone()];
        Self(CALLS.get().map(|_| {
            Box::new(Kept {
                programs: programs(),
                outputs: problem.outputs.to_vec(),
            })
        }))
    }

    pub fn note_call(&self, plan: &Plan, symbols: &[i64], addresses: impl Iterator<Item = u64>) {
        let (Some(kept), Some(calls)) = (&self.0, CALLS.get()) else {
            return;
        };
        let numbers = |sizes: &[Size; 2]| sizes.each_ref().map(|size| size.at(symbols) as usize);
        let launches = plan.steps.iter().flat_map(|step| match step {
            Step::Launch(launch) => vec![Some(plan.sources[launch.source].name.clone())],
            Step::Products(products) => vec![None; products.len()],
        });
        calls.lock().unwrap().push(Call {
            programs: kept.programs.each_ref().map(|program| program.at(symbols)),
            addresses: addresses.collect(),
            rows: kept
                .outputs
                .iter()
                .map(|output| output.rows.as_ref().map(numbers))
                .collect(),
            launches: launches.collect(),
        });
    }
}
