// A tile and a strip as 16-bit factors, two to each 32 bits, as the processors' dot products take them.
//
// bfloat16 factors are just rounded. Integers count in a unit of their row's own: each query, key and value is scaled
// by its largest magnitude, and a query's weights by their sum. That keeps every 32-bit sum in range, no token coarsens
// another, and a NaN or an infinity shows in the unit. It keeps some 12 bits where bfloat16 keeps 8.
#pragma once

#include "ops/attention/strips/strip.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

enum class PairType : uint8_t { kBfloat16, kInt16 };

// Wider heads would leave integers fewer bits than bfloat16 has.
inline constexpr int64_t kWidestPairedHead = 1024;

// Scratch for one thread. Matrices are padded with zeros to whole pairs.
template <PairType kType>
class PairFactors {
 public:
  explicit PairFactors(const AttentionInputs& in);

  // Row i of `strip.queries` takes channels 2i and 2i + 1.
  void load_queries(Matrix queries, const Strip& strip) const;
  void load_tile(Matrix keys, Matrix values, int64_t count);
  // In place: row i takes the weights of keys 2i and 2i + 1.
  void pair_weights(const Strip& strip, Range span, float* weights);

  // A row for each key, which holds its pairs of channels.
  [[nodiscard]] const float* keys() const { return keys_.get(); }
  [[nodiscard]] int64_t key_stride() const { return key_stride_; }
  // A row for each pair of keys, which holds their channels.
  [[nodiscard]] const float* values() const { return values_.get(); }
  [[nodiscard]] int64_t value_stride() const { return value_stride_; }

  // Of integers: a unit for each key, and for each lane the unit of weights · values.
  [[nodiscard]] const float* key_units() const { return key_units_; }
  [[nodiscard]] const float* output_units() const { return output_units_; }

 private:
  void load_keys(Matrix keys, int64_t count);
  void load_values(Matrix values, int64_t count);

  const AttentionInputs& in_;
  float largest_factor_;  // of a score
  int64_t key_stride_;
  int64_t value_stride_;
  Buffer<float> rows_;  // a tile's keys or values, as floats
  Buffer<float> keys_;
  Buffer<float> values_;
  HWY_ALIGN float key_units_[kTile] = {};
  HWY_ALIGN float value_units_[kTile] = {};
  HWY_ALIGN float output_units_[kStrip] = {};
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
