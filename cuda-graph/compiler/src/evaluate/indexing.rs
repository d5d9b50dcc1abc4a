//! Positions, gathers, scatters and running sums on the CPU.
//!
//! Unless a function says otherwise, every array is expanded and in standard layout, and is treated
//! as `[outer, len, inner]` around the axis.

use ndarray::{ArrayD, Axis};

use super::elementwise::{cast, stretched};
use super::number::Convert;
use super::rearrange::{is_expanded, reshape};
use crate::element::{Kind, with_type};
use crate::host::{HostArray, HostRead, Tagged};

/// A type that sums are kept in: `f64` for floats, and `i64` for integers.
trait Total: Convert {
    fn plus(self, other: Self) -> Self;
}

impl Total for f64 {
    fn plus(self, other: Self) -> Self {
        self + other
    }
}

impl Total for i64 {
    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }
}

fn elements<T>(array: &ndarray::ArrayRef<T, ndarray::IxDyn>) -> &[T] {
    array.as_slice().expect("it is in standard layout")
}

fn owned<T: Tagged>(array: HostArray) -> ArrayD<T> {
    T::restore(array).into_owned()
}

fn elements_mut<T>(array: &mut ArrayD<T>) -> &mut [T] {
    array.as_slice_mut().expect("it is in standard layout")
}

fn from_elements<T: Tagged>(shape: &[usize], elements: Vec<T>) -> HostArray {
    HostArray::new(ArrayD::from_shape_vec(shape, elements).expect("tracing checked the shapes"))
}

/// The length of the axis, and of a step along it. The step is at least 1, which is harmless for an
/// empty array.
fn around(array: &HostArray, axis: usize) -> (usize, usize) {
    let shape = array.extents();
    (
        shape[axis],
        shape[axis + 1..].iter().product::<usize>().max(1),
    )
}

/// `None` for each index that is out of range.
fn positions(indices: &HostArray, len: usize) -> Vec<Option<usize>> {
    let checked = |&index: &i64| usize::try_from(index).ok().filter(|&index| index < len);
    i64::restore(cast(indices, Kind::I64))
        .iter()
        .map(checked)
        .collect()
}

pub(super) fn iota(kind: Kind, shape: &[usize]) -> HostArray {
    let len = shape.iter().product::<usize>() as i64;
    with_type!(kind, T => from_elements(shape, (0..len).map(T::of_integer).collect()))
}

/// Whether `source` is better read by [`gather_few`] than expanded to its `shape`.
pub(super) fn is_read_sparsely(source: &HostArray, shape: &[usize], indices: usize) -> bool {
    // One index costs `gather_few` about as much as expanding this many elements.
    const ELEMENTS_PER_INDEX: usize = 32;
    !is_expanded(source, shape) && indices <= shape.iter().product::<usize>() / ELEMENTS_PER_INDEX
}

/// A gather from a source of any layout, which need not be expanded to its `source_shape`.
pub(super) fn gather_few(
    source: HostArray,
    source_shape: &[usize],
    indices: &HostArray,
    axis: usize,
    shape: &[usize],
) -> HostArray {
    let positions = positions(indices, source_shape[axis]);
    let mut parts_shape = source_shape.to_vec();
    parts_shape[axis] = positions.len();
    let parts = with_type!(source.kind(), T => {
        let source = T::restore(source);
        let source = stretched(&source, source_shape);
        let mut parts = ArrayD::<T>::default(parts_shape);
        for (mut part, position) in parts.axis_iter_mut(Axis(axis)).zip(positions) {
            part.assign(&source.index_axis(Axis(axis), position.unwrap_or(0)));
        }
        HostArray::new(parts)
    });
    reshape(parts, shape)
}

pub(super) fn gather(
    source: HostArray,
    indices: &HostArray,
    axis: usize,
    shape: &[usize],
) -> HostArray {
    let (len, inner) = around(&source, axis);
    let positions = positions(indices, len);
    with_type!(source.kind(), T => {
        let mut gathered = Vec::with_capacity(shape.iter().product());
        for block in elements(&T::restore(source)).chunks(len * inner) {
            for position in &positions {
                gathered.extend_from_slice(&block[position.unwrap_or(0) * inner..][..inner]);
            }
        }
        from_elements(shape, gathered)
    })
}

pub(super) fn put(base: HostArray, patch: HostArray, index: &HostArray, axis: usize) -> HostArray {
    let (len, inner) = around(&base, axis);
    let Some(position) = positions(index, len)[0] else {
        return base;
    };
    with_type!(base.kind(), T => {
        let (mut array, patch) = (owned::<T>(base), T::restore(patch));
        let blocks = elements_mut(&mut array).chunks_mut(len * inner);
        for (block, part) in blocks.zip(elements(&patch).chunks(inner)) {
            block[position * inner..][..inner].copy_from_slice(part);
        }
        HostArray::new(array)
    })
}

pub(super) fn scatter_add(
    base: HostArray,
    indices: &HostArray,
    updates: &HostArray,
    axis: usize,
) -> HostArray {
    fn add<W: Total>(
        base: &HostArray,
        indices: &HostArray,
        updates: &HostArray,
        axis: usize,
    ) -> HostArray {
        let (len, inner) = around(base, axis);
        let positions = positions(indices, len);
        let (mut totals, updates) = (
            owned::<W>(cast(base, W::KIND)),
            W::restore(cast(updates, W::KIND)),
        );
        let mut parts = elements(&updates).chunks(inner);
        for block in elements_mut(&mut totals).chunks_mut(len.max(1) * inner) {
            for (position, part) in positions.iter().zip(&mut parts) {
                let Some(position) = position else { continue };
                for (total, &update) in block[position * inner..].iter_mut().zip(part) {
                    *total = total.plus(update);
                }
            }
        }
        cast(&HostArray::new(totals), base.kind())
    }
    match base.kind().is_float() {
        true => add::<f64>(&base, indices, updates, axis),
        false => add::<i64>(&base, indices, updates, axis),
    }
}

pub(super) fn cumsum(source: &HostArray, axis: usize) -> HostArray {
    fn accumulate<W: Total>(source: &HostArray, axis: usize) -> HostArray {
        let mut totals = owned::<W>(cast(source, W::KIND));
        totals.accumulate_axis_inplace(Axis(axis), |&before, own| *own = before.plus(*own));
        cast(&HostArray::new(totals), source.kind())
    }
    match source.kind().is_float() {
        true => accumulate::<f64>(source, axis),
        false => accumulate::<i64>(source, axis),
    }
}
