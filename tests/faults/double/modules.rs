//! Modules, their functions, and the calls of those functions.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};

use cuda_graph_sys::{CUDA_KERNEL_NODE_PARAMS, CUfunction_attribute as Attribute, CUresult};

use crate::work::{Launch, Shape, Work};
use crate::{Driver, Kind, array};

/// Holds the kernels of cuBLAS, cuRAND and the runtime. It is never unloaded.
const LIBRARY_MODULE: u64 = 1;

#[derive(Default)]
pub(crate) struct Modules {
    ptx: BTreeMap<u64, String>,
    /// A function's handle is its place in this list, counted from one.
    functions: Vec<Function>,
    by_name: BTreeMap<(u64, CString), u64>,
}

pub(crate) struct Function {
    pub(crate) module: u64,
    pub(crate) name: CString,
    parameters: Vec<Parameter>,
    max_shared_bytes: i32,
}

#[derive(Clone, Copy)]
struct Parameter {
    size: usize,
    alignment: usize,
}

impl Parameter {
    /// Reads one such as `.param .u32 n` or `.param .align 8 .b8 jobs[64]`.
    fn parse(declaration: &str) -> Option<Self> {
        let words = || declaration.split_whitespace();
        let bits = |word: &str| {
            let digits = word.strip_prefix('.')?.strip_prefix(['b', 'f', 's', 'u'])?;
            digits.parse::<usize>().ok()
        };
        let element = words().find_map(bits)? / 8;
        let (count, alignment) = match declaration.split(['[', ']']).nth(1) {
            Some(count) => {
                let alignment = words().skip_while(|&word| word != ".align").nth(1)?;
                (count.parse().ok()?, alignment.parse().ok()?)
            }
            None => (1, element),
        };
        let size = element * count;
        Some(Self { size, alignment })
    }
}

fn parameters(ptx: &str, name: &CStr) -> Option<Vec<Parameter>> {
    let (_, rest) = ptx.split_once(&format!(".entry {}(", name.to_string_lossy()))?;
    let list = rest.split_once(')')?.0.trim();
    list.split_terminator(',').map(Parameter::parse).collect()
}

impl Modules {
    /// The same handle at every call. `describe` is asked only at the first, with the module's PTX.
    fn find(
        &mut self,
        module: u64,
        name: &CStr,
        describe: impl FnOnce(&str) -> Option<Vec<Parameter>>,
    ) -> Option<u64> {
        let key = (module, name.to_owned());
        if let Some(&known) = self.by_name.get(&key) {
            return Some(known);
        }
        self.functions.push(Function {
            module,
            name: name.to_owned(),
            parameters: describe(self.ptx.get(&module).map_or("", String::as_str))?,
            max_shared_bytes: 48 << 10,
        });
        let handle = self.functions.len() as u64;
        self.by_name.insert(key, handle);
        Some(handle)
    }

    /// A kernel that comes with a library, whose parameters are numbers and pointers of these sizes.
    pub(crate) fn library_function(&mut self, name: &CStr, sizes: &[usize]) -> u64 {
        let scalar = |&size: &usize| Parameter {
            size,
            alignment: size,
        };
        let describe = |_: &str| Some(sizes.iter().map(scalar).collect());
        self.find(LIBRARY_MODULE, name, describe).unwrap()
    }

    /// Loaded or not.
    pub(crate) fn function(&self, handle: u64) -> &Function {
        let found = self.functions.get((handle as usize).wrapping_sub(1));
        found.unwrap_or_else(|| crate::misuse(format_args!("{handle:#x} is no function")))
    }
}

impl Driver {
    fn loaded_function(&self, handle: u64) -> &Function {
        let function = self.modules.function(handle);
        if function.module != LIBRARY_MODULE {
            self.objects.check(function.module, Kind::Module);
        }
        function
    }

    /// # Safety
    ///
    /// `arguments` must hold a pointer to a value for each of the function's parameters.
    pub(crate) unsafe fn kernel(
        &self,
        function: u64,
        shape: Shape,
        arguments: *mut *mut c_void,
    ) -> Work {
        let parameters = &self.loaded_function(function).parameters;
        require!(
            parameters.is_empty() || !arguments.is_null(),
            "packed arguments are not modelled"
        );
        // SAFETY: by the caller's contract.
        let read = |(index, parameter): (usize, &Parameter)| unsafe {
            array(arguments.add(index).read().cast::<u8>(), parameter.size).to_vec()
        };
        Work::Kernel(Launch {
            function,
            shape,
            arguments: parameters.iter().enumerate().map(read).collect(),
        })
    }

    /// # Safety
    ///
    /// `params` must hold the arguments of its function.
    pub(crate) unsafe fn kernel_node(&self, params: &CUDA_KERNEL_NODE_PARAMS) -> Work {
        let shape = Shape {
            grid: [params.gridDimX, params.gridDimY, params.gridDimZ],
            block: [params.blockDimX, params.blockDimY, params.blockDimZ],
            shared_bytes: params.sharedMemBytes,
        };
        // SAFETY: by the caller's contract.
        unsafe { self.kernel(params.func.addr() as u64, shape, params.kernelParams) }
    }
}

entry_points! {
    fn cuModuleLoadData(driver, module: &mut u64, ptx: *const c_char) {
        *module = driver.create_in_context(Kind::Module);
        // SAFETY: PTX is passed as a C string.
        let text = unsafe { CStr::from_ptr(ptx) }.to_string_lossy();
        driver.modules.ptx.insert(*module, text.into());
    }
    fn cuModuleUnload(driver, module: u64) {
        driver.forbid_in_strict_capture();
        driver.objects.release(module, Kind::Module);
        driver.modules.ptx.remove(&module);
    }
    fn cuModuleGetFunction(driver, function: &mut u64, module: u64, name: *const c_char) {
        driver.objects.check(module, Kind::Module);
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) };
        let found = driver.modules.find(module, name, |ptx| parameters(ptx, name));
        *function = found.ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?;
    }
    fn cuFuncGetName(driver, name: &mut *const c_char, function: u64) {
        *name = driver.loaded_function(function).name.as_ptr();
    }
    fn cuFuncGetModule(driver, module: &mut u64, function: u64) {
        *module = driver.loaded_function(function).module;
    }
    fn cuFuncGetAttribute(driver, value: &mut i32, which: Attribute, function: u64) {
        let function = driver.loaded_function(function);
        *value = match which {
            Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => 1024,
            Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => function.max_shared_bytes,
            _ => 0,
        };
    }
    fn cuFuncSetAttribute(driver, function: u64, which: Attribute, value: i32) {
        driver.loaded_function(function);
        if which == Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES {
            driver.modules.functions[function as usize - 1].max_shared_bytes = value;
        }
    }
    fn cuFuncGetParamInfo(driver, function: u64, index: usize, at: &mut usize, size: &mut usize) {
        let parameters = driver.loaded_function(function).parameters.get(..=index);
        (*at, *size) = parameters.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?.iter().fold(
            (0_usize, 0),
            |(at, size), next| ((at + size).next_multiple_of(next.alignment), next.size),
        );
    }
}
