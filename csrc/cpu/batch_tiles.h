// Walks a batch in either layout, so that batch norm states each formula once.
//
// A strip is a range of channels, a piece is a range of positions, and a tile is where they cross.
#pragma once

#include <algorithm>
#include <functional>

#include "../batch_norm.h"
#include "parallel.h"
#include "storage.h"

namespace ddpnorm::DDPNORM_ISA {

struct Tile {
  int64_t piece;
  Range samples, channels, spatial;
};

// The steps of a kernel, in order. Any may be empty.
struct Steps {
  std::function<void(Range channels)> prepare;
  std::function<void(const Tile&)> reduce;
  std::function<void(Range channels)> finish;
  std::function<void(const Tile&)> apply;
};

class Tiling {
 public:
  static constexpr int64_t kMaxPlanarStrip = 128, kMaxStrip = 1024;
  static constexpr int64_t kGroup = 64;  // the most channels that prepare and finish get at once

  // If `per_sample`, no piece spans two samples.
  Tiling(const Batch& batch, bool per_sample)
      : samples(batch.samples),
        channels(batch.channels),
        spatial(batch.spatial),
        channels_last(batch.channels_last) {
    if (channels_last && !per_sample) spatial *= samples, samples = 1;
    // Tiles are large enough to stream well, and small enough to be summed in float32.
    const int64_t length = std::max<int64_t>(spatial, 1);
    if (channels_last) {
      strip_ = std::min(channels, kMaxStrip);
      spatial_block_ = std::clamp<int64_t>(std::max(65536 / strip_, length / 256 * 8), 32, 1024);
    } else {
      strip_ = std::clamp<int64_t>(ceil_div(2048, length), 1, kMaxPlanarStrip);
      spatial_block_ = ceil_div(ceil_div(length, ceil_div(length, 8192)), 64) * 64;
      if (!per_sample) sample_block_ = std::clamp<int64_t>(8192 / length, 1, 64);
    }
    const int64_t bytes = with_type(batch.input, [](auto* data) { return sizeof *data; });
    streams = samples * channels * spatial * bytes >= 16 << 20 &&
              (channels_last ? channels : spatial) * bytes % 64 == 0;
    // Long rows are a stream that the processor prefetches by itself, if they are in its cache.
    const int64_t row = channels * bytes, size = samples * spatial * row;
    if (channels_last && size >= (row > 2048 ? 16 : 2) << 20) {
      prefetched_rows = std::max<int64_t>(ceil_div(8192, row), 2);
    }
    pieces_per_sample = ceil_div(spatial, spatial_block_);
    pieces = ceil_div(samples, sample_block_) * pieces_per_sample;
  }

  Tile tile(int64_t strip, int64_t piece) const {
    return {piece, block(piece / pieces_per_sample, sample_block_, samples),
            block(strip, strip_, channels),
            block(piece % pieces_per_sample, spatial_block_, spatial)};
  }

  int64_t offset(int64_t sample, int64_t channel, int64_t position) const {
    return channels_last ? (sample * spatial + position) * channels + channel
                         : (sample * channels + channel) * spatial + position;
  }

  // Puts some channels' constants in the order in which the walks over T load them.
  template <class T, class A>
  void arrange(A* constants, int64_t count) const {
    if constexpr (kWidest<T, A> > kLanes<A>) {
      if (channels_last) Interleaved::arrange(constants, count);
    }
  }

  void run(const Steps& steps, const Launch& launch) const {
    const int threads = threads_for(samples * channels * spatial, launch);
    const int64_t strips = ceil_div(channels, strip_), groups = ceil_div(strip_, kGroup);
    const bool balanced = channels % (strip_ * threads) == 0;
    if (steps.reduce && (threads == 1 || balanced || strips >= 8 * threads)) {
      // One strip at a time, so that the second pass over it finds it in the cache.
      parallel_for(strips, threads, Order::kForward,
                   [&](int64_t strip) { run_strips(steps, {strip, strip + 1}, groups, 1); });
    } else {
      run_strips(steps, {0, strips}, groups, threads);
    }
  }

  int64_t samples, channels, spatial;
  bool channels_last;
  bool streams;  // outputs are too large for the cache, and are written in whole lines of it
  int64_t prefetched_rows = 0;
  int64_t pieces_per_sample, pieces;

