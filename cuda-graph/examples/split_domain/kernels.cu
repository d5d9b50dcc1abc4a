// The steps of conjugate gradients on some rows of a square grid. A block is a row, and a thread a
// column, except in `dot`.
//
// A dot product is kept as one sum for each row of the whole grid, and added up in row order. So it
// has the same bits on every rank, however many there are.

__device__ unsigned point() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ double total(const double *row_sums) {
    double sum = 0;
    for (unsigned row = 0; row < blockDim.x; ++row) sum += row_sums[row];
    return sum;
}

// The five-point Laplacian. `above` and `below` are the rows next to this rank's.
extern "C" __global__ void laplace(const double *p, const double *above, const double *below,
                                   double *q) {
    unsigned i = point(), row = blockIdx.x, column = threadIdx.x, side = blockDim.x;
    q[i] = 4 * p[i] - (column > 0 ? p[i - 1] : 0) - (column + 1 < side ? p[i + 1] : 0) -
           (row > 0 ? p[i - side] : above[column]) -
           (row + 1 < gridDim.x ? p[i + side] : below[column]);
}

// One block, with a thread for each row of the whole grid. Other ranks' rows get zero, so the
// all-reduce that follows does not round.
extern "C" __global__ void dot(const double *a, const double *b, unsigned first_row,
                               unsigned end_row, double *row_sums) {
    unsigned row = threadIdx.x, side = blockDim.x;
    double sum = 0;
    if (first_row <= row && row < end_row) {
        unsigned start = (row - first_row) * side;
        for (unsigned i = start; i < start + side; ++i) sum += a[i] * b[i];
    }
    row_sums[row] = sum;
}

extern "C" __global__ void advance(const double *rr, const double *pq, const double *p,
                                   const double *q, double *x, double *r) {
    double alpha = total(rr) / total(pq);
    x[point()] += alpha * p[point()];
    r[point()] -= alpha * q[point()];
}

extern "C" __global__ void turn(const double *next_rr, const double *rr, const double *r,
                                double *p) {
    p[point()] = r[point()] + total(next_rr) / total(rr) * p[point()];
}
