//! Emits the statements that compute and store elements.
//!
//! They have no branches. Where a concatenation may or may not need an element, it is computed
//! anyway, and only its loads are conditional. So all loads can be under way at once.

use std::collections::HashMap;

use super::super::index::{Base, Index, Presence};
use super::super::{Layout, Place, VECTOR_BYTES};
use super::Writer;
use crate::emit::{call, type_name};
use crate::program::{Op, Value};
use crate::size::{Size, gcd};

/// A sequence of statements. Each sees the variables of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Scope(usize);

impl Scope {
    /// Loads of the program's inputs, which need not wait for the predecessor.
    pub(super) const EARLY: Self = Self(0);
    /// The other loads.
    pub(super) const LATE: Self = Self(1);
    pub(super) const WORK: Self = Self(2);
}

/// All of these must hold for an element to exist.
type Guard = [(Index, Size)];

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Element(Value, Index, Vec<(Index, Size)>),
    /// A pack of this many elements, at an index that counts packs.
    Pack(Value, i64, Index, Vec<(Index, Size)>),
    /// What a gather has read at an index of its indices.
    Picked(Value, Index, Vec<(Index, Size)>),
    Sum(Index, Scope),
}

/// The statements for one setting of a kernel's variables.
pub(super) struct Body {
    scopes: Vec<String>,
    known: HashMap<Key, String>,
    /// The anchors, which the kernel's frame has computed.
    pub(super) provided: HashMap<Value, String>,
    /// If set, each scope is a loop of its own over this many slots, and variables are arrays.
    pub(super) slots: Option<i64>,
    pub(super) declarations: String,
}

impl Default for Body {
    fn default() -> Self {
        Self {
            scopes: vec![String::new(); Scope::WORK.0 + 1],
            known: HashMap::new(),
            provided: HashMap::new(),
            slots: None,
            declarations: String::new(),
        }
    }
}

impl Body {
    pub(super) fn current(&self) -> Scope {
        Scope(self.scopes.len() - 1)
    }

    pub(super) fn open_scope(&mut self) {
        self.scopes.push(String::new());
    }

    pub(super) fn take(&mut self, scope: Scope) -> String {
        std::mem::take(&mut self.scopes[scope.0])
    }

    /// All statements, after which it knows only the anchors.
    pub(super) fn take_all(&mut self) -> String {
        let provided = std::mem::take(&mut self.provided);
        std::mem::replace(
            self,
            Self {
                provided,
                ..Self::default()
            },
        )
        .scopes
        .concat()
    }

    pub(super) fn line(&mut self, line: &str) {
        let scope = self.current();
        self.scopes[scope.0].extend([line, "\n"]);
    }
}

impl Writer<'_, '_> {
    fn declare(&mut self, scope: Scope, type_name: &str, expression: &str) -> String {
        let (variable, text) = (self.signature.variable(), &mut self.body.scopes[scope.0]);
        let Some(slots) = self.body.slots else {
            *text += &format!("const {type_name} {variable} = {expression};\n");
            return variable;
        };
        self.body.declarations += &format!("{type_name} {variable}[{slots}];\n");
        *text += &format!("{variable}[slot] = {expression};\n");
        variable + "[slot]"
    }

    fn cached(&mut self, key: Key, emit: impl FnOnce(&mut Self) -> String) -> String {
        if let Some(variable) = self.body.known.get(&key) {
            return variable.clone();
        }
        let variable = emit(self);
        self.body.known.insert(key, variable.clone());
        variable
    }

    fn index(&mut self, scope: Scope, index: &Index) -> String {
        let mut terms = Vec::new();
        for (digit, coefficient) in &index.terms {
            let mut term = match &digit.base {
                Base::Variable(name) | Base::Gathered(name) => name.to_string(),
                Base::Sum(sum) => self.cached(Key::Sum(Index::clone(sum), scope), |writer| {
                    let sum = writer.index(scope, sum);
                    writer.declare(scope, "u32", &sum)
                }),
            };
            let is_highest = &digit.divisor * &digit.extent == digit.bound;
            for (operator, size, is_identity) in [
                ('/', &digit.divisor, digit.divisor == 1),
                ('%', &digit.extent, is_highest),
                ('*', coefficient, *coefficient == 1),
            ] {
                if !is_identity {
                    term += &format!(" {operator} {}", self.signature.size(size));
                }
            }
            terms.push(term);
        }
        if terms.is_empty() || index.offset != 0 {
            terms.push(self.signature.size(&index.offset));
        }
        terms.join(" + ")
    }

