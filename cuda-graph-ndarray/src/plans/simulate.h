// Enough of CUDA to run generated kernels on the host. Blocks run one after another, and the
// threads of a block take turns, each up to its next barrier.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct { unsigned x, y, z; } threadIdx, blockIdx, gridDim;
struct uint4 { unsigned word[4]; };

const unsigned BLOCK = 256;
ucontext_t scheduler, fibers[BLOCK];
bool ended[BLOCK], again;
void (*kernel)();

void __syncthreads() { swapcontext(&fibers[threadIdx.x], &scheduler); }
void __syncwarp() { __syncthreads(); }

// Generated kernels shuffle with the whole block, or not at all.
template <class T> T __shfl_sync(unsigned, T value, unsigned lane) {
  static T values[BLOCK];
  values[threadIdx.x] = value;
  __syncthreads();
  if (lane < 32) value = values[threadIdx.x / 32 * 32 + lane];
  __syncthreads();
  return value;
}
template <class T> T __shfl_down_sync(unsigned all, T value, unsigned gap) {
  return __shfl_sync(all, value, threadIdx.x % 32 + gap);
}

bool __syncthreads_or(bool holds) {
  static bool any;
  if (threadIdx.x == 0) any = false;
  any |= holds;
  __syncthreads();
  holds = any;
  __syncthreads();
  return holds;
}

template <class T> T __ldcg(const T *from) { return *from; }
unsigned __umulhi(unsigned long long a, unsigned b) { return a * b >> 32; }
int __double2int_rz(double a) { return fmin(fmax(a, -0x1p31), 0x1p31 - 1); }
int __float2int_rz(float a) { return __double2int_rz(a); }
unsigned __double2uint_rz(double a) { return fmin(fmax(a, 0), 0x1p32 - 1); }
unsigned __float2uint_rz(float a) { return __double2uint_rz(a); }
long long __double2ll_rz(double a) { return a >= 0x1p63 ? ~0ull >> 1 : (long long)fmax(a, -0x1p63); }
long long __float2ll_rz(float a) { return __double2ll_rz(a); }
long long __double2ll_rn(double a) { return llrint(a); }
double normcdf(double a) { return erfc(-a * M_SQRT1_2) / 2; }
float normcdff(float a) { return normcdf(a); }
template <class T> T rsqrt(T a) { return 1 / sqrt(a); }
template <class T> void atomicAdd(T *to, T value) { *to += value; }
template <class T> void atomicOr(T *to, T value) { *to |= value; }
template <class T> void atomicMax(T *to, T value) { *to = *to > value ? *to : value; }
extern "C" void cudaGraphSetConditional(unsigned long long, unsigned value) { again = value; }

// An argument, which becomes whatever type its parameter has.
struct Bits {
  unsigned long long bits;
  template <class T> operator T() const {
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
};
float __int_as_float(unsigned bits) { return Bits{bits}; }
float __uint_as_float(unsigned bits) { return Bits{bits}; }
unsigned __float_as_uint(float a) { return __builtin_bit_cast(unsigned, a); }
long long __double_as_longlong(double a) { return __builtin_bit_cast(long long, a); }

void launch(unsigned x, unsigned y, void (*call)()) {
  static char stacks[BLOCK][1 << 16];
  kernel = call, gridDim = {x, y, 1};
  for (unsigned block = 0; block < x * y; ++block) {
    blockIdx = {block % x, block / x};
    for (unsigned thread = 0; thread < BLOCK; ++thread) {
      if (block == 0) getcontext(&fibers[thread]);
      fibers[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
      fibers[thread].uc_link = &scheduler;
      makecontext(&fibers[thread], [] { kernel(), ended[threadIdx.x] = true; }, 0);
      ended[thread] = false;
    }
    while (!ended[0]) {
      for (threadIdx.x = 0; threadIdx.x < BLOCK; ++threadIdx.x) swapcontext(&scheduler, &fibers[threadIdx.x]);
      // On a GPU, a barrier that only some threads reach is undefined.
      if (memchr(ended, !ended[0], BLOCK)) abort();
    }
  }
}

void repeat(bool enter, void (*body)()) {
  const bool outer = again;
  again = enter;
  for (int pass = 0; again; ++pass) pass < 10000 ? body() : abort();
  again = outer;
}

template <class T>
void multiply(T *out, const T *a, bool flip_a, const T *b, bool flip_b, int batch, int m, int n, int k) {
  if (batch > 1) multiply(out + m * n, a + m * k, flip_a, b + k * n, flip_b, batch - 1, m, n, k);
  for (int i = 0; i < m; ++i)
    for (int j = 0; j < n; ++j) {
      double sum = 0;
      for (int l = 0; l < k; ++l) sum += a[flip_a ? l * m + i : i * k + l] * b[flip_b ? j * k + l : l * n + j];
      out[i * n + j] = sum;
    }
}

char *allocate(size_t bytes, int fill) { return (char *)memset(malloc(bytes), fill, bytes); }

char *receive(size_t bytes) {
  char *memory = allocate(bytes, 0);
  if (fread(memory, 1, bytes, stdin) != bytes) abort();
  return memory;
}
