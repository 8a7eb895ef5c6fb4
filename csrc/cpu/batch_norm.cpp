// Batch norm's four primitives.
#include <optional>

#include "batch_moments.h"
#include "batch_transform.h"
#include "entry_points.h"

namespace ddpnorm::DDPNORM_ISA {
namespace {

double inverse_std(double var, double eps) { return var + eps == 0 ? 0 : 1 / std::sqrt(var + eps); }

// Counts the batch, and gives the weight of its statistics in the running ones.
std::optional<double> count_batch(const BatchNormNormalise& p, double count) {
  if (!p.running_mean.data || count < 2) return std::nullopt;
  const int64_t batches = p.batches.data ? ++*as<int64_t>(p.batches) : 0;
  return p.cumulative ? 1.0 / batches : p.momentum;
}

void publish(const BatchNormNormalise& p, int64_t c, double factor, double mean, double var) {
  mean = (1 - factor) * get(p.running_mean, c) + factor * mean;
  var = (1 - factor) * get(p.running_var, c) + factor * var;
  if (is_finite_as(p.running_mean.dtype, mean) && is_finite_as(p.running_var.dtype, var)) {
    set(p.running_mean, c, mean);
    set(p.running_var, c, var);
  }
}

template <class Variant>
void normalise(const BatchNormNormalise& p, const Launch& launch, Variant variant) {
  using T = typename Variant::Element;
  using A = Wide<T>;
  const Tiling tiling(p, p.per_sample);
  const Affine<A> affine(p, p);
  double* const statistics = as<double>(p.statistics);
  const auto settle = [&](int64_t c, double mean, double var) {
    const double invstd = inverse_std(var, p.eps);
    affine.set(c, mean, invstd);
    if (statistics) statistics[c] = mean, statistics[p.channels + c] = invstd;
  };

  Steps steps;
  std::optional<PieceMoments> own;
  double count = 0;
  if (p.training) {
    if (!p.ranks) {
      own.emplace(p, tiling);
      steps.reduce = [&](const Tile& tile) { own->reduce(tile); };
    }
    const Parts parts = own ? own->parts() : Parts::of_ranks(p);
    count = parts.total_count();
    steps.finish = [&, parts, factor = count_batch(p, count)](Range channels) {
      const double biased = 1 / std::max(count, 1.0), unbiased = 1 / (count - 1);
      parts.merge(channels, count, [&](int64_t c, Moments moments) {
        settle(c, moments.mean, moments.squares * biased);
        if (factor) publish(p, c, *factor, moments.mean, moments.squares * unbiased);
      });
    };
  } else {
    steps.finish = [&](Range channels) {
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        settle(c, get(p.running_mean, c), get(p.running_var, c));
      }
    };
  }
  if (statistics) statistics[2 * p.channels] = count;

  steps.apply = [&](const Tile& tile) {
    const T* input = as<T>(p.input);
    T* output = as<T>(p.output);
    map<A>(tiling, tile, [=, constants = affine.view()](auto channels) {
      return [=, k = constants.load(channels)](auto at) {
        at.store(output, variant.forward(at, (at.load(input) - k.centre) * k.scale + k.shift));
      };
    });
  };
  tiling.run(steps, launch);
}

// Both backward primitives: each is a choice of these steps.
template <class Variant>
class Backward {
  using T = typename Variant::Element;
  using A = Wide<T>;

 public:
  Backward(const BatchNormGradient& p, Variant variant)
      : tiling(p, p.per_sample),
        p_(p),
        variant_(variant),
        mean_(as<double>(p.statistics)),
        invstd_(mean_ + p.channels),
        affine_(p, p),
        narrow_invstd_(p.channels),
        slope_(p.channels),
        offset_(p.channels),
        piece_sums_(2 * tiling.pieces * p.channels) {}

  void prepare(Range channels) const {
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      affine_.set(c, mean_[c], invstd_[c]);
      narrow_invstd_[c] = invstd_[c];
    }
  }

