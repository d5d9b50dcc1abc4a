//! What a runner has learnt about kernels and products, so that it asks the libraries only once.

use std::collections::hash_map::Entry;
use std::ptr;
use std::sync::Arc;

use cuda_graph::RawFunction;
use rustc_hash::FxHashMap;

use super::forward::{self, SUCCESS};
use super::modules;
use super::net::{Haul, Net};
use super::process::TABLE;
use crate::Result;
use crate::device::gpu::Gpu;
use crate::device::{helpers, raw};
use crate::memory::pins::Resource;
use crate::memory::registry::{Pins, Watch};
use crate::trace::{Function, Op, Product};

/// Once this many products have been used, those that have not been are forgotten.
const PRODUCTS: usize = 1024;

pub(super) struct Known {
    pub(super) function: Arc<Function>,
    pub(super) max_threads: u32,
    pub(super) can_spread: bool,
}

#[derive(Default)]
pub(crate) struct Catalog {
    functions: FxHashMap<usize, Known>,
    /// The modules of those functions. While one is pinned, no other can get its handles.
    modules: Pins,
    products: FxHashMap<Product, Arc<[Op]>>,
    older_products: FxHashMap<Product, Arc<[Op]>>,
}

/// What cuBLAS has made of a product.
pub(super) enum Expansion {
    Kernels(Arc<[Op]>),
    Other(Haul),
    /// cuBLAS has refused it, with this status.
    Refused(u32),
}

impl Catalog {
    /// Whether it alone keeps a module loaded.
    pub(crate) fn is_outdated(&self) -> bool {
        self.modules.iter().any(|module| module.is_freed())
    }

    /// # Safety
    ///
    /// `handle` must be a function of the device's context that was loaded during the watch.
    pub(super) unsafe fn function(
        &mut self,
        handle: usize,
        gpu: &Arc<Gpu>,
        watch: &Watch,
    ) -> cuda_graph::Result<&Known> {
        let place = match self.functions.entry(handle) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let function = ptr::with_exposed_provenance_mut(handle);
        // SAFETY: by the caller's contract, and the watch holds unloading back.
        let module = unsafe { raw::module_of(function) };
        let resource = module.map(Resource::Library);
        let pin = match self
            .modules
            .iter()
            .find(|pin| Some(pin.resource) == resource)
        {
            Some(pin) => Some(pin.clone()),
            None => watch
                .pin(|other, _| Some(other) == resource)
                .pop()
                .inspect(|pin| self.modules.push(pin.clone())),
        };
        // SAFETY: the pin keeps a module that passed the hooks, and the device keeps cuBLAS's. Those
        // of the CUDA runtime stay for the life of the process.
        let loaded =
            unsafe { RawFunction::new(gpu.context(), function.cast(), (pin, gpu.clone())) }?;
        Ok(place.insert(Known {
            max_threads: loaded.max_threads(),
            can_spread: module.is_some_and(modules::can_spread),
            function: helpers::describe(handle, loaded, module.is_some_and(modules::is_candles)),
        }))
    }

    /// Takes out what the net has caught.
    pub(super) fn haul(
        &mut self,
        net: &mut Net,
        gpu: &Arc<Gpu>,
        watch: &Watch,
    ) -> Result<Option<Haul>> {
        let mut haul = net.haul(&mut |handle| {
            // SAFETY: a captured node's function was loaded when it was launched.
            let known = unsafe { self.function(handle, gpu, watch) }?;
            Ok(known.function.clone())
        })?;
        // A launch has to give the same op whether a hook or the net has seen it.
        if let Some(Haul::Ops(ops)) = &mut haul {
            for op in ops {
                if let Op::Kernel(kernel) = op
                    && self.functions[&kernel.function.handle].can_spread
                {
                    modules::spread(kernel);
                }
            }
        }
        Ok(haul)
    }

    pub(super) fn known_product(&mut self, product: &Product) -> Option<Arc<[Op]>> {
        if let Some(kernels) = self.products.get(product) {
            return Some(kernels.clone());
        }
        let kernels = self.older_products.remove(product)?;
        self.products.insert(*product, kernels.clone());
        Some(kernels)
    }

    /// Comes between steps, so that a step of any length finds its products again.
    pub(crate) fn age(&mut self) {
        if self.products.len() >= PRODUCTS {
            std::mem::swap(&mut self.products, &mut self.older_products);
            self.products.clear();
        }
    }

    /// Lets cuBLAS launch `product` into `net`, which must be empty.
    pub(super) fn expand(
        &mut self,
        product: &Product,
        net: &mut Net,
        gpu: &Arc<Gpu>,
        watch: &Watch,
    ) -> Result<Expansion> {
        // SAFETY: the handle is the device's, and nothing runs: the stream is being captured.
        let status = unsafe { forward::multiply(gpu.blas.handle(), product) };
        let kernels = match (self.haul(net, gpu, watch)?, status) {
            (Some(Haul::Ops(kernels)), SUCCESS) => kernels.into(),
            (None, SUCCESS) => Arc::default(),
            (Some(other), SUCCESS) => return Ok(Expansion::Other(other)),
            (_, status) => return Ok(Expansion::Refused(status)),
        };
        self.products.insert(*product, Arc::clone(&kernels));
        Ok(Expansion::Kernels(kernels))
    }

    /// Gives each product among `ops` its kernels, outside a step. Returns whether all have plain ones.
    pub(crate) fn expand_all(&mut self, ops: &mut [Op], gpu: &Arc<Gpu>) -> Result<bool> {
        for op in ops {
            if let Op::Product(product, kernels) = op
                && kernels.is_empty()
            {
                match self.kernels_of(product, gpu)? {
                    Some(found) => *kernels = found,
                    None => return Ok(false),
                }
            }
        }
        Ok(true)
    }

    /// The kernels of a product outside a step, if it has plain ones.
    pub(crate) fn kernels_of(
        &mut self,
        product: &Product,
        gpu: &Arc<Gpu>,
    ) -> Result<Option<Arc<[Op]>>> {
        if let Some(kernels) = self.known_product(product) {
            return Ok(Some(kernels));
        }
        let (watch, mut net) = (Watch::new(&TABLE, gpu), Net::open(gpu)?);
        Ok(match self.expand(product, &mut net, gpu, &watch)? {
            Expansion::Kernels(kernels) => Some(kernels),
            _ => None,
        })
    }
}
