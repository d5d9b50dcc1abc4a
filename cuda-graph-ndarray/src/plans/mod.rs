//! What is fused, stored and copied.

#![allow(
    clippy::reversed_empty_ranges,
    reason = "in `s![]`, -1 counts from the end"
)]

mod fusion;
mod operations;
mod simulate;

use cuda_graph_compiler::emit::Dialect;
use cuda_graph_compiler::nvrtc::Compiler;
use cuda_graph_compiler::plan::{DevicePlan, Step};
use cuda_graph_compiler::program::Program;
use ndarray::{Axis, Ix1, Ix2, s};

use crate::trace::{Sites, trace};
use crate::{Arrays, Plan, Traced, Tracer};

type Grid = Traced<f64, Ix2>;

fn program<O: Arrays>(shape: [usize; 2], function: impl Fn(&Tracer, Grid) -> O) -> Program {
    trace(&function, &[shape.to_vec()], &mut Sites::default()).unwrap()
}

fn plan<O: Arrays>(shape: [usize; 2], function: impl Fn(&Tracer, Grid) -> O) -> DevicePlan {
    DevicePlan::new(&program(shape, function))
}

fn summary<O: Arrays>(function: impl Fn(&Tracer, Grid) -> O) -> Plan {
    Plan::new(&plan([64, 64], function))
}

const GRID_BYTES: usize = 64 * 64 * 8;

/// The steps of the first loop's body, and those after it.
fn loop_steps(plan: &DevicePlan) -> (usize, usize) {
    let position = plan
        .steps
        .iter()
        .position(|step| matches!(step, Step::Loop { .. }))
        .unwrap();
    (
        plan.steps[position].bodies()[0].len(),
        plan.steps.len() - position - 1,
    )
}

fn laplacian(p: &Grid) -> Grid {
    let q = p.pad(&[(1, 1), (1, 1)], 0.0);
    4.0 * p
        - q.slice(s![..-2, 1..-1])
        - q.slice(s![2.., 1..-1])
        - q.slice(s![1..-1, ..-2])
        - q.slice(s![1..-1, 2..])
}

fn conjugate_gradient(t: &Tracer, b: Grid) -> Grid {
    let start = (t.zeros_like(&b), b.clone(), b.clone(), b.pow2().sum());
    let pass = |(x, r, p, rs): (Grid, Grid, Grid, Traced<f64, _>)| {
        let ap = laplacian(&p);
        let alpha = &rs / (&p * &ap).sum();
        let r = r - &alpha * ap;
        let next = r.pow2().sum();
        (x + alpha * &p, r.clone(), r + &next / rs * p, next)
    };
    t.while_loop(start, |(.., rs)| rs.gt(1e-12), pass).0
}

#[test]
fn a_chain_with_views_and_its_reductions_is_one_kernel() {
    let plan = summary(|_, x| {
        let y = (laplacian(&x) * x.t() + x.slice(s![0, ..])).exp();
        (y.sum(), y.max() * 2.0, y)
    });
    assert_eq!(plan.kernel_nodes, 1);
    assert!(
        plan.workspace_bytes < 1024,
        "only partial results: {}",
        plan.workspace_bytes
    );
}

#[test]
fn a_reduction_along_an_axis_does_not_store_its_source() {
    let plan = summary(|_, x| {
        (x.insert_axis(Axis(2)) - x.insert_axis(Axis(1)))
            .abs()
            .mean_axis(Axis(2))
    });
    assert_eq!(plan.kernel_nodes, 1);
    assert!(plan.workspace_bytes < GRID_BYTES);
}

#[test]
fn what_a_stencil_or_a_broadcast_reads_is_computed_once() {
    assert_eq!(
        summary(|_, x| laplacian(&x.exp()))
            .source
            .matches("= exp(")
            .count(),
        1
    );
    assert_eq!(
        summary(|_, x| &x * x.slice(s![0, ..]).exp()).kernel_nodes,
        2
    );
}

#[test]
fn unused_work_is_dropped() {
    let plan = summary(|t, x| (t.for_loop(3, x.dot(&x), |_, y| y.sin()), x * 2.0).1);
    assert_eq!((plan.kernel_nodes, plan.products), (1, 0));
}

#[test]
fn a_product_reads_a_transpose_where_it_is() {
    let plan = summary(|_, x| x.t().dot(&x));
    assert_eq!(
        (plan.kernel_nodes, plan.products, plan.workspace_bytes),
        (0, 1, 0)
    );
}

