//! Gives each stored value a slot, and emits the steps of each block.
//!
//! A block's results are written straight to where they are wanted. For a loop that is the slot of
//! the old state, if nothing reads the old state afterwards. Otherwise:
//!
//! - A body of kernels alone is emitted twice, from the state to a spare slot and back. The second
//!   half does nothing if the first ended the loop, and then one copy after the loop moves the state
//!   back. All such bodies are doubled, since that also halves the cost of the while node.
//!   Where one array of the state becomes another, as in `(now, next)`, each is the other's spare.
//! - A body with a product or a conditional cannot skip a half, and ends with a copy.

use std::collections::HashMap;

use super::{DevicePlan, Home, Launch, Product, Region, Step};
use crate::emit::{self, Dialect, Generated, Memory, Pass, Slot, TICKETS};
use crate::program::{BlockId, Factor, Loop, Op, Program, Value};
use crate::schedule::{Fused, Schedule, Task};

pub(super) fn place(schedule: &Schedule<'_>) -> DevicePlan {
    let program = schedule.program;
    let plan = DevicePlan {
        steps: Vec::new(),
        slots: Vec::new(),
        dialect: Dialect::of(program),
        sources: Vec::new(),
        workspace_bytes: 0,
        state_copies: 0,
    };
    let mut placer = Placer {
        program,
        schedule,
        plan,
        slot_of: vec![None; program.nodes.len()],
        destinations: HashMap::new(),
        source_index: HashMap::new(),
        tickets: None,
    };
    for value in program.values().filter(|&value| schedule.is_stored(value)) {
        let home = match &program[value].op {
            Op::Input(index) => Home::Input(*index),
            Op::Constant(array) => Home::Constant(array.clone()),
            _ => continue,
        };
        placer.slot_of[value.0] = Some(placer.add_slot(home, program[value].bytes()));
    }
    for (index, &output) in program.outputs().iter().enumerate() {
        let slot = placer.add_slot(Home::Output(index), program[output].bytes());
        placer.set_destination(output, slot);
    }
    let steps = placer.block(BlockId::ROOT, Pass::default());
    DevicePlan {
        steps,
        ..placer.plan
    }
}

struct Placer<'a> {
    program: &'a Program,
    schedule: &'a Schedule<'a>,
    plan: DevicePlan,
    slot_of: Vec<Option<Slot>>,
    /// Slots chosen for values that are yet to be written.
    destinations: HashMap<Value, Slot>,
    source_index: HashMap<String, usize>,
    tickets: Option<Slot>,
}

impl Memory for Placer<'_> {
    fn slot(&self, value: Value) -> Slot {
        self.slot_of[value.0].expect("a stored value is written before it is read")
    }

    fn scratch(&mut self, bytes: usize) -> Slot {
        self.add_slot(Home::Workspace { offset: 0 }, bytes)
    }

    fn tickets(&mut self) -> Slot {
        let slot = self
            .tickets
            .unwrap_or_else(|| self.add_slot(Home::Tickets, TICKETS * size_of::<u32>()));
        *self.tickets.insert(slot)
    }
}

