// The pieces of a product of up to 8 rows with the transpose of a matrix of weights.
//
// The time goes into reading the weights. A block takes tiles of 16 of their rows, and its warps
// share out the columns. Each quad of lanes reads two rows of the tile and one row of the input,
// straight into the registers that the tensor cores take: the order of columns does not matter to a
// sum, as long as both sides have the same. A round is the DEPTH vectors of a row that a lane holds
// at once.

// The unit of every wide load and store.
typedef uint4 Vector;
constexpr u32 ALL_LANES = 0xffffffff;

// Loads memory that is read once. With `.nc`, ptxas would move the load past a wait.
INLINE Vector load_once(const Vector *address) {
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

template <class E> INLINE void unpack_as(Vector v, f32 *values) {
  const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    if constexpr (sizeof(E) == 4) {
      values[i] = __uint_as_float(words[i]);
    } else {
      E low, high;
      low.bits = words[i], high.bits = words[i] >> 16;
      values[2 * i] = low, values[2 * i + 1] = high;
    }
  }
}

// Sums over the lanes whose numbers differ only in the bits from FIRST up to, but without, END.
template <u32 FIRST, u32 END> INLINE f32 sum_lanes(f32 value) {
#pragma unroll
  for (u32 bit = FIRST; bit < END; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

INLINE u32 quad() { return threadIdx.x % 32 / 4; }

INLINE Vector from_quad(Vector v, u32 source) {
  const u32 lane = source * 4 + threadIdx.x % 4;
  return {__shfl_sync(ALL_LANES, v.x, lane), __shfl_sync(ALL_LANES, v.y, lane),
          __shfl_sync(ALL_LANES, v.z, lane), __shfl_sync(ALL_LANES, v.w, lane)};
}

// One warp's share of a tile's products.
template <class E> struct TileSums {
  static constexpr u32 PER_VECTOR = sizeof(Vector) / sizeof(E);
  f32 sums[8][2] = {};

  __device__ __forceinline__ void add(Vector upper, Vector lower, Vector x, u32 rows) {
    f32 weights[2][PER_VECTOR], values[PER_VECTOR];
    unpack_as<E>(upper, weights[0]);
    unpack_as<E>(lower, weights[1]);
#pragma unroll
    for (u32 row = 0; row < 8; row++) {
      if (row >= rows) break;
      unpack_as<E>(from_quad(x, row), values);
#pragma unroll
      for (u32 i = 0; i < PER_VECTOR; i++) {
        sums[row][0] = fmaf(weights[0][i], values[i], sums[row][0]);
        sums[row][1] = fmaf(weights[1][i], values[i], sums[row][1]);
      }
    }
  }

  // The lanes of a quad halve what they hold twice, and each ends up with two rows.
  __device__ __forceinline__ void store(f32 (*tile)[16]) {
    const bool is_odd = threadIdx.x & 1, is_high = threadIdx.x & 2;
    const auto join = [](bool keeps_second, f32 first, f32 second, u32 bit) {
      return (keeps_second ? second : first) + __shfl_xor_sync(ALL_LANES, keeps_second ? first : second, bit);
    };
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const u32 row = i / 2 * 4, half = i % 2;
      const f32 low = join(is_odd, sums[row][half], sums[row + 1][half], 1);
      const f32 high = join(is_odd, sums[row + 2][half], sums[row + 3][half], 1);
      tile[row + threadIdx.x % 4][quad() + half * 8] = join(is_high, low, high, 2);
    }
  }
};

#if __CUDA_ARCH__ >= 800
// Adds a 16 x 16 matrix times a 16 x 8 one to `sums`, each spread over the warp as PTX lays down.
#define MULTIPLY_TILES(E)                                                                          \
  INLINE void multiply_tiles(E, f32 *sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #E "." #E ".f32 "                                 \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                   \
  }
MULTIPLY_TILES(f16)
MULTIPLY_TILES(bf16)

template <class E> struct TensorCoreSums {
  // Two sets, so that one product need not wait for the other.
  f32 even[4] = {}, odd[4] = {};

  __device__ __forceinline__ void add(Vector upper, Vector lower, Vector x, u32) {
    multiply_tiles(E(), even, upper.x, lower.x, upper.y, lower.y, x.x, x.y);
    multiply_tiles(E(), odd, upper.z, lower.z, upper.w, lower.w, x.z, x.w);
  }

  __device__ __forceinline__ void store(f32 (*tile)[16]) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) tile[threadIdx.x % 4 * 2 + i % 2][quad() + i / 2 * 8] = even[i] + odd[i];
  }
};
template <> struct TileSums<f16> : TensorCoreSums<f16> {};
template <> struct TileSums<bf16> : TensorCoreSums<bf16> {};
#endif

// What a lane holds of a tile, whose rows have ROW_VECTORS vectors.
template <u32 ROW_VECTORS, u32 BLOCK_WARPS, u32 LANE_DEPTH> struct TileWeights {
  static constexpr u32 PER_ROUND = BLOCK_WARPS * 4 * LANE_DEPTH;
  static constexpr u32 ROUNDS = (ROW_VECTORS + PER_ROUND - 1) / PER_ROUND;
  Vector upper[LANE_DEPTH], lower[LANE_DEPTH];

  // Which vector of its row this lane has at a step of a round.
  INLINE u32 column(u32 round, u32 step) {
    return round * PER_ROUND + (threadIdx.x / 32 * LANE_DEPTH + step) * 4 + threadIdx.x % 4;
  }

  INLINE bool exists(u32 vector) { return ROW_VECTORS % PER_ROUND == 0 || vector < ROW_VECTORS; }

  // `row_of` gives the start of a line of the tile.
  template <class RowOf> __device__ __forceinline__ void load(u32 round, RowOf row_of) {
    const Vector *upper_row = row_of(quad()), *lower_row = row_of(quad() + 8);
#pragma unroll
    for (u32 step = 0; step < LANE_DEPTH; step++) {
      const u32 at = column(round, step);
      upper[step] = exists(at) ? load_once(upper_row + at) : Vector{};
      lower[step] = exists(at) ? load_once(lower_row + at) : Vector{};
    }
  }
};
