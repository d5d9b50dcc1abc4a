//! Puts consecutive steps that do not depend on each other side by side.
//!
//! This comes before the workspace is laid out, while distinct slots are still distinct memory.

use std::collections::HashSet;

use super::{Home, Region, Step};
use crate::emit::{Argument, Slot};

/// The most steps side by side. More would rarely run at once, and would keep more temporaries
/// alive together.
const MAX_WIDTH: usize = 8;

pub(super) fn group(steps: &mut Vec<Step>, slots: &mut Vec<Region>) {
    Grouper {
        slots,
        tickets: Vec::new(),
    }
    .group(steps);
}

struct Grouper<'a> {
    slots: &'a mut Vec<Region>,
    /// Kernels that run together cannot share tickets, so the nth of them gets the nth of these.
    tickets: Vec<Slot>,
}

#[derive(Default)]
struct Group {
    steps: Vec<Step>,
    touched: HashSet<Slot>,
    written: HashSet<Slot>,
}

impl Grouper<'_> {
    fn group(&mut self, steps: &mut Vec<Step>) {
        let mut open = Group::default();
        for mut step in std::mem::take(steps) {
            let written = match &mut step {
                Step::Launch(launch) => launch.written().collect(),
                Step::Product(product) => vec![product.output],
                Step::Together(body) | Step::Loop { body, .. } => {
                    self.group(body);
                    steps.extend(self.close(&mut open).into_iter().chain([step]));
                    continue;
                }
                Step::Branch { bodies, .. } => {
                    bodies.iter_mut().for_each(|body| self.group(body));
                    steps.extend(self.close(&mut open).into_iter().chain([step]));
                    continue;
                }
            };
            let touched = step.slots();
            // Products share cuBLAS's workspace.
            let is_product = |step: &Step| matches!(step, Step::Product(_));
            if open.steps.len() == MAX_WIDTH
                || (is_product(&step) && open.steps.iter().any(is_product))
                || touched.iter().any(|slot| open.written.contains(slot))
                || written.iter().any(|slot| open.touched.contains(slot))
            {
                steps.extend(self.close(&mut open));
            }
            let is_data = |slot: &Slot| !self.is_tickets(*slot);
            open.written.extend(written.into_iter().filter(is_data));
            open.touched.extend(touched.into_iter().filter(is_data));
            open.steps.push(step);
        }
        steps.extend(self.close(&mut open));
    }

    fn is_tickets(&self, slot: Slot) -> bool {
        matches!(self.slots[slot.0].home, Home::Tickets)
    }

    fn close(&mut self, group: &mut Group) -> Option<Step> {
        let mut steps = std::mem::take(group).steps;
        if steps.len() < 2 {
            return steps.pop();
        }
        let mut taken = 0;
        for step in &mut steps {
            let Step::Launch(launch) = step else { continue };
            for argument in &mut launch.arguments {
                if let Argument::Write(slot) = argument
                    && self.is_tickets(*slot)
                {
                    *slot = self.nth_tickets(taken, *slot);
                    taken += 1;
                }
            }
        }
        Some(Step::Together(steps))
    }

    fn nth_tickets(&mut self, index: usize, first: Slot) -> Slot {
        if self.tickets.is_empty() {
            self.tickets.push(first);
        }
        if index == self.tickets.len() {
            let bytes = self.slots[first.0].bytes;
            self.tickets.push(Slot(self.slots.len()));
            self.slots.push(Region {
                home: Home::Tickets,
                bytes,
            });
        }
        self.tickets[index]
    }
}
