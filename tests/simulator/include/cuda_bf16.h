#pragma once

#include <string.h>

#include <cstdint>

struct __nv_bfloat16 {
  __nv_bfloat16() = default;

  // Rounds to the nearest, with ties to even.
  explicit __nv_bfloat16(float number) {
    uint32_t wide;
    memcpy(&wide, &number, sizeof wide);
    bits = number != number ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  explicit operator float() const {
    const uint32_t wide = uint32_t(bits) << 16;
    float number;
    memcpy(&number, &wide, sizeof number);
    return number;
  }

  uint16_t bits;
};

struct __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {__nv_bfloat16(x), __nv_bfloat16(y)};
}
