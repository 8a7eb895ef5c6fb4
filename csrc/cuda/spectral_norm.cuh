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

// Every thread gets the total of `values`.
template <class T>
__device__ T add_up(const void* values, int count) {
  T total{};
  for (int i = threadIdx.x; i < count; i += kThreads)
    total = total + static_cast<const T*>(values)[i];
  return all_reduce(total);
}

}  // namespace ddpnorm::cuda
