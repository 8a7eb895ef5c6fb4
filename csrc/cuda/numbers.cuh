// Element types, and the type in which each is computed.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <stdexcept>
#include <type_traits>

#include "common.h"

namespace ddpnorm::cuda {

// Most GPUs have few float64 units, so narrower types use them per channel but never per element.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body` with a value of the type that `dtype` names.
template <class Body>
void dispatch(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat64) return body(double{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return body(__half{});
  throw std::invalid_argument("expected a floating-point tensor");
}

// Calls `body` with `value`, one of the first kCount of an enum, as a std::integral_constant.
template <int kCount, class Enum, class Body>
void with_constant(Enum value, Body body) {
  constexpr Enum kLast = Enum(kCount - 1);
  if (value == kLast) return body(std::integral_constant<Enum, kLast>{});
  if constexpr (kCount > 1) with_constant<kCount - 1>(value, body);
}

template <class T>
__device__ T* elements(const Array& array) {
  T* const address = static_cast<T*>(array.data);
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));  // which isn't known of an address read from memory
#endif
  return address;
}

// Parameters and buffers have a type of their own. They are small, so it is a run-time choice.
template <class Real = double>
__device__ Real read(const Array& array, int64_t index) {
  if (array.dtype == DType::kFloat32) return elements<float>(array)[index];
  if (array.dtype == DType::kFloat64) return Real(elements<double>(array)[index]);
  if (array.dtype == DType::kFloat16) return float(elements<__half>(array)[index]);
  return float(elements<__nv_bfloat16>(array)[index]);
}

__device__ inline double read_or(const Array& array, int64_t index, double absent) {
  return array.data ? read(array, index) : absent;
}

template <class Real>
__device__ void write(const Array& array, int64_t index, Real value) {
  if (array.dtype == DType::kFloat32) {
    elements<float>(array)[index] = float(value);
  } else if (array.dtype == DType::kFloat64) {
    elements<double>(array)[index] = value;
  } else if (array.dtype == DType::kFloat16) {
    elements<__half>(array)[index] = __half(float(value));
  } else {
    elements<__nv_bfloat16>(array)[index] = __nv_bfloat16(float(value));
  }
}

template <class Real>
__device__ bool is_finite(Real value) {
  return value - value == 0;
}

// Within an ulp or two, for a value of at least 1. A float32's takes no call of a slow routine.
__device__ inline float quick_inverse(float value) { return __fdividef(1, value); }
__device__ inline double quick_inverse(double value) { return 1 / value; }

__device__ inline bool is_finite_in(DType dtype, double value) {
  if (dtype == DType::kFloat32) return is_finite(float(value));
  if (dtype == DType::kFloat64) return is_finite(value);
  if (dtype == DType::kFloat16) return is_finite(float(__half(float(value))));
  return is_finite(float(__nv_bfloat16(float(value))));
}

// An array that can be passed by value. Index it only in unrolled loops, or it leaves registers.
template <class T, int kSize>
struct Registers {
  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }

  T items[kSize];
};

template <class To, class From>
__device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

}  // namespace ddpnorm::cuda
