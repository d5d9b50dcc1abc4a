//! Makes a seed into actions on graphs and executables, with the values that they must give.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::model::{CELLS, Cells, Control, Leaf, Machine, Source, Step, Work, leaves};

const MOVES: usize = 40;
const DEPTH: usize = 3;

/// Graphs and executables are numbered by their places in two lists, which drops close up.
#[derive(Clone, Debug)]
pub enum Action {
    Build(Vec<Step>),
    /// Builds a graph that has an earlier one as its child, and then these steps.
    Nest(usize, Vec<Step>),
    Instantiate(usize),
    Launch {
        executable: usize,
        on_other_stream: bool,
    },
    /// Gives the node with this leaf's label the leaf's parameters.
    Set(usize, Leaf),
    /// Switches that node on or off, as the leaf says.
    Enable(usize, Leaf),
    /// A whole update from a new graph with the same nodes and edges.
    Update(usize, Vec<Step>),
    /// A whole update from any graph, which mostly needs a new instantiation.
    Replace {
        executable: usize,
        graph: usize,
    },
    DropGraph(usize),
    DropExecutable(usize),
    Check(Cells),
}

#[derive(Debug)]
pub struct Script {
    pub start: Cells,
    pub actions: Vec<Action>,
    /// The forms that its launches run.
    pub forms: BTreeSet<String>,
}

impl Script {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let start = std::array::from_fn(|_| rng.u32(..));
        let mut writer = Writer {
            rng,
            labels: 0,
            graphs: Vec::new(),
            executables: Vec::new(),
            machine: Machine {
                cells: start,
                ..Machine::default()
            },
            actions: Vec::new(),
        };
        (0..MOVES).for_each(|_| writer.make_a_move());
        writer.finish();
        Self {
            start,
            actions: writer.actions,
            forms: writer.machine.forms,
        }
    }
}

struct Writer {
    rng: Rng,
    labels: usize,
    graphs: Vec<Vec<Step>>,
    executables: Vec<Vec<Step>>,
    machine: Machine,
    actions: Vec<Action>,
}

impl Writer {
    fn make_a_move(&mut self) {
        let Some(graph) = self.rng.choice(0..self.graphs.len()) else {
            return self.build();
        };
        let Some(executable) = self.rng.choice(0..self.executables.len()) else {
            return self.instantiate(graph);
        };
        match self.rng.u8(..24) {
            0..2 => self.build(),
            2 => self.nest(graph),
            3..5 => self.instantiate(graph),
            5..11 => self.launch(executable),
            11..14 => self.change_a_node(executable, false),
            14..16 => self.change_a_node(executable, true),
            16..18 => self.update(executable),
            18 => self.replace(executable, graph),
            19 => self.drop_graph(graph),
            20 => self.drop_executable(executable),
            _ => self.actions.push(Action::Check(self.machine.cells)),
        }
    }

    /// Launches each executable and drops everything, in any order and without waiting.
    fn finish(&mut self) {
        while let Some(index) = self
            .rng
            .choice(0..self.graphs.len() + self.executables.len())
        {
            match index.checked_sub(self.graphs.len()) {
                Some(executable) => {
                    self.launch(executable);
                    self.drop_executable(executable);
                }
                None => self.drop_graph(index),
            }
        }
        self.actions.push(Action::Check(self.machine.cells));
    }

    fn build(&mut self) {
        let steps = self.steps(&Vec::from_iter(0..CELLS), DEPTH, 1);
        self.graphs.push(steps.clone());
        self.actions.push(Action::Build(steps));
    }

    fn nest(&mut self, graph: usize) {
        let rest = self.steps(&Vec::from_iter(0..CELLS), 1, 0);
        let child = Step::Child(self.graphs[graph].clone());
        self.graphs.push([vec![child], rest.clone()].concat());
        self.actions.push(Action::Nest(graph, rest));
    }

    fn instantiate(&mut self, graph: usize) {
        self.executables.push(self.graphs[graph].clone());
        self.actions.push(Action::Instantiate(graph));
    }

    fn launch(&mut self, executable: usize) {
        self.machine.run(&self.executables[executable], "graph");
        self.actions.push(Action::Launch {
            executable,
            on_other_stream: self.rng.bool(),
        });
    }

