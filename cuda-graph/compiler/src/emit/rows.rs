//! The kernel that reduces along an axis, with what feeds and follows the reductions fused in.
//!
//! It passes over each row once for each round of reductions, and once more if it stores the row's
//! elements. Only the last step stores anything, which updates in place rely on.

use std::collections::HashMap;

use super::expression::{Emitter, Position};
use super::kernel::{Parameters, reducer, type_name};
use super::sweep::scalars;
use super::{Argument, Dialect, Generated, MAX_BLOCKS, Memory, Pass, THREADS, TICKETS};
use crate::program::{Op, Program, Reduction, Value};
use crate::schedule::{Fused, Rows, Schedule};

const ROW: &str = "team.row";

/// How many of its elements a thread keeps in registers between passes. It recomputes the others.
const KEPT: usize = 16;
/// Beyond these limits, keeping elements would take too many registers, or too many copies of a
/// long body.
const MAX_KEPT_BYTES: usize = 16;
const MAX_KEEPING_LINES: usize = 256;

pub(super) fn rows(
    schedule: &Schedule<'_>,
    dialect: Dialect,
    memory: &mut dyn Memory,
    task: (&Fused, &Rows),
    pass: Pass,
) -> Generated {
    (write(schedule, dialect, memory, task, pass, true))
        .or_else(|| write(schedule, dialect, memory, task, pass, false))
        .expect("only keeping has limits")
}

fn write(
    schedule: &Schedule<'_>,
    dialect: Dialect,
    memory: &mut dyn Memory,
    (fused, rows): (&Fused, &Rows),
    pass: Pass,
    may_keep: bool,
) -> Option<Generated> {
    let program = schedule.program;
    let (first, axis) = (rows.reductions[0], rows.layout.axis);
    let source = parts_of(schedule, first).1;
    let (count, len) = (program[first].len(), program[source].shape[axis]);
    let innermost = axis == program[first].shape.len();
    let rounds = rounds(schedule, fused, rows);
    let revisits = rows.layout.wide || rounds.len() > 1;
    let split = Split::new(count, len, innermost, revisits);

    let mut emitter = Emitter::new(Parameters::new(schedule, dialect, memory));
    let mut body = String::new();
    if !fused.scalars.is_empty() {
        let scalars = scalars(&mut emitter, &[], &fused.scalars, pass);
        body += &format!(
            "if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) {{\n{scalars}}}\n"
        );
    }
    let parameters = &mut emitter.parameters;
    body += &format!(
        "const Team<{innermost}> team({}, {});\n",
        parameters.add(
            ("log_size", 0, 0),
            "u32",
            Argument::Bits32(split.team.ilog2())
        ),
        parameters.index(("count", 0, 0), count as i64),
    );
    let len = parameters.extent(source, axis);
    let mut writer = Writer {
        emitter,
        body,
        stores: &fused.sweep,
        first,
        axis,
        len,
        kept: (revisits && may_keep).then(Vec::new),
    };
    for round in &rounds {
        writer.reduce(round, (!revisits).then_some(split.parts));
    }

    let (results, elements): (Vec<Value>, Vec<Value>) = (fused.sweep.iter())
        .partition(|&value| !rows.layout.wide || rows.reductions.contains(value));
    if !elements.is_empty() {
        writer.pass(|emitter, position| store(emitter, &elements, position));
    }
    let Writer {
        mut emitter,
        mut body,
        kept,
        ..
    } = writer;
    if let Some(kept) = kept {
        body.insert_str(0, "u32 visited;\n");
        let bytes;
        (body, bytes) = declare_kept(program, &kept, body);
        if !(1..=MAX_KEPT_BYTES).contains(&bytes) || body.lines().count() > MAX_KEEPING_LINES {
            return None;
        }
    }
    if !results.is_empty() {
        let row = Position::Flat(ROW.into());
        let stores = emitter.once(&fused.sweep, |emitter| store(emitter, &results, &row));
        body += &format!("if (team.leads()) {{\n{stores}}}\n");
    }
    Some(
        emitter
            .parameters
            .finish("rows", pass, &body, (split.tiles, split.parts)),
    )
}

struct Writer<'a> {
    emitter: Emitter<'a>,
    body: String,
    stores: &'a [Value],
    /// Any of the reductions, for its shape.
    first: Value,
    axis: usize,
    /// The parameter with the length of a row.
    len: String,
    /// The values that a pass leaves in registers for later passes. `None` if nothing is kept.
    kept: Option<Vec<Value>>,
}