#[test]
fn conjugate_gradient_is_three_kernels_a_pass_and_in_place() {
    let plan = plan([64, 64], conjugate_gradient);
    assert_eq!((loop_steps(&plan), plan.state_copies), ((2 * 3, 0), 0));
    // r, p and the Laplacian of p. x is the output.
    assert_eq!(plan.workspace_bytes / GRID_BYTES, 3);
}

#[test]
fn a_stencil_loop_is_one_kernel_a_pass_and_copies_only_at_its_end() {
    let plan = plan([64, 64], |t, u| {
        t.for_loop(9, u, |_, u| &u - laplacian(&u) * (t.scalar(0.1) * 0.5))
    });
    assert_eq!((loop_steps(&plan), plan.state_copies), ((2, 1), 0));
    assert_eq!(plan.workspace_bytes / GRID_BYTES, 1);
}

#[test]
fn a_loop_with_a_product_copies_only_what_it_cannot_overwrite() {
    assert_eq!(
        summary(|t, x| t.for_loop(9, x, |_, x| x.dot(&x).tanh())).state_copies,
        0
    );
    assert_eq!(
        summary(|t, x| t.for_loop(9, x, |_, x| x.dot(&x))).state_copies,
        1
    );
}

#[test]
fn nested_loops_share_their_state() {
    let plan = summary(|t, x| t.for_loop(9, x, |_, x| t.for_loop(9, x, |_, x| x.sin())));
    assert_eq!(
        (plan.state_copies, plan.workspace_bytes / GRID_BYTES),
        (0, 0)
    );
}

#[test]
fn consecutive_temporaries_share_memory_and_kernels() {
    let plan = plan([64, 64], |_, x| (0..20).fold(x, |x, _| laplacian(&x)));
    assert_eq!(
        (plan.steps.len(), plan.sources.len(), plan.workspace_bytes),
        (20, 1, 2 * GRID_BYTES)
    );
}

#[test]
fn the_kernels_do_not_depend_on_the_shape() {
    let source = |shape| {
        let plan = plan(shape, |t, x| {
            let rows: Traced<f64, Ix1> = x.mean_axis(Axis(1)) / x.len() as f64;
            (
                conjugate_gradient(t, x.clone()),
                x.t() * 2.0,
                x.sum_axis(Axis(0)).exp(),
                rows.slice(s![..;2]),
            )
        });
        Plan::new(&plan).source
    };
    let square = source([64, 64]);
    for shape in [[1, 1], [0, 5], [3, 1001], [20_000, 7]] {
        assert_eq!(source(shape), square, "{shape:?}");
    }
}

#[test]
fn indices_widen_only_for_huge_arrays() {
    assert_eq!(
        plan([1 << 15, 1 << 15], |_, x| x.sum()).dialect,
        Dialect::Narrow
    );
    assert_eq!(
        plan([1 << 16, 1 << 16], |_, x| x.sum()).dialect,
        Dialect::Wide
    );
}

#[test]
fn a_very_long_chain_is_cut_into_kernels_with_few_parameters() {
    let plan = plan([4, 4], |_, x| {
        (0..20_000).fold(x, |x, i| (x + f64::from(i)).t())
    });
    for step in &plan.steps {
        assert!(matches!(step, Step::Launch(launch) if launch.arguments.len() < 256));
    }
}

/// Has each kind of kernel, with 64-bit indices.
fn source() -> String {
    let function = |t: &Tracer, x: Traced<f32, Ix2>| {
        t.for_loop(3, x, |_, x| x.t() - x.sum_axis(Axis(0)) * x.max())
    };
    Plan::new(&DevicePlan::new(
        &trace(&function, &[vec![1 << 16; 2]], &mut Sites::default()).unwrap(),
    ))
    .source
}

#[test]
#[ignore = "needs NVRTC"]
fn the_toolkit_gives_machine_code_for_a_known_gpu_and_ptx_for_a_newer_one() -> anyhow::Result<()> {
    let cubin = Compiler::new((9, 0))?.compile(&source())?;
    assert!(
        format!("{cubin:?}").starts_with("Ptx(Binary([127, 69, 76, 70,"),
        "not an ELF file"
    );
    assert!(
        Compiler::new((99, 0))?
            .compile(&source())?
            .to_src()
            .contains("griddepcontrol.wait")
    );
    Ok(())
}
