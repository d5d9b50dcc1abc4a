//! Follows a recipe with traced arrays.

use std::collections::HashMap;

use cuda_graph_ndarray::{Element, Integer, Number, Operand, Traced, Tracer};
use ndarray::{Axis, Ix0, IxDyn};

use super::recipe::{
    BOOL, Block, COMPARISONS, F32, F64, I32, I64, Op, Plain, Step, Typed, U8, U32, Variable,
    float_functions, on,
};

pub type Dyn<T> = Traced<T, IxDyn>;
pub type Symbol = Typed<Dyn<f32>, Dyn<f64>, Dyn<i32>, Dyn<bool>, Dyn<u8>, Dyn<u32>, Dyn<i64>>;
pub type Scope = HashMap<Variable, Symbol>;

/// An element type, to and from [`Symbol`].
pub trait Variant: Element + Plain {
    fn wrap(array: Dyn<Self>) -> Symbol;
    fn unwrap(symbol: &Symbol) -> Dyn<Self>;
}

macro_rules! variant {
    ($($type:ty, $variant:ident;)*) => {$(
        impl Variant for $type {
            fn wrap(array: Dyn<Self>) -> Symbol {
                Typed::$variant(array)
            }

            fn unwrap(symbol: &Symbol) -> Dyn<Self> {
                on!([$variant], symbol => symbol.clone())
            }
        }
    )*};
}

variant! { f32, F32; f64, F64; i32, I32; bool, Bool; u8, U8; u32, U32; i64, I64; }

impl<T: Variant, D: ndarray::Dimension> From<Traced<T, D>> for Symbol {
    fn from(array: Traced<T, D>) -> Self {
        T::wrap(array.into_dyn())
    }
}

/// Evaluates `$body` with `$type` naming the Rust type of `$to`, which is one of those listed.
macro_rules! of_type {
    ([$($tag:ident $rust:ty),*], $to:expr, $type:ident => $body:expr) => {
        match $to {
            $($tag => {
                type $type = $rust;
                $body
            })*
            #[allow(unreachable_patterns)]
            other => panic!("{other:?} is not expected here"),
        }
    };
    ($to:expr, $type:ident => $body:expr) => {
        of_type!([F32 f32, F64 f64, I32 i32, BOOL bool, U8 u8, U32 u32, I64 i64], $to, $type => $body)
    };
}

pub fn block(t: &Tracer, outer: &Scope, block: &Block, arguments: Vec<Symbol>) -> Vec<Symbol> {
    let mut scope = outer.clone();
    scope.extend(block.parameters.iter().copied().zip(arguments));
    for step in &block.steps {
        let operands: Vec<_> = step
            .operands
            .iter()
            .map(|variable| scope[variable].clone())
            .collect();
        let results = match step.types[..] {
            [first, _, last, ..] => {
                of_type!(first, T => of_type!([F32 f32, I64 i64, BOOL bool], last, U => control::<T, U>(t, &scope, step, &operands)))
            }
            _ => vec![compute(t, &step.op, &operands)],
        };
        scope.extend(step.results.iter().copied().zip(results));
    }
    block
        .yields
        .iter()
        .map(|variable| scope[variable].clone())
        .collect()
}

fn scalar<T: Variant>(symbol: &Symbol) -> Traced<T, Ix0> {
    T::unwrap(symbol).into_dimensionality()
}

