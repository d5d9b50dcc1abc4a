use std::cell::RefCell;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
struct At(usize, u64);

impl Position for At {
    fn lane_id(&self) -> usize {
        self.0
    }

    fn tick(&self) -> u64 {
        self.1
    }

    fn is_past(&self) -> bool {
        false
    }
}

/// Launches to `end`, and returns what the launch waited for.
fn launch(claims: &mut Claims<At>, claim_lock: &Mutex<()>, end: At) -> Result<Vec<At>> {
    let waited = RefCell::new(Vec::new());
    let wait = |position: &At| {
        waited.borrow_mut().push(*position);
        Ok(())
    };
    claims.launch(claim_lock, wait, || Ok(end))?;
    Ok(waited.into_inner())
}

#[cfg(not(cuda_graph_loom))]
mod sequential {
    use proptest::prelude::*;

    use super::*;

    const LANES: usize = 3;

    /// Vector clocks: for each lane, the latest tick of every lane that is known to precede it.
    #[derive(Default)]
    struct Device {
        now: [[u64; LANES]; LANES],
        clocks: FxHashMap<(usize, u64), [u64; LANES]>,
        touches: Vec<(usize, bool, At)>,
    }

    impl Device {
        fn next(&self, lane: usize) -> At {
            At(lane, self.now[lane][lane] + 1)
        }

        fn run(&mut self, lane: usize, waited: &[At], touches: &[(usize, bool)]) {
            let end = self.next(lane);
            for position in waited {
                let theirs = self.clocks[&(position.0, position.1)];
                for (ours, theirs) in self.now[lane].iter_mut().zip(theirs) {
                    *ours = theirs.max(*ours);
                }
            }
            for &(buffer, writes) in touches {
                for &(other, wrote, at) in &self.touches {
                    let conflict = other == buffer && (writes || wrote);
                    assert!(
                        !conflict || self.now[lane][at.0] >= at.1,
                        "{end:?} races with {at:?}"
                    );
                }
            }
            self.now[lane][lane] = end.1;
            self.clocks.insert((lane, end.1), self.now[lane]);
            self.touches.extend(
                touches
                    .iter()
                    .map(|&(buffer, writes)| (buffer, writes, end)),
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn conflicting_work_is_always_ordered(
            steps in prop::collection::vec((0..9_u8, 0..2_usize, 0..3_usize, 0..LANES, any::<bool>()), 0..80),
        ) {
            let buffers = [(); 3].map(|()| Arc::new(Usage::default()));
            let mut executables = [(); 2].map(|()| (Claims::new(), Vec::new()));
            let (claim_lock, mut device) = (Mutex::default(), Device::default());
            for (step, executable, buffer, lane, writes) in steps {
                let (claims, touches) = &mut executables[executable];
                let opener = Opener { lane_id: Some(lane), writes };
                match step {
                    0 | 1 => {
                        claims.add(&buffers[buffer], writes);
                        touches.push((buffer, writes));
                    }
                    2 if !touches.is_empty() => {
                        let (buffer, writes) = touches.remove(buffer % touches.len());
                        claims.remove(&buffers[buffer], writes);
                    }
                    3 => {
                        let waited = buffers[buffer].open(opener).unwrap();
                        buffers[buffer].close(opener, Some(device.next(lane)));
                        device.run(lane, &waited, &[(buffer, writes)]);
                    }
                    4 => prop_assert!(claims.launch(&claim_lock, |_| Ok(()), || Err(Error::Busy)).is_err()),
                    5 if writes => {
                        claims.clear();
                        touches.clear();
                    }
                    _ => {
                        let waited = launch(claims, &claim_lock, device.next(lane)).unwrap();
                        device.run(lane, &waited, touches);
                    }
                }
            }
        }
    }

    #[test]
    fn a_repeated_launch_waits_only_for_what_changed() {
        let buffers = [(); 100].map(|()| Arc::new(Usage::default()));
        let (claim_lock, mut claims) = (Mutex::default(), Claims::new());
        let writer = Opener {
            lane_id: Some(1),
            writes: true,
        };
        let write = |buffer: &Usage<At>, tick| {
            buffer.open(writer).unwrap();
            buffer.close(writer, Some(At(1, tick)));
        };
        for buffer in &buffers {
            write(buffer, 1);
            claims.add(buffer, false);
        }
        assert_eq!(
            launch(&mut claims, &claim_lock, At(0, 1)).unwrap().len(),
            100
        );
        assert_eq!(
            launch(&mut claims, &claim_lock, At(0, 2)).unwrap(),
            [At(0, 1)]
        );
        write(&buffers[7], 2);
        assert_eq!(
            launch(&mut claims, &claim_lock, At(0, 3)).unwrap(),
            [At(1, 2), At(0, 2)]
        );
    }

    #[test]
    fn an_open_guard_refuses_whatever_it_cannot_be_ordered_with() {
        let buffer = Arc::new(Usage::default());
        let (claim_lock, mut claims) = (Mutex::default(), Claims::new());
        claims.add(&buffer, false);
        let on = |lane_id, writes| Opener { lane_id, writes };
        buffer.open(on(Some(0), true)).unwrap();
        assert!(matches!(
            launch(&mut claims, &claim_lock, At(0, 1)),
            Err(Error::Busy)
        ));
        assert!(matches!(buffer.open(on(Some(1), false)), Err(Error::Busy)));
        assert!(matches!(buffer.open(on(None, false)), Err(Error::Busy)));
        buffer.open(on(Some(0), false)).unwrap();
        buffer.close(on(Some(0), true), Some(At(0, 1)));
        assert_eq!(
            launch(&mut claims, &claim_lock, At(1, 1)).unwrap(),
            [At(0, 1)]
        );
    }
}

#[cfg(cuda_graph_loom)]
mod loom_tests {
    use loom::cell::UnsafeCell;
    use loom::thread;

