// Two ways to lay rows of logits on vectors. A group is read into scratch, reduced along its `line`, and written from
// `value(index, lanes)`, so one kernel serves both.
#pragma once

#include "simd/blocks.h"
#include "simd/flat.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

struct RowGroup {
  int64_t first;  // element
  int64_t count;
  int64_t classes;
};

struct OneRow : RowGroup {
  static constexpr int64_t kRows = 1;
  static int64_t floats(int64_t classes) { return round_up(classes, kLanes); }

  [[nodiscard]] Row line() const { return {0, classes}; }
  static HWY_INLINE float total(Vec sums) { return hn::GetLane(sums); }
  const float* read(const FlatInput& source, float* scratch) const { return source.read(first, classes, scratch); }

  template <class Value>
  HWY_INLINE void write(const FlatOutput& output, float factor, const Value& value) const {
    HWY_ALIGN float piece[kPiece];
    for (int64_t begin = 0; begin < classes; begin += kPiece) {
      const int64_t length = std::min(kPiece, classes - begin);
      for_each_vector(length, [&](int64_t i, auto lanes) ORTOPS_INLINE { store(value(begin + i, lanes), piece + i); });
      output.write(first + begin, length, piece, factor);
    }
  }
};

// Short rows are transposed: reducing each across the lanes would cost far more. Lanes without a row hold zeros.
struct RowPerLane : RowGroup {
  static constexpr int64_t kRows = kLanes;
  static bool suits(int64_t classes) { return classes <= kMostClasses; }
  static int64_t floats(int64_t classes) { return classes * kLanes; }

  [[nodiscard]] Columns<Whole> line() const { return {0, classes, kLanes, {}}; }
  static HWY_INLINE float total(Vec sums) { return hn::ReduceSum(kF, sums); }

  const float* read(const FlatInput& source, float* scratch) const {
    HWY_ALIGN float converted[kMostClasses * kLanes];
    read_transposed(rows_at(source.read(first, count * classes, converted), classes), count, classes, scratch, kLanes);
    return scratch;
  }

  template <class Value>
  HWY_INLINE void write(const FlatOutput& output, float factor, const Value& value) const {
    HWY_ALIGN float piece[kMostClasses * kLanes];
    HWY_ALIGN float padded[kMostClasses * kLanes];
    const int64_t stride = round_up(classes, kLanes);
    for_each_step(line(), [&](int64_t i, auto lanes) ORTOPS_INLINE { store(value(i, lanes), piece + i); });
    read_transposed(rows_at(piece, kLanes), classes, kLanes, padded, stride);
    // Each row overwrites the padding of the one before.
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t i = 0; i < stride; i += kLanes) store(load(padded + row * stride + i), piece + row * classes + i);
    }
    output.write(first, count * classes, piece, factor);
  }

 private:
  static constexpr int64_t kMostClasses = 128;

  static Matrix rows_at(const float* data, int64_t stride) {
    return {reinterpret_cast<std::byte*>(const_cast<float*>(data)), DType::kFloat32, stride, 1};
  }
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
