//! The examples' launcher, rendezvous and watchdog, with real processes on loopback and no GPU.
//!
//! Each test starts copies of itself, which take the part of the ranks.
#![cfg(target_os = "linux")]

#[path = "../examples/common/ranks.rs"]
mod ranks;

use std::mem::ManuallyDrop;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use cuda_graph::BoxError;
use ranks::{Options, Rank};

/// For the tests in which the limit must pass.
const SHORT: Duration = Duration::from_secs(3);
const LONG: Duration = Duration::from_secs(60);

fn options(time_limit: Duration) -> Options {
    let test = thread::current().name().unwrap().into();
    Options {
        ranks: Some(3),
        time_limit,
        child_arguments: vec!["--exact".into(), test, "--nocapture".into()],
    }
}

/// In a copy, runs `work` as a rank and exits. In the test itself, does nothing.
fn as_rank(time_limit: Duration, work: impl FnOnce(&Rank) -> Result<(), BoxError>) {
    if env::var_os("RANK").is_some() {
        let result = ranks::run(&options(time_limit), work);
        std::process::exit(
            result
                .inspect_err(|error| eprintln!("{error}"))
                .is_err()
                .into(),
        );
    }
}

/// A port for 127.0.0.2. It stays bound on 127.0.0.1, so that no other test is given it.
fn free_port() -> String {
    let listener = ManuallyDrop::new(TcpListener::bind("127.0.0.1:0").unwrap());
    listener.local_addr().unwrap().port().to_string()
}

/// One of three ranks, started as on a machine of its own.
fn start(index: usize, port: &str, changes: &[(&str, &str)]) -> Child {
    Command::new(env::current_exe().unwrap())
        .args(options(LONG).child_arguments)
        .env("RANK", index.to_string())
        .envs([("WORLD_SIZE", "3"), ("LOCAL_RANK", "0")])
        .envs([("MASTER_ADDR", "127.0.0.2"), ("MASTER_PORT", port)])
        .envs(changes.iter().copied())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

fn start_all<const N: usize>(indices: [usize; N]) -> [Child; N] {
    let port = free_port();
    indices.map(|index| start(index, &port, &[]))
}

fn assert_all_fail(children: impl IntoIterator<Item = Child>, cause: &str) {
    for child in children {
        let output = child.wait_with_output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{said}");
        assert!(said.contains(cause), "no {cause:?} in {said:?}");
    }
}

fn hang() -> ! {
    loop {
        thread::park();
    }
}

#[test]
fn launched_ranks_share_bytes_and_finish() {
    let work = |rank: &Rank| {
        assert_eq!(rank.count, 3);
        assert_eq!(env::var("NCCL_SOCKET_IFNAME")?, "lo");
        for bytes in [(0..=255).collect(), Vec::new()] {
            assert_eq!(rank.broadcast(|| Ok(bytes.clone()))?, bytes);
            rank.barrier()?;
        }
        Ok(())
    };
    ranks::run(&options(LONG), work).unwrap();
}

#[test]
fn a_rank_that_makes_progress_may_outlast_the_limit_and_the_others() {
    let work = |rank: &Rank| {
        for _ in 0..if rank.index == 1 { 15 } else { 0 } {
            thread::sleep(SHORT / 10);
            rank.progress();
        }
        Ok(())
    };
    ranks::run(&options(SHORT), work).unwrap();
}

#[test]
fn the_launcher_names_the_status_of_a_rank_that_died() {
    as_rank(LONG, |rank| match rank.index {
        2 => std::process::exit(7),
        _ => hang(),
    });
    let error = ranks::run(&options(LONG), |_| unreachable!()).unwrap_err();
    let error = error.to_string();
    assert!(
        error.contains("rank 2 ended with exit status: 7"),
        "{error}"
    );
    assert!(!error.contains("killed"), "{error}");
}

#[test]
fn a_death_ends_the_others() {
    as_rank(LONG, |rank| match rank.index {
        2 => std::process::exit(0),
        _ => hang(),
    });
    let [first, second, mut dead] = start_all([0, 1, 2]);
    assert_all_fail([first, second], "rank 2 died");
    dead.wait().unwrap();
}

#[test]
fn the_death_of_rank_0_ends_the_others() {
    as_rank(LONG, |rank| match rank.index {
        0 => std::process::exit(0),
        _ => hang(),
    });
    let [mut dead, second, third] = start_all([0, 1, 2]);
    assert_all_fail([second, third], "rank 0 died");
    dead.wait().unwrap();
}

#[test]
fn an_error_reaches_every_rank() {
    as_rank(LONG, |rank| match rank.index {
        1 => Err("out of luck".into()),
        _ => hang(),
    });
    assert_all_fail(start_all([0, 1, 2]), "rank 1 failed: out of luck");
}

#[test]
fn a_stuck_rank_ends_the_others() {
    as_rank(SHORT, |rank| match rank.index {
        1 => hang(),
        _ => Ok(()),
    });
    assert_all_fail(start_all([0, 1, 2]), "rank 1 made no progress");
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    as_rank(SHORT, |_| Ok(()));
    let (without_2, without_0) = (start_all([0, 1]), start_all([1]));
    assert_all_fail(without_2, "rank 2 did not arrive");
    assert_all_fail(without_0, "rank 0 did not arrive");
}

#[test]
fn ranks_that_disagree_are_refused() {
    as_rank(LONG, |_| Ok(()));
    assert_all_fail(start_all([0, 1, 1]), "two processes have RANK=1");
    let port = free_port();
    let pair = [
        start(0, &port, &[]),
        start(1, &port, &[("WORLD_SIZE", "2")]),
    ];
    assert_all_fail(pair, "WORLD_SIZE is 2 on rank 1, but 3 on rank 0");
}

#[test]
fn bad_variables_are_named() {
    as_rank(LONG, |_| Ok(()));
    for (name, value, cause) in [
        ("RANK", "3", "RANK is 3, but must be below"),
        ("RANK", "first", "RANK cannot be \"first\""),
        ("WORLD_SIZE", "0", "WORLD_SIZE is 0"),
        ("LOCAL_RANK", "-1", "LOCAL_RANK cannot be"),
        ("MASTER_ADDR", "", "MASTER_ADDR is not set"),
        ("MASTER_PORT", "0", "MASTER_PORT cannot be"),
        ("MASTER_PORT", "65536", "MASTER_PORT cannot be"),
    ] {
        assert_all_fail([start(0, &free_port(), &[(name, value)])], cause);
    }
}
