//! Puts the kernels in order, lets independent ones share a launch, and lays out the workspace.

use std::collections::HashMap;
use std::mem::discriminant;

use super::anchors::{Frame, Kernel};
use super::graph::Graph;
use super::stores::Stores;
use crate::emit::THREADS;
use crate::plan::{ALIGNMENT, memory};
use crate::program::Value;

/// Keeps a launch's arguments below the limit of 4 KiB, and its code quick to compile.
const MAX_TOGETHER: usize = 8;
const MAX_SIZE_TOGETHER: usize = 256;
/// How many steps a kernel may move up. Its results take memory for that much longer.
const REACH: usize = 4;

impl Kernel {
    pub(super) fn threads(&self) -> usize {
        match &self.frame {
            Frame::FewRows(product) => product.sharing.warps * 32,
            _ => THREADS,
        }
    }

    /// Kernels in one launch all get the registers and the shared memory of the most demanding.
    fn goes_with(&self, other: &Self) -> bool {
        discriminant(&self.frame) == discriminant(&other.frame) && self.threads() == other.threads()
    }
}

/// The steps, each of kernels that are alike and do not depend on each other.
pub(super) fn steps(stores: &Stores) -> Vec<Vec<usize>> {
    let kernels = &stores.anchors.kernels;
    let mut order =
        Vec::from_iter((0..kernels.len()).filter(|&kernel| !kernels[kernel].stores.is_empty()));
    order.sort_by_key(|&kernel| kernels[kernel].position);
    let (mut steps, mut earliest) = (Vec::<Vec<usize>>::new(), vec![0; kernels.len()]);
    for number in order {
        let kernel = &kernels[number];
        let has_room = |&step: &usize| {
            let size: usize = steps[step].iter().map(|&other| kernels[other].size).sum();
            steps[step].len() < MAX_TOGETHER
                && size + kernel.size <= MAX_SIZE_TOGETHER
                && kernel.goes_with(&kernels[steps[step][0]])
        };
        let mut reachable = earliest[number].max(steps.len().saturating_sub(REACH))..steps.len();
        let step = reachable.rfind(has_room).unwrap_or_else(|| {
            steps.push(Vec::new());
            steps.len() - 1
        });
        steps[step].push(number);
        for &reader in kernel
            .stores
            .iter()
            .flat_map(|(value, _)| &stores.readers[value.0])
        {
            earliest[reader] = earliest[reader].max(step + 1);
        }
    }
    steps
}

/// The offset of each stored value that is no output, and the size of the workspace.
pub(super) fn lay_out(
    graph: &Graph<'_>,
    stores: &Stores,
    steps: &[Vec<usize>],
) -> (HashMap<Value, usize>, usize) {
    let mut step_of = vec![0; stores.anchors.kernels.len()];
    for (step, kernels) in steps.iter().enumerate() {
        kernels.iter().for_each(|&kernel| step_of[kernel] = step);
    }
    let want = |value: Value| {
        let born = step_of[stores.writers[value.0].filter(|_| graph.output(value).is_none())?];
        let last =
            (stores.readers[value.0].iter()).fold(born, |last, &reader| last.max(step_of[reader]));
        let count = graph.assumptions.bound(graph.count(value), 1 << 16) as usize;
        let bytes = (count * graph.program[value].kind.bytes()).next_multiple_of(ALIGNMENT);
        Some((value, (born..last + 1, bytes)))
    };
    let (values, wanted): (Vec<_>, Vec<_>) = graph.program.values().filter_map(want).unzip();
    let placed = memory::place(&wanted);
    let offsets = placed.iter().map(|bytes| bytes.start);
    (
        values.into_iter().zip(offsets).collect(),
        memory::extent(&placed),
    )
}
