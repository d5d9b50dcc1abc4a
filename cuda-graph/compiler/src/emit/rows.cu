// The threads that share a row: `size` of one block, in each of `gridDim.y` blocks. Neighbouring
// threads differ in the position along the row if its axis is the innermost, and otherwise in the
// row, so that their loads coalesce. The whole block must call `join` and `gather`.
template <bool INNERMOST> struct Team {
  u32 size, member, stride;
  index_t row, rows;

  __device__ __forceinline__ Team(u32 log_size, index_t count, u32 block = blockIdx.x)
      : size(1u << log_size), rows(count) {
    const u32 teams = THREADS >> log_size;
    stride = INNERMOST ? 1 : teams;
    member = INNERMOST ? threadIdx.x & (size - 1) : (threadIdx.x << log_size) / THREADS;
    row = index_t(block) * teams + (INNERMOST ? threadIdx.x >> log_size : threadIdx.x & (teams - 1));
  }

  __device__ __forceinline__ bool leads() const { return row < rows && member == 0; }

  // Visits up to COUNT of this thread's first positions in a row of length `len` that has one block,
  // and returns how many. Each comes with its number, which is a constant once unrolled and so can
  // pick a register. They go in fours, since a test for each would cost what the registers save.
  template <int COUNT, class Visit> __device__ __forceinline__ u32 first(index_t len, Visit visit) const {
    u32 visited = 0;
    index_t k = member;
#pragma unroll
    for (int slot = 0; slot < COUNT; slot += 4) {
      if (row < rows && k + 3 * size < len) {
#pragma unroll
        for (int i = 0; i < 4; ++i) visit(k + i * size, slot + i);
        visited = slot + 4;
      }
      k += 4 * size;
    }
    return visited;
  }

  // Visits its positions after the first `skipped`. They are the same on every pass.
  template <int UNROLL, class Visit>
  __device__ __forceinline__ void each(u32 skipped, index_t len, Visit visit) const {
    if (row >= rows) return;
    const index_t step = gridDim.y * size;
    index_t k = blockIdx.y * size + member + skipped * step;
    if (UNROLL > 1) {
#pragma unroll 1
      for (; k + (UNROLL - 1) * step < len; k += UNROLL * step) {
#pragma unroll
        for (int i = 0; i < UNROLL; ++i) visit(k + i * step);
      }
    }
#pragma unroll 1
    for (; k < len; k += step) visit(k);
  }

  // Joins the values of the members in this block. Each gets the same result.
  template <class R, class T> __device__ __forceinline__ T join(T value) const {
    __shared__ T shared[THREADS];
    if (INNERMOST) {
      const u32 width = size < 32 ? size : 32;
#pragma unroll
      for (u32 gap = 16; gap > 0; gap /= 2)
        if (gap < width) value = R::join(value, T(__shfl_down_sync(~0u, value, gap)));
      if (size <= 32) {
        // A shuffle alone does not order the members' loads before the leader's stores.
        __syncwarp();
        return T(__shfl_sync(~0u, value, (threadIdx.x % 32) & ~(width - 1)));
      }
      // An earlier call may still be reading.
      __syncthreads();
      if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = value;
      __syncthreads();
      const T *of_warp = shared + (threadIdx.x - member) / 32;
      value = of_warp[0];
#pragma unroll
      for (u32 warp = 1; warp < THREADS / 32; ++warp)
        if (warp < size / 32) value = R::join(value, of_warp[warp]);
      return value;
    }
    __syncthreads();
    shared[threadIdx.x] = value;
    __syncthreads();
    for (u32 gap = size / 2; gap > 0; gap /= 2) {
      if (member < gap) shared[threadIdx.x] = value = R::join(value, shared[threadIdx.x + gap * stride]);
      __syncthreads();
    }
    return shared[threadIdx.x - member * stride];
  }

  template <class T> __device__ __forceinline__ void publish(T *partials, T value) const {
    if (leads()) partials[blockIdx.y * rows + row] = value;
  }

  // Joins what all blocks have published.
  template <class R, class T> __device__ __forceinline__ T gather(const T *partials) const {
    T total = R::identity();
    if (row < rows)
      for (u32 part = member; part < gridDim.y; part += size)
        total = R::join(total, __ldcg(partials + part * rows + row));
    return join<R>(total);
  }
};
