// What spectral norm's forward and backward share.
#pragma once

#include "block.cuh"
#include "layer_list.cuh"

namespace ddpnorm::cuda {

// `u` or `v`, indexed in the order in which the weight lies in memory.
struct Vector {
  __device__ int64_t index(int64_t position) const {
    return channels == 1 ? position
                         : position % channels * (length / channels) + position / channels;
  }

  Array buffer;
  int64_t length;
  int64_t channels;      // as in Matrix
  int64_t saved_offset;  // where it starts in `saved`
};

// The weight as the kernels see it. Packs run along `inner`, so if that is 1 this is the transpose.
struct Orientation {
  __host__ __device__ int64_t size() const { return shape.outer * shape.middle * shape.inner; }
  __host__ __device__ int64_t scale_offset() const { return rows.length + columns.length; }

  Shape shape;
  Vector rows, columns;
  bool transposed;
};

__host__ __device__ inline Orientation orient(const Matrix& matrix, Array u_buffer = {},
                                              Array v_buffer = {}) {
  const Vector u{u_buffer, matrix.rows, 1, 0};
  const Vector v{v_buffer, matrix.outer * matrix.inner, matrix.channels, matrix.rows};
  if (matrix.inner == 1) return {{1, matrix.outer, matrix.rows}, v, u, true};
  return {{matrix.outer, matrix.rows, matrix.inner}, u, v, false};
}

// The whole weight as one row, for work that ignores its shape.
template <class T>
__host__ __device__ Tiling tile_flat(const Orientation& matrix) {
  return tile_rows({1, 1, matrix.size()}, kPackSize<T>, 1, 1);
}

template <class T>
__host__ __device__ Tiling tile_matrix_columns(const Orientation& matrix) {
  return tile_columns(matrix.shape, kPackSize<T>, 1, kFullGrid / 2);
}

// Every thread gets the total of `values`.
__device__ inline double add_up(const double* values, int count) {
  double total = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) total += values[i];
  return all_reduce(total);
}

}  // namespace ddpnorm::cuda
