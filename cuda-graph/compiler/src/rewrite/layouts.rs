//! Simplifies a program that was lifted from accesses to memory. Its products keep their order.

use crate::program::{Function, Op, Program, Reduction, Value, dense_strides};
use crate::size::Size;

/// A block takes a whole row, so rows longer than this are reduced in parts if they are few.
const LONG_ROW: i64 = 1 << 14;
const FEW_ROWS: i64 = 64;
const MIN_PART_LEN: i64 = 256;

pub fn simplify_layouts(old: &Program<Size>) -> Program<Size> {
    let (mut new, mut renamed) = (Program::<Size>::default(), Vec::<Value>::new());
    for node in &old.nodes {
        let mut op = node.op.clone();
        op.for_each_value(|value| *value = renamed[value.0]);
        let simpler = match &op {
            Op::Input(_) => Some(new.input(node.kind, node.count())),
            Op::Concatenate(parts) => repeat(&mut new, parts),
            Op::Strided {
                source,
                offset,
                strides,
            } if *offset == 0 && new[*source].count() == node.count() => {
                is_dense(&node.shape, strides).then_some(*source)
            }
            Op::Map(Function::Cast, operands) if new[operands[0]].kind == node.kind => {
                Some(operands[0])
            }
            &Op::Reduce {
                reduction, source, ..
            } => reduce_in_parts(&mut new, reduction, source),
            _ => None,
        };
        renamed.push(match simpler {
            Some(value) => new.shaped(value, &node.shape),
            None => {
                // A product reads its factors in the layouts that it was given.
                if let (Op::Dot(factors), Op::Dot(before)) = (&mut op, &node.op) {
                    for (factor, before) in factors.iter_mut().zip(before) {
                        let mut view = old[before.value].clone();
                        view.op.for_each_value(|value| *value = renamed[value.0]);
                        factor.value = new.push(view.op, view.kind, &view.shape);
                    }
                }
                new.push(op, node.kind, &node.shape)
            }
        });
    }
    new.blocks[0].results = old.outputs().iter().map(|value| renamed[value.0]).collect();
    new
}

fn is_dense(shape: &[Size], strides: &[Size]) -> bool {
    let mut axes = shape.iter().zip(strides).zip(dense_strides(shape));
    axes.all(|((len, stride), dense)| *len == 1 || *stride == dense)
}

/// Copies of one array side by side are a broadcast.
fn repeat(program: &mut Program<Size>, parts: &[Value]) -> Option<Value> {
    let first = program.without_reshapes(parts[0]);
    let is_first = |&part: &Value| program.without_reshapes(part) == first;
    if !parts.iter().all(is_first) {
        return None;
    }
    let [rows, width] = [0, 1].map(|axis| program[parts[0]].shape[axis].clone());
    let shape = [rows, (parts.len() as i64).into(), width.clone()];
    Some(program.strided(first, 0.into(), &shape, &[width, 0.into(), 1.into()]))
}

fn reduce_in_parts(
    program: &mut Program<Size>,
    reduction: Reduction,
    source: Value,
) -> Option<Value> {
    let shape = &program[source].shape;
    let (rows, len) = (shape[0].known()?, shape[1].known()?);
    if rows > FEW_ROWS || len <= LONG_ROW || reduction == Reduction::Mean {
        return None;
    }
    let parts = (2..=(len / MIN_PART_LEN).min(1024)).rfind(|parts| len % parts == 0)?;
    let partial = program.reduce_rows(
        reduction,
        source,
        &[rows * parts, len / parts].map(Size::from),
    );
    Some(program.reduce_rows(reduction, partial, &[rows, parts].map(Size::from)))
}
