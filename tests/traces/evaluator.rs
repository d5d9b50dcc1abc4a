//! Works out what optimised steps compute, by evaluating their lifted programs on the CPU.
//!
//! The double's log is played on a [`Memory`]. Where it has a plan's kernels, the plan's program is
//! evaluated instead. So this checks the lifting, the rewrites, and a plan's sizes and addresses in
//! each call, but not the text of its kernels.

use std::iter;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Tensor};
use cuda_graph_candle::{Optimization, Stepper};
use cuda_graph_compiler::evaluate::Interpreter;
use cuda_graph_compiler::host::{HostArray, HostRead};
use cuda_graph_compiler::observe::{self, Call};

use crate::controls::{Action, Entry, KernelCall};
use crate::double::drain;
use crate::memory::{Memory, words};

/// The programs of a [`Call`].
pub const STAGES: [&str; 2] = ["as lifted", "after the rewrites"];
/// What is read where nothing has been written. It makes a NaN of any float.
const UNWRITTEN: u8 = 0xff;

/// Has a memory for each of the [`STAGES`].
pub struct Evaluator([Memory; 2]);

impl Evaluator {
    pub fn new() -> Self {
        observe::start();
        Self(Default::default())
    }

    /// Plays all work so far. Fails if it has a kernel that is not part of a plan, and is not modelled.
    pub fn play(&mut self) -> Result<()> {
        self.play_log(&drain())
    }

    /// Plays only the moves of data, for work whose results do not matter.
    pub fn skip(&mut self) -> Result<()> {
        observe::take();
        for entry in drain() {
            self.moves_data(&entry.action)?;
        }
        self.0.iter_mut().for_each(Memory::forget_freed);
        Ok(())
    }

    /// Plays all work so far, and returns the tensor as each stage has it, on the CPU.
    pub fn read(&mut self, tensor: &Tensor) -> Result<[Tensor; 2]> {
        // This downloads the whole storage, and so shows where that is.
        tensor.to_device(&Device::Cpu)?;
        let log = drain();
        self.play_log(&log)?;
        let Some(&Action::Download { from, bytes }) = log.last().map(|entry| &entry.action) else {
            bail!("the log does not end with the download");
        };
        let places = Tensor::from_iter(
            tensor.strided_index().map(|place| place as u32),
            &Device::Cpu,
        )?;
        let [lifted, rewritten] = self.0.each_mut().map(|memory| {
            let (dtype, bytes) = (tensor.dtype(), load(memory, from, bytes)?);
            let storage = Tensor::from_raw_buffer(
                &bytes,
                dtype,
                &[bytes.len() / dtype.size_in_bytes()],
                &Device::Cpu,
            )?;
            anyhow::Ok(storage.index_select(&places, 0)?.reshape(tensor.shape())?)
        });
        Ok([lifted?, rewritten?])
    }

    fn moves_data(&mut self, action: &Action) -> Result<bool> {
        self.0[0].play(action)?;
        self.0[1].play(action)
    }

    fn play_log(&mut self, log: &[Entry]) -> Result<()> {
        let calls = observe::take();
        // Each kernel that is expected, with its call if it is the first.
        let mut planned = calls.iter().flat_map(|call| {
            let names = call
                .launches
                .iter()
                .map(|name| name.as_deref().unwrap_or("gemm"));
            names
                .enumerate()
                .map(move |(place, name)| (name, (place == 0).then_some(call)))
        });
        for Entry { action, .. } in log {
            let (false, Action::Kernel(kernel)) = (self.moves_data(action)?, action) else {
                continue;
            };
            if kernel.name == "upsample_nearest2d_f32" {
                self.0
                    .iter_mut()
                    .try_for_each(|memory| upsample(memory, kernel))?;
                continue;
            }
            let next = planned.next().filter(|(name, _)| *name == kernel.name);
            let (_, call) =
                next.with_context(|| format!("{} is not the next kernel of a plan", kernel.name))?;
            if let Some(call) = call {
                for (stage, memory) in self.0.iter_mut().enumerate() {
                    evaluate(memory, call, stage).context(STAGES[stage])?;
                }
            }
        }
        ensure!(planned.next().is_none(), "a plan's kernel did not run");
        Ok(())
    }
}

fn load(memory: &mut Memory, address: u64, bytes: usize) -> Result<Vec<u8>> {
    Ok(memory
        .at(address, bytes)?
        .iter()
        .map(|byte| byte.unwrap_or(UNWRITTEN))
        .collect())
}

fn store(memory: &mut Memory, address: u64, bytes: &[u8]) -> Result<()> {
    iter::zip(memory.at(address, bytes.len())?, bytes).for_each(|(old, &new)| *old = Some(new));
    Ok(())
}

/// Gives `access` so many bytes, aligned for any element.
fn aligned<T>(bytes: usize, access: impl FnOnce(&mut [u8]) -> T) -> T {
    access(&mut bytemuck::cast_slice_mut(&mut vec![0_u64; bytes.div_ceil(8)])[..bytes])
}

fn evaluate(memory: &mut Memory, call: &Call, stage: usize) -> Result<()> {
    let program = &call.programs[stage];
    let (sources, targets) = call.addresses.split_at(program.inputs.len());
    let mut inputs = Vec::new();
    for (&input, &address) in iter::zip(&program.inputs, sources) {
        let (node, found) = (
            &program[input],
            load(memory, address, program[input].bytes())?,
        );
        inputs.push(aligned(found.len(), |bytes| {
            bytes.copy_from_slice(&found);
            HostArray::unpacked(node.kind, &node.shape, bytes)
        }));
    }
    let outputs = Interpreter::new(program.clone()).run(inputs.into_iter())?;
    ensure!(outputs.len() == targets.len(), "an output has no address");
    for ((output, &address), rows) in iter::zip(&outputs, targets).zip(&call.rows) {
        let (count, element) = (output.extents().iter().product(), output.kind().bytes());
        let [width, pitch] = rows.unwrap_or([count; 2]).map(|len| len * element);
        aligned(count * element, |bytes| {
            output.pack(bytes);
            let mut rows = bytes.chunks(width).zip((address..).step_by(pitch));
            rows.try_for_each(|(row, address)| store(memory, address, row))
        })?;
    }
    Ok(())
}

/// The one kernel of the UNet that is left alone. Its source is dense.
fn upsample(memory: &mut Memory, kernel: &KernelCall) -> Result<()> {
    let [height, width, _, _, layout, from, to] =
        words(&kernel.arguments.concat())[..].try_into()?;
    let shape = Vec::from_iter(
        words(&load(memory, layout, 32)?)
            .into_iter()
            .map(|len| len as usize),
    );
    let bytes = load(memory, from, 4 * shape.iter().product::<usize>())?;
    let image = Tensor::from_raw_buffer(&bytes, candle_core::DType::F32, &shape, &Device::Cpu)?;
    let larger = image.upsample_nearest2d(height as usize, width as usize)?;
    store(
        memory,
        to,
        bytemuck::cast_slice(&larger.flatten_all()?.to_vec1::<f32>()?),
    )
}

/// An optimised stepper that has had its eager call, whose kernels could not be evaluated.
pub fn warm_stepper(device: &Device) -> Result<Stepper> {
    let mut stepper = Stepper::new(device)?.optimized();
    stepper.run(|| Ok(()))?;
    Ok(stepper)
}

/// Fails if the planner has panicked, or a kernel has not compiled.
pub fn ensure_optimized(optimization: &Optimization) -> Result<()> {
    ensure!(
        optimization.failure.is_none() && optimization.plans > 0,
        "{optimization}"
    );
    Ok(())
}
