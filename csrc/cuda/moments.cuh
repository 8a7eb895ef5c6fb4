// A count, mean and sum of squared deviations that stay accurate for any mean or outlier.
#pragma once

#include "numbers.cuh"

namespace ddpnorm::cuda {

// The mean is `high + low`, with twice the precision of either. Deviations from it are therefore
// right even where the spread is a few ulps of the mean, and exactly 0 for a constant.
template <class Real>
struct alignas(16) Moments {
  // Adds one value. `share` is 1 / (count + 1), which several channels have in common.
  __device__ void add(Real value, Real share) {
    const Real deviation = value - high - low;
    const Real step = deviation * share;
    squares = fma(deviation, deviation - step, squares);
    count += 1;
    move_mean(step);
  }

  // Adds those of `values` whose bit is set in `chosen`, which is not 0.
  template <int kSize>
  __device__ void add(Registers<Real, kSize> values, unsigned chosen) {
    if (count == 0) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) high = chosen >> i & 1 ? values[i] : high;
    }
    Real sum = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      values[i] = values[i] - high - low;
      if (chosen >> i & 1) sum += values[i];
    }
    const Real total = count + Real(__popc(chosen));
    const Real step = sum / total;
    Real growth = count * step * step;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (chosen >> i & 1) growth = fma(values[i] - step, values[i] - step, growth);
    }
    squares += growth;
    count = total;
    move_mean(step);
  }

  __device__ Moments operator+(const Moments& other) const {
    // The larger side's mean has the shorter way to move, and so the smaller rounding error.
    const Moments large = count < other.count ? other : *this;
    const Moments small = count < other.count ? *this : other;
    if (small.count == 0) return large;
    const Real gap = (small.high - large.high) + (small.low - large.low);
    Moments sum = large;
    sum.count += small.count;
    const Real step = gap * (small.count / sum.count);
    sum.squares = fma(large.count * step, gap, large.squares + small.squares);
    sum.move_mean(step);
    return sum;
  }

  __device__ void move_mean(Real step) {
    const Real rest = low + step;
    const Real moved = high + rest;
    low = rest - (moved - high);
    high = moved;
  }

  Real count, high, low, squares;
};

}  // namespace ddpnorm::cuda
