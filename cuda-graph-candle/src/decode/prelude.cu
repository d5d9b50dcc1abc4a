// Goes before every kernel of this module. One of F32, F16 and BF16 is 1, and names the type `T`.
//
// A kernel may start before the one ahead of it has ended. Until `await_inputs` it writes nothing,
// and depends only on memory that never changes. Every thread gets that far, so a kernel that has
// ended implies that all earlier ones have.

typedef unsigned int u32;
typedef unsigned long long u64;

#if F32
typedef float T;
#else
typedef unsigned short T;
#endif

// The unit of every wide load and store.
typedef uint4 Vector;
constexpr u32 PER_VECTOR = sizeof(Vector) / sizeof(T);
constexpr u32 ALL_LANES = 0xffffffff;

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

// Loads memory that is read once. With `.nc`, ptxas would move the load past `await_inputs`.
__device__ inline Vector load_once(const Vector* address) {
#if __CUDA_ARCH__ >= 800
    Vector v;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
#else
    return *address;
#endif
}

// NVRTC comes without the headers for the 16-bit types.
__device__ inline float widen(T value) {
#if F32
    return value;
#elif BF16
    return __uint_as_float(u32(value) << 16);
#else
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
#endif
}

__device__ inline T narrow(float value) {
#if F32
    return value;
#elif BF16 && __CUDA_ARCH__ < 800
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#elif BF16
    T bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    T bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#endif
}

__device__ inline void unpack(Vector v, float* values) {
    const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
#if F32
        values[i] = __uint_as_float(words[i]);
#else
        values[2 * i] = widen(words[i] & 0xffff);
        values[2 * i + 1] = widen(words[i] >> 16);
#endif
    }
}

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
        words[i] = narrow(values[2 * i]) | u32(narrow(values[2 * i + 1])) << 16;
#endif
    }
    return {words[0], words[1], words[2], words[3]};
}

// Sums over the lanes whose numbers differ only in the bits from FIRST up to, but without, END.
template <u32 FIRST, u32 END>
__device__ inline float sum_lanes(float value) {
#pragma unroll
    for (u32 bit = FIRST; bit < END; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
    return value;
}

#if BF16 && HAS_TENSOR_CORES
__device__ inline u32 multiply_pairs(u32 a, u32 b) {
    u32 product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0));
    return product;
}
#endif

#if HAS_TENSOR_CORES
// Adds a 16 x 16 matrix times a 16 x 8 one to `sums`, each spread over the warp as PTX lays down.
__device__ inline void multiply_tiles(float* sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm(
#if BF16
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
#else
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
#endif
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
#endif
