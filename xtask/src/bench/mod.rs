//! Runs the benchmarks and publishes their figures.

mod chart;
mod results;
mod tables;
mod targets;

use std::path::{self, Path};

use anyhow::{Context, Result};

use self::results::Results;
use crate::runner::{self, RunArgs, Suite};
use crate::workspace::Workspace;

const PAGE: &str = "docs/benchmarks.md";
const CHART: &str = "docs/images/speed.svg";
const START: &str = "<!-- results: start -->";
const END: &str = "<!-- results: end -->";

/// Publishes the results in `from`, or else those of a new run. Returns whether that run passed; a
/// missed target is a result like any other.
pub fn run(workspace: &Workspace, from: Option<&Path>, args: &RunArgs) -> Result<bool> {
    let sh = &workspace.sh;
    let file = match from {
        Some(file) => path::absolute(file)?,
        None => {
            let file = args.out(workspace)?.join("bench.jsonl");
            if !runner::run_in_place(workspace, Suite::Bench, args)? {
                eprintln!("The run failed, so {PAGE} is as it was. --from publishes a failed run.");
                return Ok(false);
            }
            file
        }
    };
    let results = Results::parse(&sh.read_file(&file)?)
        .with_context(|| format!("cannot use {}", file.display()))?;
    let tables = tables::render(&results);
    sh.write_file(PAGE, splice(&sh.read_file(PAGE)?, &tables)?)?;
    sh.write_file(CHART, chart::render(&results))?;
    println!("{tables}\nWrote {PAGE} and {CHART}");
    Ok(true)
}

fn splice(page: &str, tables: &str) -> Result<String> {
    let (before, (_, after)) = (page.split_once(START))
        .and_then(|(before, rest)| Some((before, rest.split_once(END)?)))
        .with_context(|| format!("{PAGE} needs the lines {START} and {END}"))?;
    Ok(format!("{before}{START}\n{tables}{END}{after}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_text_between_the_markers_changes() {
        let page = |tables| format!("above\n{START}\n{tables}{END}\nbelow\n");
        assert_eq!(splice(&page("old\n"), "new\n").unwrap(), page("new\n"));
        assert!(splice(&format!("{END}\n{START}\n"), "new\n").is_err());
    }
}
