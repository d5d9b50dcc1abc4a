//! The `tensor_parallel` example's model, on the CPU, with a thread for each rank.

#[path = "../examples/tensor_parallel/model.rs"]
mod model;

use std::sync::mpsc::channel;
use std::thread;

use candle_core::{Device, Result, Tensor};
use model::{Cache, Llama};

const STEPS: [&[u32]; 4] = [&[7, 200, 31], &[96], &[5, 6], &[255]];

/// The logits after the last of `steps`.
fn logits(model: &Llama, steps: &[&[u32]], sum: impl Fn(Tensor) -> Result<Tensor>) -> Tensor {
    let (mut cache, mut last) = (Cache::default(), None);
    for &tokens in steps {
        let tokens = Tensor::new(tokens, &Device::Cpu).unwrap();
        last = Some(model.forward(&tokens, &mut cache, &sum).unwrap());
    }
    last.unwrap()
}

fn close(a: &Tensor, b: &Tensor) -> bool {
    let differences: Vec<f32> = (a - b).unwrap().to_vec1().unwrap();
    differences.iter().all(|difference| difference.abs() < 1e-4)
}

fn share(index: usize, count: usize) -> Llama {
    Llama::new(index, count, &Device::Cpu).unwrap()
}

#[test]
fn the_shares_add_up_to_the_whole_model() {
    let expected = &logits(&share(0, 1), &STEPS, Ok);
    for count in [2, 8] {
        // A channel for each pair of ranks, so that one sum's parts cannot mix with the next's.
        let mut inboxes: Vec<Vec<_>> = (0..count).map(|_| Vec::new()).collect();
        let mut outboxes: Vec<Vec<_>> = (0..count).map(|_| Vec::new()).collect();
        for outbox in &mut outboxes {
            for inbox in &mut inboxes {
                let (sender, receiver) = channel::<Tensor>();
                outbox.push(sender);
                inbox.push(receiver);
            }
        }
        thread::scope(|scope| {
            for (index, (inbox, outbox)) in inboxes.into_iter().zip(outboxes).enumerate() {
                let sum = move |part: Tensor| {
                    outbox.iter().for_each(|to| to.send(part.clone()).unwrap());
                    let parts: Vec<_> = inbox.iter().map(|from| from.recv().unwrap()).collect();
                    Tensor::stack(&parts, 0)?.sum(0)
                };
                scope.spawn(move || {
                    let found = logits(&share(index, count), &STEPS, sum);
                    assert!(close(&found, expected), "rank {index} of {count}");
                });
            }
        });
    }
    assert!(!close(&logits(&share(0, 2), &STEPS, Ok), expected));
}

#[test]
fn the_cache_gives_the_logits_of_one_long_step() {
    let whole = share(0, 1);
    let at_once = logits(&whole, &[&STEPS.concat()], Ok);
    assert!(close(&logits(&whole, &STEPS, Ok), &at_once));
}

#[test]
fn a_count_that_does_not_divide_the_heads_is_refused() {
    for count in [0, 3, 16] {
        let error = Llama::new(0, count, &Device::Cpu).err().unwrap();
        assert!(error.to_string().contains("8 heads cannot be split"));
    }
}
