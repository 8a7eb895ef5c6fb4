// Vectors of any width, in the compiler's portable notation. A width of 1 is a plain scalar.
//
// Everything in cpu/ but dispatch.cpp is compiled once per instruction set, each time into a
// namespace of its own.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "../normal.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace ddpnorm::DDPNORM_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

constexpr bool kMasksLanes = kVectorBytes == 64;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int W>
struct VectorOf {
  typedef T type __attribute__((vector_size(W * sizeof(T))));
};
template <class T>
struct VectorOf<T, 1> {
  using type = T;
};
template <class T, int W>
using Vec = typename VectorOf<T, W>::type;

template <int W>
using Width = std::integral_constant<int, W>;

// The first `count` lanes of a vector of W, which are at least one.
template <int W>
struct Part : Width<W> {
  // A bit for each of their bytes.
  template <class T>
  uint64_t bytes_of(const T*) const {
    return ~uint64_t{0} >> (64 - count * sizeof(T));
  }

  int count;
};

template <class Extent>
constexpr bool kIsPart = !std::is_empty_v<Extent>;

template <class To, class From>
To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Lane by lane. GCC 12 would split the conversions that are spelt out here into halves.
template <class To, class From, int W>
Vec<To, W> convert(Vec<From, W> v) {
  using Result = Vec<To, W>;
  [[maybe_unused]] constexpr bool widens =
      std::is_same_v<From, uint16_t> && std::is_same_v<To, uint32_t>;
  [[maybe_unused]] constexpr bool narrows =
      std::is_same_v<From, uint32_t> && std::is_same_v<To, uint16_t>;
  [[maybe_unused]] constexpr bool doubles =
      std::is_same_v<From, float> && std::is_same_v<To, double>;
  [[maybe_unused]] constexpr bool flags =
      std::is_same_v<From, uint8_t> && std::is_same_v<To, uint32_t>;
  if constexpr (W == 1) {
    return static_cast<To>(v);
#ifdef __AVX2__
  } else if constexpr (flags && W == 8) {
    return Result(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(v))));
  } else if constexpr (widens && W == 4) {
    return Result(_mm_cvtepu16_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(v))));
  } else if constexpr (widens && W == 8) {
    return Result(_mm256_cvtepu16_epi32(__m128i(v)));
  } else if constexpr (narrows && W == 8) {  // saturates, so the values must fit
    const auto both = __m256i(v);
    return Result(
        _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
  } else if constexpr (doubles && W == 4) {
    return _mm256_cvtps_pd(v);
#endif
#ifdef __AVX512F__
  } else if constexpr (flags && W == 16) {
    return Result(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(v)));
  } else if constexpr (widens && W == 16) {
    return Result(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(v)));
  } else if constexpr (doubles && W == 8) {
    return _mm512_maskz_cvtps_pd(0xff, v);
#endif
  } else {
    return __builtin_convertvector(v, Result);
  }
}

// Calls body(Width<W>, i) over [0, count), with the widest vectors of A that fit.
template <class A, int kWidest = kLanes<A>, class Body>
void for_lanes(int64_t count, Body body) {
  constexpr int W = kLanes<A>;
  int64_t i = 0;
  for (; i + kWidest <= count; i += kWidest) body(Width<kWidest>{}, i);
  if (i == count) return;
  if constexpr (kWidest > W) {
    if (i + W <= count) body(Width<W>{}, i), i += W;
  }
  if constexpr (W > 4) {
#pragma GCC unroll 1
    for (; i + 4 <= count; i += 4) body(Width<4>{}, i);
  }
#pragma GCC unroll 1
  for (; i < count; ++i) body(Width<1>{}, i);
}

// Like for_lanes(), but where the processor can mask lanes, the rest is a Part of one vector.
template <class A, int kWidest, class Body>
void for_vectors(int64_t count, Body body) {
  if constexpr (kMasksLanes) {
    int64_t i = 0;
    for (; i + kWidest <= count; i += kWidest) body(Width<kWidest>{}, i);
    const int rest = int(count - i);
    if constexpr (kWidest > kLanes<A>) {
      if (rest > kLanes<A>) return body(Part<kWidest>{{}, rest}, i);
    }
    if (rest) body(Part<kLanes<A>>{{}, rest}, i);
  } else {
    for_lanes<A, kWidest>(count, body);
  }
}

// A running sum that takes vectors of each width that for_lanes() uses. Sum{} is zero.
template <class A>
class Sum {
 public:
  template <class V>
  void operator+=(V term) {
    if constexpr (sizeof term > sizeof wide_) {
      wide_ += term.even + term.odd;
    } else if constexpr (sizeof term == sizeof wide_) {
      wide_ += term;
    } else if constexpr (sizeof term == sizeof four_) {
      four_ += term;
    } else {
      one_ += term;
    }
  }

