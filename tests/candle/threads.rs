//! Which public types may move between threads or be shared, with and without `cuda`. A private
//! field could take that away unnoticed. Compiling this is the check.

use cuda_graph::{
    AutoGraph, Buffer, Builder, Completion, Executable, Graph, PinnedBuffer, Segment,
};
use cuda_graph_candle::decode::{Generator, KvCache, Llama};
use cuda_graph_candle::{Graphed, Readback, Segments, Stepper};
use cuda_graph_ndarray::{Backend, DeviceArray, Pipeline, Traced};
use ndarray::Ix1;

const fn moves<T: Send>() {}
const fn is_shared<T: Send + Sync>() {}

const _: () = {
    is_shared::<(Graph, Buffer<f32>, PinnedBuffer<f32>, Segment, Completion)>();
    is_shared::<(Backend, DeviceArray<f32, Ix1>)>();
    is_shared::<(
        cuda_graph::Error,
        cuda_graph_candle::Error,
        cuda_graph_ndarray::Error,
    )>();
    moves::<(Builder, Executable, AutoGraph)>();
    moves::<(Graphed<'_, 1>, Stepper, Segments, Readback)>();
    moves::<(Generator<Llama>, KvCache)>();
    moves::<Pipeline<Traced<f32, Ix1>, Traced<f32, Ix1>>>();
};
