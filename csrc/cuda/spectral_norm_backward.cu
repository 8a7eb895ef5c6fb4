// Spectral norm's backward: one reduction, then one elementwise pass.
#include "kernels.h"
#include "spectral_norm.cuh"

namespace ddpnorm {
namespace cuda {
namespace {

constexpr size_t kSharedBytes = sizeof(double) * kThreads;

struct Plan : SpectralNormBackward {
  Orientation matrix;
  Tiling flat, by_columns;
  double* partials;  // [flat.slices], or null if one block does everything
};

struct Fetched {
  Pack grad, weight;
};

// This thread's share of  coupling * <G, W>.
template <class T>
__device__ double projection(const Plan& p) {
  using Real = RealOf<T>;
  // Applied to each weight, so that a huge one can't overflow the sum.
  const Real coupling = elements<Real>(p.saved)[p.matrix.scale_offset() + 1];
  Real total = 0;
  const auto fetch = [&](const Place& place) {
    return Fetched{load<T>(p.grad_output, place), load<T>(p.weight, place)};
  };
  walk<2>(RowTile<T>{p.flat, 0}, block_steps(p.flat), fetch, [&](const Place&, const Fetched& in) {
    const Values<T> grad = decode<T>(in.grad), weight = decode<T>(in.weight);
    Real sum = 0;
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) sum = fma(grad[i], weight[i] * coupling, sum);
    total += sum;
  });
  return total;
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) projection_kernel(const Plan p) {
  const double total = reduce(projection<T>(p), 1);
  if (threadIdx.x == 0) p.partials[blockIdx.y] = total;
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) weight_gradient_kernel(const Plan p) {
  using Real = RealOf<T>;
  const double along =
      p.partials ? add_up(p.partials, int(p.flat.slices)) : all_reduce(projection<T>(p));
  const Real scale = elements<Real>(p.saved)[p.matrix.scale_offset()];
  const auto saved = [&](const Vector& vector, int64_t position) {
    return elements<Real>(p.saved)[vector.saved_offset + vector.index(position)];
  };
  struct Row {
    Pack grad;
    Real factor;
  };
  const auto fetch = [&](const Place& place) {
    return Row{load<T>(p.grad_output, place),
               place.size ? saved(p.matrix.rows, place.position) : 0};
  };

  for_each_tile<ColumnTile<T>>(p.by_columns, [&](const ColumnTile<T>& tile) {
    const int64_t column = tile.output(threadIdx.x);
    const Real own = column >= 0 ? Real(-along * saved(p.matrix.columns, column)) : 0;
    const Values<T> factors = spread<kPackSize<T>>(own, tile.tiling.width);
    walk<4>(tile, block_steps(tile.tiling), fetch, [&](const Place& place, const Row& row) {
      Values<T> grad = decode<T>(row.grad);
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) grad[i] = fma(row.factor, factors[i], grad[i]) * scale;
      store<T>(p.grad_weight, place, grad);
    });
  });
}

template <class T>
void backward(const SpectralNormBackward& b, const Launch& launch) {
  const Orientation matrix = orient(b);
  Plan p{b, matrix, tile_flat<T>(matrix), tile_matrix_columns<T>(matrix), nullptr};
  if (fits_one_block(p.by_columns)) {
    return start(weight_gradient_kernel<T>, dim3(1), kSharedBytes, p, launch);
  }
  p.flat = sliced(p.flat, kFullGrid);
  p.by_columns = sliced(p.by_columns, kFullGrid);
  p.partials = static_cast<double*>(launch.scratch(sizeof(double) * p.flat.slices));
  start(projection_kernel<T>, p.flat.grid(), kSharedBytes, p, launch);
  start(weight_gradient_kernel<T>, p.by_columns.grid(), kSharedBytes, p, launch);
}

}  // namespace
}  // namespace cuda

void run(const SpectralNormBackward& p, const Launch& launch) {
  const cuda::DeviceGuard guard(launch.device);
  cuda::dispatch(p.weight.dtype,
                 [&](auto element) { cuda::backward<decltype(element)>(p, launch); });
}

}  // namespace ddpnorm
