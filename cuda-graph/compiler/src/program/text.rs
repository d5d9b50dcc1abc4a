//! A program as text: a line for each node, indented by the depth of its block.

use std::fmt::{self, Debug, Display, Formatter};

use super::{AxisMap, BlockId, Function, Op, Program, Reduction, Value};

fn lowercase(name: &dyn Debug) -> String {
    format!("{name:?}").to_lowercase()
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

/// One word, which may be part of a kernel's name.
impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // Only the last word is used: `Binary(Add)` becomes `add`.
        let name = lowercase(self);
        let mut words = name.split(|character: char| !character.is_ascii_alphanumeric());
        f.write_str(words.rfind(|word| !word.is_empty()).unwrap_or_default())
    }
}

impl Display for Reduction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&lowercase(self))
    }
}

impl Display for AxisMap {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(index) => write!(f, "{index}"),
            Self::Same(axis) => write!(f, "i{axis}"),
            Self::Stepped { axis, start, step } => write!(f, "{start}{step:+}*i{axis}"),
        }
    }
}

impl<S: Debug> Display for Program<S> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for value in self.values() {
            let node = &self[value];
            let outer = |&block: &BlockId| self[block].owner.map(|owner| self[owner].block);
            let indent = 2 * std::iter::successors(outer(&node.block), outer).count();
            write!(f, "{:indent$}{value}", "")?;
            if !matches!(node.op, Op::Loop(_) | Op::Branch { .. }) {
                write!(f, ": {}{:?}", lowercase(&node.kind), node.shape)?;
            }
            writeln!(f, " = {}", self.describe(value))?;
        }
        writeln!(f, "return {}", list(self.outputs()))
    }
}

impl<S: Debug> Program<S> {
    fn describe(&self, value: Value) -> String {
        let operands = list(self.operands(value));
        match &self[value].op {
            Op::Input(index) => format!("input {index}"),
            Op::State => "state".into(),
            Op::Literal(scalar) => lowercase(scalar),
            Op::Bits(bits) => format!("bits {bits:?}"),
            Op::Strided {
                offset, strides, ..
            } => format!("{operands} from {offset:?} by {strides:?}"),
            Op::Concatenate(_) => format!("concatenate {operands}"),
            Op::Constant(_) => "constant".into(),
            Op::Map(function, _) => format!("{function} {operands}"),
            Op::View(view) => format!("{operands}[{}]", list(&view.axes)),
            Op::Iota => "iota".into(),
            Op::Gather { axis, .. } => format!("gather {operands} along {axis}"),
            Op::Put { axis, .. } => format!("put {operands} along {axis}"),
            Op::ScatterAdd { axis, .. } => format!("scatter_add {operands} along {axis}"),
            Op::Cumsum { axis, .. } => format!("cumsum {operands} along {axis}"),
            Op::Reshape(_) => format!("reshape {operands}"),
            Op::Overlay { region, .. } => {
                let spans = region
                    .iter()
                    .map(|span| format!("{}..;{}", span.start, span.step));
                format!("overlay {operands} at [{}]", list(spans))
            }
            Op::Reduce {
                reduction, axis, ..
            } => match axis {
                Some(axis) => format!("{reduction} {operands} along {axis}"),
                None => format!("{reduction} {operands}"),
            },
            Op::Dot(factors) => {
                let mark = |transposed| if transposed { "'" } else { "" };
                let factors =
                    factors.map(|factor| format!("{}{}", factor.value, mark(factor.transposed)));
                format!("dot {}", list(factors))
            }
            Op::Loop(repeat) => format!(
                "loop ({}) from ({}) if {}, to ({}) while {}",
                list(&repeat.state),
                list(&repeat.initial),
                repeat.enter,
                list(&self[repeat.body].results),
                repeat.again,
            ),
            Op::Branch { predicate, blocks } => {
                let [then, otherwise] = blocks.map(|block| list(&self[block].results));
                format!("if {predicate} then ({then}) else ({otherwise})")
            }
            Op::Outcome { index, .. } => format!("{operands}.{index}"),
        }
    }
}
