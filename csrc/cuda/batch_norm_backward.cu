// Batch norm's gradient sums and input gradient.
#include "batch_norm.cuh"
#include "kernels.h"

namespace ddpnorm {
namespace cuda {
namespace {

// The sums of g, and of g times the input: centred while a block adds them up, then xhat.
struct alignas(16) Sums {
  __device__ Sums operator+(const Sums& other) const {
    return {plain + other.plain, tilted + other.tilted};
  }
  __device__ Sums operator*(double weight) const { return {plain * weight, tilted * weight}; }

  double plain, tilted;
};

// grad_input = g * scale + (input - centre) * slope + offset
template <class Real>
struct Coefficients : Affine<Real> {
  Real slope, offset;
};

struct SumsPlan : BatchNormGradient {
  Tiling tiling;
  double* sums;    // the record, for the launch that completes it
  Sums* partials;  // [segments, channels], if there are two launches
};

struct InputGradientPlan : BatchNormInputGradient {
  Tiling tiling;
  const Sums* partials;
  bool needs_own_sums;
};

template <class Tile>
constexpr size_t kSharedBytes =
    std::max(sizeof(Sums) * Tile::kOutputs, sizeof(Coefficients<TileReal<Tile>>)) * kThreads;

struct Fetched {
  Pack grad, input, residual;
  unsigned real;
};

template <class Tile>
__device__ Fetched fetch(const BatchNormGradient& p, const Place& place, bool needs_input) {
  using T = typename Tile::Element;
  const bool activated = p.activation != Activation::kIdentity;
  return {load<T>(p.grad_output, place),
          needs_input || activated ? load<T>(p.input, place) : Pack{},
          activated && p.residual.data ? load<T>(p.residual, place) : Pack{},
          real_elements<Tile>(p, place)};
}

// g: the gradient at the activation's input.
template <class T, class Channels>
__device__ Values<T> through_activation(const Transform& transform, const Channels& channels,
                                        const Fetched& in) {
  using Real = RealOf<T>;
  Values<T> grad = decode<T>(in.grad);
  if (transform.activation == Activation::kIdentity) return zero_unless(in.real, grad);
  const Values<T> values = preactivation<T>(transform, channels, decode<T>(in.input), in.residual);
  if (transform.activation == Activation::kRelu) {
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) grad[i] = values[i] <= 0 ? 0 : grad[i];
  } else if (transform.activation == Activation::kLeakyRelu) {
    const Real slope = Real(transform.negative_slope);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) grad[i] *= values[i] > 0 ? 1 : slope;
  } else {
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) {
      const Real gate = sigmoid(values[i]);
      grad[i] *= gate * fma(values[i], 1 - gate, Real(1));
    }
  }
  return zero_unless(in.real, grad);
}

__device__ ChannelStatistics statistics_of(const BatchNormGradient& p, int64_t channel) {
  const double* record = elements<double>(p.statistics);
  return {record[channel], record[p.channels + channel]};
}

__device__ void write_parameter_gradients(const BatchNormGradient& p, int64_t index, Sums sums) {
  if (p.grad_weight.data) write(p.grad_weight, index, sums.tilted);
  if (p.grad_bias.data) write(p.grad_bias, index, sums.plain);
}

// The unweighted sums of one segment, in each channel's owner.
template <class Tile>
__device__ Sums segment_sums(const BatchNormGradient& p, const Tile& tile, int64_t segment) {
  using T = typename Tile::Element;
  using Real = RealOf<T>;
  constexpr int kOutputs = Tile::kOutputs;
  const Tiling& tiling = tile.tiling;
  const int64_t channel = tile.output(threadIdx.x);
  const int64_t index = group_of(tiling, segment) * p.channels + channel;
  Affine<Real> own{};
  if (channel >= 0) own = Affine<Real>::of(p, index, statistics_of(p, channel));
  const auto affine = spread<kOutputs>(own, tiling.width);

  Registers<Real, kOutputs> plain{}, tilted{};
  const auto get = [&](const Place& place) { return fetch<Tile>(p, place, true); };
  walk<2>(tile, segment_steps(tiling, segment), get, [&](const Place&, const Fetched& in) {
    const Values<T> grad = through_activation<T>(p, affine, in);
    const Values<T> input = zero_unless(in.real, decode<T>(in.input));
    // A pack is summed apart, which makes the long chain of roundings shorter.
    Registers<Real, kOutputs> pack_plain{}, pack_tilted{};
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) {
      const int k = i % kOutputs;
      pack_plain[k] += grad[i];
      pack_tilted[k] = fma(grad[i], input[i] - affine[k].centre, pack_tilted[k]);
    }
#pragma unroll
    for (int k = 0; k < kOutputs; ++k) plain[k] += pack_plain[k], tilted[k] += pack_tilted[k];
  });

  Registers<Sums, kOutputs> widened;
