//! The memory that a run reads and writes in one call.

use std::ops::Range;

use super::memory::Span;
use super::scheme::Run;

#[derive(Clone, Debug, Default)]
pub(crate) struct Footprint {
    /// The inputs, and then the outputs.
    ranges: Vec<Range<u64>>,
    inputs: usize,
}

impl Footprint {
    pub(super) fn new(run: &Run, addresses: &[u64], symbols: &[i64]) -> Self {
        let range = |span: &Span| span.at(addresses, |size| size.at(symbols));
        Self {
            ranges: run.inputs.iter().chain(&run.outputs).map(range).collect(),
            inputs: run.inputs.len(),
        }
    }

    pub(super) fn input(&self, number: usize) -> u64 {
        self.ranges[number].start
    }

    pub(super) fn output(&self, number: usize) -> u64 {
        self.ranges[self.inputs + number].start
    }

    pub(crate) fn starts(&self) -> impl Iterator<Item = u64> {
        self.ranges.iter().map(|range| range.start)
    }

    /// Whether no output overlaps anything else, if each range starts where `moved` says.
    pub(crate) fn is_disjoint(&self, moved: impl Fn(u64) -> u64) -> bool {
        let place = |(number, range): (usize, &Range<u64>)| {
            let start = moved(range.start);
            (
                start,
                start.saturating_add(range.end - range.start),
                number >= self.inputs,
            )
        };
        let mut ranges = Vec::from_iter(self.ranges.iter().enumerate().map(place));
        ranges.sort_unstable_by_key(|range| range.0);
        let (mut used_until, mut written_until) = (0, 0);
        ranges.into_iter().all(|(start, end, is_output)| {
            let is_clear = start >= if is_output { used_until } else { written_until };
            used_until = used_until.max(end);
            if is_output {
                written_until = end;
            }
            is_clear
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_inputs_may_overlap() {
        let footprint = Footprint {
            ranges: vec![0..100, 50..60, 200..300, 400..410],
            inputs: 2,
        };
        let holds_with =
            |from, to| footprint.is_disjoint(|start| if start == from { to } else { start });
        assert!(holds_with(0, 0) && holds_with(200, 100) && holds_with(0, 300));
        assert!(!holds_with(200, 99) && !holds_with(50, 295) && !holds_with(400, 250));
    }
}
