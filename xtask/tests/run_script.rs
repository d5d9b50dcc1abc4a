//! `run.sh` on stand-in programs. A mistake in it would otherwise show only on a GPU host.
#![cfg(target_os = "linux")]

use std::fs;
use std::path::Path;

use anyhow::Result;
use cargo_metadata::MetadataCommand;
use tempfile::TempDir;
use xshell::{Shell, cmd};

/// Speaks libtest's command line. Tests leave a mark while they run, which `exclusive` looks for.
const TESTS: &str = r#"
if [[ $1 == --list ]]; then
  printf '%s: test\n' good::{exclusive,meet_a,meet_b,default_stream,fault} bad::{panic,crash,hang,quit,toolkit}
  printf '\n9 tests, 0 benchmarks\n'
  exit
fi
touch "running-$3"
case $3 in
  good::exclusive) [[ $(echo running-good*) == "running-$3" ]] || exit 1 ;;
  good::meet_?) touch "$3"; until [[ -e good::meet_a && -e good::meet_b ]]; do sleep 0.05; done; sleep 0.3 ;;
  good::default_stream) [[ -f $MINILM_DIR/config.json ]] || exit 1 ;;
  bad::panic) seq 2000; echo 'left != right' >&2; exit 101 ;;
  bad::crash) kill -SEGV $$ ;;
  bad::hang) echo 'about to hang'; sleep 60 ;;
  bad::quit) exit 0 ;;
esac
rm "running-$3"
echo 'test result: ok. 1 passed; 0 failed'
"#;

const CLASSES: &str = "\
# A comment.
alone: watches memory
  core::good::exclusive

unsanitized: on purpose
  core::good::fault
  absent::a_test
  example::absent
no-gpu: CI runs it
  core::bad::toolkit
";

const BENCH: &str = r#"
case $1 in
  --list) printf '%s\n' fast other wrong ;;
  --list-optimized) echo other ;;
  wrong) echo 'replay gave 1'; exit 1 ;;
  *) echo chatter; echo '{"chatter":1}'; echo "{\"case\":\"$1\"}"; echo "alone: ${BENCH_ONLY_OPTIMIZED-}, profile: ${BENCH_PROFILE-}" ;;
esac
"#;

const HEADER: &str = "commit: abc\ngpu: Fake GPU\ndriver: 1.2\n";

struct Host {
    sh: Shell,
    _dir: TempDir,
}

