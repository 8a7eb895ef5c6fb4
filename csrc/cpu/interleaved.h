// A whole register of bfloat16, as two vectors of float32: its even elements and its odd ones.
//
// One shift and one mask widen it, and nothing crosses lanes, which halves the conversions' cost.
#pragma once

#include "simd.h"

namespace ddpnorm::DDPNORM_ISA {

struct Interleaved {
  static constexpr int kHalf = kLanes<float>, kWidth = 2 * kHalf;
  using Half = Vec<float, kHalf>;
  using Bits = Vec<uint32_t, kHalf>;

  Half even, odd;

  void operator+=(Interleaved other) { even += other.even, odd += other.odd; }

  static Interleaved from_bfloat16(Bits bits) {
    return {bits_as<Half>(bits << 16), bits_as<Half>(bits & 0xffff0000)};
  }

  // A NaN must have no payload in its low half, as none that came from bfloat16 has.
  Bits to_bfloat16() const {
    const auto low = bits_as<Bits>(even), high = bits_as<Bits>(odd);
#if defined(__AVX2__) && !defined(__AVX512F__)
    using Shorts = Vec<uint16_t, kWidth>;
    const auto kept = Shorts(_mm256_blend_epi16(__m256i(low >> 16), __m256i(high), 0xaa));
    const auto lost = _mm256_blend_epi16(__m256i(low), __m256i(high << 16), 0xaa);
    const auto carry = Shorts(_mm256_avg_epu16(lost, __m256i((kept & 1) | 0x7ffe))) >> 15;
    return Bits(kept + carry);
#else
    const auto nearest_even = [](Bits bits) { return bits + 0x7fff + (bits >> 16 & 1); };
    return nearest_even(low) >> 16 | (nearest_even(high) & 0xffff0000);
#endif
  }

  // An array of float32 that goes with such registers has each one's even elements first.

  static void arrange(float* values, int64_t count) {
    for (int64_t i = 0; i + kWidth <= count; i += kWidth) {
      float copy[kWidth];
      std::memcpy(copy, values + i, sizeof copy);
      for (int j = 0; j < kHalf; ++j) {
        values[i + j] = copy[2 * j], values[i + kHalf + j] = copy[2 * j + 1];
      }
    }
  }

  static void unarrange(float* values, int64_t count) {
    for (int64_t i = 0; i + kWidth <= count; i += kWidth) {
      float copy[kWidth];
      std::memcpy(copy, values + i, sizeof copy);
      for (int j = 0; j < kHalf; ++j) {
        values[i + 2 * j] = copy[j], values[i + 2 * j + 1] = copy[kHalf + j];
      }
    }
  }
};

// function(values...), on each half of those that are Interleaved.
template <class Function, class... Values>
auto lanewise(Function function, Values... values) {
  if constexpr ((std::is_same_v<Values, Interleaved> || ...)) {
    const auto half = [](auto value, Interleaved::Half Interleaved::* member) {
      if constexpr (std::is_same_v<decltype(value), Interleaved>) {
        return value.*member;
      } else {
        return value;
      }
    };
    return Interleaved{function(half(values, &Interleaved::even)...),
                       function(half(values, &Interleaved::odd)...)};
  } else {
    return function(values...);
  }
}

template <class Other>
Interleaved operator+(Interleaved a, Other b) {
  return lanewise([](auto x, auto y) { return x + y; }, a, b);
}

template <class Other>
Interleaved operator-(Interleaved a, Other b) {
  return lanewise([](auto x, auto y) { return x - y; }, a, b);
}

template <class Other>
Interleaved operator*(Interleaved a, Other b) {
  return lanewise([](auto x, auto y) { return x * y; }, a, b);
}

// W values of A, where W may be twice what a vector holds.
template <class A, int W>
using Lanes = std::conditional_t<std::is_same_v<A, float> && W == Interleaved::kWidth, Interleaved,
                                 Vec<A, W>>;

}  // namespace ddpnorm::DDPNORM_ISA
