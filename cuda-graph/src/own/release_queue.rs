//! The queue between the places where a value dies and the places where it may be dropped.

use std::time::{Duration, Instant};
use std::{mem, vec};

use crate::sync::{Condvar, Mutex};

/// How many captures may start ahead of queued values before the next one lets them go first.
const MAX_OVERTAKES: usize = 32;
/// How long that capture waits at most. An open capture may itself be waiting for this thread.
const GIVE_WAY_FOR: Duration = Duration::from_millis(20);

/// Values that wait to be released.
///
/// Releasing a value can free memory or unload a module, which would break a capture on any stream
/// that the value belongs to. So releases and captures exclude each other, process-wide:
///
/// - `push` works at any time and never waits for either.
/// - `drain` does nothing while a capture is open. Whoever ends a capture drains afterwards.
/// - `pause` waits for running drains to finish. Values are dropped outside the lock.
pub(crate) struct ReleaseQueue<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    queued: Vec<T>,
    /// Each of these is released only when `queued` is empty.
    last: Vec<T>,
    captures: usize,
    drains: usize,
    overtakes: usize,
}

impl<T> State<T> {
    fn is_empty(&self) -> bool {
        self.queued.is_empty() && self.last.is_empty()
    }
}

/// Values to release, each before the next is asked for.
pub(crate) struct Batch<'a, T> {
    queue: &'a ReleaseQueue<T>,
    first: vec::IntoIter<T>,
    last: vec::IntoIter<T>,
}

impl<T> Iterator for Batch<'_, T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        // A release may have queued more. No capture can open before this batch has ended.
        if self.first.len() == 0 && self.last.len() > 0 {
            self.first = mem::take(&mut self.queue.state.lock().queued).into_iter();
        }
        self.first.next().or_else(|| self.last.next())
    }
}

impl<T> ReleaseQueue<T> {
    pub(crate) fn new() -> Self {
        Self {
            state: Mutex::new(State {
                queued: Vec::new(),
                last: Vec::new(),
                captures: 0,
                drains: 0,
                overtakes: 0,
            }),
            changed: Condvar::default(),
        }
    }

    pub(crate) fn push(&self, value: T) {
        self.state.lock().queued.push(value);
    }

    /// Queues a value to go after all that [`push`](Self::push) has been given by then.
    pub(crate) fn push_last(&self, value: T) {
        self.state.lock().last.push(value);
    }

    /// Whether a drain would have anything to do.
    pub(crate) fn is_due(&self) -> bool {
        let state = self.state.lock();
        state.captures == 0 && !state.is_empty()
    }

    /// Hands batches to `release`, which must not panic, until none is left or a capture opens.
    pub(crate) fn drain(&self, mut release: impl FnMut(Batch<'_, T>)) {
        let mut state = self.state.lock();
        while state.captures == 0 && !state.is_empty() {
            let batch = Batch {
                queue: self,
                first: mem::take(&mut state.queued).into_iter(),
                last: mem::take(&mut state.last).into_iter(),
            };
            state.drains += 1;
            state.overtakes = 0;
            drop(state);
            release(batch);
            state = self.state.lock();
            state.drains -= 1;
            self.changed.notify_all();
        }
    }

    /// Holds releases back until the result is dropped. It must not be called from a drain.
    pub(crate) fn pause(&self) -> Pause<'_, T> {
        let mut state = self.state.lock();
        if state.captures > 0 && !state.is_empty() {
            state.overtakes += 1;
        }
        // Without this, captures that always overlap would let the queue grow without bound.
        let started = Instant::now();
        while state.overtakes > MAX_OVERTAKES {
            match GIVE_WAY_FOR.checked_sub(started.elapsed()) {
                Some(left) => state = self.changed.wait_for(state, left),
                None => state.overtakes = 0,
            }
        }
        state.captures += 1;
        while state.drains > 0 {
            state = self.changed.wait(state);
        }
        Pause(self)
    }
}

pub(crate) struct Pause<'a, T>(&'a ReleaseQueue<T>);

impl<T> Drop for Pause<'_, T> {
    fn drop(&mut self) {
        self.0.state.lock().captures -= 1;
    }
}

