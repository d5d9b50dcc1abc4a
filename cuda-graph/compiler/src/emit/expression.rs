//! Emits the statements that compute one element of a value.
//!
//! A view emits no load or store of its own. It only changes the index at which its source is
//! computed.

use std::collections::{BTreeMap, HashMap};

use super::kernel::{Parameters, type_name};
use crate::element::Kind;
use crate::program::{
    AxisMap, Binary, Compare, Function, Math, Op, Program, Purpose, Span, Value, View,
};

/// The variable that holds a sweep's own element, in row-major order.
pub(super) const OWN: &str = "i";

/// The position of an element, as variables or parameters.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Position {
    Flat(String),
    Axes(Vec<String>),
}

impl Position {
    pub(super) const SCALAR: Self = Self::Axes(Vec::new());

    pub(super) fn own() -> Self {
        Self::Flat(OWN.into())
    }
}

/// Statements, and the variables that they leave visible.
#[derive(Default)]
struct Section {
    text: String,
    known: Known,
}

#[derive(Clone, Default)]
struct Known {
    elements: HashMap<(Value, Position), String>,
    indices: HashMap<String, String>,
}

pub(super) struct Emitter<'a> {
    pub(super) parameters: Parameters<'a>,
    program: &'a Program,
    /// The stored values to compute. All other stored values are loaded.
    members: Vec<Value>,
    section: Section,
    /// Where scalars go while `section` is the body of a loop.
    hoisted: Option<Section>,
    /// The arrays read at the thread's own element. `pack{n}` must hold the nth.
    pub(super) packs: Vec<Value>,
    /// The variables with the finished reductions of the thread's row.
    pub(super) row_totals: HashMap<Value, String>,
    variables: usize,
}

impl<'a> Emitter<'a> {
    pub(super) fn new(parameters: Parameters<'a>) -> Self {
        let program = parameters.schedule.program;
        Self {
            parameters,
            program,
            members: Vec::new(),
            section: Section::default(),
            hoisted: None,
            packs: Vec::new(),
            row_totals: HashMap::new(),
            variables: 0,
        }
    }

    /// Runs `emit`, which computes `members`, and returns its statements.
    pub(super) fn once(&mut self, members: &[Value], emit: impl FnOnce(&mut Self)) -> String {
        self.members = members.to_vec();
        emit(self);
        std::mem::take(&mut self.section).text
    }

    /// Like [`Self::once`] for the body of a loop. Returns what goes before the loop, and the body.
    pub(super) fn repeatedly(
        &mut self,
        members: &[Value],
        emit: impl FnOnce(&mut Self),
    ) -> (String, String) {
        self.hoisted = Some(Section::default());
        let body = self.once(members, emit);
        (self.hoisted.take().unwrap_or_default().text, body)
    }

    pub(super) fn line(&mut self, line: impl AsRef<str>) {
        self.section.text.extend([line.as_ref(), "\n"]);
    }

    /// Declares that `variable` holds the scalar `value`.
    pub(super) fn provide(&mut self, value: Value, variable: String) {
        self.provide_at(value, &Position::SCALAR, variable);
    }

    pub(super) fn provide_at(&mut self, value: Value, position: &Position, variable: String) {
        (self.section.known.elements).insert((value, position.clone()), variable);
    }

    /// The values whose element at `position` is in a variable, in program order.
    pub(super) fn known_at(&self, position: &Position) -> BTreeMap<Value, String> {
        let known = self.section.known.elements.iter();
        let here = known.filter(|((_, at), _)| at == position);
        here.map(|((value, _), variable)| (*value, variable.clone()))
            .collect()
    }

    /// A variable that holds the element of `value` at `position`, which is within its shape.
    pub(super) fn element(&mut self, value: Value, position: &Position) -> String {
        if let Some(total) = self.row_totals.get(&value) {
            return total.clone();
        }
        if !self.program[value].is_scalar() {
            return self.cached(value, position);
        }
        let Some(hoisted) = self.hoisted.take() else {
            return self.cached(value, &Position::SCALAR);
        };
        let body = std::mem::replace(&mut self.section, hoisted);
        let variable = self.cached(value, &Position::SCALAR);
        self.hoisted = Some(std::mem::replace(&mut self.section, body));
        variable
    }

    fn cached(&mut self, value: Value, position: &Position) -> String {
        let key = (value, position.clone());
        if let Some(variable) = self.section.known.elements.get(&key) {
            return variable.clone();
        }
        let variable =
            if self.parameters.schedule.is_stored(value) && !self.members.contains(&value) {
                self.load(value, position)
            } else {
                self.compute(value, position)
            };
        self.section.known.elements.insert(key, variable.clone());
        variable
    }

    fn declare(&mut self, type_name: &str, expression: &str) -> String {
        let variable = format!("v{}", self.variables);
        self.variables += 1;
        self.line(format!("{type_name} {variable} = {expression};"));
        variable
    }

