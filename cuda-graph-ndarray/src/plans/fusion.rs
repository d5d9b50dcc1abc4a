//! Typical programs: their kernels and memory, and that the kernels compute what the evaluator does.

use cuda_graph_compiler::evaluate::Interpreter;
use cuda_graph_compiler::host::{HostArray, Tagged};
use cuda_graph_compiler::nvrtc::Compiler;
use cuda_graph_compiler::plan::{DevicePlan, Step};
use cuda_graph_compiler::program::Program;
use cuda_graph_compiler::rewrite::unroll_short_axes;
use ndarray::{Array, Axis, s};

use super::simulate::simulate;
use super::{Grid, conjugate_gradient, laplacian, loop_steps, plan, program};
use crate::{Arrays, Plan, Tracer};

/// The number of kernels, and the workspace.
fn cost<O: Arrays>(shape: [usize; 2], function: impl Fn(&Tracer, Grid) -> O) -> (usize, usize) {
    let plan = Plan::new(&plan(shape, function));
    (plan.kernel_nodes, plan.workspace_bytes)
}

fn softmax(x: &Grid, axis: usize) -> Grid {
    let axis = Axis(axis);
    let weights = (x - x.max_axis(axis).insert_axis(axis)).exp();
    &weights / weights.sum_axis(axis).insert_axis(axis)
}

fn layer_norm(_: &Tracer, x: Grid) -> impl Arrays + use<> {
    let mean = x.mean_axis(Axis(1));
    let centred = &x - mean.insert_axis(Axis(1));
    let spread = (centred.pow2().mean_axis(Axis(1)) + 1e-5).sqrt();
    (
        centred / spread.insert_axis(Axis(1)) * x.slice(s![0, ..]),
        mean,
    )
}

fn log_sum_exp(_: &Tracer, x: Grid) -> impl Arrays + use<> {
    let max = x.max_axis(Axis(1));
    (x - max.insert_axis(Axis(1))).exp().sum_axis(Axis(1)).ln() + max
}

fn statistics(x: &Grid, axis: usize) -> impl Arrays + use<> {
    let axis = Axis(axis);
    let mean = x.mean_axis(axis);
    let variance = x.pow2().mean_axis(axis) - mean.pow2();
    (mean, variance, x.max_axis(axis) - x.min_axis(axis))
}

/// The acceleration of each body, whose coordinates lie along `axis`.
fn gravity(x: &Grid, axis: usize) -> Grid {
    let (own, other, space) = if axis == 0 { (1, 2, 0) } else { (0, 1, 2) };
    let gaps = x.insert_axis(Axis(own)) - x.insert_axis(Axis(other));
    let squares = gaps.pow2().sum_axis(Axis(space)) + 0.01;
    let pulls = (&squares * squares.sqrt()).recip();
    (gaps * pulls.insert_axis(Axis(space))).sum_axis(Axis(other))
}

fn independent(_: &Tracer, x: Grid) -> impl Arrays + use<> {
    let (top, left) = (x.slice(s![..2, ..]), x.slice(s![.., ..3]));
    (top.sum(), left.max(), x.dot(&x.t()), x.t().dot(&x))
}

/// Needs `count` values both before and after a reduction.
fn many_terms(x: &Grid, count: usize) -> Grid {
    let terms = Vec::from_iter((0..count).map(|index| (x + index as f64).sin()));
    let sum = terms[1..]
        .iter()
        .fold(terms[0].clone(), |sum, term| sum + term);
    let mean = sum.mean_axis(Axis(1)).insert_axis(Axis(1));
    terms.iter().fold(mean, |product, term| product * term)
}

fn wave(t: &Tracer, x: Grid, steps: i32) -> (Grid, Grid) {
    t.for_loop(steps, (&x * 0.5, x), |_, (before, now)| {
        (now.clone(), 2.0 * &now - before - 0.1 * laplacian(&now))
    })
}

/// Applies `change` on every other pass.
fn sometimes(t: &Tracer, x: Grid, change: fn(&Grid) -> Grid) -> Grid {
    t.for_loop(5, x, |i, x| {
        t.cond(&(i % 2).eq(0), || change(&x), || x.clone())
    })
}

#[test]
fn softmax_and_norms_are_one_kernel_with_no_workspace() {
    for shape in [[1, 1], [4096, 4096], [100_000, 10], [1000, 50_000]] {
        assert_eq!(cost(shape, |_, x| softmax(&x, 1)), (1, 0), "{shape:?}");
        assert_eq!(cost(shape, layer_norm), (1, 0), "{shape:?}");
        assert_eq!(cost(shape, log_sum_exp), (1, 0), "{shape:?}");
    }
    assert_eq!(cost([100, 5000], |_, x| softmax(&x, 0)), (1, 0));
}

