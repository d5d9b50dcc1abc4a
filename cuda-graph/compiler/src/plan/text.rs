//! A plan as text: a line for each step, with the memory that it reads and writes.

use std::fmt::{self, Display, Formatter};

use super::{DevicePlan, Home, Step};
use crate::emit::{Argument, Slot};

impl Display for DevicePlan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_steps(f, &self.steps, 0)?;
        writeln!(f, "workspace: {} bytes", self.workspace_bytes)
    }
}

impl DevicePlan {
    fn write_steps(&self, f: &mut Formatter<'_>, steps: &[Step], indent: usize) -> fmt::Result {
        for step in steps {
            let line = match step {
                Step::Launch(launch) => {
                    let read = |argument: &Argument| match *argument {
                        Argument::Read(slot) => Some(slot),
                        _ => None,
                    };
                    format!(
                        "{} <<<{}×{}>>> ({}) -> ({})",
                        self.sources[launch.source].name,
                        launch.grid.0,
                        launch.grid.1,
                        self.list(launch.arguments.iter().filter_map(read)),
                        self.list(launch.written()),
                    )
                }
                Step::Product(product) => format!(
                    "dot ({}) -> ({})",
                    self.list(product.factors.map(|(slot, _)| slot)),
                    self.list([product.output]),
                ),
                Step::Together(_) => "side by side".into(),
                Step::Loop { enter, .. } => format!("loop if {}", self.list([*enter])),
                Step::Branch { predicate, .. } => format!("if {}", self.list([*predicate])),
            };
            writeln!(f, "{:indent$}{line}", "")?;
            for (index, body) in step.bodies().iter().enumerate() {
                if index > 0 {
                    writeln!(f, "{:indent$}else", "")?;
                }
                self.write_steps(f, body, indent + 2)?;
            }
        }
        Ok(())
    }

    /// Names the slots, apart from tickets and empty parts of the workspace.
    fn list(&self, slots: impl IntoIterator<Item = Slot>) -> String {
        let name = |slot: Slot| match (&self.slots[slot.0].home, self.slots[slot.0].bytes) {
            (Home::Input(index), _) => Some(format!("input {index}")),
            (Home::Output(index), _) => Some(format!("output {index}")),
            (Home::Constant(_), _) => Some("constant".into()),
            (Home::Workspace { offset }, bytes @ 1..) => {
                Some(format!("{offset}..{}", offset + bytes))
            }
            _ => None,
        };
        Vec::from_iter(slots.into_iter().filter_map(name)).join(", ")
    }
}
