//! `Linear` against its formula, in f64.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::decode::Linear;
use cuda_graph_tests::models::noise;

use super::{FLOATS, assert_refused, ensure_close, values};

on_each_device!(
    joined_products_with_biases_add_to_a_residual,
    a_gate_follows_a_norm,
    views_give_what_their_copies_give,
    an_unknown_token_gets_nan,
    mistakes_are_errors,
);

/// Widths that fill part of a round, one round and several, with heights that end inside a tile.
const SHAPES: [(usize, usize); 3] = [(4500, 8), (43, 576), (19, 4200)];

fn exact(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor
        .to_dtype(DType::F32)?
        .to_device(&Device::Cpu)?
        .to_dtype(DType::F64)?)
}

fn weight(seed: u64, shape: (usize, usize), dtype: DType, device: &Device) -> Result<Tensor> {
    Ok((noise(seed, shape, dtype, device)? / (shape.1 as f64).sqrt())?)
}

fn product(x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
    Ok(x.matmul(&exact(weight)?.t()?)?
        .broadcast_add(&exact(bias)?)?)
}

fn joined_products_with_biases_add_to_a_residual(device: &Device) -> Result<()> {
    for (dtype, (outputs, inputs)) in FLOATS.into_iter().flat_map(|t| SHAPES.map(|s| (t, s))) {
        let noise = |seed, shape: &[usize]| noise(seed, shape, dtype, device);
        let a = weight(0, (outputs, inputs), dtype, device)?;
        let b = weight(1, (5, inputs), dtype, device)?;
        let (p, q) = (noise(2, &[outputs])?, noise(3, &[5])?);
        let linear = Linear::joined(&[&a, &b]).biases(&[&p, &q]).build()?;
        for rows in [1, 3, 8, 9] {
            let (x, residual) = (noise(4, &[rows, inputs])?, noise(5, &[rows, outputs + 5])?);
            let wide = exact(&x)?;
            let y = Tensor::cat(&[product(&wide, &a, &p)?, product(&wide, &b, &q)?], 1)?;
            ensure_close(&linear.forward(&x)?, &values(&y)?)?;
            let sum = values(&(y + exact(&residual)?)?)?;
            ensure_close(&linear.forward_onto(&x, &residual)?, &sum)?;
        }
    }
    Ok(())
}

fn a_gate_follows_a_norm(device: &Device) -> Result<()> {
    for (dtype, shape) in FLOATS.into_iter().flat_map(|t| SHAPES.map(|s| (t, s))) {
        let noise = |seed, shape: &[usize]| noise(seed, shape, dtype, device);
        let (gate, up) = (
            weight(0, shape, dtype, device)?,
            weight(1, shape, dtype, device)?,
        );
        let (p, q, gains) = (
            noise(2, &[shape.0])?,
            noise(3, &[shape.0])?,
            noise(4, &[shape.1])?,
        );
        let linear = Linear::gated(&gate, &up).biases(&[&p, &q]);
        let linear = linear.rms_norm(&gains, 2.0).build()?;
        for rows in [1, 3, 8, 9] {
            let x = (noise(5, &[rows, shape.1])? * 3.0)?;
            let size = (exact(&x)?.sqr()?.mean_keepdim(1)? + 2.0)?.sqrt()?;
            let normed = exact(&x)?
                .broadcast_div(&size)?
                .broadcast_mul(&exact(&gains)?)?;
            let y = (product(&normed, &gate, &p)?.silu()? * product(&normed, &up, &q)?)?;
            ensure_close(&linear.forward(&x)?, &values(&y)?)?;
        }
    }
    Ok(())
}

fn views_give_what_their_copies_give(device: &Device) -> Result<()> {
    let all = noise(0, 1000, DType::BF16, device)?;
    let weight = all.narrow(0, 3, 256)?.reshape((16, 16))?.t()?;
    let linear = Linear::joined(&[&weight]).build()?;
    let of_copy = Linear::joined(&[&weight.force_contiguous()?]).build()?;
    for view in [
        all.narrow(0, 1, 32)?.reshape((2, 16))?,
        all.narrow(0, 0, 32)?.reshape((16, 2))?.t()?,
        all.narrow(0, 999, 1)?.broadcast_as((2, 16))?,
    ] {
        let copy = view.force_contiguous()?;
        assert_eq!(
            values(&linear.forward_onto(&view, &view)?)?,
            values(&of_copy.forward_onto(&copy, &copy)?)?
        );
    }
    Ok(())
}

fn an_unknown_token_gets_nan(device: &Device) -> Result<()> {
    for dtype in FLOATS {
        let table = noise(0, (5, 24), dtype, device)?;
        let tokens = Tensor::new(&[[4, 5], [0, u32::MAX]], device)?.t()?;
        let rows = Linear::joined(&[&table]).build()?.embed(&tokens)?;
        assert_eq!(rows.dims(), [2, 2, 24]);
        let known = [values(&table.get(4)?)?, values(&table.get(0)?)?].concat();
        ensure_close(&rows, &[known, vec![f32::NAN; 48]].concat())?;
    }
    Ok(())
}

fn mistakes_are_errors(device: &Device) -> Result<()> {
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, device);
    let (weight, x) = (ones(&[4, 8])?, ones(&[2, 8])?);
    let builder = || Linear::joined(&[&weight]);
    assert_refused(Linear::joined(&[]).build(), "number of weights");
    assert_refused(Linear::joined(&[&ones(&[8])?]).build(), "shape");
    assert_refused(Linear::joined(&[&ones(&[4, 12])?]).build(), "multiple of 8");
    assert_refused(
        Linear::joined(&[&weight, &ones(&[4, 16])?]).build(),
        "[4, 8]",
    );
    assert_refused(Linear::gated(&weight, &x).build(), "[4, 8], not [2, 8]");
    assert_refused(
        Linear::joined(&[&x.to_dtype(DType::F64)?]).build(),
        "not f64",
    );
    assert_refused(builder().biases(&[&ones(&[3])?]).build(), "a bias");
    assert_refused(builder().biases(&[&x, &x]).build(), "number of biases");
    assert_refused(builder().rms_norm(&ones(&[4])?, 1e-5).build(), "gains");
    assert_refused(builder().rms_norm(&ones(&[8])?, 0.0).build(), "epsilon");

    let linear = builder().build()?;
    assert_refused(linear.forward(&ones(&[2, 16])?), "[.., 8]");
    assert_refused(linear.forward(&x.narrow(0, 0, 0)?), "number of rows");
    assert_refused(linear.forward(&x.to_dtype(DType::F16)?), "f32, not f16");
    assert_refused(linear.forward_onto(&x, &x), "the residual");
    assert_refused(linear.embed(&x), "u32");
    if device.is_cuda() {
        assert_refused(linear.forward(&x.to_device(&Device::Cpu)?), "not on Cpu");
    }
    assert_eq!(values(&linear.forward(&x)?)?, [8.0; 8]);
    Ok(())
}