#[test]
fn a_pass_keeps_what_the_next_one_needs_unless_that_is_much() {
    let keeps = |count| {
        let source = Plan::new(&plan([9, 9], |_, x| many_terms(&x, count))).source;
        source.matches("f64 kept").count()
    };
    assert_eq!([1, 2, 3].map(keeps), [1, 2, 0]);
}

#[test]
fn a_few_long_rows_are_split_among_blocks() {
    let plan = plan([2, 1 << 20], |_, x| softmax(&x, 1));
    assert_eq!(plan.steps.len(), 3);
    assert!(plan.workspace_bytes < 1 << 16, "{plan}");
    for step in &plan.steps {
        assert!(matches!(step, Step::Launch(launch) if launch.grid.0 * launch.grid.1 > 500));
    }
}

#[test]
fn a_cheap_function_of_an_input_is_recomputed_but_a_dear_one_is_stored() {
    let grids = |function: fn(Grid) -> Grid| {
        let (kernels, workspace) = cost([512, 512], |_, x| {
            let centred = function(&x - x.mean());
            &centred / centred.pow2().mean().sqrt()
        });
        (kernels, workspace / (512 * 512 * 8))
    };
    assert_eq!([grids(|x| x), grids(|x| x.sin().exp())], [(3, 0), (3, 1)]);
}

#[test]
fn reductions_of_one_source_share_a_pass() {
    for axis in [0, 1] {
        let plan = Plan::new(&plan([300, 300], |_, x| statistics(&x, axis)));
        assert_eq!(
            (plan.kernel_nodes, plan.source.matches("team.each<").count()),
            (1, 1)
        );
    }
}

#[test]
fn a_chain_of_softmaxes_is_not_recomputed_without_bound() {
    let chain = |_: &Tracer, x: Grid| (0..200).fold(x, |x, _| softmax(&x, 1));
    assert!((100..=200).contains(&cost([8, 8], chain).0));
}

#[test]
fn all_pairs_of_bodies_are_never_stored() {
    const BODIES: usize = 100_000;
    for (axis, shape) in [(0, [3, BODIES]), (1, [BODIES, 3])] {
        let plan = Plan::new(&plan(shape, |_, x| gravity(&x, axis)));
        assert_eq!(
            (plan.kernel_nodes, plan.workspace_bytes / (8 * BODIES)),
            (2, 3)
        );
        assert_eq!(plan.source.matches("= sqrt(").count(), 1);
    }
}

#[test]
fn an_outer_difference_with_two_uses_is_recomputed() {
    let (_, workspace) = cost([1, 10_000], |_, x| {
        let gaps = (&x - x.t()).abs();
        (gaps.sum_axis(Axis(0)), gaps.max())
    });
    assert!(workspace < 1 << 20, "{workspace}");
}

#[test]
fn independent_steps_run_side_by_side_but_products_take_turns() {
    let plan = plan([64, 64], independent);
    let text = plan.to_string();
    assert!(
        matches!(&plan.steps[..], [Step::Product(_), Step::Together(steps)] if steps.len() == 3),
        "{text}"
    );
    let tickets = |home: &_| matches!(home, cuda_graph_compiler::plan::Home::Tickets);
    assert_eq!(
        plan.slots.iter().filter(|slot| tickets(&slot.home)).count(),
        2
    );
}

#[test]
fn a_loop_of_row_kernels_works_in_place() {
    let plan = Plan::new(&plan([64, 64], |t, x| {
        t.for_loop(9, x, |_, x| softmax(&x, 1))
    }));
    // One kernel starts the loop, and its body is there twice.
    assert_eq!((plan.kernel_nodes, plan.state_copies), (3, 0));
    assert!(plan.workspace_bytes < 64 * 64 * 8);
}

#[test]
fn a_state_that_becomes_another_is_not_copied() {
    let plan = plan([64, 64], |t, x| wave(t, x, 9));
    assert_eq!(loop_steps(&plan).0, 2);
    let text = plan.to_string();
    let passes: Vec<_> = text
        .lines()
        .filter(|line| line.starts_with("  map_"))
        .collect();
    for (pass, written) in passes.iter().zip(["output 0", "output 1"]) {
        let outputs = pass.split_once("->").unwrap().1;
        assert!(
            outputs.contains(written) && outputs.matches("output").count() == 1,
            "{text}"
        );
    }
    assert_eq!(passes.len(), 2, "{text}");
}

#[test]
fn a_branch_changes_state_in_place_unless_it_moves_elements() {
    let copies = |change| plan([8, 8], |t, x| sometimes(t, x, change)).state_copies;
    assert_eq!((copies(Grid::sin), copies(laplacian)), (0, 1));
}

