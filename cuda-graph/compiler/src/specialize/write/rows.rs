//! The kernel for reductions of rows, with what feeds and follows them.
//!
//! A team of threads passes over its row once for each round of reductions, and once more for what
//! follows. If a thread has few elements, it loads them first and keeps all in registers.

use super::super::div_ceil;
use super::super::index::Index;
use super::element::Scope;
use super::{Part, Writer};
use crate::emit::{THREADS, reducer};
use crate::program::{Op, Reduction, Value};
use crate::size::Size;

/// The most elements that a thread keeps.
const KEPT: i64 = 32;
/// A thread with more chunks than this sums them in groups of this size. Otherwise its rounding
/// error would outgrow candle's.
const SUM_GROUP_LEN: i64 = 8;
/// With more threads than this for each multiprocessor, each takes more elements.
const THREADS_AT_FULL_LOAD: i64 = 1024;

/// How a team works through its row. The text needs `team` to be declared.
pub(super) struct Passes<'a> {
    pub(super) row: Index,
    pub(super) len: &'a Size,
    /// An upper bound on `len`.
    pub(super) longest: i64,
    pub(super) lanes: i64,
    pub(super) team: i64,
}

/// Emits what follows the reductions, for the first of the thread's elements.
pub(super) type Last<'a, W> = Option<&'a dyn Fn(&mut W, &Index)>;

impl Writer<'_, '_> {
    pub(super) fn rows(&mut self, rows: &Size, len: &Size) -> Part {
        let graph = self.layout.graph;
        let (lanes, max_rows, longest) = (
            self.lanes(len),
            graph.assumptions.bound(rows, 64),
            graph.assumptions.bound(len, 64),
        );
        let chunks = div_ceil(longest, lanes);
        let is_full =
            max_rows * chunks > THREADS_AT_FULL_LOAD * self.layout.problem.gpu.multiprocessors;
        let team = div_ceil(chunks, if is_full { (16 / lanes).min(4) } else { 1 }).cast_unsigned();
        let team = team.next_power_of_two().min(THREADS as u64).cast_signed();

        let is_whole = |(value, _): &(Value, Index)| graph.count(*value) != rows;
        let (elements, totals): (Vec<_>, Vec<_>) =
            self.stores().iter().cloned().partition(is_whole);
        let last = |writer: &mut Self, own: &Index| {
            writer.store_all(&elements, own, lanes, "is_real && team.row < team.rows")
        };
        let passes = Passes {
            row: Index::variable("row", rows),
            len,
            longest,
            lanes,
            team,
        };
        let [early, mut work] = self.passes(&passes, (!elements.is_empty()).then_some(&last));
        if !totals.is_empty() {
            self.store_all(&totals, &(passes.row * len), 1, "true");
            work += &format!("if (team.leads()) {{\n{}}}\n", self.body.take_all());
        }
        Part {
            stem: "rows",
            text: format!(
                "const Team<true> team({}, {}, block);\n\
                 const u32 row = lesser(team.row, team.rows - 1);\n\
                 {early}await_predecessor();\n{work}",
                team.ilog2(),
                self.signature.size(rows),
            ),
            blocks: div_ceil(max_rows, THREADS as i64 / team),
            shared_bytes: 0,
        }
    }

    /// Returns what may come before the predecessor has ended, and the rest.
    pub(super) fn passes(&mut self, passes: &Passes<'_>, last: Last<'_, Self>) -> [String; 2] {
        let (graph, anchors) = (self.layout.graph, &self.layout.stores.anchors);
        let &Passes {
            len, lanes, team, ..
        } = passes;
        let chunks = len.exact_div(lanes).expect("the lanes divide the row");
        let own = passes.row.clone() * len + Index::variable("chunk", &chunks) * &lanes.into();
        let (chunks, slots) = (
            self.signature.size(&chunks),
            div_ceil(passes.longest, lanes * team),
        );
        let keeps = slots * lanes <= KEPT;
        self.body.slots = keeps.then_some(slots);
        let header = match keeps {
            true => format!(
                "#pragma unroll\nfor (u32 slot = 0; slot < {slots}; ++slot) {{\n\
                 if (slot * {team} >= {chunks}) break;\n\
                 const bool is_real = slot * {team} + team.member < {chunks};\n\
                 const u32 chunk = is_real ? slot * {team} + team.member : 0;\n"
            ),
            false => format!(
                "#pragma unroll 4\nfor (u32 chunk = team.member; chunk < {chunks}; chunk += {team}) {{\n\
                 const bool is_real = true;\nconst u32 slot = chunk / {team};\n"
            ),
        };
        let looped = |text: String| {
            if text.is_empty() {
                text
            } else {
                format!("{header}{text}}}\n")
            }
        };
        let end_pass = |writer: &mut Self| {
            if !keeps {
                return looped(writer.body.take_all());
            }
            let text = writer.body.take(writer.body.current());
            writer.body.open_scope();
            looped(text)
        };

        let (mut text, mut reductions) = (
            String::new(),
            anchors.kernels[self.kernel].reductions.clone(),
        );
        reductions.sort_by_key(|value| anchors.rounds[value.0]);
        for round in reductions.chunk_by(|a, b| anchors.rounds[a.0] == anchors.rounds[b.0]) {
            let (mut joins, mut totals) = (String::new(), Vec::new());
            for &value in round {
                let Op::Reduce { reduction, .. } = graph.program[value].op else {
                    unreachable!("only reductions are listed");
                };
                let (reducer, total) = (
                    reducer(reduction, graph.program[value].kind),
                    self.signature.variable(),
                );
                let source = graph.operands(value)[0];
                let mut terms = Vec::from_iter(
                    (0..lanes).map(|lane| self.element(source, &own.clone().plus(lane))),
                );
                while terms.len() > 1 {
                    terms = terms
                        .chunks(2)
                        .map(|pair| format!("{reducer}::join({})", pair.join(", ")))
                        .collect();
                }
                self.signature.operations.mention(&reduction);
                text += &format!("auto {total} = {reducer}::identity();\n");
                let join =
                    |sum: &str, term: &str| format!("{sum} = {reducer}::join({sum}, {term});");
                if slots > SUM_GROUP_LEN && matches!(reduction, Reduction::Sum | Reduction::Mean) {
                    let part = self.signature.variable();
                    let flush =
                        format!("{}\n{part} = {reducer}::identity();\n", join(&total, &part));
                    text += &format!("auto {part} = {total};\n");
                    self.body.line(&format!(
                        "if (is_real) {}\nif ((slot + 1) % {SUM_GROUP_LEN} == 0) {{\n{flush}}}",
                        join(&part, &terms[0])
                    ));
                    joins += &flush;
                } else {
                    self.body
                        .line(&format!("if (is_real) {}", join(&total, &terms[0])));
                }
                joins += &format!(
                    "{total} = {reducer}::finish(team.join<{reducer}>({total}), {});\n",
                    self.signature.size(len)
                );
                totals.push((value, total));
            }
            text += &(end_pass(self) + &joins);
            self.body.provided.extend(totals);
        }
        if let Some(last) = last {
            last(self, &own);
            text += &end_pass(self);
        }
        let [early, late] = [Scope::EARLY, Scope::LATE].map(|scope| looped(self.body.take(scope)));
        let declarations = std::mem::take(&mut self.body.declarations);
        self.body.take_all();
        [declarations + &early, late + &text]
    }
}
