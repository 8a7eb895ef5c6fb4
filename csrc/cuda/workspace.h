// Cuts a call's scratch memory into arrays.
#pragma once

#include "grid.h"

namespace ddpnorm::cuda {

class Workspace {
 public:
  // open() will point `array` at new memory, and copy there whatever it holds now.
  void reserve(Array& array, size_t bytes) {
    pieces_[count_++] = {&array, bytes_, bytes};
    bytes_ += ceil_div(bytes, kAlignment) * kAlignment;
  }

  // Copying the rare input that needs it keeps a slower twin of each loop out of the kernels.
  void align(Array& input, size_t bytes) {
    if (reinterpret_cast<uintptr_t>(input.data) % kAlignment) reserve(input, bytes);
  }

  void open(const Launch& launch) const {
    char* const memory = static_cast<char*>(launch.scratch(bytes_));
    for (const auto& [array, offset, bytes] : List<Piece>{pieces_, count_}) {
      if (array->data) {
        check(cudaMemcpyAsync(memory + offset, array->data, bytes, cudaMemcpyDeviceToDevice,
                              static_cast<cudaStream_t>(launch.stream)));
      }
      array->data = memory + offset;
    }
  }

 private:
  static constexpr size_t kAlignment = 16;

  struct Piece {
    Array* array;
    size_t offset, bytes;
  };

  Piece pieces_[6];
  size_t count_ = 0, bytes_ = 0;
};

}  // namespace ddpnorm::cuda
