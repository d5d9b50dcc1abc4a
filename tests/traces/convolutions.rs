//! cuDNN's convolutions are compared as calls, since their kernels' arguments have stray bytes.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{Error, Graphed};
use cuda_graph_tests::models::noise;

use crate::controls::Action;
use crate::double::{drain, isolated};
use crate::holds::{Dnn, address_of};

fn convolve(dnn: &Dnn, x: &Tensor, filter: &Tensor, algorithm: i32) -> candle_core::Result<Tensor> {
    unsafe extern "C" {
        fn cudnnConvolutionForward(
            handle: usize,
            alpha: &f32,
            x_form: usize,
            x: u64,
            filter_form: usize,
            filter: u64,
            form: usize,
            algorithm: i32,
            workspace: u64,
            workspace_bytes: usize,
            beta: &f32,
            y_form: usize,
            y: u64,
        ) -> u32;
    }
    let (y, len) = (x.zeros_like()?, x.elem_count());
    let [from, with, to] = [x, filter, &y].map(address_of);
    // SAFETY: the double takes a number of elements as a descriptor.
    let status = unsafe {
        cudnnConvolutionForward(
            dnn.0, &1.0, len, from, 4, with, 0, algorithm, 0, 0, &0.0, len, to,
        )
    };
    assert_eq!(status, 0);
    Ok(y)
}

#[test]
fn a_replay_convolves_each_new_input() -> Result<()> {
    isolated(|| {
        let device = Device::new_cuda(0)?;
        let (dnn, filter) = (Dnn::new(), noise(0, 4, DType::F32, &device)?);
        let step =
            |[x]: [&Tensor; 1]| convolve(&dnn, &convolve(&dnn, x, &filter, 0)?.exp()?, &filter, 0);
        for mut graphed in [
            Graphed::new(&device, step)?,
            Graphed::new(&device, step)?.optimized(),
        ] {
            for call in 0..6 {
                let x = noise(call, 64, DType::F32, &device)?;
                drain();
                graphed.run([&x])?;
                let kernels =
                    Vec::from_iter(drain().into_iter().filter_map(|entry| match entry.action {
                        Action::Kernel(kernel) => Some(kernel),
                        _ => None,
                    }));
                let start = address_of(&x).to_le_bytes();
                let mut words = (kernels.iter().flat_map(|kernel| &kernel.arguments))
                    .flat_map(|bytes| bytes.chunks(8));
                ensure!(
                    words.any(|word| word == start),
                    "call {call} left its input alone"
                );
                ensure!(
                    kernels
                        .iter()
                        .filter(|kernel| kernel.name == "convolve")
                        .count()
                        == 2
                );
            }
            ensure!(graphed.report().replays == 3, "{}", graphed.report());
        }
        Ok(())
    })
}

#[test]
fn a_setting_that_changes_is_still_found() -> Result<()> {
    isolated(|| {
        let device = Device::new_cuda(0)?;
        let (dnn, x) = (Dnn::new(), noise(0, 4, DType::F32, &device)?);
        let algorithm = AtomicI32::new(0);
        let step =
            |[x]: [&Tensor; 1]| convolve(&dnn, x, x, algorithm.fetch_add(1, Ordering::Relaxed));
        let mut graphed = Graphed::new(&device, step)?;
        let results = [(); 3].map(|()| graphed.run([&x]));
        ensure!(
            matches!(results, [Ok(_), Ok(_), Err(Error::FrozenValue { .. })]),
            "{results:?}"
        );
        Ok(())
    })
}
