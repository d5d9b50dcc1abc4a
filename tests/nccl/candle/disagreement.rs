//! Rank 0 runs as graphs while rank 1 does something else. Neither may hang, or get a wrong result.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use cuda_graph::Communicator;
use cuda_graph_candle::{Fallback, Graphed, Report, Stepper};

use super::model::{CALLS, Model, ROWS, compare, ran_in_pieces, replayed, run_all};
use crate::pair::{barrier, on_two_ranks};

fn exceeded_its_budget(report: &Report) -> Result<()> {
    let mut reasons = report.fallbacks.iter();
    ensure!(
        reasons.any(|(reason, _)| reason.to_string().contains("memory budget")),
        "it had enough memory: {report}"
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_is_short_of_memory_falls_back_alone() -> Result<()> {
    on_two_ranks(|rank| {
        let mut model = Model::new(rank)?;
        let comm = Communicator::new(model.connect(rank)?);
        // The first budget runs out before any collective, and the second between two of them.
        for small_budget in [1, 4 << 20] {
            let budget = [1 << 30, small_budget][rank.index];
            let inputs = model.inputs(&[ROWS; 6])?;
            let step = |x: &Tensor| {
                let hidden = model.forward(x, &comm)?;
                // A temporary of 16 MiB.
                let copies = hidden.broadcast_left(4096)?.contiguous()?;
                model.forward(&copies.max(0)?, &comm)
            };

            println!("Graphed, budget {budget}");
            let mut graphed = Graphed::new(&model.device, |[x]| step(x))?.memory_budget(budget);
            let outputs = run_all(&inputs, |x| graphed.run([x]))?;
            println!("{}", graphed.report());
            compare(&inputs, &outputs, 0.0, step)?;
            [replayed, exceeded_its_budget][rank.index](graphed.report())?;

            println!("Stepper, budget {budget}");
            let mut stepper = Stepper::new(&model.device)?.memory_budget(budget);
            let outputs = run_all(&inputs, |x| stepper.run(|| step(x)))?;
            println!("{}", stepper.report());
            compare(&inputs, &outputs, 0.0, step)?;
            [ran_in_pieces, exceeded_its_budget][rank.index](stepper.report())?;
            rank.progress();
        }
        barrier(rank)
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Upset {
    Evicts,
    IsDisabled,
    Clears,
}

impl Upset {
    fn shows_in(self, report: &Report) -> bool {
        match self {
            Self::Evicts => report.evictions > 0,
            Self::IsDisabled => matches!(report.fallbacks[..], [(Fallback::Disabled, _)]),
            // Without the clearing, each of the two shapes has one.
            Self::Clears => report.warm_ups > 2,
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_evicts_is_disabled_or_clears_while_the_other_replays() -> Result<()> {
    // Each shape lasts until it replays, so that there is a graph to evict. Then they alternate.
    let rows = [[ROWS; 4], [ROWS / 2; 4], [ROWS, ROWS / 2, ROWS, ROWS / 2]].concat();
    on_two_ranks(|rank| {
        let mut model = Model::new(rank)?;
        let comm = Communicator::new(model.connect(rank)?);
        for upset in [Upset::Evicts, Upset::IsDisabled, Upset::Clears] {
            println!("rank 1: {upset:?}");
            let own = (rank.index == 1).then_some(upset);
            let inputs = model.inputs(&rows)?;
            let mut graphed = Graphed::new(&model.device, |[x]| model.forward(x, &comm))?;
            if own == Some(Upset::Evicts) {
                graphed = graphed.capacity(NonZeroUsize::MIN);
            }
            graphed.set_enabled(own != Some(Upset::IsDisabled));
            let (early, late) = inputs.split_at(CALLS);
            let mut outputs = run_all(early, |x| graphed.run([x]))?;
            if own == Some(Upset::Clears) {
                graphed.clear();
            }
            outputs.extend(run_all(late, |x| graphed.run([x]))?);

            let report = graphed.report();
            println!("{report}");
            compare(&inputs, &outputs, 0.0, |x| model.forward(x, &comm))?;
            match own {
                Some(upset) => ensure!(upset.shows_in(report), "no sign of {upset:?}: {report}"),
                None => replayed(report)?,
            }
            rank.progress();
        }
        barrier(rank)
    })
}
