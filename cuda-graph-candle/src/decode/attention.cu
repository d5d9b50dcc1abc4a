// Rotary embedding, cache append and grouped-query attention, at a position read on the device.
//
// Constants: HEAD (the size of one), HEADS, KV_HEADS, SHARE (the query heads of a block, which have
// the same keys), LANES, WARPS and DEPTH.
//
// `qkv` is [rows, tokens, HEADS + 2 * KV_HEADS, HEAD], the caches are [rows, KV_HEADS, capacity,
// HEAD], and `angles` is [capacity, HEAD], with cosines in the first half and sines in the second.
//
// A group of LANES lanes works on one position at a time, with 8 elements in each lane. A block
// reads a span of positions at once. Long rows are split between blocks, of which the last to end
// combines the parts in a fixed order, so that results repeat exactly.

constexpr u32 SLICES = HEAD / 8;
constexpr u32 GROUPS = WARPS * 32 / LANES;
constexpr u32 SPAN = GROUPS * DEPTH;
constexpr u32 QUERIES_PER_KEY = HEADS / KV_HEADS;
// A block's part of one head: the weighted values, the largest score and the sum of weights.
constexpr u32 PART = HEAD + 2;

// Eight elements of a head.
struct Slice {
    Vector vectors[8 / PER_VECTOR];

    __device__ void to(float* values) const {
#pragma unroll
        for (u32 i = 0; i < 8 / PER_VECTOR; i++) unpack(vectors[i], values + i * PER_VECTOR);
    }

    __device__ static Slice of(const float* values) {
        Slice slice;
#pragma unroll
        for (u32 i = 0; i < 8 / PER_VECTOR; i++) slice.vectors[i] = pack(values + i * PER_VECTOR);
        return slice;
    }
};

// Turns element i of a head together with element i + HEAD / 2.
struct Rotation {
    struct alignas(16) Floats {
        float at[8];
    } cosines, sines;
    u32 slice;

    __device__ Rotation(const float* angles, u64 position, u32 slice) : slice(slice) {
        const Floats* row = (const Floats*)(angles + position * HEAD) + slice % (SLICES / 2);
        cosines = row[0];
        sines = row[SLICES / 2];
    }

    __device__ void apply(const Slice* head, float* values) const {
        const Slice own = head[slice], opposite = head[(slice + SLICES / 2) % SLICES];
        const float sign = slice < SLICES / 2 ? -1 : 1;
        float other[8];
        own.to(values);
        opposite.to(other);
#pragma unroll
        for (u32 i = 0; i < 8; i++)
            values[i] = values[i] * cosines.at[i] + sign * other[i] * sines.at[i];
    }
};

__device__ inline float score(const float* query, const Slice& key) {
    float values[8], sum = 0;
    key.to(values);
#pragma unroll
    for (u32 i = 0; i < 8; i++) sum += query[i] * values[i];
    return sum_lanes<1, LANES>(sum);
}

// Stores several tokens, which must all be there before any attends. A block takes one head of one.
extern "C" __global__ void append(const Slice* qkv, Slice* keys, Slice* values,
                                  const u32* positions, const float* angles, u32 capacity) {
    let_next_kernel_start();
    await_inputs();
    const u64 row = blockIdx.z, position = u64(positions[row]) + blockIdx.x;
    if (position >= capacity || threadIdx.x >= SLICES) return;
    const Slice* key =
        qkv +
        ((row * gridDim.x + blockIdx.x) * (HEADS + 2 * KV_HEADS) + HEADS + blockIdx.y) * SLICES;
    const u64 at = ((row * KV_HEADS + blockIdx.y) * capacity + position) * SLICES + threadIdx.x;
    float turned[8];
    Rotation(angles, position, threadIdx.x).apply(key, turned);
    keys[at] = Slice::of(turned);
    values[at] = key[KV_HEADS * SLICES + threadIdx.x];
}

// A group's positions of one span.
struct Past {
    Slice keys[DEPTH], values[DEPTH];

