//! A traced function, and its runs.

use std::fmt;

use cuda_graph::{Graph, Profile};
use cuda_graph_compiler::evaluate::Interpreter;
use cuda_graph_compiler::host::{HostArray, ensure_room};
use cuda_graph_compiler::plan::DevicePlan;
use cuda_graph_compiler::program::Program;

use ndarray::Ix0;

use crate::backend::Backend;
use crate::device_array::{Resident, Storage};
use crate::error::{Error, Result, too_large};
use crate::gpu::{RunKind, Runner};
use crate::report::{Mode, Plan, Report};
use crate::signature::{Arrays, Input, Output, Sink, Source};
use crate::trace::{Sites, Tracer, trace};

type Function<I, O> = dyn Fn(&Tracer, I) -> O + Send;

/// A function of arrays that runs as one graph launch, or on the CPU backend with ndarray.
///
/// The closure is traced on the first run, and again whenever the input shapes differ from the
/// last run's. Everything else that it reads is fixed at that moment.
///
/// ```
/// use cuda_graph_ndarray::{Backend, Pipeline, Traced};
/// use ndarray::{Axis, Ix0, Ix2, array};
///
/// let mut centre = Pipeline::new(&Backend::best(), |_, (x, scale): (Traced<f32, Ix2>, Traced<f32, Ix0>)| {
///     let mean = x.mean_axis(Axis(0));
///     ((x - &mean) * scale, mean)
/// });
/// let (centred, mean) = centre.run((&array![[1.0, 2.0], [3.0, 6.0]], 10.0))?;
/// assert_eq!(centred, array![[-10.0, -20.0], [10.0, 20.0]]);
/// assert_eq!(mean, array![2.0, 4.0]);
/// # Ok::<(), cuda_graph_ndarray::Error>(())
/// ```
pub struct Pipeline<I, O> {
    function: Box<Function<I, O>>,
    engine: Engine,
}

impl<I: Arrays, O: Arrays> Pipeline<I, O> {
    /// A pipeline that computes `function` on `backend`. Nothing is traced or compiled yet.
    pub fn new(backend: &Backend, function: impl Fn(&Tracer, I) -> O + Send + 'static) -> Self {
        Self {
            function: Box::new(function),
            engine: Engine::new(backend),
        }
    }

    /// Runs the pipeline, and returns its outputs as new ndarray arrays.
    ///
    /// # Errors
    ///
    /// [`Error::Trace`] if the closure cannot work on these shapes, [`Error::Run`] if it cannot
    /// work on these elements, or a failure of the backend. The pipeline stays usable.
    #[track_caller]
    pub fn run(&mut self, inputs: impl Input<I>) -> Result<O::Host> {
        self.run_to_host(inputs, RunKind::Launch)
    }

    /// Does what [`run`](Self::run) does, and also returns the GPU time of each kernel, product and
    /// copy. [`Executable::profile`](cuda_graph::Executable::profile) says what the times hold.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run), and [`Error::NotOnGpu`] on the CPU backend.
    #[track_caller]
    pub fn profile(&mut self, inputs: impl Input<I>) -> Result<(O::Host, Profile)> {
        let mut profile = Profile::default();
        let outputs = self.run_to_host(inputs, RunKind::Profile(&mut profile))?;
        Ok((outputs, profile))
    }

    /// Does what [`run`](Self::run) does with one launch for each kernel, so that Nsight Compute
    /// sees those in loops. See [`Graph::run_node_by_node`](cuda_graph::Graph::run_node_by_node).
    ///
    /// # Errors
    ///
    /// As for [`profile`](Self::profile).
    #[track_caller]
    pub fn run_node_by_node(&mut self, inputs: impl Input<I>) -> Result<O::Host> {
        self.run_to_host(inputs, RunKind::NodeByNode)
    }

    #[track_caller]
    fn run_to_host(&mut self, inputs: impl Input<I>, run_kind: RunKind<'_>) -> Result<O::Host> {
        let sources = inputs.sources();
        self.prepare(&sources)?;
        let sinks = O::kinds().iter().map(|_| Sink::New).collect();
        Ok(O::host(
            &mut self.engine.run(&sources, sinks, run_kind)?.into_iter(),
        ))
    }

