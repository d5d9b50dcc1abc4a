//! The list of nodes, and the rules for what may go where in it.

use std::collections::BTreeMap;
use std::iter;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Op, Work};
use crate::driver::ContextId;
use crate::node::{Form, Kind, NodeId};
use crate::own::Owner;
use crate::sync::next_serial;
use crate::{Error, Problem, Result};

pub(crate) const MAX_NODES: usize = 1 << 18;
/// Bounds the recursion of everything that walks bodies and children.
const MAX_DEPTH: usize = 32;

/// The top level, or a body of a conditional or child: that node's index and the body's number.
pub(crate) type Scope = Option<(usize, usize)>;

/// Where a node is in one description.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Site {
    pub(crate) index: usize,
    /// The position within the captured segment at `index`.
    pub(crate) part: Option<usize>,
}

impl From<usize> for Site {
    fn from(index: usize) -> Self {
        Self { index, part: None }
    }
}

#[derive(Clone)]
pub(crate) struct NodeData {
    pub(crate) serial: u64,
    /// The serials that it had in the child graphs that it was copied from.
    pub(crate) origins: Vec<u64>,
    pub(crate) label: Option<Arc<str>>,
    pub(crate) scope: Scope,
    /// The nodes that it waits for, all in its scope, in ascending order.
    pub(crate) after: Vec<usize>,
    /// No node inside it has a higher index.
    last_inside: usize,
    pub(crate) op: Arc<Op>,
    /// Replacements for a segment's captured nodes.
    pub(crate) edits: BTreeMap<usize, Arc<Op>>,
}

impl NodeData {
    pub(crate) fn ops(&self) -> impl Iterator<Item = &Arc<Op>> {
        iter::once(&self.op).chain(self.edits.values())
    }
}

/// All nodes at all depths in one list, by ascending serial. A node follows its scope's owner.
#[derive(Clone, Default)]
pub(crate) struct Description {
    pub(crate) context: ContextId,
    pub(crate) nodes: Vec<NodeData>,
    pub(crate) owners: Vec<Owner>,
}

/// A label is quoted and escaped, so that it stays text in a log.
pub(crate) fn name(kind: Kind, label: Option<&str>, index: usize) -> String {
    match label {
        Some(label) => format!("{} {label:?}", kind.name()),
        None => format!("{} #{index}", kind.name()),
    }
}

impl Description {
    pub(crate) fn name(&self, site: impl Into<Site>) -> String {
        let site = site.into();
        let node = &self.nodes[site.index];
        let own = name(node.op.kind(), node.label.as_deref(), site.index);
        match site.part {
            Some(part) => format!("node {part} of {own}"),
            None => own,
        }
    }

    /// The name that the next node would have.
    pub(crate) fn next_name(&self, kind: Kind, label: Option<&str>) -> String {
        name(kind, label, self.nodes.len())
    }

    pub(crate) fn id(&self, site: impl Into<Site>) -> NodeId {
        let Site { index, part } = site.into();
        let serial = self.nodes[index].serial;
        NodeId { serial, part }
    }

    pub(crate) fn site(&self, id: NodeId) -> Result<Site> {
        self.site_from(0, id)
    }

    /// Like [`site`](Self::site), but quicker for a node that is at `hint` or shortly after it.
    pub(crate) fn site_from(&self, hint: usize, id: NodeId) -> Result<Site> {
        let is_at = |index: &usize| (self.nodes.get(*index)).is_some_and(|n| n.serial == id.serial);
        let search = || {
            (self
                .nodes
                .binary_search_by_key(&id.serial, |node| node.serial))
            .ok()
        };
        // Nodes that are added in a row have serials in a row, unless other threads take some.
        let ahead = (self.nodes.get(hint)).and_then(|node| id.serial.checked_sub(node.serial));
        let guess = ahead.and_then(|ahead| hint.checked_add(usize::try_from(ahead).ok()?));
        let site = Site {
            index: (guess.filter(is_at).or_else(search)).ok_or(Error::ForeignNode)?,
            part: id.part,
        };
        // A segment may have been replaced by a shorter one since the handle was made.
        if site.part.is_some() {
            self.form(site)?;
        }
        Ok(site)
    }

