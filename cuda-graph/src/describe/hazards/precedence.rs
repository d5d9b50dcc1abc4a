//! Says whether one node always ends before another starts.
//!
//! All scopes are laid out as one list of *steps*, with every edge pointing forward. A child or a
//! conditional is a step, followed by its bodies one after another, since they never run together.
//!
//! A table of all pairs would be quadratic. So each question is a search, from both ends at once,
//! with shortcuts that end it in a few moves for chains, forks and joins of any size.

use std::iter;

use rustc_hash::FxHashSet;

use crate::describe::{Description, Schedule, Scope, Work};

pub(super) struct Precedence {
    step_of: Vec<usize>,
    /// For the step that joins the ends of a body, this is the body's owner.
    node_of: Vec<usize>,
    /// `None` for a step that is ordered with every other. Such steps cut the rest into stretches.
    stretches: Vec<Option<usize>>,
    forward: Paths,
    /// With the steps numbered from the end.
    backward: Paths,
}

impl Precedence {
    pub(super) fn new(description: &Description, schedule: &Schedule) -> Self {
        let mut layout = Layout::new(description, schedule);
        layout.scope(None, None);
        let (steps, edges) = (layout.node_of.len(), &layout.edges);
        let mirror = |step| steps - 1 - step;
        let forward = Paths::new(steps, edges.iter().copied());
        let backward = Paths::new(steps, edges.iter().map(|&(a, b)| (mirror(b), mirror(a))));
        let (follows_all, precedes_all) = (forward.follows_all(), backward.follows_all());
        let mut cuts = 0;
        let stretch = |step| {
            let is_cut = follows_all[step] && precedes_all[mirror(step)];
            cuts += usize::from(is_cut);
            (!is_cut).then_some(cuts)
        };
        Self {
            stretches: (0..steps).map(stretch).collect(),
            step_of: layout.step_of,
            node_of: layout.node_of,
            forward,
            backward,
        }
    }

    /// Every node, in the order of the steps.
    pub(super) fn nodes(&self) -> impl Iterator<Item = usize> {
        let steps = self.node_of.iter().enumerate();
        steps.filter_map(|(step, &node)| (self.step_of[node] == step).then_some(node))
    }

    pub(super) fn step(&self, node: usize) -> usize {
        self.step_of[node]
    }

    pub(super) fn node(&self, step: usize) -> usize {
        self.node_of[step]
    }

    /// Only nodes of one stretch can run at once. `None` for a node that always runs alone.
    pub(super) fn stretch(&self, node: usize) -> Option<usize> {
        self.stretches[self.step(node)]
    }

    /// Whether the node `later` waits for the node `earlier`, by any path.
    pub(super) fn precedes(&self, earlier: usize, later: usize) -> bool {
        let (earlier, later) = (self.step(earlier), self.step(later));
        earlier < later && !self.are_unordered(earlier, later)
    }

    /// Whether two steps could run at once.
    pub(super) fn are_unordered(&self, one: usize, other: usize) -> bool {
        let (from, to, last) = (one.min(other), one.max(other), self.node_of.len() - 1);
        if self.stretches[from].is_none()
            || self.stretches[from] != self.stretches[to]
            || self.forward.is_on_tree_path(from, to)
            || self.backward.is_on_tree_path(last - to, last - from)
        {
            return false;
        }
        let backward = self.backward.search(last - to, last - from);
        let mut moves = self.forward.search(from, to).zip(backward);
        !moves.any(|(ahead, behind)| ahead || behind)
    }
}

struct Layout<'a> {
    description: &'a Description,
    schedule: &'a Schedule,
    step_of: Vec<usize>,
    /// For each node, the step that ends when it has.
    end_of: Vec<usize>,
    is_followed: Vec<bool>,
    node_of: Vec<usize>,
    edges: Vec<(usize, usize)>,
}

impl<'a> Layout<'a> {
    fn new(description: &'a Description, schedule: &'a Schedule) -> Self {
        let nodes = description.nodes.len();
        Self {
            description,
            schedule,
            step_of: vec![0; nodes],
            end_of: vec![0; nodes],
            is_followed: vec![false; nodes],
            node_of: Vec::with_capacity(nodes),
            edges: Vec::with_capacity(nodes),
        }
    }

