//! Copies and fills, checked element by element against the host, with the memory around them.

use std::fmt::Debug;

use anyhow::Result;
use bytemuck::Pod;
use cuda_graph::{Buffer, Fill, Kernel, Memcpy, Operand, Parameters, PinnedBuffer};
use cuda_graph_tests::gpu::{Gpu, values};

use crate::support::{build, run, shape};

const LEN: usize = 400;
const UNTOUCHED: i32 = -1;

/// A box at an offset of an array, whose layout is `[pitch, rows in a layer]`.
type Side = (usize, [usize; 2]);

/// The box's extent, its source and its destination.
const BOXES: [([usize; 3], Side, Side); 7] = [
    ([LEN, 1, 1], (0, [LEN, 1]), (0, [LEN, 1])),
    ([5, 1, 1], (3, [5, 1]), (395, [5, 1])),
    ([3, 4, 1], (0, [10, 4]), (0, [3, 4])),
    ([3, 4, 1], (11, [10, 4]), (7, [6, 4])),
    ([1, 9, 1], (2, [7, 9]), (1, [2, 9])),
    ([2, 3, 4], (13, [5, 6]), (9, [7, 4])),
    ([4, 1, 3], (1, [5, 2]), (2, [4, 3])),
];

fn indices([width, height, depth]: [usize; 3], (start, [pitch, rows]): Side) -> Vec<usize> {
    let row_starts = (0..depth).flat_map(|z| (0..height).map(move |y| (z * rows + y) * pitch));
    row_starts
        .flat_map(|row| start + row..start + row + width)
        .collect()
}

