// How blocks and threads share a weight: spectral norm's launch heuristics.
//
// A weight is seen as [outer, middle, inner], and cut into packs along `inner`. A product has one
// output per row, which is an index of `middle`, or one per column, an index of (outer, inner). A
// tile is a few neighboring outputs, and a step is one pack for each of a tile's lanes.
//
//   blockIdx.x   picks tiles, in turn        threadIdx.x % width   picks a lane of a tile
//   blockIdx.y   picks a slice of the steps  threadIdx.x / width   picks among the steps
#pragma once

#include "grid.h"

namespace ddpnorm::cuda {

// A thread's packs: worth a block of their own, and not worth a second launch.
constexpr int64_t kFewestPacks = 4;
constexpr int64_t kPacksInOneLaunch = 16;

struct Shape {
  int64_t outer, middle, inner;
};

struct Tiling {
  Shape shape;
  int64_t run_packs;  // packs along `inner`
  int width, depth;   // lanes in a tile, and threads in a lane: powers of two
  int64_t tiles, steps;
  int64_t slice_steps = steps;
  int slices = 1, tile_blocks = 1;

  __host__ __device__ int64_t thread_packs() const { return ceil_div(steps, depth); }  // in a tile
  __host__ __device__ dim3 grid() const { return dim3(tile_blocks, slices); }
  __host__ __device__ int blocks() const { return tile_blocks * slices; }
};

// An output per row, all in one block. At least eight rows share each entry of the operand.
__host__ __device__ inline Tiling tile_rows(Shape shape, int pack_size) {
  const int64_t run_packs = ceil_div(shape.inner, pack_size), steps = shape.outer * run_packs;
  const int spare_threads = kThreads / threads_for(steps);
  const int width = smaller(threads_for(shape.middle), larger(8, spare_threads));
  return {shape, run_packs, width, kThreads / width, ceil_div(shape.middle, width), steps};
}

// An output per column, all in one block. A tile is a cache line wide, if that leaves many tiles.
__host__ __device__ inline Tiling tile_columns(Shape shape, int pack_size) {
  const int64_t run_packs = ceil_div(shape.inner, pack_size), lanes = shape.outer * run_packs;
  const int line = lanes >= 8 * 128 ? 8 : 4;
  const int spare_threads = kThreads / threads_for(shape.middle);
  const int one_output_a_thread = kThreads / pack_size;
  const int width =
      smaller(smaller(threads_for(lanes), one_output_a_thread), larger(line, spare_threads));
  return {shape, run_packs, width, kThreads / width, ceil_div(lanes, width), shape.middle};
}

// Whether one block, taking the tiles in turn, would finish about as soon as a second launch.
__host__ __device__ inline bool fits_one_block(const Tiling& tiling) {
  const int64_t tile_cost = tiling.thread_packs() + kFewestPacks;  // its reduction, in packs
  return tiling.thread_packs() <= kPacksInOneLaunch && tiling.tiles * tile_cost <= 40;
}

// Shares the tiles and steps among as many blocks as run at once, which is `slots`.
__host__ __device__ inline Tiling shared_out(Tiling tiling, int slots, int64_t most_slices) {
  const int64_t useful = smaller(slots / tiling.tiles, tiling.thread_packs() / kFewestPacks);
  const int64_t slices = larger(smaller(useful, most_slices), 1);
  tiling.slice_steps = ceil_div(tiling.thread_packs(), slices) * tiling.depth;
  tiling.slices = int(ceil_div(tiling.steps, tiling.slice_steps));
  tiling.tile_blocks = one_wave(tiling.tiles, slots);
  return tiling;
}

}  // namespace ddpnorm::cuda
