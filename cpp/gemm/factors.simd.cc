#include "gemm/factors.h"

#include <algorithm>
#include <bit>

#include "gemm/rotation.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr hn::Repartition<int16_t, FloatTag> kShorts;
constexpr hn::Repartition<int8_t, FloatTag> kBytes;

// `padded` is a multiple of the vector length, and is filled up with zeros.
template <class T>
void encode_floats(const float* values, int64_t count, int64_t padded, T* to) {
  for_each_vector(count, [&](int64_t i, auto lanes) ORTOPS_INLINE {
    const Vec x = lanes.load(values + i);
    Whole::store(hn::MulAdd(x, zeros(), x), to + i);
  });
  for (int64_t i = round_up(count, kLanes); i < padded; i += kLanes) Whole::store(zeros(), to + i);
}

// Rotates a segment, shrunk so that no finite row overflows. Returns its largest magnitude, or something not finite.
HWY_INLINE float rotate(const float* values, int64_t count, float* rotated) {
  static constexpr auto kSigns = rotation_signs(1 / (kHadamardGain * kHadamardGain));
  auto largest = hn::Zero(kI);  // as integers, NaNs are largest
  const auto rotate_block = [&](const float* from, float* to) ORTOPS_INLINE {
    Vec x[kRotatedVectors];
    HWY_UNROLL(16)
    for (int i = 0; i < kRotatedVectors; ++i) x[i] = load(from + i * kLanes) * load(&kSigns[i * kLanes]);
    hadamard(x);
    HWY_UNROLL(16)
    for (int i = 0; i < kRotatedVectors; ++i) {
      store(x[i], to + i * kLanes);
      largest = hn::Max(largest, hn::BitCast(kI, hn::Abs(x[i])));
    }
  };
  int64_t first = 0;
  for (; first + kRotated <= count; first += kRotated) rotate_block(values + first, rotated + first);
  if (first < count) {
    std::fill(std::copy(values + first, values + count, rotated + first), rotated + first + kRotated, 0.0F);
    rotate_block(rotated + first, rotated + first);
  }
  return std::bit_cast<float>(hn::ReduceMax(kI, largest));
}

// Four vectors of floats from -127 to 127 times `1 / factor`, as one of bytes.
HWY_INLINE auto quantize(const float* from, Vec factor) {
  const auto rounded = [&](int i) ORTOPS_INLINE {
#if HWY_TARGET == HWY_AVX3
    return hn::Vec<decltype(kI)>{_mm512_cvtps_epi32((load(from + i * kLanes) * factor).raw)};
#else
    const Vec rounder = splat(0x1.8p23F);  // leaves the nearest integer in the low bits
    return hn::BitCast(kI, load(from + i * kLanes) * factor + rounder) - hn::BitCast(kI, rounder);
#endif
  };
#if HWY_ARCH_X86
  // x86 packs within 128-bit blocks. One permutation at the end puts that right.
  static constexpr auto kOrder = [] {
    std::array<int32_t, kLanes> order{};
    for (int i = 0; i < kLanes; ++i) order[i] = static_cast<int32_t>(i % (kLanes / 4) * 4 + i / (kLanes / 4));
    return order;
  }();
  const auto packed = hn::ReorderDemote2To(kBytes, hn::ReorderDemote2To(kShorts, rounded(0), rounded(1)),
                                           hn::ReorderDemote2To(kShorts, rounded(2), rounded(3)));
  if constexpr (kLanes == 4) return packed;
  return hn::BitCast(kBytes, hn::TableLookupLanes(hn::BitCast(kI, packed), hn::SetTableIndices(kI, kOrder.data())));
#else
  return hn::OrderedDemote2To(kBytes, hn::OrderedDemote2To(kShorts, rounded(0), rounded(1)),
                              hn::OrderedDemote2To(kShorts, rounded(2), rounded(3)));
#endif
}