    /// Runs the pipeline, and leaves its outputs on the backend, as new arrays. It waits for a GPU
    /// only if it has to check elements: traced indices, or the traced bounds of a `clamp`.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    #[track_caller]
    pub fn run_on_device(&mut self, inputs: impl Input<I>) -> Result<O::Device> {
        let sources = inputs.sources();
        self.prepare(&sources)?;
        let zeros =
            |(kind, shape): (_, &Vec<usize>)| Resident::zeros(&self.engine.backend, kind, shape);
        let mut outputs = O::kinds()
            .into_iter()
            .zip(&self.engine.output_shapes)
            .map(zeros)
            .collect::<Result<Vec<_>>>()?;
        self.engine.run(
            &sources,
            outputs.iter_mut().map(Sink::Device).collect(),
            RunKind::Launch,
        )?;
        Ok(O::device(&mut outputs.into_iter()))
    }

    /// Runs the pipeline, and fills `outputs`. It waits for a GPU only if one of them is on the host,
    /// or if it has to check elements, as for [`run_on_device`](Self::run_on_device).
    ///
    /// This is the fastest way to repeat a run: with the same device arrays as before, the graph is
    /// launched as it is. Stepping back and forth between a few arrays settles into that too.
    ///
    /// While the backend's stream is being captured, a run over device arrays joins the capture.
    /// That rules out loops and branches, for which there is [`graph`](Self::graph).
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run), and if an array to fill has the wrong shape or overlaps another.
    #[track_caller]
    pub fn run_into(&mut self, inputs: impl Input<I>, mut outputs: impl Output<O>) -> Result<()> {
        let sources = inputs.sources();
        self.prepare(&sources)?;
        self.engine
            .run(&sources, outputs.sinks(), RunKind::Launch)
            .map(drop)
    }

    /// The run from `inputs` to `outputs` as a graph of the core, to launch or to
    /// [`add`](cuda_graph::Builder::add) to another, in a loop's body too. Nothing runs now.
    ///
    /// The graph keeps its arrays and kernels alive. It shares the pipeline's workspace, so
    /// parallel branches need a pipeline each, and a backend each if both have a matrix product.
    ///
    /// # Errors
    ///
    /// As for [`run_into`](Self::run_into), [`Error::HostArray`] unless all arrays are
    /// [`DeviceArray`](crate::DeviceArray)s, and [`Error::NotOnGpu`] on the CPU backend.
    #[track_caller]
    pub fn graph(&mut self, inputs: impl Input<I>, mut outputs: impl Output<O>) -> Result<Graph> {
        let (sources, sinks) = (inputs.sources(), outputs.sinks());
        self.prepare(&sources)?;
        self.engine.check_shapes(&sinks)?;
        match &self.engine.executor {
            Some(Executor::Gpu(runner)) => runner.child(&sources, &sinks),
            _ => Err(Error::NotOnGpu),
        }
    }

    /// Waits for the launches so far of this pipeline's [graphs](Self::graph) and captured runs,
    /// which cannot return an error themselves.
    ///
    /// # Errors
    ///
    /// The first [`Error::Run`] that they have met since the last call, or a failure of the backend.
    pub fn check(&mut self) -> Result<()> {
        match &self.engine.executor {
            Some(Executor::Gpu(runner)) => self.engine.sites.decode(runner.take_failure()?),
            _ => Ok(()),
        }
    }

    /// The counts so far.
    pub fn report(&self) -> &Report {
        &self.engine.report
    }

    /// The graph that was launched last, as a readable tree.
    pub fn summary(&self) -> Option<String> {
        match &self.engine.executor {
            Some(Executor::Gpu(runner)) => runner.graph().map(ToString::to_string),
            _ => None,
        }
    }

    /// How a GPU would run the pipeline for inputs of these shapes. It works on any backend, and
    /// runs and compiles nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Trace`] if the closure cannot work on these shapes.
    #[track_caller]
    pub fn plan(&self, inputs: impl Input<I>) -> Result<Plan> {
        let program = trace(
            &*self.function,
            &shapes(&inputs.sources()),
            &mut Sites::default(),
        )?;
        Ok(Plan::new(&DevicePlan::new(&program)))
    }

    #[track_caller]
    fn prepare(&mut self, sources: &[Source<'_>]) -> Result<()> {
        if !self.engine.fits(sources) {
            let shapes = shapes(sources);
            let program = trace(&*self.function, &shapes, &mut self.engine.sites)?;
            self.engine.load(program, shapes, O::kinds().len())?;
        }
        Ok(())
    }
}

impl<I, O> fmt::Debug for Pipeline<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline")
            .field("backend", &self.engine.backend)
            .field("input_shapes", &self.engine.input_shapes)
            .field("report", &self.engine.report)
            .finish_non_exhaustive()
    }
}

