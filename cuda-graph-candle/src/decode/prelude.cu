// Goes before every kernel of this module, after the compiler's elements and its pieces of a product.
// One of F32, F16 and BF16 is 1, and names the type `T`.
//
// A kernel may start before the one ahead of it has ended. Until `await_inputs` it writes nothing,
// and depends only on memory that never changes. Every thread gets that far, so a kernel that has
// ended implies that all earlier ones have.

#if F32
typedef f32 T;
#elif F16
typedef f16 T;
#else
typedef bf16 T;
#endif

constexpr u32 PER_VECTOR = sizeof(Vector) / sizeof(T);

#define INFINITE __uint_as_float(0x7f800000)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000)
#define HAS_TENSOR_CORES (!F32 && __CUDA_ARCH__ >= 800)

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void unpack(Vector v, float* values) { unpack_as<T>(v, values); }

__device__ inline Vector pack(const float* values) {
    u32 words[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
#if F32
        words[i] = __float_as_uint(values[i]);
#elif BF16 && __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
            : "=r"(words[i])
            : "f"(values[2 * i + 1]), "f"(values[2 * i]));
#else
        words[i] = T(values[2 * i]).bits | u32(T(values[2 * i + 1]).bits) << 16;
#endif
    }
    return {words[0], words[1], words[2], words[3]};
}

#if BF16 && HAS_TENSOR_CORES
__device__ inline u32 multiply_pairs(u32 a, u32 b) {
    u32 product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0));
    return product;
}
#endif