    fn index(&mut self, expression: String) -> String {
        if let Some(variable) = self.section.known.indices.get(&expression) {
            return variable.clone();
        }
        let variable = self.declare("index_t", &expression);
        self.section
            .known
            .indices
            .insert(expression, variable.clone());
        variable
    }

    pub(super) fn flat(&mut self, value: Value, position: &Position) -> String {
        match position {
            Position::Flat(flat) => flat.clone(),
            Position::Axes(axes) => {
                let mut flat = axes.first().map_or("0", String::as_str).to_owned();
                for (axis, index) in axes.iter().enumerate().skip(1) {
                    let extent = self.parameters.extent(value, axis);
                    flat = self.index(format!("{flat} * {extent} + {index}"));
                }
                flat
            }
        }
    }

    pub(super) fn axes(&mut self, value: Value, position: &Position) -> Vec<String> {
        match position {
            Position::Axes(axes) => axes.clone(),
            Position::Flat(flat) => {
                let mut axes = vec![flat.clone(); self.program[value].shape.len()];
                for axis in (1..axes.len()).rev() {
                    let (extent, divisor) = (
                        self.parameters.extent(value, axis),
                        self.parameters.divisor(value, axis),
                    );
                    axes[axis - 1] = self.index(format!("quotient({}, {divisor})", axes[axis]));
                    axes[axis] =
                        self.index(format!("{} - {} * {extent}", axes[axis], axes[axis - 1]));
                }
                axes
            }
        }
    }

    fn load(&mut self, value: Value, position: &Position) -> String {
        let place = if *position == Position::own() {
            let pack = self
                .packs
                .iter()
                .position(|&packed| packed == value)
                .unwrap_or_else(|| {
                    self.packs.push(value);
                    self.packs.len() - 1
                });
            format!("pack{pack}.lane[lane]")
        } else {
            format!(
                "{}[{}]",
                self.parameters.input(value),
                self.flat(value, position)
            )
        };
        match self.program[value].kind {
            Kind::Bool => self.declare("mask", &format!("{place} != 0")),
            kind => self.declare(type_name(kind), &place),
        }
    }

    fn compute(&mut self, value: Value, position: &Position) -> String {
        let node = &self.program[value];
        match &node.op {
            Op::Literal(scalar) => {
                let parameter = self.parameters.literal(value, *scalar);
                self.declare(type_name(node.kind), &parameter)
            }
            Op::Map(function, operands) => {
                let operands: Vec<_> = operands
                    .iter()
                    .map(|&operand| match self.program[operand].kind.is_half() {
                        true => format!("f32({})", self.element(operand, position)),
                        false => self.element(operand, position),
                    })
                    .collect();
                if self.program.copied_from(value).is_none() {
                    self.parameters.mention(function);
                }
                self.declare(type_name(node.kind), &call(*function, node.kind, &operands))
            }
            Op::View(view) => {
                let source = self.through_view(value, view, position);
                self.element(view.source, &source)
            }
            Op::Iota => {
                let (flat, name) = (self.flat(value, position), type_name(node.kind));
                self.declare(name, &format!("to_{name}({flat})"))
            }
            &Op::Gather {
                source,
                indices,
                axis,
            } => {
                let mut axes = self.axes(value, position);
                let own = axes.drain(axis..axis + self.program[indices].shape.len());
                let index = self.element(indices, &Position::Axes(own.collect()));
                let len = self.parameters.extent(source, axis);
                self.parameters.mention(&"gather");
                axes.insert(axis, self.index(format!("or_first({index}, {len})")));
                self.element(source, &Position::Axes(axes))
            }
            Op::Reshape(source) => {
                let flat = self.flat(value, position);
                self.element(*source, &Position::Flat(flat))
            }
            Op::Overlay {
                base,
                patch,
                region,
            } => self.overlay(value, [*base, *patch], region, position),
            op => unreachable!("{op:?} is always stored"),
        }
    }

    /// Writes the thread's own element of a [`Op::Put`]'s patch to its place, if `wanted` holds.
    pub(super) fn put(&mut self, value: Value, wanted: &str) {
        let node = &self.program[value];
        let Op::Put {
            patch, index, axis, ..
        } = node.op
        else {
            unreachable!("{:?} is no put", node.op);
        };
        let (element, index) = (
            self.element(patch, &Position::own()),
            self.element(index, &Position::SCALAR),
        );
        let inner = node.shape[axis + 1..].iter().product::<usize>();
        let inner = self.parameters.index(("inner", value.0, 0), inner as i64);
        let (len, output) = (
            self.parameters.extent(value, axis),
            self.parameters.output(value),
        );
        self.parameters.mention(&"put");
        let place = match axis {
            0 => format!("index_t({index}) * {inner} + {OWN}"),
            _ => {
                format!("({OWN} / {inner} * {len} + index_t({index})) * {inner} + {OWN} % {inner}")
            }
        };
        self.line(format!(
            "if ({wanted} && in_range({index}, {len})) {output}[{place}] = {element};"
        ));
    }

