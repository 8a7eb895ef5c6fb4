// What batch norm does to a standardized value, and the derivative of that.
#pragma once

#include "batch_walks.h"

namespace ddpnorm::DDPNORM_ISA {

// A number for the loops. Interleaved::to_bfloat16() needs its NaN to have no payload.
template <class A>
A constant(double value) {
  const A narrow = value;
  return narrow == narrow ? narrow : NAN;
}

// xhat * weight + bias  as  (input - center) * scale + shift. `center` is the mean rounded to A,
// which subtracts exactly from nearby values, and `shift` makes up for the rounding.
template <class T>
class Affine {
  using A = Wide<T>;

 public:
  Affine(const Tiling& tiling, const Batch& batch, const Transform& transform)
      : groups(transform.per_sample ? batch.samples : 1),
        stride(transform.per_sample ? batch.channels : 0),
        center(batch.channels),
        scale(groups * batch.channels),
        shift(groups * batch.channels),
        tiling_(tiling),
        transform_(transform) {}

  void read_weights(int64_t group, Range channels, double* weights) const {
    read_or(1, transform_.weight, group, channels, weights);
  }

  // Writes these channels' weights and biases to a [2, channels] array.
  void copy_to(double* affine, int64_t size, Range channels) const {
    read_weights(0, channels, affine + channels.begin);
    read_or(0, transform_.bias, 0, channels, affine + size + channels.begin);
  }

  // Both arrays start at the first of `channels`.
  void set(Range channels, const double* mean, const double* invstd) const {
    const int64_t size = channels.size();
    A* const centers = center + channels.begin;
    for (int64_t i = 0; i < size; ++i) centers[i] = constant<A>(mean[i]);
    for (int64_t group = 0; group < groups; ++group) {
      PerChannel weight, bias;
      read_weights(group, channels, weight);
      read_or(0, transform_.bias, group, channels, bias);
      A *const scales = scale + group * stride, *const shifts = shift + group * stride;
      for (int64_t i = 0; i < size; ++i) {
        const double gain = invstd[i] * weight[i];
        scales[channels.begin + i] = constant<A>(gain);
        shifts[channels.begin + i] = constant<A>(bias[i] + (centers[i] - mean[i]) * gain);
      }
      tiling_.arrange<T>(scales + channels.begin, size);
      tiling_.arrange<T>(shifts + channels.begin, size);
    }
    tiling_.arrange<T>(centers, size);
  }

  template <int W>
  struct Constants {
    Lanes<A, W> center, scale, shift;
  };

  // Bare pointers, which a loop can keep in registers.
  struct View {
    const A *center, *scale, *shift;
    int64_t stride;

    template <class Extent>
    Constants<Extent::value> load(Channels<Extent> channels) const {
      return {channels.load(center), channels.load(scale, stride), channels.load(shift, stride)};
    }
  };

  View view() const { return {center, scale, shift, stride}; }

  const int64_t groups, stride;  // of `scale` and `shift`, which are [groups, channels]
  const Buffer<A> center, scale, shift;

 private:
  void read_or(double absent, const Array& array, int64_t group, Range channels,
               double* values) const {
    if (!array.data) return void(std::fill_n(values, channels.size(), absent));
    read_run(array, group * stride + channels.begin, channels.size(), values);
  }

  const Tiling& tiling_;
  const Transform& transform_;
};

// The common cases are compiled without the tests for the others, which would halve their speed.
enum class Kind { kPlain, kRelu, kReluOfSum, kRelu6, kSilu, kAny };

// The mask, the residual and the activation.
template <class T, Kind kKind>
struct Variant {
  using Element = T;
  static constexpr Kind kind = kKind;
  static constexpr bool kMayAdd = kind == Kind::kReluOfSum || kind == Kind::kAny;
  // Whether a backward's first pass may store the gradient of `affine`, for its second.
  static constexpr bool kMayKeep = kMayAdd || kind == Kind::kSilu;
  const uint8_t* mask;
  const T* residual;
  Activation chosen;
  Wide<T> negative_slope;

  bool adds() const { return kind == Kind::kAny ? residual != nullptr : kMayAdd; }