  // Also writes g to `kept`, if given, so that apply() needn't go through the activation again.
  void reduce(const Tile& tile, T* kept = nullptr) const {
    const T *input = as<T>(p_.input), *grad_output = as<T>(p_.grad_output);
    const A* invstds = narrow_invstd_;
    const auto bind = [=, variant = variant_, constants = affine_.view()](auto channels) {
      return [=, k = constants.load(channels), invstd = channels.load(invstds)](auto at) {
        const auto deviation = variant.keep(at, at.load(input) - k.centre);
        const auto g = variant.backward(at, deviation * k.scale + k.shift, at.load(grad_output));
        if (Variant::kind != Kind::kPlain && kept) at.store(kept, g);
        return Pair{g, g * (deviation * invstd)};
      };
    };
    DDPNORM_ISA::reduce<A>(tiling, tile, sums_of(tile.piece), bind);
  }

  // Writes the gradients of the weight and bias, and calls emit(channel, sums).
  template <class Emit>
  void total(Range channels, Emit emit) const {
    const int64_t pieces = p_.per_sample ? tiling.pieces_per_sample : tiling.pieces;
    Pair<double> weighted[Tiling::kGroup] = {};
    for (int64_t group = 0; group < affine_.groups; ++group) {
      double plain[Tiling::kGroup] = {}, tilted[Tiling::kGroup] = {};
      for (int64_t piece = group * pieces; piece < (group + 1) * pieces; ++piece) {
        const Pair sums = sums_of(piece);
        for (int64_t i = 0; i < channels.size(); ++i) {
          plain[i] += sums.first[channels.begin + i];
          tilted[i] += sums.second[channels.begin + i];
        }
      }
      for (int64_t i = 0; i < channels.size(); ++i) {
        const int64_t c = channels.begin + i, at = group * affine_.stride + c;
        tilted[i] += plain[i] * xhat_of_centre(c);
        if (p_.grad_bias.data) set(p_.grad_bias, at, plain[i]);
        if (p_.grad_weight.data) set(p_.grad_weight, at, tilted[i]);
        const double weight = affine_.weight(at);
        weighted[i].first += weight * plain[i];
        weighted[i].second += weight * tilted[i];
      }
    }
    for (int64_t i = 0; i < channels.size(); ++i) emit(channels.begin + i, weighted[i]);
  }

  // Sets the part of the input's gradient that flows through the statistics.
  void set_sums(int64_t c, Pair<double> sums) const {
    const double factor = -invstd_[c] / std::max(mean_[2 * p_.channels], 1.0);
    slope_[c] = factor * sums.second;
    offset_[c] = factor * (sums.first + sums.second * xhat_of_centre(c));
  }

  void apply(const BatchNormInputGradient& p, const Tile& tile, const T* kept) const {
    const T *input = as<T>(p.input), *grad_output = kept ? kept : as<T>(p.grad_output);
    T *grad_input = as<T>(p.grad_input), *grad_residual = kept ? nullptr : as<T>(p.grad_residual);
    if (!grad_input && !grad_residual) return;
    const A *invstds = narrow_invstd_, *slopes = slope_, *offsets = offset_;
    Tiling tiles = tiling;
    tiles.streams &= kept != grad_input;  // lines that have just been read are in the cache already
    const auto pass = [&](auto variant, auto training) {
      constexpr bool kPlain = decltype(variant)::kind == Kind::kPlain;
      map<A>(tiles, tile, [=, constants = affine_.view()](auto channels) {
        return [=, k = constants.load(channels), invstd = channels.load(invstds),
                slope = channels.load(slopes), offset = channels.load(offsets)](auto at) {
          const auto deviation = at.load(input) - k.centre;
          const auto g = variant.backward(at, deviation * k.scale + k.shift, at.load(grad_output));
          if (!kPlain && grad_residual) at.store(grad_residual, g);
          if (!kPlain && !grad_input) return;
          const auto direct = g * k.scale;
          const auto result = training ? direct + (deviation * invstd * slope + offset) : direct;
          at.store(grad_input, variant.keep(at, result));
        };
      });
    };
    if constexpr (Variant::kind != Kind::kPlain) {
      if (!kept) return pass(variant_, p.training);
      if (variant_.mask) return pass(Variant{variant_.mask}, p.training);
    }
    // Decided at compile time, so that eval doesn't read the input.
    const DDPNORM_ISA::Variant<T, Kind::kPlain> plain{};
    p.training ? pass(plain, std::true_type{}) : pass(plain, std::false_type{});
  }

