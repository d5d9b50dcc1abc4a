//! Keeps schemes, and makes a more general one when a piece's numbers fit none.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cuda_graph_compiler::specialize::Gpu;
use rustc_hash::FxHashMap;

use super::footprint::Footprint;
use super::history::History;
use super::reading::{Reading, Structure};
use super::scheme::Scheme;
use super::{Compile, Fitted, Usage};
use crate::trace::Function;

/// Beyond this many, those that the latest steps have not used are dropped.
const MAX_SCHEMES: usize = 256;
const RECENT_STEPS: u64 = 8;
/// This many steps may make plans, and after that the allowance grows ever more slowly. A plan
/// takes as long as a hundred steps.
const PLANNING_STEPS: u64 = 16;

const TOO_MANY_PLANS: &str =
    "the step has needed too many plans, so its shapes or its ops keep changing";
const PLANNER_FAILED: &str = "the planner has failed, which is a fault in cuda-graph";

pub(super) struct Compiled {
    pub(super) scheme: Scheme,
    /// For each run, a function for each of its plan's sources.
    pub(super) functions: Vec<Vec<Arc<Function>>>,
}

#[derive(Default)]
pub(super) struct Cache {
    entries: FxHashMap<Structure, Entry>,
    step: u64,
    pub(super) plans: u64,
    /// How many steps have planned, and the last that has.
    planning_steps: u64,
    planning_step: Option<u64>,
    /// Why a scheme could not be made. It is not retried, since that would take as long again.
    failure: Option<String>,
}

struct Entry {
    /// The oldest come first, since they have the most sizes compiled in. Each with its latest step.
    schemes: Vec<(Arc<Compiled>, u64)>,
    /// One for each time that a step has this structure, so that layers of other sizes keep their own kernels.
    histories: Vec<History>,
    step: u64,
    seen_in_step: usize,
}

impl Cache {
    pub(super) fn start_step(&mut self) {
        self.step += 1;
    }

    pub(super) fn fit(
        &mut self,
        reading: &Reading,
        usage: Usage<'_>,
        gpu: Gpu,
        compile: &mut Compile<'_>,
    ) -> Result<Fitted, String> {
        if let Some(fitted) = (self.entries.get_mut(&reading.structure))
            .and_then(|entry| entry.find(reading, self.step))
        {
            return Ok(fitted);
        }
        self.failure.clone().map_or(Ok(()), Err)?;
        if matches!(usage, Usage::Once) && self.planning_step != Some(self.step) {
            if self.planning_steps >= PLANNING_STEPS + self.step.isqrt() {
                return Err(TOO_MANY_PLANS.into());
            }
            (self.planning_steps, self.planning_step) = (self.planning_steps + 1, Some(self.step));
        }

        let _span = tracing::debug_span!("plan", items = reading.structure.items.len()).entered();
        let entry = self
            .entries
            .entry(reading.structure.clone())
            .or_insert_with(|| Entry {
                schemes: Vec::new(),
                histories: vec![History::new(reading)],
                step: self.step,
                seen_in_step: 1,
            });
        let guess = entry.histories[entry.seen_in_step - 1].guess_after(reading, usage);
        let make = || {
            let compiled = Arc::new(Compiled::new(Scheme::new(reading, guess, gpu), compile)?);
            Fitted::new(&compiled, reading).ok_or_else(|| PLANNER_FAILED.to_owned())
        };
        // This runs inside a hook, where a panic would end the process.
        let made =
            catch_unwind(AssertUnwindSafe(make)).unwrap_or_else(|_| Err(PLANNER_FAILED.into()));
        let fitted = made.inspect_err(|failure| {
            tracing::warn!(failure, "no more steps are optimised");
            self.failure = Some(failure.clone());
        })?;
        entry.schemes.push((fitted.compiled.clone(), self.step));
        self.plans += 1;
        self.trim();
        Ok(fitted)
    }

    fn trim(&mut self) {
        if self
            .entries
            .values()
            .map(|entry| entry.schemes.len())
            .sum::<usize>()
            > MAX_SCHEMES
        {
            self.entries.retain(|_, entry| {
                entry
                    .schemes
                    .retain(|&(_, step)| step + RECENT_STEPS > self.step);
                !entry.schemes.is_empty()
            });
        }
    }
}

impl Entry {
    /// Finds a scheme that fits the piece, and counts the piece as seen in `step`.
    fn find(&mut self, reading: &Reading, step: u64) -> Option<Fitted> {
        if std::mem::replace(&mut self.step, step) != step {
            self.seen_in_step = 0;
        }
        self.seen_in_step += 1;
        if self.histories.len() < self.seen_in_step {
            self.histories.push(History::new(reading));
        }
        self.schemes.iter_mut().find_map(|(compiled, latest)| {
            Fitted::new(compiled, reading).inspect(|_| *latest = step)
        })
    }
}

impl Compiled {
    fn new(scheme: Scheme, compile: &mut Compile<'_>) -> Result<Self, String> {
        let sources = Vec::from_iter(
            scheme
                .runs()
                .flat_map(|run| run.plan.sources_with_shared_bytes()),
        );
        let mut all = compile(&sources)?.into_iter();
        let functions =
            (scheme.runs()).map(|run| all.by_ref().take(run.plan.sources.len()).collect());
        Ok(Self {
            functions: functions.collect(),
            scheme,
        })
    }
}

impl Fitted {
    fn new(compiled: &Arc<Compiled>, reading: &Reading) -> Option<Self> {
        let scheme = &compiled.scheme;
        let symbols = scheme.fit.symbols(&reading.numbers);
        if !scheme.runs().all(|run| run.conditions.hold_at(&symbols))
            || (scheme.alignments.iter().zip(&reading.alignments)).any(|(needed, now)| now < needed)
            || !scheme.fit.explains(&reading.numbers, &symbols)
        {
            return None;
        }
        let footprints = scheme.runs().map(|run| {
            Some(Footprint::new(run, &reading.addresses, &symbols))
                .filter(|footprint| footprint.is_disjoint(|start| start))
        });
        Some(Self {
            footprints: footprints.collect::<Option<_>>()?,
            compiled: compiled.clone(),
            symbols,
        })
    }
}
