//! Compiles CUDA source with NVRTC.
//!
//! It asks for machine code where it can. cudarc's safe wrapper gives only PTX, which a driver
//! older than NVRTC refuses.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::{Ptx, sys};

use super::library::is_installed;
use crate::error::{Error, Result};

/// NVRTC, found to be present, and the architecture to compile for.
#[derive(Debug)]
pub(super) struct Compiler {
    /// 90 for compute capability 9.0.
    architecture: i32,
    /// Whether that is the GPU's own. If NVRTC is too old to know it, the driver finishes the job.
    native: bool,
}

impl Compiler {
    /// The first with the memory ordering instructions that reductions use.
    const OLDEST: i32 = 70;

    pub(super) fn new((major, minor): (i32, i32)) -> Result<Self> {
        if !is_installed("nvrtc") {
            return Err(Error::MissingNvrtc);
        }
        let mut count = 0;
        // SAFETY: `count` is a valid place for the answer.
        unsafe { sys::nvrtcGetNumSupportedArchs(&raw mut count) }
            .result()
            .map_err(failure)?;
        let mut known = vec![0; count.try_into().unwrap_or(0)];
        // SAFETY: `known` has room for as many entries as NVRTC said it has.
        unsafe { sys::nvrtcGetSupportedArchs(known.as_mut_ptr()) }
            .result()
            .map_err(failure)?;

        let own = major * 10 + minor;
        let usable = known
            .into_iter()
            .filter(|architecture| (Self::OLDEST..=own).contains(architecture));
        let architecture = usable.max().ok_or(Error::UnsupportedGpu { major, minor })?;
        Ok(Self {
            architecture,
            native: architecture == own,
        })
    }

    /// Whether the kernels wait for their predecessor themselves, and so may be launched early.
    pub(super) fn awaits_predecessor(&self) -> bool {
        self.architecture >= 90
    }

    pub(super) fn compile(&self, source: String) -> Result<Ptx> {
        let source = CString::new(source).expect("generated source has no NUL");
        let program =
            Program(result::create_program(&source, Some(c"pipeline.cu")).map_err(failure)?);
        let target = format!(
            "--gpu-architecture={}_{}",
            if self.native { "sm" } else { "compute" },
            self.architecture
        );
        // Contracting a * b + c would make results depend on what was fused.
        let options = [&target, "--std=c++17", "--fmad=false"];
        // SAFETY: the program is live until it is dropped, and so is its source.
        if let Err(error) = unsafe { result::compile_program(program.0, &options) } {
            return Err(Error::Library {
                library: "NVRTC",
                message: format!("{error}\n{}", program.log()),
            });
        }
        if self.native {
            program.cubin()
        } else {
            program.ptx()
        }
        .map_err(failure)
    }
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn log(&self) -> String {
        // SAFETY: the program is live.
        unsafe { result::get_program_log(self.0) }
            .map(|log| text(&log))
            .unwrap_or_default()
    }

    fn ptx(&self) -> Result<Ptx, NvrtcError> {
        // SAFETY: the program is live.
        unsafe { result::get_ptx(self.0) }.map(|ptx| Ptx::from_src(text(&ptx)))
    }

    fn cubin(&self) -> Result<Ptx, NvrtcError> {
        let mut size = 0;
        // SAFETY: the program is live, and `size` is a valid place for the answer.
        unsafe { sys::nvrtcGetCUBINSize(self.0, &raw mut size) }.result()?;
        let mut cubin = vec![0_u8; size];
        // SAFETY: the program is live, and `cubin` has the size that NVRTC asked for.
        unsafe { sys::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()) }.result()?;
        Ok(Ptx::from_binary(cubin))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and nothing uses it after this.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

fn text(characters: &[std::ffi::c_char]) -> String {
    let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(characters));
    text.unwrap_or_default().to_string_lossy().into_owned()
}

fn failure(error: NvrtcError) -> Error {
    Error::Library {
        library: "NVRTC",
        message: error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{Axis, Ix2};

    use super::*;
    use crate::plan::DevicePlan;
    use crate::trace::trace;
    use crate::{Plan, Traced, Tracer};

    /// Has each kind of kernel, with 64-bit indices.
    fn source() -> String {
        let function = |t: &Tracer, x: Traced<f32, Ix2>| {
            t.for_loop(3, x, |_, x| x.t() - x.sum_axis(Axis(0)) * x.max())
        };
        Plan::new(&DevicePlan::new(
            &trace(&function, &[vec![1 << 16; 2]]).unwrap(),
        ))
        .source
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_toolkit_gives_machine_code_for_a_known_gpu_and_ptx_for_a_newer_one() -> Result<()> {
        let cubin = Compiler::new((9, 0))?.compile(source())?;
        assert!(
            format!("{cubin:?}").starts_with("Ptx(Binary([127, 69, 76, 70,"),
            "not an ELF file"
        );
        assert!(
            Compiler::new((99, 0))?
                .compile(source())?
                .to_src()
                .contains("griddepcontrol.wait")
        );
        Ok(())
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_toolkit_says_why_it_cannot_compile() -> Result<()> {
        assert!(matches!(
            Compiler::new((6, 1)),
            Err(Error::UnsupportedGpu { major: 6, minor: 1 })
        ));
        let error = Compiler::new((9, 0))?
            .compile("int x = unknown;".into())
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains(r#"identifier "unknown" is undefined"#),
            "{error}"
        );
        Ok(())
    }
}
