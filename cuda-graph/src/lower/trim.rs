//! Releases the buffers that only a segment's replaced nodes used.
//!
//! A capture declares its buffers as a whole. A copy or a fill shows which it uses, but a kernel
//! can reach any through a pointer. So nothing goes while other captured work is left.

use std::ops::Range;
use std::sync::Arc;

use cuda_graph_sys::CUDA_MEMSET_NODE_PARAMS;

use crate::describe::{Description, Op, Work};
use crate::driver::{NodeParams, copy_params};
use crate::memory::Allocation;
use crate::node::{Footprint, Kind};
use crate::own::{Activity, Owner};
use crate::recording::Recording;
use crate::{Access, Parameters, Place, Result};

/// The segment at `index` with fewer buffers, if it can do without some.
pub(crate) fn trimmed(description: &Description, index: usize) -> Option<Arc<Op>> {
    let node = &description.nodes[index];
    let recording = node.op.recording().filter(|_| !node.edits.is_empty())?;
    let is_replaced = |part| node.edits.contains_key(&part);
    trim(&node.op, recording, &is_replaced).unwrap_or_else(|error| {
        let node = description.name(index);
        tracing::warn!(node, %error, "a segment keeps the buffers of its replaced nodes");
        None
    })
}

fn trim(
    op: &Op,
    recording: &Arc<Recording>,
    is_replaced: &dyn Fn(usize) -> bool,
) -> Result<Option<Arc<Op>>> {
    let Some(mut used) = used_ranges(recording, is_replaced)? else {
        return Ok(None);
    };
    // Each range then reaches as far as any before it.
    used.sort_unstable_by_key(|range| range.start);
    (1..used.len()).for_each(|at| used[at].end = used[at].end.max(used[at - 1].end));
    let is_used = |access: &&Access| {
        let bytes = access.footprint.span().len() as u64;
        let starts = [access.address(), access.host_address().map(|at| at as u64)];
        starts.into_iter().flatten().any(|start| {
            let below = &used[..used.partition_point(|range| range.start < start + bytes)];
            below.last().is_some_and(|range| start < range.end)
        })
    };
    let accesses = Vec::from_iter(op.accesses.iter().filter(is_used).cloned());
    if accesses.len() == op.accesses.len() {
        return Ok(None);
    }
    let recording = match recording.audit.single_use {
        // The driver will never be given it again.
        true => recording.clone(),
        false => Arc::new(blanked(recording, is_replaced)?),
    };
    Ok(Some(Arc::new(Op {
        work: Work::Segment(recording),
        accesses,
        owners: op.owners.clone(),
    })))
}

/// The addresses that the nodes which are left may touch. `None` if they are unknown.
fn used_ranges(
    recording: &Recording,
    is_replaced: &dyn Fn(usize) -> bool,
) -> Result<Option<Vec<Range<u64>>>> {
    let rows = |place: Place, width: usize, height: usize| {
        let bytes = place.pitch * height.saturating_sub(1) + width;
        place.address.map(|start| start..start + bytes as u64)
    };
    let (forms, mut used) = (&recording.outline()?.forms, Vec::new());
    for part in (0..forms.len()).filter(|&part| !is_replaced(part)) {
        match forms[part].kind {
            Kind::Copy | Kind::Fill => {}
            Kind::Empty | Kind::Alloc | Kind::Free => {
                continue;
            }
            _ => return Ok(None),
        }
        match recording.parameters()?[part] {
            Parameters::Copy {
                source,
                destination,
                extent: [width, height, 1],
            } => used.extend([source, destination].map(|place| rows(place, width, height))),
            Parameters::Fill {
                destination,
                element_bytes,
                extent: [width, height],
                ..
            } => used.push(rows(destination, width * element_bytes, height)),
            _ => return Ok(None),
        }
    }
    Ok(used.into_iter().collect())
}

/// A copy whose replaced copies and fills name a placeholder. The driver may look at their memory
/// when it copies the graph, before lowering has put the replacements in.
fn blanked(recording: &Recording, is_replaced: &dyn Fn(usize) -> bool) -> Result<Recording> {
    Activity::allow_driver()?;
    let placeholder = Allocation::ready(&recording.context, 2)?;
    let (address, byte) = (placeholder.address, Footprint::row(0, 1));
    let copy = NodeParams::Copy(copy_params([
        (address, false, &byte),
        (address + 1, false, &byte),
    ]));
    let fill = NodeParams::Fill(CUDA_MEMSET_NODE_PARAMS {
        dst: address,
        elementSize: 1,
        width: 1,
        height: 1,
        ..Default::default()
    });
    let forms = &recording.outline()?.forms;
    let clone = recording.graph.try_clone()?;
    clone.with(|graph| {
        let nodes = graph.nodes()?.into_iter().zip(forms).enumerate();
        for (_, (node, form)) in nodes.filter(|(part, _)| is_replaced(*part)) {
            let params = match form.kind {
                Kind::Copy => &copy,
                Kind::Fill => &fill,
                _ => continue,
            };
            // SAFETY: the node is this graph's and of that kind. The result owns the placeholder.
            unsafe { graph.set(node, params) }?;
        }
        Ok::<_, crate::Error>(())
    })?;
    let blanked = Recording::audited(clone, recording.context.clone())?;
    Ok(blanked.holding(Owner::new(placeholder)))
}
