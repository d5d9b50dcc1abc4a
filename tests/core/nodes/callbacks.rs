//! Host callbacks.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use anyhow::Result;
use cuda_graph::{Buffer, Callback, Error, PinnedBuffer};
use cuda_graph_tests::gpu::{Drops, Gpu, values};

use crate::support::{assert_fails, build, run};

#[test]
#[ignore = "needs a GPU"]
fn a_callback_runs_once_a_launch_after_its_maker_is_gone_and_is_dropped_once() -> Result<()> {
    let gpu = Gpu::new()?;
    let (drops, calls) = (Drops::default(), Arc::new(AtomicUsize::new(0)));
    let (token, counter) = (drops.token(), calls.clone());
    let callback = Callback::new(move || {
        let _owned = &token;
        counter.fetch_add(1, Ordering::SeqCst);
    });
    let mut executable = build(&gpu, |g| g.add(callback))?.instantiate()?;
    assert_eq!((calls.load(Ordering::SeqCst), drops.count()), (0, 0));
    (0..5).try_for_each(|_| executable.launch())?;
    executable.synchronize()?;
    assert_eq!((calls.load(Ordering::SeqCst), drops.count()), (5, 0));
    drop(executable);
    drops.reaches(1)
}

#[test]
#[ignore = "needs a GPU"]
fn a_panic_is_reported_once_at_the_next_wait_and_the_launch_goes_on() -> Result<()> {
    let gpu = Gpu::new()?;
    for through_completion in [false, true] {
        let (a, calls) = (gpu.int(0)?, AtomicUsize::new(0));
        let graph = build(&gpu, |g| {
            g.label("logger").add(Callback::new(move || {
                let call = calls.fetch_add(1, Ordering::SeqCst) + 1;
                assert!(call != 3, "call {call}");
            }))?;
            g.launch(gpu.inc(&a))
        })?;
        let mut executable = graph.instantiate()?;
        for launch in 1..=4 {
            executable.launch()?;
            let waited = match through_completion {
                true => executable.completion()?.wait(),
                false => executable.synchronize(),
            };
            let expected = (launch == 3).then_some(r#"callback "logger" panicked: "call 3""#);
            let found = waited.err().map(|error| error.to_string());
            assert_eq!(found.as_deref(), expected, "launch {launch}");
            assert_eq!(values([&a])?, [launch]);
        }
    }
    Ok(())
}

// inc x[0] -> copy to the host -> callback: the last two times 10 -> copy back
#[test]
#[ignore = "needs a GPU"]
fn a_callback_reads_and_changes_a_pinned_buffer_between_its_neighbours() -> Result<()> {
    let gpu = Gpu::new()?;
    let x = Buffer::from_slice(&gpu.stream, &[0, 2, 3])?;
    let staged = PinnedBuffer::<i32>::zeros(&gpu.stream, 3)?;
    let (sender, seen) = mpsc::channel();
    let graph = build(&gpu, |g| {
        g.launch(gpu.inc(&x))?;
        g.copy(&x, &staged)?;
        g.add(Callback::with_buffer(&staged, move |all| {
            let all = Vec::from_iter(all.iter().map(std::cell::Cell::get));
            sender.send(all).expect("the test is listening");
        }))?;
        g.add(Callback::with_buffer(&staged.slice(1..)?, |tail| {
            tail.iter().for_each(|value| value.set(value.get() * 10));
        }))?;
        g.copy(&staged, &x)
    })?;
    drop(staged);
    run(&graph, 2)?;
    assert_eq!(Vec::from_iter(seen.try_iter()), [[1, 2, 3], [2, 20, 30]]);
    assert_eq!(x.to_vec()?, [2, 200, 300]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_callback_is_refused_cuda_calls_but_can_drop_handles() -> Result<()> {
    let gpu = Gpu::new()?;
    let (drops, a, stream) = (Drops::default(), gpu.int(0)?, gpu.stream.clone());
    let inner = build(&gpu, |g| g.keep(drops.token()).launch(gpu.inc(&a)))?;
    let pinned = PinnedBuffer::<i32>::zeros(&stream, 1)?;
    let handles = Mutex::new(Some((inner.instantiate()?, inner, a, pinned)));
    let (sender, results) = mpsc::channel();
    let callback = Callback::new(move || {
        let (mut executable, graph, a, pinned) = handles.lock().unwrap().take().unwrap();
        let results = [
            ("launch", executable.launch()),
            ("synchronize", executable.synchronize()),
            ("instantiate", graph.instantiate().map(drop)),
            ("to_vec", a.to_vec().map(drop)),
            ("write", a.write(&stream).map(drop)),
            ("host", pinned.host().map(drop)),
            ("zeros", Buffer::<i32>::zeros(&stream, 1).map(drop)),
        ];
        sender.send(results).expect("the test is listening");
    });
    let graph = build(&gpu, |g| g.add(callback))?;
    run(&graph, 1)?;
    for (call, result) in results.try_recv()? {
        assert_fails!(result, Error::InCallback, "{call}");
    }
    drops.reaches(1)
}
