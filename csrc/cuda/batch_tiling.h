// How blocks and threads share a batch: batch norm's launch heuristics.
//
// A batch is seen as [groups, runs, lanes, run_packs] packs. A thread stays in one lane, and so
// keeps that lane's constants in registers, while it takes steps along `runs` and `run_packs`.
//
//                   runs                lanes             run_packs
//   planar          samples             channels          a channel's map
//   channels last   samples * spatial   a position's row  1
//   small maps      samples             a sample's row    1
//
// There is one group, and an output for each channel. With an affine map per sample, each sample is
// a group with outputs of its own, so the kernels' loops are the same.
//
// A tile is a few neighboring lanes, a slice is a range of steps, and a task is where they cross.
#pragma once

#include <numeric>

#include "batch_norm.h"
#include "grid.h"

namespace ddpnorm::cuda {

enum class Packing {
  kRows,      // 16 bytes of one output
  kColumns,   // 16 bytes, whose elements may each have another output
  kElements,  // one element, where rows aren't whole packs
};

// The loads that a thread starts before it waits for one. A turn of a loop is that many.
constexpr int loads_in_flight(Packing packing) { return packing == Packing::kElements ? 16 : 8; }

// Up to this many turns, a block is done with a whole tile sooner than two more launches would be.
constexpr int kTurnsInOneLaunch = 4;
constexpr int kShortSlice = 4;  // turns

struct BatchTiling {
  bool reduces_in_one_block() const { return slices == 1 && groups == 1; }

  Packing packing;
  size_t bytes;  // of the batch
  int64_t packs;
  bool planar;
  int fold = 1;  // neighboring columns that share an output: the size of a small map
  int64_t groups, lanes, run_packs = 1, steps;
  int64_t outputs;

  int width, depth;  // lanes in a tile, and threads in a lane
  int tile_outputs;
  int64_t tiles, slices, slice_steps;
  int blocks;
  int64_t block_tasks;
};

namespace detail {

inline BatchTiling view(const Batch& batch, bool per_sample, int element_bytes, int pack_size) {
  BatchTiling t{};
  t.groups = per_sample ? larger(batch.samples, 1) : 1;
  t.outputs = t.groups * batch.channels;
  t.steps = batch.samples / t.groups;

  // A map that is under a cache line, or isn't whole packs, is best read along with its neighbors.
  const int64_t spatial = batch.spatial, shared_packs = spatial / std::gcd(spatial, pack_size);
  const bool is_small = shared_packs <= (spatial % pack_size ? kThreads : 7);
  const bool folds = !batch.channels_last && is_small && spatial > 0 && pack_size > 1 &&
                     batch.channels * spatial % pack_size == 0 && t.groups == 1 && !batch.mask.data;
  t.planar = !batch.channels_last && !folds;
  if (folds) t.fold = int(spatial);

  const int64_t row = t.planar ? spatial : batch.channels * t.fold;
  if (row % pack_size) pack_size = 1;
  t.packing = pack_size == 1 ? Packing::kElements : t.planar ? Packing::kRows : Packing::kColumns;
  t.lanes = t.planar ? batch.channels : row / pack_size;
  if (t.planar) t.run_packs = larger(row / pack_size, 1);
  t.steps *= t.planar ? row / pack_size : spatial / t.fold;
  t.packs = t.groups * t.lanes * t.steps;
  t.bytes = t.packs * pack_size * element_bytes;
  return t;
}

inline void choose_width(BatchTiling& t, int element_bytes, int slots) {
  const int64_t lanes = t.groups * t.lanes, turn = loads_in_flight(t.packing);
  const int columns = t.packing == Packing::kColumns ? 16 / element_bytes : 1;
  const auto turns = [&](int width) { return ceil_div(t.steps, kThreads / width * turn); };

  int width = 1;
  if (!t.planar) {
    // A cache line of each row, or half of one if that lets a single launch do everything.
    const int line = 128 / (columns * element_bytes), least = t.fold / std::gcd(t.fold, columns);
    width = lanes <= line * 3 / 2 ? int(lanes) : line;
    if (turns(width) > kTurnsInOneLaunch && turns(line / 2) <= kTurnsInOneLaunch) width = line / 2;
    // A line of 16-bit values has so many outputs that, beside a short slice, their partial sums
    // and constants are a share of the traffic. Half a line halves those.
    const bool is_sliced_short =
        turns(width) > kTurnsInOneLaunch && turns(width) * lanes <= kShortSlice * slots * width;
    if (element_bytes == 2 && t.fold == 1 && width == line && is_sliced_short) width = line / 2;
    width = ceil_div(width, least) * least;
  }
  // Widen the tile while threads are idle, or while blocks would take many short tasks in turn.
  while (width < lanes && 2 * width <= kThreads && 2 * width * columns <= kThreads * t.fold) {
    const int depth = kThreads / width;
    const bool is_short = t.steps < depth * turn * (depth > 8 ? kTurnsInOneLaunch : 1);
    if (2 * t.steps > depth && !(is_short && lanes > int64_t{width} * slots)) break;
    width *= 2;
  }
  t.width = width, t.depth = kThreads / width;
  t.tile_outputs = width * columns / t.fold;
  t.tiles = ceil_div(lanes, width);
}

inline void choose_slices(BatchTiling& t, int64_t count, bool reduces, int slots) {
  const int64_t turns = t.steps / (t.depth * loads_in_flight(t.packing));
  int64_t slices = reduces && turns <= kTurnsInOneLaunch ? 1 : smaller(slots / t.tiles, turns);
  slices = larger(slices, count / (1 << 23) + 1);  // a slice counts in float32, exact to 2^24
  t.slice_steps = larger(ceil_div(t.steps, slices * t.depth), 1) * t.depth;
  t.slices = larger(ceil_div(t.steps, t.slice_steps), 1);
  t.blocks = one_wave(t.tiles * t.slices, slots);
  t.block_tasks = ceil_div(t.tiles * t.slices, t.blocks);
}

}  // namespace detail

// `reduces` says that slices would have to be merged. `slots` is how many blocks run at once.
inline BatchTiling tile_batch(const Batch& batch, bool per_sample, bool reduces, int slots) {
  const DType dtype = batch.input.dtype;
  const int element_bytes = dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
  // A float64 moves well enough alone, which saves compiling more kernels for it.
  const int pack_size = element_bytes == 8 ? 1 : 16 / element_bytes;
  BatchTiling tiling = detail::view(batch, per_sample, element_bytes, pack_size);
  detail::choose_width(tiling, element_bytes, slots);
  detail::choose_slices(tiling, batch.samples * batch.spatial / tiling.groups, reduces, slots);
  return tiling;
}

}  // namespace ddpnorm::cuda
