//! The builder: adds nodes to a description, one after another unless told otherwise.

mod control;
mod edit;

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::CudaStream;

use crate::describe::{Description, Op, Scope, Work};
use crate::driver::ContextId;
use crate::error::blame;
use crate::graph::Home;
use crate::lower::trimmed;
use crate::operation::Functions;
use crate::own::Owner;
use crate::reclaim::ReclaimOnDrop;
use crate::sync::next_serial;
use crate::{
    Error, Fill, Graph, Kernel, Memcpy, Node, NodeId, Operand, Operation, Problem, Result,
    Temporary,
};

pub use self::control::{Flag, Fork};

/// Builds a [`Graph`]. Each node waits for the one before, unless [`after`](Self::after) or
/// [`fork`](Self::fork) says otherwise.
///
/// A call that fails adds nothing, and the builder stays usable. A graph holds up to 262,144 nodes,
/// not counting those in captured segments, in up to 32 levels of children and conditionals.
pub struct Builder {
    description: Description,
    home: Home,
    functions: Functions,
    scope: Scope,
    /// What the next node waits for, in ascending order.
    frontier: Vec<usize>,
    label: Option<Arc<str>>,
    /// How many closures of forks and conditionals are running.
    nesting: usize,
    /// It started from a finished graph, whose bodies only [`after`](Self::after) can reopen.
    is_edit: bool,
    /// Whether an edge may lead to an earlier node. Without one there can be no cycle.
    has_backward_edge: bool,
    serial: u64,
    _reclaim: ReclaimOnDrop,
}

impl Graph {
    /// Starts a graph that captures `stream`, and launches on it by default.
    pub fn builder(stream: &Arc<CudaStream>) -> Builder {
        let description = Description {
            context: ContextId::of(stream.context()),
            ..Description::default()
        };
        Builder::new(description, Home::new(stream))
    }

    /// Continues from a copy of this graph, which stays as it is, like its executables.
    ///
    /// Handles stay valid in the copy. The next node that you add waits for the whole graph.
    #[doc(alias = "cuGraphClone")]
    pub fn edit(&self) -> Builder {
        Builder {
            is_edit: true,
            ..Builder::new((*self.description).clone(), self.home.clone())
        }
    }
}

impl Builder {
    fn new(description: Description, home: Home) -> Self {
        Self {
            frontier: description.ends(None, 0),
            has_backward_edge: description.has_backward_edge(),
            is_edit: false,
            description,
            home,
            functions: Functions::default(),
            scope: None,
            label: None,
            nesting: 0,
            serial: next_serial(),
            _reclaim: ReclaimOnDrop,
        }
    }

