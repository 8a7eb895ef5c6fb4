// Large tensors move in packs of 16 bytes, or else element by element.
#pragma once

#include "numbers.cuh"

namespace ddpnorm::cuda {

// Left undecoded until it is used, so that a thread can start several loads without waiting.
using Pack = uint4;

template <size_t kBytes>
using Bits =
    std::conditional_t<kBytes <= 4, std::conditional_t<kBytes == 2, unsigned short, unsigned>,
                       std::conditional_t<kBytes == 8, unsigned long long, Pack>>;

template <class T>
constexpr int kPackSize = sizeof(Pack) / sizeof(T);

template <class T, class Raw, int kSize = sizeof(Raw) / sizeof(T)>
__device__ Registers<RealOf<T>, kSize> decode(const Raw& raw) {
  Registers<RealOf<T>, kSize> values;
  if constexpr (std::is_same_v<T, __nv_bfloat16> && kSize > 1) {  // in one instruction each
    const auto pairs = bit_cast<Registers<unsigned, kSize / 2>>(raw);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      values[i] = bit_cast<float>(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    }
  } else {
    const auto items = bit_cast<Registers<T, kSize>>(raw);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = RealOf<T>(items[i]);
  }
  return values;
}

template <class T, int kSize>
__device__ Bits<sizeof(T) * kSize> encode(const Registers<RealOf<T>, kSize>& values) {
  if constexpr (sizeof(T) == 2 && kSize > 1) {  // two to an instruction
    Registers<unsigned, kSize / 2> pairs;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      pairs[i / 2] = std::is_same_v<T, __half>
                         ? bit_cast<unsigned>(__floats2half2_rn(values[i], values[i + 1]))
                         : bit_cast<unsigned>(__floats2bfloat162_rn(values[i], values[i + 1]));
    }
    return bit_cast<Pack>(pairs);
  } else {
    Registers<T, kSize> items;
#pragma unroll
    for (int i = 0; i < kSize; ++i) items[i] = T(values[i]);
    return bit_cast<Bits<sizeof items>>(items);
  }
}

}  // namespace ddpnorm::cuda
