//! Makes programs, by trying random instructions on the CPU and keeping those that work.

use candle_core::DType::{self, BF16, F16, F32, F64, I64, U8, U32};
use candle_core::Tensor;
use fastrand::Rng;

use super::weights::DTYPES;
use super::{
    Attention, Binary, Compare, Factor, Instruction, LARGEST, Machine, Mask, Op, Operand, Program,
    Reduction, Rope, Unary, Weights,
};

const TRIES: usize = 20;
/// Far below f16's limit, so that inputs other than those that were tried do not overflow.
const LARGEST_MAGNITUDE: f64 = 300.0;

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Unary,
    Affine,
    Binary,
    Compare,
    Where,
    Cast,
    Transpose,
    Narrow,
    Broadcast,
    Reshape,
    Cat,
    Pad,
    IndexSelect,
    Reduce,
    Softmax,
    Norm,
    Rope,
    Conv,
    Pool,
    Matmul,
    Attention,
    SliceSet,
}

/// Each seed in turn has its program built around one of these.
const CENTRES: &[Family] = {
    use Family::*;
    &[
        Binary,
        Compare,
        Where,
        Cast,
        Cat,
        Pad,
        IndexSelect,
        Reduce,
        Reduce,
        Softmax,
        Norm,
        Norm,
        Rope,
        Rope,
        Conv,
        Conv,
        Pool,
        Matmul,
        Matmul,
        Matmul,
        Attention,
        Attention,
        SliceSet,
    ]
};
/// What mostly comes before and after it.
const NEIGHBOURS: &[Family] = {
    use Family::*;
    &[
        Unary, Unary, Affine, Binary, Binary, Binary, Compare, Where, Cast, Cast, Transpose,
        Transpose, Narrow, Narrow, Broadcast, Reshape, Cat,
    ]
};

struct Generator<'a> {
    rng: Rng,
    weights: &'a Weights,
    program: Program,
    /// For each shape of the input, all values.
    samples: Vec<Vec<Tensor>>,
    /// For each value, whether no rounding has touched it.
    is_exact: Vec<bool>,
}

impl Program {
    /// Takes the [wide](Weights::wide) weights.
    pub fn generate(seed: u64, weights: &Weights) -> Self {
        let (mut rng, centre) = (Rng::with_seed(seed), CENTRES[seed as usize % CENTRES.len()]);
        loop {
            let program =
                Generator::new(seed, rng.fork(), weights).and_then(|it| it.build_around(centre));
            if let Some(program) = program {
                return program;
            }
        }
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn shapes(rng: &mut Rng) -> Vec<Vec<usize>> {
    let outer = pick(rng, &[0, 1, 1, 2, 2, 3, 3]);
    let mut shape =
        Vec::from_iter((0..outer).map(|_| pick(rng, &[1, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 13, 40])));
    shape.push(pick(
        rng,
        &[
            1, 2, 3, 7, 8, 12, 16, 31, 32, 33, 64, 64, 128, 130, 256, 520, 1031, 4100,
        ],
    ));
    if rng.bool() {
        return vec![shape];
    }
    let (axis, mut len) = (
        rng.usize(..shape.len()),
        pick(rng, &[1, 2, 3, 5, 8, 14, 30, 62, 126]),
    );
    let (least, most) = pick(rng, &[(1, 1), (1, 1), (2, 2), (8, 8), (1, 19)]);
    let mut shapes = Vec::new();
    for _ in 0..rng.usize(3..=5) {
        shape[axis] = len;
        shapes.push(shape.clone());
        len += rng.usize(least..=most);
    }
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut shapes);
    }
    shapes
}

impl<'a> Generator<'a> {
    fn new(seed: u64, mut rng: Rng, weights: &'a Weights) -> Option<Self> {
        let dtype = pick(
            &mut rng,
            &[F32, F32, F32, F16, F16, BF16, BF16, F64, U8, U32, I64],
        );
        let shapes = shapes(&mut rng);
        let sample = |shape: &Vec<usize>| {
            let is_small = shape.iter().product::<usize>() <= LARGEST;
            Some(vec![
                is_small.then(|| weights.slice(0, shape, dtype).ok())??,
            ])
        };
        Some(Self {
            samples: shapes.iter().map(sample).collect::<Option<_>>()?,
            program: Program {
                seed,
                dtype,
                shapes,
                instructions: Vec::new(),
                outputs: Vec::new(),
            },
            is_exact: vec![true],
            rng,
            weights,
        })
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        pick(&mut self.rng, choices)
    }

    fn latest(&self) -> usize {
        self.program.instructions.len()
    }

    fn build_around(mut self, centre: Family) -> Option<Program> {
        (0..self.rng.usize(..3)).for_each(|_| self.add_any());
        (0..TRIES).find_map(|_| self.try_to_add(centre, self.latest()))?;
        (0..self.rng.usize(1..4)).for_each(|_| self.add_any());
        // The outputs are the values that no instruction works on, and a few of the others.
        for value in 1..=self.latest() {
            if self.program.instructions.iter().all(|it| it.x != value) || self.rng.u8(..8) == 0 {
                self.program.outputs.push(value);
            }
        }
        Some(self.program)
    }

