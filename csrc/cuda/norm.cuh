// Euclidean norms that neither overflow nor vanish, with no wider type than their entries'.
#pragma once

#include "numbers.cuh"

namespace ddpnorm::cuda {

// root / factor, where the factor is a power of two.
template <class Real>
struct Norm {
  Real root, factor;
};

// A sum of squares at three scales, one of which has neither overflowed nor vanished.
template <class Real>
struct Squares {
  static constexpr bool kIsWide = std::is_same_v<Real, double>;
  static constexpr Real kUp = Real(kIsWide ? 0x1p600 : 0x1p90), kDown = 1 / kUp;
  static constexpr Real kTiny = Real(kIsWide ? 0x1p-800 : 0x1p-80);

  __device__ static Squares of(Real x) {
    return {(x * kUp) * (x * kUp), x * x, (x * kDown) * (x * kDown)};
  }

  __device__ Squares operator+(const Squares& other) const {
    return {raised + other.raised, plain + other.plain, lowered + other.lowered};
  }

  // Its root is NaN unless every entry was finite.
  __device__ Norm<Real> norm() const {
    const bool is_tiny = plain < kTiny, is_huge = !is_finite(plain);
    const Real root = sqrt(is_tiny ? raised : is_huge ? lowered : plain);
    return {is_finite(root) ? root : NAN, is_tiny ? kUp : is_huge ? kDown : 1};
  }

  Real raised, plain, lowered;
};

}  // namespace ddpnorm::cuda
