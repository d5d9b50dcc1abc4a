//! Both ranks use the same runner in the same way.

use std::rc::Rc;

use anyhow::{Result, ensure};
use candle_core::{Context, DType, Tensor};
use cuda_graph::Communicator;
use cuda_graph_candle::{Graphed, Optimization, Segments, Stepper};

use super::model::{CALLS, Model, ROWS, compare, ran_in_pieces, replayed, run_all};
use super::ops::{Link, all_reduce, broadcast, exchange};
use crate::pair::{barrier, on_two_ranks};

/// For optimised results, which are of the order of 1.
const TOLERANCE: f32 = 1e-4;

fn was_fused(optimization: &Optimization) -> Result<()> {
    println!("{optimization}");
    ensure!(
        optimization.failure.is_none() && optimization.kernels < optimization.ops,
        "nothing was fused"
    );
    Ok(())
}

/// Checks a `Stepper`, plain and then optimised.
fn check_stepper(model: &mut Model, link: &impl Link) -> Result<()> {
    let mut stepper = Stepper::new(&model.device)?;
    for tolerance in [0.0, TOLERANCE] {
        println!("Stepper, tolerance {tolerance}");
        let inputs = model.inputs(&[ROWS; CALLS])?;
        let outputs = run_all(&inputs, |x| stepper.run(|| model.forward(x, link)))?;
        println!("{}", stepper.report());
        compare(&inputs, &outputs, tolerance, |x| model.forward(x, link))?;
        ran_in_pieces(stepper.report())?;
        if tolerance == 0.0 {
            stepper = Stepper::new(&model.device)?.optimized();
        }
    }
    was_fused(&stepper.optimization())
}

/// Checks a `Graphed` of `step` that `make` gives, plain and then optimised.
fn check_graphed<'a, S>(
    inputs: &[Tensor],
    step: impl Fn(&Tensor) -> candle_core::Result<Tensor>,
    make: impl Fn() -> cuda_graph_candle::Result<Graphed<'a, 1, Tensor, (), S>>,
) -> Result<()>
where
    S: FnMut(&(), [&Tensor; 1]) -> candle_core::Result<Tensor> + ?Sized,
{
    let check = |mut graphed: Graphed<'a, 1, Tensor, (), S>, tolerance| {
        println!("Graphed, tolerance {tolerance}");
        let outputs = run_all(inputs, |x| graphed.run([x]))?;
        println!("{}", graphed.report());
        compare(inputs, &outputs, tolerance, &step)?;
        replayed(graphed.report()).map(|()| graphed.optimization())
    };
    check(make()?, 0.0)?;
    was_fused(&check(make()?.optimized(), TOLERANCE)?)
}

#[test]
#[ignore = "needs a GPU"]
fn a_stepper_runs_collectives_as_eager_candle_does() -> Result<()> {
    on_two_ranks(|rank| {
        let mut model = Model::new(rank)?;
        let comm = Communicator::new(model.connect(rank)?);
        // Eager candle is the reference, and it too passes the hooks.
        let x = Tensor::new(&[[1.0_f32, 2.0], [10.0, 20.0]], &model.device)?;
        let (own, other) = (x.get(rank.index)?, x.get(1 - rank.index)?);
        assert_eq!(all_reduce(&own, &comm)?.to_vec1::<f32>()?, [11.0, 22.0]);
        assert_eq!(
            exchange(&own, &comm)?.to_vec1::<f32>()?,
            other.to_vec1::<f32>()?
        );

        check_stepper(&mut model, &comm)?;
        let comm = Rc::new(model.connect(rank)?);
        check_stepper(&mut model, &comm)?;
        barrier(rank)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn graphed_replays_collectives_of_a_communicator() -> Result<()> {
    on_two_ranks(|rank| {
        let mut model = Model::new(rank)?;
        let comm = Communicator::new(model.connect(rank)?);
        let inputs = model.inputs(&[ROWS; CALLS])?;
        let step = |x: &Tensor| model.forward(x, &comm);
        check_graphed(&inputs, step, || Graphed::new(&model.device, |[x]| step(x)))?;
        barrier(rank)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_local_graphed_replays_collectives_of_a_plain_comm() -> Result<()> {
    on_two_ranks(|rank| {
        let mut model = Model::new(rank)?;
        let comm = Rc::new(model.connect(rank)?);
        let inputs = model.inputs(&[ROWS; CALLS])?;
        let step = |x: &Tensor| model.forward(x, &comm);
        check_graphed(&inputs, step, || {
            Graphed::local(&model.device, |[x]| step(x))
        })?;
        barrier(rank)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_communicator_can_be_dropped_right_after_a_call() -> Result<()> {
    on_two_ranks(|rank| {
        let mut model = Model::new(rank)?;
        let inputs = model.inputs(&[ROWS; CALLS])?;
        let reference = Rc::new(model.connect(rank)?);
        let eager = |x: &Tensor| model.forward(x, &reference);

        println!("Stepper");
        let comm = Communicator::new(model.connect(rank)?);
        let mut stepper = Stepper::new(&model.device)?;
        // NCCL's abort discards what the other rank has not received yet. So rank 0 alone drops it
        // early, and the step ends with a message that rank 1 sends once it has everything.
        let step = |x: &Tensor| broadcast(&model.forward(x, &comm)?, &comm);
        let outputs = run_all(&inputs, |x| stepper.run(|| step(x)))?;
        let _kept = (rank.index == 1).then(|| comm.clone());
        drop(comm);
        println!("dropped the communicator\n{}", stepper.report());
        compare(&inputs, &outputs, 0.0, eager)?;
        ran_in_pieces(stepper.report())?;
        drop(stepper);

        println!("Graphed");
        let comm = Rc::new(model.connect(rank)?);
        // The step must not be what keeps the communicator alive.
        let weak = Rc::downgrade(&comm);
        let mut graphed = Graphed::local(&model.device, |[x]| {
            model.forward(x, &weak.upgrade().context("the communicator is gone")?)
        })?;
        let outputs = run_all(&inputs, |x| graphed.run([x]))?;
        drop(comm);
        println!("dropped the communicator\n{}", graphed.report());
        compare(&inputs, &outputs, 0.0, eager)?;
        replayed(graphed.report())?;
        barrier(rank)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_of_segments_captures_its_collectives() -> Result<()> {
    on_two_ranks(|rank| {
        let mut model = Model::new(rank)?;
        let comm = Communicator::new(model.connect(rank)?);
        let inputs = model.inputs(&[ROWS; CALLS])?;
        let x = Tensor::zeros(inputs[0].shape(), DType::F32, &model.device)?;
        // As for any model, a first call fills the caches.
        model.forward(&x, &comm)?;

        let steps = Segments::new(&model.device)?;
        let mut g = steps.builder();
        let (_, y) = steps.add(&mut g, || model.forward(&x, &comm))?;
        let graph = g.finish()?;
        println!("{graph:#}");
        let mut executable = graph.instantiate()?;
        let outputs = run_all(&inputs, |input| {
            x.slice_set(input, 0, 0)?;
            executable.launch()?;
            Ok(y.copy()?)
        })?;
        compare(&inputs, &outputs, 0.0, |x| model.forward(x, &comm))?;

        println!("launching without the user's communicator");
        let expected = model.forward(&inputs[0], &comm)?;
        drop((comm, graph, steps));
        x.slice_set(&inputs[0], 0, 0)?;
        executable.launch()?;
        assert_eq!(y.to_vec2::<f32>()?, expected.to_vec2::<f32>()?);
        barrier(rank)
    })
}
