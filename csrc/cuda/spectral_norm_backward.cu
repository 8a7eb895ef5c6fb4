// Spectral norm's backward: one reduction, then one elementwise pass.
#include "kernels.h"
#include "spectral_norm.cuh"

namespace ddpnorm {
namespace cuda {

template <>
struct Abridged<SpectralNormBackward> {
  static Brief abridge(const SpectralNormBackward& b) {
    return {{b.weight.data, b.grad_output.data, b.saved.data, b.grad_weight.data}};
  }

  static std::pair<double, double> shared_options(const SpectralNormBackward&) { return {}; }

  __device__ static SpectralNormBackward expand(const Brief& brief, double, double) {
    SpectralNormBackward b;
    b.weight.data = brief.arrays[0], b.grad_output.data = brief.arrays[1];
    b.saved.data = brief.arrays[2], b.grad_weight.data = brief.arrays[3];
    return b;
  }
};

namespace {

struct BackwardPlan {
  using Layer = SpectralNormBackward;

  template <class T>
  __host__ __device__ static BackwardPlan of(const Layer& b, int slots) {
    BackwardPlan p{b.weight, b.grad_output, b.saved, b.grad_weight, orient(b)};
    p.tiling = tile_columns(p.matrix.shape, kPackSize<T>);
    p.one_block = fits_one_block(p.tiling);
    if (!p.one_block) p.tiling = shared_out(p.tiling, slots, slots);
    p.blocks = p.tiling.blocks();
    return p;
  }

  size_t scratch_bytes() const { return one_block ? 0 : sizeof(double) * blocks; }
  __host__ __device__ void use(char* scratch) { partials = scratch; }

  Array weight, grad_output, saved, grad_weight;
  Orientation matrix;
  Tiling tiling;
  void* partials;  // [blocks], unless one block does everything
  bool one_block;
  unsigned first_block, blocks;
  Block block;
};

using Plan = BackwardPlan;

struct Shared {
  double workspace[kThreads];  // block.cuh's
  Plan plan;
};

struct Fetched {
  Pack grad, weight;
};

// This thread's share of  coupling * <G, W>.
template <class T>
__device__ RealOf<T> projection(const Plan& p) {
  using Real = RealOf<T>;
  // Applied to each weight, so that a huge one can't overflow the sum.
  const Real coupling = elements<Real>(p.saved)[p.matrix.scale_offset() + 1];
  Real total = 0;
  const auto fetch = [&](const Place& place) {
    return Fetched{load<T>(p.grad_output, place), load<T>(p.weight, place)};
  };
  for_each_tile<ColumnTile<T>>(p.tiling, p.block, [&](const ColumnTile<T>& tile) {
    walk<2>(tile, block_steps(p.tiling, p.block), fetch, [&](const Place&, const Fetched& in) {
      const Values<T> grad = decode<T>(in.grad), weight = decode<T>(in.weight);
      Real sum = 0;
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) sum = fma(grad[i], weight[i] * coupling, sum);
      total += sum;
    });
  });
  return total;
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    projection_kernel(const Job<Plan> job) {
  Plan& p = shared<Shared>()->plan;
  if (!find_plan(job, p, [](const Plan& own) { return own.tiling.grid(); }) || p.one_block) return;
  const RealOf<T> total = reduce(projection<T>(p), 1);
  if (threadIdx.x == 0) static_cast<RealOf<T>*>(p.partials)[p.block.index()] = total;
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    weight_gradient_kernel(const Job<Plan> job) {
  using Real = RealOf<T>;
  Plan& p = shared<Shared>()->plan;
  if (!find_plan(job, p, [](const Plan& own) { return own.tiling.grid(); })) return;
  const Real along =
      p.one_block ? all_reduce(projection<T>(p)) : add_up<Real>(p.partials, p.blocks);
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

  const auto write_tile = [&](const ColumnTile<T>& tile) {
    const int64_t column = tile.output(threadIdx.x);
    const Real own = column >= 0 ? -along * saved(p.matrix.columns, column) : 0;
    const Values<T> factors = spread<kPackSize<T>>(own, tile.tiling.width);
    walk_back<4>(tile, block_steps(tile.tiling, p.block), fetch,
                 [&](const Place& place, const Row& row) {
                   Values<T> grad = decode<T>(row.grad);
#pragma unroll
                   for (int i = 0; i < kPackSize<T>; ++i)
                     grad[i] = fma(row.factor, factors[i], grad[i]) * scale;
                   store<T>(p.grad_weight, place, grad);
                 });
  };
  for_each_tile<ColumnTile<T>, Order::kBackward>(p.tiling, p.block, write_tile);
}

template <class T>
void backward(List<SpectralNormBackward> layers, int slots, const Launch& launch) {
  bool projects = false;
  const auto note = [&](const Plan& p) { projects |= !p.one_block; };
  const Job<Plan> job = make_job<T, Plan>(layers, slots, launch, note);
  const dim3 grid = job.table ? dim3(job.blocks) : job.only.tiling.grid();
  if (projects) start(projection_kernel<T>, grid, sizeof(Shared), job, launch);
  start(weight_gradient_kernel<T>, grid, sizeof(Shared), job, launch);
}

}  // namespace
}  // namespace cuda

void run(List<SpectralNormBackward> layers, const Launch& launch) {
  const cuda::DeviceGuard guard(launch.device);
  cuda::dispatch(layers.items->weight.dtype, [&](auto element) {
    cuda::backward<decltype(element)>(layers, guard.slots(), launch);
  });
}

}  // namespace ddpnorm