    fn through_view(&mut self, value: Value, view: &View, position: &Position) -> Position {
        let mut source = Vec::new();
        for (along, &map) in view.axes.iter().enumerate() {
            source.push(match map {
                AxisMap::Fixed(0) if view.purpose == Purpose::Broadcast => "0".into(),
                AxisMap::Fixed(index) => self
                    .parameters
                    .index(("start", value.0, along), index as i64),
                AxisMap::Same(axis) => self.axes(value, position).swap_remove(axis),
                AxisMap::Stepped { axis, start, step } => {
                    let index = self.axes(value, position).swap_remove(axis);
                    let start = self
                        .parameters
                        .index(("start", value.0, along), start as i64);
                    let step = self.parameters.index(("step", value.0, along), step as i64);
                    self.index(format!("{start} + {step} * {index}"))
                }
            });
        }
        Position::Axes(source)
    }

    fn overlay(
        &mut self,
        value: Value,
        [base, patch]: [Value; 2],
        region: &[Span],
        position: &Position,
    ) -> String {
        let (mut inside, mut within) = (Vec::new(), Vec::new());
        for (axis, (index, span)) in self.axes(value, position).iter().zip(region).enumerate() {
            let start = self
                .parameters
                .index(("start", value.0, axis), span.start as i64);
            // Before the start this wraps, and fails the test against the extent.
            let mut offset = self.index(format!("{index} - {start}"));
            if span.step != 1 {
                // A step beyond the axis picks the same single element, and may not fit an index.
                let step = span.step.min(self.program[value].shape[axis].max(1));
                let step = self.parameters.index(("step", value.0, axis), step as i64);
                inside.push(format!("{index} >= {start} && {offset} % {step} == 0"));
                offset = self.index(format!("{offset} / {step}"));
            }
            inside.push(format!(
                "{offset} < {}",
                self.parameters.extent(patch, axis)
            ));
            within.push(offset);
        }
        if inside.is_empty() {
            inside.push("true".into());
        }

        let under = self.element(base, position);
        let variable = self.declare(type_name(self.program[value].kind), &under);
        self.line(format!("if ({}) {{", inside.join(" && ")));
        let outside = self.section.known.clone();
        let over = self.element(patch, &Position::Axes(within));
        self.line(format!("{variable} = {over};\n}}"));
        self.section.known = outside;
        variable
    }
}

/// `kind` is the type of the result.
pub(crate) fn call(function: Function, kind: Kind, operands: &[String]) -> String {
    let name = match function {
        Function::Cast => return format!("to_{}({})", type_name(kind), operands[0]),
        Function::Select => return format!("{} ? {} : {}", operands[0], operands[1], operands[2]),
        Function::Compare(comparison) => return operands.join(operator(comparison)),
        Function::MulAdd => "fma",
        Function::Neg => "negate",
        Function::Abs => "magnitude",
        Function::Math(function) => math(function),
        Function::Binary(function) => binary(function),
    };
    format!("{name}({})", operands.join(", "))
}

fn operator(comparison: Compare) -> &'static str {
    match comparison {
        Compare::Lt => " < ",
        Compare::Le => " <= ",
        Compare::Gt => " > ",
        Compare::Ge => " >= ",
        Compare::Eq => " == ",
        Compare::Ne => " != ",
    }
}

fn binary(function: Binary) -> &'static str {
    match function {
        Binary::Add => "add",
        Binary::Sub => "sub",
        Binary::Mul => "mul",
        Binary::Div => "divide",
        Binary::Rem => "modulo",
        Binary::Min => "lesser",
        Binary::Max => "greater",
        Binary::MinNumber => "fmin",
        Binary::MaxNumber => "fmax",
        Binary::Pow => "pow",
        Binary::Atan2 => "atan2",
        Binary::Hypot => "hypot",
        Binary::BitAnd => "bit_and",
        Binary::BitOr => "bit_or",
        Binary::BitXor => "bit_xor",
        Binary::Shl => "shift_left",
        Binary::Shr => "shift_right",
        Binary::Philox => "philox",
    }
}

fn math(function: Math) -> &'static str {
    match function {
        Math::Floor => "floor",
        Math::Ceil => "ceil",
        Math::Round => "round",
        Math::Trunc => "trunc",
        Math::Signum => "signum",
        Math::Sqrt => "sqrt",
        Math::Rsqrt => "rsqrt",
        Math::Erf => "erf",
        Math::NormCdf => "normal_cdf",
        Math::Cbrt => "cbrt",
        Math::Exp => "exp",
        Math::Exp2 => "exp2",
        Math::ExpM1 => "expm1",
        Math::Ln => "log",
        Math::Log2 => "log2",
        Math::Log10 => "log10",
        Math::Ln1p => "log1p",
        Math::Sin => "sin",
        Math::Cos => "cos",
        Math::Tan => "tan",
        Math::Asin => "asin",
        Math::Acos => "acos",
        Math::Atan => "atan",
        Math::Sinh => "sinh",
        Math::Cosh => "cosh",
        Math::Tanh => "tanh",
        Math::Asinh => "asinh",
        Math::Acosh => "acosh",
        Math::Atanh => "atanh",
    }
}
