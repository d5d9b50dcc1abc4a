use std::cell::Cell;

use proptest::prelude::*;

use crate::describe::testing::{Bytes, Sketch, buffer, conditional, fill, kernel, temporary};
use crate::describe::{Checker, Control, Op, Schedule, Scope, Work};
use crate::node::footprint_tests::{any_footprint, bytes};

thread_local! {
    pub(super) static WORK: Cell<usize> = const { Cell::new(0) };
}

/// Whether a path of edges leads from `from` to `to`.
fn reaches(sketch: &Sketch, from: usize, to: usize) -> bool {
    let (mut stack, mut seen) = (vec![to], std::collections::BTreeSet::new());
    while let Some(node) = stack.pop() {
        let after = sketch.0.nodes[node].after.iter();
        stack.extend(after.filter(|&&earlier| seen.insert(earlier)));
    }
    seen.contains(&from)
}

/// Whether the two nodes, or two around them, stand in one scope with no path between them.
fn are_unordered(sketch: &Sketch, a: usize, b: usize) -> bool {
    let scope = |index: usize| sketch.0.nodes[index].scope;
    let outward = |index| [index].into_iter().chain(sketch.0.enclosing(scope(index)));
    let mut pairs = outward(a).flat_map(|a| outward(b).map(move |b| (a, b)));
    pairs.any(|(a, b)| {
        a != b && scope(a) == scope(b) && !reaches(sketch, a, b) && !reaches(sketch, b, a)
    })
}

fn has_race(sketch: &Sketch) -> bool {
    let nodes = sketch.0.nodes.iter().enumerate();
    let all = nodes.flat_map(|(index, node)| node.op.accesses.iter().map(move |x| (index, x)));
    all.clone().any(|(a, x)| {
        all.clone().any(|(b, y)| {
            x.serial() == y.serial()
                && (x.writes || y.writes)
                && !(x.is_atomic && y.is_atomic)
                && are_unordered(sketch, a, b)
                && !bytes(&x.footprint).is_disjoint(&bytes(&y.footprint))
        })
    })
}

/// A choice of scope, a bit for each of the scope's latest nodes to wait for, and whether the node
/// has bodies.
type Shape = (usize, u8, bool);

fn any_shapes() -> impl Strategy<Value = Vec<Shape>> {
    let edges = prop_oneof![Just(1), Just(2), Just(3), any::<u8>()];
    prop::collection::vec((0..6_usize, edges, prop::bool::weighted(0.1)), 1..28)
}

/// Returns its kernels too, which touch nothing.
fn shaped(shapes: &[Shape]) -> (Sketch, Vec<usize>) {
    let (mut sketch, mut kernels) = (Sketch::default(), Vec::new());
    let mut scopes: Vec<Scope> = vec![None];
    for &(scope, edges, has_bodies) in shapes {
        let (scope, nodes) = (scopes[scope % scopes.len()], &sketch.0.nodes);
        let latest = (0..nodes.len()).rev().filter(|&i| nodes[i].scope == scope);
        let chosen = latest.zip(0..8).filter(|(_, bit)| edges >> bit & 1 == 1);
        let mut after = Vec::from_iter(chosen.map(|(index, _)| index));
        after.reverse();
        if has_bodies {
            let owner = sketch.add("", conditional(Control::IfElse), scope, &after);
            scopes.extend([Some((owner, 0)), Some((owner, 1))]);
        } else {
            kernels.push(sketch.add("", kernel("k", []), scope, &after));
        }
    }
    (sketch, kernels)
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn any_two_nodes_are_known_to_be_ordered_or_not(shapes in any_shapes()) {
        let (sketch, _) = shaped(&shapes);
        let known = super::Precedence::new(&sketch.0, &Schedule::new(&sketch.0).unwrap());
        for (a, b) in (0..shapes.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let found = known.are_unordered(known.step(a), known.step(b));
            prop_assert_eq!(found, are_unordered(&sketch, a, b), "{} and {}", a, b);
        }
    }

    /// A change that races is taken back, so later ones meet a graph that is full of accesses.
    #[test]
    fn races_are_found_exactly_from_scratch_and_after_each_change(
        shapes in any_shapes(),
        footprints in prop::collection::vec(any_footprint(), 1..5),
        changes in prop::collection::vec(
            (0..28_usize, prop::collection::vec((0..2_usize, 0..4_usize, 0..4_u8), 0..3)),
            1..30,
        ),
    ) {
        let (buffers, (mut sketch, kernels)) = ([buffer(0), buffer(0)], shaped(&shapes));
        prop_assume!(!kernels.is_empty());
        let schedule = Schedule::new(&sketch.0).unwrap();
        let mut checker = Checker::new(&sketch.0, &schedule).unwrap();
        for (node, accesses) in changes {
            let access = |&(memory, footprint, mode): &(usize, usize, u8)| {
                let access = buffers[memory].access(footprints[footprint % footprints.len()], mode == 0);
                if mode == 1 { access.accumulating() } else { access }
            };
            let index = kernels[node % kernels.len()];
            let new = kernel("k", Vec::from_iter(accesses.iter().map(access)));
            let old = sketch.0.swap(index.into(), Some(new.into())).unwrap();
            let races = has_race(&sketch);
            prop_assert_eq!(sketch.finish_error().contains("no fixed order"), races);
            checker.remove(&sketch.0, index, &old);
            prop_assert_eq!(checker.add(&sketch.0, index, &sketch.0.nodes[index].op).is_err(), races);
            if races {
                sketch.0.swap(index.into(), Some(old));
                checker = Checker::new(&sketch.0, &schedule).unwrap();
            }
        }
    }
}