    __device__ void load(const Slice* all_keys, const Slice* all_values, u32 first, u32 length,
                         u32 slice) {
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
            const u32 position = first + step * GROUPS;
            keys[step] = position < length ? all_keys[position * SLICES + slice] : Slice{};
            values[step] = position < length ? all_values[position * SLICES + slice] : Slice{};
        }
    }
};

// A softmax in progress, with scores as powers of two.
struct Mix {
    float largest, total, sums[8];

    __device__ void raise_to(float score) {
        const float factor = exp2f(largest - score);
        largest = score;
        total *= factor;
#pragma unroll
        for (u32 i = 0; i < 8; i++) sums[i] *= factor;
    }

    __device__ void add(float weight, const Slice& value) {
        float values[8];
        value.to(values);
        total += weight;
#pragma unroll
        for (u32 i = 0; i < 8; i++) sums[i] += weight * values[i];
    }

    __device__ void add(const float* query, const Past& past, u32 first, u32 length) {
        float scores[DEPTH], most = largest;
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
            const float product = score(query, past.keys[step]);
            scores[step] = first + step * GROUPS < length ? product : -INFINITE;
            most = fmaxf(most, scores[step]);
        }
        raise_to(most);
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) add(exp2f(scores[step] - most), past.values[step]);
    }

    // Joins the groups of a warp.
    __device__ void store(float* part) {
        float most = largest;
#pragma unroll
        for (u32 bit = LANES; bit < 32; bit *= 2)
            most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, bit));
        raise_to(most);
        total = sum_lanes<LANES, 32>(total);
        const u32 lane = threadIdx.x % 32;
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            const float sum = sum_lanes<LANES, 32>(sums[i]);
            if (lane < SLICES) part[lane * 8 + i] = sum;
        }
        if (lane == 0) part[HEAD] = largest, part[HEAD + 1] = total;
    }
};

// One element of the join of up to MOST parts.
template <u32 MOST>
struct Joined {
    float largest = -INFINITE, total = 0, sum = 0;

    template <typename Float>
    __device__ Joined(Float* parts, u32 count, u32 element) {
        float scores[MOST], totals[MOST], sums[MOST];
#pragma unroll
        for (u32 i = 0; i < MOST; i++) {
            scores[i] = i < count ? parts[i * PART + HEAD] : -INFINITE;
            totals[i] = i < count ? parts[i * PART + HEAD + 1] : 0;
            sums[i] = i < count ? parts[i * PART + element] : 0;
        }
#pragma unroll
        for (u32 i = 0; i < MOST; i++) largest = fmaxf(largest, scores[i]);
#pragma unroll
        for (u32 i = 0; i < MOST; i++) {
            const float factor = exp2f(scores[i] - largest);
            total += factor * totals[i];
            sum += factor * sums[i];
        }
    }
};

