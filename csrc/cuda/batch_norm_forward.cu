// Batch norm's statistics and normalisation.
#include "batch_norm.cuh"
#include "kernels.h"
#include "moments.cuh"

namespace ddpnorm {
namespace cuda {
namespace {

// A channel's entries in the `moments` record.
struct Summary {
  double mean, squares, count;
};

struct MomentsPlan : Batch {
  Tiling tiling;
  double* moments;  // the record, for the launch that completes it
  void* partials;   // Moments [slices, channels], if there are two launches

  // The first of two launches copies `batches`, so that the second is free to write it.
  const int64_t* batches;
  int64_t* batches_copy;
};

struct NormalisePlan : BatchNormNormalise {
  Tiling tiling;
  const void* partials;
  const int64_t* batches_before;  // if cumulative
  // With no earlier launch to copy `batches`, only the block that will write it may read it.
  bool first_block_publishes;
};

template <class Tile>
constexpr size_t kSharedBytes = sizeof(Moments<TileReal<Tile>>) * Tile::kOutputs * kThreads;

struct Fetched {
  Pack input, residual;
  unsigned real;
};

// The moments of this block's slice, in each channel's owner.
template <class Tile>
__device__ Moments<TileReal<Tile>> slice_moments(const Batch& batch, const Tile& tile) {
  using T = typename Tile::Element;
  using Real = RealOf<T>;
  Registers<Moments<Real>, Tile::kOutputs> moments{};
  const auto fetch = [&](const Place& place) {
    return Fetched{load<T>(batch.input, place), {}, real_elements<Tile>(batch, place)};
  };
  walk<4>(tile, block_steps(tile.tiling), fetch, [&](const Place&, const Fetched& fetched) {
    if (!fetched.real) return;
    const Values<T> values = decode<T>(fetched.input);
    if constexpr (Tile::kWalksAlongPacks) {
      moments[0].add(values, fetched.real);
    } else {
      const Real share = 1 / (moments[0].count + 1);
#pragma unroll
      for (int i = 0; i < Tile::kOutputs; ++i) moments[i].add(values[i], share);
    }
  });
  return reduce(moments, tile.tiling.width);
}

template <class Real>
__device__ Summary summarise(const Moments<Real>& moments) {
  // An overflowed variance would give an output that is finite and wrong.
  const double squares = is_finite(moments.squares) ? moments.squares : NAN;
  return {double(moments.high) + moments.low, squares, moments.count};
}

// The moments of all slices, in each channel's owner.
template <class Tile>
__device__ Summary merge_slices(const Batch& batch, const Tile& tile, const void* partials) {
  using Partial = Moments<TileReal<Tile>>;
  const int width = owners<Tile>(tile.tiling);
  const int64_t channel = tile.output(threadIdx.x % width);
  Partial moments{};
  int64_t exact_count = 0;
  if (channel >= 0) {
#pragma unroll 4
    for (int slice = threadIdx.x / width; slice < tile.tiling.slices; slice += kThreads / width) {
      const Partial partial =
          static_cast<const Partial*>(partials)[slice * batch.channels + channel];
      moments = moments + partial;
      exact_count += int(partial.count);
    }
  }
  Summary summary = summarise(reduce(moments, width));
  summary.count = double(reduce(exact_count, width));
  return summary;
}

__device__ Summary merge_ranks(const BatchNormNormalise& p, int64_t channel) {
  Moments<double> total{};
  const double* record = elements<double>(p.moments);
#pragma unroll 1
  for (int64_t rank = 0; rank < p.ranks; ++rank, record += 2 * p.channels + 1) {
    total = total + Moments<double>{record[2 * p.channels], record[channel], 0,
                                    record[p.channels + channel]};
  }
  return summarise(total);
}

__device__ void write_record(double* record, int64_t channels, int64_t channel, double first,
                             double second, double count) {
  record[channel] = first;
  record[channels + channel] = second;
  if (channel == 0) record[2 * channels] = count;
}

__device__ void write_moments(const MomentsPlan& p, int64_t channel, const Summary& batch) {
  write_record(p.moments, p.channels, channel, batch.mean, batch.squares, batch.count);
}

__device__ double inverse_std(double variance, double eps) {
  return variance + eps == 0 ? 0 : 1 / sqrt(variance + eps);
}

__device__ void publish(const NormalisePlan& p, int64_t channel, const Summary& batch) {
  if (!p.running_mean.data || batch.count < 2) return;
  const double factor = p.cumulative ? 1 / double(*p.batches_before + 1) : p.momentum;
  const double unbiased = batch.squares / (batch.count - 1);
  const double mean = (1 - factor) * read(p.running_mean, channel) + factor * batch.mean;
  const double variance = (1 - factor) * read(p.running_var, channel) + factor * unbiased;
  if (is_finite_in(p.running_mean.dtype, mean) && is_finite_in(p.running_var.dtype, variance)) {
    write(p.running_mean, channel, mean);
    write(p.running_var, channel, variance);
  }
}

template <class T>
__device__ Values<T> activate(const Transform& transform, Values<T> values) {
  if (transform.activation == Activation::kRelu) {
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) values[i] = values[i] < 0 ? 0 : values[i];
  } else if (transform.activation == Activation::kLeakyRelu) {
    const auto slope = RealOf<T>(transform.negative_slope);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) values[i] *= values[i] > 0 ? 1 : slope;
  } else if (transform.activation == Activation::kSilu) {
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) values[i] *= sigmoid(values[i]);
  }
  return values;
}