    /// The stream that is captured, and that executables launch on by default.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.home.stream()
    }

    /// Names the next node, in errors and wherever the graph is shown.
    pub fn label(&mut self, label: impl AsRef<str>) -> &mut Self {
        self.label = Some(label.as_ref().into());
        self
    }

    pub(crate) fn take_label(&mut self) -> Option<Arc<str>> {
        self.label.take()
    }

    /// Makes the next node wait for exactly `nodes`, which must be in the current body.
    ///
    /// In an [edit](Graph::edit) they can all be in any one body or child instead. New nodes then
    /// join that, until the next call. With no `nodes`, they go to the top level.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignNode`] for another graph's handle, [`Problem::Captured`] for a captured
    /// node, and [`Problem::OtherScope`] for a node of another body.
    pub fn after(&mut self, nodes: &[NodeId]) -> Result<&mut Self> {
        let description = &self.description;
        let indices = nodes.iter().map(|&id| description.index(id));
        let mut frontier = indices.collect::<Result<Vec<_>>>()?;
        let scope_of = |index: &usize| description.nodes[*index].scope;
        let scope = match self.is_edit && self.nesting == 0 {
            true => frontier.first().and_then(scope_of),
            false => self.scope,
        };
        if let Some(&stranger) = frontier.iter().find(|index| scope_of(index) != scope) {
            return Err(Problem::OtherScope.at(description.name(stranger)));
        }
        frontier.sort_unstable();
        frontier.dedup();
        (self.scope, self.frontier) = (scope, frontier);
        Ok(self)
    }

    /// Adds a node. A [`Graph`] is added as a child: a copy that shares the original's buffers.
    ///
    /// # Errors
    ///
    /// [`Error::Node`] names the node and its [`Problem`], such as a buffer of another context, a
    /// node that a conditional body cannot hold, or a graph that is full. Nothing is added then.
    #[doc(alias = "cuGraphAddNode")]
    pub fn add<O: Operation>(&mut self, operation: O) -> Result<Node<O>> {
        let label = self.take_label();
        self.add_labelled(label, operation)
    }

    pub(crate) fn add_labelled<O: Operation>(
        &mut self,
        label: Option<Arc<str>>,
        operation: O,
    ) -> Result<Node<O>> {
        let name = || self.description.next_name(O::KIND, label.as_deref());
        let (op, child) = (operation.describe(&mut self.functions)).map_err(|e| blame(e, name))?;
        let index =
            self.description
                .push(Arc::new(op), label, self.scope, self.frontier.clone())?;
        if let Some(child) = child {
            self.description.embed(&child.description)?;
            self.has_backward_edge |= child.description.has_backward_edge();
        }
        Ok(Node::new(self.continue_from(index)))
    }

    fn add_op(&mut self, op: Op) -> Result<NodeId> {
        let label = self.take_label();
        let index =
            self.description
                .push(Arc::new(op), label, self.scope, self.frontier.clone())?;
        Ok(self.continue_from(index))
    }

    fn continue_from(&mut self, index: usize) -> NodeId {
        self.frontier.clear();
        self.frontier.push(index);
        self.description.id(index)
    }

    /// Adds a kernel launch.
    ///
    /// # Errors
    ///
    /// [`Problem::ArgumentCount`] or [`Problem::ArgumentSize`] if the call differs from the
    /// kernel's signature, [`Problem::LaunchShape`] if it cannot have that grid, block or shared
    /// memory, and those of [`add`](Self::add).
    pub fn launch(&mut self, kernel: Kernel) -> Result<Node<Kernel>> {
        self.add(kernel)
    }

    /// Adds a copy between two buffers of one length. See [`Memcpy`] for 2D and 3D.
    ///
    /// # Errors
    ///
    /// [`Problem::LengthMismatch`], [`Problem::Overlap`], and those of [`add`](Self::add).
    pub fn copy<T: Pod>(
        &mut self,
        source: &impl Operand<T>,
        destination: &impl Operand<T>,
    ) -> Result<Node<Memcpy>> {
        self.add(Memcpy::new(source, destination))
    }

    /// Adds a node that sets every element. See [`Fill`] for 2D.
    ///
    /// # Errors
    ///
    /// [`Problem::ElementSize`] unless an element has 1, 2, 4 or 8 bytes and is aligned to that,
    /// and those of [`add`](Self::add).
    pub fn fill<T: Pod>(&mut self, destination: &impl Operand<T>, value: T) -> Result<Node<Fill>> {
        self.add(Fill::new(destination, value))
    }

    /// Adds a node that does nothing, to gather edges.
    ///
    /// # Errors
    ///
    /// [`Problem::Limit`] if the graph is full.
    pub fn empty(&mut self) -> Result<NodeId> {
        self.add_op(Op::new(Work::Empty, Vec::new()))
    }

    /// Adds a node that allocates `len` elements at each launch.
    ///
    /// Temporaries whose lifetimes do not overlap share memory. In a conditional body the driver
    /// allows no allocation, so there each executable holds the memory for as long as it lives.
    ///
    /// # Errors
    ///
    /// [`Error::Layout`] if the size overflows, and those of [`add`](Self::add). A lack of memory
    /// is found at instantiation.
    #[doc(alias = "cuGraphAddMemAllocNode")]
    pub fn alloc<T: Pod>(&mut self, len: usize) -> Result<Temporary<T>> {
        Temporary::new(len, |access, token| {
            self.add_op(Op {
                owners: vec![token],
                ..Op::new(Work::Alloc, vec![access])
            })
        })
    }

    /// Adds a node that frees the whole of a temporary, in the body that allocated it.
    ///
    /// # Errors
    ///
    /// Those of [`add`](Self::add). A free in the wrong place is found by [`finish`](Self::finish).
    #[doc(alias = "cuGraphAddMemFreeNode")]
    pub fn free<T: Pod>(&mut self, temporary: &Temporary<T>) -> Result<NodeId> {
        self.add_op(Op::new(Work::Free, vec![temporary.writes()]))
    }

    /// Keeps `value` alive until the graph, its copies, executables and launches are all gone.
    ///
    /// It is then dropped on one of your threads, where it may call CUDA, and after the driver
    /// graphs that it was kept for. See [`reclaim`].
    ///
    /// [`reclaim`]: crate::reclaim()
    #[doc(alias = "cuUserObjectCreate")]
    pub fn keep(&mut self, value: impl Send + 'static) -> &mut Self {
        self.description.owners.push(Owner::new(value));
        self
    }

    /// Checks that no two nodes race and that temporaries are used while allocated.
    ///
    /// Another live graph's temporaries are checked when this one has become its child.
    ///
    /// # Errors
    ///
    /// [`Error::Hazard`] names two nodes that race, and [`Problem::DeadTemporary`] one that uses a
    /// temporary outside its life. [`Error::Builder`] inside a fork or a body.
    pub fn finish(mut self) -> Result<Graph> {
        self.require_top_level("a builder cannot be finished inside a fork or a conditional body")?;
        for index in (0..self.description.nodes.len()).filter(|_| self.is_edit) {
            if let Some(segment) = trimmed(&self.description, index) {
                self.description.nodes[index].op = segment;
            }
        }
        Graph::new(self.description, self.home)
    }

    fn require_top_level(&self, otherwise: &'static str) -> Result<()> {
        if self.nesting == 0 {
            Ok(())
        } else {
            Err(Error::Builder(otherwise))
        }
    }

    /// Runs `build`, and takes back what it added if it fails or panics.
    fn atomically<R>(&mut self, build: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        self.nesting += 1;
        let mut undo = Undo {
            serial: self.serial,
            scope: self.scope,
            added_from: Some((self.description.nodes.len(), self.frontier.clone())),
            builder: self,
        };
        let result = build(undo.builder)?;
        if undo.builder.serial != undo.serial {
            return Err(Error::Builder(
                "a closure replaced the builder that it was lent",
            ));
        }
        undo.added_from = None;
        Ok(result)
    }
}

struct Undo<'a> {
    builder: &'a mut Builder,
    serial: u64,
    scope: Scope,
    added_from: Option<(usize, Vec<usize>)>,
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        let builder = &mut *self.builder;
        if builder.serial != self.serial {
            return;
        }
        builder.nesting -= 1;
        builder.scope = self.scope;
        builder.label = None;
        if let Some((len, frontier)) = self.added_from.take() {
            builder.description.nodes.truncate(len);
            builder.frontier = frontier;
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.description.nodes.len();
        f.debug_struct("Builder")
            .field("nodes", &nodes)
            .finish_non_exhaustive()
    }
}