fn control<T: Variant, U: Variant>(
    t: &Tracer,
    scope: &Scope,
    step: &Step,
    operands: &[Symbol],
) -> Vec<Symbol> {
    let pack = |list: &[Symbol]| {
        (
            T::unwrap(&list[0]),
            T::unwrap(&list[1]),
            U::unwrap(&list[2]),
        )
    };
    let unpack = |(a, b, c): (Dyn<T>, Dyn<T>, Dyn<U>)| vec![a.into(), b.into(), c.into()];
    let follow = |inner: &Block, arguments| pack(&block(t, scope, inner, arguments));
    if let Op::Scan { steps, body } = &step.op {
        let (state, records) = t.scan(*steps, pack(operands), |index, state| {
            let next = follow(body, [unpack(state), vec![index.into()]].concat());
            (next.clone(), next.0)
        });
        return [unpack(state), vec![records.into()]].concat();
    }
    unpack(match &step.op {
        Op::While {
            limit,
            condition,
            body,
        } => {
            let holds = |state| scalar::<bool>(&block(t, scope, condition, unpack(state))[0]);
            let (_, state) = t.while_loop(
                (t.scalar(0), pack(operands)),
                |(passes, state)| passes.lt(*limit) & holds(state.clone()),
                |(passes, state)| (passes + 1, follow(body, unpack(state))),
            );
            state
        }
        Op::For { count, body } => {
            let pass = |index: Traced<i32, Ix0>, state| {
                follow(body, [unpack(state), vec![index.into()]].concat())
            };
            match count {
                Some(count) => t.for_loop(*count, pack(operands), pass),
                None => t.for_loop(scalar::<i32>(&operands[3]), pack(operands), pass),
            }
        }
        Op::Cond([then, otherwise]) => t.cond(
            &scalar(&operands[0]),
            || follow(then, Vec::new()),
            || follow(otherwise, Vec::new()),
        ),
        op => panic!("{op:?} is not control flow"),
    })
}

fn is_mask(symbol: &Symbol) -> bool {
    matches!(symbol, Symbol::Bool(_))
}

/// `number` in the element type of the array.
fn like<T: Variant>(_: &Dyn<T>, number: f64) -> T {
    T::of(number)
}

fn all_like<T: Variant>(_: &Dyn<T>, symbols: &[Symbol]) -> Vec<Dyn<T>> {
    symbols.iter().map(T::unwrap).collect()
}

