//! The fused kernel: one sweep over an array shape, its whole reductions, and then scalars.
//!
//! A thread loads all it needs of its own elements before it stores any, and the scalars' thread
//! does the same. Updates in place rely on that.

use super::expression::{Emitter, OWN, Position};
use super::kernel::{Parameters, reducer, type_name};
use super::{Argument, Dialect, Generated, MAX_BLOCKS, Memory, Pass, THREADS};
use crate::program::{Op, Program, Reduction, Value};
use crate::schedule::{Fused, Schedule};

/// The largest grid of a kernel that reduces. It does not depend on the GPU, so neither do results.
const REDUCING_BLOCKS: usize = 512;

/// Up to this many elements, a thread for each still leaves a GPU partly idle.
const SMALL_SWEEP: usize = 1 << 16;

/// A whole reduction within a sweep.
pub(super) struct Total {
    value: Value,
    source: Value,
    reduction: Reduction,
    reducer: String,
    variable: String,
}

pub(crate) fn fused(
    schedule: &Schedule<'_>,
    dialect: Dialect,
    memory: &mut dyn Memory,
    fused: &Fused,
    pass: Pass,
) -> Generated {
    if let Some(rows) = fused
        .rows
        .as_ref()
        .filter(|rows| !rows.reductions.is_empty())
    {
        return super::rows::rows(schedule, dialect, memory, (fused, rows), pass);
    }
    let program = schedule.program;
    let mut emitter = Emitter::new(Parameters::new(schedule, dialect, memory));
    let (mut arrays, mut totals, mut puts) = (Vec::new(), Vec::new(), Vec::new());
    for &value in &fused.sweep {
        match program[value].op {
            Op::Reduce {
                reduction, source, ..
            } => {
                let (reducer, variable) = (
                    reducer(reduction, program[value].kind),
                    format!("total{}", totals.len()),
                );
                totals.push(Total {
                    value,
                    source,
                    reduction,
                    reducer,
                    variable,
                });
            }
            Op::Put { patch, .. } => puts.push((value, patch)),
            _ => arrays.push(value),
        }
    }

    let (mut body, mut blocks) = (String::new(), 1);
    if let Some(domain) = arrays
        .first()
        .copied()
        .or(totals.first().map(|total| total.source))
        .or(puts.first().map(|&(_, patch)| patch))
    {
        let len = program[domain].len();
        let count = emitter.parameters.index(("count", 0, 0), len as i64);
        // A pass of a loop over a small array lasts as long as its slowest thread. The order of a
        // reduction must not depend on where it is.
        let may_spread = pass.skippable && totals.is_empty();
        let work = (&arrays[..], &totals[..], &puts[..]);
        let (text, lanes) = sweep(&mut emitter, program, &count, work, may_spread);
        let lanes = if may_spread && len <= SMALL_SWEEP {
            1
        } else {
            lanes
        };
        let tiles = len.div_ceil(lanes * THREADS).max(1);
        let limit = if totals.is_empty() {
            MAX_BLOCKS
        } else {
            REDUCING_BLOCKS
        };
        // Every block gets the same number of tiles, give or take one.
        blocks = tiles.div_ceil(tiles.div_ceil(limit));
        body = text + &finish_totals(&mut emitter.parameters, &count, &totals, blocks);
    }
    if !totals.is_empty() || !fused.scalars.is_empty() {
        let leader = if totals.is_empty() {
            "blockIdx.x == 0 && threadIdx.x == 0"
        } else {
            "threadIdx.x == 0"
        };
        body += &format!(
            "if ({leader}) {{\n{}}}\n",
            scalars(&mut emitter, &totals, &fused.scalars, pass)
        );
    }
    let stem = match (fused.sweep.is_empty(), totals.is_empty()) {
        (true, _) => "scalars",
        (false, true) => "map",
        (false, false) => "reduce",
    };
    emitter.parameters.finish(stem, pass, &body, (blocks, 1))
}