#pragma unroll
  for (int k = 0; k < kOutputs; ++k) widened[k] = {plain[k], tilted[k]};
  Sums sums = reduce(widened, tiling.width);
  if (channel >= 0) {
    const auto [mean, invstd] = statistics_of(p, channel);
    sums.tilted = (sums.tilted - (mean - Real(mean)) * sums.plain) * invstd;
    if (tiling.parts == 1) write_parameter_gradients(p, index, sums);
  }
  return sums;
}

// The total of `term(segment, channel)` over `segments`, in each channel's owner.
template <class Tile, class Term>
__device__ Sums add_segments(const Tile& tile, Range segments, Term term) {
  const int width = owners<Tile>(tile.tiling);
  const int64_t channel = tile.output(threadIdx.x % width);
  Sums sums{};
  if (channel >= 0) {
    for (int64_t i = segments.begin + threadIdx.x / width; i < segments.end;
         i += kThreads / width) {
      sums = sums + term(i, channel);
    }
  }
  return reduce(sums, width);
}

__device__ double weight_of(const BatchNormGradient& p, const Tiling& tiling, int64_t segment,
                            int64_t channel) {
  return read_or(p.weight, group_of(tiling, segment) * p.channels + channel, 1);
}

// The weighted sums of this block's slice, in each channel's owner. Each segment's own sums go to
// `partials`, if there are any.
template <class Tile>
__device__ Sums slice_sums(const BatchNormGradient& p, const Tile& tile, Sums* partials) {
  const int64_t channel = tile.output(threadIdx.x);
  const Range segments = block_segments(tile.tiling);
  Sums total{};
  for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
    const Sums sums = segment_sums(p, tile, segment);
    if (channel < 0) continue;
    if (partials) partials[segment * p.channels + channel] = sums;
    total = total + sums * weight_of(p, tile.tiling, segment, channel);
  }
  return total;
}

// The weighted sums of all slices, in each channel's owner. Also writes the parameter gradients of
// groups that no single block has seen whole.
template <class Tile>
__device__ Sums merge_slices(const BatchNormGradient& p, const Tile& tile, const Sums* partials) {
  const Tiling& tiling = tile.tiling;
  const auto partial = [&](int64_t segment, int64_t channel) {
    return partials[segment * p.channels + channel];
  };
  const int64_t owned = tile.output(threadIdx.x);
  if (tiling.groups == 1) {  // one weight, and so one sum for both purposes
    const Sums sums = add_segments(tile, {0, tiling.parts}, partial);
    if (owned < 0) return {};
    if (blockIdx.y == 0) write_parameter_gradients(p, owned, sums);
    return sums * read_or(p.weight, owned, 1);
  }
  for (int64_t group = blockIdx.y; tiling.parts > 1 && group < tiling.groups; group += gridDim.y) {
    const int64_t first = group * tiling.parts;
    const Sums sums = add_segments(tile, {first, first + tiling.parts}, partial);
    if (owned >= 0) write_parameter_gradients(p, group * p.channels + owned, sums);
  }
  return add_segments(tile, {0, tiling.segments()}, [&](int64_t segment, int64_t channel) {
    return partial(segment, channel) * weight_of(p, tiling, segment, channel);
  });
}

__device__ void write_sums(const SumsPlan& p, int64_t channel, Sums sums) {
  p.sums[channel] = sums.plain;
  p.sums[p.channels + channel] = sums.tilted;
}

__device__ Sums add_ranks(const BatchNormInputGradient& p, int64_t channel) {
  Sums total{};
  const double* record = elements<double>(p.sums);
  for (int64_t rank = 0; rank < p.ranks; ++rank, record += 2 * p.channels) {
    total = total + Sums{record[channel], record[p.channels + channel]};
  }
  return total;
}

template <class Real>
__device__ Coefficients<Real> coefficients(const BatchNormGradient& p, int64_t group,
                                           int64_t channel, Sums sums) {
  const ChannelStatistics stats = statistics_of(p, channel);
  const double count = elements<double>(p.statistics)[2 * p.channels];
  const Sums pull = sums * (-stats.invstd / fmax(count, 1.0));
  const double slope = pull.tilted * stats.invstd;
  const double offset = pull.plain - (stats.mean - Real(stats.mean)) * slope;
  return {Affine<Real>::of(p, group * p.channels + channel, stats), Real(slope), Real(offset)};
}

