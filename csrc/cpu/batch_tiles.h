// Cuts a batch into tiles, and shares them among threads.
//
// A strip is a range of channels, a piece is a range of positions, and a tile is where they cross.
#pragma once

#include <algorithm>
#include <new>

#include "../batch_norm.h"
#include "parallel.h"
#include "storage.h"

namespace ddpnorm::DDPNORM_ISA {

struct Tile {
  int64_t piece;
  Range samples, channels, spatial;
  int64_t next = 0;  // how far on in memory the same thread's next tile starts, if that matters
};

// Holds a lambda, like std::function but with no allocation, which a small layer would notice.
template <class Argument>
class Step {
 public:
  template <class Body>
  void operator=(Body body) {
    static_assert(sizeof body <= sizeof body_ && std::is_trivially_destructible_v<Body>);
    new (body_) Body(body);
    call_ = [](const void* body, Argument argument) {
      (*static_cast<const Body*>(body))(argument);
    };
  }

  explicit operator bool() const { return call_; }
  void operator()(Argument argument) const { call_(body_, argument); }

 private:
  void (*call_)(const void*, Argument) = nullptr;
  alignas(std::max_align_t) char body_[128];
};

// The steps of a kernel, in order. Any may be empty.
struct Steps {
  Step<Range> prepare;
  Step<const Tile&> reduce;
  Step<Range> finish;
  Step<const Tile&> apply;
};

class Tiling {
 public:
  static constexpr int64_t kMaxPlanarStrip = 128, kMaxStrip = 1024;
  static constexpr int64_t kGroup = 64;  // the most channels that prepare and finish get at once
  // Rows that are walked side by side. They are often a power of two apart, so more of them would
  // evict each other from L1.
  static constexpr int kBand = 4;

  // If `per_sample`, no piece spans two samples. Unless it `reduces`, tiles follow memory's order.
  [[gnu::noinline]] Tiling(const Batch& batch, bool per_sample, bool reduces)
      : samples(batch.samples),
        channels(batch.channels),
        spatial(batch.spatial),
        channels_last(batch.channels_last) {
    if (channels_last && !per_sample) spatial *= samples, samples = 1;
    // Tiles are large enough to stream well, and small enough to be summed in float32.
    const int64_t length = std::max<int64_t>(spatial, 1);
    const int64_t bytes = with_type(batch.input, [](auto* data) { return sizeof *data; });
    if (channels_last) {
      strip_ = std::min(channels, kMaxStrip);
      // A piece costs as much as some tens of rows. An even number of them suits more teams.
      const int64_t rows = std::clamp<int64_t>(std::max(65536 / strip_, length / 32), 192, 1024);
      const int64_t parts = length <= 64 ? 1 : ceil_div(length, 2 * rows) * 2;
      spatial_block_ = ceil_div(length, parts * 8) * 8;
    } else {
      strip_ = std::clamp<int64_t>(ceil_div(2048, length), 1, kMaxPlanarStrip);
      spatial_block_ = ceil_div(ceil_div(length, ceil_div(length, 8192)), 64) * 64;
      if (!reduces) strip_ = std::clamp<int64_t>(8192 / length, 1, channels);
      const int64_t run = reduces ? length : length * strip_;
      if (!per_sample) sample_block_ = std::clamp<int64_t>(8192 / run, 1, 64);
    }
    const int64_t size = samples * channels * spatial * bytes;
    streams = size >= 16 << 20 && (channels_last ? channels : spatial) * bytes % 64 == 0;
    // One thread gets much more from memory than the processor's own prefetching asks for. A
    // reduction walks in bands, which that follows badly, so it gains as soon as L2 is too small.
    if (size >= (reduces ? 1 : 6) << 20) {
      prefetched_rows = ceil_div(8192, kBand * channels * bytes) * kBand;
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

  [[gnu::noinline]] void run(const Steps& steps, const Launch& launch) const {
    const int threads = threads_for(samples * channels * spatial, launch);
    const int64_t strips = ceil_div(channels, strip_), groups = ceil_div(strip_, kGroup);
    const bool balanced = channels % (strip_ * threads) == 0;
    if (steps.reduce && !channels_last && (threads == 1 || balanced || strips >= 8 * threads)) {
      // One strip at a time, so that the second pass over it finds it in the cache. Channels-last
      // strips share pages, where threads would prefetch each other's lines.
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
  int64_t offset(const Tile& tile) const {
    return offset(tile.samples.begin, tile.channels.begin, tile.spatial.begin);
  }

  void run_strips(const Steps& steps, Range strips, int64_t groups, int threads) const {
    const auto on_channels = [&](const Step<Range>& step) {
      if (!step) return;
      const int team = channels * pieces < 1024 ? 1 : threads;
      parallel_for(strips.size() * groups, team, Order::kForward, [&](int64_t task) {
        const Range strip = block(strips.begin + task / groups, strip_, channels);
        const int64_t first = strip.begin + task % groups * kGroup;
        if (first < strip.end) step({first, std::min(first + kGroup, strip.end)});
      });
    };
    const auto on_tiles = [&](const Step<const Tile&>& step, Order order) {
      if (!step) return;
      const int64_t tasks = strips.size() * pieces;
      const auto tile_of = [&](int64_t task) {
        if (task < 0 || task == tasks) return tile(strips.end, task < 0 ? pieces - 1 : 0);
        return tile(strips.begin + task % strips.size(), task / strips.size());
      };
      parallel_for(tasks, threads, order, [&](int64_t task) {
        Tile own = tile_of(task);
        if (prefetched_rows) {
          own.next = offset(tile_of(order == Order::kForward ? task + 1 : task - 1)) - offset(own);
        }
        step(own);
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

}  // namespace ddpnorm::DDPNORM_ISA
