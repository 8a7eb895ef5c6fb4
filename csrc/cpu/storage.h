// Loads and stores of the four floating types, at any alignment.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "common.h"
#include "interleaved.h"

namespace ddpnorm::DDPNORM_ISA {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The most elements of T that one step takes, when the arithmetic is in A.
template <class T, class A>
constexpr int kWidest =
    std::is_same_v<T, BFloat16> && std::is_same_v<A, float> ? Interleaved::kWidth : kLanes<A>;

template <int W>
Vec<float, W> from_float16(Vec<uint16_t, W> half) {
#ifdef __AVX2__
  if constexpr (W == 1) return _cvtsh_ss(half);
  if constexpr (W == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(bits_as<int64_t>(half)));
  if constexpr (W == 8) return _mm256_cvtph_ps(__m128i(half));
#endif
#ifdef __AVX512F__
  if constexpr (W == 16) return _mm512_maskz_cvtph_ps(0xffff, __m256i(half));
#endif
  using Bits = Vec<uint32_t, W>;
  using V = Vec<float, W>;
  const Bits bits = convert<uint32_t, uint16_t, W>(half), magnitude = bits & 0x7fff;
  const Bits rebiased = (magnitude << 13) + (112u << 23);
  // A subnormal counts units of 2^-24, and so does the significand of 0.5.
  const Bits subnormal = bits_as<Bits>(bits_as<V>(magnitude | 0x3f000000) - 0.5f);
  Bits result = magnitude < 0x400 ? subnormal : rebiased;
  result = magnitude >= 0x7c00 ? result | 0x7f800000 : result;
  return bits_as<V>(result | (bits & 0x8000) << 16);
}

template <int W>
Vec<uint16_t, W> to_float16(Vec<float, W> value) {
  using Half = Vec<uint16_t, W>;
#ifdef __AVX2__
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT;
  if constexpr (W == 1) return _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(value), kNearest), 0);
  if constexpr (W == 4) return bits_as<Half>(_mm_cvtsi128_si64(_mm_cvtps_ph(value, kNearest)));
  if constexpr (W == 8) return Half(_mm256_cvtps_ph(value, kNearest));
#endif
#ifdef __AVX512F__
  if constexpr (W == 16) return Half(_mm512_maskz_cvtps_ph(0xffff, value, kNearest));
#endif
  using Bits = Vec<uint32_t, W>;
  using V = Vec<float, W>;
  const Bits bits = bits_as<Bits>(value), magnitude = bits & 0x7fffffff;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits subnormal = bits_as<Bits>(bits_as<V>(magnitude) + 0.5f) - 0x3f000000;
  Bits result = magnitude < (113u << 23) ? subnormal : normal;
  result = magnitude >= (143u << 23) ? Bits{} + 0x7c00 : result;
  result = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : result;
  return convert<uint16_t, uint32_t, W>(result | (bits >> 16 & 0x8000));
}

template <int W>
Vec<uint16_t, W> to_bfloat16(Vec<float, W> value) {
  using Bits = Vec<uint32_t, W>;
  const Bits bits = bits_as<Bits>(value);
  const Bits nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return convert<uint16_t, uint32_t, W>(value == value ? nearest_even : Bits{} + 0x7fc0);
}

// W elements as they lie in memory. The lanes that a Part leaves out are 0, and aren't touched.
template <class Raw, class T, class Extent>
Raw read(const T* source, [[maybe_unused]] Extent extent) {
  Raw raw;
#ifdef __AVX512F__
  if constexpr (kIsPart<Extent>) {
    const uint64_t bytes = extent.bytes_of(source);
    if constexpr (sizeof raw == 64) return Raw(_mm512_maskz_loadu_epi8(bytes, source));
    if constexpr (sizeof raw == 32) return Raw(_mm256_maskz_loadu_epi8(bytes, source));
    const auto loaded = _mm_maskz_loadu_epi8(bytes, source);
    return std::memcpy(&raw, &loaded, std::min(sizeof raw, sizeof loaded)), raw;
  }
#endif
  std::memcpy(&raw, source, sizeof raw);
  return raw;
}

template <class A, int W, class T, class Extent = Width<W>>
Lanes<A, W> load(const T* source, Extent extent = {}) {
  constexpr bool interleaves = std::is_same_v<Lanes<A, W>, Interleaved>;
  if constexpr (interleaves && std::is_same_v<T, float> && kIsPart<Extent>) {  // never arranged
    const Part<W / 2> rest{{}, extent.count - W / 2};
    return Interleaved::from_sequence(load<A, W / 2>(source), load<A, W / 2>(source + W / 2, rest));
  } else if constexpr (interleaves && std::is_same_v<T, float>) {
    return {load<A, W / 2>(source), load<A, W / 2>(source + W / 2)};
  } else if constexpr (interleaves) {
    static_assert(std::is_same_v<T, BFloat16>);
    return Interleaved::from_bfloat16(read<Interleaved::Bits>(source, extent));
  } else if constexpr (std::is_enum_v<T>) {
    const auto raw = read<Vec<uint16_t, W>>(source, extent);
    if constexpr (std::is_same_v<T, Float16>) {
      return convert<A, float, W>(from_float16<W>(raw));
    } else {
      return convert<A, float, W>(
          bits_as<Vec<float, W>>(convert<uint32_t, uint16_t, W>(raw) << 16));
    }
  } else {
    return convert<A, T, W>(read<Vec<T, W>>(source, extent));
  }
}

