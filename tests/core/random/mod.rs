//! Seeded random graphs, updates and drops, against the same steps done on the CPU.

mod model;
mod player;
mod script;

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use cuda_graph_tests::gpu::Gpu;

use self::model::{Leaf, Work};
pub use self::player::Stage;
use self::script::{Action, Script};
use crate::support::{allocated_bytes, memory_returns_to};

const SEEDS: Range<u64> = 0..100;

/// `RANDOM_SEEDS=FIRST..END` plays others, such as those that a soak printed last.
fn seeds() -> Result<Range<u64>> {
    let Ok(text) = std::env::var("RANDOM_SEEDS") else {
        return Ok(SEEDS);
    };
    let (first, end) = text.split_once("..").context("RANDOM_SEEDS is no range")?;
    Ok(first.parse()?..end.parse()?)
}

#[test]
#[ignore = "needs a GPU"]
fn random_graphs_updates_and_drops_agree_with_the_cpu() -> Result<()> {
    let gpu = Gpu::new()?;
    let (stage, before) = (Stage::new(&gpu)?, allocated_bytes(&gpu)?);
    let streams = [gpu.stream.clone(), gpu.context.new_stream()?];
    let failures: Vec<_> = seeds()?
        .filter_map(|seed| Some(format!("{:#}", stage.play(seed, &streams).err()?)))
        .collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    ensure!(stage.updated_in_place() > 0, "every update was refused");
    stage.empties()?;
    memory_returns_to(&gpu, before)
}

/// What kind of action `action` is, if it is one that the coverage test asks for.
fn form_of(action: &Action, next: &Action) -> Option<String> {
    let node = |leaf: &Leaf| match (leaf.is_captured, leaf.work) {
        (true, Work::Copy) => "captured copy",
        (true, Work::Fill) => "captured fill",
        (true, _) => "captured kernel",
        (false, Work::Copy) => "copy",
        (false, Work::Fill) => "fill",
        (false, _) => "kernel",
    };
    Some(match (action, next) {
        (Action::Set(_, leaf), _) if !leaf.is_enabled => "set a disabled node".into(),
        (Action::Set(_, leaf), _) => format!("set a {}", node(leaf)),
        (Action::Enable(_, leaf), _) if leaf.is_enabled => "enable a node".into(),
        (Action::Enable(_, leaf), _) => format!("disable a {}", node(leaf)),
        (Action::Nest(..), _) => "nest a graph".into(),
        (Action::Replace { .. }, _) => "update to another graph".into(),
        (Action::Update(_, steps), _) => {
            match model::leaves(&mut steps.clone())
                .iter()
                .all(|l| l.is_enabled)
            {
                true => "update".into(),
                false => "update with a disabled node".into(),
            }
        }
        (Action::DropGraph(_), Action::Launch { .. }) => "launch after dropping a graph".into(),
        (Action::DropExecutable(_), Action::DropGraph(_)) => "drop a graph last".into(),
        (Action::Launch { executable, .. }, Action::DropExecutable(dropped))
            if executable == dropped =>
        {
            "drop an executable just after its launch".into()
        }
        _ => return None,
    })
}

#[test]
fn the_seeds_reach_every_form_in_every_place() {
    let mut reached = BTreeSet::new();
    for script in SEEDS.map(Script::new) {
        let pairs = script.actions.windows(2);
        reached.extend(pairs.filter_map(|pair| form_of(&pair[0], &pair[1])));
        reached.extend(script.forms);
    }

    let mut wanted = Vec::from(
        [
            "if on 0",
            "if on 1",
            "if-else on 0",
            "if-else on 1",
            "switch on 0",
            "switch on 1",
            "switch on 2",
            "switch on 3",
            "loop not entered",
            "loop ended by its flag",
            "loop ended by its cap",
            "empty body",
            "disabled node",
            "set a disabled node",
            "enable a node",
            "nest a graph",
            "update",
            "update with a disabled node",
            "update to another graph",
            "launch after dropping a graph",
            "drop a graph last",
            "drop an executable just after its launch",
        ]
        .map(String::from),
    );
    let leaves = ["kernel", "copy", "fill", "segment", "temporary"];
    let holders = ["fork", "child", "if", "if-else", "switch", "loop"];
    for place in ["graph", "fork", "child", "branch", "loop"] {
        let forms = leaves.iter().chain(&holders);
        wanted.extend(forms.map(|form| format!("{form} in {place}")));
    }
    for kind in ["kernel", "copy", "fill"] {
        for action in ["set a", "set a captured", "disable a", "disable a captured"] {
            wanted.push(format!("{action} {kind}"));
        }
    }
    wanted.retain(|form| !reached.contains(form));
    assert!(wanted.is_empty(), "no seed reaches {wanted:?}");
}
