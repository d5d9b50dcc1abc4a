//! Keeps schemes, and makes a more general one when a piece's numbers fit none.

use std::sync::Arc;

use cuda_graph_compiler::size::Fit;
use cuda_graph_compiler::specialize::Gpu;
use rustc_hash::FxHashMap;

use super::footprint::Footprint;
use super::reading::{Reading, Structure};
use super::scheme::Scheme;
use super::{Compile, Fitted};
use crate::trace::Function;

/// Beyond this many, those that the latest steps have not used are dropped.
const SCHEMES: usize = 256;
const RECENT_STEPS: u64 = 8;
/// How many calls a scheme is generalised from.
const HISTORY: usize = 8;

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
}

#[derive(Default)]
struct Entry {
    /// The oldest come first, since they have the most sizes compiled in. Each with its latest step.
    schemes: Vec<(Arc<Compiled>, u64)>,
    /// For each time that a step has this structure: the numbers that it first had there, and those
    /// that then fitted no scheme. Layers that differ in size thus keep their own kernels.
    histories: Vec<Vec<Vec<i64>>>,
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
        gpu: Gpu,
        compile: &mut Compile<'_>,
    ) -> Result<Fitted, String> {
        let entry = match self.entries.get_mut(&reading.structure) {
            Some(entry) => entry,
            None => self.entries.entry(reading.structure.clone()).or_default(),
        };
        if std::mem::replace(&mut entry.step, self.step) != self.step {
            entry.seen_in_step = 0;
        }
        if entry.histories.len() == entry.seen_in_step {
            entry.histories.push(vec![reading.numbers.clone()]);
        }
        let history = &mut entry.histories[entry.seen_in_step];
        entry.seen_in_step += 1;
        for (compiled, step) in &mut entry.schemes {
            if let Some(fitted) = Fitted::new(compiled, reading) {
                *step = self.step;
                return Ok(fitted);
            }
        }

        let _span = tracing::debug_span!("plan", items = reading.structure.items.len()).entered();
        history.retain(|numbers| *numbers != reading.numbers);
        if history.len() == HISTORY {
            history.remove(HISTORY / 2);
        }
        history.push(reading.numbers.clone());
        let calls = Vec::from_iter(history.iter().rev().map(Vec::as_slice));
        let fit = Fit::of(&calls, |number| reading.structure.is_size[number]);
        let compiled = Arc::new(Compiled::new(Scheme::new(reading, fit, gpu), compile)?);
        let fitted = Fitted::new(&compiled, reading)
            .ok_or("a plan does not fit the call that it was made for")?;
        entry.schemes.push((compiled, self.step));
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
            > SCHEMES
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
        let (scheme, mut symbols) = (&compiled.scheme, Vec::new());
        scheme.fit.read_symbols(&reading.numbers, &mut symbols);
        if !scheme.runs().all(|run| run.conditions.hold_at(&symbols))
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
