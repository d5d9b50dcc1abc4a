//! Decides when to run eagerly, capture or replay. It knows nothing of the driver.
//!
//! No call looks at more than one key's graphs, so its time does not depend on the capacity.

use std::collections::VecDeque;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::Fallback;
use super::recency::{Place, Recency};

/// After this many failures in a row, a key runs eagerly.
pub(super) const MAX_ATTEMPTS: u32 = 3;
/// How many calls run eagerly before the first retry. Each failed retry doubles that number, at
/// most [`MAX_DOUBLINGS`] times.
const FIRST_RETRY_DELAY: u32 = 8;
const MAX_DOUBLINGS: u32 = 7;
/// The most buffer sets that one key keeps a graph for.
pub(super) const MAX_SETS: usize = 4;
/// Keys without a graph are cheap, so many more are remembered.
const KEYS_PER_GRAPH: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Decision {
    WarmUp,
    GivenUp(Fallback),
    Graph(Ticket),
}

/// Names the graph of one call until the policy's next decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket {
    key: Place,
    /// The graph to replay if `is_current`, or else to update. Without one, a new one is needed.
    graph: Option<Place>,
    pub(super) is_current: bool,
}

struct Key<K, B> {
    key: K,
    /// The least recently used comes first.
    graphs: Vec<Place>,
    /// Recent buffer sets that have no graph. One that comes back is worth a graph of its own.
    displaced: VecDeque<B>,
    failures: Failures,
}

#[derive(Default)]
struct Failures {
    in_a_row: u32,
    given_up: Option<Fallback>,
    /// The eager calls that are left before a retry, if there will be one.
    retry_in: Option<u32>,
}

struct Cached<B, G> {
    key: Place,
    buffers: B,
    graph: G,
}

/// Graphs `G`, by key `K` and buffer set `B`.
pub(super) struct Policy<K, B, G> {
    places: FxHashMap<K, Place>,
    keys: Recency<Key<K, B>>,
    graphs: Recency<Cached<B, G>>,
    capacity: usize,
    pub(super) retries: bool,
    /// The buffer set that the latest decision is to capture for.
    wanted: Option<B>,
}