// Writes this block's slice of the output. `channel` and `stats` are those that the thread owns.
template <class Tile>
__device__ void normalise_slice(const BatchNormNormalise& p, const Tile& tile, int64_t channel,
                                ChannelStatistics stats) {
  using T = typename Tile::Element;
  using Real = RealOf<T>;
  const Tiling& tiling = tile.tiling;
  const auto fetch = [&](const Place& place) {
    return Fetched{load<T>(p.input, place), p.residual.data ? load<T>(p.residual, place) : Pack{},
                   real_elements<Tile>(p, place)};
  };
  const Range segments = block_segments(tiling);
  for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
    const int64_t index = group_of(tiling, segment) * p.channels + channel;
    const auto own = channel >= 0 ? Affine<Real>::of(p, index, stats) : Affine<Real>{};
    const auto affine = spread<Tile::kOutputs>(own, tiling.width);
    const auto finish = [&](const Place& place, const Fetched& in) {
      const Values<T> values = preactivation<T>(p, affine, decode<T>(in.input), in.residual);
      store<T>(p.output, place, zero_unless(in.real, activate<T>(p, values)));
    };
    walk<3>(tile, segment_steps(tiling, segment), fetch, finish);  // four would spill registers
  }
}

__device__ bool is_first_block() { return blockIdx.x == 0 && blockIdx.y == 0; }

