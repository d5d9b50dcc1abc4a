//! The convolutional models under test.

use anyhow::{Result, ensure};
use candle_core::conv::CudnnFwdAlgo;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Conv1dConfig, Conv2dConfig, conv1d, conv2d};
use candle_transformers::models::resnet::resnet18;
use cuda_graph_tests::models::{noise, weights};

const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
const CHANNELS: usize = 16;
const SIDE: usize = 24;

type View = fn(&Tensor) -> candle_core::Result<Tensor>;
type Forward = dyn Fn(&Tensor) -> candle_core::Result<Tensor> + Send + Sync;

pub struct Net {
    pub name: String,
    pub dtype: DType,
    shape: Vec<usize>,
    pub forward: Box<Forward>,
}

impl Net {
    pub fn input(&self, seed: u64, device: &Device) -> Result<Tensor> {
        Ok(noise(seed, self.shape.as_slice(), self.dtype, device)?)
    }

    /// cuDNN has no kernel for some combinations of algorithm, layout and dtype.
    fn runs_eagerly(&self, device: &Device) -> Result<bool> {
        match (self.forward)(&self.input(0, device)?) {
            Ok(_) => Ok(true),
            Err(error) if error.to_string().contains("CUDNN_STATUS") => {
                println!("{}, {:?}: refused: {error}", self.name, self.dtype);
                Ok(false)
            }
            Err(error) => Err(anyhow::Error::from(error).context(self.name.clone())),
        }
    }
}

/// Puts candle's own kernels before, between and after two convolutions, which take a `view`.
fn two_layers(layers: [impl Module + Send + Sync + 'static; 2], view: View) -> Box<Forward> {
    Box::new(move |x| {
        let hidden = layers[0].forward(&view(&(x * 0.5)?)?)?.tanh()?;
        layers[1].forward(&view(&hidden)?)?.silu()? + 0.25
    })
}

fn whole(x: &Tensor) -> candle_core::Result<Tensor> {
    Ok(x.clone())
}

fn net_1d(dtype: DType, device: &Device) -> Result<Net> {
    let layer = |name, stride| {
        let config = Conv1dConfig {
            padding: 2,
            stride,
            ..Conv1dConfig::default()
        };
        conv1d(
            CHANNELS,
            CHANNELS,
            5,
            config,
            weights(dtype, device).pp(name),
        )
    };
    Ok(Net {
        name: "conv1d".into(),
        dtype,
        shape: vec![2, CHANNELS, 100],
        forward: two_layers([layer("first", 1)?, layer("second", 2)?], whole),
    })
}

fn net_2d(
    name: &str,
    config: Conv2dConfig,
    view: View,
    dtype: DType,
    device: &Device,
) -> Result<Net> {
    let layer = |name| {
        conv2d(
            CHANNELS,
            CHANNELS,
            3,
            config,
            weights(dtype, device).pp(name),
        )
    };
    Ok(Net {
        name: name.into(),
        dtype,
        shape: vec![2, CHANNELS, SIDE, SIDE],
        forward: two_layers([layer("first")?, layer("second")?], view),
    })
}

/// cuDNN reads the input itself, at an odd offset, and a part of it as the filter.
fn net_on_views_of_the_input(dtype: DType) -> Net {
    Net {
        name: "views of the input".into(),
        dtype,
        shape: vec![5, 3, 7, 7],
        forward: Box::new(|x| {
            x.narrow(0, 1, 2)?
                .conv2d(&x.narrow(0, 0, 4)?, 3, 1, 1, 1)?
                .tanh()
        }),
    }
}

fn padded() -> Conv2dConfig {
    Conv2dConfig {
        padding: 1,
        ..Conv2dConfig::default()
    }
}

pub fn resnets(device: &Device) -> Result<Vec<Net>> {
    let net = |dtype| {
        let model = resnet18(40, weights(dtype, device))?;
        Ok(Net {
            name: "ResNet-18".into(),
            dtype,
            shape: vec![2, 3, 64, 64],
            forward: Box::new(move |images| model.forward(images)),
        })
    };
    DTYPES.into_iter().map(net).collect()
}

pub fn kinds(device: &Device) -> Result<Vec<Net>> {
    let plain = padded();
    let contiguous = [
        ("plain", plain),
        ("strided", Conv2dConfig { stride: 2, ..plain }),
        (
            "dilated",
            Conv2dConfig {
                dilation: 2,
                ..plain
            },
        ),
    ];
    // candle gives cuDNN each group as a view.
    let views: [(&str, Conv2dConfig, View); 3] = [
        ("grouped", Conv2dConfig { groups: 4, ..plain }, whole),
        ("cropped", plain, |x| x.narrow(3, 1, x.dim(3)? - 3)),
        ("channels last", plain, |x| {
            x.permute((0, 2, 3, 1))?.contiguous()?.permute((0, 3, 1, 2))
        }),
    ];
    let mut nets = Vec::new();
    for dtype in DTYPES {
        nets.extend([net_1d(dtype, device)?, net_on_views_of_the_input(dtype)]);
        for (name, config) in contiguous {
            nets.push(net_2d(name, config, whole, dtype, device)?);
        }
        for (name, config, view) in views {
            let net = net_2d(name, config, view, dtype, device)?;
            // In f32, cuDNN takes any strides.
            if dtype == DType::F32 || net.runs_eagerly(device)? {
                nets.push(net);
            }
        }
    }
    Ok(nets)
}

pub fn algorithms(device: &Device) -> Result<Vec<Net>> {
    let algorithms = [
        CudnnFwdAlgo::ImplicitGemm,
        CudnnFwdAlgo::ImplicitPrecompGemm,
        CudnnFwdAlgo::Gemm,
        CudnnFwdAlgo::Direct,
        CudnnFwdAlgo::Fft,
        CudnnFwdAlgo::FftTiling,
        CudnnFwdAlgo::Winograd,
        CudnnFwdAlgo::WinogradNonFused,
    ];
    let mut nets = Vec::new();
    for dtype in DTYPES {
        let before = nets.len();
        for algorithm in algorithms {
            let config = Conv2dConfig {
                cudnn_fwd_algo: Some(algorithm),
                ..padded()
            };
            let net = net_2d(&format!("{algorithm:?}"), config, whole, dtype, device)?;
            if net.runs_eagerly(device)? {
                nets.push(net);
            }
        }
        ensure!(
            nets.len() > before,
            "eager accepts no algorithm in {dtype:?}"
        );
    }
    Ok(nets)
}

/// A few of each size.
pub fn mixed(device: &Device) -> Result<Vec<Net>> {
    let mut nets = vec![
        net_1d(DType::F32, device)?,
        net_2d("plain", padded(), whole, DType::F16, device)?,
    ];
    nets.extend(resnets(device)?);
    Ok(nets)
}
