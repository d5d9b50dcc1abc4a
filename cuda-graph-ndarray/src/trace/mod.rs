//! Runs a user's closure on symbolic arrays and records it as a [`Program`].
//!
//! Operators cannot return `Result`, so an operation that fails notes its error in the trace and
//! returns a placeholder. The first error noted is the result of the trace.

mod array;
mod builder;
mod checks;
mod control;
mod elementwise;
mod indexing;
mod operators;
mod random;
mod reduce;
mod shape;
mod views;

use std::cell::RefCell;
use std::fmt;
use std::panic::Location;
use std::rc::Rc;

use cuda_graph_compiler::element::{Kind, Scalar};
use cuda_graph_compiler::host::ensure_room;
use cuda_graph_compiler::program::{BlockId, Op, Program, Value};
use ndarray::{ArrayRef, Axis, Dimension, IntoDimension, Ix0, Ix1};

pub use self::array::{Operand, Traced, TracedRef};
use self::builder::{Builder, Built};
pub(crate) use self::checks::Sites;
pub(crate) use self::shape::checked_len;
pub use self::views::SliceMut;
use crate::element::{Element, Number};
use crate::error::{Error, Problem, Result};
use crate::signature::Arrays;

/// Creates arrays and control flow inside a pipeline's closure.
pub struct Tracer(Rc<RefCell<Recording>>);

struct Recording {
    builder: Builder,
    error: Option<Error>,
}

/// A traced array without its static type.
pub(crate) struct Handle {
    tracer: Tracer,
    value: Value,
}

/// An operand without its static type.
#[derive(Clone, Copy)]
pub(crate) enum Term<'a> {
    Array(&'a Handle),
    Literal(Scalar),
}

/// Traces `function` for inputs of these shapes. If it has checks for the run to make, they are
/// added to `sites`, and the program has one more output: the code of the first to fail.
#[track_caller]
pub(crate) fn trace<I: Arrays, O: Arrays>(
    function: &dyn Fn(&Tracer, I) -> O,
    shapes: &[Vec<usize>],
    sites: &mut Sites,
) -> Result<Program> {
    let tracer = Tracer(Rc::new(RefCell::new(Recording {
        builder: Builder::new(sites.clone()),
        error: None,
    })));
    let mut inputs = Vec::new();
    for (index, (kind, shape)) in I::kinds().into_iter().zip(shapes).enumerate() {
        if let Err(problem) = checked_len(shape) {
            return Err(Error::Trace {
                operation: "input",
                shapes: vec![shape.clone()],
                problem,
                location: Location::caller(),
            });
        }
        inputs.push(tracer.build(|builder| builder.push(Op::Input(index), kind, shape.clone())));
    }
    let outputs = function(&tracer, tracer.arrays(&inputs));
    let outputs = tracer.values("output", &outputs);

    let mut recording = tracer.0.borrow_mut();
    if let Some(error) = recording.error.take() {
        return Err(error);
    }
    if let Some(failure) = recording.builder.close_block(&outputs).failure {
        recording.builder.add_result(BlockId::ROOT, failure);
    }
    sites.clone_from(&recording.builder.sites);
    // Cloned, since an array that the closure leaked still refers to the recording.
    Ok(Program {
        inputs,
        ..recording.builder.program.clone()
    })
}

impl Tracer {
    /// A zero-dimensional array. Its value is fixed in the trace; to vary it between runs, make it
    /// an input.
    #[track_caller]
    pub fn scalar<T: Element>(&self, value: T) -> Traced<T, Ix0> {
        self.record("scalar", &[Term::Literal(value.scalar())], |_, operands| {
            Ok(operands[0])
        })
    }

    /// An array of zeros, or of `false`.
    #[track_caller]
    pub fn zeros<T: Element, Sh: IntoDimension>(&self, shape: Sh) -> Traced<T, Sh::Dim> {
        let shape = shape.into_dimension();
        self.record("zeros", &[], |builder, _| {
            builder.zeros(T::KIND, shape.slice())
        })
    }

    /// Zeros with the shape and element type of `array`.
    #[track_caller]
    pub fn zeros_like<T: Element, D: Dimension>(&self, array: &Traced<T, D>) -> Traced<T, D> {
        self.record("zeros_like", &[array.term()], |builder, _| {
            builder.zeros(T::KIND, array.shape())
        })
    }

    /// A copy of a host array. It goes to the device once for each trace, not on each run.
    #[track_caller]
    pub fn constant<T: Element, D: Dimension>(&self, array: &ArrayRef<T, D>) -> Traced<T, D> {
        self.record("constant", &[], |builder, _| {
            checked_len(array.shape())?;
            ensure_room(T::KIND, array.shape()).map_err(|_| Problem::TooLarge)?;
            Ok(builder.push(
                Op::Constant(T::reader(array.view()).to_host()),
                T::KIND,
                array.shape().to_vec(),
            ))
        })
    }

    /// Joins arrays along an existing axis, like [`ndarray::concatenate()`].
    #[track_caller]
    pub fn concatenate<T: Element, D: Dimension>(
        &self,
        axis: Axis,
        arrays: &[Traced<T, D>],
    ) -> Traced<T, D> {
        let terms: Vec<_> = arrays.iter().map(Traced::term).collect();
        self.record("concatenate", &terms, |builder, parts| {
            builder.concatenate(axis.index(), parts)
        })
    }