  void operator+=(const Sum& other) {
    wide_ += other.wide_;
    if constexpr (!kMasksLanes) four_ += other.four_, one_ += other.one_;
  }

  double total() const {
    constexpr int kFew = kLanes<A> < 4 ? kLanes<A> : 4;
    auto sum = four_;
#pragma GCC unroll 4
    for (int i = 0; i < kLanes<A>; i += kFew) {
      if constexpr (kFew == 4) {
        sum += Vec<A, 4>{wide_[i], wide_[i + 1], wide_[i + 2], wide_[i + 3]};
      } else {
        sum += wide_;
      }
    }
    if constexpr (kFew == 4) {
      return double((sum[0] + sum[2]) + (sum[1] + sum[3])) + one_;
    } else {
      return sum[0] + sum[1] + one_;
    }
  }

 private:
  Vec<A, kLanes<A>> wide_;
  Vec<A, (kLanes<A> < 4 ? kLanes<A> : 4)> four_;
  A one_;
};

template <class V>
struct Pair {
  V first, second;

  template <class Other>
  void operator+=(const Pair<Other>& other) {
    first += other.first;
    second += other.second;
  }
};
template <class V>
Pair(V, V) -> Pair<V>;

// Adds term(Width<W>, i), a Pair, over [0, count).
template <class A, int W = kLanes<A>, class Term>
void accumulate(Pair<Sum<A>>& sums, int64_t count, Term term) {
  constexpr int kStep = 4 * kLanes<A>;
  const int64_t unrolled = count & -kStep;
  for (int64_t i = 0; i < unrolled; i += kStep) {
    // Four vectors to each addition into the sums, which must wait for the one before.
    auto terms = term(Width<W>{}, i);
#pragma GCC unroll 4
    for (int next = W; next < kStep; next += W) terms += term(Width<W>{}, i + next);
    sums += terms;
  }
  for_lanes<A, W>(count - unrolled,
                  [&](auto width, int64_t i) { sums += term(width, unrolled + i); });
}

// For a vector of floats: exp(t) = 2^n * exp(r), where n is whole and |r| <= ln(2) / 2. At n = 128
// it is infinite.
template <class V>
V exponential(V t) {
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0x1.62ep-1f, kLn2Low = 0x1.0bfbe8p-15f;
  const V low = V{} - 80.f, high = V{} + 89.f;
  t = low > t ? low : t;
  t = high < t ? high : t;
  const V rounded = t * 1.44269504f + kRounder, n = rounded - kRounder;
  const V r = t - n * kLn2High - n * kLn2Low, r2 = r * r;
  // The minimax quintic, good to 1e-7, in pairs of terms that don't wait for each other.
  const V series = (r * 0.999999702f + 1.f) + r2 * ((r * 0.166676357f + 0.499991506f) +
                                                    r2 * (r * 0.00829031505f + 0.0418979302f));
  return series * bits_as<V>((bits_as<Vec<uint32_t, sizeof t / 4>>(rounded) + 127) << 23);
}

template <class A, class V>
V sigmoid(V x) {
  constexpr int W = sizeof x / sizeof(A);
  if constexpr (W == 1) {
    return 1 / (1 + std::exp(-x));
  } else if constexpr (std::is_same_v<A, double>) {
    for (int i = 0; i < W; ++i) x[i] = sigmoid<A, A>(x[i]);
    return x;
  } else {
    return 1.f / (1.f + exponential(-x));
  }
}

// The standard normal distribution's cumulative probability and density. Inlined into each loop
// that may need it, this would slow the build.
template <class A, class V>
[[gnu::noinline]] Pair<V> normal_distribution(V z) {
  constexpr int W = sizeof z / sizeof(A);
  if constexpr (W == 1) {
    return {std::erfc(z * A(-M_SQRT1_2)) / 2, std::exp(z * z / -2) * A(kPeakDensity)};
  } else if constexpr (std::is_same_v<A, double>) {
    Pair<V> all{};
    for (int i = 0; i < W; ++i) {
      const auto [below, density] = normal_distribution<A, A>(z[i]);
      all.first[i] = below, all.second[i] = density;
    }
    return all;
  } else {
    const V density = exponential(z * z * -0.5f) * float(kPeakDensity);
    const V tail = density * mills_ratio(1.f / (1.f + kMillsScale * (z < 0 ? -z : z)));
    return {z < 0 ? tail : 1.f - tail, density};
  }
}

}  // namespace ddpnorm::DDPNORM_ISA
