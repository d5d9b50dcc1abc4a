//! Views, reshapes and overlays on the CPU.

use ndarray::{ArcArray, Array, Axis, IxDyn, Slice};

use super::elementwise::stretched;
use crate::host::{HostArray, HostRead, OutOfMemory, Tagged, ensure_room, with_array};
use crate::program::{AxisMap, Span};

pub(super) fn is_expanded(array: &HostArray, shape: &[usize]) -> bool {
    with_array!(array, typed => typed.shape() == shape && typed.is_standard_layout())
}

/// The array at its full shape, in standard layout.
pub(super) fn expand(array: HostArray, shape: &[usize]) -> Result<HostArray, OutOfMemory> {
    if is_expanded(&array, shape) {
        return Ok(array);
    }
    ensure_room(array.kind(), shape)?;
    Ok(with_array!(&array, typed => stretched(typed, shape).to_host()))
}

/// `array` is in standard layout.
pub(super) fn reshape(array: HostArray, shape: &[usize]) -> HostArray {
    with_array!(array, typed => Tagged::erase(typed.into_shape_with_order(shape).expect("tracing checked the length")))
}

/// `source` is in standard layout. Strides wrap, so they can be negative.
pub(super) fn strided(
    source: HostArray,
    offset: usize,
    strides: &[usize],
    shape: &[usize],
) -> HostArray {
    let mut places = vec![offset];
    for (&len, &stride) in shape.iter().zip(strides) {
        let along =
            |start: usize| (0..len).map(move |i| start.wrapping_add(i.wrapping_mul(stride)));
        places = places.into_iter().flat_map(along).collect();
    }
    let picked = with_array!(source, typed => {
        let elements = typed.as_slice().expect("it is in standard layout");
        HostArray::new(Array::from_iter(places.iter().map(|&place| elements[place])))
    });
    reshape(picked, shape)
}

pub(super) fn concatenate<T: Tagged>(parts: Vec<HostArray>) -> HostArray {
    let parts = Vec::from_iter(parts.into_iter().map(T::restore));
    let views = Vec::from_iter(parts.iter().map(|part| part.view()));
    HostArray::new(ndarray::concatenate(Axis(1), &views).expect("they have equally many rows"))
}

/// The `len` indices from `start` on, `step` apart.
fn stepped(start: usize, step: isize, len: usize) -> Slice {
    let start = start as isize;
    match len {
        0 => Slice::from(0..0),
        1 => Slice::from(start..=start),
        _ => {
            let last = start + step * (len as isize - 1);
            Slice::from(start.min(last)..=start.max(last)).step_by(step)
        }
    }
}

pub(super) fn view(
    source: HostArray,
    source_shape: &[usize],
    axes: &[AxisMap],
    shape: &[usize],
) -> HostArray {
    with_array!(source, typed => Tagged::erase(typed_view(typed, source_shape, axes, shape)))
}

fn typed_view<T>(
    mut array: ArcArray<T, IxDyn>,
    source_shape: &[usize],
    axes: &[AxisMap],
    shape: &[usize],
) -> ArcArray<T, IxDyn> {
    // For each axis that `array` has left, the axis of the view that it becomes.
    let mut targets = Vec::new();
    for (&map, &full) in axes.iter().zip(source_shape) {
        let here = Axis(targets.len());
        let unexpanded = array.len_of(here) != full;
        match map {
            AxisMap::Fixed(index) => {
                array.index_axis_inplace(here, if unexpanded { 0 } else { index })
            }
            AxisMap::Same(axis) => targets.push(axis),
            AxisMap::Stepped { axis, start, step } => {
                if !unexpanded {
                    array.slice_axis_inplace(here, stepped(start, step, shape[axis]));
                }
                targets.push(axis);
            }
        }
    }
    let mut order = Vec::new();
    for axis in 0..shape.len() {
        order.push(
            targets
                .iter()
                .position(|&target| target == axis)
                .unwrap_or_else(|| {
                    array.insert_axis_inplace(Axis(array.ndim()));
                    array.ndim() - 1
                }),
        );
    }
    array.permuted_axes(order)
}

pub(super) fn overlay<T: Tagged>(
    base: HostArray,
    patch: HostArray,
    patch_shape: &[usize],
    region: &[Span],
) -> HostArray {
    let mut array = T::restore(base).into_owned();
    let mut part = array.slice_each_axis_mut(|axis| {
        let (Span { start, step }, len) =
            (region[axis.axis.index()], patch_shape[axis.axis.index()]);
        stepped(start, step as isize, len)
    });
    part.assign(&T::restore(patch));
    HostArray::new(array)
}
