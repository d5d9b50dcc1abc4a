//! Finds the driver, checks its version and fills the function table.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::{fmt, mem};

use crate::generated::Table;
use crate::{CUresult, Version};

const LIBRARY: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};

/// Why the driver cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The driver's shared library did not load.
    #[error(
        "no NVIDIA driver found ({reason}): install one that supports CUDA {} or later",
        Version::MINIMUM
    )]
    #[non_exhaustive]
    NotFound {
        /// What the system's loader said.
        reason: String,
    },
    /// The library would not give its version, as the toolkit's link-time stub does not.
    #[error(
        "{LIBRARY} is not a working driver (error {code}): if it is the toolkit's stub, take its \
         folder off the library path"
    )]
    #[non_exhaustive]
    Unusable {
        /// The `CUresult` of the version query.
        code: u32,
    },
    /// The driver is older than [`Version::MINIMUM`].
    #[error(
        "the NVIDIA driver supports CUDA {found}: install one that supports {} or later",
        Version::MINIMUM
    )]
    #[non_exhaustive]
    TooOld {
        /// What the driver supports.
        found: Version,
    },
    /// The driver lacks a function that its version should have.
    #[error(
        "the NVIDIA driver lacks `{symbol}`: install a complete one that supports CUDA {} or later",
        Version::MINIMUM
    )]
    #[non_exhaustive]
    MissingSymbol {
        /// The function's name.
        symbol: String,
    },
}

/// The driver's functions, each a method under its C symbol's name.
pub struct Driver {
    pub(crate) table: Table,
    version: Version,
}

impl Driver {
    /// The system's driver, loaded on first use and never unloaded. This does not call `cuInit`.
    ///
    /// # Errors
    ///
    /// If the driver is missing, too old or a link-time stub, or lacks a function. Later calls give
    /// the same error.
    #[inline]
    pub fn get() -> Result<&'static Self, LoadError> {
        static DRIVER: OnceLock<Result<Driver, LoadError>> = OnceLock::new();
        let loaded = DRIVER.get_or_init(|| {
            // SAFETY: this is the name under which NVIDIA installs the driver.
            unsafe { Self::open(LIBRARY) }
        });
        loaded.as_ref().map_err(Clone::clone)
    }

    /// # Safety
    ///
    /// If `name` loads, it must be a CUDA driver.
    unsafe fn open(name: &str) -> Result<Self, LoadError> {
        // SAFETY: the driver's initialisers have no preconditions.
        let library = unsafe { libloading::Library::new(name) }.map_err(|error| {
            let reason = error.source().unwrap_or(&error).to_string();
            LoadError::NotFound { reason }
        })?;
        // The driver starts threads of its own, so it has to stay mapped.
        let library = mem::ManuallyDrop::new(library);
        // SAFETY: each symbol is read as a bare address, from a driver that stays loaded.
        unsafe {
            Self::from_resolver(|symbol| {
                let found = library.get::<*mut c_void>(symbol.to_bytes_with_nul());
                found.map_or(ptr::null_mut(), |address| *address)
            })
        }
    }

    /// Fills the table from `resolve`, which returns null for a symbol that it lacks.
    ///
    /// # Errors
    ///
    /// If a symbol is missing, or the driver is too old or cannot give its version.
    ///
    /// # Safety
    ///
    /// Every other address must be a function with the signature and behaviour of the driver's
    /// function of that name, and stay callable as long as the result lives.
    pub unsafe fn from_resolver(
        mut resolve: impl FnMut(&CStr) -> *mut c_void,
    ) -> Result<Self, LoadError> {
        let mut require = |symbol: &CStr| {
            NonNull::new(resolve(symbol)).ok_or_else(|| LoadError::MissingSymbol {
                symbol: symbol.to_string_lossy().into_owned(),
            })
        };

        // The version comes first: it explains an old driver better than its first missing symbol.
        type GetVersion = unsafe extern "C" fn(*mut c_int) -> CUresult;
        let address = require(c"cuDriverGetVersion")?;
        let mut encoded = 0;
        // SAFETY: the caller vouches for the signature, and the call needs no `cuInit`.
        let status =
            unsafe { mem::transmute::<NonNull<c_void>, GetVersion>(address)(&mut encoded) };
        if status != CUresult::CUDA_SUCCESS {
            return Err(LoadError::Unusable { code: status.0 });
        }
        let version = Version::from_encoded(encoded);
        if version < Version::MINIMUM {
            return Err(LoadError::TooOld { found: version });
        }

        // SAFETY: the caller vouches for every address.
        let table = unsafe { Table::fill(require) }?;
        Ok(Self { table, version })
    }

    /// The newest CUDA version that this driver supports.
    pub fn version(&self) -> Version {
        self.version
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver")
            .field("version", &self.version)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    extern "C" fn version<const ENCODED: c_int, const STATUS: u32>(out: &mut c_int) -> CUresult {
        *out = ENCODED;
        CUresult(STATUS)
    }

    extern "C" fn init(flags: u32) -> CUresult {
        CUresult(flags + 9000)
    }

    fn load(
        get_version: extern "C" fn(&mut c_int) -> CUresult,
        missing: &CStr,
    ) -> Result<Driver, LoadError> {
        // SAFETY: the tests call only these two functions, whose signatures are right.
        unsafe {
            Driver::from_resolver(|symbol| match symbol {
                _ if symbol == missing => ptr::null_mut(),
                _ if symbol == c"cuDriverGetVersion" => get_version as *mut c_void,
                _ => init as *mut c_void,
            })
        }
    }

    #[test]
    fn calls_reach_the_resolved_function_and_unknown_codes_survive() {
        let driver = load(version::<12040, 0>, c"").unwrap();
        assert_eq!(driver.version(), Version::new(12, 4));
        // SAFETY: this is `init` above.
        assert_eq!(unsafe { driver.cuInit(7) }, CUresult(9007));
    }

    #[test]
    fn an_old_driver_is_told_the_version_rather_than_a_symbol() {
        let error = load(version::<12020, 0>, c"cuFuncGetParamInfo").unwrap_err();
        assert_eq!(
            error.to_string(),
            "the NVIDIA driver supports CUDA 12.2: install one that supports 12.4 or later"
        );
    }

    #[test]
    fn a_missing_symbol_is_named() {
        let error = load(version::<13000, 0>, c"cuGraphAddNode_v2").unwrap_err();
        let symbol = "cuGraphAddNode_v2".into();
        assert_eq!(error, LoadError::MissingSymbol { symbol });
    }

    #[test]
    fn the_stub_library_is_recognised() {
        let error = load(version::<0, 34>, c"").unwrap_err();
        assert_eq!(error, LoadError::Unusable { code: 34 });
    }

    #[test]
    fn a_missing_library_is_an_error() {
        // SAFETY: nothing has this name.
        let error = unsafe { Driver::open("libcuda-absent.so.1") }.unwrap_err();
        assert!(matches!(error, LoadError::NotFound { .. }));
        assert!(error.to_string().contains("12.4 or later"), "{error}");
    }
}
