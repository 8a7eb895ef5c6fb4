// How blocks and threads share a tensor: the launch heuristics.
//
// Every tensor is seen as [outer, middle, inner], and cut into packs along `inner`. A reduction has
// one output per row, which is an index of `middle`, or one per column, an index of (outer, inner).
// A tile is a few neighbouring outputs, and a step is one pack for each of a tile's lanes.
//
//   blockIdx.x   picks a tile                threadIdx.x % width   picks a lane of it
//   blockIdx.y   picks a slice of the steps  threadIdx.x / width   picks among the steps
//
// A tiling depends on the shape alone, never on the GPU or an address.
#pragma once

#include "launch.h"

namespace ddpnorm::cuda {

// Just under what an H100's 132 multiprocessors are sure to run at once, and twice that.
constexpr int64_t kResidentGrid = 128 * kResidentBlocks;
constexpr int64_t kFullGrid = 2 * kResidentGrid;
// Beyond this many, a block takes several tiles in turn.
constexpr int64_t kMaxTileBlocks = 4 * kFullGrid;
// A thread's packs: worth a block of their own, and not worth a second launch.
constexpr int64_t kFewestPacks = 4;
constexpr int64_t kPacksInOneLaunch = 16;

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

__host__ __device__ constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
__host__ __device__ constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }

struct Shape {
  int64_t outer, middle, inner;
};

struct Tiling {
  Shape shape;
  int64_t run_packs;  // packs along `inner`
  int width;          // lanes in a tile: a power of two
  int64_t tiles;

  // Steps come in groups, which are cut into parts. A segment is one part of one group. It lies in
  // one slice, and either a group or a slice has only one.
  int64_t groups, group_steps;
  int64_t parts = 1, part_steps = group_steps;
  int64_t slices = 1, slice_segments = groups;

  __host__ __device__ int64_t segments() const { return groups * parts; }
  __host__ __device__ int depth() const { return kThreads / width; }

  __host__ __device__ int64_t thread_packs() const {
    return groups * ceil_div(group_steps, depth());
  }  // in a tile
  __host__ __device__ dim3 grid() const { return dim3(smaller(tiles, kMaxTileBlocks), slices); }
};

// The least power of two that holds `count`, up to a block's threads.
__host__ __device__ constexpr int threads_for(int64_t count) {
  int threads = 1;
  while (threads < count && threads < kThreads) threads *= 2;
  return threads;
}

// An output per row, with `least_width` rows to a tile if there are as many. Not yet sliced.
__host__ __device__ inline Tiling tile_rows(Shape shape, int pack_size, int64_t groups,
                                            int least_width) {
  const int64_t run_packs = ceil_div(shape.inner, pack_size);
  const int64_t steps = groups ? shape.outer / groups * run_packs : 0;
  // Short rows leave threads for more rows. Many rows can share the cost of a block's reduction.
  const int spare_threads = kThreads / threads_for(steps);
  const int spare_rows = smaller(8, threads_for(ceil_div(shape.middle + 1, 2 * kFullGrid)));
  const int width =
      smaller(threads_for(shape.middle), larger(least_width, larger(spare_threads, spare_rows)));
  const int64_t tiles = ceil_div(shape.middle, width);
  return {shape, larger(run_packs, 1), width, tiles, groups, steps};
}

// An output per column, with a cache line to a tile if that leaves `enough_tiles`. Not yet sliced.
__host__ __device__ inline Tiling tile_columns(Shape shape, int pack_size, int64_t groups,
                                               int64_t enough_tiles) {
  const int64_t run_packs = ceil_div(shape.inner, pack_size);
  const int64_t lanes = shape.outer * run_packs;
  const int64_t steps = groups ? shape.middle / groups : 0;
  const int line = lanes >= 8 * enough_tiles ? 8 : 4;
  const int spare_threads = kThreads / threads_for(steps);
  const int one_output_a_thread = kThreads / pack_size;
  const int width =
      smaller(smaller(threads_for(lanes), one_output_a_thread), larger(line, spare_threads));
  return {shape, run_packs, width, ceil_div(lanes, width), groups, steps};
}

// Whether one block, taking the tiles in turn, would finish about as soon as a second launch.
__host__ __device__ inline bool fits_one_block(const Tiling& tiling) {
  const int64_t tile_cost = tiling.thread_packs() + kFewestPacks;  // its reduction, in packs
  return tiling.thread_packs() <= kPacksInOneLaunch && tiling.tiles * tile_cost <= 40;
}

// Cuts the steps into enough slices to fill the GPU, within the limits given.
__host__ __device__ inline Tiling sliced(Tiling tiling, int64_t most_slices,
                                         int64_t fewest_slices = 1) {
  const int64_t useful = smaller(kFullGrid / tiling.tiles, tiling.thread_packs() / kFewestPacks);
  const int64_t slices = larger(smaller(useful, most_slices), larger(fewest_slices, 1));
  if (slices == 1) return tiling;
  if (slices <= tiling.groups) {
    tiling.slice_segments = ceil_div(tiling.groups, slices);
  } else {
    const int64_t share = ceil_div(tiling.group_steps, slices / tiling.groups);
    tiling.part_steps = ceil_div(share, tiling.depth()) * tiling.depth();
    tiling.parts = ceil_div(tiling.group_steps, tiling.part_steps);
    tiling.slice_segments = 1;
  }
  tiling.slices = ceil_div(tiling.segments(), tiling.slice_segments);
  return tiling;
}

}  // namespace ddpnorm::cuda
