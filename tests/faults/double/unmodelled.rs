//! Functions that the loader insists on and that no test reaches.
//!
//! Add only what a driver for CUDA 12.4 exports. A binding for anything newer has to be optional,
//! and until it is, every test here fails to load the driver.

macro_rules! unmodelled {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> ! {
            crate::misuse(format_args!("{} is not modelled", stringify!($name)))
        }
    )*};
}

unmodelled! {
    cuDeviceGetCount cuKernelGetFunction cuStreamBeginCaptureToGraph
    cuGraphHostNodeGetParams
    cuGraphHostNodeSetParams cuGraphEventRecordNodeGetEvent cuGraphEventRecordNodeSetEvent
    cuGraphEventWaitNodeGetEvent cuGraphEventWaitNodeSetEvent cuGraphAddExternalSemaphoresSignalNode
    cuGraphExternalSemaphoresSignalNodeGetParams cuGraphExternalSemaphoresSignalNodeSetParams
    cuGraphAddExternalSemaphoresWaitNode cuGraphExternalSemaphoresWaitNodeGetParams
    cuGraphExternalSemaphoresWaitNodeSetParams cuGraphAddBatchMemOpNode
    cuGraphBatchMemOpNodeGetParams cuGraphBatchMemOpNodeSetParams cuGraphExecBatchMemOpNodeSetParams
    cuDeviceGraphMemTrim cuDeviceGetGraphMemAttribute cuDeviceSetGraphMemAttribute
    cuGraphNodeFindInClone cuGraphGetRootNodes cuGraphNodeGetDependencies_v2
    cuGraphNodeGetDependentNodes_v2 cuGraphDestroyNode
    cuGraphInstantiateWithFlags cuGraphExecGetFlags cuGraphExecChildGraphNodeSetParams
    cuGraphExecEventWaitNodeSetEvent cuGraphExecExternalSemaphoresSignalNodeSetParams
    cuGraphExecExternalSemaphoresWaitNodeSetParams cuGraphNodeGetEnabled
    cuGraphKernelNodeCopyAttributes cuGraphDebugDotPrint cuUserObjectRetain cuGraphReleaseUserObject
    cuGraphNodeSetParams cuGraphExecNodeSetParams cuMemGetInfo_v2
}

// What a program that links candle needs in order to start.
unmodelled! {
    cuCtxDestroy_v2
    cudaDeviceGetAttribute cudaFree cudaFreeAsync_ptsz cudaFuncGetAttributes cudaFuncSetAttribute
    cudaGetDevice cudaGetDeviceCount cudaGetErrorName cudaGetErrorString cudaGetLastError cudaMalloc
    cudaMallocAsync_ptsz cudaMemsetAsync_ptsz cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
    cudaPeekAtLastError cudaSetDevice cudaStreamSynchronize_ptsz curandGetVersion
}
