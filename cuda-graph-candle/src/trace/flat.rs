//! Reads from PTX whether its kernels compute the same in blocks of any size.
//!
//! That holds if a thread cannot reach the others of its block, and learns only its index in the
//! whole grid and the grid's total size. Whatever is not recognised counts against it.

use rustc_hash::FxHashMap;

const THREAD: &str = "%tid.x";
const THREADS: &str = "%ntid.x";
const BLOCK: &str = "%ctaid.x";
const BLOCKS: &str = "%nctaid.x";

/// The instructions that involve no other thread.
const THREAD_LOCAL_OPCODES: &str = "abs add addc and bfe bfi bra brev call clz copysign cos cvt \
    cvta div ex2 fma ld lg2 lop3 mad madc max min mov mul neg not or popc prmt rcp rem ret rsqrt \
    selp set setp shf shl shr sin sqrt st sub subc tanh testp trap xor";

/// Directives and registers that tie code to a block's shape or bring in code that is not here.
/// Line information is out too, since its directives lack the `;` that the reader goes by.
const FORBIDDEN: &str =
    ".shared .reqntid .extern .volatile cluster %lane %warp %nwarp %smid %envreg .file";
/// The one external function that is allowed, since it only ends the launch.
const ASSERTION: &str = ".extern .func __assertfail";

pub(crate) fn is_flat(ptx: &str) -> bool {
    let lines = ptx.lines().filter_map(|line| line.split("//").next());
    let code = Vec::from_iter(lines).join("\n").replace(ASSERTION, ".func");
    let mut functions = code.split(".entry").flat_map(|part| part.split(".func"));
    !FORBIDDEN.split(' ').any(|word| code.contains(word)) && functions.all(is_flat_function)
}

/// Each instruction as its opcode and then its operands.
fn instructions(function: &str) -> impl Iterator<Item = Vec<&str>> {
    // After a mere declaration, braces hold a variable's value.
    let body = (function.split_once('{'))
        .filter(|(header, _)| !header.trim_end().ends_with('='))
        .map_or("", |(_, body)| body);
    body.split(';').filter_map(|statement| {
        let words = statement.split(|c: char| c.is_whitespace() || ",{}[]()+|".contains(c));
        let is_prefix = |word: &&str| word.ends_with(':') || word.starts_with('@');
        let words = Vec::from_iter(words.filter(|word| !word.is_empty()).skip_while(is_prefix));
        (!words.first()?.starts_with('.')).then_some(words)
    })
}

fn is_flat_function(function: &str) -> bool {
    let thread_local = Vec::from_iter(THREAD_LOCAL_OPCODES.split_whitespace());
    let (mut copies, mut others) = (FxHashMap::default(), Vec::new());
    for words in instructions(function) {
        match words[..] {
            ["mov.u32", to, from @ (THREAD | THREADS | BLOCK | BLOCKS)] => {
                if copies
                    .insert(to, from)
                    .is_some_and(|earlier| earlier != from)
                {
                    return false;
                }
            }
            _ => others.push(words),
        }
    }
    others.iter().all(|words| {
        let shapes = Vec::from_iter(words[1..].iter().map(|word| shape_in(word, &copies)));
        match (words[0], &shapes[..]) {
            ("mad.lo.s32", [None, Some(BLOCK), Some(THREADS), Some(THREAD)])
            | ("mad.lo.s32", [None, Some(THREADS), Some(BLOCK), Some(THREAD)])
            | ("mad.lo.s32", [None, Some(THREADS), Some(BLOCKS), None])
            | ("mad.lo.s32", [None, Some(BLOCKS), Some(THREADS), None])
            | ("mul.lo.s32", [None, Some(THREADS), Some(BLOCKS)])
            | ("mul.lo.s32", [None, Some(BLOCKS), Some(THREADS)]) => true,
            (opcode, _) => {
                let name = opcode.split('.').next().unwrap_or_default();
                thread_local.contains(&name) && shapes.iter().all(Option::is_none)
            }
        }
    })
}

/// The part of the launch's shape that an operand holds, if any.
fn shape_in<'a>(operand: &'a str, copies: &FxHashMap<&str, &'a str>) -> Option<&'a str> {
    let is_shape = ["%tid", "%ntid", "%ctaid", "%nctaid"]
        .iter()
        .any(|name| operand.starts_with(name));
    copies.get(operand).copied().or(is_shape.then_some(operand))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A grid-stride loop with `extra` in its body, and then a helper that reuses register names.
    fn module(extra: &str) -> String {
        format!(
            ".version 9.0 // no bar.sync; here
            .extern .func __assertfail(.param .b64 text);
            .global .b8 text[2] = {{110, 111}};
            .visible .entry copy(.param .u64 to) {{
                .reg .b32 %r<9>;
                mov.u32 %r1, %ntid.x; mov.u32 %r2, %ctaid.x; mov.u32 %r3, %tid.x;
                mad.lo.s32 %r4, %r2, %r1, %r3;
                mov.u32 %r5, %nctaid.x;
                mul.lo.s32 %r6, %r1, %r5;
            $L__LOOP:
                {extra}
                st.global.u32 [%rd1+4], %r4;
                add.s32 %r4, %r4, %r6;
                @%p1 bra $L__LOOP;
                ret;
            }}
            .func helper() {{ add.s32 %r1, %r2, %r3; ret; }}"
        )
    }

    #[test]
    fn a_grid_stride_loop_is_flat() {
        assert!(is_flat(&module("")));
        assert!(is_flat(&module("mad.lo.s32 %r7, %r1, %r5, %r4;")));
    }

    #[test]
    fn any_other_knowledge_of_the_block_is_not() {
        for extra in [
            "bar.sync 0;",
            "@%p1 shfl.sync.down.b32 %r7|%p2, %r4, 1, 31, -1;",
            "{ atom.global.add.f32 %f1, [%rd1], %f2; }",
            "ld.shared.u32 %r7, [%r4];",
            "setp.eq.s32 %p1, %r3, 0;",
            "cvt.u64.u32 %rd2, %ctaid.x;",
            "mov.u32 %r7, %tid.y;",
            "mov.u32 %r7, %laneid;",
            "mov.u32 %r7, %smid;",
            "} .entry other() .pragma \"nounroll\"; { bar.sync 0;",
            "mov.u32 %r1, %tid.x;",
            "mov.u32 %r1, 1024;",
            "mad.lo.s32 %r7, %r2, 1024, %r3;",
            "mad.lo.s32 %r3, %r2, %r1, %r3;",
            "st.global.u32 [%r2+4], %r4;",
        ] {
            assert!(!is_flat(&module(extra)), "{extra}");
        }
    }
}