/// The loop over the elements, and how many adjacent ones a thread takes at a time. If it `may_spread`,
/// a grid that has a thread for each element takes them one by one.
fn sweep(
    emitter: &mut Emitter<'_>,
    program: &Program,
    count: &str,
    (arrays, totals, puts): (&[Value], &[Total], &[(Value, Value)]),
    may_spread: bool,
) -> (String, usize) {
    let (mut before, compute) = emitter.repeatedly(arrays, |emitter| {
        for (index, &array) in arrays.iter().enumerate() {
            let element = emitter.element(array, &Position::own());
            emitter.line(format!("result{index}.lane[lane] = {element};"));
        }
        for Total {
            source,
            reduction,
            reducer,
            variable,
            ..
        } in totals
        {
            let element = emitter.element(*source, &Position::own());
            emitter.parameters.mention(reduction);
            emitter.line(format!(
                "if (lane < left) {variable} = {reducer}::join({variable}, {element});"
            ));
        }
        for &(put, _) in puts {
            emitter.put(put, "lane < left");
        }
    });
    for Total {
        reducer, variable, ..
    } in totals
    {
        before += &format!("auto {variable} = {reducer}::identity();\n");
    }

    let packs = std::mem::take(&mut emitter.packs);
    let widest = packs
        .iter()
        .chain(arrays)
        .map(|&value| program[value].kind.bytes())
        .max();
    let lanes = 16 / widest.unwrap_or(4).max(4);
    let (mut declarations, mut pointers) = (String::new(), Vec::new());
    let mut transfer =
        |verb: &str, stem: &str, values: &[Value], pointer: &mut dyn FnMut(Value) -> String| {
            let (mut whole, mut by_lane) = (String::new(), String::new());
            for (index, &value) in values.iter().enumerate() {
                let pointer = pointer(value);
                declarations += &format!(
                    "Pack<{}, LANES> {stem}{index};\n",
                    type_name(program[value].kind)
                );
                whole += &format!("{verb}_whole({stem}{index}, {pointer} + base);\n");
                by_lane += &format!("{verb}_lanes({stem}{index}, {pointer} + base, left);\n");
                pointers.push(pointer);
            }
            if values.is_empty() {
                whole
            } else {
                format!("if (whole) {{\n{whole}}} else {{\n{by_lane}}}\n")
            }
        };
    let loads = transfer("load", "pack", &packs, &mut |value| {
        emitter.parameters.input(value)
    });
    let stores = transfer("store", "result", arrays, &mut |value| {
        emitter.parameters.output(value)
    });
    let pointers = pointers.join(", ");

    let with_lanes = |lanes: usize| {
        format!(
            "{{\nconstexpr int LANES = {lanes};\n\
             const index_t stride = index_t(gridDim.x) * THREADS * LANES;\n\
             #pragma unroll 1\n\
             for (index_t base = (index_t(blockIdx.x) * THREADS + threadIdx.x) * LANES; base < {count}; base += stride) {{\n\
             const index_t left = {count} - base;\n\
             const bool whole = aligned && left >= LANES;\n\
             {declarations}{loads}\
             #pragma unroll\n\
             for (int lane = 0; lane < LANES; ++lane) {{\n\
             const index_t {OWN} = base + (lane < left ? lane : left - 1);\n\
             {compute}}}\n\
             {stores}}}\n}}\n"
        )
    };
    let mut text = format!("{before}const bool aligned = all_aligned({pointers});\n");
    // Both are in one kernel, so that a new shape needs no compile.
    if may_spread {
        text += &format!(
            "if (index_t(gridDim.x) * THREADS >= {count}) {}else ",
            with_lanes(1)
        );
    }
    text += &with_lanes(lanes);
    (text, lanes)
}

/// Leaves only the last block running, with the results in its thread 0.
fn finish_totals(
    parameters: &mut Parameters<'_>,
    count: &str,
    totals: &[Total],
    blocks: usize,
) -> String {
    if totals.is_empty() {
        return String::new();
    }
    let (mut publish, mut join) = (String::new(), String::new());
    for Total {
        value,
        reducer,
        variable,
        ..
    } in totals
    {
        let partials = parameters.partials(*value, blocks);
        publish += &format!("publish_partial<{reducer}>({partials}, {variable});\n");
        join += &format!("{variable} = join_partials<{reducer}>({partials}, {count});\n");
    }
    format!(
        "{publish}if (!arrives_last({}, gridDim.x)) return;\n{join}",
        parameters.tickets()
    )
}

pub(super) fn scalars(
    emitter: &mut Emitter<'_>,
    totals: &[Total],
    scalars: &[Value],
    pass: Pass,
) -> String {
    emitter.once(scalars, |emitter| {
        for total in totals {
            emitter.provide(total.value, total.variable.clone());
        }
        let stored = totals
            .iter()
            .map(|total| total.value)
            .chain(scalars.iter().copied());
        let elements: Vec<_> = stored
            .map(|value| (value, emitter.element(value, &Position::SCALAR)))
            .collect();
        for (value, element) in elements {
            let output = emitter.parameters.output(value);
            emitter.line(format!("*{output} = {element};"));
            if pass.again == Some(value) {
                let handle = emitter
                    .parameters
                    .add(("loop", 0, 0), "u64", Argument::LoopHandle);
                emitter.line(format!("cudaGraphSetConditional({handle}, {element});"));
            }
        }
    })
}
