// The element types, and their functions. Those mean what the ones in evaluate/elementwise.rs do.

#define INLINE static __device__ __forceinline__

typedef float f32;
typedef double f64;
typedef unsigned char u8;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
// 0 or 1 in a register. In memory, everything but 0 is true.
typedef char mask;

// The half types only store. Arithmetic converts them to f32, and its result is rounded back.

struct f16 {
  unsigned short bits;
  f16() = default;
  __device__ f16(f32 a) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(a)); }
  __device__ operator f32() const {
    f32 a;
    asm("cvt.f32.f16 %0, %1;" : "=f"(a) : "h"(bits));
    return a;
  }
};

struct bf16 {
  unsigned short bits;
  bf16() = default;
  __device__ bf16(f32 a) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(a));
#else
    const u32 word = __float_as_uint(a);
    bits = a != a ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  __device__ operator f32() const { return __uint_as_float(u32(bits) << 16); }
};

template <class T> INLINE T add(T a, T b) { return a + b; }
template <class T> INLINE T sub(T a, T b) { return a - b; }
template <class T> INLINE T mul(T a, T b) { return a * b; }
template <class T> INLINE T divide(T a, T b) { return a / b; }
template <class T> INLINE T modulo(T a, T b) { return fmod(a, b); }
template <class T> INLINE T negate(T a) { return -a; }
template <class T> INLINE T magnitude(T a) { return fabs(a); }
template <class T> INLINE T signum(T a) { return a != a ? a : copysign(T(1), a); }
template <class T> INLINE T lesser(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b || a != a ? a : b; }

INLINE f32 normal_cdf(f32 a) { return normcdff(a); }
INLINE f64 normal_cdf(f64 a) { return normcdf(a); }

// NVIDIA's compilers take an absolute value to be non-negative, and fold a negation into its user.
// Both are wrong for the lowest integer. They cannot know that this is zero, so they see neither.
// No grid that negates integers has a third axis. A constant bank would slow every launch.
INLINE u32 opaque_zero() { return gridDim.z - 1; }

// Integers wrap, and give 0 for a division by zero. U is an unsigned type to work in.
// Division turns 0 and -1 into 1 without a branch: NVRTC would copy the loop for each such branch.
#define INTEGER(T, U)                                                                              \
  INLINE T add(T a, T b) { return U(a) + U(b); }                                                   \
  INLINE T sub(T a, T b) { return U(a) - U(b); }                                                   \
  INLINE T mul(T a, T b) { return U(a) * U(b); }                                                   \
  INLINE T negate(T a) { return U(opaque_zero()) - U(a); }                                           \
  INLINE T magnitude(T a) { return i64(a) < 0 ? negate(a) : a; }                                   \
  INLINE T divisor(T b) { return U(b) + U(b == 0) + 2 * U(i64(b) == -1); }                         \
  INLINE T divide(T a, T b) { return U(a / divisor(b)) * (U(b != 0) - 2 * U(i64(b) == -1)); }      \
  INLINE T modulo(T a, T b) { return a % divisor(b); }                                             \
  INLINE T shift_left(T a, T b) { return U(a) << (u32(b) % (8 * u32(sizeof(T)))); }                \
  INLINE T shift_right(T a, T b) { return a >> (u32(b) % (8 * u32(sizeof(T)))); }
INTEGER(u8, u32)
INTEGER(u32, u32)
INTEGER(i32, u32)
INTEGER(i64, u64)

template <class T> INLINE T bit_and(T a, T b) { return a & b; }
template <class T> INLINE T bit_or(T a, T b) { return a | b; }
template <class T> INLINE T bit_xor(T a, T b) { return a ^ b; }

INLINE i64 philox(u64 key, u64 counter) {
  u32 a = counter, b = counter >> 32, c = 0, d = 0, key0 = key, key1 = key >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
    const u64 of_a = u64(a) * 0xd2511f53u, of_c = u64(c) * 0xcd9e8d57u;
    a = u32(of_c >> 32) ^ b ^ key0;
    c = u32(of_a >> 32) ^ d ^ key1;
    b = of_c;
    d = of_a;
  }
  return u64(b) << 32 | a;
}

template <class T> INLINE f16 to_f16(T a) { return f32(a); }
template <class T> INLINE bf16 to_bf16(T a) { return f32(a); }
template <class T> INLINE f32 to_f32(T a) { return a; }
template <class T> INLINE f64 to_f64(T a) { return a; }
template <class T> INLINE mask to_mask(T a) { return a != 0; }

// Floats saturate, and NaN gives 0.
#define TO_INTEGER(T, of_f32, of_f64)                                                              \
  template <class From> INLINE T to_##T(From a) { return a; }                                      \
  INLINE T to_##T(f32 a) { return a != a ? 0 : of_f32; }                                           \
  INLINE T to_##T(f64 a) { return a != a ? 0 : of_f64; }
TO_INTEGER(u8, lesser(__float2uint_rz(a), 255u), lesser(__double2uint_rz(a), 255u))
TO_INTEGER(u32, __float2uint_rz(a), __double2uint_rz(a))
TO_INTEGER(i32, __float2int_rz(a), __double2int_rz(a))
TO_INTEGER(i64, __float2ll_rz(a), __double2ll_rz(a))