// The grid is [tokens * splits, HEADS / SHARE, rows]. With one token it appends that itself, and
// with several `splits` is 1. `parts` is [rows, HEADS, SPLITS, PART], and `arrivals` is
// [rows, HEADS], all zero between launches.
extern "C" __global__ void __launch_bounds__(WARPS * 32)
    attend(const Slice* qkv, Slice* keys, Slice* values, const u32* positions, const float* angles,
           float* parts, u32* arrivals, T* y, u32 capacity, u32 tokens) {
    __shared__ float warp_parts[SHARE][WARPS][PART];
    __shared__ bool is_last;
    const u32 splits = tokens == 1 ? SPLITS : 1;
    const u32 split = tokens == 1 ? blockIdx.x : 0, token = tokens == 1 ? 0 : blockIdx.x;
    const u32 first_head = blockIdx.y * SHARE, kv_head = first_head / QUERIES_PER_KEY;
    const bool leads = first_head % QUERIES_PER_KEY == 0 && tokens == 1;
    const u64 row = blockIdx.z;
    keys += (row * KV_HEADS + kv_head) * capacity * SLICES;
    values += (row * KV_HEADS + kv_head) * capacity * SLICES;
    qkv += (row * tokens + token) * (HEADS + 2 * KV_HEADS) * SLICES;
    y += ((row * tokens + token) * HEADS + first_head) * HEAD;

    let_next_kernel_start();
    await_inputs();

    const u32 length = min(positions[row], capacity) + token;
    if (length >= capacity) {
        for (u32 at = threadIdx.x; split == 0 && at < SHARE * HEAD; at += WARPS * 32)
            y[at] = T(NOT_A_NUMBER);
        return;
    }
    const u32 used = max(1u, min(splits, (length + SPAN - 1) / SPAN));
    if (split >= used) return;

    // If a head does not fill its group, the spare lanes repeat its last slice with a query of
    // zero.
    const u32 group = threadIdx.x / LANES, slice = min(threadIdx.x % LANES, SLICES - 1);
    const float scale = threadIdx.x % LANES < SLICES ? 1.44269504f * rsqrtf(HEAD) : 0;
    Past past;
    past.load(keys, values, split * SPAN + group, length, slice);

    const Rotation rotation(angles, length, slice);
    const Slice own_value = qkv[(HEADS + KV_HEADS + kv_head) * SLICES + slice];
    float turned[8], queries[SHARE][8];
    rotation.apply(qkv + (HEADS + kv_head) * SLICES, turned);
    const Slice own_key = Slice::of(turned);

    // Every group starts from the token's own score, so none is ever without a finite one.
    Mix mixes[SHARE];
#pragma unroll
    for (u32 head = 0; head < SHARE; head++) {
        rotation.apply(qkv + (first_head + head) * SLICES, queries[head]);
#pragma unroll
        for (u32 i = 0; i < 8; i++) queries[head][i] *= scale;
        mixes[head] = {score(queries[head], own_key), 0, {}};
        mixes[head].add(split == 0 && group == 0 ? 1 : 0, own_value);
    }
    if (leads && split == 0 && threadIdx.x < SLICES) {
        keys[length * SLICES + slice] = own_key;
        values[length * SLICES + slice] = own_value;
    }

    for (u32 start = split * SPAN; start < length;) {
#pragma unroll
        for (u32 head = 0; head < SHARE; head++)
            mixes[head].add(queries[head], past, start + group, length);
        start += used * SPAN;
        if (start < length) past.load(keys, values, start + group, length, slice);
    }
#pragma unroll
    for (u32 head = 0; head < SHARE; head++) mixes[head].store(warp_parts[head][threadIdx.x / 32]);
    __syncthreads();

    parts += (row * HEADS + first_head) * SPLITS * PART;
    for (u32 at = threadIdx.x; at < SHARE * HEAD; at += WARPS * 32) {
        const Joined<WARPS> block(warp_parts[at / HEAD][0], WARPS, at % HEAD);
        if (used == 1) {
            y[at] = T(block.sum / block.total);
            continue;
        }
        float* part = parts + (at / HEAD * SPLITS + split) * PART;
        part[at % HEAD] = block.sum;
        if (at % HEAD == 0) part[HEAD] = block.largest, part[HEAD + 1] = block.total;
    }
    if (used == 1) return;

    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(arrivals + row * HEADS + first_head, used - 1) == used - 1;
        __threadfence();
    }
    __syncthreads();
    for (u32 at = threadIdx.x; is_last && at < SHARE * HEAD; at += WARPS * 32) {
        const Joined<SPLITS> all((const volatile float*)parts + at / HEAD * SPLITS * PART, used,
                                 at % HEAD);
        y[at] = T(all.sum / all.total);
    }
}

extern "C" __global__ void advance(u32* positions, u32 rows, u32 tokens, u32 capacity) {
    let_next_kernel_start();
    await_inputs();
    for (u32 row = threadIdx.x; row < rows; row += blockDim.x) {
        positions[row] = min(min(positions[row], capacity) + tokens, capacity);
    }
}
