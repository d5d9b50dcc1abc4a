//! Decides which values are stored in memory, and groups the work into kernels.
//!
//! One pass runs from the results back to the inputs, so each value is met after all its uses. A
//! value is either *inlined*, and computed wherever it is used, or *stored* by one *site*. Sites have
//! levels that count back from the end of their block, and each value takes the latest site that its
//! uses allow. It can share a kernel with a use that reads it at the thread's own element; any other
//! use needs the whole array first, and so puts it a level earlier.
//!
//! Scalars that depend on a reduction are computed by the one thread that finishes the reduction. So
//! a pass of conjugate gradient is three kernels, the loop's condition included.

mod classes;
mod overwrite;
mod paths;
mod rows;

use std::cmp::Reverse;
use std::collections::HashMap;

use self::classes::{Class, Classes};
use self::paths::{Path, Paths};
use self::rows::Origin;
pub(crate) use self::rows::Rows;
use crate::program::{BlockId, Loop, Op, Program, Purpose, Value, View};
use crate::rewrite::{Expansions, cheaply_derived};

/// Bounds a kernel's code and parameters, and the depth of recursion in generating it.
const SITE_BUDGET: usize = 192;

/// One step of a block.
#[derive(Clone, Debug)]
pub(crate) enum Task {
    Fused(Fused),
    /// A product, a scatter, a running sum, a loop or a branch.
    Alone(Value),
}

/// The values that one kernel stores, each list in program order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fused {
    /// Arrays of one class, and whole reductions and puts of such arrays.
    pub(crate) sweep: Vec<Value>,
    /// Computed by one thread, after the reductions.
    pub(crate) scalars: Vec<Value>,
    /// Never together with whole reductions or puts.
    pub(crate) rows: Option<Rows>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Role {
    Alone(Value),
    Sweep(Class),
    Scalars,
}

#[derive(Debug)]
struct Site {
    block: BlockId,
    level: usize,
    role: Role,
    cost: usize,
    /// In reverse program order.
    stores: Vec<Value>,
    /// Whether any of them is a whole reduction or a put.
    excludes_rows: bool,
    rows: Option<Rows>,
    /// The index of the site's task in its block.
    position: usize,
}

/// A site needs a value at some index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Use {
    site: usize,
    path: Path,
    /// Whether a broadcast is on the way, so that many threads need the same element.
    repeated: bool,
}