/// Adds chains side by side, and returns their ends. Each works on its own byte of `x`.
fn fork(sketch: &mut Sketch, x: &Bytes, after: &[usize], [width, len]: [usize; 2]) -> Vec<usize> {
    let chain = |at| {
        let link =
            |last: Vec<usize>, _| vec![sketch.add("", fill(x.writes(at..at + 1)), None, &last)];
        (0..len).fold(after.to_vec(), link)
    };
    (0..width).flat_map(chain).collect()
}

#[test]
fn ten_times_the_nodes_take_ten_times_the_moves_to_check_and_to_replace() {
    type Add = fn(&mut Sketch, &Bytes, usize);
    let shapes: [(&str, Add); 7] = [
        ("long chains", |s, x, n| _ = fork(s, x, &[], [2, n])),
        ("slices that one node gathers", |s, x, n| {
            let ends = fork(s, x, &[], [n, 2]);
            s.add("", kernel("gather", [x.reads(0..n)]), None, &ends);
        }),
        ("many readers of what two nodes write", |s, x, n| {
            let ends = fork(s, x, &[], [2, 2]);
            (0..n).for_each(|_| _ = s.add("", kernel("k", [x.reads(0..2)]), None, &ends));
        }),
        ("many branches that assemble one vector", |s, x, n| {
            let zeroed = [s.add("", fill(x.writes(0..8)), None, &[])];
            let part = |_| {
                s.add(
                    "",
                    kernel("k", [x.writes(0..8).accumulating()]),
                    None,
                    &zeroed,
                )
            };
            let parts = Vec::from_iter((0..n).map(part));
            s.add("", kernel("use", [x.reads(0..8)]), None, &parts);
        }),
        ("narrow forks in a row", |s, x, n| {
            (0..n).fold(Vec::new(), |ends, _| fork(s, x, &ends, [3, 2]));
        }),
        ("two forks of long chains", |s, x, n| {
            let ends = fork(s, x, &[], [3, n]);
            fork(s, x, &ends, [3, n]);
        }),
        ("a wavefront", |s, x, n| {
            let first = s.0.nodes.len();
            for at in 0..n {
                let inputs = [at.checked_sub(10), (at % 10 > 0).then(|| at - 1)];
                let inputs = inputs.into_iter().flatten();
                let after = Vec::from_iter(inputs.clone().map(|from| first + from));
                let reads = inputs.map(|from| x.reads(from..from + 1));
                let accesses = Vec::from_iter(reads.chain([x.writes(at..at + 1)]));
                s.add("", kernel("k", accesses), None, &after);
            }
        }),
    ];
    for (name, add) in shapes {
        let [few, many] = [200, 2000].map(|size| {
            let mut sketch = Sketch::default();
            // With a node beside all the others, none runs alone, which would be a shortcut.
            sketch.add("", kernel("beside", []), None, &[]);
            add(&mut sketch, &buffer(0), size);
            WORK.set(0);
            let schedule = Schedule::new(&sketch.0).unwrap();
            let mut checker = Checker::new(&sketch.0, &schedule).unwrap();
            for (index, node) in sketch.0.nodes.iter().enumerate() {
                checker.remove(&sketch.0, index, &node.op);
                checker.add(&sketch.0, index, &node.op).unwrap();
            }
            WORK.get()
        });
        assert!(many < 11 * few, "{name}: {few} moves, and then {many}");
    }
}

