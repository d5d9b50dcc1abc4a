//! Decides which products have so few rows that reading the weights is all that counts.

use super::graph::Graph;
use super::{Problem, VECTOR_BYTES, div_ceil};
use crate::element::Kind;
use crate::program::{Op, Value};
use crate::size::Size;

/// The CUDA building blocks of such a product, for handwritten kernels too. It follows
/// [`ELEMENTS`](crate::emit::ELEMENTS).
pub const TEMPLATE: &str = include_str!("few_rows.cu");

/// A block takes this many rows of the input, and this many of the weights at a time.
pub const TILE: [usize; 2] = [8, 16];
const WARPS: std::ops::RangeInclusive<usize> = 4..=16;
const MAX_DEPTH: usize = 8;
/// The grid is sized to ask for this many of a warp's steps, of 1 KiB each, on each multiprocessor.
const LOADS_IN_FLIGHT: usize = 128;

const MAX_ROWS: i64 = 64;
/// Each group of rows reads the weights again. Beyond so many bytes in all, cuBLAS is faster.
const MAX_REREAD_BYTES: i64 = 96 << 20;
/// Without tensor cores, tiles are faster much sooner.
const MAX_REREAD_F32_BYTES: i64 = 16 << 20;

/// How a block shares out a row of the weights.
#[derive(Clone, Copy, Debug)]
pub struct Sharing {
    pub warps: usize,
    /// How many vectors of a row a lane holds at once.
    pub depth: usize,
}

impl Sharing {
    pub fn new(row_bytes: usize) -> Self {
        Self::with_max_warps(row_bytes, *WARPS.end())
    }

    fn with_max_warps(row_bytes: usize, max_warps: usize) -> Self {
        // A warp reads four vectors of a row at each step.
        let steps = row_bytes.div_ceil(4 * VECTOR_BYTES);
        let rounds = steps.div_ceil(max_warps * MAX_DEPTH);
        let depth = steps.div_ceil(rounds * max_warps);
        Self {
            warps: steps.div_ceil(rounds * depth).max(*WARPS.start()),
            depth,
        }
    }

    pub fn max_blocks(self, multiprocessors: usize) -> usize {
        multiprocessors * (LOADS_IN_FLIGHT / (self.warps * self.depth)).max(1)
    }

    /// The fewest blocks that cover `tiles` in as few rounds as the largest grid would.
    fn blocks(self, tiles: usize, multiprocessors: usize) -> usize {
        tiles.div_ceil(tiles.div_ceil(self.max_blocks(multiprocessors)))
    }
}

#[derive(Debug)]
pub(super) struct FewRows {
    pub(super) dot: Value,
    /// The rows of the whole batch, which has one matrix of weights.
    pub(super) rows: Size,
    pub(super) inputs: i64,
    pub(super) outputs: i64,
    /// The distance between rows of the weights.
    pub(super) pitch: i64,
    pub(super) sharing: Sharing,
    /// The groups of rows, and the blocks for each.
    pub(super) groups: i64,
    pub(super) blocks: i64,
}

impl FewRows {
    pub(super) fn find(graph: &Graph<'_>, dot: Value, problem: &Problem<'_>) -> Option<Self> {
        let (kind, [batch, rows, inputs, outputs]) = (graph.program[dot].kind, graph.product(dot));
        let (weights, offset, strides) = graph.factor(graph.operands(dot)[1]);
        let (inputs, outputs, pitch) = (inputs.known()?, outputs.known()?, strides[2].known()?);
        let alignment = match (&graph.program[weights].op, graph.output(weights)) {
            (&Op::Input(number), _) => problem.input_alignments[number],
            (_, Some(number)) => problem.outputs[number].alignment,
            _ => VECTOR_BYTES,
        };
        let per_vector = (VECTOR_BYTES / kind.bytes()) as i64;
        let is_suitable = (kind.is_half() || kind == Kind::F32)
            && (*batch == 1 || strides[0] == 0)
            && strides[1] == 1
            && alignment >= VECTOR_BYTES
            && [inputs, pitch, offset.factor()]
                .iter()
                .all(|number| number % per_vector == 0);
        let (rows, [group, tile]) = (batch * rows, TILE.map(|size| size as i64));
        if !is_suitable || !graph.assumptions.at_most(&rows, MAX_ROWS) {
            return None;
        }
        let groups = div_ceil(graph.assumptions.bound(&rows, group), group);
        let row_bytes = inputs * kind.bytes() as i64;
        let max_bytes = if kind.is_half() {
            MAX_REREAD_BYTES
        } else {
            MAX_REREAD_F32_BYTES
        };
        if groups > 1 && groups * outputs * row_bytes > max_bytes {
            return None;
        }

        let (tiles, multiprocessors) = (div_ceil(outputs, tile), problem.gpu.multiprocessors);
        // Each warp's sums have to be joined, so if there is enough work to fill the GPU, a block
        // gets fewer warps that each do more.
        let max_warps = match groups {
            1 => *WARPS.end(),
            _ => ((multiprocessors * 12 / (groups * tiles)) as usize)
                .clamp(*WARPS.start(), *WARPS.end()),
        };
        let sharing = Sharing::with_max_warps(row_bytes as usize, max_warps);
        let share = (multiprocessors / groups).max(1);
        Some(Self {
            dot,
            rows,
            inputs,
            outputs,
            pitch,
            sharing,
            groups,
            blocks: sharing.blocks(tiles as usize, share as usize) as i64,
        })
    }
}
