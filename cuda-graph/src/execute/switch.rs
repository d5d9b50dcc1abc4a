//! Switches nodes off and on.
//!
//! Disabling one of the driver's fills corrupts the nodes around it. Ours are kernels, so only a
//! captured fill is at risk. That stays enabled, and is diverted to memory that nothing reads. Any
//! update of it undoes the diversion, so it is made again before the next launch.

use std::collections::BTreeSet;

use cuda_graph_sys::CUDA_MEMSET_NODE_PARAMS;

use super::version::Version;
use super::{Executable, Instance};
use crate::describe::{Description, Site};
use crate::driver::NodeParams;
use crate::error::blame;
use crate::memory::Allocation;
use crate::node::Kind;
use crate::own::Activity;
use crate::{Error, Node, Parameters, Refusal, Result, Switchable};

fn is_captured_fill(description: &Description, site: Site) -> bool {
    site.part.is_some() && description.kind(site).is_ok_and(|kind| kind == Kind::Fill)
}

/// What the captured fill at `site` does while it is on.
fn captured_fill(version: &Version, site: Site) -> Result<CUDA_MEMSET_NODE_PARAMS> {
    let description = &version.graph.description;
    if let Some(edit) = description.op(site) {
        return match version.bindings.params(description, site, edit)?.0 {
            NodeParams::Fill(fill) => Ok(fill),
            _ => Err(Error::ForeignNode),
        };
    }
    let recording = description.nodes[site.index].op.recording();
    let (recording, part) = recording.zip(site.part).ok_or(Error::ForeignNode)?;
    match recording.parameters()?.get(part) {
        Some(&Parameters::Fill {
            destination,
            value,
            element_bytes,
            extent: [width, height],
        }) => Ok(CUDA_MEMSET_NODE_PARAMS {
            dst: destination.address.ok_or(Error::ForeignNode)?,
            pitch: destination.pitch,
            value: value as u32,
            elementSize: element_bytes as u32,
            width,
            height,
        }),
        _ => Err(Error::ForeignNode),
    }
}

impl Instance {
    pub(super) fn set_enabled(&mut self, version: &Version, site: Site, on: bool) -> Result<()> {
        let description = &version.graph.description;
        if description.form(site)?.kind == Kind::Empty {
            return Ok(());
        }
        if !is_captured_fill(description, site) {
            // SAFETY: `with_node` gives a node of the source graph, and locks that.
            return self.with_node(site, |raw, node| unsafe { raw.set_enabled(node, on) });
        }
        let mut fill = captured_fill(version, site)?;
        if !on {
            // The driver lets only a fill of one row change its size.
            if fill.height == 1 {
                (fill.width, fill.pitch) = (1, 0);
            }
            let bytes = (fill.pitch * fill.height).max(fill.width * fill.elementSize as usize);
            fill.dst = self.sink(version, bytes)?;
        }
        // SAFETY: the version owns the fill's own memory. The instance owns the sink, which is large
        // enough, and which only other diverted fills touch.
        unsafe { self.set(site, &NodeParams::Fill(fill)) }
    }

    /// Older sinks may be in use, and stay. Each is at least twice the last, which bounds their sum.
    fn sink(&mut self, version: &Version, bytes: usize) -> Result<u64> {
        let least = match self.sinks.last() {
            Some((sink, size)) if *size >= bytes => return Ok(sink.address),
            Some((_, size)) => 2 * size,
            None => 0,
        };
        let size = bytes.max(least);
        let sink = Allocation::ready(version.graph.home.lane().context(), size)?;
        let address = sink.address;
        self.sinks.push((sink, size));
        Ok(address)
    }
}

impl Executable {
    /// Switches a node on or off, for later launches. One that is off does nothing, but still orders
    /// its neighbours, keeps its buffers and takes updates.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignNode`] for another graph's handle, and [`Error::Update`] for a programmatic
    /// kernel or a node of a locked segment.
    #[doc(alias = "cuGraphNodeSetEnabled")]
    pub fn set_enabled<O: Switchable>(&mut self, node: Node<O>, enabled: bool) -> Result<()> {
        Activity::allow_eager()?;
        let description = &self.version.graph.description;
        let site = description.site(node.id())?;
        if description.kind(site)? != O::KIND {
            return Err(Error::ForeignNode);
        }
        if description.is_locked(site) {
            return Err(Refusal::Locked.of(description.name(site)));
        }
        if !enabled {
            description.admit_disabling(site)?;
        }
        self.lane.context().bind()?;
        self.restore_source()?;
        self.switch(site, enabled)
    }

    /// Whether the node runs in later launches.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignNode`] for another graph's handle.
    #[doc(alias = "cuGraphNodeGetEnabled")]
    pub fn is_enabled<O: Switchable>(&self, node: Node<O>) -> Result<bool> {
        let site = self.graph().description.site(node.id())?;
        Ok(!self.disabled.contains(&site))
    }

    fn switch(&mut self, site: Site, enabled: bool) -> Result<()> {
        (self.instance.set_enabled(&self.version, site, enabled))
            .map_err(|error| blame(error, || self.graph().description.name(site)))?;
        if enabled {
            self.disabled.remove(&site);
        } else {
            self.disabled.insert(site);
        }
        self.pending_switches.remove(&site);
        Ok(())
    }

    pub(super) fn disable_only(&mut self, sites: &BTreeSet<Site>) -> Result<()> {
        let changed = sites ^ &self.disabled;
        (changed.into_iter()).try_for_each(|site| self.switch(site, !sites.contains(&site)))
    }

    /// Undoes [`disable_only`](Self::disable_only).
    pub(super) fn restore_disabled(&mut self, disabled: BTreeSet<Site>) {
        self.pending_switches.extend(&disabled ^ &self.disabled);
        self.disabled = disabled;
        self.try_to_apply_switches();
    }

    /// Keeps the nodes at `updated` off, if they were.
    pub(super) fn keep_disabled(&mut self, updated: impl IntoIterator<Item = Site>) {
        let description = &self.version.graph.description;
        let is_diverted =
            |site: &Site| self.disabled.contains(site) && is_captured_fill(description, *site);
        (self.pending_switches).extend(updated.into_iter().filter(is_diverted));
        self.try_to_apply_switches();
    }

    /// For a caller that can no longer return an error. The next launch retries, and reports it.
    fn try_to_apply_switches(&mut self) {
        if let Err(error) = self.apply_switches() {
            tracing::debug!(%error, "a node has yet to be switched");
        }
    }

    #[inline]
    pub(super) fn apply_switches(&mut self) -> Result<()> {
        while let Some(&site) = self.pending_switches.first() {
            self.switch(site, !self.disabled.contains(&site))?;
        }
        Ok(())
    }
}