impl Host {
    fn new() -> Result<Self> {
        let (sh, dir) = (Shell::new()?, tempfile::tempdir()?);
        // Paths with spaces must work.
        sh.change_dir(sh.create_dir(dir.path().join("a host"))?);
        let tools = sh.current_dir().join("bin");
        sh.set_var("PATH", format!("{}:{}", tools.display(), sh.var("PATH")?));
        sh.copy_file(Path::new(env!("CARGO_MANIFEST_DIR")).join("run.sh"), ".")?;
        sh.write_file("commit", "abc\n")?;
        sh.write_file("test-classes.txt", CLASSES)?;
        sh.write_file("minilm/config.json", "")?;
        sh.write_file("peers/a_peer.py", "")?;
        let host = Self { sh, _dir: dir };
        host.script("programs/tests/core", TESTS)?;
        host.script("programs/examples/good", "")?;
        host.script("programs/bench", BENCH)?;
        host.script("programs/demo", r#"echo "embedded with $*""#)?;
        host.script("bin/nvidia-smi", "echo 'Fake GPU, 1.2'")?;
        host.script("bin/python3", r#"echo "{\"peer\":\"${*: -1}\"}""#)?;
        host.script(
            "bin/compute-sanitizer",
            r#"while [[ $1 == --* ]]; do shift 2; done; "$@" || exit; [[ $* != *meet_b* ]] || exit 99"#,
        )?;
        Ok(host)
    }

    fn script(&self, path: &str, body: &str) -> Result<()> {
        // Copied by another process: a file that this one held open for writing while a sibling test
        // forked could not be executed.
        let script = format!("#!/usr/bin/env bash\n{body}\n");
        self.sh.write_file("draft", script)?;
        Ok(cmd!(self.sh, "install -D draft {path}").quiet().run()?)
    }

    /// Whether `run.sh` succeeded, and what it printed.
    fn run(&self, args: &str) -> Result<(bool, String)> {
        let args = args.split(' ');
        let output = cmd!(self.sh, "bash run.sh {args...} --out out")
            .ignore_status()
            .output()?;
        let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
        Ok((output.status.success(), printed))
    }

    fn result(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(
            self.sh.current_dir().join("out").join(name),
        )?)
    }
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

#[test]
fn tests_run_side_by_side_and_exclusive_ones_alone() -> Result<()> {
    let host = Host::new()?;
    let (passed, printed) = host.run("test good --jobs 4")?;
    let report = host.result("tests.txt")?;
    assert!(passed, "{printed}");
    assert!(
        report.starts_with(HEADER) && report.ends_with("\n6 passed, 0 failed\n"),
        "{report}"
    );
    Ok(())
}

#[test]
fn every_way_to_fail_is_counted_and_explained() -> Result<()> {
    let host = Host::new()?;
    let (passed, printed) = host.run("test bad,example,typo --time-limit 3")?;
    assert!(!passed);
    for text in [printed, host.result("tests.txt")?] {
        assert!(text.ends_with("\n1 passed, 5 failed\n"), "{text}");
        assert_mentions(
            &text,
            &[
                "core::bad::panic: exit status 101",
                "lines left out]",
                "left != right",
                "core::bad::crash: killed by SIGSEGV",
                "core::bad::hang: no result within 3 s",
                "about to hang",
                "core::bad::quit: ended without a result",
                "filter typo: matches nothing",
            ],
        );
    }
    Ok(())
}

#[test]
fn what_a_test_starts_ends_with_it() -> Result<()> {
    // Each process holds the lock for as long as it lives.
    let lock = "exec 9>lock; flock 9; trap '' TERM";
    for (children, problem) in [
        (
            "(sleep 60 &); setsid bash -c '(sleep 60 &); sleep 60' & wait",
            "no result within 3 s",
        ),
        ("sleep 60 & exit 1", "exit status 1"),
    ] {
        let host = Host::new()?;
        host.script("programs/examples/ranks", &format!("{lock}; {children}"))?;
        assert_mentions(&host.run("test ranks --time-limit 3")?.1, &[problem]);
        assert!(host.sh.path_exists("lock"));
        cmd!(host.sh, "flock --wait 20 lock true").quiet().run()?;
    }
    Ok(())
}

#[test]
fn libraries_come_from_python_only_if_the_system_lacks_them() -> Result<()> {
    let host = Host::new()?;
    host.sh.set_var("LD_LIBRARY_PATH", "");
    for file in [
        "nccl/lib/libnccl.so.2",
        "cudnn/lib/libcudnn.so.9",
        "cudnn/lib/libcudnn_ops.so.9",
    ] {
        host.sh.write_file(format!("nvidia.{file}"), "python ")?;
    }
    host.sh.write_file("libnccl.so.2", "system ")?;
    host.sh.write_file("own/libnccl.so.2", "own ")?;
    host.sh.write_file("programs/libpython_host.so", "host")?;
    host.script(
        "bin/python3",
        r#"read -r _ package _ <<<"$2"; echo "$PWD/$package""#,
    )?;
    host.script("bin/ldconfig", "")?;
    let load = r#"
IFS=:
for file in libnccl.so libcudnn.so.9 libcudnn_ops.so.9; do
  for folder in $LD_LIBRARY_PATH; do cat "$folder/$file" 2>/dev/null && break; done
done
cat "$PYTHON_HOST_LIBRARY""#;
    host.script("programs/examples/load", load)?;
    let loaded = || {
        host.run("test load --show-output")
            .and_then(|_| host.result("tests.txt"))
    };
    assert_mentions(&loaded()?, &["python python python host"]);

    host.script(
        "bin/ldconfig",
        "echo 'libnccl.so.2 (libc6) => libnccl.so.2'",
    )?;
    assert_mentions(&loaded()?, &["system python python host"]);

    host.sh
        .set_var("LD_LIBRARY_PATH", host.sh.current_dir().join("own"));
    assert_mentions(&loaded()?, &["own python python host"]);
    Ok(())
}

#[test]
fn a_program_that_cannot_start_is_a_failure() -> Result<()> {
    let host = Host::new()?;
    host.script(
        "programs/tests/core",
        "echo 'no libcuda.so.1' >&2; exit 127",
    )?;
    let (passed, printed) = host.run("test")?;
    assert!(!passed);
    assert_mentions(&printed, &["no libcuda.so.1", "1 passed, 1 failed"]);
    Ok(())
}

#[test]
fn the_sanitizer_can_fail_a_test_and_skips_faulting_ones() -> Result<()> {
    let host = Host::new()?;
    assert!(!host.run("sanitize good --jobs 2")?.0);
    assert_mentions(
        &host.result("sanitize.txt")?,
        &[
            HEADER,
            "left out core::good::exclusive: watches memory",
            "left out core::good::fault: on purpose",
            "ok     core::good::default_stream",
            "again  core::good::meet_b, alone",
            "FAILED core::good::meet_b: exit status 99",
            "3 passed, 1 failed",
        ],
    );
    assert!(!host.run("sanitize exclusive")?.0, "nothing ran");
    Ok(())
}

#[test]
fn only_the_list_keeps_a_test_from_the_sanitizer() -> Result<()> {
    let host = Host::new()?;
    let classes = "unsanitized: ranks\n  core::bad::\n  example::good";
    host.sh.write_file("test-classes.txt", classes)?;
    host.script(
        "programs/examples/gated",
        "echo 'while launches block'; exit 101",
    )?;
    let (_, printed) = host.run("sanitize bad,example,fault,exclusive --jobs 1")?;
    assert_mentions(
        &printed,
        &[
            "left out core::bad::crash: ranks",
            "left out example::good: ranks",
            "ok     core::good::exclusive",
            "ok     core::good::fault",
            "FAILED example::gated: exit status 101",
            "3 passed, 1 failed",
        ],
    );
    Ok(())
}

#[test]
fn a_longer_test_outlasts_the_limit() -> Result<()> {
    let host = Host::new()?;
    host.script("programs/examples/slow", "sleep 4")?;
    host.sh
        .write_file("test-classes.txt", "longer: sleeps\n  example::slow\n")?;
    let (passed, printed) = host.run("test slow --time-limit 3")?;
    assert!(passed, "{printed}");
    Ok(())
}

#[test]
fn a_mistake_in_the_list_is_a_failure_whatever_the_filter() -> Result<()> {
    let host = Host::new()?;
    for (classes, message) in [
        (
            "alone: why\n  core::good::meet",
            "core::good::meet: matches no test",
        ),
        (
            "longer: why\n  core::gone::",
            "core::gone::: matches no test",
        ),
        ("lonely: why", "under one: lonely: why"),
        ("alone:", "under one: alone:"),
        ("  core::good::fault", "under one:   core::good::fault"),
    ] {
        host.sh.write_file("test-classes.txt", classes)?;
        let (passed, printed) = host.run("test example")?;
        assert!(!passed, "{printed}");
        assert_mentions(&printed, &[message]);
    }
    Ok(())
}

/// `run.sh` cannot tell a misspelt target from one that its bundle leaves out.
#[test]
fn the_committed_list_is_well_formed_and_names_real_targets() -> Result<()> {
    let classes = include_str!("../test-classes.txt");
    let host = Host::new()?;
    host.sh.remove_path("programs/tests/core")?;
    host.sh.write_file("test-classes.txt", classes)?;
    let (passed, printed) = host.run("test")?;
    assert!(passed, "{printed}");

    let metadata = MetadataCommand::new().no_deps().exec()?;
    let targets = || {
        metadata
            .packages
            .iter()
            .flat_map(|package| &package.targets)
    };
    for entry in classes.lines().filter(|line| line.starts_with(' ')) {
        let exists = match entry.trim().split_once("::").unwrap_or_default() {
            ("example", name) => targets().any(|t| t.is_example() && t.name == name),
            (name, _) => targets().any(|t| t.is_test() && t.name == name),
        };
        assert!(exists, "no target for {entry}");
    }
    Ok(())
}

#[test]
fn a_failed_case_leaves_the_others_measured() -> Result<()> {
    let host = Host::new()?;
    let (passed, printed) = host.run("bench wro,fas")?;
    assert!(!passed);
    assert_mentions(&printed, &["replay gave 1"]);
    let expected = [
        r#"{"commit": "abc", "gpu": "Fake GPU", "driver": "1.2"}"#,
        r#"{"case":"fast"}"#,
        r#"{"case": "wrong", "error": "exit status 1"}"#,
        r#"{"peer":"fast,wrong"}"#,
    ];
    assert_eq!(host.result("bench.jsonl")?, expected.join("\n") + "\n");
    Ok(())
}

#[test]
fn the_optimized_cases_and_their_peer_can_be_chosen() -> Result<()> {
    let host = Host::new()?;
    host.script(
        "bin/python3",
        r#"echo "{\"peer\":\"$PEER_VARIANTS of ${*: -1}\"}""#,
    )?;
    for (args, peers) in [
        ("bench --optimized", "torch-compile-graph of other"),
        ("bench --peers a,b --optimized", "a,b of other"),
    ] {
        let (passed, printed) = host.run(args)?;
        let results = host.result("bench.jsonl")?;
        assert!(passed && !results.contains("fast"), "{printed}");
        assert_mentions(&results, &[r#"{"case":"other"}"#, peers]);
    }
    Ok(())
}

#[test]
fn a_tuning_run_has_no_peers_and_keeps_the_reports() -> Result<()> {
    let host = Host::new()?;
    let (passed, printed) = host.run("bench --tune --profile")?;
    let results = host.result("bench.jsonl")?;
    assert!(passed && results.lines().count() == 2, "{printed}");
    assert_mentions(&host.result("bench.txt")?, &["alone: 1, profile: 1"]);
    Ok(())
}

#[test]
fn the_demo_must_use_the_gpu() -> Result<()> {
    let host = Host::new()?;
    assert!(host.run("demo")?.0);
    assert_mentions(
        &host.result("demo.txt")?,
        &[HEADER, "embedded with --device gpu"],
    );
    Ok(())
}