    fn scope(&mut self, scope: Scope, entry: Option<usize>) {
        for &index in self.schedule.order(scope) {
            let (node, step) = (&self.description.nodes[index], self.node_of.len());
            self.node_of.push(index);
            for &earlier in &node.after {
                self.is_followed[earlier] = true;
                self.edges.push((self.end_of[earlier], step));
            }
            if let Some(entry) = entry.filter(|_| node.after.is_empty()) {
                self.edges.push((entry, step));
            }
            let bodies = match node.op.work {
                Work::Conditional(control) => control.bodies(),
                Work::Child => 1,
                _ => 0,
            };
            self.step_of[index] = step;
            self.end_of[index] = (0..bodies).fold(step, |last, body| self.body(index, body, last));
        }
    }

    /// Returns the step that ends it.
    fn body(&mut self, owner: usize, number: usize, entry: usize) -> usize {
        let order = self.schedule.order(Some((owner, number)));
        if order.is_empty() {
            return entry;
        }
        self.scope(Some((owner, number)), Some(entry));
        let join = self.node_of.len();
        self.node_of.push(owner);
        let ends = order.iter().filter(|&&index| !self.is_followed[index]);
        (self.edges).extend(ends.map(|&index| (self.end_of[index], join)));
        join
    }
}

/// The edges in one direction, with a tree in which each step hangs from its latest predecessor.
struct Paths {
    /// Each step's followers are `followers[starts[step]..starts[step + 1]]`.
    starts: Vec<usize>,
    followers: Vec<usize>,
    /// Each step's place in a depth-first walk of the tree, and the size of its subtree.
    subtrees: Vec<(usize, usize)>,
    /// How far the tree can be followed from each step before there is a choice of edges.
    run_ends: Vec<usize>,
}

impl Paths {
    fn new(steps: usize, edges: impl Iterator<Item = (usize, usize)> + Clone) -> Self {
        let (mut starts, mut parents) = (vec![0; steps + 1], vec![None; steps]);
        for (from, to) in edges.clone() {
            starts[from] += 1;
            parents[to] = parents[to].max(Some(from));
        }
        (1..=steps).for_each(|step| starts[step] += starts[step - 1]);
        let mut followers = vec![0; starts[steps]];
        for (from, to) in edges {
            starts[from] -= 1;
            followers[starts[from]] = to;
        }

        let (mut subtrees, mut run_ends) = (vec![(0, 1); steps], Vec::from_iter(0..steps));
        for step in (0..steps).rev() {
            let next = &mut followers[starts[step]..starts[step + 1]];
            next.sort_unstable();
            if let [only] = *next
                && parents[only] == Some(step)
            {
                run_ends[step] = run_ends[only];
            }
            if let Some(parent) = parents[step] {
                subtrees[parent].1 += subtrees[step].1;
            }
        }
        // The next free place under each step, and last that among the roots.
        let mut free = vec![0; steps + 1];
        for (step, (place, size)) in subtrees.iter_mut().enumerate() {
            let parent = parents[step].unwrap_or(steps);
            *place = free[parent];
            free[parent] += *size;
            free[step] = *place + 1;
        }
        Self {
            starts,
            followers,
            subtrees,
            run_ends,
        }
    }

    fn followers(&self, step: usize) -> &[usize] {
        &self.followers[self.starts[step]..self.starts[step + 1]]
    }

    /// For each step, whether all earlier ones lead to it. They do unless some earlier step has no
    /// follower at or before this one.
    fn follows_all(&self) -> Vec<bool> {
        let mut farthest = 0;
        let answer = |step| {
            let follows_all = farthest <= step;
            farthest = farthest.max(*self.followers(step).first().unwrap_or(&usize::MAX));
            follows_all
        };
        (0..self.subtrees.len()).map(answer).collect()
    }

    fn is_on_tree_path(&self, from: usize, to: usize) -> bool {
        let (place, size) = self.subtrees[from];
        (place..place + size).contains(&self.subtrees[to].0)
    }

    /// A depth-first search that tries one edge for each item. An item is true if a path has been
    /// found, and there is no path if the iterator ends without one. `from` must not be on the
    /// tree's path to `to`.
    fn search(&self, from: usize, to: usize) -> impl Iterator<Item = bool> {
        let onward = |step: usize| self.followers(self.run_ends[step]).iter();
        let (mut stack, mut seen) = (vec![onward(from)], FxHashSet::default());
        iter::from_fn(move || {
            match stack.last_mut()?.next() {
                Some(&step) if self.is_on_tree_path(step, to) => return Some(true),
                Some(&step) if step < to => stack.extend(seen.insert(step).then(|| onward(step))),
                _ => _ = stack.pop(),
            }
            Some(false)
        })
        .inspect(|_| super::count_work())
    }
}