fn shapes(sources: &[Source<'_>]) -> Vec<Vec<usize>> {
    sources
        .iter()
        .map(|source| source.shape().to_vec())
        .collect()
}

/// The part of a pipeline that does not depend on its types.
struct Engine {
    backend: Backend,
    executor: Option<Executor>,
    input_shapes: Vec<Vec<usize>>,
    /// If the program has checks, their code follows the outputs of the closure.
    output_shapes: Vec<Vec<usize>>,
    sites: Sites,
    report: Report,
}

enum Executor {
    Cpu(Interpreter),
    Gpu(Box<Runner>),
}

impl Engine {
    fn new(backend: &Backend) -> Self {
        Self {
            backend: backend.clone(),
            executor: None,
            input_shapes: Vec::new(),
            output_shapes: Vec::new(),
            sites: Sites::default(),
            report: Report::default(),
        }
    }

    fn fits(&self, sources: &[Source<'_>]) -> bool {
        self.executor.is_some() && sources.iter().map(Source::shape).eq(&self.input_shapes)
    }

    /// `outputs` counts those of the closure. After a failure, the previous program is still loaded.
    fn load(
        &mut self,
        program: Program,
        input_shapes: Vec<Vec<usize>>,
        outputs: usize,
    ) -> Result<()> {
        let output_shapes = program
            .outputs()
            .iter()
            .map(|&output| program[output].shape.clone())
            .collect();
        match (self.backend.as_gpu(), &mut self.executor) {
            (None, executor) => *executor = Some(Executor::Cpu(Interpreter::new(program))),
            (Some(_), Some(Executor::Gpu(runner))) => {
                self.report.compiled_kernels += runner.reload(&program, outputs)? as u64
            }
            (Some(gpu), executor) => {
                let (runner, compiled) = Runner::new(gpu, &program, outputs)?;
                *executor = Some(Executor::Gpu(Box::new(runner)));
                self.report.compiled_kernels += compiled as u64;
            }
        }
        (self.input_shapes, self.output_shapes) = (input_shapes, output_shapes);
        self.report.traces += 1;
        Ok(())
    }

    fn check_shapes(&self, sinks: &[Sink<'_>]) -> Result<()> {
        for (index, (sink, expected)) in sinks.iter().zip(&self.output_shapes).enumerate() {
            if let Some(found) = sink.shape().filter(|found| found != expected) {
                return Err(Error::OutputShape {
                    index,
                    expected: expected.clone(),
                    found: found.to_vec(),
                });
            }
        }
        Ok(())
    }

    /// Returns an array for each [`Sink::New`].
    fn run(
        &mut self,
        sources: &[Source<'_>],
        mut sinks: Vec<Sink<'_>>,
        run_kind: RunKind<'_>,
    ) -> Result<Vec<HostArray>> {
        self.check_shapes(&sinks)?;
        let has_checks = sinks.len() < self.output_shapes.len();
        let (mut new, mode) = match self.executor.as_mut().expect("a run follows `prepare`") {
            Executor::Cpu(_) if !matches!(run_kind, RunKind::Launch) => {
                return Err(Error::NotOnGpu);
            }
            Executor::Cpu(interpreter) => {
                sinks.extend(has_checks.then_some(Sink::New));
                (run_on_cpu(interpreter, sources, &mut sinks)?, Mode::Cpu)
            }
            Executor::Gpu(runner) => runner.run(sources, &mut sinks, run_kind)?,
        };
        if let Some(code) = new.pop_if(|_| has_checks) {
            self.sites
                .decode(code.into_typed::<i64, Ix0>().into_scalar())?;
        }
        self.report.count(mode);
        Ok(new)
    }
}

fn run_on_cpu(
    interpreter: &Interpreter,
    sources: &[Source<'_>],
    sinks: &mut [Sink<'_>],
) -> Result<Vec<HostArray>> {
    let input = |source: &Source<'_>| match source {
        Source::Host(array) => {
            ensure_room(array.kind(), array.extents()).map_err(too_large)?;
            Ok(array.to_host())
        }
        Source::Device(Resident {
            storage: Storage::Cpu(array),
            ..
        }) => Ok(array.clone()),
        Source::Device(_) => Err(Error::WrongBackend),
    };
    let inputs = sources.iter().map(input).collect::<Result<Vec<_>>>()?;
    if sinks.iter().any(|sink| {
        matches!(
            sink,
            Sink::Device(Resident {
                storage: Storage::Gpu(..),
                ..
            })
        )
    }) {
        return Err(Error::WrongBackend);
    }
    let mut new = Vec::new();
    for (sink, output) in sinks
        .iter_mut()
        .zip(interpreter.run(inputs.into_iter()).map_err(too_large)?)
    {
        match sink {
            Sink::New => new.push(output),
            Sink::Host(array) => array.receive(output),
            Sink::Device(array) => array.storage = Storage::Cpu(output),
        }
    }
    Ok(new)
}
