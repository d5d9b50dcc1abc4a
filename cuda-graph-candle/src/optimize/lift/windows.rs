//! The kernels that slide a window over an image: a convolution's patches, and pooling.

use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::program::{Binary, Value, dense_strides};
use cuda_graph_compiler::size::Size;

use super::elementwise::extreme;
use super::{Lifted, Lifter, UNUSUAL};

/// Each element of a window is code of its own.
const LARGEST_WINDOW: i64 = 25;

impl Lifter<'_, '_> {
    /// For images of `AXES` axes. The result has a row for each place, with all its channels' windows.
    pub(super) fn patches<const AXES: usize>(&mut self, kind: Kind) -> Lifted<Value> {
        let [places, window] = [1, 1 + AXES].map(|start| &self.numbers[start..start + AXES]);
        let [step, padding, dilation] = self.numbers.last_chunk().ok_or(UNUSUAL)?;
        let [shape, strides] = self.layout(&(AXES as i64 + 2).into(), 0, 1)?;
        let mut image = self.read(0, kind, shape, strides)?;
        let mut shape = shape.to_vec();
        if ![step, padding, dilation]
            .iter()
            .all(|size| self.memory.at_most(0, *size))
        {
            return Err(UNUSUAL);
        }
        for axis in (2..shape.len()).rev() {
            image = self.pad(image, &shape, axis, padding)?;
            shape[axis] = &shape[axis] + padding * 2;
            let last = (&places[axis - 2] - 1) * step + (&window[axis - 2] - 1) * dilation;
            if !self.memory.at_most(last + 1, &shape[axis]) {
                return Err(UNUSUAL);
            }
        }
        let dense = dense_strides(&shape);
        let scaled = |by: &Size| Vec::from_iter(dense[2..].iter().map(|stride| stride * by));
        let patches = [&shape[..1], places, &shape[1..2], window].concat();
        self.memory.check_shape(&shape)?;
        self.memory.check_shape(&patches)?;
        let strides = [&dense[..1], &scaled(step), &dense[1..2], &scaled(dilation)].concat();
        Ok(self.view(image, &patches, &strides))
    }

    fn pad(&mut self, image: Value, shape: &[Size], axis: usize, padding: &Size) -> Lifted<Value> {
        if self.require(padding, 0).is_ok() {
            return Ok(image);
        }
        let [rows, inner] =
            [&shape[..axis], &shape[axis + 1..]].map(|part| part.iter().product::<Size>());
        let border = (self.number(image, 0.0), padding * &inner);
        self.memory.check_shape(std::slice::from_ref(&border.1))?;
        let parts = [border.clone(), (image, &shape[axis] * inner), border];
        Ok(self.memory.program.concatenate(&rows, &parts))
    }

    pub(super) fn pool(&mut self, kind: Kind, is_max: bool) -> Lifted<Value> {
        let [_, sizes @ ..] = self.numbers::<5>()?;
        let [height, width, down, across] = sizes
            .each_ref()
            .map(|size| self.memory.assume_constant(size));
        if !(1..=LARGEST_WINDOW).contains(&height.saturating_mul(width)) {
            return Err("its window has more than 25 elements");
        }
        let [shape, strides] = self.layout(&4.into(), 0, 1)?;
        let image = self.read(0, kind, shape, strides)?;
        let mut pooled = shape.to_vec();
        for (len, (window, step)) in pooled[2..]
            .iter_mut()
            .zip([(height, down), (width, across)])
        {
            let room = self.memory.assume_constant(len) - window;
            if room < 0 || window < 1 || step < 1 {
                return Err(UNUSUAL);
            }
            *len = (room / step + 1).into();
        }
        let dense = dense_strides(shape);
        let strides = [
            dense[0].clone(),
            dense[1].clone(),
            &dense[2] * down,
            across.into(),
        ];
        let combine = if is_max {
            extreme(kind, true)
        } else {
            Binary::Add
        };
        let mut element = |place: i64| {
            let offset = &dense[2] * (place / width) + place % width;
            let view = self
                .memory
                .program
                .strided(image, offset, &pooled, &strides);
            self.widen(view)
        };
        let elements = Vec::from_iter((0..height * width).map(&mut element));
        let mut total = (elements[1..].iter()).fold(elements[0], |total, &next| {
            self.binary(combine, total, next)
        });
        if !is_max {
            total = self.with_number(Binary::Div, total, elements.len() as f64);
        }
        Ok(self.cast(total, kind))
    }
}