    fn change_a_node(&mut self, executable: usize, switches: bool) {
        let mut candidates = leaves(&mut self.executables[executable]);
        // A temporary's handle is gone once its graph has been built.
        candidates.retain(|leaf| leaf.work != Work::Staged);
        let Some(leaf) = self.rng.choice(candidates) else {
            return;
        };
        self.actions.push(if switches {
            leaf.is_enabled = !leaf.is_enabled;
            Action::Enable(executable, leaf.clone())
        } else {
            draw_parameters(&mut self.rng, leaf);
            Action::Set(executable, leaf.clone())
        });
        self.launch(executable);
    }

    /// Disabled nodes stay disabled, since each has one of its kind at its position.
    fn update(&mut self, executable: usize) {
        let steps = &mut self.executables[executable];
        for leaf in leaves(steps) {
            draw_parameters(&mut self.rng, leaf);
        }
        self.actions.push(Action::Update(executable, steps.clone()));
        self.launch(executable);
    }

    /// Enables every node first, since the model does not know positions in an unrelated graph.
    fn replace(&mut self, executable: usize, graph: usize) {
        for leaf in leaves(&mut self.executables[executable]) {
            if !std::mem::replace(&mut leaf.is_enabled, true) {
                self.actions.push(Action::Enable(executable, leaf.clone()));
            }
        }
        self.executables[executable] = self.graphs[graph].clone();
        self.actions.push(Action::Replace { executable, graph });
        self.launch(executable);
    }

    fn drop_graph(&mut self, graph: usize) {
        self.graphs.remove(graph);
        self.actions.push(Action::DropGraph(graph));
    }

    fn drop_executable(&mut self, executable: usize) {
        self.executables.remove(executable);
        self.actions.push(Action::DropExecutable(executable));
    }

    fn steps(&mut self, allowed: &[usize], depth: usize, fewest: usize) -> Vec<Step> {
        (0..self.rng.usize(fewest..=3))
            .map(|_| self.step(allowed, depth))
            .collect()
    }

    fn step(&mut self, allowed: &[usize], depth: usize) -> Step {
        let Some(depth) = depth.checked_sub(1) else {
            return Step::Leaf(self.leaf(allowed));
        };
        let (control, bodies) = match self.rng.u8(..12) {
            0..2 if allowed.len() > 1 => return self.fork(allowed, depth),
            2 => return Step::Child(self.steps(allowed, depth, 0)),
            3 => (Control::If, 1),
            4 => (Control::IfElse, 2),
            5 => (Control::Switch, self.rng.usize(1..=3)),
            6 => {
                let cap = self.rng.u32(1..=4);
                (Control::While { cap }, 1)
            }
            _ => return Step::Leaf(self.leaf(allowed)),
        };
        Step::Conditional {
            control,
            cell: allowed[self.rng.usize(..allowed.len())],
            bodies: (0..bodies).map(|_| self.steps(allowed, depth, 0)).collect(),
        }
    }

    fn fork(&mut self, allowed: &[usize], depth: usize) -> Step {
        let mut cells = allowed.to_vec();
        self.rng.shuffle(&mut cells);
        let shares = cells.chunks(cells.len().div_ceil(self.rng.usize(2..=3)));
        Step::Fork(shares.map(|own| self.steps(own, depth, 1)).collect())
    }

    fn leaf(&mut self, allowed: &[usize]) -> Leaf {
        // Mostly mixes, since a copy or a fill erases the traces of an earlier mistake.
        let work = match self.rng.u8(..10) {
            0 => Work::Copy,
            1 => Work::Fill,
            2 => Work::Staged,
            _ => Work::Mix,
        };
        self.labels += 1;
        let mut leaf = Leaf {
            label: format!("leaf {}", self.labels),
            work,
            is_captured: work != Work::Staged && self.rng.u8(..3) == 0,
            is_enabled: true,
            allowed: allowed.to_vec(),
            to: 0,
            from: Source::Fresh(0),
            salt: 0,
        };
        draw_parameters(&mut self.rng, &mut leaf);
        leaf
    }
}

fn draw_parameters(rng: &mut Rng, leaf: &mut Leaf) {
    let [to, from] = [(); 2].map(|()| leaf.allowed[rng.usize(..leaf.allowed.len())]);
    (leaf.to, leaf.salt) = (to, rng.u32(..));
    leaf.from = match from == to || rng.u8(..4) == 0 {
        true => Source::Fresh(rng.u32(..)),
        false => Source::Cell(from),
    };
}
