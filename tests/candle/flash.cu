// Causal attention, with one block for each head and one thread for each query.

constexpr int MAX_LENGTH = 128;
constexpr int HEAD = 64;

// Each has the shape (batch, length, heads, HEAD).
struct Operand {
    const float *start;
    size_t batch_stride, row_stride, head_stride;

    __device__ const float *row(int index) const {
        return start + blockIdx.x * batch_stride + index * row_stride + blockIdx.y * head_stride;
    }
};

struct Params {
    Operand q, k, v;
    float *out, *log_sums;
    int queries, keys;
    size_t unused[40];
};

__device__ float score(const float *query, const float *key) {
    float sum = 0;
    for (int i = 0; i < HEAD; i++) sum += query[i] * key[i];
    return sum * rsqrtf(HEAD);
}

extern "C" __global__ void attend(const Params p) {
    extern __shared__ float shared[];
    float *keys = shared, *values = shared + MAX_LENGTH * HEAD;
    int row = threadIdx.x;
    if (row < p.keys) {
        for (int i = 0; i < HEAD; i++) {
            keys[row * HEAD + i] = p.k.row(row)[i];
            values[row * HEAD + i] = p.v.row(row)[i];
        }
    }
    __syncthreads();
    if (row >= p.queries) return;

    // The last query sees every key.
    int visible = min(p.keys - p.queries + row + 1, MAX_LENGTH);
    float largest = -1e30f, total = 0, sums[HEAD] = {};
    for (int key = 0; key < visible; key++) {
        largest = fmaxf(largest, score(p.q.row(row), keys + key * HEAD));
    }
    for (int key = 0; key < visible; key++) {
        float weight = expf(score(p.q.row(row), keys + key * HEAD) - largest);
        total += weight;
        for (int i = 0; i < HEAD; i++) sums[i] += weight * values[key * HEAD + i];
    }
    size_t place = (blockIdx.x * p.queries + row) * gridDim.y + blockIdx.y;
    for (int i = 0; i < HEAD; i++) p.out[place * HEAD + i] = sums[i] / total;
    p.log_sums[place] = largest + logf(total);
}
