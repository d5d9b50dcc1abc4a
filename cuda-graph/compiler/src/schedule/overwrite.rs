//! Decides whether a loop's new state may take the memory of the old.

use super::paths::Path;
use super::{Role, Schedule, Site, Task, Use};
use crate::program::{Loop, Op, Value};

impl Schedule<'_> {
    /// The value whose store first fills the slot of `result`. A loop works in its initial copy, and
    /// a put in its base.
    pub(crate) fn first_writer(&self, result: Value) -> Value {
        if let Op::Outcome { control, index } = self.program[result].op
            && let Op::Loop(Loop { initial, .. }) = &self.program[control].op
        {
            return initial[index];
        }
        match self.program[result].op {
            Op::Put { base, .. } => base,
            _ => result,
        }
    }

    /// Notes that `site` puts into `base`, which may turn out to be loop state's own memory.
    pub(super) fn note_put(&mut self, base: Value, site: usize) {
        let source = self.program.copied_from(base);
        if let Some(state) = source.filter(|&source| matches!(self.program[source].op, Op::State)) {
            self.put_into.insert(state, site);
        }
    }

    /// If `value` is one part of loop state, the site of a later put into that state. Storing the
    /// part first lets the put work in place, and not in a copy of the whole array.
    pub(super) fn later_put(&self, value: Value) -> Option<&Site> {
        let node = &self.program[value];
        let Op::Gather {
            source, indices, ..
        } = node.op
        else {
            return None;
        };
        let put = &self.sites[*self.put_into.get(&source)?];
        (self.program[indices].is_scalar() && put.block == node.block).then_some(put)
    }

    /// Whether `result`, of a loop's body, may take the memory of `state`.
    pub(crate) fn can_overwrite(&self, state: Value, result: Value) -> bool {
        (self.uses[state.0].iter()).all(|&read| self.reads_before_overwrite(read, state, result))
    }

    /// Whether `read` of `state` is done before `result` changes what it reads.
    fn reads_before_overwrite(&self, read: Use, state: Value, result: Value) -> bool {
        let program = self.program;
        if program.copied_from(result) == Some(state) {
            return true;
        }
        let mut writer = self.first_writer(result);
        // A copy onto itself changes nothing, so the put is the first to write.
        let is_put = matches!(program[result].op, Op::Put { .. });
        if is_put && program.copied_from(writer) == Some(state) {
            writer = result;
        }
        let writer_site = self.site_of[writer.0].expect("a stored value has a site");
        let Site {
            block, position, ..
        } = self.sites[writer_site];
        let reader = &self.sites[self.enclosing_site(read.site, block)];
        match &self.tasks(block)[position] {
            _ if reader.position != position => reader.position < position,
            Task::Alone(control) => match (&program[*control].op, &program[writer].op) {
                // Only the branch that reads can have written.
                (Op::Branch { blocks, .. }, Op::Outcome { index, .. }) => {
                    let inner = self.sites[read.site].block;
                    blocks.iter().any(|&branch| {
                        (inner == branch || program.enclosing(inner, branch).is_some())
                            && self.reads_before_overwrite(
                                read,
                                state,
                                program[branch].results[*index],
                            )
                    })
                }
                _ => false,
            },
            // A put writes to other elements than its threads' own.
            Task::Fused(_) if is_put && writer == result => false,
            // A reduction is finished only after every block has read all it needs.
            Task::Fused(fused) if program[writer].is_scalar() => {
                reader.role == Role::Scalars
                    || (fused.sweep.iter()).any(|&value| program[value].is_whole_reduction())
            }
            Task::Fused(_) => (read.site, read.path) == (writer_site, Path::OWN),
        }
    }
}
