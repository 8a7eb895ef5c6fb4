#pragma once

struct __half {
  __half() = default;
  explicit __half(float number) : value(_Float16(number)) {}
  explicit operator float() const { return value; }

  _Float16 value;
};