    /// The index of a node that is not inside a segment.
    pub(crate) fn index(&self, id: NodeId) -> Result<usize> {
        match self.site(id)? {
            Site { index, part: None } => Ok(index),
            captured => Err(Problem::Captured.at(self.name(captured))),
        }
    }

    /// `None` for a captured node that has not been replaced.
    pub(crate) fn op(&self, site: Site) -> Option<&Arc<Op>> {
        let node = &self.nodes[site.index];
        site.part
            .map_or(Some(&node.op), |part| node.edits.get(&part))
    }

    pub(crate) fn form(&self, site: Site) -> Result<Form> {
        let op = &self.nodes.get(site.index).ok_or(Error::ForeignNode)?.op;
        let Some(part) = site.part else {
            return Ok(op.form());
        };
        let outline = op.recording().ok_or(Error::ForeignNode)?.outline()?;
        outline.forms.get(part).copied().ok_or(Error::ForeignNode)
    }

    pub(crate) fn kind(&self, site: Site) -> Result<Kind> {
        match site.part {
            None => Ok(self.nodes[site.index].op.kind()),
            Some(_) => Ok(self.form(site)?.kind),
        }
    }

    /// The conditionals and children around `scope`, from the inside out.
    pub(crate) fn enclosing(&self, scope: Scope) -> impl Iterator<Item = usize> {
        let owner = |scope: Scope| scope.map(|(index, _)| index);
        iter::successors(owner(scope), move |&index| owner(self.nodes[index].scope))
    }

    pub(crate) fn is_in_body(&self, scope: Scope) -> bool {
        self.enclosing(scope)
            .any(|index| self.nodes[index].op.kind() == Kind::Conditional)
    }

    pub(crate) fn innermost_loop(&self, scope: Scope) -> Option<usize> {
        let is_loop = |work: &Work| matches!(work, Work::Conditional(control) if control.is_loop());
        self.enclosing(scope)
            .find(|&index| is_loop(&self.nodes[index].op.work))
    }

    /// The nodes at any depth inside the node at `index`.
    pub(crate) fn inside(&self, index: usize) -> impl Iterator<Item = usize> {
        (index + 1..self.nodes.len().min(self.nodes[index].last_inside + 1))
            .filter(move |&inner| self.enclosing(self.nodes[inner].scope).any(|i| i == index))
    }

    /// The nodes of `scope`, from index `first` on, that none of those waits for.
    pub(crate) fn ends(&self, scope: Scope, first: usize) -> Vec<usize> {
        let mut is_end: Vec<_> = self.nodes[first..]
            .iter()
            .map(|node| node.scope == scope)
            .collect();
        for &earlier in self.nodes[first..].iter().flat_map(|node| &node.after) {
            if let Some(offset) = earlier.checked_sub(first) {
                is_end[offset] = false;
            }
        }
        (first..self.nodes.len())
            .filter(|index| is_end[index - first])
            .collect()
    }

    /// Whether a node waits for one that was added later, as only an edit can make it.
    pub(crate) fn has_backward_edge(&self) -> bool {
        let mut nodes = self.nodes.iter().enumerate();
        nodes.any(|(index, node)| node.after.last().is_some_and(|&last| last >= index))
    }

    /// Whether the edge from `from` to `to` lets the two kernels overlap.
    pub(crate) fn is_programmatic(&self, from: usize, to: usize) -> bool {
        self.nodes[to].op.form().attributes.programmatic
            && self.nodes[from].op.form().kind == Kind::Kernel
    }

    /// The segment that is the whole graph, if one is. The driver then gets it without a wrapper.
    pub(crate) fn sole_segment(&self) -> Option<&NodeData> {
        match &self.nodes[..] {
            [node] if node.op.kind() == Kind::Segment => Some(node),
            _ => None,
        }
    }

    /// The values that captured work may rely on. There are none without a segment.
    pub(crate) fn kept_for_captures(&self) -> impl Iterator<Item = &Owner> {
        let ops = || self.nodes.iter().map(|node| &node.op);
        let has_segment = ops().any(|op| op.kind() == Kind::Segment);
        let holders = ops().filter(|op| matches!(op.kind(), Kind::Segment | Kind::Child));
        let all = holders.flat_map(|op| &op.owners).chain(&self.owners);
        has_segment.then_some(all).into_iter().flatten()
    }

