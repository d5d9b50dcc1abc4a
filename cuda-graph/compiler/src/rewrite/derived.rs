//! Finds the values that follow cheaply from one array that is in memory anyway, such as `x - mean`.
//!
//! A kernel reads no more to recompute one than it would to load it, and nothing has to be written.

use super::Expansions;
use super::expansion::cost_of;
use crate::program::{Op, Program, Value};

/// About what a kernel can compute for free while it waits for an element, in additions.
const FREE: u32 = 16;

/// For each value, whether it is cheaply derived in this way. Loop state does not count as in
/// memory, since a later read of it could prevent an update in place.
pub(crate) fn cheaply_derived(program: &Program, expansions: &Expansions) -> Vec<bool> {
    // The array, and what an element costs.
    let mut derived: Vec<Option<(Value, u32)>> = Vec::with_capacity(program.nodes.len());
    for value in program.values() {
        let follow = |operands: &[Value], mut cost| {
            let mut array = None;
            for &operand in operands {
                cost = u32::saturating_add(
                    cost,
                    match derived[operand.0] {
                        Some((own, cost)) if *array.get_or_insert(own) == own => cost,
                        _ => expansions.cost(operand)?,
                    },
                );
            }
            array.filter(|_| cost <= FREE).map(|array| (array, cost))
        };
        derived.push(match &program[value].op {
            Op::Input(_) | Op::Constant(_) | Op::Dot(_) => Some((value, 0)),
            Op::Map(function, operands) => follow(operands, cost_of(*function)),
            _ => None,
        });
    }
    let reads_no_more = |value: Value| {
        derived[value.0].is_some_and(|(array, _)| program[array].bytes() <= program[value].bytes())
    };
    program.values().map(reads_no_more).collect()
}