#[test]
fn programs_and_plans_print_as_text() {
    let program = program([2, 3], |_, x| x.t().exp().sum_axis(Axis(1)));
    let expected = "%0: f64[2, 3] = input 0\n%1: f64[3, 2] = %0[i1, i0]\n%2: f64[3, 2] = exp %1\n\
                    %3: f64[3] = sum %2 along 1\nreturn %3\n";
    assert_eq!(program.to_string(), expected);
    let plan = Plan::new(&DevicePlan::new(&program)).to_string();
    assert!(plan.starts_with("rows_exp_sum_"), "{plan}");
    assert!(
        plan.ends_with(" <<<1×1>>> (input 0) -> (output 0)\nworkspace: 0 bytes\n"),
        "{plan}"
    );
}

/// Between them they have each size of team on both kinds of axis, split rows, and ragged ends.
fn samples() -> Vec<Program> {
    let mut programs = Vec::new();
    for shape in [
        [1, 1],
        [300, 5],
        [37, 70],
        [5, 700],
        [3, 4999],
        [20_001, 2],
        [2, 20_001],
    ] {
        programs.push(program(shape, |t, x| {
            let along = |axis| (softmax(&x, axis), statistics(&x, axis));
            (
                along(0),
                along(1),
                layer_norm(t, x.clone()),
                log_sum_exp(t, x),
            )
        }));
    }
    programs.extend([
        program([3, 150], |_, x| gravity(&x, 0)),
        program([190, 2], |t, x| {
            t.for_loop(3, x, |_, x| &x + gravity(&x, 1) * 1e-4)
        }),
        program([4, 140], |_, x| {
            let gaps = (x.insert_axis(Axis(1)) - x.insert_axis(Axis(2))).abs();
            let gaps = gaps.slice(s![..;-1, 1.., ..]);
            let spread = gaps.max_axis(Axis(0)) - gaps.min_axis(Axis(0)) + gaps.mean_axis(Axis(0));
            (gaps * spread).max_axis(Axis(1))
        }),
        program([9, 40], |t, x| {
            let start = (x.sum_axis(Axis(1)), x);
            t.for_loop(3, start, |_, (v, x)| {
                let v = (&x * v.insert_axis(Axis(1))).mean_axis(Axis(1)) + v;
                (v, softmax(&x, 1))
            })
        }),
        program([30, 50], |t, x| {
            (wave(t, x.clone(), 0), wave(t, x.clone(), 3), wave(t, x, 4))
        }),
        program([30, 50], |t, x| {
            (
                sometimes(t, x.clone(), Grid::sin),
                sometimes(t, x, laplacian),
            )
        }),
        program([7, 90], |_, x| many_terms(&x, 3)),
        program([40, 50], independent),
        program([6, 7], conjugate_gradient),
    ]);
    programs
}

fn input(program: &Program) -> HostArray {
    let node = &program[program.inputs[0]];
    let elements = Array::from_iter((0..node.len()).map(|index| (index as f64).powi(2).sin()));
    HostArray::new(elements.into_shape_with_order(&node.shape[..]).unwrap())
}

fn evaluate(program: &Program) -> Vec<HostArray> {
    Interpreter::new(program.clone())
        .run([input(program)].into_iter())
        .unwrap()
}

fn assert_evaluates_to(program: &Program, found: Vec<HostArray>) {
    for (index, (found, expected)) in found.into_iter().zip(evaluate(program)).enumerate() {
        let (found, expected) = (f64::restore(found), f64::restore(expected));
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-9 * (b.abs() + 1e-3);
        assert!(
            found.shape() == expected.shape() && found.iter().zip(&expected).all(is_close),
            "output {index} is {found}, not {expected}\n{program}"
        );
    }
}

#[test]
fn unrolling_keeps_the_results() {
    let mut changed = 0;
    for program in samples() {
        let unrolled = unroll_short_axes(&program);
        if unrolled.to_string() != program.to_string() {
            assert_evaluates_to(&program, evaluate(&unrolled));
            changed += 1;
        }
    }
    assert_eq!(changed, 3);
}

#[test]
#[ignore = "needs NVRTC, and the C++ compiler that comes with a toolkit"]
fn the_toolkit_compiles_kernels_that_agree_with_the_evaluator() {
    let compiler = Compiler::new((9, 0)).unwrap();
    for program in samples() {
        let source = Plan::new(&DevicePlan::new(&program)).source;
        compiler.compile(&source).unwrap();
        assert_evaluates_to(&program, simulate(&program, &[input(&program)]));
    }
}
