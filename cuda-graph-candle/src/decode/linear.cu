// y = residual + activation(norm(x) * weights' + bias), for up to 8 rows of x.
//
// Constants: INPUTS, WARPS (4 or more), DEPTH (at most 8), NORM and GATED.
//
// The time goes into reading the weights. A block takes tiles of 16 of their rows, and its warps
// share out the columns. Each quad of lanes reads two rows of the tile and one row of x, straight
// into the registers that the tensor cores take: the order of columns does not matter to a sum, as
// long as both sides have the same. A round is the DEPTH vectors of a row that a lane holds at
// once.

constexpr u32 ROWS = 8;
constexpr u32 VECTORS = INPUTS / PER_VECTOR;
constexpr u32 PER_WARP = 4 * DEPTH;
constexpr u32 PER_ROUND = WARPS * PER_WARP;
constexpr u32 ROUNDS = (VECTORS + PER_ROUND - 1) / PER_ROUND;
// A gated tile has 8 rows of the gate, over the 8 that they multiply.
constexpr u32 TILE_OUTPUTS = GATED ? 8 : 16;
// The norm's scale can wait for the products, which saves a barrier, except where x times the gains
// could overflow.
constexpr bool SCALES_INPUT = NORM && F16;

// The row of the weights for a line of a tile. The last tile repeats a row to fill up.
__device__ inline u64 weight_row(u32 tile, u32 line, u32 outputs) {
    return min(tile * TILE_OUTPUTS + line % TILE_OUTPUTS, outputs - 1) +
           line / TILE_OUTPUTS * outputs;
}

// Which vector of its row this lane has at a step of a round.
__device__ inline u32 column(u32 round, u32 step) {
    return round * PER_ROUND + threadIdx.x / 32 * PER_WARP + step * 4 + threadIdx.x % 4;
}

__device__ inline bool exists(u32 vector) { return VECTORS % PER_ROUND == 0 || vector < VECTORS; }

__device__ inline u32 quad() { return threadIdx.x % 32 / 4; }

__device__ inline Vector from_quad(Vector v, u32 source) {
    const u32 lane = source * 4 + threadIdx.x % 4;
    return {__shfl_sync(ALL_LANES, v.x, lane), __shfl_sync(ALL_LANES, v.y, lane),
            __shfl_sync(ALL_LANES, v.z, lane), __shfl_sync(ALL_LANES, v.w, lane)};
}

struct Weights {
    Vector upper[DEPTH], lower[DEPTH];

    __device__ void load(const Vector* weights, u32 tile, u32 round, u32 outputs) {
        const Vector* upper_row = weights + weight_row(tile, quad(), outputs) * VECTORS;
        const Vector* lower_row = weights + weight_row(tile, quad() + 8, outputs) * VECTORS;
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
            const u32 at = column(round, step);
            upper[step] = exists(at) ? load_once(upper_row + at) : Vector{};
            lower[step] = exists(at) ? load_once(lower_row + at) : Vector{};
        }
    }
};

// Each quad holds the norm's gains for one step.
__device__ inline Vector load_gains(const Vector* gains, u32 round) {
    const u32 at = column(round, quad());
    return NORM && quad() < DEPTH && exists(at) ? load_once(gains + at) : Vector{};
}

struct Input {
    Vector steps[DEPTH];

    __device__ void load(const Vector* x, u32 round, u32 rows) {
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
            const u32 at = column(round, step);
            steps[step] = quad() < rows && exists(at) ? x[quad() * VECTORS + at] : Vector{};
        }
    }

    // Stores this warp's share of each row's sum of squares. It leaves the last round loaded.
    __device__ void measure(const Vector* x, u32 rows, float* squares) {
        float sums[4] = {};
        for (u32 round = 0; round < ROUNDS; round++) {
            load(x, round, rows);
#pragma unroll
            for (u32 step = 0; step < DEPTH; step++) {
#if HAS_TENSOR_CORES
                // They are on the diagonals of x times its transpose, in two halves.
                const Vector v = steps[step];
                multiply_tiles(sums, v.x, 0, v.y, 0, v.x, v.y);
                multiply_tiles(sums, 0, v.z, 0, v.w, v.z, v.w);
#else
                float values[PER_VECTOR];
                unpack(steps[step], values);
#pragma unroll
                for (u32 i = 0; i < PER_VECTOR; i++) sums[i % 4] += values[i] * values[i];
#endif
            }
        }
#if HAS_TENSOR_CORES
        const float sum = quad() % 2 ? sums[1] + sums[3] : sums[0] + sums[2];
#else
        const float sum = sum_lanes<1, 4>(sums[0] + sums[1] + sums[2] + sums[3]);
#endif
        if (threadIdx.x % 4 == quad() / 2) squares[quad()] = sum;
    }

    __device__ void weigh(Vector gains, float scale) {
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
#if BF16 && HAS_TENSOR_CORES
            const Vector v = steps[step], by = from_quad(gains, step);
            steps[step] = {multiply_pairs(v.x, by.x), multiply_pairs(v.y, by.y),
                           multiply_pairs(v.z, by.z), multiply_pairs(v.w, by.w)};
#else
            float values[PER_VECTOR], by[PER_VECTOR];
            unpack(steps[step], values);
            unpack(from_quad(gains, step), by);
#pragma unroll
            for (u32 i = 0; i < PER_VECTOR; i++) values[i] = values[i] * scale * by[i];
            steps[step] = pack(values);
#endif
        }
    }
};

// One over the root mean square of a row.
__device__ inline float scale_of(const float (*squares)[ROWS], u32 row, float epsilon) {
    float total = 0;
#pragma unroll
    for (u32 warp = 0; warp < WARPS; warp++) total += squares[warp][row];
    return rsqrtf(total * (1.0f / INPUTS) + epsilon);
}

