// A whole register of bfloat16, as two vectors of float32: its even elements and its odd ones.
//
// One shift and one mask widen it, and nothing crosses lanes, which halves the conversions' cost.
#pragma once

#include <utility>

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
    using Shorts [[maybe_unused]] = Vec<uint16_t, kWidth>;
#if defined(__AVX512F__)
    const auto swap = _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
    constexpr uint64_t kLowHalves = 0x3333333333333333;
    const auto kept = _mm512_mask_shuffle_epi8(__m512i(high), kLowHalves, __m512i(low), swap);
    const auto lost = _mm512_mask_shuffle_epi8(__m512i(low), ~kLowHalves, __m512i(high), swap);
    return Bits((Shorts(lost) | (Shorts(kept) & 1)) > 0x8000 ? Shorts(kept) + 1 : Shorts(kept));
#elif defined(__AVX2__)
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

  static Interleaved from_sequence(Half first, Half second) {
    return from_sequence(first, second, std::make_index_sequence<kHalf>{});
  }

  [[gnu::noinline]] static void arrange(float* values, int64_t count) {
    for (int64_t i = 0; i + kWidth <= count; i += kWidth) {
      Half halves[2];
      std::memcpy(halves, values + i, sizeof halves);
      const Interleaved arranged = from_sequence(halves[0], halves[1]);
      std::memcpy(values + i, &arranged, sizeof arranged);
    }
  }

  [[gnu::noinline]] static void unarrange(float* values, int64_t count) {
    for (int64_t i = 0; i + kWidth <= count; i += kWidth) {
      float copy[kWidth];
      std::memcpy(copy, values + i, sizeof copy);
      for (int j = 0; j < kHalf; ++j) {
        values[i + 2 * j] = copy[j], values[i + 2 * j + 1] = copy[kHalf + j];
      }
    }
  }

 private:
  template <size_t... kLane>
  static Interleaved from_sequence(Half first, Half second, std::index_sequence<kLane...>) {
#if defined(__clang__) || __GNUC__ >= 12
    return {__builtin_shufflevector(first, second, 2 * kLane...),
            __builtin_shufflevector(first, second, 2 * kLane + 1 ...)};
#else
    return {__builtin_shuffle(first, second, Bits{2 * kLane...}),
            __builtin_shuffle(first, second, Bits{2 * kLane + 1 ...})};
#endif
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
