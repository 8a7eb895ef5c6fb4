// A count, mean and sum of squared deviations that stay accurate for any mean or outlier.
#pragma once

#include "batch_tile.cuh"

namespace ddpnorm::cuda {

// The mean is `high + low`, with twice the precision of either. Deviations from it are therefore
// right even where the spread is a few ulps of the mean, and exactly 0 for a constant.
template <class Real>
struct alignas(16) Moments {
  __device__ Moments operator+(const Moments& other) const {
    // The larger side's mean has the shorter way to move, and so the smaller rounding error.
    const Moments large = count < other.count ? other : *this;
    const Moments small = count < other.count ? *this : other;
    if (small.count == 0) return large;
    const Real gap = (small.high - large.high) + (small.low - large.low);
    const Real total = large.count + small.count, step = gap * small.count * quick_inverse(total);
    const Real rest = large.low + step, moved = large.high + rest;
    return {total, moved, rest - (moved - large.high),
            fma(large.count * step, gap, large.squares + small.squares)};
  }

  Real count, high, low, squares;
};

// A thread's sums of deviations from a pivot, and of their squares, for each of its outputs.
//
// The pivot follows the mean of a sample of the values, so that little cancels. The sums follow the
// pivot exactly, so it needs only be near, and nothing is divided.
template <class Tile>
class Deviations {
  using Real = typename Tile::Real;
  using Values = typename Tile::Values;
  static constexpr int kSize = Tile::kSize, kOutputs = Tile::kOutputs;
  using PerOutput = Registers<Real, kOutputs>;

 public:
  // The first two are the sample, so a pivot's error costs at most two bits.
  static constexpr int kMostPacks = 8;

  // Adds the first `count` of kPacks packs. `real` is not 0, and has a bit for each element to add.
  template <int kPacks>
  __device__ void add(const typename Tile::Raw* packs, int count, unsigned real = Tile::kAllReal) {
    Values sample = filled_in(Tile::decode(packs[0]), real);
    if (kPacks > 1 && count > 1) sample = halfway(sample, Tile::decode(packs[1]));
    const Real added = Real((count < kPacks ? count : kPacks) * __popc(real) / kOutputs);
    move_pivots(averaged(sample), added);

    PerOutput linear{}, quadratic{};  // summed apart, which shortens the long chain of roundings
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (pack == count) break;
      const Values values = Tile::decode(packs[pack]);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const int k = i % kOutputs;
        const Real deviation = kOutputs > 1 || real >> i & 1 ? values[i] - pivot_[k] : 0;
        linear[k] += deviation;
        quadratic[k] = fma(deviation, deviation, quadratic[k]);
      }
    }
#pragma unroll
    for (int k = 0; k < kOutputs; ++k) linear_[k] += linear[k], quadratic_[k] += quadratic[k];
    count_ += added;
  }

  __device__ Registers<Moments<Real>, kOutputs> moments() const {
    const Real share = count_ > 0 ? quick_inverse(count_) : 0;
    Registers<Moments<Real>, kOutputs> result;
#pragma unroll
    for (int k = 0; k < kOutputs; ++k) {
      const Real low = linear_[k] * share, squares = fma(-linear_[k], low, quadratic_[k]);
      result[k] = {count_, pivot_[k], low, squares < 0 ? 0 : squares};
    }
    return result;
  }

 private:
  __device__ void move_pivots(const PerOutput& samples, Real added) {
    const Real share = count_ > 0 ? added * rough_inverse(float(count_ + added)) : 1;
#pragma unroll
    for (int k = 0; k < kOutputs; ++k) {
      const Real moved = fma(samples[k] - pivot_[k], share, pivot_[k]), step = moved - pivot_[k];
      const Real linear = fma(-count_, step, linear_[k]);
      quadratic_[k] = fma(-step, linear_[k] + linear, quadratic_[k]);
      linear_[k] = linear, pivot_[k] = moved;
    }
  }

  // Up to an eighth too large: it negates the exponent, and the fraction with it.
  __device__ static float rough_inverse(float value) {
    return bit_cast<float>(0x7f000000 - bit_cast<int>(value));
  }

  // Puts a real element in place of each that is not.
  __device__ static Values filled_in(Values values, unsigned real) {
    if (kOutputs == kSize || real == Tile::kAllReal) return values;
    Real stand_in = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) stand_in = real >> i & 1 ? values[i] : stand_in;
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = real >> i & 1 ? values[i] : stand_in;
    return values;
  }

  // Exact for equal values, and never overflows.
  template <int kCount>
  __device__ static Registers<Real, kCount> halfway(Registers<Real, kCount> a,
                                                    const Registers<Real, kCount>& b) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) a[i] = fma(a[i], Real(0.5), b[i] * Real(0.5));
    return a;
  }

  template <int kCount>
  __device__ static PerOutput averaged(const Registers<Real, kCount>& values) {
    if constexpr (kCount == kOutputs) {
      return values;
    } else {
      const auto halves = bit_cast<Registers<Registers<Real, kCount / 2>, 2>>(values);
      return averaged(halfway(halves[0], halves[1]));
    }
  }

  Real count_ = 0;
  PerOutput pivot_{}, linear_{}, quadratic_{};
};

// The moments of a block's task, in each output's owner.
template <class Tile>
__device__ Moments<typename Tile::Real> measure(const Batch& batch, const Tile& tile) {
  Deviations<Tile> deviations;
  const auto fetch = [&](auto place) { return Tile::load(batch.input, place); };
  if constexpr (Tile::kind == Kind::kAny) {
    tile.template walk<Tile::kInFlight / 2, Order::kForward>(fetch, [&](auto place, auto pack) {
      const unsigned real = tile.real_elements(batch.mask, place);
      if (real) deviations.template add<1>(&pack, 1, real);
    });
  } else {
    constexpr int kPacks = Deviations<Tile>::kMostPacks;
    tile.template in_turns<Tile::kInFlight, Order::kForward>(
        fetch, [&](auto, const auto* packs, int count) {
#pragma unroll
          for (int i = 0; i < Tile::kInFlight; i += kPacks) {
            if (i >= count) break;
            deviations.template add<kPacks>(packs + i, count - i);
          }
        });
  }
  return tile.gather(deviations.moments());
}

}  // namespace ddpnorm::cuda