    fn condition(&mut self, scope: Scope, guard: &Guard) -> String {
        let test = |(index, limit): &(Index, Size)| {
            format!(
                "{} < {}",
                self.index(scope, index),
                self.signature.size(limit)
            )
        };
        let tests = Vec::from_iter(guard.iter().map(test));
        if tests.is_empty() {
            "true".into()
        } else {
            tests.join(" && ")
        }
    }

    /// A variable that holds the element of `value` at `index`.
    pub(super) fn element(&mut self, value: Value, index: &Index) -> String {
        self.guarded(value, index, &[])
    }

    fn guarded(&mut self, value: Value, index: &Index, guard: &Guard) -> String {
        let known = self
            .body
            .known
            .get(&Key::Element(value, index.clone(), Vec::new()));
        if let Some(variable) = self.body.provided.get(&value).or(known) {
            return variable.clone();
        }
        let stores = self.layout.stores;
        let is_loaded = match stores.writers[value.0] {
            Some(writer) => {
                writer != self.kernel && stores.anchors.homes[value.0] != Some(self.kernel)
            }
            None => matches!(self.layout.graph.program[value].op, Op::Input(_)),
        };
        self.cached(
            Key::Element(value, index.clone(), guard.into()),
            |writer| match is_loaded {
                true => writer.load(value, index, guard),
                false => writer.compute(value, index, guard),
            },
        )
    }

    pub(super) fn array(&mut self, value: Value) -> String {
        let kind = self.layout.graph.program[value].kind;
        self.signature.array(value, kind, self.layout.place(value))
    }

    /// How many elements around `index` one instruction can move.
    fn pack_len(&self, value: Value, index: &Index) -> i64 {
        let Layout { problem, graph, .. } = self.layout;
        let alignment = match self.layout.place(value) {
            Place::Input(number) => problem.input_alignments[number],
            Place::Output(number) => problem.outputs[number].alignment,
            Place::Workspace { .. } => VECTOR_BYTES,
        };
        let most = (alignment.min(VECTOR_BYTES) / graph.program[value].kind.bytes()).max(1);
        gcd(most as i64, index.step())
    }

    fn load(&mut self, value: Value, index: &Index, guard: &Guard) -> String {
        let graph = self.layout.graph;
        let scope = match graph.program[value].op {
            _ if index.is_gathered() || guard.iter().any(|(index, _)| index.is_gathered()) => {
                self.body.current()
            }
            Op::Input(_) => Scope::EARLY,
            _ => Scope::LATE,
        };
        // A pack must not reach past the end of the array.
        let len = gcd(self.pack_len(value, index), graph.count(value).factor());
        let (whole, lane) = index.in_units_of(len);
        let pack = self.cached(
            Key::Pack(value, len, whole.clone(), guard.into()),
            |writer| {
                let pack = format!("Pack<{}, {len}>", type_name(graph.program[value].kind));
                let mut load = format!(
                    "reinterpret_cast<const {pack}*>({})[{}]",
                    writer.array(value),
                    writer.index(scope, &whole)
                );
                if !guard.is_empty() {
                    load = format!("{} ? {load} : {pack}()", writer.condition(scope, guard));
                }
                writer.declare(scope, &pack, &load)
            },
        );
        format!("{pack}.lane[{lane}]")
    }