template <class Tile>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    slice_moments_kernel(const MomentsPlan p) {
  using Partial = Moments<TileReal<Tile>>;
  for_each_tile<Tile>(p.tiling, [&](const Tile& tile) {
    const Partial moments = slice_moments(p, tile);
    const int64_t channel = tile.output(threadIdx.x);
    if (channel < 0) return;
    if (p.partials) {
      static_cast<Partial*>(p.partials)[blockIdx.y * p.channels + channel] = moments;
    } else {
      write_moments(p, channel, summarise(moments));
    }
  });
  if (p.batches && is_first_block() && threadIdx.x == 0) *p.batches_copy = *p.batches;
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    merge_moments_kernel(const MomentsPlan p) {
  for_each_tile<Tile>(p.tiling, [&](const Tile& tile) {
    const Summary batch = merge_slices(p, tile, p.partials);
    const int64_t channel = tile.output(threadIdx.x);
    if (channel >= 0) write_moments(p, channel, batch);
  });
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    normalise_kernel(const NormalisePlan p) {
  bool counted = false;
  for_each_tile<Tile>(p.tiling, [&](const Tile& tile) {
    Summary batch{};
    if (p.training && !p.ranks) {
      batch = p.partials ? merge_slices(p, tile, p.partials) : summarise(slice_moments(p, tile));
    }
    ChannelStatistics stats{};
    const int64_t channel = tile.output(threadIdx.x);
    if (channel >= 0) {
      if (p.training && p.ranks) batch = merge_ranks(p, channel);
      const double variance =
          p.training ? batch.squares / fmax(batch.count, 1.0) : read(p.running_var, channel);
      stats = {p.training ? batch.mean : read(p.running_mean, channel),
               inverse_std(variance, p.eps)};
      counted = batch.count >= 2;
    }
    if (channel >= 0 && blockIdx.y == 0) {
      if (double* record = elements<double>(p.statistics)) {
        write_record(record, p.channels, channel, stats.mean, stats.invstd, batch.count);
      }
      if (!p.first_block_publishes) publish(p, channel, batch);
    }
    normalise_slice(p, tile, channel, stats);
  });

  if (!p.batches.data || !is_first_block()) return;
  if (p.first_block_publishes) {
    for (int64_t channel = threadIdx.x; channel < p.channels; channel += kThreads) {
      publish(p, channel, merge_ranks(p, channel));
    }
  }
  __syncthreads();
  if (threadIdx.x == 0 && counted) ++*elements<int64_t>(p.batches);
}

// The first of two launches. The plan that it returns says where the results are.
template <class Tile>
MomentsPlan start_partials(MomentsPlan plan, const Launch& launch) {
  const size_t bytes = sizeof(Moments<TileReal<Tile>>) * plan.tiling.slices * plan.channels;
  char* scratch = static_cast<char*>(launch.scratch(bytes + sizeof(int64_t)));
  plan.partials = scratch;
  plan.batches_copy = reinterpret_cast<int64_t*>(scratch + bytes);
  start(slice_moments_kernel<Tile>, plan.tiling.grid(), kSharedBytes<Tile>, plan, launch);
  return plan;
}

template <class Tile>
void statistics(const BatchNormStatistics& p, const Tiling& tiling, const Launch& launch) {
  MomentsPlan plan{p, tiling, static_cast<double*>(p.moments.data)};
  if (tiling.slices == 1) {
    return start(slice_moments_kernel<Tile>, tiling.grid(), kSharedBytes<Tile>, plan, launch);
  }
  plan = start_partials<Tile>(plan, launch);
  start(merge_moments_kernel<Tile>, dim3(tiling.grid().x), kSharedBytes<Tile>, plan, launch);
}

template <class Tile>
void normalise(const BatchNormNormalise& p, const Tiling& tiling, const Launch& launch) {
  const bool cumulative = p.training && p.cumulative;
  const auto* batches = cumulative ? static_cast<const int64_t*>(p.batches.data) : nullptr;
  NormalisePlan plan{p, tiling, nullptr, batches, cumulative && p.ranks};
  dim3 grid = tiling.grid();
  if (p.training && !p.ranks) {
    if (cumulative && fits_one_block(tiling)) {
      grid = dim3(1);
    } else if (cumulative || tiling.slices > 1) {
      const MomentsPlan first =
          start_partials<Tile>({p, tiling, nullptr, nullptr, batches}, launch);
      plan.partials = first.partials;
      plan.batches_before = first.batches_copy;
    }
  }
  start(normalise_kernel<Tile>, grid, kSharedBytes<Tile>, plan, launch);
}

}  // namespace
}  // namespace cuda

void run(const BatchNormStatistics& p, const Launch& launch) {
  const cuda::DeviceGuard guard(launch.device);
  cuda::with_tiling(p, false, true, [&](const cuda::Tiling& tiling, auto tag) {
    cuda::statistics<typename decltype(tag)::type>(p, tiling, launch);
  });
}

void run(const BatchNormNormalise& p, const Launch& launch) {
  const cuda::DeviceGuard guard(launch.device);
  const bool merges = p.training && !p.ranks;
  cuda::with_tiling(p, p.per_sample, merges, [&](const cuda::Tiling& tiling, auto tag) {
    cuda::normalise<typename decltype(tag)::type>(p, tiling, launch);
  });
}

}  // namespace ddpnorm
