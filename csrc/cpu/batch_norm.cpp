// Batch norm's four primitives.
//
// What no Variant changes is `noinline`: a copy for each would double the time that this compiles
// in.
#include <optional>

#include "batch_moments.h"
#include "batch_transform.h"
#include "entry_points.h"

namespace ddpnorm::DDPNORM_ISA {
namespace {

// Counts the batch, and gives the weight of its statistics in the running ones.
std::optional<double> count_batch(const BatchNormNormalize& p, double count) {
  if (!p.running_mean.data || !(count >= 2)) return std::nullopt;  // NaN too
  const int64_t batches = p.batches.data ? ++*as<int64_t>(p.batches) : 0;
  return p.cumulative ? 1.0 / batches : p.momentum;
}

// `squares` times `unbiased` is the variance.
[[gnu::noinline]] void publish(const BatchNormNormalize& p, Range channels, double factor,
                               const double* means, const double* squares, double unbiased) {
  const int64_t first = channels.begin, size = channels.size();
  PerChannel mean, var;
  read_run(p.running_mean, first, size, mean);
  read_run(p.running_var, first, size, var);
  const int64_t batches = p.batches.data ? *as<int64_t>(p.batches) : 0;
  const bool dithers = has_16_bits(p.running_mean.dtype) || has_16_bits(p.running_var.dtype);
  const double mean_limit = overflow_of(p.running_mean.dtype);
  const double var_limit = overflow_of(p.running_var.dtype);
  for (int64_t i = 0; i < size; ++i) {
    double next_mean = (1 - factor) * mean[i] + factor * means[i];
    double next_var = (1 - factor) * var[i] + factor * (squares[i] * unbiased);
    if (dithers) {
      next_mean = dithered(p.running_mean.dtype, mean[i], next_mean, batches);
      next_var = dithered(p.running_var.dtype, var[i], next_var, batches);
    }
    const bool finite = (std::abs(next_mean) < mean_limit) & (std::abs(next_var) < var_limit);
    mean[i] = finite ? next_mean : mean[i];
    var[i] = finite ? next_var : var[i];
  }
  write_run(mean, first, size, p.running_mean);
  write_run(var, first, size, p.running_var);
}

// Sets the constants, and writes the statistics. `squares` times `share` is the variance.
template <class T>
[[gnu::noinline]] void settle(const BatchNormNormalize& p, const Affine<T>& affine, Range channels,
                              const double* mean, const double* squares, double share) {
  PerChannel invstd;
  const double eps = p.eps;
  for (int64_t i = 0; i < channels.size(); ++i) {
    const double var = squares[i] * share + eps, inverse = 1 / std::sqrt(var);
    invstd[i] = var == 0 ? 0 : inverse;
  }
  if (p.stage == Stage::kStatistics) {
    affine.copy_to(as<double>(p.affine), p.channels, channels);
  } else {
    affine.set(channels, mean, invstd);
  }
  double* const statistics = as<double>(p.statistics);
  if (!statistics) return;
  std::copy_n(mean, channels.size(), statistics + channels.begin);
  std::copy_n(invstd, channels.size(), statistics + p.channels + channels.begin);
}

template <class Variant>
void normalize(const BatchNormNormalize& p, const Launch& launch, Variant variant) {
  using T = typename Variant::Element;
  const Tiling tiling(p, p.per_sample, p.training && !p.ranks);
  const Affine<T> affine(tiling, p, p);

  Steps steps;
  std::optional<PieceMoments> own;
  double* const statistics = as<double>(p.statistics);
  double count = 0;
  if (p.stage == Stage::kOutput) {
    steps.finish = [&](Range channels) {
      affine.set(channels, statistics + channels.begin, statistics + p.channels + channels.begin);
    };
  } else if (p.training) {
    if (!p.ranks) {
      own.emplace(p, tiling);
      steps.reduce = [&](const Tile& tile) { own->reduce(tile); };
    }
    const Parts parts = own ? own->parts() : Parts::of_ranks(p);
    const bool agree =
        own || compare_tags(p.moments, p.ranks, p.channels, true, as<double>(p.verdict));
    count = agree ? parts.total_count() : NAN;  // which makes every result NaN
    steps.finish = [&, parts, factor = count_batch(p, count)](Range channels) {
      PerChannel mean, squares;
      parts.merge(channels, count, mean, squares);
      settle(p, affine, channels, mean, squares, 1 / std::max(count, 1.0));
      if (factor) publish(p, channels, *factor, mean, squares, 1 / (count - 1));
    };
  } else {
    steps.finish = [&](Range channels) {
      PerChannel mean, var;
      read_run(p.running_mean, channels.begin, channels.size(), mean);
      read_run(p.running_var, channels.begin, channels.size(), var);
      settle(p, affine, channels, mean, var, 1);
    };
  }
  if (statistics && p.stage != Stage::kOutput) statistics[2 * p.channels] = count;
  if (p.stage == Stage::kStatistics) return tiling.run(steps, launch);

  steps.apply = [&](const Tile& tile) {
    const T* input = as<T>(p.input);
    T* output = as<T>(p.output);
    map<T>(tiling, tile, [=, constants = affine.view()](auto channels) {
      return [=, k = constants.load(channels)](auto at) {
        at.store(output, variant.forward(at, (at.load(input) - k.center) * k.scale + k.shift));
      };
    });
  };
  tiling.run(steps, launch);
}

// Both backward primitives: each is a choice of these steps.
template <class T>
class Backward {
  using A = Wide<T>;

