//! Compiles CUDA source with NVRTC.
//!
//! It asks for machine code where it can. cudarc's safe wrapper gives only PTX, which a driver
//! older than NVRTC refuses.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::{Ptx, sys};

use crate::library::is_installed;

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "NVRTC was not found: install the CUDA toolkit or just NVRTC, and put its folder on the library search path"
    )]
    Missing,
    #[error("the installed NVRTC cannot compile for compute capability {major}.{minor}")]
    UnsupportedGpu { major: i32, minor: i32 },
    /// NVRTC's status, and its log.
    #[error("NVRTC failed: {0}")]
    Failed(String),
}

/// PTX for handwritten kernels, for `architecture` (90 for compute capability 9.0) or else for
/// NVRTC's default.
pub fn compile_ptx(source: &str, architecture: Option<i32>) -> Result<String> {
    let target = architecture.map(|number| format!("--gpu-architecture=compute_{number}"));
    Program::compile(source, target.as_slice())?
        .ptx()
        .map_err(failure)
}

/// NVRTC, found to be present, and the architecture to compile for.
#[derive(Debug)]
pub struct Compiler {
    /// 90 for compute capability 9.0.
    architecture: i32,
    /// Whether that is the GPU's own. If NVRTC is too old to know it, the driver finishes the job.
    native: bool,
    /// NVRTC's major and minor version.
    version: (i32, i32),
}

impl Compiler {
    /// The first architecture with the memory ordering instructions that reductions use.
    const OLDEST: i32 = 70;

    pub fn new((major, minor): (i32, i32)) -> Result<Self> {
        if !is_installed("nvrtc") {
            return Err(Error::Missing);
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

        let mut version = (0, 0);
        // SAFETY: both are valid places for the answer.
        unsafe { sys::nvrtcVersion(&raw mut version.0, &raw mut version.1) }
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
            version,
        })
    }

    /// The oldest CUDA version whose driver loads the code. Machine code needs only NVRTC's major one.
    pub fn oldest_driver(&self) -> (u32, u32) {
        let (major, minor) = self.version;
        (
            major.cast_unsigned(),
            if self.native {
                0
            } else {
                minor.cast_unsigned()
            },
        )
    }

    /// Whether the kernels wait for their predecessor themselves, and so may be launched early.
    pub fn awaits_predecessor(&self) -> bool {
        self.architecture >= 90
    }

    pub fn compile(&self, source: &str) -> Result<Ptx> {
        let target = format!(
            "--gpu-architecture={}_{}",
            if self.native { "sm" } else { "compute" },
            self.architecture
        );
        let options = [
            &target,
            // Contracting a * b + c would make results depend on what was fused.
            "--fmad=false",
            // Generic lambdas would be host code.
            "--device-as-default-execution-space",
            // The prelude's unused functions would bury an error.
            "--disable-warnings",
        ];
        let program = Program::compile(source, &options.map(String::from))?;
        if self.native {
            program.cubin()
        } else {
            program.ptx().map(Ptx::from_src)
        }
        .map_err(failure)
    }
}

/// A program, with the source that it borrows.
struct Program(
    sys::nvrtcProgram,
    #[expect(dead_code, reason = "kept alive")] CString,
);

impl Program {
    fn compile(source: &str, options: &[String]) -> Result<Self> {
        if !is_installed("nvrtc") {
            return Err(Error::Missing);
        }
        let source = CString::new(source).map_err(|error| Error::Failed(error.to_string()))?;
        let handle = result::create_program(&source, Some(c"kernels.cu")).map_err(failure)?;
        let program = Self(handle, source);
        let options = [options, &["--std=c++17".into()]].concat();
        // SAFETY: the program is live until it is dropped, and so is its source.
        match unsafe { result::compile_program(program.0, &options) } {
            Ok(()) => Ok(program),
            Err(error) => Err(Error::Failed(format!("{error}\n{}", program.log()))),
        }
    }

    fn log(&self) -> String {
        // SAFETY: the program is live.
        unsafe { result::get_program_log(self.0) }
            .map(|log| text(&log))
            .unwrap_or_default()
    }

    fn ptx(&self) -> Result<String, NvrtcError> {
        // SAFETY: the program is live.
        unsafe { result::get_ptx(self.0) }.map(|ptx| text(&ptx))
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
    Error::Failed(error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_driver_loads_only_machine_code_of_its_major_version() {
        let compiler = |native| Compiler {
            architecture: 90,
            native,
            version: (12, 9),
        };
        assert_eq!(compiler(true).oldest_driver(), (12, 0));
        assert_eq!(compiler(false).oldest_driver(), (12, 9));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_toolkit_says_why_it_cannot_compile() -> Result<()> {
        assert!(matches!(
            Compiler::new((6, 1)),
            Err(Error::UnsupportedGpu { major: 6, minor: 1 })
        ));
        let error = Compiler::new((9, 0))?
            .compile("int x = unknown;")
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
