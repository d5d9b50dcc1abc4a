//! The threads on which a runner's calls are made.

use std::sync::mpsc;
use std::thread;

use anyhow::{Result, anyhow};

use crate::matrix::check::steps;

#[derive(Clone, Copy, Debug)]
pub enum Threads {
    One,
    /// Each thread has exited, with its thread-local values, before the next starts.
    NewForEachCall,
    Alternating,
}

impl Threads {
    /// Makes the calls one after another, each with its number.
    pub fn call<T: Send>(self, call: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
        let call = &call;
        thread::scope(|scope| match self {
            Self::One => steps(call),
            Self::NewForEachCall => steps(|index| {
                let outcome = scope.spawn(move || call(index)).join();
                outcome.map_err(|_| anyhow!("the thread panicked"))?
            }),
            Self::Alternating => {
                let workers = [(); 2].map(|()| {
                    let (ask, requests) = mpsc::channel();
                    let (answer, answers) = mpsc::channel();
                    let worker = scope.spawn(move || {
                        (requests.iter()).all(|index| answer.send(call(index)).is_ok())
                    });
                    (ask, answers, worker)
                });
                let results = steps(|index| {
                    let (ask, answers, _) = &workers[index % 2];
                    ask.send(index)?;
                    answers.recv()?
                });
                // One at a time: memcheck can deadlock when two threads end at once.
                for (ask, _, worker) in workers {
                    drop(ask);
                    worker.join().map_err(|_| anyhow!("the thread panicked"))?;
                }
                results
            }
        })
    }
}