#[test]
fn a_race_names_both_nodes_however_deep_they_are() {
    let (x, mut sketch) = (buffer(0), Sketch::default());
    let branch = sketch.add("", conditional(Control::IfElse), None, &[]);
    sketch.add("then", fill(x.writes(0..8)), Some((branch, 0)), &[]);
    sketch.add("else", fill(x.writes(8..16)), Some((branch, 1)), &[]);
    sketch.add("else too", fill(x.writes(0..8)), Some((branch, 1)), &[]);
    assert_eq!(
        sketch.finish_error(),
        "",
        "the bodies of one conditional never run together"
    );

    sketch.add("reader", kernel("k", [x.reads(12..20)]), None, &[]);
    assert_eq!(
        sketch.finish_error(),
        "fill \"else\" and kernel \"reader\" touch the same memory, one of them writing, in no \
         fixed order: make one depend on the other"
    );
}

fn alloc(memory: &Bytes) -> Op {
    Op::new(Work::Alloc, vec![memory.writes(0..16)])
}

fn free(memory: &Bytes) -> Op {
    Op::new(Work::Free, vec![memory.writes(0..16)])
}

/// Builds alloc, use and free, where the use and the free wait for the given ones of these.
fn lifetime(use_after: &[usize], free_after: &[usize]) -> Sketch {
    let (t, mut sketch) = (temporary(), Sketch::default());
    sketch.add("", alloc(&t), None, &[]);
    sketch.add("use", kernel("k", [t.reads(0..4)]), None, use_after);
    sketch.add("end", free(&t), None, free_after);
    sketch
}

#[test]
fn a_temporary_is_used_only_between_its_allocation_and_its_free() {
    let dead = "kernel \"use\": it uses a temporary that is not allocated";
    assert_eq!(lifetime(&[0], &[1]).finish_error(), "");
    assert!(lifetime(&[], &[0, 1]).finish_error().starts_with(dead));
    assert!(lifetime(&[0], &[0]).finish_error().starts_with(dead));
    assert!(lifetime(&[2], &[0]).finish_error().starts_with(dead));

    let mut freed_twice = lifetime(&[0], &[1]);
    let again = freed_twice.0.nodes[2].op.accesses.clone();
    freed_twice.then("again", Op::new(Work::Free, again));
    assert!(freed_twice.finish_error().starts_with("free \"again\""));
}

#[test]
fn a_temporary_belongs_to_the_body_that_allocates_it() {
    let in_loop = |inside: fn(&Bytes) -> Op, before: Option<fn(&Bytes) -> Op>| {
        let (t, mut sketch) = (temporary(), Sketch::default());
        before.map(|op| sketch.then("", op(&t)));
        let owner = sketch.then("", conditional(Control::While { max_passes: None }));
        sketch.add("inner", inside(&t), Some((owner, 0)), &[]);
        sketch.then("outer", fill(t.writes(0..4)));
        sketch.finish_error()
    };
    assert_eq!(in_loop(|t| fill(t.writes(0..4)), Some(alloc)), "");
    assert!(in_loop(alloc, None).starts_with("fill \"outer\": it uses a temporary"));
    assert!(in_loop(free, Some(alloc)).starts_with("free \"inner\": it uses a temporary"));
}

#[test]
fn two_copies_of_a_child_have_separate_temporaries() {
    let (child, mut parent) = (lifetime(&[0], &[1]), Sketch::default());
    for _ in 0..2 {
        parent.add("", Op::new(Work::Child, Vec::new()), None, &[]);
        parent.0.embed(&child.0).unwrap();
    }
    assert_eq!(
        (parent.0.nodes.len(), parent.finish_error()),
        (8, String::new())
    );
}