    fn add_any(&mut self) {
        (0..TRIES).find_map(|_| {
            let families = self.pick(&[NEIGHBOURS, NEIGHBOURS, NEIGHBOURS, CENTRES]);
            let (family, latest) = (self.pick(families), self.latest());
            let x = if self.rng.u8(..6) == 0 {
                self.rng.usize(..=latest)
            } else {
                latest
            };
            self.try_to_add(family, x)
        });
    }

    fn try_to_add(&mut self, family: Family, x: usize) -> Option<()> {
        let (op, operand_dtype) = (self.propose(family, x)?, self.program.dtype_of(x));
        let dtype = match op {
            Op::Cast(to) => to,
            Op::Compare(..) => U8,
            _ => operand_dtype,
        };
        let offset = 16 * self.rng.usize(..64) + self.pick(&[0, 0, 0, 0, 1, 2, 3, 4]);
        self.program.instructions.push(Instruction {
            op,
            x,
            offset,
            result: (dtype, Vec::new()),
        });
        let Some(results) = self.try_latest() else {
            self.program.instructions.pop();
            return None;
        };
        self.program.instructions.last_mut()?.result.1 = results[0].dims().to_vec();
        self.samples
            .iter_mut()
            .zip(results)
            .for_each(|(values, result)| values.push(result));
        let other = match op {
            Op::Binary(_, other) | Op::Where(other, ..) | Op::Cat { other, .. } => {
                self.is_exact(other)
            }
            _ => true,
        };
        self.is_exact
            .push(self.is_exact[x] && other && !op.rounds(operand_dtype));
        Some(())
    }

    fn try_latest(&self) -> Option<Vec<Tensor>> {
        let machine = Machine::new(&self.program, self.weights).ok()?;
        let execute = |values: &Vec<Tensor>| {
            let y = machine.execute(self.latest() - 1, values).ok()?;
            let y = Some(y).filter(|y| (1..=LARGEST).contains(&y.elem_count()) && y.rank() <= 5)?;
            let elements = y.flatten_all().and_then(|y| y.to_vec1::<f64>()).ok()?;
            elements
                .iter()
                .all(|element| element.abs() <= LARGEST_MAGNITUDE)
                .then_some(y)
        };
        self.samples.iter().map(execute).collect()
    }

    fn is_exact(&self, operand: Operand) -> bool {
        !matches!(operand, Operand::Value(value) if !self.is_exact[value])
    }

    /// Never `x` itself, with which many operations give a constant.
    fn operand(&mut self, x: usize, dtype: DType) -> Operand {
        let value = self.rng.usize(..=self.latest());
        match self.rng.u8(..10) {
            0..5 if value != x && self.program.dtype_of(value) == dtype => Operand::Value(value),
            5 => Operand::Scalar(self.pick(&[0.0, 1.0, 2.0])),
            6 => Operand::Ones,
            _ => Operand::Weights {
                repeated: self.rng.u8(..32) & self.rng.u8(..),
                is_transposed: self.rng.u8(..4) == 0,
            },
        }
    }