// Writes this block's slice of the gradients. `channel` and `sums` are those that the thread owns.
template <class Tile>
__device__ void differentiate_slice(const BatchNormInputGradient& p, const Tile& tile,
                                    int64_t channel, Sums sums) {
  using T = typename Tile::Element;
  const Tiling& tiling = tile.tiling;
  const auto get = [&](const Place& place) { return fetch<Tile>(p, place, p.training); };
  const Range segments = block_segments(tiling);
  for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
    Coefficients<RealOf<T>> own{};
    if (channel >= 0) own = coefficients<RealOf<T>>(p, group_of(tiling, segment), channel, sums);
    const auto channels = spread<Tile::kOutputs>(own, tiling.width);
    walk<2>(tile, segment_steps(tiling, segment), get, [&](const Place& place, const Fetched& in) {
      Values<T> grad = through_activation<T>(p, channels, in);
      if (p.grad_residual.data) store<T>(p.grad_residual, place, grad);
      if (!p.grad_input.data) return;
      const Values<T> input = decode<T>(in.input);
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        const auto& c = channels[i % Tile::kOutputs];
        const auto through_statistics = fma(input[i] - c.centre, c.slope, c.offset);
        grad[i] = fma(grad[i], c.scale, p.training ? through_statistics : 0);
      }
      store<T>(p.grad_input, place, zero_unless(in.real, grad));
    });
  }
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) slice_sums_kernel(const SumsPlan p) {
  for_each_tile<Tile>(p.tiling, [&](const Tile& tile) {
    const Sums sums = slice_sums(p, tile, p.partials);
    const int64_t channel = tile.output(threadIdx.x);
    if (channel >= 0 && !p.partials) write_sums(p, channel, sums);
  });
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) merge_sums_kernel(const SumsPlan p) {
  for_each_tile<Tile>(p.tiling, [&](const Tile& tile) {
    const Sums sums = merge_slices(p, tile, p.partials);
    const int64_t channel = tile.output(threadIdx.x);
    if (channel >= 0) write_sums(p, channel, sums);
  });
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    input_gradient_kernel(const InputGradientPlan p) {
  for_each_tile<Tile>(p.tiling, [&](const Tile& tile) {
    const int64_t channel = tile.output(threadIdx.x);
    Sums sums{};
    if (p.needs_own_sums) {
      sums = p.partials ? merge_slices(p, tile, p.partials) : slice_sums(p, tile, nullptr);
    } else if (channel >= 0) {
      sums = add_ranks(p, channel);
    }
    if (p.grad_input.data || p.grad_residual.data) differentiate_slice(p, tile, channel, sums);
  });
}

// The first of two launches. Returns where it leaves its results.
template <class Tile>
Sums* start_partials(const BatchNormGradient& p, const Tiling& tiling, const Launch& launch) {
  Sums* partials =
      static_cast<Sums*>(launch.scratch(sizeof(Sums) * tiling.segments() * p.channels));
  const SumsPlan plan{p, tiling, nullptr, partials};
  start(slice_sums_kernel<Tile>, tiling.grid(), kSharedBytes<Tile>, plan, launch);
  return partials;
}

template <class Tile>
void gradient_sums(const BatchNormGradientSums& p, const Tiling& tiling, const Launch& launch) {
  SumsPlan plan{p, tiling, static_cast<double*>(p.sums.data), nullptr};
  if (tiling.slices == 1) {
    return start(slice_sums_kernel<Tile>, tiling.grid(), kSharedBytes<Tile>, plan, launch);
  }
  plan.partials = start_partials<Tile>(p, tiling, launch);
  start(merge_sums_kernel<Tile>, dim3(tiling.grid().x), kSharedBytes<Tile>, plan, launch);
}

bool needs_own_sums(const BatchNormInputGradient& p) {
  return !p.ranks && ((p.training && p.grad_input.data) || p.grad_weight.data || p.grad_bias.data);
}

template <class Tile>
void input_gradient(const BatchNormInputGradient& p, const Tiling& tiling, const Launch& launch) {
  InputGradientPlan plan{p, tiling, nullptr, needs_own_sums(p)};
  if (plan.needs_own_sums && tiling.slices > 1)
    plan.partials = start_partials<Tile>(p, tiling, launch);
  start(input_gradient_kernel<Tile>, tiling.grid(), kSharedBytes<Tile>, plan, launch);
}

}  // namespace
}  // namespace cuda

void run(const BatchNormGradientSums& p, const Launch& launch) {
  const cuda::DeviceGuard guard(launch.device);
  cuda::with_tiling(p, p.per_sample, true, [&](const cuda::Tiling& tiling, auto tag) {
    cuda::gradient_sums<typename decltype(tag)::type>(p, tiling, launch);
  });
}

void run(const BatchNormInputGradient& p, const Launch& launch) {
  const cuda::DeviceGuard guard(launch.device);
  const bool merges = cuda::needs_own_sums(p);
  cuda::with_tiling(p, p.per_sample, merges, [&](const cuda::Tiling& tiling, auto tag) {
    cuda::input_gradient<typename decltype(tag)::type>(p, tiling, launch);
  });
}

}  // namespace ddpnorm
