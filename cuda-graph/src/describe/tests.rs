use std::sync::Arc;

use proptest::prelude::*;

use super::testing::{Sketch, conditional, kernel, kernel_with};
use super::*;
use crate::node::Attributes;
use crate::own::Deferred;

fn child() -> Op {
    Op::new(Work::Child, Vec::new())
}

fn callback() -> Op {
    Op::new(
        Work::Callback(Arc::new(Deferred::new(Box::new(|| ())))),
        Vec::new(),
    )
}

#[test]
fn a_body_refuses_a_callback_even_inside_a_child() {
    let mut inner = Sketch::default();
    inner.then("fine", kernel("k", []));
    inner.then("log", callback());
    let mut outer = Sketch::default();
    let owner = outer.then("", conditional(Control::If));
    outer.add("", child(), Some((owner, 0)), &[]);
    assert_eq!(
        outer.0.embed(&inner.0).unwrap_err().to_string(),
        "callback \"log\": a conditional body cannot hold a callback node: move it outside the conditional"
    );
    assert_eq!(
        outer.0.nodes.len(),
        1,
        "a refused child leaves nothing behind"
    );
}

#[test]
fn a_loop_handle_needs_a_loop() {
    let setter = || {
        kernel_with(
            "k",
            [],
            Attributes {
                sets_loop: true,
                ..Attributes::default()
            },
        )
    };
    let mut sketch = Sketch::default();
    let branch = sketch.then("", conditional(Control::If));
    assert!(
        sketch
            .try_add("", setter(), Some((branch, 0)), &[])
            .is_err()
    );
    let repeat = sketch.then("", conditional(Control::While { max_passes: None }));
    let nested = sketch.add("", conditional(Control::If), Some((repeat, 0)), &[]);
    sketch.add("", setter(), Some((nested, 0)), &[]);
    assert_eq!(
        Vec::from_iter(Schedule::new(&sketch.0).unwrap().self_setting_loops),
        [repeat]
    );
}

#[test]
fn nesting_stops_at_its_limit() {
    let (mut sketch, mut scope) = (Sketch::default(), None);
    let error = loop {
        match sketch.try_add("", child(), scope, &[]) {
            Ok(owner) => scope = Some((owner, 0)),
            Err(error) => break error,
        }
    };
    assert!(
        error
            .to_string()
            .starts_with("child #32: a graph holds at most 32 levels"),
        "{error}"
    );
    sketch.add("deepest", kernel("k", []), scope, &[]);
    assert_eq!(sketch.finish_error(), "");
}

#[test]
fn the_longest_chain_is_checked_and_dropped_without_recursion() {
    let (mut sketch, op) = (
        Sketch::default(),
        Arc::new(Op::new(Work::Empty, Vec::new())),
    );
    for index in 0..MAX_NODES {
        sketch
            .0
            .push(op.clone(), None, None, Vec::from_iter(index.checked_sub(1)))
            .unwrap();
    }
    let error = sketch.try_add("extra", child(), None, &[]).unwrap_err();
    assert!(
        error.to_string().contains("at most 262144 nodes"),
        "{error}"
    );
    assert_eq!(sketch.finish_error(), "");
    sketch.0.nodes[5].after = vec![MAX_NODES - 1];
    assert!(sketch.finish_error().contains("cycle"));
}

#[test]
fn removing_a_node_removes_its_bodies_and_keeps_the_order_around_it() {
    let mut sketch = Sketch::default();
    sketch.then("before", kernel("k", []));
    let gone = sketch.then("gone", conditional(Control::If));
    sketch.add("inside", kernel("k", []), Some((gone, 0)), &[]);
    let kept = sketch.then("after", conditional(Control::If));
    sketch.add("kept", kernel("k", []), Some((kept, 0)), &[]);
    let (gone_id, kept_id) = (sketch.0.id(gone), sketch.0.id(kept));

    sketch.0.remove(gone);
    let left: Vec<_> = sketch
        .0
        .nodes
        .iter()
        .map(|n| (n.label.as_deref().unwrap(), n.scope, &n.after[..]))
        .collect();
    assert_eq!(
        left,
        [
            ("before", None, &[][..]),
            ("after", None, &[0]),
            ("kept", Some((1, 0)), &[])
        ]
    );
    assert_eq!(sketch.0.index(kept_id).unwrap(), 1);
    assert!(matches!(
        sketch.0.site(gone_id),
        Err(crate::Error::ForeignNode)
    ));
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn a_schedule_respects_every_edge_or_names_a_node_on_a_cycle(
        edges in prop::collection::btree_set((0..7_usize, 0..7_usize), 0..9),
    ) {
        let mut sketch = Sketch::default();
        let mut path = [[false; 7]; 7];
        edges.iter().for_each(|&(from, to)| path[from][to] = true);
        for to in 0..7 {
            let after: Vec<_> = (0..7).filter(|&from| edges.contains(&(from, to))).collect();
            sketch.add("", kernel("k", []), None, &after);
        }
        for (via, from, to) in (0..343).map(|n| (n / 49, n / 7 % 7, n % 7)) {
            path[from][to] |= path[from][via] && path[via][to];
        }
        match Schedule::new(&sketch.0) {
            Ok(schedule) => {
                let place = |node| schedule.order(None).iter().position(|&other| other == node).unwrap();
                prop_assert!(edges.iter().all(|&(from, to)| place(from) < place(to)));
                let is_total = (0..7).all(|a| (0..a).all(|b| path[a][b] || path[b][a]));
                prop_assert_eq!(schedule.is_sequential, is_total);
            }
            Err(error) => {
                let is_named = |node: usize| error.to_string().starts_with(&format!("kernel #{node}:"));
                prop_assert!((0..7).any(|node| path[node][node] && is_named(node)), "{}", error);
            }
        }
    }
}
