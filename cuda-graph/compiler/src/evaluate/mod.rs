//! Evaluates a program with ndarray, one node at a time.
//!
//! Values share their storage, so views are free. A broadcast stays unexpanded: an array here may
//! have length 1 along an axis where its node is longer.

mod elementwise;
mod indexing;
mod number;
mod rearrange;
mod reduce;

use crate::element::{Kind, Scalar, with_type};
use crate::host::{HostArray, OutOfMemory, Tagged, ensure_room};
use crate::program::{BlockId, Factor, Loop, Op, Program, Value};

/// A program, with the order in which to compute and free its values.
#[derive(Debug)]
pub struct Interpreter {
    program: Program,
    /// For each block, the nodes that a result depends on.
    live: Vec<Vec<Value>>,
    /// For each node, the values of its block that nothing needs after it.
    expiring: Vec<Vec<Value>>,
}

impl Interpreter {
    pub fn new(program: Program) -> Self {
        let mut needed = vec![false; program.nodes.len()];
        for output in program.outputs() {
            needed[output.0] = true;
        }
        let mut live = vec![Vec::new(); program.blocks.len()];
        let mut expiring = vec![Vec::new(); program.nodes.len()];
        for user in program.values().rev() {
            if !needed[user.0] {
                continue;
            }
            let block = program[user].block;
            live[block.0].push(user);
            for operand in program.operands(user) {
                // Going backwards, the first use met is the last one made. An inner block needs
                // the value until its control node is done.
                if !std::mem::replace(&mut needed[operand.0], true) {
                    let last = program
                        .enclosing(block, program[operand].block)
                        .unwrap_or(user);
                    expiring[last.0].push(operand);
                }
            }
        }
        live.iter_mut().for_each(|nodes| nodes.reverse());
        Self {
            program,
            live,
            expiring,
        }
    }

    /// Returns the outputs, in standard layout.
    pub fn run(
        &self,
        inputs: impl Iterator<Item = HostArray>,
    ) -> Result<Vec<HostArray>, OutOfMemory> {
        let count = self.program.nodes.len();
        let mut evaluation = Evaluation {
            interpreter: self,
            arrays: vec![None; count],
            outcomes: vec![Vec::new(); count],
        };
        evaluation.bind(&self.program.inputs, inputs);
        let outputs = evaluation.block(BlockId::ROOT)?;
        drop(evaluation);
        let expand =
            |(array, &value): (_, &Value)| rearrange::expand(array, &self.program[value].shape);
        outputs
            .into_iter()
            .zip(self.program.outputs())
            .map(expand)
            .collect()
    }
}

struct Evaluation<'a> {
    interpreter: &'a Interpreter,
    arrays: Vec<Option<HostArray>>,
    /// What each control node yielded.
    outcomes: Vec<Vec<HostArray>>,
}