 public:
  Backward(const BatchNormGradient& p, bool reduces)
      : tiling(p, p.per_sample, reduces),
        p_(p),
        mean_(as<double>(p.statistics)),
        invstd_(mean_ + p.channels),
        affine_(tiling, p, p),
        narrow_invstd_(p.channels),
        slope_(p.channels),
        offset_(p.channels),
        piece_sums_(2 * tiling.pieces * p.channels) {}

  [[gnu::noinline]] void prepare(Range channels) const {
    affine_.set(channels, mean_ + channels.begin, invstd_ + channels.begin);
    A* const narrow = narrow_invstd_;
    for (int64_t c = channels.begin; c < channels.end; ++c) narrow[c] = constant<A>(invstd_[c]);
    tiling.arrange<T>(narrow + channels.begin, channels.size());
  }

  // Also writes g to `kept`, if given, so that apply() needn't go through the activation again. In
  // eval no element waits for the sums, so it can write `grad_input` on the same trip.
  template <class Variant>
  [[gnu::noinline]] void reduce(Variant variant, const Tile& tile, T* kept = nullptr,
                                T* grad_input = nullptr, bool stream = false) const {
    const T *input = as<T>(p_.input), *grad_output = as<T>(p_.grad_output);
    const A* invstds = narrow_invstd_;
    const auto bind = [=, constants = affine_.view()](auto channels) {
      return [=, k = constants.load(channels), invstd = channels.load(invstds)](auto at) {
        const auto deviation = variant.keep(at, at.load(input) - k.center);
        const auto g = variant.backward(at, deviation * k.scale + k.shift, at.load(grad_output));
        if (Variant::kMayKeep && kept) at.store(kept, g);
        if (grad_input) at.store(grad_input, variant.keep(at, g * k.scale));
        return Pair{g, g * (deviation * invstd)};
      };
    };
    const Writes writes = stream ? Writes::kStreaming : Writes::kToCache;
    DDPNORM_ISA::reduce<T, A>(tiling, tile, sums_of(tile.piece), bind,
                              kept || grad_input ? writes : Writes::kNothing);
  }

  // Writes the gradients of the weight and bias, and the two halves of `sums` for these channels.
  [[gnu::noinline]] void total(Range channels, Pair<double*> weighted) const {
    const int64_t pieces = p_.per_sample ? tiling.pieces_per_sample : tiling.pieces;
    const int64_t first = channels.begin, size = channels.size();
    PerChannel sum_dy, sum_dy_xhat, weight, xhat;
    xhats_of_centers(channels, xhat);
    for (int64_t i = 0; i < size; ++i) weighted.first[i] = weighted.second[i] = 0;
    for (int64_t group = 0; group < affine_.groups; ++group) {
      for (int64_t i = 0; i < size; ++i) sum_dy[i] = sum_dy_xhat[i] = 0;
      for (int64_t piece = group * pieces; piece < (group + 1) * pieces; ++piece) {
        const Pair sums = sums_of(piece);
        for (int64_t i = 0; i < size; ++i) {
          sum_dy[i] += sums.first[first + i];
          sum_dy_xhat[i] += sums.second[first + i];
        }
      }
      affine_.read_weights(group, channels, weight);
      for (int64_t i = 0; i < size; ++i) {
        sum_dy_xhat[i] += sum_dy[i] * xhat[i];
        weighted.first[i] += weight[i] * sum_dy[i];
        weighted.second[i] += weight[i] * sum_dy_xhat[i];
      }
      const int64_t at = group * affine_.stride + first;
      if (p_.grad_bias.data) write_run(sum_dy, at, size, p_.grad_bias);
      if (p_.grad_weight.data) write_run(sum_dy_xhat, at, size, p_.grad_weight);
    }
  }

