//! The kernels of indexing, running sums, integers, half types and random numbers.

use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::evaluate::Interpreter;
use cuda_graph_compiler::host::HostArray;
use cuda_graph_compiler::nvrtc::Compiler;
use cuda_graph_compiler::plan::DevicePlan;
use cuda_graph_compiler::program::{Op, Program};
use ndarray::{Array, Axis, Dimension, Ix0, Ix1, Ix2, s};

use super::simulate::simulate;
use super::{Grid, loop_steps, plan, program, summary};
use crate::{Arrays, Integer, Traced, Tracer};

/// Whole numbers, so that sums are exact in any order.
fn input(program: &Program) -> [HostArray; 1] {
    let shape = &program[program.inputs[0]].shape;
    let numbers = (0..shape.iter().product()).map(|i: usize| (i * i % 251) as f64 - 100.0);
    [HostArray::new(
        Array::from_iter(numbers)
            .into_shape_with_order(&shape[..])
            .unwrap(),
    )]
}

fn evaluate(program: &Program) -> Vec<HostArray> {
    Interpreter::new(program.clone())
        .run(input(program).into_iter())
        .unwrap()
}

fn compile(program: &Program, architecture: (i32, i32)) {
    let plan = DevicePlan::new(program);
    let compiled = Compiler::new(architecture)
        .unwrap()
        .compile(&plan.dialect.module(&plan.sources));
    compiled.unwrap_or_else(|error| panic!("{error}"));
}

/// NVRTC takes the kernels, and on the host they give exactly what the evaluator does.
fn check(program: &Program) {
    compile(program, (9, 0));
    let found = simulate(program, &input(program));
    for (index, (found, expected)) in found.iter().zip(evaluate(program)).enumerate() {
        // The alternate form has every element, and makes NaN equal to itself.
        let text = |array: &HostArray| {
            format!("{array:#?}")
                .split(", shape=")
                .next()
                .map(String::from)
        };
        assert!(
            text(found) == text(&expected),
            "output {index} is {found:?}, not {expected:?}"
        );
    }
}

fn indices<I: Integer>(t: &Tracer, count: usize, len: usize) -> Traced<I, Ix1> {
    (t.arange::<i64>(count).pow2() % len as i64).cast()
}

#[test]
fn a_gather_fuses_with_its_user() {
    let plan = plan([64, 64], |t, x| {
        let at = t.constant(&ndarray::array![3_u32, 1]);
        t.for_loop(9, x.sum(), |_, total| {
            (x.select(Axis(1), &at) * &total).sum()
        })
    });
    // The indices are checked before the loop.
    assert_eq!(loop_steps(&plan).0, 2, "{plan}");
}

#[test]
fn a_scan_is_one_kernel_a_pass_and_records_in_place() {
    let function = |t: &Tracer, x: Grid| t.scan(1000, x, |_, x| (x.sin(), x)).1;
    let plan = plan([64, 64], function);
    assert_eq!((loop_steps(&plan).0, plan.state_copies), (2, 0), "{plan}");
    assert!(
        summary(function).workspace_bytes < 2 * super::GRID_BYTES,
        "{plan}"
    );
}

#[test]
fn a_loop_assigns_at_its_counter_in_place() {
    let plan = plan([64, 64], |t, x| {
        t.for_loop(64, x.sin(), |i, mut y| {
            y.assign_at(Axis(1), &i, x.index_axis_at(Axis(0), &i));
            y
        })
    });
    assert_eq!(loop_steps(&plan).0, 2, "{plan}");
    assert!(plan.workspace_bytes < super::GRID_BYTES, "{plan}");
}

/// Each pass computes a part of `x` from the two before it, and adds one of those to a total.
fn recurrence<D: Dimension>(t: &Tracer, x: Traced<f64, D>, passes: i32) -> impl Arrays + use<D> {
    t.for_loop(passes, (x, t.scalar(0.0)), |i, (mut x, total)| {
        let [a, b] = [0, 1].map(|ahead| x.index_axis_at(Axis(0), &(&i + ahead)));
        let old = x.index_axis_at(Axis(0), &(&i + 2));
        x.assign_at(Axis(0), &(i + 2), a.into_dyn() - b.into_dyn());
        (x, total + old.sum())
    })
}

#[test]
fn a_loop_that_reads_and_assigns_parts_does_not_copy_the_whole() {
    let of_rows = plan([64, 64], |t, x| recurrence(t, x, 62));
    let of_elements = plan([64, 64], |t, x| recurrence(t, x.flatten(), 62));
    for plan in [of_rows, of_elements] {
        assert!(plan.workspace_bytes < super::GRID_BYTES, "{plan}");
    }
}