 private:
  void run_strips(const Steps& steps, Range strips, int64_t groups, int threads) const {
    const auto on_channels = [&](const std::function<void(Range)>& step) {
      if (!step) return;
      const int team = channels * pieces < 1024 ? 1 : threads;
      parallel_for(strips.size() * groups, team, Order::kForward, [&](int64_t task) {
        const Range strip = block(strips.begin + task / groups, strip_, channels);
        const int64_t first = strip.begin + task % groups * kGroup;
        if (first < strip.end) step({first, std::min(first + kGroup, strip.end)});
      });
    };
    const auto on_tiles = [&](const std::function<void(const Tile&)>& step, Order order) {
      if (!step) return;
      parallel_for(strips.size() * pieces, threads, order, [&](int64_t task) {
        step(tile(strips.begin + task % strips.size(), task / strips.size()));
      });
    };
    on_channels(steps.prepare);
    on_tiles(steps.reduce, Order::kForward);
    on_channels(steps.finish);
    on_tiles(steps.apply, steps.reduce ? Order::kBackward : Order::kForward);
  }

  int64_t strip_, sample_block_ = 1, spatial_block_;
};

using PerChannel = double[Tiling::kGroup];

// W neighbouring channels of one sample.
template <int W>
struct Channels {
  static constexpr int width = W;
  int64_t sample, first;

  // `stride` is that of the samples, and 0 for an array that all samples share.
  template <class A>
  Lanes<A, W> load(const A* array, int64_t stride = 0) const {
    return DDPNORM_ISA::load<A, W>(array + sample * stride + first);
  }
};

// W neighbouring elements: of one position if kOnePosition, and otherwise of one channel.
template <class A, int W, bool kOnePosition>
struct Elements {
  using Vector = Lanes<A, W>;
  int64_t offset, position;
  bool stream;
  int64_t next_band = 0;  // the distance to prefetch at, if any

  template <class T>
  Vector load(const T* array) const {
    // A band's rows are too short, and too many, for the processor to prefetch by itself.
    if (W > 1 && next_band) __builtin_prefetch(array + offset + next_band, 0, 2);
    return DDPNORM_ISA::load<A, W>(array + offset);
  }

  template <class T>
  void store(T* array, Vector value) const {
    DDPNORM_ISA::store<W>(array + offset, value, stream);
  }

