// Batch norm's statistics and normalization.
//
// One kernel measures a batch, normalizes it, or does both. It does both if a block has a tile to
// itself. Otherwise a small launch comes between the two, and merges the slices or the ranks.
#include "batch_moments.cuh"
#include "batch_transform.cuh"
#include "kernels.h"
#include "workspace.h"

namespace ddpnorm {
namespace cuda {
namespace {

struct Plan : BatchNormNormalize {
  BatchTiling tiling;
  bool measures, normalizes;
  Array partials;     // Moments [slices, channels], if they are merged
  Array own_moments;  // the record, if that is all that is wanted
  Tag tag;            // for that record
  float narrow_slope = float(negative_slope);
};

// A channel's entries in the `moments` record.
struct Summary {
  double mean, squares, count;
};

template <class Real>
__device__ Summary summarize(const Moments<Real>& moments) {
  // An overflowed variance would give an output that is finite and wrong.
  const double squares = is_finite(moments.squares) ? moments.squares : NAN;
  return {double(moments.high) + moments.low, squares, moments.count};
}

__device__ void write_record(const Array& record, int64_t channels, int64_t channel, double first,
                             double second, double count) {
  if (!record.data) return;
  elements<double>(record)[channel] = first;
  elements<double>(record)[channels + channel] = second;
  if (channel == 0) elements<double>(record)[2 * channels] = count;
}

__device__ double inverse_std(double variance, double eps) {
  return variance + eps == 0 ? 0 : rsqrt(variance + eps);
}

// How the running statistics move. Only a merge may read the count, which the last launch writes.
struct Update {
  double factor;
  bool dithers = false;
  int64_t batches = 0;  // with this one
};

__device__ void publish(const Plan& p, int64_t channel, const Summary& batch, Update update) {
  if (!p.running_mean.data || batch.count < 2) return;
  const auto moved = [&](const Array& running, double target) {
    const double old = read(running, channel);
    const double next = (1 - update.factor) * old + update.factor * target;
    return update.dithers ? dithered(running.dtype, old, next, update.batches) : next;
  };
  const double mean = moved(p.running_mean, batch.mean);
  const double variance = moved(p.running_var, batch.squares / (batch.count - 1));
  if (is_finite_in(p.running_mean.dtype, mean) && is_finite_in(p.running_var.dtype, variance)) {
    write(p.running_mean, channel, mean);
    write(p.running_var, channel, variance);
  }
}

// All that is done once with a channel's moments, when they are complete.
__device__ ChannelStatistics settle(const Plan& p, int64_t channel, const Summary& batch,
                                    Update update) {
  write_record(p.own_moments, p.channels, channel, batch.mean, batch.squares, batch.count);
  const double invstd = inverse_std(batch.squares / fmax(batch.count, 1.0), p.eps);
  write_record(p.statistics, p.channels, channel, batch.mean, invstd, batch.count);
  publish(p, channel, batch, update);
  return {batch.mean, invstd};
}

// Done by the last launch, since all the blocks of a merge may read `batches`.
__device__ void count_batch(const Plan& p, double count) {
  if (p.batches.data && count >= 2) ++*elements<int64_t>(p.batches);
}

// An output's statistics, in a launch that doesn't measure. `is_first` holds in one slice.
__device__ ChannelStatistics look_up(const Plan& p, int64_t output, bool is_first) {
  const int64_t channel = channel_of(p, output);
  if (p.training || p.stage == Stage::kOutput) {
    if (is_first && output == 0) count_batch(p, elements<double>(p.statistics)[2 * p.channels]);
    return ChannelStatistics::in(p.statistics, p.channels, channel);
  }
  const double mean = read(p.running_mean, channel);
  const double invstd = inverse_std(read(p.running_var, channel), p.eps);
  if (is_first && output == channel)
    write_record(p.statistics, p.channels, channel, mean, invstd, 0);
  return {mean, invstd};
}

template <class Tile>
__device__ void normalize(const Plan& p, const Tile& tile, ChannelStatistics stats) {
  using Own = Affine<typename Tile::Real>;
  const auto outputs = tile.scatter(tile.output < 0 ? Own{} : Own::of(p, tile.output, stats));
  const Variant<Tile> variant{p, p.narrow_slope};
  struct Fetched {
    typename Tile::Raw input, residual;
  };
  const auto fetch = [&](auto place) {
    Fetched in{};
    in.input = Tile::load(p.input, place);
    if (variant.has_residual()) in.residual = Tile::load(p.residual, place);
    return in;
  };
  constexpr int kSteps = Tile::kInFlight / (Tile::kind == Kind::kAny ? 2 : 1);
  tile.template walk<kSteps, Order::kBackward>(fetch, [&](auto place, const Fetched& in) {
    const auto values = variant.forward(outputs, in.input, in.residual);
    Tile::store(p.output, place, variant.keep(tile.real_elements(p.mask, place), values));
  });
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) forward_kernel(const Plan p) {
  using Partial = Moments<typename Tile::Real>;
  if (p.own_moments.data && is_first_thread()) write_tag(p.own_moments, p.channels, p.tag);
  const Order order = p.measures ? Order::kForward : Order::kBackward;
  for_each_task<Tile>(p.tiling, order, [&](const Tile& tile) {
    const Partial moments = p.measures ? measure(p, tile) : Partial{};
    ChannelStatistics stats{};
    if (tile.output >= 0) {
      if (!p.measures) {
        stats = look_up(p, tile.output, tile.slice == 0);
      } else if (p.partials.data) {
        elements<Partial>(p.partials)[tile.slice * p.channels + tile.output] = moments;
      } else {
        stats = settle(p, tile.output, summarize(moments), {p.momentum});
        if (tile.output == 0) count_batch(p, moments.count);
      }
    }
    if (p.normalizes) normalize(p, tile, stats);
  });
}

__device__ Update update_in_merge(const Plan& p) {
  const int64_t batches = p.batches.data ? *elements<int64_t>(p.batches) + 1 : 0;
  return {p.cumulative ? 1 / double(batches) : p.momentum, true, batches};
}

template <class Real>
__global__ void __launch_bounds__(kThreads) merge_slices_kernel(const Plan p) {
  const RowMerge merge(p.tiling.slices, p.channels);
  Moments<Real> moments{};
  int64_t exact_count = 0;
  merge.for_each_row([&](int64_t slice, int64_t channel) {
    const auto partial = elements<Moments<Real>>(p.partials)[slice * p.channels + channel];
    moments = moments + partial;
    exact_count += int(partial.count);
  });
  Summary batch = summarize(reduce(moments, merge.width));
  batch.count = double(reduce(exact_count, merge.width));
  if (merge.owns()) settle(p, merge.column(), batch, update_in_merge(p));
}

__global__ void __launch_bounds__(kThreads) merge_ranks_kernel(const Plan p) {
  const int64_t channel = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (channel >= p.channels) return;
  Moments<double> total{};
  const double* record = elements<double>(p.moments);
  for (int64_t rank = 0; rank < p.ranks; ++rank, record += record_size(p.channels)) {
    total = total + Moments<double>{record[2 * p.channels], record[channel], 0,
                                    record[p.channels + channel]};
  }
  double* const verdict = channel == 0 ? elements<double>(p.verdict) : nullptr;
  const bool tags_agree = compare_tags(p.moments, p.ranks, p.channels, true, verdict);
  settle(p, channel, tags_agree ? summarize(total) : Summary{NAN, NAN, 0}, update_in_merge(p));
}

// Ends Stage::kStatistics, with what the launch that normalizes would have done.
__global__ void __launch_bounds__(kThreads) end_stage_kernel(const Plan p) {
  const int64_t channel = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (channel >= p.channels) return;
  look_up(p, channel, true);
  elements<double>(p.affine)[channel] = read_or(p.weight, channel, 1);
  elements<double>(p.affine)[p.channels + channel] = read_or(p.bias, channel, 0);
}

void start_pass(const Plan& p, const Launch& launch) {
  const Kind kind = p.normalizes ? kind_of(p, p.residual.data) : Kind::kPlain;
  with_tile(p, p.tiling, kind, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    const size_t bytes = sizeof(Moments<typename Tile::Real>) * (p.measures ? Tile::kOutputs : 1);
    start(forward_kernel<Tile>, p.tiling.blocks, bytes * kThreads, p, launch);
  });
}

bool is_float64(const Batch& batch) { return batch.input.dtype == DType::kFloat64; }

size_t moments_bytes(const Batch& batch) {
  return is_float64(batch) ? sizeof(Moments<double>) : sizeof(Moments<float>);
}

void reserve_partials(Plan& p, Workspace& workspace) {
  workspace.reserve(p.partials, moments_bytes(p) * p.tiling.slices * p.channels);
}

// Measures, and then settles each channel.
void start_measuring(const Plan& p, const Launch& launch) {
  start_pass(p, launch);
  if (!p.partials.data) return;
  start(is_float64(p) ? merge_slices_kernel<double> : merge_slices_kernel<float>,
        RowMerge(p.tiling.slices, p.channels).blocks(), moments_bytes(p) * kThreads, p, launch);
}

void align_inputs(Plan& p, const BatchTiling& tiling, Workspace& workspace) {
  if (tiling.packing == Packing::kElements) return;
  workspace.align(p.input, tiling.bytes), workspace.align(p.residual, tiling.bytes);
}

}  // namespace
}  // namespace cuda