    /// Refuses what candle has no GPU kernel for, and what a rounding could flip.
    fn propose(&mut self, family: Family, x: usize) -> Option<Op> {
        let (dtype, rank, is_exact) = (
            self.program.dtype_of(x),
            self.samples[0][x].rank(),
            self.is_exact[x],
        );
        let (is_float, axis) = (dtype.is_float(), self.rng.choice(0..rank));
        let margins = [self.pick(&[0, 1, 1, 2, 3, 8]), self.pick(&[0, 0, 1, 2, 5])];
        let (flag, integer) = (self.rng.bool(), self.pick(&[U8, U32, I64]));
        Some(match family {
            Family::Unary if is_float => {
                use Unary::*;
                let all = [
                    Floor, Ceil, Sign, Neg, Abs, Relu, Sqr, Sqrt, Recip, Exp, Log, Power, Sin, Cos,
                    Tanh, Erf, Gelu, GeluErf, Silu, Sigmoid, Elu,
                ];
                Op::Unary(self.pick(&all[if is_exact { 0 } else { 3 }..]))
            }
            Family::Affine if is_float => Op::Affine(
                self.pick(&[-1.5, 0.375, 1.0, 3.0]),
                self.pick(&[0.0, -0.75]),
            ),
            Family::Affine => Op::Affine(self.pick(&[1.0, 3.0, 50.0]), self.pick(&[0.0, 7.0])),
            Family::Binary => {
                use Binary::*;
                let binary = self.pick(&[Add, Add, Sub, Mul, Mul, Div, Min, Max]);
                let is_defined = is_float || (binary != Div && (binary, dtype) != (Sub, U32));
                is_defined.then_some(Op::Binary(binary, self.operand(x, dtype)))?
            }
            Family::Compare if is_exact => {
                use Compare::*;
                let other = Some(self.operand(x, dtype)).filter(|&other| self.is_exact(other))?;
                Op::Compare(self.pick(&[Eq, Ne, Lt, Le, Gt, Ge]), other)
            }
            Family::Where => Op::Where(self.operand(x, dtype), self.operand(x, integer), integer),
            Family::Cast => match (dtype, self.pick(&DTYPES)) {
                (F32, to @ (U8 | U32)) if is_exact => Op::Cast(to),
                (I64, F16 | BF16 | U8 | U32) => return None,
                (_, to) if to == dtype || (is_float && to.is_int()) => return None,
                (_, to) => Op::Cast(to),
            },
            Family::Transpose => Op::Transpose(
                axis?,
                Some(self.rng.choice(0..rank)?).filter(|&other| Some(other) != axis)?,
            ),
            Family::Narrow if self.rng.u8(..4) == 0 => Op::Last { axis: axis? },
            Family::Narrow => Op::Narrow {
                axis: axis?,
                margins,
            },
            Family::Broadcast => Op::Broadcast {
                axis: self.rng.usize(..=rank),
                len: self.pick(&[1, 2, 3, 8]),
            },
            Family::Reshape if flag => Op::Merge {
                axis: axis.filter(|axis| axis + 1 < rank)?,
            },
            Family::Reshape => Op::Split {
                axis: axis?,
                parts: self.pick(&[2, 3, 4]),
            },
            Family::Cat => Op::Cat {
                axis: axis?,
                other: self.operand(x, dtype),
                is_first: flag,
                repeats: self.rng.u8(..4) == 0,
            },
            Family::Pad => Op::Pad {
                axis: axis?,
                margins,
                with_zeros: self.rng.u8(..4) > 0,
            },
            Family::IndexSelect => Op::IndexSelect {
                axis: axis?,
                picks: self.pick(&[1, 2, 5, 16, 37]),
                dtype: integer,
                is_uploaded: flag,
            },
            Family::Reduce => {
                use Reduction::*;
                let reduction = self.pick(&[Mean, Sum, Sum, Min, Max][usize::from(!is_float)..]);
                let more = if self.rng.u8(..3) == 0 {
                    self.rng.u8(..32)
                } else {
                    0
                };
                Op::Reduce {
                    reduction,
                    axes: 1 << axis? | more,
                    keeps_axes: flag,
                }
            }
            Family::SliceSet => Op::SliceSet {
                axis: axis?,
                margins,
                reads_first: self.rng.u8(..3) == 0,
            },
            _ if is_float => self.propose_layer(family, rank)?,
            _ => return None,
        })
    }

    fn propose_layer(&mut self, family: Family, rank: usize) -> Option<Op> {
        let window = [self.pick(&[1, 2, 3, 3]), self.pick(&[1, 2, 3, 5])];
        Some(match (family, rank) {
            (Family::Softmax, 1..) => Op::Softmax,
            (Family::Norm, 1..) => self.pick(&[Op::RmsNorm, Op::LayerNorm]),
            (Family::Rope, 4) => Op::Rope {
                rope: self.pick(&[Rope::Halves, Rope::Interleaved, Rope::ByToken]),
                is_batched: self.rng.bool(),
            },
            (Family::Conv, 3 | 4) => Op::Conv {
                channels: self.pick(&[1, 3, 8, 16]),
                window,
                padding: self.pick(&[0, 1, 1, 2]),
                stride: self.pick(&[1, 1, 2, 3]),
                dilation: self.pick(&[1, 1, 2]),
            },
            (Family::Pool, 4) => Op::Pool {
                is_max: self.rng.bool(),
                window,
                stride: [self.rng.usize(1..4), self.rng.usize(1..4)],
            },
            (Family::Matmul, 2..=4) => {
                use Factor::*;
                Op::Matmul {
                    factor: self.pick(&[
                        Shared,
                        Shared,
                        SharedWithBias,
                        Gated,
                        Batched,
                        Batched,
                        Itself,
                    ]),
                    columns: self.pick(&[1, 3, 8, 17, 32, 64, 100, 256]),
                    is_transposed: self.rng.u8(..3) > 0,
                }
            }
            (Family::Attention, 4) => Op::Attention(Attention {
                repeats: self.pick(&[1, 2, 2, 3, 4]),
                repeats_by_cat: self.rng.bool(),
                cached: self.pick(&[0, 0, 1, 9, 70]),
                has_one_query: self.rng.bool(),
                mask: self.pick(&[Mask::None, Mask::Bias, Mask::Added, Mask::Filled]),
                is_in_f32: self.rng.u8(..3) == 0,
            }),
            _ => return None,
        })
    }
}