    /// The op of every node, and those that have replaced captured nodes.
    pub(crate) fn ops(&self) -> impl Iterator<Item = &Arc<Op>> {
        self.nodes.iter().flat_map(NodeData::ops)
    }

    /// The first segment that the driver cannot copy.
    pub(crate) fn first_single_use(&self) -> Option<usize> {
        self.nodes.iter().position(|node| node.op.is_single_use())
    }

    /// The first allocation that the driver makes and that no node frees.
    pub(crate) fn first_unfreed(&self) -> Option<usize> {
        let temporary = |node: &NodeData| (node.scope, node.op.accesses[0].serial());
        let frees = self
            .nodes
            .iter()
            .filter(|node| node.op.kind() == Kind::Free);
        let freed: FxHashSet<_> = frees.map(temporary).collect();
        self.nodes.iter().position(|node| {
            node.op.kind() == Kind::Alloc
                && !self.is_in_body(node.scope)
                && !freed.contains(&temporary(node))
        })
    }

    /// Checks that `op` may stand in `scope`.
    pub(crate) fn admit(&self, op: &Op, scope: Scope) -> Result<(), Problem> {
        if op.contexts().any(|context| context != self.context) {
            return Err(Problem::ForeignContext);
        }
        if op.form().attributes.sets_loop && self.innermost_loop(scope).is_none() {
            return Err(Problem::NoLoop);
        }
        if self.is_in_body(scope) {
            let captured = op
                .recording()
                .and_then(|recording| recording.audit.illegal_in_body);
            if let Some(kind) = captured.or(Some(op.kind()).filter(|kind| !kind.is_legal_in_body()))
            {
                return Err(Problem::IllegalInBody(kind.name()));
            }
            if op.is_single_use() {
                return Err(Problem::SingleUse);
            }
        }
        Ok(())
    }

    pub(crate) fn push(
        &mut self,
        op: Arc<Op>,
        label: Option<Arc<str>>,
        scope: Scope,
        after: Vec<usize>,
    ) -> Result<usize> {
        let limit = |what, limit| Err(Problem::Limit { what, limit });
        let admitted = if self.nodes.len() >= MAX_NODES {
            limit("nodes", MAX_NODES)
        } else if matches!(op.kind(), Kind::Child | Kind::Conditional)
            && self.enclosing(scope).count() >= MAX_DEPTH
        {
            limit("levels of children and conditionals", MAX_DEPTH)
        } else {
            self.admit(&op, scope)
        };
        admitted.map_err(|problem| problem.at(self.next_name(op.kind(), label.as_deref())))?;
        let (index, mut around) = (self.nodes.len(), scope);
        while let Some((owner, _)) = around {
            self.nodes[owner].last_inside = index;
            around = self.nodes[owner].scope;
        }
        self.nodes.push(NodeData {
            serial: next_serial(),
            origins: Vec::new(),
            label,
            scope,
            after,
            last_inside: index,
            op,
            edits: BTreeMap::new(),
        });
        Ok(index)
    }

    /// Copies `child`'s nodes into the child node that was pushed last, or removes that node.
    pub(crate) fn embed(&mut self, child: &Self) -> Result<()> {
        let owner = self.nodes.len() - 1;
        (self.embed_in(owner, child)).inspect_err(|_| self.nodes.truncate(owner))
    }

    /// Adds copies of `child`'s nodes to the child node at `owner`: all of them, or none.
    pub(super) fn embed_in(&mut self, owner: usize, child: &Self) -> Result<()> {
        let first = self.nodes.len();
        let embedded = child
            .nodes
            .iter()
            .enumerate()
            .try_for_each(|(original, node)| {
                if node.op.is_single_use() {
                    return Err(Problem::SingleUse.at(child.name(original)));
                }
                let shift = |index: usize| first + index;
                let scope = node
                    .scope
                    .map_or((owner, 0), |(index, body)| (shift(index), body));
                let after = node.after.iter().copied().map(shift).collect();
                let index = self.push(node.op.clone(), node.label.clone(), Some(scope), after)?;
                self.nodes[index].origins = [&node.origins[..], &[node.serial]].concat();
                self.nodes[index].edits = node.edits.clone();
                Ok(())
            });
        embedded.inspect_err(|_| self.nodes.truncate(first))
    }
}