impl Use {
    fn direct(site: usize) -> Self {
        Self {
            site,
            path: Path::OWN,
            repeated: false,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Schedule<'a> {
    pub(crate) program: &'a Program,
    classes: Classes,
    expansions: Expansions,
    derived: Vec<bool>,
    origins: Vec<Option<Origin>>,
    uses: Vec<Vec<Use>>,
    stored: Vec<bool>,
    sites: Vec<Site>,
    site_of: Vec<Option<usize>>,
    site_at: HashMap<(BlockId, usize, Role), usize>,
    /// For each array of loop state, the site of a put into a copy of it.
    put_into: HashMap<Value, usize>,
    paths: Paths,
    tasks: Vec<Vec<Task>>,
}

impl<'a> Schedule<'a> {
    pub(crate) fn new(program: &'a Program) -> Self {
        let count = program.nodes.len();
        let expansions = Expansions::of(program);
        let mut schedule = Self {
            program,
            classes: Classes::new(program),
            derived: cheaply_derived(program, &expansions),
            expansions,
            origins: rows::origins(program),
            uses: vec![Vec::new(); count],
            stored: vec![false; count],
            sites: Vec::new(),
            site_of: vec![None; count],
            site_at: HashMap::new(),
            put_into: HashMap::new(),
            paths: Paths::default(),
            tasks: vec![Vec::new(); program.blocks.len()],
        };
        for output in program.outputs() {
            schedule.stored[output.0] = true;
        }
        let after_reduction = scalars_after_reductions(program);
        for value in program.values().rev() {
            schedule.visit(value, after_reduction[value.0]);
        }
        schedule.order_sites();
        schedule
    }

    pub(crate) fn tasks(&self, block: BlockId) -> &[Task] {
        &self.tasks[block.0]
    }

    pub(crate) fn is_stored(&self, value: Value) -> bool {
        self.stored[value.0]
    }

    pub(crate) fn class(&self, value: Value) -> Class {
        self.classes.of(value)
    }

    fn visit(&mut self, value: Value, after_reduction: bool) {
        let uses = &mut self.uses[value.0];
        if self.program[value].is_scalar() {
            // A kernel computes a scalar once, however it reaches it.
            uses.iter_mut()
                .for_each(|read| *read = Use::direct(read.site));
        }
        uses.sort_unstable();
        uses.dedup();
        if uses.is_empty() && !self.stored[value.0] {
            return;
        }
        match self.program[value].op {
            Op::Input(_) | Op::State | Op::Constant(_) => self.stored[value.0] = true,
            Op::Outcome { control, .. } => {
                self.stored[value.0] = true;
                self.stored[control.0] = true;
                let uses = self.uses[value.0].clone();
                self.uses[control.0].extend(uses);
            }
            Op::Reduce {
                source,
                axis: Some(axis),
                ..
            } => self.reduce_rows(value, (source, axis)),
            _ if self.should_inline(value, after_reduction) => {
                let uses = &self.uses[value.0];
                // The reduction that it depends on is visited later, so reserve the site's row
                // layout for that now.
                if let Some(layout) = self.row_layout(value, uses) {
                    self.adopt(uses[0].site, layout);
                }
                for read in self.uses[value.0].clone() {
                    self.demand_operands(value, read);
                }
            }
            _ => self.store(value),
        }
    }

    fn should_inline(&self, value: Value, after_reduction: bool) -> bool {
        let (node, uses) = (&self.program[value], &self.uses[value.0]);
        let has_room = uses
            .iter()
            .all(|read| self.sites[read.site].cost < SITE_BUDGET);
        let is_local = uses
            .iter()
            .all(|read| self.sites[read.site].block == node.block);
        match node.op {
            _ if self.stored[value.0] || self.later_put(value).is_some() => false,
            Op::Literal(_)
            | Op::Iota
            | Op::View(View {
                purpose: Purpose::Broadcast,
                ..
            }) => true,
            Op::View(_) | Op::Reshape(_) => has_room,
            Op::Overlay { base, .. } if self.is_uniform(base) => has_room,
            // Cheaper to repeat in every thread than to launch a kernel for.
            Op::Map(..) | Op::Gather { .. } if node.is_scalar() && !after_reduction => {
                has_room && is_local
            }
            Op::Map(..) if node.is_scalar() => {
                has_room
                    && is_local
                    && matches!(uses[..], [read] if self.sites[read.site].role == Role::Scalars)
            }
            Op::Map(..) if self.expansions.is_cheap(value) => has_room,
            Op::Map(..)
                if self.derived[value.0]
                    && uses.iter().all(|read| {
                        read.path == Path::OWN || self.paths.is_along_row(read.path)
                    }) =>
            {
                has_room && is_local
            }
            Op::Map(..) | Op::Overlay { .. } | Op::Gather { .. } => {
                let (site, path) = (uses[0].site, uses[0].path);
                let once = uses
                    .iter()
                    .all(|read| (read.site, read.path) == (site, path));
                let repeated = path != Path::OWN && uses.iter().any(|read| read.repeated);
                has_room
                    && is_local
                    && once
                    && (!repeated || self.row_layout(value, uses).is_some())
            }
            _ => false,
        }
    }

    fn is_uniform(&self, value: Value) -> bool {
        matches!(self.program[value].op, Op::View(View { source, .. }) if self.program[source].is_scalar())
    }

    fn store(&mut self, value: Value) {
        let program = self.program;
        let node = &program[value];
        let role = match node.op {
            Op::Reduce {
                source, axis: None, ..
            } => Role::Sweep(self.class(source)),
            Op::Dot(_) | Op::Loop(_) | Op::Branch { .. } => Role::Alone(value),
            Op::ScatterAdd { .. } | Op::Cumsum { .. } => Role::Alone(value),
            Op::Put { patch, .. } => Role::Sweep(self.class(patch)),
            _ if node.is_scalar() => Role::Scalars,
            _ => Role::Sweep(self.class(value)),
        };
        let level_for = |read: &Use| {
            let reader = &self.sites[self.enclosing_site(read.site, node.block)];
            let shares_kernel = match role {
                Role::Alone(_) => false,
                _ if node.is_scalar() => reader.role == Role::Scalars,
                _ => reader.role == role && read.path == Path::OWN,
            };
            reader.level + usize::from(!shares_kernel)
        };
        let before_put = self.later_put(value).map(|put| put.level + 1);
        let levels = self.uses[value.0].iter().map(level_for);
        let level = levels.chain(before_put).max().unwrap_or(0);
        let excludes_rows = node.is_whole_reduction() || matches!(node.op, Op::Put { .. });
        let suits =
            |schedule: &Self, site: usize| !excludes_rows || schedule.sites[site].rows.is_none();
        let site = self.site_with_room(node.block, level, role, suits);
        self.sites[site].excludes_rows |= excludes_rows;
        self.sites[site].stores.push(value);
        self.stored[value.0] = true;
        self.site_of[value.0] = Some(site);

        match &node.op {
            Op::Put { base, .. } => {
                self.stored[base.0] = true;
                self.note_put(*base, site);
                self.demand_operands(value, Use::direct(site));
            }
            Op::Dot(_)
            | Op::ScatterAdd { .. }
            | Op::Cumsum { .. }
            | Op::Loop(_)
            | Op::Branch { .. } => {
                for outcome in program.outcomes(value) {
                    self.site_of[outcome.0] = Some(site);
                }
                let inner = match &node.op {
                    Op::Loop(Loop { body, .. }) => &[*body][..],
                    Op::Branch { blocks, .. } => blocks,
                    _ => &[],
                };
                for operand in program.operands(value) {
                    self.stored[operand.0] = true;
                    if !inner.contains(&program[operand].block) {
                        self.uses[operand.0].push(Use::direct(site));
                    }
                }
            }
            _ => {
                let repeated = self.uses[value.0]
                    .iter()
                    .any(|read| read.site == site && read.repeated);
                self.demand_operands(
                    value,
                    Use {
                        repeated,
                        ..Use::direct(site)
                    },
                );
            }
        }
    }

    fn site_with_room(
        &mut self,
        block: BlockId,
        mut level: usize,
        role: Role,
        suits: impl Fn(&Self, usize) -> bool,
    ) -> usize {
        loop {
            let site = *self.site_at.entry((block, level, role)).or_insert_with(|| {
                self.sites.push(Site {
                    block,
                    level,
                    role,
                    cost: 0,
                    stores: Vec::new(),
                    excludes_rows: false,
                    rows: None,
                    position: 0,
                });
                self.sites.len() - 1
            });
            if self.sites[site].cost < SITE_BUDGET && suits(self, site) {
                return site;
            }
            level += 1;
        }
    }

    /// Records the uses of operands that follow from computing `value` for `read`.
    fn demand_operands(&mut self, value: Value, read: Use) {
        let node = &self.program[value];
        let (aligned, moved) = match node.op {
            Op::View(View { source, .. }) | Op::Reshape(source) => (Vec::new(), Some(source)),
            Op::Overlay { base, patch, .. } => (vec![base], Some(patch)),
            Op::Gather {
                source, indices, ..
            } => return self.demand_gathered(value, [source, indices], read),
            _ => (self.program.operands(value), None),
        };
        self.sites[read.site].cost +=
            1 + moved.map_or(0, |source| self.program[source].shape.len());
        for operand in aligned {
            self.uses[operand.0].push(read);
        }
        let Some(source) = moved else { return };
        let (path, repeats) = match &node.op {
            Op::View(view) => {
                let (coordinates, repeats) =
                    self.paths
                        .through(read.path, (value, node.shape.len()), view);
                let is_own = matches!(self.sites[read.site].role, Role::Sweep(class) if coordinates == paths::own(self.classes.rank(class)));
                (
                    if is_own {
                        Path::OWN
                    } else {
                        self.paths.intern(coordinates)
                    },
                    repeats,
                )
            }
            _ => (
                self.paths
                    .opaque(read.path, value, self.program[source].shape.len()),
                false,
            ),
        };
        self.uses[source.0].push(Use {
            site: read.site,
            path,
            repeated: read.repeated || repeats,
        });
    }

    fn demand_gathered(&mut self, value: Value, [source, indices]: [Value; 2], read: Use) {
        let rank = self.program[source].shape.len();
        self.sites[read.site].cost += 2 + rank;
        // Indices can name an element many times, and each serves a whole part.
        let is_many = !self.program[indices].is_scalar();
        for (operand, repeated) in [(source, is_many), (indices, rank > 1)] {
            let repeated = repeated || read.repeated;
            let path = self
                .paths
                .opaque(read.path, value, self.program[operand].shape.len());
            self.uses[operand.0].push(Use {
                path,
                repeated,
                ..read
            });
        }
    }

    /// The site in `block` that is `site` or encloses it.
    fn enclosing_site(&self, site: usize, block: BlockId) -> usize {
        let control = self.program.enclosing(self.sites[site].block, block);
        control
            .and_then(|control| self.site_of[control.0])
            .unwrap_or(site)
    }

    /// Sites of one level are independent, except that its scalars need its reductions. So the
    /// scalars come last, in the kernel of the level's last sweep if it has one.
    fn order_sites(&mut self) {
        let mut order: Vec<_> = (0..self.sites.len()).collect();
        order.sort_by_key(|&index| {
            let Site {
                block, level, role, ..
            } = self.sites[index];
            let rank = match role {
                Role::Alone(_) => 0,
                Role::Sweep(_) => 1,
                Role::Scalars => 2,
            };
            (block.0, Reverse(level), rank, Reverse(index))
        });
        let mut previous = None;
        for index in order {
            let site = &mut self.sites[index];
            let tasks = &mut self.tasks[site.block.0];
            let stores = site.stores.iter().rev().copied().collect();
            let same_level =
                previous.replace((site.block, site.level)) == Some((site.block, site.level));
            match (site.role, tasks.last_mut()) {
                (Role::Alone(value), _) => tasks.push(Task::Alone(value)),
                (Role::Sweep(_), _) => tasks.push(Task::Fused(Fused {
                    sweep: stores,
                    scalars: Vec::new(),
                    rows: site.rows.take(),
                })),
                (Role::Scalars, Some(Task::Fused(fused))) if same_level => fused.scalars = stores,
                (Role::Scalars, _) => tasks.push(Task::Fused(Fused {
                    scalars: stores,
                    ..Fused::default()
                })),
            }
            site.position = tasks.len() - 1;
        }
    }
}

/// For each value, whether it is a whole reduction, or scalar arithmetic on one of its own block.
fn scalars_after_reductions(program: &Program) -> Vec<bool> {
    let mut after = Vec::with_capacity(program.nodes.len());
    for node in &program.nodes {
        after.push(match &node.op {
            Op::Map(_, operands) => operands
                .iter()
                .any(|&operand| after[operand.0] && program[operand].block == node.block),
            _ => node.is_whole_reduction(),
        });
    }
    after
}