impl Evaluation<'_> {
    fn bind(&mut self, values: &[Value], arrays: impl IntoIterator<Item = HostArray>) {
        for (value, array) in values.iter().zip(arrays) {
            self.arrays[value.0] = Some(array);
        }
    }

    fn get(&self, value: Value) -> HostArray {
        self.arrays[value.0]
            .clone()
            .expect("an operand is computed before its user")
    }

    fn get_all(&self, values: &[Value]) -> Vec<HostArray> {
        values.iter().map(|&value| self.get(value)).collect()
    }

    fn holds(&self, flag: Value) -> bool {
        bool::restore(self.get(flag)).first() == Some(&true)
    }

    fn release(&mut self, after: Value) {
        for value in &self.interpreter.expiring[after.0] {
            self.arrays[value.0] = None;
            self.outcomes[value.0].clear();
        }
    }

    fn block(&mut self, block: BlockId) -> Result<Vec<HostArray>, OutOfMemory> {
        for &value in &self.interpreter.live[block.0] {
            self.node(value)?;
            self.release(value);
        }
        Ok(self.get_all(&self.interpreter.program[block].results))
    }

    fn node(&mut self, value: Value) -> Result<(), OutOfMemory> {
        let program = &self.interpreter.program;
        let (kind, shape) = (program[value].kind, &program[value].shape[..]);
        let expanded = |value: Value| rearrange::expand(self.get(value), &program[value].shape);
        match program[value].op {
            Op::Iota
            | Op::Gather { .. }
            | Op::Reduce { .. }
            | Op::Dot(_)
            | Op::Strided { .. }
            | Op::Concatenate(_) => ensure_room(kind, shape)?,
            // Their totals are kept in a wide type.
            Op::ScatterAdd { .. } | Op::Cumsum { .. } => ensure_room(Kind::F64, shape)?,
            _ => {}
        }
        let array = match &program[value].op {
            Op::Input(_) | Op::State => return Ok(()),
            Op::Literal(scalar) => HostArray::from(*scalar),
            Op::Bits(bits) => HostArray::from(Scalar::from_bits(kind, *bits as u64)),
            Op::Constant(array) => array.clone(),
            Op::Strided {
                source,
                offset,
                strides,
            } => rearrange::strided(expanded(*source)?, *offset, strides, shape),
            Op::Concatenate(parts) => {
                let parts = parts
                    .iter()
                    .map(|&part| expanded(part))
                    .collect::<Result<_, _>>()?;
                with_type!(kind, T => rearrange::concatenate::<T>(parts))
            }
            Op::Map(function, operands) => {
                let operands = self.get_all(operands);
                ensure_room(kind, &elementwise::joint_shape(&operands))?;
                elementwise::apply(*function, kind, operands)
            }
            Op::Iota => indexing::iota(kind, shape),
            &Op::Gather {
                source,
                indices,
                axis,
            } => {
                let (array, full) = (self.get(source), &program[source].shape);
                let (count, indices) = (program[indices].len(), expanded(indices)?);
                if indexing::is_read_sparsely(&array, full, count) {
                    indexing::gather_few(array, full, &indices, axis, shape)
                } else {
                    indexing::gather(expanded(source)?, &indices, axis, shape)
                }
            }
            &Op::Put {
                base,
                patch,
                index,
                axis,
            } => {
                let (base, patch, index) = (expanded(base)?, expanded(patch)?, self.get(index));
                // Without another owner, the base is changed in place.
                self.release(value);
                indexing::put(base, patch, &index, axis)
            }
            &Op::ScatterAdd {
                base,
                indices,
                updates,
                axis,
            } => indexing::scatter_add(
                expanded(base)?,
                &expanded(indices)?,
                &expanded(updates)?,
                axis,
            ),
            &Op::Cumsum { source, axis } => indexing::cumsum(&expanded(source)?, axis),
            Op::View(view) => rearrange::view(
                self.get(view.source),
                &program[view.source].shape,
                &view.axes,
                shape,
            ),
            Op::Reshape(source) => rearrange::reshape(expanded(*source)?, shape),
            Op::Overlay {
                base,
                patch,
                region,
            } => {
                let (base, values) = (expanded(*base)?, self.get(*patch));
                // Without another owner, the base is changed in place.
                self.release(value);
                with_type!(kind, T => rearrange::overlay::<T>(base, values, &program[*patch].shape, region))
            }
            Op::Reduce {
                reduction,
                source,
                axis,
            } => reduce::reduce(
                *reduction,
                self.get(*source),
                &program[*source].shape,
                *axis,
            ),
            Op::Dot([left, right]) => {
                let factor = |factor: &Factor| Ok((expanded(factor.value)?, factor.transposed));
                reduce::dot([factor(left)?, factor(right)?], shape)
            }
            Op::Loop(Loop {
                initial,
                enter,
                state,
                body,
                again,
            }) => {
                let (mut current, mut going) = (self.get_all(initial), self.holds(*enter));
                while going {
                    // Drop the last pass's results: a second owner would keep the next pass from
                    // working in place.
                    program[*body]
                        .results
                        .iter()
                        .for_each(|result| self.arrays[result.0] = None);
                    self.bind(state, current);
                    current = self.block(*body)?;
                    going = self.holds(*again);
                }
                self.outcomes[value.0] = current;
                return Ok(());
            }
            Op::Branch {
                predicate,
                blocks: [then, otherwise],
            } => {
                self.outcomes[value.0] = self.block(if self.holds(*predicate) {
                    *then
                } else {
                    *otherwise
                })?;
                return Ok(());
            }
            Op::Outcome { control, index } => self.outcomes[control.0][*index].clone(),
        };
        self.arrays[value.0] = Some(array);
        Ok(())
    }
}
