//! What the calls at one place of a step have had in common.

use cuda_graph_compiler::size::Fit;

use super::Usage;
use super::reading::Reading;

/// How many calls a scheme is generalised from.
const CALLS: usize = 12;
/// After so many misses a scheme has to serve all of those calls, and is no longer tuned to the last.
const RESTLESS: usize = 5;

/// The first call, and those that then fitted no scheme.
pub(super) struct History {
    calls: Vec<Vec<i64>>,
    alignments: Vec<u8>,
}

/// What a new scheme may take for granted.
pub(super) struct Guess {
    pub(super) fit: Fit,
    pub(super) alignments: Vec<u8>,
    /// The symbols of other calls that it should serve.
    pub(super) others: Vec<Vec<i64>>,
}

impl History {
    pub(super) fn new(first: &Reading) -> Self {
        Self {
            calls: vec![first.numbers.clone()],
            alignments: first.alignments.clone(),
        }
    }

    pub(super) fn guess_after(&mut self, miss: &Reading, usage: Usage<'_>) -> Guess {
        self.calls.retain(|numbers| *numbers != miss.numbers);
        if self.calls.len() == CALLS {
            self.calls.remove(CALLS / 3);
        }
        self.calls.push(miss.numbers.clone());
        // An address that has moved by less than its alignment may move by anything.
        for (known, now) in self.alignments.iter_mut().zip(&miss.alignments) {
            if now < known {
                *known = 1;
            }
        }
        let calls = Vec::from_iter(self.calls.iter().rev().map(Vec::as_slice));
        let fit = Fit::of(&calls, |number| miss.structure.is_size[number]);
        // A graph that replays is worth a plan of its own.
        let is_restless = matches!(usage, Usage::Once) && calls.len() >= RESTLESS;
        let others = calls[1..].iter().filter(|_| is_restless);
        Guess {
            others: others.map(|numbers| fit.symbols(numbers)).collect(),
            alignments: self.alignments.clone(),
            fit,
        }
    }
}