impl Placer<'_> {
    fn add_slot(&mut self, home: Home, bytes: usize) -> Slot {
        self.plan.slots.push(Region { home, bytes });
        Slot(self.plan.slots.len() - 1)
    }

    fn set_destination(&mut self, result: Value, slot: Slot) {
        self.destinations
            .insert(self.schedule.first_writer(result), slot);
    }

    fn assign(&mut self, value: Value) -> Slot {
        if let Op::Put { base, .. } = self.program[value].op {
            self.destinations.insert(value, self.slot(base));
        }
        let slot = self
            .destinations
            .remove(&value)
            .unwrap_or_else(|| self.scratch(self.program[value].bytes()));
        *self.slot_of[value.0].insert(slot)
    }

    fn launch(
        &mut self,
        Generated {
            source,
            grid,
            arguments,
        }: Generated,
    ) -> Step {
        let sources = &mut self.plan.sources;
        let source = *self
            .source_index
            .entry(source.text.clone())
            .or_insert_with(|| {
                sources.push(source);
                sources.len() - 1
            });
        Step::Launch(Launch {
            source,
            grid,
            arguments,
        })
    }

    fn block(&mut self, block: BlockId, pass: Pass) -> Vec<Step> {
        let mut steps = Vec::new();
        for task in self.schedule.tasks(block) {
            match *task {
                Task::Fused(ref fused) => steps.extend(self.fused(fused, pass)),
                Task::Alone(value) => match &self.program[value].op {
                    Op::Loop(repeat) => steps.extend(self.repeat(value, repeat)),
                    Op::Branch { predicate, blocks } => {
                        steps.push(self.branch(value, *predicate, *blocks))
                    }
                    Op::Dot(factors) => steps.push(self.product(value, *factors)),
                    Op::ScatterAdd { .. } | Op::Cumsum { .. } => {
                        self.assign(value);
                        let kernels =
                            emit::stages(self.schedule, self.plan.dialect, self, value, pass);
                        steps.extend(kernels.into_iter().map(|kernel| self.launch(kernel)));
                    }
                    op => unreachable!("{op:?} is always fused"),
                },
            }
        }
        steps
    }

    fn fused(&mut self, fused: &Fused, pass: Pass) -> Option<Step> {
        let mut fused = fused.clone();
        for stores in [&mut fused.sweep, &mut fused.scalars] {
            // A copy onto itself is no work.
            stores.retain(|&value| {
                let slot = self.assign(value);
                let source = self.program.copied_from(value);
                source.is_none_or(|source| self.slot_of[source.0] != Some(slot))
            });
        }
        if fused.sweep.is_empty() && fused.scalars.is_empty() {
            return None;
        }
        let kernel = emit::fused(self.schedule, self.plan.dialect, self, &fused, pass);
        Some(self.launch(kernel))
    }

    fn product(&mut self, value: Value, factors: [Factor; 2]) -> Step {
        let (node, left) = (&self.program[value], factors[0]);
        let (batch, own) = node.shape.split_at(node.shape.len().saturating_sub(2));
        Step::Product(Product {
            kind: node.kind,
            factors: factors.map(|factor| (self.slot(factor.value), factor.transposed)),
            output: self.assign(value),
            batch: batch.iter().product(),
            m: own[0],
            n: own.get(1).copied(),
            k: self.program[left.value].shape[batch.len() + usize::from(!left.transposed)],
        })
    }

    fn branch(&mut self, control: Value, predicate: Value, blocks: [BlockId; 2]) -> Step {
        let program = self.program;
        let slots: Vec<_> = program
            .outcomes(control)
            .map(|outcome| self.assign(outcome))
            .collect();
        let bodies = blocks.map(|block| {
            for (&result, &slot) in program[block].results.iter().zip(&slots) {
                self.set_destination(result, slot);
            }
            self.block(block, Pass::default())
        });
        Step::Branch {
            predicate: self.slot(predicate),
            bodies,
        }
    }

    fn repeat(&mut self, control: Value, repeat: &Loop) -> Vec<Step> {
        let program = self.program;
        let only_kernels = self
            .schedule
            .tasks(repeat.body)
            .iter()
            .all(|task| match *task {
                Task::Fused(_) => true,
                Task::Alone(value) => {
                    matches!(program[value].op, Op::ScatterAdd { .. } | Op::Cumsum { .. })
                }
            });

        let homes: Vec<_> = repeat
            .initial
            .iter()
            .map(|&initial| self.slot(initial))
            .collect();
        let partners = if only_kernels {
            self.partners(repeat)
        } else {
            HashMap::new()
        };
        let mut spares = Vec::new();
        for (index, outcome) in program.outcomes(control).enumerate() {
            let (state, result) = (repeat.state[index], program[repeat.body].results[index]);
            self.slot_of[outcome.0] = Some(homes[index]);
            spares.push(match partners.get(&index) {
                Some(&partner) => homes[partner],
                None if self.schedule.can_overwrite(state, result) => homes[index],
                None => self.scratch(program[state].bytes()),
            });
        }

        let enter = self.slot(repeat.enter);
        let pass = Pass {
            again: Some(repeat.again),
            skippable: only_kernels,
            only_if: None,
        };
        let mut body = self.pass(repeat, &homes, &spares, pass);
        let mut after = Vec::new();
        if only_kernels {
            let continued = self.slot(repeat.again);
            body.extend(self.pass(
                repeat,
                &spares,
                &homes,
                Pass {
                    only_if: Some(continued),
                    ..pass
                },
            ));
            let flags = Some([enter, continued]);
            for (index, (&spare, &home)) in spares.iter().zip(&homes).enumerate() {
                after.extend(match partners.get(&index) {
                    None => self.copies(&[spare], &[home], flags),
                    Some(&partner) if partner < index => continue,
                    Some(_) => {
                        let held = self.scratch(self.plan.slots[home.0].bytes);
                        self.copies(&[home, spare, held], &[held, home, spare], flags)
                    }
                });
            }
        } else {
            let copies = self.copies(&spares, &homes, None);
            self.plan.state_copies += copies.len();
            body.extend(copies);
        }
        after.insert(0, Step::Loop { enter, body });
        after
    }

    /// The positions in the state that trade slots on each pass, each with the other.
    fn partners(&self, repeat: &Loop) -> HashMap<usize, usize> {
        let (program, results) = (self.program, &self.program[repeat.body].results);
        let mut partners = HashMap::new();
        for (older, &result) in results.iter().enumerate() {
            let source = program
                .copied_from(result)
                .filter(|&source| !program[source].is_scalar());
            // The state's values are in program order.
            if let Some(Ok(newer)) = source.map(|source| repeat.state.binary_search(&source))
                && newer != older
                && !partners.contains_key(&older)
                && !partners.contains_key(&newer)
                && self
                    .schedule
                    .can_overwrite(repeat.state[older], results[newer])
            {
                partners.extend([(older, newer), (newer, older)]);
            }
        }
        partners
    }

    fn pass(&mut self, repeat: &Loop, from: &[Slot], to: &[Slot], pass: Pass) -> Vec<Step> {
        for (index, state) in repeat.state.iter().enumerate() {
            self.slot_of[state.0] = Some(from[index]);
            self.set_destination(self.program[repeat.body].results[index], to[index]);
        }
        self.block(repeat.body, pass)
    }

    fn copies(&mut self, from: &[Slot], to: &[Slot], flags: Option<[Slot; 2]>) -> Vec<Step> {
        let moved = from.iter().zip(to).filter(|(from, to)| from != to);
        let copy = |(&from, &to): (&Slot, &Slot)| {
            self.launch(emit::copy_state(
                from,
                to,
                self.plan.slots[from.0].bytes,
                flags,
            ))
        };
        moved.map(copy).collect()
    }
}
