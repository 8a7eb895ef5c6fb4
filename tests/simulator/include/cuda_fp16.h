#pragma once

struct __half {
  __half() = default;
  explicit __half(float number) : value(_Float16(number)) {}
  explicit operator float() const { return value; }

  _Float16 value;
};

struct __half2 {
  __half x, y;
};

inline __half2 __floats2half2_rn(float x, float y) { return {__half(x), __half(y)}; }
