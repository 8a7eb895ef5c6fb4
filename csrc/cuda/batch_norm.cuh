// What batch norm's forward and backward share.
//
// Channels are the rows of [samples, channels, spatial], or the columns of a channels-last
// [1, samples * spatial, channels]. Either way, a position is an index of the mask. With an affine
// map per sample, each sample is a group of steps.
//
// A tile with one slice is reduced and then used by the same block, in one launch. Otherwise a
// first launch leaves partial results, and each block of the second merges those of its own tile.
#pragma once

#include <algorithm>

#include "batch_norm.h"
#include "block.cuh"
#include "tile.cuh"

namespace ddpnorm::cuda {

template <class Tile>
struct Tag {
  using type = Tile;
};

// `merges` says that each block will need its channels' totals over all slices.
inline Tiling sliced_batch(const Tiling& tiling, int64_t count, size_t element_bytes, bool merges) {
  if (!merges) return sliced(tiling, kFullGrid);
  if (tiling.thread_packs() <= kPacksInOneLaunch) return tiling;
  // Each slice reads 16 bytes a channel from every slice. At `even` slices, that is as much as its
  // own data. Stay at a quarter of that cost, unless the GPU would have room for more blocks.
  const int64_t even = int64_t(std::sqrt(double(count) * element_bytes / 16));
  const int64_t most = std::clamp(kResidentGrid / tiling.tiles, even / 2, even);
  // A slice counts in float32, which is exact to 2^24, and rounding to groups can double a slice.
  return sliced(tiling, most, ceil_div(count, 1 << 22));
}

// Calls `body(tiling, tag)`, where the tag's `type` is the kind of tile.
template <class Body>
void with_tiling(const Batch& batch, bool per_sample, bool merges, Body body) {
  dispatch(batch.input.dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t groups = per_sample ? batch.samples : 1;
    const int64_t count = batch.samples * batch.spatial;
    if (batch.channels_last) {
      const Tiling tiling = tile_columns({1, count, batch.channels}, kPackSize<T>, groups, 4);
      body(sliced_batch(tiling, count, sizeof(T), merges), Tag<ColumnTile<T>>{});
    } else {
      const Shape shape{batch.samples, batch.channels, batch.spatial};
      const Tiling tiling = tile_rows(shape, kPackSize<T>, groups, 1);
      body(sliced_batch(tiling, count, sizeof(T), merges), Tag<RowTile<T>>{});
    }
  });
}

// A bit for each element of a pack that exists and is not masked out.
template <class Tile>
__device__ unsigned real_elements(const Batch& batch, const Place& place) {
  const unsigned existing = (1u << place.size) - 1;
  if (!batch.mask.data || !existing) return existing;
  const uint8_t* mask = elements<uint8_t>(batch.mask) + place.position;
  if constexpr (Tile::kWalksAlongPacks) {
    unsigned real = 0;
#pragma unroll
    for (int i = 0; i < kPackSize<typename Tile::Element>; ++i) {
      if (i < place.size && mask[i]) real |= 1u << i;
    }
    return real;
  } else {
    return *mask ? existing : 0;
  }
}

struct ChannelStatistics {
  double mean, invstd;
};

// xhat * weight + bias, as (input - centre) * scale + shift. The backward repeats the forward's
// arithmetic exactly, so both see the same side of an activation's kink.
template <class Real>
struct Affine {
  __device__ static Affine of(const Transform& transform, int64_t index, ChannelStatistics stats) {
    const Real centre = Real(stats.mean);
    const double scale = stats.invstd * read_or(transform.weight, index, 1);
    const double shift = read_or(transform.bias, index, 0) - (stats.mean - centre) * scale;
    return {centre, Real(scale), Real(shift)};
  }

  __device__ Real operator()(Real input) const { return fma(input - centre, scale, shift); }

  Real centre, scale, shift;
};

// What the activation is given. `channels[i]` is an Affine, or derives from one.
template <class T, class Channel, int kOutputs>
__device__ Values<T> preactivation(const Transform& transform,
                                   const Registers<Channel, kOutputs>& channels, Values<T> values,
                                   const Pack& residual) {
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) values[i] = channels[i % kOutputs](values[i]);
  if (transform.residual.data) {
    const Values<T> added = decode<T>(residual);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) values[i] += added[i];
  }
  return values;
}

template <class Real>
__device__ Real sigmoid(Real value) {
  return 1 / (1 + exp(-value));
}

template <class Real, int kSize>
__device__ Registers<Real, kSize> zero_unless(unsigned real, Registers<Real, kSize> values) {
  if (real != (1u << kSize) - 1) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = real >> i & 1 ? values[i] : 0;
  }
  return values;
}

}  // namespace ddpnorm::cuda
