//! A graph as a tree of steps over a few integers, and what it does to them on the CPU.

use std::collections::BTreeSet;

pub const CELLS: usize = 8;
/// A loop goes on unless its cell is a multiple of this.
pub const LOOP_CHOICES: u32 = 3;

pub type Cells = [u32; CELLS];

#[derive(Clone, Debug)]
pub enum Step {
    Leaf(Leaf),
    /// No two branches share a cell, so they can be evaluated one after the other.
    Fork(Vec<Vec<Step>>),
    Child(Vec<Step>),
    /// Decided by the value that `cell` has when it is reached.
    Conditional {
        control: Control,
        cell: usize,
        bodies: Vec<Vec<Step>>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    If,
    IfElse,
    Switch,
    While { cap: u32 },
}

#[derive(Clone, Debug)]
pub struct Leaf {
    /// Unique in a script.
    pub label: String,
    pub work: Work,
    pub is_captured: bool,
    pub is_enabled: bool,
    /// The cells that it may touch without racing another branch.
    pub allowed: Vec<usize>,
    pub to: usize,
    pub from: Source,
    pub salt: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Mix,
    Copy,
    Fill,
    /// A mix whose source passes through a temporary.
    Staged,
}

#[derive(Clone, Copy, Debug)]
pub enum Source {
    Cell(usize),
    /// A buffer with this value, which only the node keeps alive.
    Fresh(u32),
}

impl Control {
    /// The flag is the cell modulo this. A switch gets one value that picks no case.
    pub fn choices(self, bodies: usize) -> u32 {
        match self {
            Self::If | Self::IfElse => 2,
            Self::Switch => bodies as u32 + 1,
            Self::While { .. } => LOOP_CHOICES,
        }
    }
}

/// Every leaf, at any depth.
pub fn leaves(steps: &mut [Step]) -> Vec<&mut Leaf> {
    let mut found = Vec::new();
    for step in steps {
        match step {
            Step::Leaf(leaf) => found.push(leaf),
            Step::Child(steps) => found.extend(leaves(steps)),
            Step::Fork(bodies) | Step::Conditional { bodies, .. } => {
                found.extend(bodies.iter_mut().flat_map(|steps| leaves(steps)));
            }
        }
    }
    found
}

#[derive(Debug, Default)]
pub struct Machine {
    pub cells: Cells,
    /// What has run, not merely been built.
    pub forms: BTreeSet<String>,
}

impl Machine {
    /// `place` names what holds the steps.
    pub fn run(&mut self, steps: &[Step], place: &str) {
        for step in steps {
            let form = match step {
                Step::Leaf(leaf) => self.leaf(leaf),
                Step::Fork(branches) => {
                    branches.iter().for_each(|steps| self.run(steps, "fork"));
                    "fork"
                }
                Step::Child(steps) => {
                    self.run(steps, "child");
                    "child"
                }
                Step::Conditional {
                    control,
                    cell,
                    bodies,
                } => self.conditional(*control, *cell, bodies),
            };
            self.forms.insert(format!("{form} in {place}"));
        }
    }

    fn leaf(&mut self, leaf: &Leaf) -> &'static str {
        if !leaf.is_enabled {
            self.forms.insert("disabled node".into());
            return "nothing";
        }
        let from = match leaf.from {
            Source::Cell(cell) => self.cells[cell],
            Source::Fresh(value) => value,
        };
        let to = &mut self.cells[leaf.to];
        let mixed = to.wrapping_mul(2_654_435_761).wrapping_add(from) ^ leaf.salt;
        *to = match leaf.work {
            Work::Mix | Work::Staged => mixed ^ (mixed >> 15),
            Work::Copy => from,
            Work::Fill => leaf.salt,
        };
        match leaf.work {
            _ if leaf.is_captured => "segment",
            Work::Mix => "kernel",
            Work::Copy => "copy",
            Work::Fill => "fill",
            Work::Staged => "temporary",
        }
    }

    fn conditional(&mut self, control: Control, cell: usize, bodies: &[Vec<Step>]) -> &'static str {
        let flag = |machine: &Self| machine.cells[cell] % control.choices(bodies.len());
        let (form, body) = match control {
            Control::If => ("if", bodies.get(usize::from(flag(self) == 0))),
            Control::IfElse => ("if-else", bodies.get(usize::from(flag(self) == 0))),
            Control::Switch => ("switch", bodies.get(flag(self) as usize)),
            Control::While { cap } => {
                let mut passes = 0;
                while passes < cap && flag(self) != 0 {
                    self.run(&bodies[0], "loop");
                    passes += 1;
                }
                let ending = match passes {
                    0 => "loop not entered",
                    _ if flag(self) == 0 => "loop ended by its flag",
                    _ => "loop ended by its cap",
                };
                self.forms.insert(ending.into());
                return "loop";
            }
        };
        self.forms.insert(format!("{form} on {}", flag(self)));
        if let Some(steps) = body {
            self.forms
                .extend(steps.is_empty().then(|| "empty body".into()));
            self.run(steps, "branch");
        }
        form
    }
}