#[cfg(all(test, not(cuda_graph_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_release_may_queue_more() {
        let queue = ReleaseQueue::new();
        queue.push(3);
        let mut released = Vec::new();
        queue.drain(|batch| {
            for value in batch {
                released.push(value);
                if value > 1 {
                    queue.push(value - 1);
                }
            }
        });
        assert_eq!(released, [3, 2, 1]);
    }

    #[test]
    fn a_last_value_waits_for_what_earlier_releases_queue() {
        let queue = ReleaseQueue::new();
        queue.push_last(10);
        queue.push_last(20);
        queue.push(2);
        let mut released = Vec::new();
        queue.drain(|batch| {
            for value in batch {
                released.push(value);
                if value % 2 == 0 {
                    queue.push(value + 1);
                }
            }
        });
        assert_eq!(released, [2, 3, 10, 11, 20, 21]);
    }

    #[test]
    fn a_capture_that_never_ends_delays_releases_but_not_other_captures() {
        let queue = ReleaseQueue::new();
        let stuck = queue.pause();
        queue.push(1);
        let mut released = Vec::new();
        for _ in 0..2 * MAX_OVERTAKES {
            drop(queue.pause());
            queue.drain(|batch| released.extend(batch));
        }
        assert_eq!(released, []);
        drop(stuck);
        queue.drain(|batch| released.extend(batch));
        assert_eq!(released, [1]);
    }
}

#[cfg(all(test, cuda_graph_loom))]
mod loom_tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::sync::atomic::{AtomicUsize, Ordering};
    use loom::thread;

    use super::*;

    #[test]
    fn each_value_is_released_once_by_racing_drains() {
        loom::model(|| {
            let shared = Arc::new((ReleaseQueue::new(), AtomicUsize::new(0)));
            let threads = [1, 10].map(|value| {
                let shared = shared.clone();
                thread::spawn(move || {
                    shared.0.push(value);
                    shared.0.drain(|batch| {
                        shared.1.fetch_add(batch.sum(), Ordering::Relaxed);
                    });
                })
            });
            for thread in threads {
                thread.join().unwrap();
            }
            assert_eq!(shared.1.load(Ordering::Relaxed), 11);
        });
    }

    /// loom fails the model if the two accesses to `stream` are not ordered.
    #[test]
    fn a_free_never_overlaps_a_capture_and_is_not_lost() {
        loom::model(|| {
            let shared = Arc::new((
                ReleaseQueue::new(),
                UnsafeCell::new(()),
                AtomicUsize::new(0),
            ));
            let drain =
                |(queue, stream, freed): &(ReleaseQueue<()>, UnsafeCell<()>, AtomicUsize)| {
                    queue.drain(|batch| {
                        stream.with(|_| ());
                        freed.fetch_add(batch.count(), Ordering::Relaxed);
                    });
                };
            let other = shared.clone();
            let dropper = thread::spawn(move || {
                other.0.push(());
                drain(&other);
            });
            let capture = shared.0.pause();
            shared.1.with_mut(|_| ());
            drop(capture);
            drain(&shared);
            dropper.join().unwrap();
            assert_eq!(shared.2.load(Ordering::Relaxed), 1);
        });
    }

    /// The value comes from a driver thread, which never drains.
    #[test]
    fn the_last_of_two_captures_to_end_releases_what_waited_for_both() {
        loom::model(|| {
            let shared = Arc::new((ReleaseQueue::new(), [(); 2].map(UnsafeCell::new)));
            let released = Arc::new(AtomicUsize::new(0));
            shared.0.push(());
            let threads = [0, 1].map(|own| {
                let (shared, released) = (shared.clone(), released.clone());
                thread::spawn(move || {
                    let (queue, streams) = &*shared;
                    let capture = queue.pause();
                    streams[own].with_mut(|_| ());
                    drop(capture);
                    queue.drain(|batch| {
                        streams.iter().for_each(|stream| stream.with(|_| ()));
                        released.fetch_add(batch.count(), Ordering::Relaxed);
                    });
                })
            });
            for thread in threads {
                thread.join().unwrap();
            }
            assert_eq!(released.load(Ordering::Relaxed), 1);
        });
    }

    /// A release can wait for the device, and the device for a callback that drops a handle.
    #[test]
    fn a_push_does_not_wait_for_a_release_and_is_drained_after_it() {
        loom::model(|| {
            let queue = Arc::new(ReleaseQueue::new());
            queue.push(1);
            let other = queue.clone();
            let mut callback = Some(thread::spawn(move || other.push(2)));
            let mut released = Vec::new();
            queue.drain(|batch| {
                if let Some(callback) = callback.take() {
                    callback.join().unwrap();
                }
                released.extend(batch);
            });
            assert_eq!(released, [1, 2]);
        });
    }
}