#[test]
#[ignore = "needs NVRTC and a C++ compiler"]
fn the_toolkit_and_the_host_take_puts_into_state_that_is_read() {
    check(&program([7, 1100], |t, x| {
        // These read the old state in the put's kernel, after it, and in a branch.
        let mirrored = t.for_loop(3, x.clone(), |i, mut y| {
            y.assign_at(Axis(0), &i, y.slice(s![1, ..;-1]));
            y
        });
        let late = t.for_loop(3, (x.clone(), x.clone()), |i, (old, _)| {
            let mut new = old.clone();
            new.assign_at(Axis(0), &i, old.index_axis_at(Axis(0), &i) + 1.0);
            let change = &new - old;
            (new, change)
        });
        let chosen = t.for_loop(4, x.clone(), |i, y| {
            let reverse = || {
                let mut y = y.clone();
                y.assign_at(Axis(0), &i, y.index_axis_at(Axis(0), &i).slice(s![..;-1]));
                y
            };
            t.cond(&i.ne(1), reverse, || y.clone())
        });
        let recurrences = (recurrence(t, x.flatten(), 4), recurrence(t, x, 5));
        (mirrored, late, chosen, recurrences)
    }));
}

#[test]
#[ignore = "needs NVRTC and a C++ compiler"]
fn the_toolkit_and_the_host_take_gathers_puts_and_scans() {
    check(&program([7, 300], |t, x| {
        let gathered = (&x + 1.0)
            .select(Axis(1), &indices::<u8>(t, 40, 200))
            .sum_axis(Axis(0));
        let (last, records) = t.scan(5, x.clone(), |i, mut y| {
            let row = y.index_axis_at(Axis(0), &i);
            y.assign_at(Axis(0), &(&i + 1), &row + 2.0);
            y.assign_at(Axis(1), &i, row.index_axis_at(Axis(0), &row.argmax()));
            let noise = t.uniform::<f32, _>(5, 3);
            (
                &y - y.min_axis(Axis(0)),
                (y.sum(), y.argmin_axis(Axis(1)), row, noise),
            )
        });
        let out_of_range = x.select(Axis(0), &(t.arange::<i32>(9) - 1));
        let batch = x.to_shape((5, 20, 21));
        (
            gathered,
            last,
            records,
            out_of_range,
            (
                batch.dot(&batch.permuted_axes([0, 2, 1])),
                batch.dot(&batch.index_axis(Axis(0), 1).t()),
                batch.index_axis(Axis(0), 1).t().dot(&batch),
            ),
        )
    }));
}

#[test]
#[ignore = "needs NVRTC and a C++ compiler"]
fn the_toolkit_and_the_host_take_scatters_and_running_sums() {
    for shape in [[3, 9000], [700, 5], [0, 4]] {
        check(&program(shape, |t, x| {
            let (mut floats, mut bytes) = (x.slice(s![.., ..4]).cast::<f32>(), x.cast::<u8>());
            floats.scatter_add(
                Axis(1),
                &indices::<i64>(t, shape[1], 5),
                x.cast::<f32>() / 8.0,
            );
            bytes.scatter_add(Axis(0), &indices::<u32>(t, 6, 3), 100);
            let mut special = t.zeros::<f64, _>(5);
            let (huge, tiny) = (f64::INFINITY, 5e-324);
            let updates =
                ndarray::array![huge, 1.0, huge, -huge, f64::NAN, tiny, tiny, 1e300, 1e290];
            let at = ndarray::array![0, 0, 1, 1, 2, 3, 3, 4, 4];
            special.scatter_add(Axis(0), &t.constant(&at), t.constant(&updates));
            let sums = (
                x.cumsum(Axis(0)),
                x.cast::<f32>().cumsum(Axis(1)),
                x.t().cast::<i32>().cumsum(Axis(0)),
            );
            (floats, bytes.cumsum(Axis(1)), special, sums)
        }));
    }
}