  // Sets the part of the input's gradient that flows through the statistics.
  [[gnu::noinline]] void set_sums(Range channels, const double* sum_dy,
                                  const double* sum_dy_xhat) const {
    PerChannel xhat;
    xhats_of_centers(channels, xhat);
    const double share = -1 / std::max(mean_[2 * p_.channels], 1.0);
    A *const slopes = slope_ + channels.begin, *const offsets = offset_ + channels.begin;
    for (int64_t i = 0; i < channels.size(); ++i) {
      const double factor = invstd_[channels.begin + i] * share;
      slopes[i] = constant<A>(factor * sum_dy_xhat[i]);
      offsets[i] = constant<A>(factor * (sum_dy[i] + sum_dy_xhat[i] * xhat[i]));
    }
    tiling.arrange<T>(slopes, channels.size());
    tiling.arrange<T>(offsets, channels.size());
  }

  // Likewise, from what every rank's total() gave.
  [[gnu::noinline]] void set_sums_of_ranks(Range channels, const BatchNormInputGradient& p,
                                           bool tags_agree) const {
    PerChannel sum_dy = {}, sum_dy_xhat = {};
    if (!tags_agree) std::fill_n(sum_dy, channels.size(), NAN);
    for (int64_t rank = 0; rank < p.ranks; ++rank) {
      const double* sums = as<double>(p.sums) + rank * record_size(p.channels) + channels.begin;
      for (int64_t i = 0; i < channels.size(); ++i) {
        sum_dy[i] += sums[i];
        sum_dy_xhat[i] += sums[p.channels + i];
      }
    }
    set_sums(channels, sum_dy, sum_dy_xhat);
  }

  template <Kind kKind>
  void apply(Variant<T, kKind> variant, const BatchNormInputGradient& p, const Tile& tile,
             const T* kept) const {
    if (!p.grad_input.data && (kept || !p.grad_residual.data)) return;
    if (!kept) return differentiate(variant, p, tile, nullptr);
    if (variant.mask) return differentiate(Variant<T, Kind::kAny>{variant.mask}, p, tile, kept);
    differentiate(Variant<T, Kind::kPlain>{}, p, tile, kept);
  }

  const Tiling tiling;

 private:
  template <class Variant>
  [[gnu::noinline]] void differentiate(Variant variant, const BatchNormInputGradient& p,
                                       const Tile& tile, const T* kept) const {
    const T *input = as<T>(p.input), *grad_output = kept ? kept : as<T>(p.grad_output);
    T *grad_input = as<T>(p.grad_input), *grad_residual = kept ? nullptr : as<T>(p.grad_residual);
    const A *invstds = narrow_invstd_, *slopes = slope_, *offsets = offset_;
    Tiling tiles = tiling;
    tiles.streams &= kept != grad_input;  // lines that have just been read are in the cache already
    const auto pass = [&](auto training) {
      map<T>(tiles, tile, [=, constants = affine_.view()](auto channels) {
        return [=, k = constants.load(channels), invstd = channels.load(invstds),
                slope = channels.load(slopes), offset = channels.load(offsets)](auto at) {
          const auto deviation = at.load(input) - k.center;
          const auto g = variant.backward(at, deviation * k.scale + k.shift, at.load(grad_output));
          if (Variant::kMayAdd && grad_residual) at.store(grad_residual, g);
          if (Variant::kMayAdd && !grad_input) return;
          const auto direct = g * k.scale;
          const auto result = training ? direct + (deviation * invstd * slope + offset) : direct;
          at.store(grad_input, variant.keep(at, result));
        };
      });
    };
    if constexpr (Variant::kMayKeep) {
      pass(p.training);  // these have mostly kept g, and so don't come here
    } else {
      p.training ? pass(std::true_type{}) : pass(std::false_type{});
    }
  }