  const Tiling tiling;

 private:
  Pair<double*> sums_of(int64_t piece) const {
    double* sums = piece_sums_ + 2 * piece * p_.channels;
    return {sums, sums + p_.channels};
  }

  double xhat_of_centre(int64_t c) const { return (affine_.centre[c] - mean_[c]) * invstd_[c]; }

  const BatchNormGradient& p_;
  const Variant variant_;
  const double *mean_, *invstd_;
  const Affine<A> affine_;
  const Buffer<A> narrow_invstd_, slope_, offset_;
  const Buffer<double> piece_sums_;  // [pieces, 2, channels]
};

template <class Variant>
void input_gradient(const BatchNormInputGradient& p, const Launch& launch, Variant variant) {
  const Backward<Variant> backward(p, variant);
  const bool sums_here = !p.ranks && (p.training || p.grad_weight.data || p.grad_bias.data);
  auto* kept = as<typename Variant::Element>(p.grad_residual.data ? p.grad_residual : p.grad_input);
  // Keeping g costs a write, unless it is wanted anyway. Only SiLU's is dearer to compute again.
  if (!sums_here || !(p.grad_residual.data || p.activation == Activation::kSilu)) kept = nullptr;

  Steps steps;
  steps.prepare = [&](Range channels) {
    backward.prepare(channels);
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      Pair<double> total{};
      for (int64_t rank = 0; rank < p.ranks; ++rank) {
        const double* sums = as<double>(p.sums) + 2 * rank * p.channels;
        total.first += sums[c];
        total.second += sums[p.channels + c];
      }
      backward.set_sums(c, total);
    }
  };
  steps.apply = [&](const Tile& tile) { backward.apply(p, tile, kept); };

  if (sums_here) {
    // In eval no element waits for the sums, so one trip through memory does both.
    if (!p.training) steps.apply = nullptr;
    steps.reduce = [&](const Tile& tile) {
      backward.reduce(tile, kept);
      if (!p.training) backward.apply(p, tile, kept);
    };
    steps.finish = [&](Range channels) {
      backward.total(channels, [&](int64_t c, Pair<double> sums) { backward.set_sums(c, sums); });
    };
  }
  backward.tiling.run(steps, launch);
}

}  // namespace

void run(const BatchNormStatistics& p, const Launch& launch) {
  const Tiling tiling(p, false);
  const PieceMoments own(p, tiling);
  const Parts parts = own.parts();
  double* const result = as<double>(p.moments);
  const double count = result[2 * p.channels] = parts.total_count();
  Steps steps;
  steps.reduce = [&](const Tile& tile) { own.reduce(tile); };
  steps.finish = [&](Range channels) {
    parts.merge(channels, count, [&](int64_t c, Moments moments) {
      result[c] = moments.mean;
      result[p.channels + c] = moments.squares;
    });
  };
  tiling.run(steps, launch);
}

void run(const BatchNormNormalise& p, const Launch& launch) {
  with_variant(p, p.residual.data, [&](auto variant) { normalise(p, launch, variant); });
}

void run(const BatchNormGradientSums& p, const Launch& launch) {
  with_variant(p, false, [&](auto variant) {
    const Backward backward(p, variant);
    Steps steps;
    steps.prepare = [&](Range channels) { backward.prepare(channels); };
    steps.reduce = [&](const Tile& tile) { backward.reduce(tile); };
    steps.finish = [&](Range channels) {
      backward.total(channels, [&](int64_t c, Pair<double> sums) {
        as<double>(p.sums)[c] = sums.first;
        as<double>(p.sums)[p.channels + c] = sums.second;
      });
    };
    backward.tiling.run(steps, launch);
  });
}

void run(const BatchNormInputGradient& p, const Launch& launch) {
  with_variant(p, p.grad_residual.data, [&](auto variant) { input_gradient(p, launch, variant); });
}

}  // namespace ddpnorm::DDPNORM_ISA
