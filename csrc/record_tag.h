// The tag at the end of a record that passes between ranks. It says what the record is for, so that
// none is pooled with the wrong one. ddpnorm/distributed/records.py defines the fields, and does
// the same in torch's operators.
#pragma once

#include "common.h"

namespace ddpnorm {

struct Tag {
  int64_t phase = 0, layer = 0, requires_grad = 0, call = 0;
};

constexpr int kTagSize = 4;
// Two layers' numbers that are this far apart belong to different models, and aren't compared.
constexpr int64_t kUnrelated = 1 << 20;

DDPNORM_HOST_DEVICE static constexpr int64_t record_size(int64_t channels) {
  return 2 * channels + 1 + kTagSize;
}

DDPNORM_HOST_DEVICE static inline void write_tag(const Array& record, int64_t channels,
                                                 const Tag& tag) {
  double* const fields = static_cast<double*>(record.data) + 2 * channels + 1;
  fields[0] = double(tag.phase), fields[1] = double(tag.layer);
  fields[2] = double(tag.requires_grad), fields[3] = double(tag.call);
}

// Writes all that follows the sums in a backward's record.
DDPNORM_HOST_DEVICE static inline void finish_sums(const Array& record, int64_t channels, Tag tag,
                                                   const Array& call) {
  static_cast<double*>(record.data)[2 * channels] = 0;
  tag.call = int64_t(*static_cast<const double*>(call.data));
  write_tag(record, channels, tag);
}

// Whether all ranks' records belong together. Writes the verdict too, unless that is null.
DDPNORM_HOST_DEVICE static inline bool compare_tags(const Array& records, int64_t ranks,
                                                    int64_t channels, bool is_forward,
                                                    double* verdict) {
  bool agree = true;
  for (int field = 0; field < kTagSize; ++field) {
    const double* place = static_cast<const double*>(records.data) + 2 * channels + 1 + field;
    int64_t lowest = 0, highest = 0, sum = 0;
    for (int64_t rank = 0; rank < ranks; ++rank, place += record_size(channels)) {
      const int64_t value = int64_t(*place);
      if (value && (!lowest || value < lowest)) lowest = value;
      if (value > highest) highest = value;
      sum += value;
    }
    const bool is_call = field == kTagSize - 1;
    const bool differs = lowest < highest && highest - lowest < kUnrelated;
    const bool mismatches = differs && !(is_call && is_forward);
    agree &= !mismatches;
    if (verdict) verdict[field] = mismatches;
    if (verdict && is_call) verdict[kTagSize] = double(1 + sum % (kUnrelated - 1));
  }
  return agree;
}

}  // namespace ddpnorm