// With `stream`, a whole aligned vector bypasses the cache, which saves reading the line first.
template <class T, class Raw, class Extent>
void write(T* target, Raw raw, [[maybe_unused]] bool stream, [[maybe_unused]] Extent extent) {
#ifdef __AVX512F__
  if constexpr (kIsPart<Extent>) {
    const uint64_t bytes = extent.bytes_of(target);
    if constexpr (sizeof raw == 64) {
      return _mm512_mask_storeu_epi8(target, bytes, __m512i(raw));
    } else {
      return _mm256_mask_storeu_epi8(target, bytes, __m256i(raw));
    }
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof raw >= 16 && sizeof raw <= kVectorBytes) {
    if (stream && reinterpret_cast<uintptr_t>(target) % sizeof raw == 0) {
      if constexpr (sizeof raw == 16) _mm_stream_si128((__m128i*)target, bits_as<__m128i>(raw));
      if constexpr (sizeof raw == 32) _mm256_stream_si256((__m256i*)target, bits_as<__m256i>(raw));
      if constexpr (sizeof raw == 64) _mm512_stream_si512((__m512i*)target, bits_as<__m512i>(raw));
      return;
    }
  }
#endif
  std::memcpy(target, &raw, sizeof raw);
}

// Streamed writes are unordered, so other threads may miss them until this.
inline void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

template <int W, class T, class Extent = Width<W>>
void store(T* target, Lanes<Wide<T>, W> value, bool stream = false, Extent extent = {}) {
  constexpr bool interleaves = std::is_same_v<decltype(value), Interleaved>;
  if constexpr (interleaves && std::is_same_v<T, float>) {
    store<W / 2>(target, value.even), store<W / 2>(target + W / 2, value.odd);
  } else if constexpr (interleaves) {
    write(target, value.to_bfloat16(), stream, extent);
  } else if constexpr (std::is_enum_v<T>) {
    write(target, std::is_same_v<T, Float16> ? to_float16<W>(value) : to_bfloat16<W>(value), stream,
          extent);
  } else {
    write(target, value, stream, extent);
  }
}

// Calls body(T*) with the array's data.
template <class Body>
auto with_type(const Array& array, Body body) {
  switch (array.dtype) {
    case DType::kFloat32:
      return body(static_cast<float*>(array.data));
    case DType::kFloat64:
      return body(static_cast<double*>(array.data));
    case DType::kBFloat16:
      return body(static_cast<BFloat16*>(array.data));
    case DType::kFloat16:
      return body(static_cast<Float16*>(array.data));
    default:
      throw std::invalid_argument("expected a floating-point array");
  }
}

template <class T>
T* as(const Array& array) {
  return static_cast<T*>(array.data);
}

// Small arrays, whose type is known only at run time, are read and written a run at a time.

template <class A>
[[gnu::noinline]] void read_run(const Array& array, int64_t first, int64_t count, A* target) {
  with_type(array, [&](const auto* data) {
    for_lanes<std::common_type_t<A, Wide<std::decay_t<decltype(*data)>>>>(
        count,
        [&](auto width, int64_t i) { store<width>(target + i, load<A, width>(data + first + i)); });
  });
}

template <class A>
[[gnu::noinline]] void write_run(const A* source, int64_t first, int64_t count,
                                 const Array& array) {
  with_type(array, [&](auto* data) {
    using Narrow = Wide<std::decay_t<decltype(*data)>>;
    for_lanes<double>(count, [&](auto width, int64_t i) {
      store<width>(data + first + i, load<Narrow, width>(source + i));
    });
  });
}

// The least magnitude that write_run() makes infinite. It rounds to float32 on the way to 16 bits.
inline double overflow_of(DType dtype) {
  if (dtype == DType::kFloat16) return 0x1.ffep15 - 0x1p-9;
  if (dtype == DType::kBFloat16) return 0x1.ffp127 - 0x1p103;
  return dtype == DType::kFloat32 ? 0x1.ffffffp127 : INFINITY;
}

// Uninitialized working memory. A small layer's needs no allocation.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size) : large_(size > kSmall ? new T[size] : nullptr) {}
  operator T*() const { return large_ ? large_.get() : small_; }

 private:
  static constexpr int64_t kSmall = 64;
  std::unique_ptr<T[]> large_;
  mutable T small_[kSmall];
};

}  // namespace ddpnorm::DDPNORM_ISA