    fn compute(&mut self, value: Value, index: &Index, guard: &Guard) -> String {
        let (graph, scope) = (self.layout.graph, self.body.current());
        let node = &graph.program[value];
        let name = type_name(node.kind);
        let expression = match &node.op {
            Op::Literal(scalar) => return format!("from_bits<{name}>({:#x}ull)", scalar.to_bits()),
            Op::Bits(bits) => return format!("from_bits<{name}>({})", self.signature.bits(bits)),
            Op::Iota => format!("to_{name}({})", self.index(scope, index)),
            Op::Strided { .. } | Op::Reshape(_) => {
                let read = graph.reads(value, index).swap_remove(0);
                return self.guarded(read.value, &read.index, guard);
            }
            Op::Map(function, _) => {
                let operand = |operand: Value| match graph.program[operand].kind.is_half() {
                    true => format!("f32({})", self.guarded(operand, index, guard)),
                    false => self.guarded(operand, index, guard),
                };
                let operands = Vec::from_iter(graph.operands(value).into_iter().map(operand));
                self.signature.operations.mention(function);
                call(*function, node.kind, &operands)
            }
            Op::Concatenate(_) => {
                let mut choice = format!("{name}()");
                for read in graph.reads(value, index).into_iter().rev() {
                    match read.presence {
                        Presence::Never => {}
                        Presence::Always => return self.guarded(read.value, &read.index, guard),
                        Presence::Below(column, limit) => {
                            let test = [(column, limit)];
                            let part =
                                self.guarded(read.value, &read.index, &[guard, &test].concat());
                            choice =
                                format!("{} ? {part} : {choice}", self.condition(scope, &test));
                        }
                    }
                }
                self.signature.operations.mention(&"concatenate");
                choice
            }
            Op::Gather { .. } => {
                let [source, indices] = [0, 1].map(|operand| graph.operands(value)[operand]);
                let which = graph.gather(value, index, "").0;
                let picked =
                    self.cached(Key::Picked(value, which.clone(), guard.into()), |writer| {
                        let picked = writer.guarded(indices, &which, guard);
                        let (len, is_used) = (
                            writer.signature.size(graph.gathered_len(value)),
                            writer.condition(scope, guard),
                        );
                        writer.declare(
                            scope,
                            "u32",
                            &format!("checked_index({picked}, {len}, {is_used})"),
                        )
                    });
                self.signature.operations.mention(&"gather");
                return self.guarded(source, &graph.gather(value, index, &picked).1, guard);
            }
            op => unreachable!("{op:?} is an anchor, or needs known sizes"),
        };
        self.declare(scope, name, &expression)
    }

    /// Stores the thread's elements of `stores` if `condition` holds. Its own are `lanes` from `own` on.
    pub(super) fn store_all(
        &mut self,
        stores: &[(Value, Index)],
        own: &Index,
        lanes: i64,
        condition: &str,
    ) {
        let (graph, scope) = (self.layout.graph, self.body.current());
        let mut lines = Vec::new();
        for (value, place) in stores {
            let (mut elements, mut places) = (Vec::new(), Vec::new());
            for lane in 0..lanes {
                let index = place.at(&own.clone().plus(lane), graph.assumptions);
                elements.push(self.element(*value, &index));
                places.push(self.place_in_memory(*value, index));
            }
            let are_neighbours = (0..)
                .zip(&places)
                .all(|(lane, place)| *place == places[0].clone().plus(lane));
            let len = match are_neighbours {
                true => gcd(
                    gcd(self.pack_len(*value, &places[0]), lanes),
                    places[0].offset.factor(),
                ),
                false => 1,
            };
            let pack = format!("Pack<{}, {len}>", type_name(graph.program[*value].kind));
            for (elements, place) in elements
                .chunks(len as usize)
                .zip(places.iter().step_by(len as usize))
            {
                let (array, whole) = (
                    self.array(*value),
                    self.index(scope, &place.in_units_of(len).0),
                );
                lines.push(format!(
                    "reinterpret_cast<{pack}*>({array})[{whole}] = {{{{{}}}}};",
                    elements.join(", ")
                ));
            }
        }
        self.body
            .line(&format!("if ({condition}) {{\n{}\n}}", lines.join("\n")));
    }

    fn place_in_memory(&self, value: Value, index: Index) -> Index {
        let Layout { problem, graph, .. } = self.layout;
        let Some([width, pitch]) = graph
            .output(value)
            .and_then(|number| problem.outputs[number].rows.as_ref())
        else {
            return index;
        };
        let rows = graph
            .count(value)
            .exact_div(width)
            .expect("an output has whole rows");
        let (row, column) = index.split([&rows, width], graph.assumptions);
        row * pitch + column
    }
}
