// Batch norm's gradient sums and input gradient.
//
// One kernel sums a batch, differentiates it, or does both. It does both unless the gradient has to
// wait for the sums of other blocks. A small launch then adds up the slices, samples or ranks.
#include "batch_transform.cuh"
#include "kernels.h"
#include "workspace.h"

namespace ddpnorm {
namespace cuda {
namespace {

// The sums of g, and of g times the input: centered while a block adds them up, then xhat.
template <class Real>
struct alignas(2 * sizeof(Real)) SumsOf {
  __device__ SumsOf operator+(const SumsOf& other) const {
    return {sum_dy + other.sum_dy, sum_dy_xhat + other.sum_dy_xhat};
  }

  Real sum_dy, sum_dy_xhat;
};
using Sums = SumsOf<double>;

// grad_input = g * scale + (input - center) * slope + offset
template <class Real>
struct Coefficients : Affine<Real> {
  Real slope, offset;
};

// Sums pass between launches as rows like an untagged `sums` record, one for each slice and group.
struct Plan : BatchNormInputGradient {
  BatchTiling tiling;
  bool adds, differentiates;
  Array added;  // where a launch that adds leaves its rows, if they are wanted
  Array total;  // the one row that the input's gradient needs, unless the same launch adds
  Tag tag;      // with `call`, if `total` is this rank's record
  Array call;
  float narrow_slope = float(negative_slope);
};

struct MergePlan : BatchNormGradient {
  Array from, to;  // `to` is optional
  int64_t rows, outputs;
  bool of_slices;  // and so not yet weighted
  Array verdict;   // if the rows are ranks' records, with tags
};

// `index` counts the outputs of all rows.
__device__ double* place_in(const Array& rows, const Batch& batch, int64_t index) {
  return elements<double>(rows) + 2 * index - channel_of(batch, index);
}

__device__ void write_sums(const Array& rows, const Batch& batch, int64_t index, Sums sums) {
  if (!rows.data) return;
  double* const place = place_in(rows, batch, index);
  place[0] = sums.sum_dy, place[batch.channels] = sums.sum_dy_xhat;
}

// Writes the parameters' gradients from an output's complete sums, and gives those weighted.
__device__ Sums settle(const BatchNormGradient& p, int64_t output, Sums sums) {
  if (p.grad_weight.data) write(p.grad_weight, output, sums.sum_dy_xhat);
  if (p.grad_bias.data) write(p.grad_bias, output, sums.sum_dy);
  const double weight = read_or(p.weight, output, 1);
  return {sums.sum_dy * weight, sums.sum_dy_xhat * weight};
}

// Calls `use(place, g, input, real)` for each of this thread's packs. `real` has its mask's bits.
template <Order kOrder, class Tile, class Outputs, class Use>
__device__ void for_each_pack(const Plan& p, const Tile& tile, const Outputs& outputs, Use use) {
  const Variant<Tile> variant{p, p.narrow_slope};
  struct Fetched {
    typename Tile::Raw grad, input, residual;
  };
  const auto fetch = [&](auto place) {
    Fetched in{};
    in.grad = Tile::load(p.grad_output, place), in.input = Tile::load(p.input, place);
    if (variant.has_residual()) in.residual = Tile::load(p.residual, place);
    return in;
  };
  // A residual is a third tensor, and eight outputs' constants leave it few registers.
  constexpr int kTensors = Tile::kind != Kind::kAny ? 2 : Tile::kOutputs < 8 ? 3 : 4;
  constexpr int kSteps = (Tile::kInFlight + 1) / kTensors;
  tile.template walk<kSteps, kOrder>(fetch, [&](auto place, const Fetched& in) {
    const unsigned real = tile.real_elements(p.mask, place);
    const auto grad = variant.backward(outputs, in.input, in.residual, Tile::decode(in.grad));
    use(place, variant.keep(real, grad), variant.keep(real, Tile::decode(in.input)), real);
  });
}

// The unweighted sums of a block's task, in each output's owner.
template <class Tile, class Real>
__device__ Sums add(const Plan& p, const Tile& tile, ChannelStatistics stats, Affine<Real> own) {
  constexpr int kOutputs = Tile::kOutputs;
  const auto outputs = tile.scatter(own);
  Registers<SumsOf<Real>, kOutputs> totals{};
  for_each_pack<Order::kForward>(p, tile, outputs, [&](auto, auto grad, auto input, unsigned) {
    // A pack of one output is summed apart, which shortens the long chain of roundings.
    auto sums = kOutputs < Tile::kSize ? decltype(totals){} : totals;
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) {
      const int k = i % kOutputs;
      sums[k].sum_dy += grad[i];
      sums[k].sum_dy_xhat = fma(grad[i], input[i] - outputs[k].center, sums[k].sum_dy_xhat);
    }
    if (kOutputs < Tile::kSize) sums[0] = totals[0] + sums[0];
    totals = sums;
  });
  const auto [sum_dy, sum_dy_xhat] = tile.gather(totals);
  return {sum_dy, (sum_dy_xhat - (stats.mean - own.center) * sum_dy) * stats.invstd};
}

template <class Tile, class Real>
__device__ void differentiate(const Plan& p, const Tile& tile, ChannelStatistics stats,
                              Affine<Real> affine, Sums sums) {
  Coefficients<Real> own{affine};
  if (tile.output >= 0 && p.training) {
    const double pull = -stats.invstd / fmax(elements<double>(p.statistics)[2 * p.channels], 1.0);
    const double slope = sums.sum_dy_xhat * pull * stats.invstd;
    own = {affine, Real(slope), Real(sums.sum_dy * pull - (stats.mean - affine.center) * slope)};
  }
  const auto outputs = tile.scatter(own);

  if (Tile::kind == Kind::kPlain && !p.training) {  // which has no need to read the input
    const auto fetch = [&](auto place) { return Tile::load(p.grad_output, place); };
    return tile.template walk<Tile::kInFlight, Order::kBackward>(fetch, [&](auto place, auto pack) {
      auto grad = Tile::decode(pack);
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) grad[i] *= outputs[i % Tile::kOutputs].scale;
      Tile::store(p.grad_input, place, grad);
    });
  }
  const auto finish = [&](auto place, auto grad, auto input, unsigned real) {
    if constexpr (Tile::kind == Kind::kAny) {
      if (p.grad_residual.data) Tile::store(p.grad_residual, place, grad);
      if (!p.grad_input.data) return;
    }
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) {
      const auto& c = outputs[i % Tile::kOutputs];
      const Real through_statistics = fma(input[i] - c.center, c.slope, c.offset);
      grad[i] = fma(grad[i], c.scale, p.training ? through_statistics : 0);
    }
    Tile::store(p.grad_input, place, Variant<Tile>::keep(real, grad));
  };
  for_each_pack<Order::kBackward>(p, tile, outputs, finish);
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) backward_kernel(const Plan p) {
  using Real = typename Tile::Real;
  if (p.call.data && is_first_thread()) finish_sums(p.total, p.channels, p.tag, p.call);
  for_each_task<Tile>(p.tiling, p.adds ? Order::kForward : Order::kBackward, [&](const Tile& tile) {
    ChannelStatistics stats{};
    Affine<Real> affine{};
    Sums sums{};
    if (tile.output >= 0) {
      const int64_t channel = channel_of(p, tile.output);
      stats = ChannelStatistics::in(p.statistics, p.channels, channel);
      affine = Affine<Real>::of(p, tile.output, stats);
      const double* const total = elements<double>(p.total);
      if (!p.adds && p.total.data) sums = {total[channel], total[p.channels + channel]};
    }
    if (p.adds) {
      sums = add(p, tile, stats, affine);
      if (tile.output >= 0) {
        if (p.tiling.slices == 1) sums = settle(p, tile.output, sums);
        write_sums(p.added, p, tile.slice * p.tiling.outputs + tile.output, sums);
      }
    }
    if (p.differentiates) differentiate(p, tile, stats, affine, sums);
  });
}

