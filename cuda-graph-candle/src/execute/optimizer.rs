//! Gives the planner its kernels, its workspace and cuBLAS, and keeps count of what it does.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::device::gpu::Gpu;
use crate::device::kernels::Kernels;
use crate::intercept::catalog::Catalog;
use crate::intercept::neighbours::while_compiling;
use crate::intercept::piece::{Piece, nodes_of};
use crate::intercept::stop::Stop;
use crate::optimize::{Fitted, Footprint, Planner, Rewritten, Usage};
use crate::sync::lock;
use crate::trace::Op;
use crate::{LeftAlone, Optimization};

pub(super) struct Optimizer {
    gpu: Arc<Gpu>,
    catalog: Arc<Mutex<Catalog>>,
    /// The error says why nothing can be compiled.
    tools: Result<(Planner, Kernels), String>,
    pub(super) report: Optimization,
    /// Whether the report is of an earlier step. It stays while a graph only replays.
    is_stale: bool,
}

/// The ops to run for a piece.
pub(super) struct Optimized {
    pub(super) ops: Vec<Op>,
    /// The piece's `captured_from`, as an index into the new ops.
    pub(super) captured_from: Option<usize>,
    pub(super) footprints: Vec<Footprint>,
}

impl Optimizer {
    pub(super) fn new(gpu: &Arc<Gpu>, catalog: &Arc<Mutex<Catalog>>) -> Self {
        let with_planner = |kernels: Kernels| (Planner::new(kernels.gpu), kernels);
        Self {
            gpu: gpu.clone(),
            catalog: catalog.clone(),
            tools: Kernels::new(gpu.context()).map(with_planner),
            report: Optimization::default(),
            is_stale: false,
        }
    }

    pub(super) fn start_step(&mut self) {
        self.is_stale = true;
        self.tools
            .iter_mut()
            .for_each(|(planner, _)| planner.start_step());
    }

    /// Drops its plans and kernels, and forgets a failure.
    pub(super) fn clear(&mut self) {
        self.tools = Self::new(&self.gpu, &self.catalog).tools;
    }

    /// `ops` are the piece's, which gains the workspace's chunk. With `None` the ops have to run as
    /// they are.
    pub(super) fn optimize(
        &mut self,
        ops: &[Op],
        piece: &mut Piece,
        usage: Usage<'_>,
    ) -> Option<Optimized> {
        if std::mem::take(&mut self.is_stale) {
            (self.report.ops, self.report.kernels, self.report.failure) = (0, 0, None);
            self.report.left_alone.clear();
        }
        let (own, captured) = ops.split_at(piece.captured_from.unwrap_or(ops.len()));
        let fitted = match piece.stop {
            // Such a piece is unlikely to come again, so it is not worth a plan.
            Some(stop) => Err(stop.reason().into()),
            None => self.fit(own, ops, usage),
        };
        let rewritten = fitted
            .and_then(|fitted| Ok((self.rewrite(&fitted, own, piece, usage.movable())?, fitted)));
        self.report.ops += count(ops);
        match rewritten {
            Ok((mut new, fitted)) => {
                let captured_from = piece.captured_from.map(|_| new.len());
                new.extend_from_slice(captured);
                self.report.kernels += count(&new);
                fitted
                    .left_alone()
                    .for_each(|(op, reason)| self.note_left_alone(&own[op], reason));
                for op in captured.iter().filter(|op| matches!(op, Op::Foreign(_))) {
                    self.note_left_alone(
                        op,
                        "from a fork or a use of a graph's buffer on, work is captured whole",
                    );
                }
                Some(Optimized {
                    ops: new,
                    captured_from,
                    footprints: fitted.footprints,
                })
            }
            Err(failure) => {
                self.report.kernels += count(ops);
                self.report.failure = Some(failure);
                None
            }
        }
    }

    /// Only the `own` of the `waiting` ops are to be optimised.
    fn fit(&mut self, own: &[Op], waiting: &[Op], usage: Usage<'_>) -> Result<Fitted, String> {
        let (planner, kernels) = self.tools.as_mut().map_err(|failure| failure.clone())?;
        let (start, plans, compiled) = (Instant::now(), planner.plans(), kernels.compiled);
        let fitted = planner.fit(own, usage, &mut |sources| {
            while_compiling(waiting, || kernels.load(sources))
        });
        if planner.plans() > plans {
            self.report.plans += planner.plans() - plans;
            self.report.compiled += kernels.compiled - compiled;
            self.report.compile_time += start.elapsed();
        }
        fitted
    }

    fn rewrite(
        &self,
        fitted: &Fitted,
        ops: &[Op],
        piece: &mut Piece,
        movable: &[Range<u64>],
    ) -> Result<Vec<Op>, String> {
        let workspace = match fitted.workspace_bytes() {
            0 => 0,
            bytes => piece
                .borrow_workspace(bytes)
                .map_err(|shortage| Stop::from(shortage).reason())?,
        };
        let start_early = self
            .tools
            .as_ref()
            .is_ok_and(|(_, kernels)| kernels.await_predecessors());
        let Rewritten { mut ops, siblings } = fitted.rewrite(ops, workspace, start_early);
        let are_plain = lock(&self.catalog).expand_all(&mut ops, &self.gpu);
        if !are_plain.map_err(|error| error.to_string())? {
            return Err("cuBLAS makes more than plain kernels of a product".into());
        }
        for places in siblings.into_iter().filter(|places| places.len() > 1) {
            self.put_side_by_side(&mut ops[places], movable);
        }
        Ok(ops)
    }

    /// Only if each product is one kernel that needs no workspace and will not be chosen again.
    fn put_side_by_side(&self, products: &mut [Op], movable: &[Range<u64>]) {
        let kernel_of = |(place, product): (usize, &Op)| {
            let [only @ Op::Kernel(kernel)] = nodes_of(product) else {
                return None;
            };
            let mut is_tied = false;
            only.visit_words(&mut |word| is_tied |= self.gpu.blas.workspace_range.contains(&word));
            product.visit_words(&mut |word| {
                is_tied |= movable.iter().any(|range| range.contains(&word))
            });
            let mut kernel = kernel.clone();
            kernel.attributes.is_beside = place > 0;
            (!is_tied).then_some(Op::Kernel(kernel))
        };
        if let Some(kernels) = products
            .iter()
            .enumerate()
            .map(kernel_of)
            .collect::<Option<Vec<_>>>()
        {
            products.clone_from_slice(&kernels);
        }
    }

    fn note_left_alone(&mut self, op: &Op, reason: &'static str) {
        let reason = match op {
            Op::Upload { .. } => "only an upload of up to 256 bytes into a new tensor is fused",
            _ => reason,
        };
        let (all, name) = (&mut self.report.left_alone, op.label());
        match all
            .iter_mut()
            .find(|known| known.name == name && known.reason == reason)
        {
            Some(known) => known.count += 1,
            None => all.push(LeftAlone {
                name: name.into(),
                reason,
                count: 1,
            }),
        }
    }
}

/// Small uploads share one kernel, and so do not count.
fn count(ops: &[Op]) -> usize {
    let counts = |op: &&Op| op.is_work() && !matches!(op, Op::Upload { is_fresh: true, .. });
    ops.iter().filter(counts).count()
}
