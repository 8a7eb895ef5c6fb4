// Batch norm's four primitives: the contract that the CPU and CUDA kernels share.
//
//   xhat = (input - mean) * invstd
//   output = activation(xhat * weight + bias + residual), and 0 where masked out
//   g = grad_output * activation'(...), and 0 where masked out
//
// Three float64 records pass between the primitives, and between ranks:
//   moments     [mean (C), sum of squared deviations (C), count, Tag]; all but Tag are 0 if empty
//   statistics  [mean (C), invstd (C), count]
//   sums        [sum of weight * g (C), sum of weight * g * xhat (C), 0, Tag]
//
// A primitive that is given the records of several ranks compares their tags, and writes a verdict:
//   verdict     [for each field of the Tag, 1 if it differs and 0 if not; the call's number]
// If any field differs, its result is NaN and it publishes nothing.
//
// Whatever a masked-out position holds, NaN included, enters no result. A batch may be empty, and
// its records are still written; there is always at least one channel.
#pragma once

#include "dither.h"
#include "record_tag.h"

namespace ddpnorm {

enum class Activation : int32_t { kIdentity, kRelu, kLeakyRelu, kSilu, kRelu6, kHardswish, kGelu };

struct Batch {
  Array input;  // [samples, channels, spatial], or [samples, spatial, channels] if channels_last
  Array mask;   // optional: bool [samples, spatial], true for real values
  int64_t samples = 0;
  int64_t channels = 0;
  int64_t spatial = 0;
  bool channels_last = false;  // always set when spatial is 1
};

// What follows the standardization. Each array is optional.
struct Transform {
  Array weight;  // any floating type: [channels], or [samples, channels] if per_sample
  Array bias;    // likewise
  bool per_sample = false;
  Array residual;  // like input
  Activation activation = Activation::kIdentity;
  double negative_slope = 0;
};

struct BatchNormStatistics : Batch {
  Tag tag;
  Array moments;  // written
};

// A normalization can be run in two stages, so that its activation is chosen after its statistics.
enum class Stage : int32_t {
  kBoth,
  kStatistics,  // writes `statistics` and `affine` and publishes, but has no output
  kOutput,      // reads those two in place of the weight, the bias and the batch's statistics
};

// In training, the statistics are those of `moments`, merged in rank order, or those of the batch
// when there are no ranks. The variance of a count of 0 is 0, and invstd is 0 where var + eps is.
//
// Training also publishes, unless the count is under 2: `batches` goes up by one, and each channel
// moves to  (1 - f) * running + f * (mean, unbiased variance),  unless either new value is not
// finite in its buffer's type. f is `momentum`, or if `cumulative`, 1 / batches after the
// increment. Buffers of 16 bits get the dithered() values.
//
// Outside training, the statistics are the running ones, with a count of 0.
struct BatchNormNormalize : Batch, Transform {
  bool training = false;
  double eps = 0;
  Array moments;  // a row for each rank
  int64_t ranks = 0;
  Array verdict;  // written, if there are ranks

  Array running_mean;  // [channels], any floating type; both are optional in training
  Array running_var;
  Array batches;  // optional: int64 scalar; present if cumulative, and only with running_mean
  double momentum = 0;
  bool cumulative = false;

  Array output;      // like input
  Array statistics;  // written, if present

  Stage stage = Stage::kBoth;  // the other two take no mask, and no affine map per sample
  Array affine;                // float64 [weight (C), bias (C)], with 1 and 0 for those absent
};

// Gives `p` with its weight and bias in `affine`, if that is where they are.
static inline BatchNormNormalize with_weights(BatchNormNormalize p) {
  if (p.stage != Stage::kOutput) return p;
  p.weight = p.affine;
  p.bias = {static_cast<double*>(p.affine.data) + p.channels, DType::kFloat64};
  return p;
}

struct BatchNormGradient : Batch, Transform {
  Array grad_output;  // like input
  Array statistics;

  Array grad_weight;  // optional, like weight: this rank's sum of g * xhat
  Array grad_bias;    // optional, like bias: this rank's sum of g
};

struct BatchNormGradientSums : BatchNormGradient {
  Tag tag;
  Array call;  // a float64 scalar from the forward's verdict, which takes the place of `tag.call`
  Array sums;  // written
};

// grad_input = invstd * (weight * g - (sums[0] + xhat * sums[1]) / max(count, 1))  in training,
// and  invstd * weight * g  outside it; 0 where masked out.
//
// `sums` are added in rank order. With no ranks this also does the work of BatchNormGradientSums,
// and only then are grad_weight and grad_bias given.
struct BatchNormInputGradient : BatchNormGradient {
  bool training = false;
  Array sums;  // a row for each rank
  int64_t ranks = 0;
  Array verdict;  // written, if there are ranks

  Array grad_input;     // optional, like input
  Array grad_residual;  // optional, like input: g
};

}  // namespace ddpnorm
