// Loads and stores of a weight's packs, which may be short or misaligned.
//
// Which elements form a pack depends on the shape alone. The address decides only whether a pack
// moves at once or element by element, so results have the same bits at any alignment.
#pragma once

#include "pack.cuh"

namespace ddpnorm::cuda {

template <class T>
using Values = Registers<RealOf<T>, kPackSize<T>>;

// Where a pack lies in a tensor.
struct Place {
  int64_t offset;    // of its first element
  int64_t position;  // of that element, along the dimensions being walked
  int size;          // short at the end of a run, and 0 beyond the end of a walk
};

template <class T>
__device__ bool moves_at_once(const T* address, int size) {
  return size == kPackSize<T> && reinterpret_cast<uintptr_t>(address) % sizeof(Pack) == 0;
}

// The launch must not write `array`. A short pack is filled with zeros.
template <class T>
__device__ Pack load(const Array& array, const Place& place) {
  const T* address = elements<T>(array) + place.offset;
  if (moves_at_once(address, place.size)) return __ldg(reinterpret_cast<const Pack*>(address));
  Registers<T, kPackSize<T>> items;
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) items[i] = i < place.size ? address[i] : T{};
  return bit_cast<Pack>(items);
}

template <class T>
__device__ void store(const Array& array, const Place& place, const Values<T>& values) {
  const Pack pack = encode<T>(values);
  T* address = elements<T>(array) + place.offset;
  if (moves_at_once(address, place.size)) {
    *reinterpret_cast<Pack*>(address) = pack;
    return;
  }
  const auto items = bit_cast<Registers<T, kPackSize<T>>>(pack);
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) {
    if (i < place.size) address[i] = items[i];
  }
}

}  // namespace ddpnorm::cuda