    /// Joins arrays of one shape along a new axis, like [`ndarray::stack()`].
    #[track_caller]
    pub fn stack<T: Element, D: Dimension>(
        &self,
        axis: Axis,
        arrays: &[Traced<T, D>],
    ) -> Traced<T, D::Larger> {
        let terms: Vec<_> = arrays.iter().map(Traced::term).collect();
        self.record("stack", &terms, |builder, parts| {
            let parts = parts
                .iter()
                .map(|&part| builder.insert_axis(part, axis.index()));
            let parts = parts.collect::<Result<Vec<_>, _>>()?;
            builder.concatenate(axis.index(), &parts)
        })
    }

    /// The numbers from 0 up to but not including `len`, each converted as by `as`.
    #[doc(alias = "range", alias = "iota")]
    #[track_caller]
    pub fn arange<T: Number>(&self, len: usize) -> Traced<T, Ix1> {
        self.record("arange", &[], |builder, _| builder.iota(T::KIND, &[len]))
    }

    fn build<R>(&self, build: impl FnOnce(&mut Builder) -> R) -> R {
        build(&mut self.0.borrow_mut().builder)
    }

    fn handle(&self, value: Value) -> Handle {
        Handle {
            tracer: Self(Rc::clone(&self.0)),
            value,
        }
    }

    fn arrays<A: Arrays>(&self, values: &[Value]) -> A {
        A::from_handles(&mut values.iter().map(|&value| self.handle(value)))
    }

    /// Records one operation. `build` gets the values of `terms`, which are in this trace and in scope.
    #[track_caller]
    fn record<T: Element, D: Dimension>(
        &self,
        operation: &'static str,
        terms: &[Term<'_>],
        build: impl FnOnce(&mut Builder, &[Value]) -> Built,
    ) -> Traced<T, D> {
        let built = self
            .resolve(terms)
            .and_then(|values| self.build(|builder| build(builder, &values)));
        let value = match built {
            Ok(value) => value,
            Err(problem) => {
                self.fail(operation, terms, problem);
                let ndim =
                    D::NDIM.unwrap_or_else(|| terms.first().map_or(0, |term| term.shape().len()));
                self.placeholder(T::KIND, vec![1; ndim])
            }
        };
        Traced::new(self.handle(value))
    }

    /// The values of `arrays`, with a placeholder for each one that cannot be used here.
    #[track_caller]
    fn values(&self, operation: &'static str, arrays: &impl Arrays) -> Vec<Value> {
        self.values_at(Location::caller(), operation, arrays)
    }

    fn values_at(
        &self,
        location: &'static Location<'static>,
        operation: &'static str,
        arrays: &impl Arrays,
    ) -> Vec<Value> {
        let mut values = Vec::new();
        for handle in arrays.handles() {
            let terms = [Term::Array(handle)];
            values.push(match self.resolve(&terms) {
                Ok(resolved) => resolved[0],
                Err(problem) => {
                    self.fail_at(location, operation, &terms, problem);
                    self.placeholder(handle.kind(), handle.shape())
                }
            });
        }
        values
    }

    fn resolve(&self, terms: &[Term<'_>]) -> Result<Vec<Value>, Problem> {
        let builder = &mut self.0.borrow_mut().builder;
        let resolve = |term: &Term<'_>| match *term {
            Term::Literal(scalar) => Ok(builder.literal(scalar)),
            Term::Array(handle) if !Rc::ptr_eq(&handle.tracer.0, &self.0) => {
                Err(Problem::ForeignArray)
            }
            Term::Array(handle) if !builder.is_in_scope(handle.value) => Err(Problem::OutOfScope),
            Term::Array(handle) => Ok(handle.value),
        };
        terms.iter().map(resolve).collect()
    }

    #[track_caller]
    fn or_fail<R>(&self, operation: &'static str, built: Result<R, Problem>) -> Option<R> {
        let location = Location::caller();
        built
            .map_err(|problem| self.fail_at(location, operation, &[], problem))
            .ok()
    }

    #[track_caller]
    fn fail(&self, operation: &'static str, terms: &[Term<'_>], problem: Problem) {
        self.fail_at(Location::caller(), operation, terms, problem);
    }

    /// Notes the error in the trace of every operand, since any of them may be the running one.
    fn fail_at(
        &self,
        location: &'static Location<'static>,
        operation: &'static str,
        terms: &[Term<'_>],
        problem: Problem,
    ) {
        let shapes: Vec<_> = terms.iter().map(Term::shape).collect();
        let tracers = terms.iter().filter_map(|term| match term {
            Term::Array(handle) => Some(&handle.tracer),
            Term::Literal(_) => None,
        });
        for tracer in tracers.chain([self]) {
            let error = || Error::Trace {
                operation,
                shapes: shapes.clone(),
                problem: problem.clone(),
                location,
            };
            tracer.0.borrow_mut().error.get_or_insert_with(error);
        }
    }

    fn placeholder(&self, kind: Kind, shape: Vec<usize>) -> Value {
        self.build(|builder| builder.push(Op::State, kind, shape))
    }
}

impl fmt::Debug for Tracer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracer")
            .field("error", &self.0.borrow().error)
            .finish_non_exhaustive()
    }
}

impl Handle {
    fn kind(&self) -> Kind {
        self.tracer.build(|builder| builder.kind(self.value))
    }

    fn shape(&self) -> Vec<usize> {
        self.tracer.build(|builder| builder.shape(self.value))
    }
}

impl Term<'_> {
    fn shape(&self) -> Vec<usize> {
        match self {
            Self::Array(handle) => handle.shape(),
            Self::Literal(_) => Vec::new(),
        }
    }
}
