// These take the arguments of candle's unary kernels, and ignore the layout.

extern "C" __global__ void reverse(size_t len, size_t, const size_t *, const float *in, float *out) {
  size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < len) out[i] = in[len - 1 - i];
}

// It has the name of candle's square, but it is a cube.
extern "C" __global__ void usqr_f32(size_t len, size_t, const size_t *, const float *in, float *out) {
  size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < len) out[i] = in[i] * in[i] * in[i];
}

extern "C" __global__ void negate_in_place(size_t len, float *values) {
  size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < len) values[i] = -values[i];
}