impl<K: Hash + Eq + Clone, B: PartialEq, G> Policy<K, B, G> {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            places: FxHashMap::default(),
            keys: Recency::new(),
            graphs: Recency::new(),
            capacity,
            retries: false,
            wanted: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.graphs.len()
    }

    pub(super) fn decide(&mut self, key: &K, buffers: B) -> Decision {
        let Some(&key) = self.places.get(key) else {
            self.remember(key, buffers);
            return Decision::WarmUp;
        };
        self.keys.touch(key);
        let known = &mut self.keys[key];
        if let Some(reason) = &known.failures.given_up
            && known.failures.retry_in != Some(0)
        {
            known.failures.retry_in = known.failures.retry_in.map(|calls| calls - 1);
            return Decision::GivenUp(reason.clone());
        }

        let mut own = known.graphs.iter().copied();
        let current = own.rfind(|&graph| self.graphs[graph].buffers == buffers);
        let graph = current.or_else(|| {
            let has_room = known.graphs.len() < MAX_SETS.min(self.capacity);
            let oldest = known.graphs.first().copied();
            oldest.filter(|_| !(has_room && known.displaced.contains(&buffers)))
        });
        current.inspect(|&graph| self.touch(graph));
        self.wanted = current.is_none().then_some(buffers);
        Decision::Graph(Ticket {
            key,
            graph,
            is_current: current.is_some(),
        })
    }

    fn touch(&mut self, graph: Place) {
        self.graphs.touch(graph);
        let own = &mut self.keys[self.graphs[graph].key].graphs;
        own.retain(|other| *other != graph);
        own.push(graph);
    }

    fn remember(&mut self, key: &K, buffers: B) {
        // Forget the oldest keys that have no graph. Few keys have one, so the loop is short.
        while self.keys.len() >= self.capacity.saturating_mul(KEYS_PER_GRAPH)
            && let Some(oldest) = self.keys.oldest()
        {
            self.keys.touch(oldest);
            self.forget_if_idle(oldest);
        }
        let place = self.keys.push(Key {
            key: key.clone(),
            graphs: Vec::new(),
            displaced: VecDeque::from([buffers]),
            failures: Failures::default(),
        });
        self.places.insert(key.clone(), place);
    }

    fn forget_if_idle(&mut self, key: Place) {
        if self.keys[key].graphs.is_empty() {
            self.places.remove(&self.keys.remove(key).key);
        }
    }

    pub(super) fn graph_mut(&mut self, ticket: Ticket) -> Option<&mut G> {
        Some(&mut self.graphs[ticket.graph?].graph)
    }

    pub(super) fn latest_of(&self, key: &K) -> Option<&G> {
        let latest = self.keys[*self.places.get(key)?].graphs.last()?;
        Some(&self.graphs[*latest].graph)
    }

    pub(super) fn latest(&self) -> Option<&G> {
        Some(&self.graphs[self.graphs.newest()?].graph)
    }

    /// Notes that the ticket's graph now serves this call's buffers.
    pub(super) fn updated(&mut self, ticket: &mut Ticket) {
        if let (Some(graph), Some(buffers)) = (ticket.graph, self.wanted.take()) {
            let displaced = &mut self.keys[ticket.key].displaced;
            displaced.push_front(std::mem::replace(&mut self.graphs[graph].buffers, buffers));
            displaced.truncate(2 * MAX_SETS);
            self.touch(graph);
        }
        ticket.is_current = true;
    }

    /// Adds the graph of a ticket that had none, and says whether another had to go.
    pub(super) fn insert(&mut self, ticket: &mut Ticket, graph: G) -> bool {
        let Some(buffers) = self.wanted.take() else {
            return false;
        };
        let key = ticket.key;
        let place = self.graphs.push(Cached {
            key,
            buffers,
            graph,
        });
        self.keys[key].graphs.push(place);
        (ticket.graph, ticket.is_current) = (Some(place), true);
        self.graphs.len() > self.capacity && self.evict()
    }

    /// Drops the graph that was used least recently, if there is one.
    pub(super) fn evict(&mut self) -> bool {
        let Some(oldest) = self.graphs.oldest() else {
            return false;
        };
        let evicted = self.take(oldest);
        // Its next call is then eager, so cycling through too many keys does not capture every time.
        self.forget_if_idle(evicted.key);
        true
    }

    fn take(&mut self, graph: Place) -> Cached<B, G> {
        let cached = self.graphs.remove(graph);
        self.keys[cached.key].graphs.retain(|other| *other != graph);
        cached
    }

    /// Resets the key's failures. A replay must not do that, or a buffer set that never captures
    /// would be tried for ever.
    pub(super) fn capture_succeeded(&mut self, ticket: Ticket) {
        self.keys[ticket.key].failures = Failures::default();
    }

    pub(super) fn failed(&mut self, ticket: Ticket, reason: &Fallback) {
        let failures = &mut self.keys[ticket.key].failures;
        failures.in_a_row = failures.in_a_row.saturating_add(1);
        let is_unsuitable = matches!(reason, Fallback::Unsuitable(_));
        let gives_up = failures.in_a_row >= MAX_ATTEMPTS || is_unsuitable;
        let doublings = failures
            .in_a_row
            .saturating_sub(MAX_ATTEMPTS)
            .min(MAX_DOUBLINGS);
        failures.retry_in =
            (self.retries && !is_unsuitable).then_some(FIRST_RETRY_DELAY << doublings);
        failures.given_up = gives_up.then(|| reason.clone());
        // A graph that was only going to be updated is still good for its own buffers.
        if let Some(suspect) = ticket.graph.filter(|_| ticket.is_current) {
            self.take(suspect);
        }
        while gives_up && let Some(&graph) = self.keys[ticket.key].graphs.last() {
            self.take(graph);
        }
    }

    pub(super) fn clear(&mut self) {
        self.reset(self.capacity);
    }

    pub(super) fn reset(&mut self, capacity: usize) {
        *self = Self {
            retries: self.retries,
            ..Self::new(capacity)
        };
    }
}

#[cfg(test)]
mod tests;