__global__ void __launch_bounds__(kThreads) merge_sums_kernel(const MergePlan p) {
  const RowMerge merge(p.rows, p.outputs);
  const double* const first = place_in(p.from, p, merge.column());
  const int64_t stride = p.verdict.data ? record_size(p.channels) : 2 * p.outputs;
  Sums sums{};
  merge.for_each_row([&](int64_t row, int64_t) {
    sums = sums + Sums{first[row * stride], first[row * stride + p.channels]};
  });
  sums = reduce(sums, merge.width);
  if (!merge.owns()) return;
  if (p.verdict.data) {
    double* const verdict = is_first_thread() ? elements<double>(p.verdict) : nullptr;
    if (!compare_tags(p.from, p.rows, p.channels, false, verdict)) sums = {NAN, NAN};
  }
  write_sums(p.to, p, merge.column(), p.of_slices ? settle(p, merge.column(), sums) : sums);
}

void start_merge(const MergePlan& p, const Launch& launch) {
  start(merge_sums_kernel, RowMerge(p.rows, p.outputs).blocks(), sizeof(Sums) * kThreads, p,
        launch);
}

void start_pass(const Plan& p, const Launch& launch) {
  with_tile(p, p.tiling, kind_of(p, p.residual.data || p.grad_residual.data), [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    using Real = typename Tile::Real;
    const size_t bytes = larger(sizeof(SumsOf<Real>) * Tile::kOutputs, sizeof(Coefficients<Real>));
    start(backward_kernel<Tile>, p.tiling.blocks, bytes * kThreads, p, launch);
  });
}

