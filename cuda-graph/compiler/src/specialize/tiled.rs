//! Decides which `f32` products are too small for cuBLAS, and cuts them into one tile for each block.
//!
//! cuBLAS fills the GPU with such a product by splitting its sums, which takes a second kernel, and
//! what follows takes a third. Here the warps of one block share the sums.

use super::graph::Graph;
use super::{Problem, div_ceil};
use crate::element::Kind;
use crate::emit::THREADS;
use crate::program::Value;
use crate::size::Size;

const WARPS: i64 = THREADS as i64 / 32;
/// How many terms of each sum a warp takes at a time.
const STEP: i64 = 16;
/// The sums that a lane can keep in registers.
const MAX_SUMS: i64 = 72;

// Times are in cycles of a multiprocessor, as measured on Hopper.
const BYTES_PER_CYCLE: i64 = 24;
const LATENCY: i64 = 1200;
const BLOCK_START: i64 = 4000;
const LIBRARY_START: i64 = 13_000;
const LIBRARY_TERMS_PER_CYCLE: i64 = 88;

#[derive(Debug)]
pub(super) struct Tiled {
    pub(super) dot: Value,
    /// The rows of the whole batch, which has one matrix of weights.
    pub(super) rows: Size,
    pub(super) inputs: i64,
    pub(super) outputs: i64,
    pub(super) tile: Tile,
    /// How many tiles there are down and across.
    pub(super) grid: [i64; 2],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tile {
    /// The number of rows in which a warp's lanes are arranged.
    pub(super) lanes_down: i64,
    /// The rows and columns of one lane.
    pub(super) share: [i64; 2],
}

impl Tile {
    pub(super) fn size(self) -> [i64; 2] {
        [
            self.lanes_down * self.share[0],
            32 / self.lanes_down * self.share[1],
        ]
    }

    fn grid(self, rows: i64, columns: i64) -> [i64; 2] {
        let [height, width] = self.size();
        [div_ceil(rows, height), div_ceil(columns, width)]
    }

    /// The time of a block is that of its busiest unit: the arithmetic, shared memory or the L2 cache.
    fn cycles(self, inputs: i64) -> i64 {
        let ([down, across], [height, width]) = (self.share, self.size());
        let (reads, lines) = (4 * (down + across), height + width);
        let step = ((STEP * down * across + reads + lines / 2) / 4)
            .max(2 * reads + 3 * lines / 2)
            .max(lines * STEP * 4 / BYTES_PER_CYCLE);
        // The units overlap only in part.
        let round = (WARPS * step * 7 / 5).max(LATENCY);
        let rounds = div_ceil(inputs, STEP * WARPS);
        BLOCK_START + rounds * round + height * width / 2
    }

    pub(super) fn shared_bytes(self) -> i64 {
        let [height, width] = self.size();
        4 * WARPS * ((height + width) * STEP).max(height * (width + 1))
    }
}

impl Tiled {
    pub(super) fn find(graph: &Graph<'_>, dot: Value, problem: &Problem<'_>) -> Option<Self> {
        let [batch, rows, inputs, outputs] = graph.product(dot);
        let (_, _, strides) = graph.factor(graph.operands(dot)[1]);
        let (rows, inputs, outputs) = (batch * rows, inputs.known()?, outputs.known()?);
        let is_suitable = graph.program[dot].kind == Kind::F32
            && (*batch == 1 || strides[0] == 0)
            && strides[1] == 1
            && inputs % 4 == 0;
        if !is_suitable {
            return None;
        }
        let multiprocessors = problem.gpu.multiprocessors;
        let cycles = |tile: &Tile, rows| {
            let [down, across] = tile.grid(rows, outputs);
            div_ceil(down * across, multiprocessors).saturating_mul(tile.cycles(inputs))
        };
        let shares = (1..=9).flat_map(|down| (1..=9).map(move |across| [down, across]));
        let tiles = shares
            .flat_map(|share| [4, 8].map(|lanes_down| Tile { lanes_down, share }))
            .filter(|tile| {
                tile.share[0] * tile.share[1] <= MAX_SUMS
                    && tile.shared_bytes() <= problem.gpu.shared_bytes
            });
        let best = |rows| tiles.clone().min_by_key(|tile| cycles(tile, rows));

        let now = graph.estimate(&rows);
        let library = LIBRARY_START
            + (now * outputs).saturating_mul(inputs) / (LIBRARY_TERMS_PER_CYCLE * multiprocessors);
        if cycles(&best(now)?, now) > library {
            return None;
        }
        let max_rows = graph.assumptions.bound(&rows, 16);
        let tile = best(max_rows)?;
        Some(Self {
            dot,
            rows,
            inputs,
            outputs,
            tile,
            grid: tile.grid(max_rows, outputs),
        })
    }
}
