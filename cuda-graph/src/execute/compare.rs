//! Decides whether one description can update another, before the driver is asked.
//!
//! This does three things that the driver does not. It names the node. It pairs nodes by position,
//! so that the original driver handles stay right. And it refuses every change of a launch
//! attribute, some of which the driver accepts and then ignores.

use crate::describe::{Description, Site};
use crate::driver::Outline;
use crate::recording::Recording;
use crate::{Refusal, Result};

pub(super) fn compare(old: &Description, new: &Description) -> Result<()> {
    if old.nodes.len() != new.nodes.len() {
        let longer = if old.nodes.len() > new.nodes.len() {
            old
        } else {
            new
        };
        let common = old.nodes.iter().zip(&new.nodes);
        let same = common
            .take_while(|(old, new)| old.label == new.label && old.op.kind() == new.op.kind());
        return Err(Refusal::Topology.of(longer.name(same.count())));
    }
    for (index, (was, is)) in old.nodes.iter().zip(&new.nodes).enumerate() {
        let refuse = |part, reason: Refusal| reason.of(new.name(Site { index, part }));
        if (was.scope, &was.after) != (is.scope, &is.after) || !was.op.has_bodies_of(&is.op) {
            return Err(refuse(None, Refusal::Topology));
        }
        was.op
            .form()
            .can_become(&is.op.form())
            .map_err(|reason| refuse(None, reason))?;
        if let (Some(before), Some(after)) = (was.op.recording(), is.op.recording()) {
            // Such a segment was moved into its parent, and the driver updates no moved child.
            if (was.op.is_single_use() || is.op.is_single_use()) && new.sole_segment().is_none() {
                return Err(refuse(None, Refusal::Allocations));
            }
            if !can_leave_to_driver(before, after)? {
                compare_captured(before.outline()?, after.outline()?)
                    .map_err(|(part, reason)| refuse(part, reason))?;
            }
        }
    }
    Ok(())
}

/// Whether comparing cluster sizes is enough. It is for two locked segments: their nodes are never
/// set by handle, and the driver refuses every other change that could affect a result.
///
/// A step that is captured at every call would otherwise spend a fifth of its time on the outline.
fn can_leave_to_driver(old: &Recording, new: &Recording) -> Result<bool> {
    Ok(old.is_locked()
        && new.is_locked()
        && old.audit.nodes == new.audit.nodes
        && matches!((old.clusters()?, new.clusters()?), (Some(was), Some(is)) if was == is))
}

fn compare_captured(old: &Outline, new: &Outline) -> Result<(), (Option<usize>, Refusal)> {
    if old.forms.len() != new.forms.len() {
        return Err((None, Refusal::Topology));
    }
    for (part, (was, is)) in old.forms.iter().zip(&new.forms).enumerate() {
        was.can_become(is).map_err(|reason| (Some(part), reason))?;
        if old.details[part] != new.details[part] {
            return Err((Some(part), Refusal::LaunchAttributes));
        }
    }
    if old.edges != new.edges {
        return Err((None, Refusal::Topology));
    }
    Ok(())
}

/// The node of `new` that stays disabled for the disabled node at `site` of `old`.
pub(super) fn counterpart(old: &Description, new: &Description, site: Site) -> Option<Site> {
    let by_handle = new.site(old.id(site)).ok();
    // A node that both graphs have is not this one, even if it has moved to its position.
    let is_new_at_position = || new.form(site).is_ok() && old.site(new.id(site)).is_err();
    let found = by_handle.or_else(|| is_new_at_position().then_some(site))?;
    let is_alike = new.kind(found).ok()? == old.kind(site).ok()?;
    (is_alike && !new.is_locked(found) && new.admit_disabling(found).is_ok()).then_some(found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::describe::testing::{Sketch, buffer, fill, kernel, kernel_with};
    use crate::node::Attributes;

    fn chain(labels: &[&str]) -> Description {
        let mut sketch = Sketch::default();
        for label in labels {
            sketch.then(label, kernel("step", []));
        }
        sketch.0
    }

    fn refusal(old: &Description, new: &Description) -> String {
        compare(old, new).unwrap_err().to_string()
    }

    #[test]
    fn a_refusal_names_the_first_node_that_differs() {
        let old = chain(&["a", "b", "c"]);
        assert!(compare(&old, &chain(&["x", "y", "z"])).is_ok());
        let expected = r#"cannot update kernel "extra": the nodes or edges differ"#;
        assert_eq!(refusal(&old, &chain(&["a", "extra", "b", "c"])), expected);

        let mut rewired = old.clone();
        rewired.nodes[2].after = vec![0];
        assert_eq!(
            refusal(&old, &rewired),
            r#"cannot update kernel "c": the nodes or edges differ"#
        );

        let mut other_kind = old.clone();
        other_kind.nodes[1].op = fill(buffer(16).writes(0..16)).into();
        assert!(
            refusal(&old, &other_kind)
                .starts_with(r#"cannot update fill "b": the driver would need"#)
        );
    }

    #[test]
    fn every_change_of_cluster_size_is_refused() {
        let with = |cluster| {
            let mut sketch = Sketch::default();
            sketch.then(
                "k",
                kernel_with(
                    "k",
                    [],
                    Attributes {
                        cluster,
                        ..Attributes::default()
                    },
                ),
            );
            sketch.0
        };
        let sizes = [None, Some([2, 1, 1]), Some([4, 1, 1])];
        for old in sizes {
            for new in sizes.into_iter().filter(|new| *new != old) {
                assert!(refusal(&with(old), &with(new)).contains("cluster size"));
            }
            assert!(compare(&with(old), &with(old)).is_ok());
        }
    }

    #[test]
    fn a_disabled_node_follows_its_handle_and_then_its_position() {
        let old = chain(&["a", "b", "c"]);
        assert_eq!(
            counterpart(&old, &chain(&["a", "b", "c", "d"]), 1.into()),
            Some(1.into())
        );
        assert_eq!(counterpart(&old, &chain(&["a"]), 1.into()), None);

        let mut edited = old.clone();
        edited.remove(0);
        assert_eq!(counterpart(&old, &edited, 1.into()), Some(0.into()));
        assert_eq!(counterpart(&old, &edited, 0.into()), None);
    }
}