/// Checks every box between two kinds of buffer, through the simplest constructor that fits it.
fn check_copies<S: Operand<i32>, D: Operand<i32>>(
    gpu: &Gpu,
    direction: &str,
    source: impl Fn(std::ops::Range<usize>) -> cuda_graph::Result<S>,
    destination: impl Fn(std::ops::Range<usize>) -> cuda_graph::Result<D>,
    read: impl Fn() -> cuda_graph::Result<Vec<i32>>,
    reset: impl Fn(&[i32]) -> cuda_graph::Result<()>,
) -> Result<()> {
    for (extent, from, to) in BOXES {
        let mut expected = vec![UNTOUCHED; LEN];
        reset(&expected)?;
        for (from, to) in indices(extent, from).into_iter().zip(indices(extent, to)) {
            expected[to] = from as i32;
        }
        let (x, y) = (source(from.0..LEN)?, destination(to.0..LEN)?);
        let copy = match extent {
            [n, 1, 1] => Memcpy::new(&source(from.0..from.0 + n)?, &destination(to.0..to.0 + n)?),
            [width, height, 1] => Memcpy::new_2d(&x, from.1[0], &y, to.1[0], [width, height]),
            _ => Memcpy::new_3d(&x, from.1, &y, to.1, extent),
        };
        let case = format!("{direction}: {extent:?} from {from:?} to {to:?}");
        let ran = build(gpu, |g| g.label(&case).add(copy)).and_then(|graph| run(&graph, 1));
        anyhow::Context::context(ran, case.clone())?;
        assert_eq!(read()?, expected, "{case}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn copies_in_one_two_and_three_dimensions_move_exactly_their_box() -> Result<()> {
    let gpu = Gpu::new()?;
    let numbers = Vec::from_iter(0..LEN as i32);
    let device = Buffer::from_slice(&gpu.stream, &numbers)?;
    let host = PinnedBuffer::from_slice(&gpu.stream, &numbers)?;
    let (from_device, from_host) = (|range| device.slice(range), |range| host.slice(range));

    let out = Buffer::zeros(&gpu.stream, LEN)?;
    let (to, read) = (|range| out.slice(range), || out.to_vec());
    let reset = |data: &[i32]| out.copy_from_slice(data);
    check_copies(&gpu, "device to device", from_device, to, read, reset)?;
    check_copies(&gpu, "host to device", from_host, to, read, reset)?;

    let out = PinnedBuffer::zeros(&gpu.stream, LEN)?;
    let (to, read) = (|range| out.slice(range), || Ok(out.host()?.to_vec()));
    let reset = |data: &[i32]| out.host_mut()?.copy_from_slice(data);
    check_copies(&gpu, "device to host", from_device, to, read, reset)?;
    check_copies(&gpu, "host to host", from_host, to, read, reset)
}

#[test]
#[ignore = "needs a GPU"]
fn disjoint_parts_of_one_buffer_are_copied_and_written_side_by_side() -> Result<()> {
    let gpu = Gpu::new()?;
    let x = Buffer::from_slice(&gpu.stream, &[1, 2, 3, 4, 5, 6, 7, 8])?;
    let graph = build(&gpu, |g| {
        g.copy(&x.slice(..2)?, &x.slice(6..)?)?;
        g.fork(|fork| {
            fork.branch(|g| g.add(Fill::new_2d(&x, 2, [1, 3], -1)))?;
            fork.branch(|g| g.add(Fill::new_2d(&x.slice(1..)?, 2, [1, 3], -2)))
        })
    })?;
    run(&graph, 1)?;
    assert_eq!(x.to_vec()?, [-1, -2, -1, -2, -1, -2, 1, 2]);
    Ok(())
}

fn check_fills<T: Pod + PartialEq + Debug + Into<u64>>(gpu: &Gpu, value: T) -> Result<()> {
    for (start, pitch, extent) in [
        (0, 1300, [1300, 1]),
        (3, 5, [5, 1]),
        (0, 256, [256, 4]),
        (1, 301, [256, 4]),
        (2, 5, [4, 256]),
    ] {
        let case = format!("{value:?} over {extent:?} at {start}, pitch {pitch}");
        let device = Buffer::<T>::zeros(&gpu.stream, 1300)?;
        let fill = match extent {
            [len, 1] => Fill::new(&device.slice(start..start + len)?, value),
            _ => Fill::new_2d(&device.slice(start..)?, pitch, extent, value),
        };
        let graph = build(gpu, |g| g.label(&case).add(fill))?;
        let Parameters::Fill {
            value: bits,
            element_bytes,
            extent: found,
            ..
        } = graph.nodes()?[0].parameters
        else {
            panic!("{case}: {graph}");
        };
        let given = (value.into(), size_of::<T>(), extent);
        assert_eq!((bits, element_bytes, found), given, "{case}");

        let mut expected = [T::zeroed(); 1300];
        for index in indices([extent[0], extent[1], 1], (start, [pitch, extent[1]])) {
            expected[index] = value;
        }
        run(&graph, 1)?;
        let found = device.to_vec()?;
        let wrong = (0..1300).find(|&i| found[i] != expected[i]);
        assert_eq!(wrong.map(|i| (i, found[i])), None, "{case}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn fills_of_every_element_size_read_back_and_set_exactly_their_rows() -> Result<()> {
    let gpu = Gpu::new()?;
    check_fills(&gpu, 0xa1_u8)?;
    check_fills(&gpu, 0xa1b2_u16)?;
    check_fills(&gpu, 0xa1b2_c3d4_u32)?;
    check_fills(&gpu, 0xa1b2_c3d4_e5f6_0718_u64)?;

    // More elements, and more rows, than one grid of the kernel has threads for.
    let len = (1 << 20) + 5000;
    let long = Buffer::<f64>::zeros(&gpu.stream, len)?;
    let graph = build(&gpu, |g| {
        g.fill(&long, 1.5)?;
        g.add(Fill::new_2d(&long, 2, [1, 5000], -2.5))
    })?;
    run(&graph, 1)?;
    let expected = |i: usize| {
        if i < 10_000 && i.is_multiple_of(2) {
            -2.5
        } else {
            1.5
        }
    };
    let found = long.to_vec()?;
    assert_eq!((0..len).find(|&i| found[i] != expected(i)), None);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn pinned_memory_can_be_filled_and_given_to_kernels() -> Result<()> {
    let gpu = Gpu::new()?;
    let host = PinnedBuffer::<i32>::zeros(&gpu.stream, 6)?;
    let graph = build(&gpu, |g| {
        g.fill(&host.slice(..3)?, 5)?;
        g.fill(&host.slice(4..)?.cast()?, 7_u64 << 32 | 6)?;
        g.launch(gpu.inc(&host.slice(1..)?))
    })?;
    graph.instantiate()?.launch()?;
    assert_eq!(host.host()?.to_vec(), [5, 6, 5, 0, 6, 7]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn work_of_length_zero_does_nothing_and_still_orders_its_neighbours() -> Result<()> {
    let gpu = Gpu::new()?;
    let (a, b, inc) = (gpu.int(0)?, gpu.int(0)?, gpu.function("inc")?);
    let none = Buffer::<i32>::zeros(&gpu.stream, 0)?;
    let none_on_host = PinnedBuffer::<i32>::from_slice(&gpu.stream, &[])?;
    let graph = build(&gpu, |g| {
        g.launch(gpu.inc(&a))?;
        g.fill(&none, 9)?;
        g.fill(&none.cast::<u64>()?, 9)?;
        g.fill(&a.slice(1..)?, 9)?;
        g.add(Fill::new_2d(&a, 1, [1, 0], 9))?;
        g.copy(&none_on_host, &none)?;
        g.add(Memcpy::new_3d(&b, [1, 1], &a, [1, 1], [1, 1, 0]))?;
        // SAFETY: no thread runs.
        g.launch(unsafe { Kernel::new(&inc, shape(0, 1)) }.writes(&a))?;
        let temporary = g.alloc::<i32>(0)?;
        g.copy(&temporary, &none)?;
        g.free(&temporary)?;
        g.copy(&a, &b)
    })?;
    run(&graph, 2)?;
    assert_eq!(values([&a, &b])?, [2, 2]);
    assert_eq!(
        (none.to_vec()?.len(), none_on_host.host()?.iter().len()),
        (0, 0)
    );
    Ok(())
}
