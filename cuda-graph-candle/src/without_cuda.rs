//! Stands in for the `cuda` module when that feature is off. No value of these types can exist.

use candle_core::{Tensor, WithDType};
use cuda_graph::{Builder, GraphCache, Node, Segment};

use crate::graphed::{Key, Options};
use crate::{Error, MemoryUse, Result, Target};

#[doc(hidden)]
#[macro_export]
macro_rules! __hooked_functions {
    ($($then:tt)*) => {};
}

pub(crate) fn keep(_: &Tensor) {}

pub(crate) enum Runner {}

pub(crate) type Replay = Runner;
pub(crate) type Download = Runner;

impl Runner {
    pub(crate) fn new(target: &Target) -> Result<Option<Self>> {
        if target.device.is_cuda() {
            Err(Error::MissingFeature)
        } else {
            Ok(None)
        }
    }

    pub(crate) fn set_budget(&self, _: usize) {
        match *self {}
    }

    pub(crate) fn memory(&self) -> MemoryUse {
        match *self {}
    }

    pub(crate) fn wait_until_idle(&self) {
        match *self {}
    }

    pub(crate) fn trim(&self) {
        match *self {}
    }

    pub(crate) fn replay<K>(
        &mut self,
        _: &mut GraphCache<Key<K>, Replay>,
        _: &Options,
        _: &K,
        _: &[Tensor],
        _: &mut dyn FnMut(&[Tensor]) -> candle_core::Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        match *self {}
    }

    pub(crate) fn step<R>(
        &mut self,
        _: &mut GraphCache<()>,
        _: impl FnOnce() -> candle_core::Result<R>,
    ) -> Result<R> {
        match *self {}
    }

    pub(crate) fn catch_up(&self) -> Result<()> {
        match *self {}
    }

    pub(crate) fn download(&self, _: &Tensor) -> Result<Download> {
        match *self {}
    }

    pub(crate) fn wait<T: WithDType>(&self, _: &Tensor) -> Result<Vec<T>> {
        match *self {}
    }

    pub(crate) fn builder(&self) -> Builder {
        match *self {}
    }

    pub(crate) fn segment<R>(
        &self,
        _: &mut Builder,
        _: impl FnMut() -> candle_core::Result<R>,
    ) -> Result<(Node<Segment>, R)> {
        match *self {}
    }

    pub(crate) fn test(
        &self,
        _: &mut Builder,
        _: &Tensor,
        _: &cuda_graph::Buffer<u8>,
    ) -> Result<()> {
        match *self {}
    }
}

pub(crate) fn admits(_: &cuda_graph::cudarc::driver::CudaStream) -> bool {
    true
}
