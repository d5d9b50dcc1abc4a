//! Stands in for the `execute` module when the `cuda` feature is off. No value of these types can exist.

use std::ffi::c_void;

use candle_core::{Tensor, WithDType};
use cuda_graph::{Builder, Graph, GraphCache, Node, Profile, Segment};

use crate::options::{Key, Options};
use crate::trace::Launch;
use crate::{Error, MemoryUse, Optimization, Result, Target};

#[doc(hidden)]
#[macro_export]
macro_rules! __install_hooks {
    () => {};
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

    pub(crate) fn start_optimizing(&mut self) {
        match *self {}
    }

    pub(crate) fn optimization(&self) -> Optimization {
        match *self {}
    }

    pub(crate) fn set_budget(&self, _: usize) {
        match *self {}
    }

    pub(crate) fn memory(&self) -> MemoryUse {
        match *self {}
    }

    pub(crate) fn latest_pieces(&self) -> Vec<Graph> {
        match *self {}
    }

    pub(crate) fn start_profile(&self) {
        match *self {}
    }

    pub(crate) fn finish_profile(&self) -> Result<Profile> {
        match *self {}
    }

    pub(crate) fn publish(&self) -> Result<()> {
        match *self {}
    }

    pub(crate) fn has_replayed(&self) -> bool {
        match *self {}
    }

    pub(crate) fn is_latest_split(&self) -> bool {
        match *self {}
    }

    pub(crate) fn expose_graphs(&self) {
        match *self {}
    }

    pub(crate) fn clear(&mut self, _: impl FnOnce()) {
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

/// # Safety
///
/// None is needed. It has the signature of the function that it stands in for.
#[allow(unsafe_code)]
pub(crate) unsafe fn launch(
    _: &Launch,
    stream: *mut c_void,
    forward: impl FnOnce(*mut c_void) -> u32,
) -> u32 {
    forward(stream)
}