// One warp's share of a tile's products.
struct Sums {
#if HAS_TENSOR_CORES
    // Two sets, so that one product need not wait for the other.
    float even[4] = {}, odd[4] = {};

    __device__ void add(Vector upper, Vector lower, Vector x, u32) {
        multiply_tiles(even, upper.x, lower.x, upper.y, lower.y, x.x, x.y);
        multiply_tiles(odd, upper.z, lower.z, upper.w, lower.w, x.z, x.w);
    }

    __device__ void store(float (*tile)[16]) {
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            tile[threadIdx.x % 4 * 2 + i % 2][quad() + i / 2 * 8] = even[i] + odd[i];
        }
    }
#else
    float sums[ROWS][2] = {};

    __device__ void add(Vector upper, Vector lower, Vector x, u32 rows) {
        float weights[2][PER_VECTOR], values[PER_VECTOR];
        unpack(upper, weights[0]);
        unpack(lower, weights[1]);
#pragma unroll
        for (u32 row = 0; row < ROWS; row++) {
            if (row >= rows) break;
            unpack(from_quad(x, row), values);
#pragma unroll
            for (u32 i = 0; i < PER_VECTOR; i++) {
                sums[row][0] += weights[0][i] * values[i];
                sums[row][1] += weights[1][i] * values[i];
            }
        }
    }

    __device__ void store(float (*tile)[16]) {
#pragma unroll
        for (u32 i = 0; i < 2 * ROWS; i++) {
            const float sum = sum_lanes<1, 4>(sums[i / 2][i % 2]);
            if (threadIdx.x % 4 == 0) tile[i / 2][quad() + i % 2 * 8] = sum;
        }
    }
#endif
};

// The grid has at most one block for each tile. `bias` and `residual` may be null.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
    linear(const Vector* weights, const Vector* gains, const T* bias, const Vector* x,
           const T* residual, T* y, u32 outputs, u32 rows, float epsilon) {
    // Tiles alternate between two, which saves a barrier.
    __shared__ float shares[2][WARPS][ROWS][16];
    __shared__ float squares[WARPS][ROWS];
    const u32 tiles = (outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS;

    let_next_kernel_start();
    Weights held;
    held.load(weights, blockIdx.x, 0, outputs);
    const Vector first_gains = load_gains(gains, 0);
    await_inputs();

    // The output of each tile that this thread finishes. Its residual is asked for ahead of x.
    const u32 row = threadIdx.x / TILE_OUTPUTS, line = threadIdx.x % TILE_OUTPUTS;
    const auto residual_of = [&](u32 tile) -> T {
        const u32 output = tile * TILE_OUTPUTS + line;
        return residual && row < rows && output < outputs ? residual[row * outputs + output] : 0;
    };
    T carried = residual_of(blockIdx.x);

    Input input;
    if (NORM) input.measure(x, rows, squares[threadIdx.x / 32]);
    if (SCALES_INPUT) __syncthreads();
    const float input_scale = SCALES_INPUT ? scale_of(squares, quad(), epsilon) : 1;
    if (ROUNDS == 1 && NORM) input.weigh(first_gains, input_scale);
    if (ROUNDS == 1 && !NORM) input.load(x, 0, rows);

    for (u32 tile = blockIdx.x, side = 0; tile < tiles; tile += gridDim.x, side ^= 1) {
        const u32 output = tile * TILE_OUTPUTS + line;
        const bool writes = row < rows && output < outputs;
        const T offset = writes && bias ? bias[output] : 0;
        const T second_offset = GATED && writes && bias ? bias[outputs + output] : 0;

        Sums sums;
#pragma unroll 1
        for (u32 round = 0; round < ROUNDS; round++) {
            if (ROUNDS > 1) input.load(x, round, rows);
            if (ROUNDS > 1 && NORM) input.weigh(load_gains(gains, round), input_scale);
#pragma unroll
            for (u32 step = 0; step < DEPTH; step++) {
                sums.add(held.upper[step], held.lower[step], input.steps[step], rows);
            }
            const bool is_last = round + 1 == ROUNDS;
            const u32 next = is_last ? tile + gridDim.x : tile;
            if (next < tiles) held.load(weights, next, is_last ? 0 : round + 1, outputs);
        }
        sums.store(shares[side][threadIdx.x / 32]);
        __syncthreads();

        if (!writes) continue;
        float value = 0, second = 0;
#pragma unroll
        for (u32 warp = 0; warp < WARPS; warp++) {
            value += shares[side][warp][row][line];
            if (GATED) second += shares[side][warp][row][line + 8];
        }
        const float scale = NORM && !SCALES_INPUT ? scale_of(squares, row, epsilon) : 1;
        value = value * scale + widen(offset);
        if (GATED) value = value / (1 + expf(-value)) * (second * scale + widen(second_offset));
        y[row * outputs + output] = narrow(value + widen(carried));
        carried = residual_of(tile + gridDim.x);
    }
}

// Copies one row of the weights for each block. A token that has no row gets NaN.
extern "C" __global__ void embed(const Vector* weights, const u32* tokens, Vector* y, u32 count) {
    let_next_kernel_start();
    await_inputs();
    const u64 token = tokens[blockIdx.x];
    const Vector unknown = {~0u, ~0u, ~0u, ~0u};
    for (u32 at = threadIdx.x; at < VECTORS; at += blockDim.x) {
        y[u64(blockIdx.x) * VECTORS + at] = token < count ? weights[token * VECTORS + at] : unknown;
    }
}
