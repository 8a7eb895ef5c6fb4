// How the layers of a list share launches. Each has a plan, and a run of the launch's blocks.
//
// A lone layer's plan is the kernel's argument. Several are too large for that, and a copy from the
// host couldn't be captured in a graph. So a small launch gets each layer in brief, and works out
// the plans into a table in scratch memory.
//
// A Plan is made from a Layer by `Plan::of<T>(layer, slots)`. It has `first_block`, `blocks` and
// `block`, asks for `scratch_bytes()`, and is given them by `use(scratch)`.
#pragma once

#include <utility>
#include <vector>

#include "block.cuh"
#include "spectral_norm.h"
#include "weight_tile.cuh"

namespace ddpnorm::cuda {

template <class Plan>
struct Job {
  Plan only;
  const Plan* table;  // or null
  int layers;         // in the table
  unsigned blocks;
  int step;  // counts the launches of one kernel
};

// Puts the plan of this block's layer in `own`, which is in shared memory, with the block's place
// in `grid_of(own)`. Returns false if that grid has no need of this block.
template <class Plan, class Grid>
__device__ bool find_plan(const Job<Plan>& job, Plan& own, Grid grid_of) {
  const auto take = [&](const Plan& plan) {
    own = plan;
    const dim3 grid = grid_of(own);
    const unsigned index = blockIdx.y * gridDim.x + blockIdx.x - own.first_block;
    own.block = {index % grid.x, index / grid.x, grid.x, grid.y};
  };
  if (!job.table && threadIdx.x == 0) take(job.only);
  for (int i = threadIdx.x; i < job.layers; i += kThreads) {
    if (blockIdx.x - job.table[i].first_block < job.table[i].blocks) take(job.table[i]);
  }
  __syncthreads();
  return own.block.y < own.block.height;
}

// A Layer of either direction, in brief.
struct Brief {
  void* arrays[5];
  int32_t outer, rows, inner, channels;
  uint32_t first_block, scratch;  // the second in units of kScratchUnit
  uint8_t u_dtype, v_dtype, iterations, u_first, clip;
};

constexpr size_t kScratchUnit = 16;
constexpr int kMostBriefs = 56;  // that fit in a kernel's 4 KB of arguments

template <class Plan>
struct Briefing {
  Brief layers[kMostBriefs];
  double eps, target;  // those of all of them
  Plan* table;
  char* scratch;
  int count, slots;
};

// Each direction defines these for its Layer.
template <class Layer>
struct Abridged;

template <class T, class Plan>
__global__ void __launch_bounds__(kThreads) plan_kernel(const Briefing<Plan> briefing) {
  if (int(threadIdx.x) >= briefing.count) return;
  const Brief brief = briefing.layers[threadIdx.x];
  auto layer = Abridged<typename Plan::Layer>::expand(brief, briefing.eps, briefing.target);
  layer.outer = brief.outer, layer.rows = brief.rows, layer.inner = brief.inner;
  layer.channels = brief.channels;
  Plan p = Plan::template of<T>(layer, briefing.slots);
  p.first_block = brief.first_block;
  p.use(briefing.scratch + brief.scratch * kScratchUnit);
  briefing.table[threadIdx.x] = p;
}

// Calls `note(plan)` for each layer, and gives the job for all of them.
template <class T, class Plan, class Note>
Job<Plan> make_job(List<typename Plan::Layer> layers, int slots, const Launch& launch, Note note) {
  using Short = Abridged<typename Plan::Layer>;
  Job<Plan> job{};
  if (layers.size == 1) {
    job.only = Plan::template of<T>(*layers.items, slots);
    job.only.use(static_cast<char*>(launch.scratch(job.only.scratch_bytes())));
    job.blocks = job.only.blocks;
    note(job.only);
    return job;
  }

  std::vector<Brief> briefs;
  int64_t units = ceil_div(layers.size * sizeof(Plan), kScratchUnit);
  for (const auto& layer : layers) {
    const Plan p = Plan::template of<T>(layer, slots);
    Brief& brief = briefs.emplace_back(Short::abridge(layer));
    brief.outer = layer.outer, brief.rows = layer.rows, brief.inner = layer.inner;
    brief.channels = layer.channels, brief.first_block = job.blocks, brief.scratch = units;
    job.blocks += p.blocks;
    units += ceil_div(p.scratch_bytes(), kScratchUnit);
    note(p);
  }
  Briefing<Plan> briefing{};
  briefing.slots = slots;
  briefing.scratch = static_cast<char*>(launch.scratch(units * kScratchUnit));
  job.table = briefing.table = reinterpret_cast<Plan*>(briefing.scratch);
  job.layers = layers.size;
  for (size_t i = 0; i < layers.size; ++i) {
    const auto shared = Short::shared_options(layers.items[i]);
    briefing.layers[briefing.count++] = briefs[i];
    const bool goes_on = i + 1 < layers.size && briefing.count < kMostBriefs &&
                         shared == Short::shared_options(layers.items[i + 1]);
    if (goes_on) continue;
    briefing.eps = shared.first, briefing.target = shared.second;
    start(plan_kernel<T, Plan>, dim3(1), 0, briefing, launch);
    briefing.table += briefing.count;
    briefing.count = 0;
  }
  return job;
}

}  // namespace ddpnorm::cuda