void run(const BatchNormStatistics& given, const Launch& launch) {
  using namespace cuda;
  const DeviceGuard guard(launch.device);
  Plan p{{given}, tile_batch(given, false, true, guard.slots()), true, false};
  p.own_moments = given.moments, p.tag = given.tag;
  Workspace workspace;
  align_inputs(p, p.tiling, workspace);
  if (p.tiling.slices > 1) reserve_partials(p, workspace);
  workspace.open(launch);
  start_measuring(p, launch);
}

void run(const BatchNormNormalize& given, const Launch& launch) {
  using namespace cuda;
  const DeviceGuard guard(launch.device);
  const bool measures = given.training && !given.ranks;
  Plan p{with_weights(given), tile_batch(given, false, measures, guard.slots()), measures};
  const BatchTiling last = p.per_sample ? tile_batch(p, true, false, guard.slots()) : p.tiling;
  const bool reads_count =
      p.cumulative || has_16_bits(p.running_mean.dtype) || has_16_bits(p.running_var.dtype);
  const bool in_one_launch = measures && p.tiling.slices == 1 && !p.per_sample && !reads_count;

  Workspace workspace;
  align_inputs(p, p.tiling, workspace);  // which takes whole packs wherever `last` does
  if (p.training && !in_one_launch && !p.statistics.data) {
    workspace.reserve(p.statistics, sizeof(double) * (2 * p.channels + 1));
  }
  if (measures && !in_one_launch) reserve_partials(p, workspace);
  workspace.open(launch);

  if (measures && !in_one_launch) start_measuring(p, launch);
  if (p.training && p.ranks) {
    start(merge_ranks_kernel, ceil_div(p.channels, kThreads), 0, p, launch);
  }
  if (p.stage == Stage::kStatistics) {
    if (in_one_launch) start_pass(p, launch), p.batches = {};  // which has counted the batch
    return start(end_stage_kernel, ceil_div(p.channels, kThreads), 0, p, launch);
  }
  p.tiling = last, p.measures = in_one_launch, p.normalizes = true;
  start_pass(p, launch);
}

}  // namespace ddpnorm
