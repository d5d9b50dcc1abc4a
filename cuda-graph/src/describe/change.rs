//! Replaces and removes nodes of a description.

use std::sync::Arc;

use super::{Description, Op, Site};
use crate::error::unnamed;
use crate::node::Kind;
use crate::{Error, Problem, Refusal, Result};

impl Description {
    /// Refuses a node that must not be disabled.
    pub(crate) fn admit_disabling(&self, site: Site) -> Result<()> {
        if self.form(site)?.attributes.programmatic {
            return Err(Refusal::Programmatic.of(self.name(site)));
        }
        Ok(())
    }

    pub(crate) fn is_locked(&self, site: Site) -> bool {
        site.part.is_some()
            && self.nodes[site.index]
                .op
                .recording()
                .is_some_and(|recording| recording.is_locked())
    }

    /// Checks that `op` may replace the node at `site`. The caller adds the node's name to errors.
    pub(crate) fn admit_replacement(&self, site: Site, op: &Op) -> Result<()> {
        if self.kind(site)? != op.kind() {
            return Err(Error::ForeignNode);
        }
        if self.is_locked(site) {
            return Err(Refusal::Locked.of_graph());
        }
        self.admit(op, self.nodes[site.index].scope)
            .map_err(unnamed)?;
        if site.part.is_some() {
            // We cannot tell which of the captured nodes would run beside it.
            if op.kind() == Kind::Callback && !op.accesses.is_empty() {
                return Err(Refusal::CapturedCallback.of_graph());
            }
            self.form(site)?
                .can_become(&op.form())
                .map_err(Refusal::of_graph)?;
        }
        Ok(())
    }

    /// Puts `op` at `site` and returns what was there. `None` stands for a node as it was captured.
    pub(crate) fn swap(&mut self, site: Site, op: Option<Arc<Op>>) -> Option<Arc<Op>> {
        let node = &mut self.nodes[site.index];
        match (site.part, op) {
            (None, op) => op.map(|op| std::mem::replace(&mut node.op, op)),
            (Some(part), Some(op)) => node.edits.insert(part, op),
            (Some(part), None) => node.edits.remove(&part),
        }
    }

    /// Puts `op` at `site`, and `child`'s operations inside it. The caller adds the node's name to
    /// errors.
    pub(crate) fn replace(&mut self, site: Site, op: Arc<Op>, child: Option<&Self>) -> Result<()> {
        self.admit_replacement(site, &op)?;
        if site.part.is_some() && self.nodes[site.index].op.is_single_use() {
            return Err(unnamed(Problem::SingleUse));
        }
        if let Some(child) = child {
            self.replace_inside(site.index, child)?;
        }
        if site.part.is_none() {
            self.nodes[site.index].edits.clear();
        }
        self.swap(site, Some(op));
        Ok(())
    }

    /// Gives the nodes inside the child at `owner` the operations and labels of `child`'s.
    fn replace_inside(&mut self, owner: usize, child: &Self) -> Result<()> {
        let targets: Vec<_> = self.inside(owner).collect();
        if targets.len() != child.nodes.len() {
            return Err(Refusal::Topology.of_graph());
        }
        for (original, (&target, new)) in targets.iter().zip(&child.nodes).enumerate() {
            let old = &self.nodes[target];
            let scope = new
                .scope
                .map_or((owner, 0), |(index, body)| (targets[index], body));
            let after = new.after.iter().map(|&index| &targets[index]);
            if old.scope != Some(scope)
                || !old.after.iter().eq(after)
                || old.op.kind() != new.op.kind()
                || !old.op.has_bodies_of(&new.op)
            {
                return Err(Refusal::Topology.of(child.name(original)));
            }
            let admitted = if new.op.is_single_use() {
                Err(Problem::SingleUse)
            } else {
                self.admit(&new.op, old.scope)
            };
            admitted.map_err(|problem| problem.at(child.name(original)))?;
        }
        for (&target, new) in targets.iter().zip(&child.nodes) {
            let old = &mut self.nodes[target];
            (old.op, old.edits, old.label) = (new.op.clone(), new.edits.clone(), new.label.clone());
        }
        Ok(())
    }

    /// Puts `op` at the child node `owner`, and `child`'s nodes inside it, whatever their shape.
    pub(crate) fn refill(&mut self, owner: usize, op: Arc<Op>, child: &Self) -> Result<()> {
        let old = Vec::from_iter(self.inside(owner));
        self.embed_in(owner, child)?;
        self.nodes[owner].op = op;
        self.discard(&old);
        Ok(())
    }

    /// Removes a node and all inside it. What waited for it now waits for what it waited for.
    pub(crate) fn remove(&mut self, index: usize) {
        let bridge = self.nodes[index].after.clone();
        for node in &mut self.nodes {
            if let Ok(at) = node.after.binary_search(&index) {
                node.after.splice(at..=at, bridge.iter().copied());
                node.after.sort_unstable();
                node.after.dedup();
            }
        }
        self.discard(&Vec::from_iter(self.inside(index).chain([index])));
    }

    /// Takes out nodes that no other waits for or is inside, and renumbers the rest.
    fn discard(&mut self, gone: &[usize]) {
        let mut is_kept = vec![true; self.nodes.len()];
        gone.iter().for_each(|&index| is_kept[index] = false);
        let new_index: Vec<_> = (is_kept.iter())
            .scan(0, |next, &kept| {
                Some(std::mem::replace(next, *next + usize::from(kept)))
            })
            .collect();
        let mut is_kept = is_kept.into_iter();
        self.nodes.retain(|_| is_kept.next().unwrap_or(true));
        for node in &mut self.nodes {
            node.after
                .iter_mut()
                .for_each(|earlier| *earlier = new_index[*earlier]);
            node.scope = node.scope.map(|(owner, body)| (new_index[owner], body));
        }
    }
}
