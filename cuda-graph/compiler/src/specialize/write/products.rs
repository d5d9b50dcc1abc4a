//! Fills in the templates for products, with functions that give their factors and take their results.

use super::super::Place;
use super::super::attention::Attention;
use super::super::few_rows::{FewRows, TILE};
use super::super::index::Index;
use super::super::tiled::Tiled;
use super::element::{Body, Scope};
use super::rows::Passes;
use super::{Part, Writer};
use crate::emit::{THREADS, type_name};
use crate::program::Value;
use crate::size::Size;

impl Writer<'_, '_> {
    /// Statements, and then the list of `count` elements of `value` that are `step` apart.
    fn elements(
        &mut self,
        value: Value,
        first: &Index,
        step: &Size,
        count: i64,
    ) -> (String, String) {
        self.body = Body::default();
        let elements = Vec::from_iter(
            (0..count).map(|lane| self.element(value, &first.clone().plus(step * lane))),
        );
        (self.body.take_all(), elements.join(", "))
    }

    /// The loads that the results at `own` need, and what makes them from the product's `sum`.
    fn results(&mut self, dot: Value, own: &Index) -> [String; 2] {
        let kind = type_name(self.layout.graph.program[dot].kind);
        self.body = Body::default();
        self.body.provided.insert(dot, format!("{kind}(sum)"));
        self.store_all(self.stores(), own, 1, "true");
        let loads = [Scope::EARLY, Scope::LATE].map(|scope| self.body.take(scope));
        [loads.concat(), self.body.take_all()]
    }

    pub(super) fn few_rows(&mut self, product: &FewRows) -> Part {
        let graph = self.layout.graph;
        let &FewRows {
            dot,
            inputs,
            outputs,
            pitch,
            sharing,
            groups,
            blocks,
            ..
        } = product;
        let (kind, [left, right]) = (
            graph.program[dot].kind,
            [0, 1].map(|side| graph.operands(dot)[side]),
        );
        let (element, per_vector, group) = (type_name(kind), 16 / kind.bytes() as i64, TILE[0]);
        let row = Index::variable("row", &product.rows);
        let vector = Index::variable("vector", &(inputs / per_vector).into());
        let first = row.clone() * &inputs.into() + vector * &per_vector.into();
        let (input, lanes) = self.elements(left, &first, &1.into(), per_vector);
        let [loads, results] = self.results(
            dot,
            &(row * &outputs.into() + Index::variable("output", &outputs.into())),
        );

        let (weights, offset, _) = graph.factor(right);
        let is_early = matches!(self.layout.place(weights), Place::Input(_));
        let (weights, offset, rows) = (
            self.array(weights),
            self.signature.size(offset),
            self.signature.size(&product.rows),
        );
        let (warps, depth) = (sharing.warps, sharing.depth);
        // With whole groups, the compiler can drop all tests of the row.
        let own_rows =
            match product.rows.factor() % group as i64 == 0 && product.rows.known().is_some() {
                true => format!("{group}u"),
                false => format!("lesser({rows} - lesser(first_row, {rows}), {group}u)"),
            };
        Part {
            stem: "product",
            text: format!(
                "const u32 first_row = block % {groups} * {group};\n\
                 const auto input = [&](u32 own_row, u32 vector) {{\n\
                 const u32 row = first_row + own_row;\n\
                 {input}return from_bits<Vector>(Pack<{element}, {per_vector}>{{{{{lanes}}}}});\n}};\n\
                 const auto prepare = [&](u32 own_row, u32 output) {{\n\
                 const u32 row = first_row + own_row;\n\
                 {loads}return [=](f32 sum) {{\n{results}}};\n}};\n\
                 multiply_few_rows<{element}, {inputs}, {outputs}, {pitch}, {warps}, {depth}, {is_early}>(\
                 shared_memory(), {weights} + {offset}, block / {groups}, {blocks}, {own_rows}, input, prepare);\n"
            ),
            blocks: groups * blocks,
            shared_bytes: (2 * warps * TILE[0] * TILE[1] * size_of::<f32>()) as i64,
        }
    }

