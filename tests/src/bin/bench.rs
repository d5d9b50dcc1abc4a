//! Measures one benchmark case and prints its JSON lines. `run.sh` selects the cases.

use anyhow::{Context, Result, bail};
use cuda_graph_tests::bench::cases;

#[cfg(feature = "cuda")]
cuda_graph_candle::install_hooks!();

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    match args.as_slice() {
        [flag] if flag == "--list" => cases().for_each(|case| println!("{}", case.name)),
        [flag] if flag == "--list-optimized" => {
            let optimized = cases().filter(|case| case.is_optimized);
            optimized.for_each(|case| println!("{}", case.name));
        }
        #[cfg(feature = "cuda")]
        [flag] if flag == "--serve" => cuda_graph_tests::bench::serve()?,
        [name] => {
            let case = cases()
                .find(|case| name == case.name)
                .with_context(|| format!("no case is named {}: see --list", name.display()))?;
            for measurement in (case.run)()? {
                println!("{}", measurement.to_json(case.name));
            }
        }
        _ => bail!("usage: bench {{--list | --list-optimized | CASE}}"),
    }
    Ok(())
}
