// One thread's view of a tile, as weight_tiling.h lays it out. Both kinds have one interface.
//
// A thread works on kOutputs outputs, and element i of a pack belongs to number i % kOutputs. After
// `reduce`, each output of the tile is held by one thread, its owner.
#pragma once

#include "weight_pack.cuh"
#include "weight_tiling.h"

namespace ddpnorm::cuda {

struct Range {
  int64_t begin, end;
};

// A block's place in a tiling's grid. That is the launch's, unless several layers share the launch.
struct Block {
  __device__ unsigned index() const { return y * width + x; }

  unsigned x, y, width, height;
};

__device__ inline Range block_steps(const Tiling& tiling, const Block& block) {
  const int64_t begin = block.y * tiling.slice_steps;
  return {begin, smaller(begin + tiling.slice_steps, tiling.steps)};
}

__device__ inline int lane(const Tiling& tiling) { return threadIdx.x & (tiling.width - 1); }

// Each lane is a row. A position is the index of a column.
template <class T>
struct RowTile {
  using Element = T;
  static constexpr int kOutputs = 1;
  static constexpr bool kWalksAlongPacks = true;

  class Cursor {
   public:
    __device__ Cursor(const RowTile& tile, int64_t step)
        : tiling_(tile.tiling),
          row_(tile.output(lane(tiling_))),
          run_(step / tiling_.run_packs),
          pack_(step - run_ * tiling_.run_packs),
          runs_per_turn_(tiling_.depth / int(smaller(tiling_.run_packs, kThreads + 1))) {}

    __device__ Place place() const {
      const Shape& shape = tiling_.shape;
      const int64_t start = pack_ * kPackSize<T>;
      return {(run_ * shape.middle + row_) * shape.inner + start, run_ * shape.inner + start,
              row_ < 0 ? 0 : int(smaller(shape.inner - start, kPackSize<T>))};
    }

    // Moves on by the tiling's depth, without dividing.
    __device__ void advance() {
      run_ += runs_per_turn_;
      pack_ += tiling_.depth - runs_per_turn_ * tiling_.run_packs;
      if (pack_ >= tiling_.run_packs) ++run_, pack_ -= tiling_.run_packs;
    }

   private:
    const Tiling& tiling_;
    int64_t row_, run_, pack_;
    int runs_per_turn_;
  };

  // The output that `owner` holds, or -1.
  __device__ int64_t output(int owner) const {
    const int64_t row = index * tiling.width + owner;
    return owner < tiling.width && row < tiling.shape.middle ? row : -1;
  }

  __device__ static int64_t first_position(const Tiling& tiling, int64_t step) {
    return step / tiling.run_packs * tiling.shape.inner + step % tiling.run_packs * kPackSize<T>;
  }

  const Tiling& tiling;
  int64_t index;
};

// Each lane is a pack of columns. A position is the index of a row.
template <class T>
struct ColumnTile {
  using Element = T;
  static constexpr int kOutputs = kPackSize<T>;
  static constexpr bool kWalksAlongPacks = false;

  class Cursor {
   public:
    __device__ Cursor(const ColumnTile& tile, int64_t step) : tiling_(tile.tiling) {
      const Shape& shape = tiling_.shape;
      const auto [run, start] = tile.locate(lane(tiling_));
      place_ = {(run * shape.middle + step) * shape.inner + start, step,
                run < shape.outer ? int(smaller(shape.inner - start, kPackSize<T>)) : 0};
    }

    __device__ Place place() const { return place_; }

    __device__ void advance() {
      place_.offset += tiling_.depth * tiling_.shape.inner;
      place_.position += tiling_.depth;
    }

   private:
    const Tiling& tiling_;
    Place place_;
  };

  __device__ int64_t output(int owner) const {
    const auto [run, start] = locate(owner / kOutputs);
    const int64_t column = start + owner % kOutputs;
    const bool exists = run < tiling.shape.outer && column < tiling.shape.inner;
    return exists && owner < tiling.width * kOutputs ? run * tiling.shape.inner + column : -1;
  }

  __device__ static int64_t first_position(const Tiling&, int64_t step) { return step; }

  struct Location {
    int64_t run, start;  // indices of `outer` and `inner`
  };

  __device__ Location locate(int lane) const {
    const int64_t pack = index * tiling.width + lane;
    const int64_t run = pack / tiling.run_packs;
    return {run, (pack - run * tiling.run_packs) * kPackSize<T>};
  }

  const Tiling& tiling;
  int64_t index;
};

template <class Tile>
using TileReal = RealOf<typename Tile::Element>;

template <class Tile, Order kOrder = Order::kForward, class Body>
__device__ void for_each_tile(const Tiling& tiling, const Block& block, Body body) {
  for (int64_t index = block.x; index < tiling.tiles; index += block.width) {
    body(Tile{tiling, kOrder == Order::kForward ? index : tiling.tiles - 1 - index});
  }
}

// Calls `use(place, fetch(place))` for this thread's packs among `steps`, in order, with kInFlight
// fetches under way at a time. `fetch` is also given places of size 0.
template <int kInFlight, class Tile, class Fetch, class Use>
__device__ void walk(const Tile& tile, Range steps, Fetch fetch, Use use) {
  int64_t step = steps.begin + threadIdx.x / tile.tiling.width;
  for (typename Tile::Cursor cursor(tile, step); step < steps.end;) {
    Place places[kInFlight];
    decltype(fetch(Place{})) fetched[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      places[i] = cursor.place();
      if (step >= steps.end) places[i].size = 0;
      fetched[i] = fetch(places[i]);
      cursor.advance();
      step += tile.tiling.depth;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (places[i].size) use(places[i], fetched[i]);
    }
  }
}

// The same for a second pass: the last few steps come first.
template <int kInFlight, class Tile, class Fetch, class Use>
__device__ void walk_back(const Tile& tile, Range steps, Fetch fetch, Use use) {
  const int stretch = 2 * kInFlight * tile.tiling.depth;
  for (int64_t end = steps.end; end > steps.begin; end -= stretch) {
    walk<kInFlight>(tile, {larger(end - stretch, steps.begin), end}, fetch, use);
  }
}

}  // namespace ddpnorm::cuda