  // `value` where the mask is set, and 0 elsewhere.
  Vector keep(const uint8_t* mask, Vector value) const {
    if constexpr (kOnePosition || W == 1) {
      return mask[position] ? value : Vector{};
    } else if constexpr (std::is_same_v<Vector, Interleaved>) {
      Vec<uint16_t, W / 2> raw;
      std::memcpy(&raw, mask + position, W);
      const auto flags = convert<uint32_t, uint16_t, W / 2>(raw);
      return {(flags & 0xff) != 0 ? value.even : 0, flags >> 8 != 0 ? value.odd : 0};
    } else {
      const auto flags = Vec<int32_t, W>(DDPNORM_ISA::load<uint32_t, W>(mask + position));
      return convert<A, int32_t, W>(flags) != 0 ? value : Vector{};
    }
  }
};

// Both layouts go in bands of `band` positions or samples, which share one load of their channels'
// constants. Each walk calls visit(Channels, each), and each(body) then covers the band.

// Calls body(Elements).
template <class T, class A, class Visit>
void walk_channels_last(const Tiling& tiling, const Tile& tile, int64_t band, bool stream,
                        Visit visit) {
  const int64_t sample = tile.samples.begin, channels = tiling.channels;
  if (stream) band = 2;  // few lines may be part-written at once
  const int64_t next_band =
      tiling.prefetched_rows ? std::max(band, tiling.prefetched_rows) * channels : 0;
  for (int64_t row = tile.spatial.begin; row < tile.spatial.end; row += band) {
    const int64_t first = sample * tiling.spatial + row;
    const int64_t last = first + std::min(band, tile.spatial.end - row);
    for_lanes<A, kWidest<T, A>>(tile.channels.size(), [&](auto width, int64_t i) {
      const int64_t channel = tile.channels.begin + i;
      visit(Channels<width>{sample, channel}, [&](auto body) {
        for (int64_t position = first; position < last; ++position) {
          body(
              Elements<A, width, true>{position * channels + channel, position, stream, next_band});
        }
      });
    });
  }
}

// Calls body(at) for each contiguous run, where at(width, i) gives the run's Elements.
template <class A, class Visit>
void walk_planar(const Tiling& tiling, const Tile& tile, int64_t band, bool stream, Visit visit) {
  if (tile.spatial.size() >= 512)
    band = 1;  // a long run has nothing to gain, and prefetches better alone
  for (int64_t first = tile.samples.begin; first < tile.samples.end; first += band) {
    const int64_t last = std::min(first + band, tile.samples.end);
    for (int64_t channel = tile.channels.begin; channel < tile.channels.end; ++channel) {
      visit(Channels<1>{first, channel}, [&](auto body) {
        for (int64_t sample = first; sample < last; ++sample) {
          const int64_t position = sample * tiling.spatial + tile.spatial.begin;
          const int64_t offset =
              (sample * tiling.channels + channel) * tiling.spatial + tile.spatial.begin;
          body([=](auto width, int64_t i) {
            return Elements<A, width, false>{offset + i, position + i, stream};
          });
        }
      });
    }
  }
}

// A band's rows are often a power of two apart, so more of them would evict each other from L1.
constexpr int64_t kMapBand = 4, kReduceBand = 8;

// bind(channels) loads their constants, and returns the function to call on their Elements.
template <class T, class Bind>
[[gnu::flatten]] void map(const Tiling tiling, const Tile tile, const Bind bind) {
  using A = Wide<T>;
  if (tiling.channels_last) {
    walk_channels_last<T, A>(tiling, tile, kMapBand, tiling.streams,
                             [&](auto channels, auto each) { each(bind(channels)); });
  } else {
    walk_planar<A>(tiling, tile, kMapBand, tiling.streams, [&](auto channel, auto each) {
      each([&, body = bind(channel)](auto at) {
        for_lanes<A, kWidest<T, A>>(tile.spatial.size(),
                                    [&](auto width, int64_t i) { body(at(width, i)); });
      });
    });
  }
  if (tiling.streams) finish_streaming();
}

// Like map(), for a function that returns a Pair. Writes the tile's two sums for each channel.
template <class T, class A, class Bind>
[[gnu::flatten]] void reduce(const Tiling tiling, const Tile tile, Pair<double*> result,
                             const Bind bind) {
  const int64_t first = tile.channels.begin, count = tile.channels.size();
  if (tiling.channels_last) {
    alignas(kVectorBytes) A firsts[Tiling::kMaxStrip], seconds[Tiling::kMaxStrip];
    std::fill_n(firsts, count, 0);
    std::fill_n(seconds, count, 0);
    walk_channels_last<T, A>(tiling, tile, kReduceBand, false, [&](auto channels, auto each) {
      constexpr int W = channels.width;
      Pair<Lanes<A, W>> band{};
      each([&, term = bind(channels)](auto at) { band += term(at); });
      const int64_t i = channels.first - first;
      store<W>(firsts + i, load<A, W>(firsts + i) + band.first);
      store<W>(seconds + i, load<A, W>(seconds + i) + band.second);
    });
    if constexpr (kWidest<T, A> > kLanes<A>) {
      Interleaved::unarrange(firsts, count);
      Interleaved::unarrange(seconds, count);
    }
    std::copy_n(firsts, count, result.first + first);
    std::copy_n(seconds, count, result.second + first);
  } else {
    std::fill_n(result.first + first, count, 0);
    std::fill_n(result.second + first, count, 0);
    walk_planar<A>(tiling, tile, kReduceBand, false, [&](auto channel, auto each) {
      Pair<Sum<A>> band{};
      each([&, term = bind(channel)](auto at) {
        accumulate<A, kWidest<T, A>>(band, tile.spatial.size(),
                                     [&](auto width, int64_t i) { return term(at(width, i)); });
      });
      result.first[channel.first] += band.first.total();
      result.second[channel.first] += band.second.total();
    });
  }
}

}  // namespace ddpnorm::DDPNORM_ISA
