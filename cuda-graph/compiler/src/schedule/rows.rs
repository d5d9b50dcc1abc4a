//! Fuses reductions along an axis with what feeds and follows them.
//!
//! A *row* is the elements that one result is reduced from. A sweep can take on such reductions if
//! each of its elements needs only the results of its own row. The threads that share a row then
//! pass over it once for each round of reductions, and recompute what they need on each pass.

use super::classes::Class;
use super::paths::{Coordinate, Path, own};
use super::{Role, SITE_BUDGET, Schedule, Use};
use crate::program::{Op, Program, Purpose, Value};

/// Bounds the passes over a row, each of which may repeat the work of those before it.
const MAX_REVISITS: usize = 4;

/// The reductions along an axis that a sweep does.
#[derive(Clone, Debug)]
pub(crate) struct Rows {
    pub(crate) layout: Layout,
    /// In reverse program order. They need not be stored.
    pub(crate) reductions: Vec<Value>,
    /// How many of their results are needed by the row's own elements.
    revisits: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    source: Class,
    pub(crate) axis: usize,
    /// Whether the sweep is over the rows' elements, and not over their results.
    pub(crate) wide: bool,
}

/// The source and the axis of a reduction.
pub(super) type Origin = (Value, usize);

impl Schedule<'_> {
    /// The layout of a sweep over the results of the reduction.
    pub(super) fn narrow(&self, (source, axis): Origin) -> Layout {
        Layout {
            source: self.class(source),
            axis,
            wide: false,
        }
    }

    pub(super) fn accepts(&self, site: usize, layout: Layout) -> bool {
        let site = &self.sites[site];
        !site.excludes_rows && site.rows.as_ref().is_none_or(|rows| rows.layout == layout)
    }

    /// The layout in which the site of `reads` can compute `value` once for each row, if they are
    /// all of one site and there is one.
    pub(super) fn row_layout(&self, value: Value, reads: &[Use]) -> Option<Layout> {
        let (origin @ (source, axis), first) = (self.origins[value.0]?, reads.first()?);
        let (node, site) = (&self.program[value], &self.sites[first.site]);
        let Role::Sweep(class) = site.role else {
            return None;
        };
        let shape = &self.program[source].shape;
        let wide = class == self.class(source);
        let mut row = own(self.classes.rank(class));
        if wide {
            row.remove(axis);
        }
        let is_own_row = |read: &Use| {
            let mut coordinates = self.paths.coordinates(read.path, node.shape.len());
            coordinates.retain(|&coordinate| coordinate != Coordinate::Zero);
            read.site == first.site && coordinates == row
        };
        let may_revisit = suits_one_block(shape, axis)
            && site
                .rows
                .as_ref()
                .is_none_or(|rows| rows.revisits < MAX_REVISITS);
        let layout = Layout {
            wide,
            ..self.narrow(origin)
        };
        let fits = site.block == node.block
            && site.cost < SITE_BUDGET
            && row.len() + 1 == shape.len()
            && reads.iter().all(is_own_row)
            && (may_revisit || !(wide || reads.iter().any(|read| read.repeated)))
            && self.accepts(first.site, layout);
        fits.then_some(layout)
    }

    pub(super) fn adopt(&mut self, site: usize, layout: Layout) -> &mut Rows {
        self.sites[site].rows.get_or_insert(Rows {
            layout,
            reductions: Vec::new(),
            revisits: 0,
        })
    }

    /// Gives a reduction along an axis to the first kernel that needs it, if that can take it, and
    /// otherwise to one before.
    pub(super) fn reduce_rows(&mut self, value: Value, origin @ (source, axis): Origin) {
        let node = &self.program[value];
        let level = |read: &Use| self.sites[self.enclosing_site(read.site, node.block)].level;
        let uses = &self.uses[value.0];
        let earliest = uses.iter().map(level).max();
        let (first, later): (Vec<Use>, Vec<Use>) =
            uses.iter().partition(|read| Some(level(read)) == earliest);
        let (site, layout, revisited) = match self.row_layout(value, &first) {
            Some(layout) => {
                self.stored[value.0] |= !later.is_empty();
                (
                    first[0].site,
                    layout,
                    first.iter().any(|read| read.repeated),
                )
            }
            None => {
                self.stored[value.0] = true;
                let (layout, role) = (self.narrow(origin), Role::Sweep(self.class(value)));
                let level = earliest.map_or(0, |level| level + 1);
                let suits = |schedule: &Self, site| schedule.accepts(site, layout);
                (
                    self.site_with_room(node.block, level, role, suits),
                    layout,
                    false,
                )
            }
        };
        let rows = self.adopt(site, layout);
        rows.reductions.push(value);
        rows.revisits += usize::from(revisited);
        // A reduction takes several parameters and barriers.
        self.sites[site].cost += 4;
        if self.stored[value.0] {
            self.sites[site].stores.push(value);
            self.site_of[value.0] = Some(site);
        }
        let path = if layout.wide {
            Path::OWN
        } else {
            self.paths.along_row(node.shape.len(), axis)
        };
        self.uses[source.0].push(Use {
            site,
            path,
            repeated: false,
        });
    }
}

/// Whether the GPU is kept busy with at most one block to a row, which a second pass needs. A few
/// long rows are better split among many blocks, in a kernel for each pass.
fn suits_one_block(shape: &[usize], axis: usize) -> bool {
    let others = shape.iter().enumerate().filter(|&(other, _)| other != axis);
    let rows: usize = others.map(|(_, len)| len).product();
    if axis + 1 == shape.len() {
        shape[axis] <= 1 << 14 || rows >= 1 << 8
    } else {
        // A block takes 32 such rows, so that its loads coalesce.
        shape[axis] <= 1 << 9 || rows >= 1 << 14
    }
}

/// For each value, the reduction along an axis that it is, or that it follows element by element.
pub(super) fn origins(program: &Program) -> Vec<Option<Origin>> {
    let mut origins: Vec<Option<Origin>> = Vec::with_capacity(program.nodes.len());
    for node in &program.nodes {
        let of = |&value: &Value| origins[value.0].filter(|_| program[value].block == node.block);
        origins.push(match &node.op {
            Op::Reduce { source, axis, .. } => axis.map(|axis| (*source, axis)),
            Op::Map(_, operands) => operands.iter().find_map(of),
            Op::View(view) if view.purpose != Purpose::Broadcast => of(&view.source),
            _ => None,
        });
    }
    origins
}