// Opens the workspace. Writes the parameters' gradients, and if `has_total`, this rank's sums.
void start_adding(Plan& p, Workspace& workspace, bool has_total, const Launch& launch) {
  const BatchTiling& tiling = p.tiling;
  const bool adds_slices = tiling.slices > 1, adds_groups = has_total && tiling.groups > 1;
  Array slices, groups;
  if (adds_slices) workspace.reserve(slices, sizeof(Sums) * tiling.slices * tiling.outputs);
  if (adds_groups) workspace.reserve(groups, sizeof(Sums) * tiling.outputs);
  workspace.open(launch);

  const Array settled = adds_groups ? groups : p.total;
  p.adds = true, p.added = adds_slices ? slices : settled;
  start_pass(p, launch);
  if (adds_slices) start_merge({p, slices, settled, tiling.slices, tiling.outputs, true}, launch);
  if (adds_groups) start_merge({p, groups, p.total, tiling.groups, p.channels, false}, launch);
  p.adds = false;
}

// Tiles the batch, and reserves room for the inputs that need aligning.
Workspace prepare(Plan& p, bool adds, int slots) {
  if (p.activation == Activation::kIdentity) p.residual = {};
  p.tiling = tile_batch(p, p.per_sample, adds, slots);
  Workspace workspace;
  if (p.tiling.packing != Packing::kElements) {
    for (Array* input : {&p.grad_output, &p.input, &p.residual}) {
      workspace.align(*input, p.tiling.bytes);
    }
  }
  return workspace;
}

}  // namespace
}  // namespace cuda

void run(const BatchNormGradientSums& given, const Launch& launch) {
  using namespace cuda;
  const DeviceGuard guard(launch.device);
  Plan p{{given}};
  p.total = given.sums, p.tag = given.tag, p.call = given.call;
  Workspace workspace = prepare(p, true, guard.slots());
  start_adding(p, workspace, true, launch);
}

void run(const BatchNormInputGradient& given, const Launch& launch) {
  using namespace cuda;
  const DeviceGuard guard(launch.device);
  Plan p{given};
  // An empty batch has no gradient to write, but its rank still compares the others' tags.
  const bool needs_sums = p.training && (p.grad_input.data || p.ranks);
  const bool adds = !p.ranks && (needs_sums || p.grad_weight.data || p.grad_bias.data);
  Workspace workspace = prepare(p, adds, guard.slots());
  const bool waits = needs_sums && (p.ranks || !p.tiling.reduces_in_one_block());
  if (waits) workspace.reserve(p.total, sizeof(Sums) * p.channels);

  p.differentiates = !waits && (p.grad_input.data || p.grad_residual.data);
  if (adds) {
    start_adding(p, workspace, waits, launch);
    if (!waits) return;
  } else {
    workspace.open(launch);
    if (waits) start_merge({p, p.sums, p.total, p.ranks, p.channels, false, p.verdict}, launch);
  }
  p.differentiates |= waits;
  start_pass(p, launch);
}

}  // namespace ddpnorm