  Pair<double*> sums_of(int64_t piece) const {
    double* sums = piece_sums_ + 2 * piece * p_.channels;
    return {sums, sums + p_.channels};
  }

  void xhats_of_centers(Range channels, double* xhat) const {
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      xhat[c - channels.begin] = (A(mean_[c]) - mean_[c]) * invstd_[c];
    }
  }

  const BatchNormGradient& p_;
  const double *mean_, *invstd_;
  const Affine<T> affine_;
  const Buffer<A> narrow_invstd_, slope_, offset_;
  const Buffer<double> piece_sums_;  // [pieces, 2, channels]
};

template <class Variant>
void input_gradient(const BatchNormInputGradient& p, const Launch& launch, Variant variant) {
  const bool sums_here = !p.ranks && (p.training || p.grad_weight.data || p.grad_bias.data);
  using T = typename Variant::Element;
  const Backward<T> backward(p, sums_here);
  T* kept = as<T>(p.grad_residual.data ? p.grad_residual : p.grad_input);
  // Keeping g costs a write, unless it is wanted anyway. An exponential is dearer than that.
  const bool is_dear = p.activation == Activation::kSilu || p.activation == Activation::kGelu;
  if (!sums_here || !(p.grad_residual.data || (p.training && is_dear))) kept = nullptr;

  const bool tags_agree =
      !p.ranks || compare_tags(p.sums, p.ranks, p.channels, false, as<double>(p.verdict));
  Steps steps;
  steps.prepare = [&](Range channels) {
    backward.prepare(channels);
    if (p.ranks) backward.set_sums_of_ranks(channels, p, tags_agree);
  };
  if (p.training || !sums_here) {
    steps.apply = [&](const Tile& tile) { backward.apply(variant, p, tile, kept); };
  }
  if (sums_here) {
    // A planar strip is soon read again, and so is whatever is kept in place.
    const bool is_reread = p.training && (!p.channels_last || kept != p.grad_residual.data);
    const bool stream = backward.tiling.streams && !is_reread;
    steps.reduce = [&, stream](const Tile& tile) {
      backward.reduce(variant, tile, kept, p.training ? nullptr : as<T>(p.grad_input), stream);
    };
    steps.finish = [&](Range channels) {
      PerChannel sum_dy, sum_dy_xhat;
      backward.total(channels, {sum_dy, sum_dy_xhat});
      if (p.training) backward.set_sums(channels, sum_dy, sum_dy_xhat);
    };
  }
  backward.tiling.run(steps, launch);
}

}  // namespace

void run(const BatchNormStatistics& p, const Launch& launch) {
  const Tiling tiling(p, false, true);
  const PieceMoments own(p, tiling);
  const Parts parts = own.parts();
  double* const result = as<double>(p.moments);
  const double count = result[2 * p.channels] = parts.total_count();
  write_tag(p.moments, p.channels, p.tag);
  Steps steps;
  steps.reduce = [&](const Tile& tile) { own.reduce(tile); };
  steps.finish = [&](Range channels) {
    parts.merge(channels, count, result + channels.begin, result + p.channels + channels.begin);
  };
  tiling.run(steps, launch);
}

void run(const BatchNormNormalize& given, const Launch& launch) {
  const BatchNormNormalize p = with_weights(given);
  with_variant(p, p.residual.data, [&](auto variant) { normalize(p, launch, variant); });
}

void run(const BatchNormGradientSums& p, const Launch& launch) {
  finish_sums(p.sums, p.channels, p.tag, p.call);
  with_variant(p, false, [&](auto variant) {
    const Backward<typename decltype(variant)::Element> backward(p, true);
    Steps steps;
    steps.prepare = [&](Range channels) { backward.prepare(channels); };
    steps.reduce = [&](const Tile& tile) { backward.reduce(variant, tile); };
    steps.finish = [&](Range channels) {
      double* const sums = as<double>(p.sums) + channels.begin;
      backward.total(channels, {sums, sums + p.channels});
    };
    backward.tiling.run(steps, launch);
  });
}

void run(const BatchNormInputGradient& p, const Launch& launch) {
  with_variant(p, p.grad_residual.data, [&](auto variant) { input_gradient(p, launch, variant); });
}

}  // namespace ddpnorm::DDPNORM_ISA
