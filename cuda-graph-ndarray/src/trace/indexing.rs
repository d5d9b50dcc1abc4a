//! Reading and writing at indices that are themselves traced.

use cuda_graph_compiler::program::{Op, Value};
use ndarray::{Axis, Dimension, Ix0, Ix1};

use super::builder::{Builder, Built};
use super::checks::Site;
use super::{Operand, Term, Traced, TracedRef, shape};
use crate::element::{Element, Integer, Number};

impl<T: Element, D: Dimension> TracedRef<T, D> {
    /// The parts at `indices` along `axis`, in that order. To gather from a mask, cast it to `u8`.
    ///
    /// An index that is negative or too large makes the run return [`Error::Run`](crate::Error::Run).
    ///
    /// ```
    /// use cuda_graph_ndarray::{Backend, Pipeline, Traced};
    /// use ndarray::{Axis, Ix1, array};
    ///
    /// let mut look_up = Pipeline::new(&Backend::best(), |_, (x, at): (Traced<f32, Ix1>, Traced<u32, Ix1>)| {
    ///     x.select(Axis(0), &at)
    /// });
    /// assert_eq!(look_up.run((array![0.5, 1.5], array![1, 1, 0]))?, array![1.5, 1.5, 0.5]);
    /// assert!(look_up.run((array![0.5, 1.5], array![1, 2, 0])).is_err());
    /// # Ok::<(), cuda_graph_ndarray::Error>(())
    /// ```
    #[doc(alias = "gather", alias = "take")]
    #[track_caller]
    pub fn select<I: Integer>(&self, axis: Axis, indices: &Traced<I, Ix1>) -> Traced<T, D> {
        let (terms, site) = (
            [Term::Array(&self.handle), indices.term()],
            Site::here("select"),
        );
        self.handle
            .tracer
            .record("select", &terms, |builder, values| {
                builder.gather(site, values[0], values[1], axis.index())
            })
    }
}

impl<T: Element, D: Dimension> Traced<T, D> {
    /// [`index_axis`](Self::index_axis) at a traced index, such as a loop's counter.
    ///
    /// An index that is negative or too large makes the run return [`Error::Run`](crate::Error::Run).
    #[doc(alias = "dynamic_slice")]
    #[track_caller]
    pub fn index_axis_at<I: Integer>(
        &self,
        axis: Axis,
        index: &Traced<I, Ix0>,
    ) -> Traced<T, D::Smaller> {
        let site = Site::here("index_axis_at");
        self.combine("index_axis_at", index.term(), |builder, source, index| {
            builder.gather(site, source, index, axis.index())
        })
    }

    /// Replaces the part that [`index_axis_at`](Self::index_axis_at) would read with `values`,
    /// broadcast to its shape.
    ///
    /// A loop writes only that part if its pass assigns once, and before that reads the array
    /// only by `index_axis_at`. Any other loop may copy the array on each pass.
    #[doc(alias = "dynamic_update_slice")]
    #[track_caller]
    pub fn assign_at<I: Integer>(
        &mut self,
        axis: Axis,
        index: &Traced<I, Ix0>,
        values: impl Operand<T>,
    ) {
        let (terms, site) = (
            [self.term(), index.term(), values.as_term()],
            Site::here("assign_at"),
        );
        *self = self
            .handle
            .tracer
            .record("assign_at", &terms, |builder, values| {
                let (axis, mut part) = (axis.index(), self.shape().to_vec());
                shape::check_axis(&part, axis)?;
                builder.check_indices(site, values[1], part.remove(axis))?;
                let patch = builder.broadcast(values[2], &part)?;
                builder.put(values[0], patch, values[1], axis)
            });
    }
}

impl<T: Number, D: Dimension> Traced<T, D> {
    /// Adds part `k` of `values` to part `indices[k]` along `axis`, for each `k`. `values` is
    /// broadcast to the shape that [`select`](TracedRef::select) would give.
    ///
    /// Indices may repeat, and the result still has the same bits on every run. One that is
    /// negative or too large makes the run return [`Error::Run`](crate::Error::Run).
    #[doc(alias = "index_add", alias = "bincount", alias = "segment_sum")]
    #[track_caller]
    pub fn scatter_add<I: Integer>(
        &mut self,
        axis: Axis,
        indices: &Traced<I, Ix1>,
        values: impl Operand<T>,
    ) {
        let (terms, site) = (
            [self.term(), indices.term(), values.as_term()],
            Site::here("scatter_add"),
        );
        *self = self
            .handle
            .tracer
            .record("scatter_add", &terms, |builder, values| {
                let (axis, mut parts) = (axis.index(), self.shape().to_vec());
                shape::check_axis(&parts, axis)?;
                builder.check_indices(site, values[1], parts[axis])?;
                parts[axis] = indices.len();
                let (base, indices, updates) =
                    (values[0], values[1], builder.broadcast(values[2], &parts)?);
                Ok(builder.push(
                    Op::ScatterAdd {
                        base,
                        indices,
                        updates,
                        axis,
                    },
                    T::KIND,
                    self.shape().to_vec(),
                ))
            });
    }
}

impl Builder {
    fn gather(&mut self, site: Site, source: Value, indices: Value, axis: usize) -> Built {
        let (kind, mut shape) = (self.kind(source), self.shape(source));
        shape::check_axis(&shape, axis)?;
        let len = shape[axis];
        self.check_indices(site, indices, len)?;
        shape.splice(axis..=axis, self.shape(indices));
        match len {
            0 => self.zeros(kind, &shape),
            _ => self.push_checked(
                Op::Gather {
                    source,
                    indices,
                    axis,
                },
                kind,
                shape,
            ),
        }
    }

    /// `patch` has the shape of `base` without `axis`.
    pub(super) fn put(
        &mut self,
        base: Value,
        mut patch: Value,
        index: Value,
        axis: usize,
    ) -> Built {
        if self.program[patch].is_scalar() {
            patch = self.broadcast(patch, &[1])?;
        }
        let base = self.copy(base);
        Ok(self.push(
            Op::Put {
                base,
                patch,
                index,
                axis,
            },
            self.kind(base),
            self.shape(base),
        ))
    }
}
