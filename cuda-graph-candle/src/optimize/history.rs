//! What the calls at one place of a step have had in common.

use cuda_graph_compiler::size::Fit;

use super::Usage;
use super::reading::Reading;

/// How many calls a scheme is generalised from.
const MAX_CALLS: usize = 12;
/// Once the history has this many calls, a new scheme has to serve them all, and is no longer tuned
/// to the last.
const CALLS_TO_SERVE_ALL: usize = 5;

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
        if self.calls.len() == MAX_CALLS {
            self.calls.remove(MAX_CALLS / 3);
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
        let serves_all = matches!(usage, Usage::Once) && calls.len() >= CALLS_TO_SERVE_ALL;
        let others = calls[1..].iter().filter(|_| serves_all);
        Guess {
            others: others.map(|numbers| fit.symbols(numbers)).collect(),
            alignments: self.alignments.clone(),
            fit,
        }
    }
}