impl Writer<'_> {
    /// A loop over the row, whose body `visit` emits for the position of an element.
    fn pass(&mut self, visit: impl Fn(&mut Emitter<'_>, &Position)) {
        let len = self.len.clone();
        let mut skipped = "0";
        if self.kept.is_some() {
            let each = self.loop_body(|emitter, position, kept| {
                let kept = kept.get_or_insert_default();
                for (index, &value) in kept.iter().enumerate() {
                    emitter.provide_at(value, position, format!("kept{index}[slot]"));
                }
                visit(emitter, position);
                keep(emitter, position, kept);
            });
            self.body += &format!(
                "visited = team.first<{KEPT}>({len}, [&](index_t k, int slot) {{\n{each}}});\n"
            );
            skipped = "visited";
        }
        let each = self.loop_body(|emitter, position, _| visit(emitter, position));
        let unroll = if each.lines().count() < 128 { 4 } else { 1 };
        self.body +=
            &format!("team.each<{unroll}>({skipped}, {len}, [&](index_t k) {{\n{each}}});\n");
    }

    fn loop_body(
        &mut self,
        emit: impl FnOnce(&mut Emitter<'_>, &Position, &mut Option<Vec<Value>>),
    ) -> String {
        let (before, each) = self.emitter.repeatedly(self.stores, |emitter| {
            let mut axes = emitter.axes(self.first, &Position::Flat(ROW.into()));
            axes.insert(self.axis, "k".into());
            emit(emitter, &Position::Axes(axes), &mut self.kept);
        });
        self.body += &before;
        each
    }

    /// One pass for all of `round`. Given `parts`, that many blocks share a row, and the last of
    /// them to finish goes on alone.
    fn reduce(&mut self, round: &[Value], parts: Option<usize>) {
        let schedule = self.emitter.parameters.schedule;
        let mut totals = Vec::new();
        for &value in round {
            let (reduction, source) = parts_of(schedule, value);
            let reducer = reducer(reduction, schedule.program[value].kind);
            let total = format!("total{}", self.emitter.row_totals.len() + totals.len());
            self.body += &format!("auto {total} = {reducer}::identity();\n");
            totals.push((value, reduction, source, reducer, total));
        }
        self.pass(|emitter, position| {
            for (_, reduction, source, reducer, total) in &totals {
                let element = emitter.element(*source, position);
                emitter.parameters.mention(reduction);
                emitter.line(format!("{total} = {reducer}::join({total}, {element});"));
            }
        });

        let (mut publish, mut gather, mut finish) = (String::new(), String::new(), String::new());
        for (value, _, _, reducer, total) in totals {
            self.body += &format!("{total} = team.join<{reducer}>({total});\n");
            if let Some(parts) = parts {
                let count = if parts > 1 {
                    parts * schedule.program[value].len()
                } else {
                    0
                };
                let partials = self.emitter.parameters.partials(value, count);
                publish += &format!("team.publish({partials}, {total});\n");
                gather += &format!("{total} = team.gather<{reducer}>({partials});\n");
            }
            finish += &format!("{total} = {reducer}::finish({total}, {});\n", self.len);
            self.emitter.row_totals.insert(value, total);
        }
        if parts.is_some() {
            let tickets = self.emitter.parameters.tickets();
            self.body += &format!(
                "if (gridDim.y > 1) {{\n{publish}__syncthreads();\n\
                 if (!arrives_last({tickets} + blockIdx.x, gridDim.y)) return;\n{gather}}}\n"
            );
        }
        self.body += &finish;
    }
}

/// Leaves what a pass has loaded or computed for its element in registers.
fn keep(emitter: &mut Emitter<'_>, position: &Position, kept: &mut Vec<Value>) {
    let schedule = emitter.parameters.schedule;
    for (value, variable) in emitter.known_at(position) {
        let is_work =
            schedule.is_stored(value) || matches!(schedule.program[value].op, Op::Map(..));
        if is_work && !kept.contains(&value) {
            emitter.line(format!("kept{}[slot] = {variable};", kept.len()));
            kept.push(value);
        }
    }
}

/// Declares the registers of `kept`, and drops from `body` those that it never reads. Also returns
/// how many bytes the others take for an element.
fn declare_kept(program: &Program, kept: &[Value], mut body: String) -> (String, usize) {
    let mut bytes = 0;
    for (index, &value) in kept.iter().enumerate() {
        let (name, kind) = (format!("kept{index}[slot]"), program[value].kind);
        if body.matches(&name).count() > 1 {
            body.insert_str(0, &format!("{} kept{index}[{KEPT}];\n", type_name(kind)));
            bytes += kind.bytes().max(4);
        } else {
            body = body
                .split_inclusive('\n')
                .filter(|line| !line.starts_with(&name))
                .collect();
        }
    }
    (body, bytes)
}

/// Computes all of `values` before it stores any, since one may take the memory of an operand.
fn store(emitter: &mut Emitter<'_>, values: &[Value], position: &Position) {
    let elements: Vec<_> = values
        .iter()
        .map(|&value| emitter.element(value, position))
        .collect();
    for (&value, element) in values.iter().zip(elements) {
        let (output, index) = (
            emitter.parameters.output(value),
            emitter.flat(value, position),
        );
        emitter.line(format!("{output}[{index}] = {element};"));
    }
}

fn parts_of(schedule: &Schedule<'_>, value: Value) -> (Reduction, Value) {
    match schedule.program[value].op {
        Op::Reduce {
            reduction, source, ..
        } => (reduction, source),
        ref op => unreachable!("{op:?} is not a reduction"),
    }
}

/// Groups the reductions so that each needs only those of earlier groups.
fn rounds(schedule: &Schedule<'_>, fused: &Fused, rows: &Rows) -> Vec<Vec<Value>> {
    /// How many rounds must have ended before `value` can be computed.
    fn wait(
        schedule: &Schedule<'_>,
        stores: &[Value],
        known: &mut HashMap<Value, usize>,
        value: Value,
    ) -> usize {
        if let Some(&rounds) = known.get(&value) {
            return rounds;
        }
        let is_loaded = schedule.is_stored(value) && !stores.contains(&value);
        let operands = if is_loaded {
            Vec::new()
        } else {
            schedule.program.operands(value)
        };
        let waits = operands
            .into_iter()
            .map(|operand| wait(schedule, stores, known, operand));
        let rounds = waits.max().unwrap_or(0);
        known.insert(value, rounds);
        rounds
    }
    let (mut rounds, mut known) = (Vec::new(), HashMap::new());
    for &value in rows.reductions.iter().rev() {
        let round = wait(
            schedule,
            &fused.sweep,
            &mut known,
            parts_of(schedule, value).1,
        );
        known.insert(value, round + 1);
        rounds.resize(rounds.len().max(round + 1), Vec::new());
        rounds[round].push(value);
    }
    rounds
}

/// How the work is spread over the grid.
#[derive(Debug)]
struct Split {
    /// The threads of one block that share an output. A power of two.
    team: usize,
    /// Groups of outputs, each with its own blocks.
    tiles: usize,
    /// The blocks that share a tile. If there are several, each tile needs a ticket.
    parts: usize,
}

impl Split {
    /// A kernel that `revisits` a row cannot share it between blocks.
    fn new(outputs: usize, len: usize, innermost: bool, revisits: bool) -> Self {
        const ELEMENTS_PER_THREAD: usize = 8;
        const WARP: usize = 32;
        /// Keeps the rounding error of a thread's running sum small.
        const MAX_TERMS_PER_THREAD: usize = 1024;

        // Off the innermost axis, a warp's loads coalesce only if its threads have different outputs.
        let widest = if innermost {
            THREADS
        } else {
            THREADS / outputs.min(WARP).next_power_of_two()
        };
        let mut team = len / ELEMENTS_PER_THREAD;
        if revisits {
            // Every thread of a team takes part in every join, so teams are small: each thread
            // takes as many elements as it can keep.
            team = len.div_ceil(KEPT);
        } else if innermost {
            // Once the GPU is full, smaller teams are better: a block then has more rows, which
            // share the loads of broadcast values.
            let filling = TICKETS * THREADS / outputs.max(1);
            team = team.min(filling.max(WARP).max(len / MAX_TERMS_PER_THREAD));
        }
        team = team.next_power_of_two().min(widest);
        while team > 1 && outputs.div_ceil(THREADS / team) > MAX_BLOCKS {
            team /= 2;
        }
        let tiles = outputs.div_ceil(THREADS / team).max(1);
        let most = if revisits { 1 } else { TICKETS / tiles };
        let parts = most.min(len / (team * ELEMENTS_PER_THREAD)).max(1);
        Self { team, tiles, parts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_covers_the_outputs_and_has_enough_tickets() {
        let sizes = [
            0,
            1,
            2,
            3,
            31,
            33,
            255,
            257,
            1000,
            4096,
            100_000,
            1 << 24,
            1 << 33,
        ];
        for (outputs, len) in sizes
            .iter()
            .flat_map(|&outputs| sizes.map(|len| (outputs, len)))
        {
            for (innermost, revisits) in
                [(false, false), (false, true), (true, false), (true, true)]
            {
                let split = Split::new(outputs, len, innermost, revisits);
                assert!(!revisits || split.parts == 1, "{split:?}");
                assert!(THREADS.is_multiple_of(split.team), "{split:?}");
                assert!(split.tiles * (THREADS / split.team) >= outputs, "{split:?}");
                assert!((1..=MAX_BLOCKS).contains(&split.tiles), "{split:?}");
                assert!(
                    split.parts == 1 || split.tiles * split.parts <= TICKETS,
                    "{split:?}"
                );
            }
        }
    }
}