    use super::*;

    #[test]
    fn pinned_memory_is_never_open_to_the_host_and_a_launch_at_once() {
        loom::model(|| {
            let pinned = Arc::new(Usage::default());
            let (claim_lock, mut claims) = (Mutex::default(), Claims::new());
            claims.add(&pinned, false);
            launch(&mut claims, &claim_lock, At(0, 1)).unwrap();

            // The host never closes its guard, so a launch can only have come before it.
            let host = thread::spawn(move || {
                pinned.open(Opener {
                    lane_id: None,
                    writes: true,
                })
            });
            let launched = launch(&mut claims, &claim_lock, At(0, 2)).is_ok();
            let awaited = host.join().unwrap().unwrap();
            assert_eq!(awaited, [At(0, if launched { 2 } else { 1 })]);
        });
    }

    /// As after a node update: the launch has yet to claim the memory, and the guard comes and goes.
    #[test]
    fn a_first_launch_is_refused_by_an_open_host_guard_or_awaited_by_it() {
        loom::model(|| {
            let pinned = Arc::new(Usage::default());
            let (claim_lock, mut claims) = (Mutex::default(), Claims::new());
            claims.add(&pinned, true);
            let contents = Arc::new(UnsafeCell::new(()));

            let (usage, seen) = (pinned.clone(), contents.clone());
            let host = thread::spawn(move || {
                let reader = Opener {
                    lane_id: None,
                    writes: false,
                };
                let awaited = usage.open(reader).unwrap();
                seen.with(|_| ());
                usage.close(reader, None);
                awaited
            });
            // loom fails the model unless the host's read is ordered with this write.
            let submit = || {
                contents.with_mut(|_| ());
                Ok(At(0, 1))
            };
            let launched = claims.launch(&claim_lock, |_| Ok(()), submit);
            let awaited = host.join().unwrap();
            if launched.is_err() {
                assert_eq!(awaited, []);
                claims.launch(&claim_lock, |_| Ok(()), submit).unwrap();
            }
            let next_guard = Opener {
                lane_id: None,
                writes: false,
            };
            assert_eq!(pinned.open(next_guard).unwrap(), [At(0, 1)]);
        });
    }

    #[test]
    fn of_two_racing_writers_one_waits_for_the_other() {
        loom::model(|| {
            let shared = Arc::new((Arc::new(Usage::default()), Mutex::default()));
            let threads = [0, 1].map(|lane| {
                let shared = shared.clone();
                thread::spawn(move || {
                    let mut claims = Claims::new();
                    claims.add(&shared.0, true);
                    (launch(&mut claims, &shared.1, At(lane, 1)).unwrap(), claims)
                })
            });
            let [first, second] = threads.map(|thread| thread.join().unwrap());
            assert_ne!(first.0.contains(&At(1, 1)), second.0.contains(&At(0, 1)));
        });
    }
}
