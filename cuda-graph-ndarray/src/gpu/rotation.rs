//! Keeps a graph for each set of device arrays that a pipeline cycles through.
//!
//! Most sets never come back, so for a new one the current graph is updated. A set that does come
//! back gets a graph of its own.

use std::collections::VecDeque;
use std::sync::Weak;

/// The most earlier bindings that are kept. It is enough for a solver that rotates four time
/// levels.
const MAX_OTHERS: usize = 3;

/// The arrays of one run.
#[derive(Clone, Debug)]
pub(super) struct Binding {
    /// The address of each input and output, or `None` for one on the host. A graph keeps its
    /// memory alive, so an address cannot come back as another array's.
    pub(super) addresses: Vec<Option<u64>>,
    /// One for each device array, which lives as long as that does.
    pub(super) arrays: Vec<Weak<()>>,
}

impl Binding {
    fn is_alive(&self) -> bool {
        self.arrays.iter().all(|array| array.strong_count() > 0)
    }

    /// Whether the same arrays are on the host, and so have the same places in the transfers.
    fn transfers_like(&self, other: &Self) -> bool {
        let on_host = Option::is_none;
        (self.addresses.iter().map(on_host)).eq(other.addresses.iter().map(on_host))
    }
}

#[derive(Debug)]
pub(super) struct Rotation<G> {
    /// The graph of the latest run. It may be unfit to launch, but is still worth updating.
    pub(super) current: Option<G>,
    /// What `current` is fit to launch on.
    bound: Option<Binding>,
    /// Earlier bindings, oldest first, each with its graph if it has one of its own.
    others: VecDeque<(Binding, Option<G>)>,
}

impl<G> Default for Rotation<G> {
    fn default() -> Self {
        Self {
            current: None,
            bound: None,
            others: VecDeque::new(),
        }
    }
}

impl<G> Rotation<G> {
    /// Returns whether `current` is now the graph for `wanted`. If not, the caller updates or makes
    /// that graph, and then calls [`bind`](Self::bind).
    pub(super) fn switch_to(&mut self, wanted: &Binding) -> bool {
        let is_useful = |other: &Binding| other.is_alive() && other.transfers_like(wanted);
        let is_wanted = |other: &Binding| other.addresses == wanted.addresses;
        self.others.retain(|(other, _)| is_useful(other));
        let previous = self.bound.take();
        if previous.as_ref().is_some_and(is_wanted) {
            self.bind(wanted);
            return true;
        }
        let known = self.others.iter().position(|(other, _)| is_wanted(other));
        let known = known.and_then(|index| self.others.remove(index));
        if let Some(previous) = previous.filter(is_useful) {
            let graph = self.current.take_if(|_| known.is_some());
            self.others.push_back((previous, graph));
            self.others
                .drain(..self.others.len().saturating_sub(MAX_OTHERS));
        }
        let Some((_, Some(graph))) = known else {
            return false;
        };
        self.current = Some(graph);
        self.bind(wanted);
        true
    }

    pub(super) fn bind(&mut self, binding: &Binding) {
        self.bound = Some(binding.clone());
    }

    /// The program has changed, so no graph is fit to launch.
    pub(super) fn unbind(&mut self) {
        self.bound = None;
        self.others.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Runs on each array in `order`, and notes whether it replayed, updated or instantiated.
    fn play(rotation: &mut Rotation<usize>, arrays: &[Arc<()>], order: &[usize]) -> String {
        let run = |&array: &usize| {
            let wanted = Binding {
                addresses: vec![Some(array as u64)],
                arrays: vec![Arc::downgrade(&arrays[array])],
            };
            if rotation.switch_to(&wanted) {
                assert_eq!(rotation.current, Some(array));
                return 'r';
            }
            rotation.bind(&wanted);
            rotation.current.replace(array).map_or('i', |_| 'u')
        };
        order.iter().map(run).collect()
    }

    fn arrays() -> Vec<Arc<()>> {
        (0..5).map(|_| Arc::default()).collect()
    }

    #[test]
    fn a_short_cycle_settles_into_replays_and_a_long_one_keeps_one_graph() {
        for (period, expected) in [
            (1, "irrrrrrrrrrr"),
            (2, "iuirrrrrrrrr"),
            (3, "iuuiirrrrrrr"),
            (4, "iuuuiiirrrrr"),
            (5, "iuuuuuuuuuuu"),
        ] {
            let order: Vec<_> = (0..12).map(|run| run % period).collect();
            assert_eq!(play(&mut Rotation::default(), &arrays(), &order), expected);
        }
    }

    #[test]
    fn the_graph_of_a_dropped_array_goes_at_the_next_run() {
        let (mut rotation, mut arrays) = (Rotation::default(), arrays());
        play(&mut rotation, &arrays, &[0, 1, 0, 1]);
        assert_eq!(rotation.others.len(), 1);
        arrays[0] = Arc::default();
        assert_eq!(play(&mut rotation, &arrays, &[1]), "r");
        assert!(rotation.others.is_empty());
        assert_eq!(play(&mut rotation, &arrays, &[0]), "u");
    }

    #[test]
    fn no_graph_is_replayed_for_a_new_program() {
        let (mut rotation, arrays) = (Rotation::default(), arrays());
        play(&mut rotation, &arrays, &[0, 1, 0, 1]);
        rotation.unbind();
        assert_eq!(play(&mut rotation, &arrays, &[1, 0]), "uu");
    }
}