    pub(super) fn tiled(&mut self, product: &Tiled) -> Part {
        let graph = self.layout.graph;
        let &Tiled {
            dot,
            inputs,
            outputs,
            tile,
            grid: [down, across],
            ..
        } = product;
        let [left, right] = [0, 1].map(|side| graph.operands(dot)[side]);
        let row = Index::variable("row", &product.rows);
        let column = Index::variable("column", &outputs.into());
        let term = Index::variable("part", &(inputs / 4).into()) * &4.into();
        let (input, inputs_read) = self.elements(
            left,
            &(row.clone() * &inputs.into() + term.clone()),
            &1.into(),
            4,
        );
        let (weight, weights_read) = self.elements(
            right,
            &(term * &outputs.into() + column.clone()),
            &outputs.into(),
            4,
        );
        let [loads, results] = self.results(dot, &(row * &outputs.into() + column));

        let is_early = matches!(self.layout.place(graph.factor(right).0), Place::Input(_));
        let (rows, [height, width]) = (self.signature.size(&product.rows), tile.size());
        let (lanes_down, [lane_rows, lane_columns]) = (tile.lanes_down, tile.share);
        Part {
            stem: "tiles",
            text: format!(
                "const u32 first_row = block % {down} * {height}, first_column = block / {down} * {width};\n\
                 const auto input = [&](u32 own_row, u32 part) {{\n\
                 const u32 row = first_row + own_row;\n\
                 {input}return Four{{{{{inputs_read}}}}};\n}};\n\
                 const auto weight = [&](u32 own_column, u32 part) {{\n\
                 const u32 column = first_column + own_column;\n\
                 {weight}return Four{{{{{weights_read}}}}};\n}};\n\
                 const auto prepare = [&](u32 own_row, u32 own_column) {{\n\
                 const u32 row = first_row + own_row, column = first_column + own_column;\n\
                 {loads}return [=](f32 sum) {{\n{results}}};\n}};\n\
                 multiply_tile<{inputs}, {lanes_down}, {lane_rows}, {lane_columns}, {is_early}>(shared_memory(), \
                 lesser({rows} - lesser(first_row, {rows}), {height}u), lesser({outputs}u - first_column, {width}u), \
                 input, weight, prepare);\n"
            ),
            blocks: down * across,
            shared_bytes: tile.shared_bytes(),
        }
    }

    pub(super) fn attention(&mut self, attention: &Attention) -> Part {
        let graph = self.layout.graph;
        let &Attention {
            scores,
            dot,
            queries,
            keys,
            head,
            width,
            ..
        } = attention;
        let [batches, rows, length, _] = graph.product(dot);
        let ([query, key], [weights, value]) = [scores, dot]
            .map(|dot| [0, 1].map(|side| graph.operands(dot)[side]))
            .into();
        let (batch, position) = (
            Index::variable("batch", batches),
            Index::variable("position", length),
        );
        let row = batch.clone() * rows + Index::variable("row", rows);
        let column = |len: i64| Index::variable("part", &(len / 4).into()) * &4.into();

        let [batches, rows_text, length_text] =
            [batches, rows, length].map(|size| self.signature.size(size));
        let own_row = format!("const u32 row = lesser(first_row + own_row, {rows_text} - 1);\n");
        let mut loader = |name: &str, which: &str, value, first: Index, step: &Size| {
            let (text, lanes) = self.elements(value, &first, step, 4);
            let start = if which == "own_row" { &own_row } else { "" };
            format!(
                "const auto {name} = [&](u32 {which}, u32 part) {{\n{start}{text}return Four{{{{{lanes}}}}};\n}};\n"
            )
        };
        let loaders = [
            loader(
                "query",
                "own_row",
                query,
                row.clone() * &head.into() + column(head),
                &1.into(),
            ),
            loader(
                "key",
                "position",
                key,
                (batch.clone() * &head.into() + column(head)) * length + position.clone(),
                length,
            ),
            loader(
                "value",
                "position",
                value,
                (batch * length + position) * &width.into() + column(width),
                &1.into(),
            ),
        ];

        let team = THREADS as i64 / queries;
        let passes = Passes {
            row: row.clone(),
            len: length,
            longest: attention.bounds[2],
            lanes: 1,
            team,
        };
        self.body = Body::default();
        // A thread with no element of its own must not read one that another is replacing.
        let score = format!(
            "{}(is_real ? own_scores[chunk] : 0.0f)",
            type_name(graph.program[scores].kind)
        );
        self.body.provided.insert(scores, score);
        let last = |writer: &mut Self, own: &Index| {
            let weight = writer.element(weights, own);
            writer
                .body
                .line(&format!("if (is_real) own_scores[chunk] = {weight};"));
        };
        let weigh = self.passes(&passes, Some(&last)).concat();
        let results = self
            .results(
                dot,
                &(row * &width.into() + Index::variable("column", &width.into())),
            )
            .concat();

        let (tiles, padded, pitch) = (
            attention.tiles(),
            attention.padded_width(),
            attention.pitch(),
        );
        let is_half = [scores, dot]
            .iter()
            .all(|&dot| graph.program[dot].kind.is_half());
        Part {
            stem: "attention",
            text: format!(
                "const u32 batch = block / {tiles}, first_row = block % {tiles} * {queries};\n\
                 await_predecessor();\n\
                 if (batch >= {batches} || first_row >= {rows_text}) return;\n{}\
                 const auto weigh = [&](f32* scores) {{\n\
                 const Team<true> team({}, {queries}, 0);\n\
                 const u32 own_row = team.row;\n{own_row}\
                 f32* own_scores = scores + own_row * {pitch};\n{weigh}}};\n\
                 const auto finish = [&](u32 own_row, u32 column, f32 sum) {{\n\
                 const u32 row = first_row + own_row;\n\
                 if (row >= {rows_text}) return;\n{results}}};\n\
                 attend<{queries}, {keys}, {head}, {width}, {padded}, {pitch}, {is_half}>(\
                 shared_memory(), {length_text}, query, key, value, weigh, finish);\n",
                loaders.concat(),
                team.ilog2(),
            ),
            blocks: attention.blocks(),
            shared_bytes: attention.shared_bytes(),
        }
    }
}