fn compute(t: &Tracer, op: &Op, operands: &[Symbol]) -> Symbol {
    let (x, y) = match op {
        Op::Constant(value) => return on!(any, value => t.constant(value)),
        Op::Scalar(to, value) => return of_type!(*to, T => t.scalar(T::of(*value)).into()),
        Op::Zeros(to, shape) => return of_type!(*to, T => t.zeros::<T, _>(&shape[..]).into()),
        Op::Arange(to, len) => {
            return of_type!([F32 f32, F64 f64, I32 i32, U8 u8, U32 u32, I64 i64], *to, T => t.arange::<T>(*len).into());
        }
        _ => (&operands[0], &operands[operands.len() - 1]),
    };
    macro_rules! pair {
        ($name:expr, $x:ident $(, $y:ident)? => $other:expr) => {
            match *$name {
                "&" if is_mask($x) => on!([Bool], $x $(, $y)? => $x & $other),
                "&" => on!(integer, $x $(, $y)? => $x.bit_and($other)),
                "|" if is_mask($x) => on!([Bool], $x $(, $y)? => $x | $other),
                "|" => on!(integer, $x $(, $y)? => $x.bit_or($other)),
                "^" if is_mask($x) => on!([Bool], $x $(, $y)? => $x ^ $other),
                "^" => on!(integer, $x $(, $y)? => $x.bit_xor($other)),
                "<<" => on!(integer, $x $(, $y)? => $x << $other),
                ">>" => on!(integer, $x $(, $y)? => $x >> $other),
                "powf" => on!(float, $x $(, $y)? => $x.powf($other)),
                "atan2" => on!(float, $x $(, $y)? => $x.atan2($other)),
                "hypot" => on!(float, $x $(, $y)? => $x.hypot($other)),
                name if COMPARISONS.contains(&name) => {
                    on!(any, $x $(, $y)? => compare(name, $x, $other))
                }
                name => on!(number, $x $(, $y)? => arithmetic(name, $x, $other)),
            }
        };
    }
    match op {
        Op::Unary(name) => unary(name, x),
        Op::Binary(name) => pair!(name, x, y => y),
        Op::WithNumber(name, number) => pair!(name, x => like(x, *number)),
        Op::NumberWith(name, number) => on!([F32 F64 I32], x => match *name {
            "+" => like(x, *number) + x,
            "-" => like(x, *number) - x.clone(),
            "*" => like(x, *number) * x,
            "/" => like(x, *number) / x,
            _ => like(x, *number) % x,
        }),
        Op::Assigning(name) => assigning(name, x.clone(), y),
        Op::Powi(exponent) => on!(float, x => x.powi(*exponent)),
        Op::Clamp(low, high) => on!(number, x => x.clamp(like(x, *low), like(x, *high))),
        Op::Cast(to) => of_type!(*to, T => on!(any, x => x.cast::<T>())),
        Op::Select => {
            let (mask, x) = (bool::unwrap(x), &operands[1]);
            on!(any, x, y => mask.select(x, y))
        }
        Op::Reduce(name, axis) => match (*name, axis.map(Axis)) {
            ("sum", None) => on!(number, x => x.sum()),
            ("min", None) => on!(number, x => x.min()),
            ("max", None) => on!(number, x => x.max()),
            ("mean", None) => on!(float, x => x.mean()),
            ("any", None) => on!([Bool], x => x.any()),
            ("all", None) => on!([Bool], x => x.all()),
            ("sum", Some(axis)) => on!(number, x => x.sum_axis(axis)),
            ("min", Some(axis)) => on!(number, x => x.min_axis(axis)),
            ("max", Some(axis)) => on!(number, x => x.max_axis(axis)),
            ("mean", Some(axis)) => on!(float, x => x.mean_axis(axis)),
            ("argmin", None) => on!(number, x => x.argmin()),
            ("argmax", None) => on!(number, x => x.argmax()),
            ("argmin", Some(axis)) => on!(number, x => x.argmin_axis(axis)),
            ("argmax", Some(axis)) => on!(number, x => x.argmax_axis(axis)),
            _ => panic!("{op:?} is unknown"),
        },
        Op::Dot => on!(float, x, y => x.dot(y)),
        Op::Slice(info) => on!(any, x => x.slice(&info[..])),
        Op::Assign(info) => on!(any, x, y => {
            let mut x = x.clone();
            x.slice_mut(&info[..]).assign(y);
            x
        }),
        Op::Fill(info, number) => on!(any, x => {
            let (mut x, number) = (x.clone(), like(x, *number));
            x.slice_mut(&info[..]).fill(number);
            x
        }),
        Op::IndexAxis(axis, index) => on!(any, x => x.index_axis(Axis(*axis), *index)),
        Op::InsertAxis(axis) => on!(any, x => x.insert_axis(Axis(*axis))),
        Op::Transpose => on!(any, x => x.t()),
        Op::Permute(order) => on!(any, x => x.permuted_axes(&order[..])),
        Op::Broadcast(shape) => on!(any, x => x.broadcast(&shape[..])),
        Op::Reshape(shape) => on!(any, x => x.to_shape(&shape[..])),
        Op::Flatten => on!(any, x => x.flatten()),
        Op::Pad(widths, fill) => on!(any, x => x.pad(widths, like(x, *fill))),
        Op::Concatenate(axis) => on!(any, x => t.concatenate(Axis(*axis), &all_like(x, operands))),
        Op::ZerosLike => on!(any, x => t.zeros_like(x)),
        Op::Stack(axis) => on!(any, x => t.stack(Axis(*axis), &all_like(x, operands))),
        Op::Cumsum(axis) => on!(number, x => x.cumsum(Axis(*axis))),
        Op::Random {
            normal, to, shape, ..
        } => of_type!([F32 f32, F64 f64], *to, T => match normal {
            true => t.normal::<T, _>(scalar::<i64>(x), &shape[..]).into(),
            false => t.uniform::<T, _>(scalar::<i64>(x), &shape[..]).into(),
        }),
        _ => {
            let indices = &operands[1];
            on!(integer, indices => indexed(op, x, indices.clone(), y))
        }
    }
}