#[test]
#[ignore = "needs NVRTC and a C++ compiler"]
fn the_toolkit_and_the_host_take_integers_at_their_extremes() {
    fn pairs<T: Integer>(t: &Tracer) -> (Traced<T, Ix1>, Traced<f32, Ix1>, Traced<T, Ix0>) {
        let extremes = [
            i64::MIN,
            i32::MIN.into(),
            -1,
            0,
            1,
            10,
            33,
            255,
            i32::MAX.into(),
            i64::MAX,
        ];
        let a = t.constant(&ndarray::aview1(&extremes)).cast::<T>();
        let b = a.insert_axis(Axis(1));
        let floats = a.cast::<f64>() * b.cast::<f64>() / b.cast::<f64>().t();
        let results: [Traced<T, Ix2>; 9] = [
            &a + &b,
            &a * -&b,
            &a / &b,
            a.abs() % &b,
            &a << &b,
            &a >> &b,
            a.bit_and(&b).bit_not().bit_xor(a.bit_or(&b)),
            floats.cast(),
            floats.cast::<f32>().cast(),
        ];
        (
            t.stack(Axis(0), &results).flatten(),
            a.abs().cast(),
            a.min() - a.max() + a.sum(),
        )
    }
    check(&program([1, 1], |t, _| {
        (
            pairs::<u8>(t),
            pairs::<u32>(t),
            pairs::<i32>(t),
            pairs::<i64>(t),
        )
    }));
}

#[test]
#[ignore = "needs NVRTC"]
fn the_toolkit_cannot_see_an_integer_absolute_value() -> anyhow::Result<()> {
    let plan = plan([1, 1], |_, x| {
        (x.cast::<i32>().abs() % 10, x.cast::<i64>().abs() % 10)
    });
    // For a GPU that NVRTC does not know, it stops at PTX.
    let ptx = Compiler::new((99, 0))?
        .compile(&plan.dialect.module(&plan.sources))?
        .to_src();
    assert!(ptx.contains("%nctaid.z") && !ptx.contains("abs.s"), "{ptx}");
    Ok(())
}

/// With a branch on each divisor, NVRTC copies the kernel's loop for every combination, and never ends.
#[test]
#[ignore = "needs NVRTC"]
fn the_toolkit_takes_many_integer_divisions() {
    let quotients = program([1, 1], |t, x| {
        let parts = Vec::from_iter((2..14).map(|divisor| x.cast::<i32>() / divisor));
        t.concatenate(Axis(0), &parts)
    });
    compile(&quotients, (9, 0));
}

/// No front end here has the half types, so they take the place of `f32` in a traced program.
fn halves(kind: Kind) -> Program {
    let mut program = program([3, 50], |t, x| {
        let y = (&x / 7.0).cast::<f32>();
        let z = (&y * &y - y.abs()).maximum(-&y) % y.select(Axis(0), &indices::<u32>(t, 3, 3));
        let chosen = y
            .lt(&z)
            .select(y.exp().erf().rsqrt().signum(), &z)
            .cumsum(Axis(0));
        (chosen.cast::<f64>(), z.cast::<i32>(), y.cast::<f64>())
    });
    for node in program
        .nodes
        .iter_mut()
        .filter(|node| node.kind == Kind::F32)
    {
        assert!(!matches!(node.op, Op::Literal(_)));
        node.kind = kind;
    }
    program
}

#[test]
fn a_half_type_rounds_to_its_own_precision() {
    // The nearest to -100 / 7, with 11 and with 8 bits.
    for (kind, nearest) in [(Kind::F16, -14.289_062_5), (Kind::BF16, -14.3125)] {
        let rounded = evaluate(&halves(kind)).remove(2).into_typed::<f64, Ix2>();
        assert_eq!(rounded[[0, 0]], nearest);
    }
}

#[test]
#[ignore = "needs NVRTC and a C++ compiler"]
fn the_toolkit_takes_the_half_types_and_wide_indices() {
    check(&halves(Kind::BF16));
    for architecture in [(7, 5), (9, 0)] {
        compile(&halves(Kind::F16), architecture);
    }
    let wide = program([1 << 16; 2], |t, mut x| {
        let at = indices::<i32>(t, 9, 9);
        x.scatter_add(Axis(0), &at, x.select(Axis(0), &at));
        x.assign_at(Axis(1), &at.max(), t.normal::<f64, _>(1, ()).erf().rsqrt());
        x.cumsum(Axis(0))
    });
    compile(&wide, (7, 5));
}

#[test]
#[ignore = "needs NVRTC and a C++ compiler"]
fn the_toolkit_and_the_host_take_a_loop_over_a_small_array_or_a_large_one_with_one_kernel() {
    let function = |t: &Tracer, x: Grid| {
        let shifted = |x: &Grid| x.pad(&[(1, 0), (0, 0)], 1.0).slice(s![..-1, ..]) + x;
        t.for_loop(3, x, |_, x| shifted(&x))
    };
    let [small, large] = [[31, 33], [257, 259]].map(|shape| {
        check(&program(shape, function));
        let plan = plan(shape, function);
        compile(&program(shape, function), (9, 0));
        Vec::from_iter(plan.sources.into_iter().map(|source| source.text))
    });
    assert_eq!(small, large);
}
