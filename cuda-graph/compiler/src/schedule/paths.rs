//! Which element of a value a kernel reads, in terms of the element that it is working on.

use std::collections::{HashMap, HashSet};

use crate::program::{AxisMap, Purpose, Value, View};

/// The index along one axis of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Coordinate {
    /// That of the kernel's own element along this axis.
    Own(usize),
    /// That of a reduction's loop over a row, where the kernel's own element is the row's result.
    Along,
    /// The axis has length 1, and is broadcast.
    Zero,
    /// An index that we do not follow. It is identified by the path on which a value is read, that
    /// value, and the axis of its source.
    Other(Path, Value, usize),
}

/// A list of coordinates. Reads by equal paths are of the same element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Path(usize);

impl Path {
    /// The kernel's own element.
    pub(super) const OWN: Self = Self(usize::MAX);
}

#[derive(Debug, Default)]
pub(super) struct Paths {
    lists: Vec<Vec<Coordinate>>,
    known: HashMap<Vec<Coordinate>, Path>,
    rows: HashSet<Path>,
}

pub(super) fn own(rank: usize) -> Vec<Coordinate> {
    (0..rank).map(Coordinate::Own).collect()
}

impl Paths {
    /// For a value with `rank` axes.
    pub(super) fn coordinates(&self, path: Path, rank: usize) -> Vec<Coordinate> {
        self.lists.get(path.0).cloned().unwrap_or_else(|| own(rank))
    }

    /// Whether `path` is that of a reduction's source, which visits each element once.
    pub(super) fn is_along_row(&self, path: Path) -> bool {
        self.rows.contains(&path)
    }

    /// The path of the source of a reduction along `axis`, whose result has `rank` axes.
    pub(super) fn along_row(&mut self, rank: usize, axis: usize) -> Path {
        let mut coordinates = own(rank);
        coordinates.insert(axis, Coordinate::Along);
        let path = self.intern(coordinates);
        self.rows.insert(path);
        path
    }

    pub(super) fn intern(&mut self, coordinates: Vec<Coordinate>) -> Path {
        *self.known.entry(coordinates).or_insert_with_key(|list| {
            self.lists.push(list.clone());
            Path(self.lists.len() - 1)
        })
    }

    /// The path to the source of `value`, which moves elements in a way that we do not follow.
    pub(super) fn opaque(&mut self, path: Path, value: Value, source_rank: usize) -> Path {
        let other = |axis| Coordinate::Other(path, value, axis);
        self.intern((0..source_rank).map(other).collect())
    }

    /// The coordinates in the source of the view `value`, which has `rank` axes, and whether many
    /// of the kernel's elements read the same one there.
    pub(super) fn through(
        &self,
        path: Path,
        (value, rank): (Value, usize),
        view: &View,
    ) -> (Vec<Coordinate>, bool) {
        let outer = self.coordinates(path, rank);
        let broadcasts = view.purpose == Purpose::Broadcast;
        let inner = |(along, &map)| match map {
            AxisMap::Same(axis) => outer[axis],
            AxisMap::Fixed(0) if broadcasts => Coordinate::Zero,
            _ => Coordinate::Other(path, value, along),
        };
        let is_lost =
            |axis| outer[axis] != Coordinate::Zero && !view.axes.contains(&AxisMap::Same(axis));
        let coordinates = view.axes.iter().enumerate().map(inner).collect();
        (coordinates, broadcasts && (0..rank).any(is_lost))
    }
}