fn indexed<I: Integer>(op: &Op, x: &Symbol, indices: Dyn<I>, y: &Symbol) -> Symbol {
    match *op {
        Op::Gather(axis) => on!(number, x => x.select(Axis(axis), &indices.into_dimensionality())),
        Op::IndexAxisAt(axis) => {
            on!(any, x => x.index_axis_at(Axis(axis), &indices.into_dimensionality()))
        }
        Op::AssignAt(axis) => on!(any, x, y => {
            let mut x = x.clone();
            x.assign_at(Axis(axis), &indices.into_dimensionality(), y);
            x
        }),
        Op::ScatterAdd(axis) => on!(number, x, y => {
            let mut x = x.clone();
            x.scatter_add(Axis(axis), &indices.into_dimensionality(), y);
            x
        }),
        _ => panic!("{op:?} is not an operation on arrays"),
    }
}

fn unary(name: &str, x: &Symbol) -> Symbol {
    macro_rules! by_name {
        ($($method:ident)*) => {
            match name {
                $(stringify!($method) => on!(float, x => x.$method()),)*
                _ => panic!("{name} is unknown"),
            }
        };
    }
    match name {
        "!" if is_mask(x) => on!([Bool], x => !x),
        "!" => on!(integer, x => x.bit_not()),
        "erf" => on!(float, x => x.erf()),
        "rsqrt" => on!(float, x => x.rsqrt()),
        "neg" => on!(number, x => -x),
        "abs" => on!(number, x => x.abs()),
        "pow2" => on!(number, x => x.pow2()),
        "is_nan" => on!(float, x => x.is_nan()),
        "is_infinite" => on!(float, x => x.is_infinite()),
        _ => float_functions!(by_name),
    }
}

fn arithmetic<T: Number, R: Operand<T>>(name: &str, x: &Dyn<T>, y: R) -> Dyn<T>
where
    IxDyn: ndarray::DimMax<R::Dim, Output = IxDyn>,
{
    match name {
        "+" => x + y,
        "-" => x.clone() - y,
        "*" => x * y,
        "/" => x / y,
        "%" => x % y,
        "minimum" => x.minimum(y),
        "maximum" => x.maximum(y),
        _ => panic!("{name} is unknown"),
    }
}

fn compare<T: Element, R: Operand<T>>(name: &str, x: &Dyn<T>, y: R) -> Dyn<bool>
where
    IxDyn: ndarray::DimMax<R::Dim, Output = IxDyn>,
{
    match name {
        "lt" => x.lt(y),
        "le" => x.le(y),
        "gt" => x.gt(y),
        "ge" => x.ge(y),
        "eq" => x.eq(y),
        _ => x.ne(y),
    }
}

fn assigning(name: &str, mut result: Symbol, y: &Symbol) -> Symbol {
    let x = &mut result;
    match name {
        "+" => on!(number, x, y => *x += y),
        "-" => on!(number, x, y => *x -= y),
        "*" => on!(number, x, y => *x *= y),
        "/" => on!(number, x, y => *x /= y),
        "%" => on!(number, x, y => *x %= y),
        "<<" => on!(integer, x, y => *x <<= y),
        ">>" => on!(integer, x, y => *x >>= y),
        "&" if is_mask(x) => on!([Bool], x, y => *x &= y),
        "&" => on!(integer, x, y => *x = x.bit_and(y)),
        "|" if is_mask(x) => on!([Bool], x, y => *x |= y),
        "|" => on!(integer, x, y => *x = x.bit_or(y)),
        "^" if is_mask(x) => on!([Bool], x, y => *x ^= y),
        _ => on!(integer, x, y => *x = x.bit_xor(y)),
    }
    result
}