  Activation activation() const {
    if (kind == Kind::kAny) return chosen;
    if (kind == Kind::kRelu6) return Activation::kRelu6;
    return kind == Kind::kSilu ? Activation::kSilu : Activation::kRelu;
  }

  template <class At, class V>
  V keep(At at, V value) const {
    return kind == Kind::kAny && mask ? at.keep(mask, value) : value;
  }

  template <class At, class V>
  V forward(At at, V affine) const {
    if constexpr (kind == Kind::kPlain) return affine;
    const V z = adds() ? affine + at.load(residual) : affine;
    return keep(at, lanewise([*this](auto half) { return activate(half); }, z));
  }

  // The gradient of `affine`, which is computed again rather than stored.
  template <class At, class V>
  V backward(At at, V affine, V grad) const {
    if constexpr (kind == Kind::kPlain) return grad;
    const V z = adds() ? affine + at.load(residual) : affine;
    return keep(at, lanewise([*this](auto... halves) { return chain(halves...); }, z, grad));
  }

  template <class V>
  V activate(V z) const {
    if (activation() == Activation::kRelu) return V{} > z ? V{} : z;  // or NaN
    if (activation() == Activation::kLeakyRelu) return z > 0 ? z : z * negative_slope;
    if (activation() == Activation::kIdentity) return z;
    if (activation() == Activation::kSilu) return z * sigmoid<Wide<T>>(z);
    if (activation() == Activation::kRelu6) return relu6(z);
    if (activation() == Activation::kHardswish) return z * (relu6(z + 3) * (Wide<T>(1) / 6));
    return z * normal_distribution<Wide<T>>(z).first;
  }

  template <class V>
  static V relu6(V z) {
    const V six = V{} + 6, positive = V{} > z ? V{} : z;
    return six < positive ? six : positive;
  }

  template <class V>
  V chain(V z, V grad) const {
    if (activation() == Activation::kRelu) return z <= 0 ? V{} : grad;
    if (activation() == Activation::kLeakyRelu) return z > 0 ? grad : grad * negative_slope;
    if (activation() == Activation::kIdentity) return grad;
    if (activation() == Activation::kRelu6) return z <= 0 ? V{} : z >= 6 ? V{} : grad;
    if (activation() == Activation::kHardswish) {
      return z <= -3 ? V{} : z >= 3 ? grad : grad * (z * (Wide<T>(1) / 3) + Wide<T>(0.5));
    }
    if (activation() == Activation::kGelu) {
      const auto [below, density] = normal_distribution<Wide<T>>(z);
      return grad * (below + z * density);
    }
    const V gate = sigmoid<Wide<T>>(z);
    return grad * (gate * (1 + z * (1 - gate)));
  }
};

// Calls body(Variant) for the type of the input.
template <class Parameters, class Body>
void with_variant(const Parameters& p, bool has_residual, Body body) {
  with_type(p.input, [&](auto* input) {
    using T = std::remove_pointer_t<decltype(input)>;
    const Wide<T> slope = p.negative_slope;
    if constexpr (std::is_same_v<T, float> || std::is_same_v<T, BFloat16>) {  // which CPUs train in
      const Activation activation = p.mask.data ? Activation::kIdentity : p.activation;
      if (activation == Activation::kRelu && p.residual.data) {
        return body(Variant<T, Kind::kReluOfSum>{nullptr, as<T>(p.residual)});
      }
      if (!has_residual && !p.residual.data) {
        if (activation == Activation::kRelu) return body(Variant<T, Kind::kRelu>{});
        if (activation == Activation::kRelu6) return body(Variant<T, Kind::kRelu6>{});
        if (activation == Activation::kSilu) return body(Variant<T, Kind::kSilu>{});
      }
    }
    if (p.activation != Activation::kIdentity || p.mask.data || has_residual) {
      body(Variant<T, Kind::kAny>{as<uint8_t>(p.mask), as<T>(p.residual), p.activation, slope});
    } else {
      body(Variant<T, Kind::kPlain>{});
    }
  });
}

}  // namespace ddpnorm::DDPNORM_ISA