// Returns the scale.
float encode_integers(const float* values, int64_t count, Encoding encoding, std::byte* to) {
  constexpr float kLevels = 127;
  constexpr float kSmallest = 0x1p-118F;  // its reciprocal, times kLevels, is finite
  HWY_ALIGN_MAX float rotated[kSegmentBytes];
  const float largest = std::max(rotate(values, count, rotated), kSmallest);
  const Vec factor = splat(kLevels / largest);
  const auto flipped = hn::Set(kBytes, encoding == Encoding::kUint8 ? INT8_MIN : 0);
  for (int64_t i = 0; i < round_up(count, kRotated); i += kWordBytes * kLanes) {
    const auto bytes = quantize(rotated + i, factor);
    if (encoding == Encoding::kInt16) {
      const auto pairs = hn::BitCast(kShorts, bytes);
      hn::Store(hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs)), kShorts, reinterpret_cast<int16_t*>(to + i));
      hn::Store(hn::ShiftRight<8>(pairs), kShorts, reinterpret_cast<int16_t*>(to + kSegmentBytes + i));
    } else {
      hn::Store(hn::Xor(bytes, flipped), kBytes, reinterpret_cast<int8_t*>(to + i));
    }
  }
  return largest < kInfinity ? largest * (kHadamardGain / kLevels) : std::numeric_limits<float>::quiet_NaN();
}

Chunk chunk_of(const Patch& patch, int64_t segment_depth, int64_t column, int64_t depth) {
  if (patch.weights == nullptr) return {};
  const Weights& weights = *patch.weights;
  const int64_t line = (patch.first_depth + depth) / depths_per_line(weights.dtype);
  return {weights.line((patch.first_column + column) / kPanelColumns, line), weights.lines() * kLineBytes,
          lines_for(std::min(segment_depth, patch.depth - depth), weights.dtype)};
}

}  // namespace

Factors::Factors(const Tile& tile, int64_t most_rows, int64_t most_depth)
    : tile_(tile),
      capacity_(round_up(most_rows, tile.row_step)),
      encoded_(ceil_div(most_depth, tile.segment_depth) * capacity_, row_bytes(tile.encoding)),
      scales_(ceil_div(most_depth, tile.segment_depth), capacity_) {}

void Factors::encode(int64_t row, const float* values, int64_t depth) {
  for (int64_t first = 0; first < depth; first += tile_.segment_depth, row += capacity_) {
    const int64_t count = std::min(tile_.segment_depth, depth - first);
    std::byte* to = &encoded_[row * row_bytes(tile_.encoding)];
    // Float32 rows may meet bfloat16 weights, so they too are padded as far as those.
    const int64_t padded = round_up(count, kLinesPerBlock * depths_per_line(DType::kBfloat16));
    if (tile_.encoding == Encoding::kFloat32) {
      encode_floats(values + first, count, padded, reinterpret_cast<float*>(to));
    } else if (tile_.encoding == Encoding::kBfloat16) {
      encode_floats(values + first, count, padded, reinterpret_cast<hwy::bfloat16_t*>(to));
    } else {
      scales_[row] = encode_integers(values + first, count, tile_.encoding, to);
    }
  }
}

void Factors::multiply(int64_t rows, const Patch& patch, float* sums, bool accumulate, const Patch& next,
                       Errands& errands) const {
  const int64_t step = tile_.segment_depth;
  // Many rows stay with a segment of factors for all strips. Few are bound by memory, which likes long streams.
  const bool follows_depth = rows <= 4 * tile_.row_step;
  int64_t column = 0;
  int64_t segment = 0;
  const auto advance = [&] {
    const bool ends_strip = (segment + 1) * step >= patch.depth;
    const bool ends_segment = column + kStripColumns >= patch.columns;
    if (follows_depth || ends_segment) segment = ends_strip ? 0 : segment + 1;
    if (!follows_depth || ends_strip) column = ends_segment ? 0 : column + kStripColumns;
    return !(ends_strip && ends_segment);
  };
  TileBlock block{.rows = rows, .ahead = chunk_of(patch, step, 0, 0), .errands = &errands};
  for (bool goes_on = true; goes_on;) {
    block.factors = &encoded_[segment * capacity_ * row_bytes(tile_.encoding)];
    block.row_scales = &scales_[segment * capacity_];
    block.weights = block.ahead;
    block.panels = std::min(kStripPanels, ceil_div(patch.columns - column, kPanelColumns));
    if (tile_.encoding == Encoding::kUint8) {
      const int64_t padded_width = patch.weights->panels() * kPanelColumns;
      block.offsets = patch.weights->offsets + (patch.first_depth / kSegmentBytes + segment) * padded_width +
                      patch.first_column + column;
    }
    block.sums = sums + column;
    block.accumulate = accumulate || segment > 0;
    goes_on = advance();
    block.ahead = goes_on ? chunk_of(patch, step, column, segment * step) : chunk_of(next, step, 0, 0);
    if (block.ahead.data == nullptr) block.ahead.data = block.weights.data;  // a miss on no page is slow
    tile_.multiply(block);
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
