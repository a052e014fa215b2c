#include "ops/deformable_attention/sampler.h"

#include <algorithm>

#include "simd/blocks.h"
#include "simd/softmax.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

using Ints = hn::Vec<decltype(kI)>;

// Some queries of one head in a [B, Q, H, N, 2] tensor, as [queries, N, 2] floats.
void read_pairs(const Tensor& tensor, int64_t batch, int64_t head, int64_t first_query, int64_t queries, float* to) {
  const int64_t points = tensor.shape[3];
  const Matrix rows = head_rows(tensor, batch, head).at(first_query);
  const int64_t pair_stride = tensor.strides[4];
  if (points == 1 || rows.column_stride == 2 * pair_stride) {
    read_block({rows.data, rows.dtype, rows.row_stride, pair_stride}, queries, 2 * points, to, 2 * points);
    return;
  }
  for (int64_t q = 0; q < queries; ++q, to += 2 * points) {
    const bool one_pair = rows.column_stride == 0;
    read_block({rows.at(q).data, rows.dtype, rows.column_stride, pair_stride}, one_pair ? 1 : points, 2, to, 2);
    if (!one_pair) continue;
    const Vec pairs = hn::OddEven(splat(to[1]), splat(to[0]));
    for_each_vector(2 * points, [&](int64_t i, auto lanes) ORTOPS_INLINE { lanes.store(pairs, to + i); });
  }
}

HWY_INLINE Ints pixel_or_none(Mask counts, Ints pixel) {
  return hn::IfThenElse(hn::RebindMask(kI, counts), pixel, hn::Set(kI, -1));
}

}  // namespace

ValuePacking::ValuePacking(const DeformableInputs& in) : in_(in) {
  const int64_t element = size_of(in.value.dtype);
  const int64_t row = in.channels() * element;
  const bool addressable =
      (in.value.strides[3] == 1 || in.channels() == 1) && in.value.strides[1] * element <= UINT32_MAX;
  const bool adjacent = in.value.strides[1] == in.channels();
  if (addressable && (adjacent || !packing_pays(in))) return;
  // A load that straddles two cache lines costs more than the padding that avoids it, even if its last lanes are off.
  stride_ = packing_pays(in) && in.channels() > kLanes ? round_up(row, kLanes * element) : row;
  // Rows start on a cache line where that costs little.
  if (round_up(row, kCacheLine) - row <= row / 8) stride_ = round_up(row, kCacheLine);
}

void ValuePacking::pack(int64_t batch, int64_t head, int64_t first_pixel, int64_t pixels, std::byte* copy) const {
  constexpr hn::ScalableTag<uint8_t> kBytes;
  constexpr int64_t kAhead = 16;
  const Matrix rows = head_rows(in_.value, batch, head);
  const int64_t element = size_of(rows.dtype);
  const int64_t row = in_.channels() * element;
  const int64_t end = first_pixel + pixels;
  for (int64_t pixel = first_pixel; pixel < end; ++pixel) {
    auto* to = reinterpret_cast<uint8_t*>(copy + pixel * stride_);
    if (rows.column_stride != 1) {
      for (int64_t c = 0; c < in_.channels(); ++c) std::memcpy(to + c * element, rows.at(pixel, c).data, element);
      continue;
    }
    prefetch(rows.at(std::min(pixel + kAhead, end - 1)).data, row);
    const uint8_t* from = rows.at(pixel).as<uint8_t>();
    int64_t i = 0;
    for (; i + kLanes * 4 <= row; i += kLanes * 4) hn::StoreU(hn::LoadU(kBytes, from + i), kBytes, to + i);
    if (i < row) hn::StoreN(hn::LoadN(kBytes, from + i, row - i), kBytes, to + i, row - i);
  }
}

PixelTable ValuePacking::table(int64_t batch, int64_t head, const std::byte* copy) const {
  const int64_t element = size_of(in_.value.dtype);
  if (stride_ != 0) return {copy, stride_, in_.channels() * element};
  const Matrix rows = head_rows(in_.value, batch, head);
  return {rows.data, rows.row_stride * element, in_.channels() * element};
}

int64_t Sampler::queries_at_once(const DeformableInputs& in) {
  constexpr int64_t kPointsAtOnce = 128;
  return std::max<int64_t>(1, kPointsAtOnce / in.points());
}

Sampler::Sampler(const DeformableInputs& in)
    : in_(in),
      capacity_(round_up(queries_at_once(in) * in.points(), kLanes)),
      sides_(2, capacity_),
      starts_(capacity_),
      locations_(2, capacity_),
      spare_(2, capacity_),
      weights_(capacity_),
      fractions_(2, capacity_),
      shares_(4, capacity_),
      pixels_(4, capacity_) {
  for (int64_t i = 0, point = 0; i < capacity_; ++i, point = point + 1 < in.points() ? point + 1 : 0) {
    const Level& level = in.of_point[point];
    sides_[i] = static_cast<float>(level.width);
    sides_[capacity_ + i] = static_cast<float>(level.height);
    starts_[i] = level.start;
  }
  // The lanes past the last point are computed, and then ignored.
  std::fill_n(locations_.get(), 2 * capacity_, 0.0F);
  std::fill_n(weights_.get(), capacity_, 0.0F);
}

void Sampler::locate(int64_t batch, int64_t head, int64_t first_query, int64_t queries) {
  const int64_t points = in_.points();
  count_ = queries * points;
  read_locations(batch, head, first_query, queries);
  read_block(head_rows(in_.weights, batch, head).at(first_query), queries, points, weights_.get(), points);
  prefetch_rows(in_.locations, batch, head, first_query + queries, first_query + 2 * queries, 2 * points);
  prefetch_rows(in_.weights, batch, head, first_query + queries, first_query + 2 * queries, points);
  if (in_.softmax_weights) softmax(weights_.get(), spare_.get(), queries, points, 1, HiddenLines::kNaN);
  if (in_.discrete) {
    locate_discrete();
  } else {
    locate_bilinear();
  }
}

void Sampler::read_locations(int64_t batch, int64_t head, int64_t first_query, int64_t queries) {
  float* locations = locations_.get();
  read_pairs(in_.locations, batch, head, first_query, queries, locations);
  const auto adjust = [&](const Tensor& by, const auto& combine) ORTOPS_INLINE {
    if (!by.present()) return;
    read_pairs(by, batch, head, first_query, queries, spare_.get());
    for_each_vector(2 * count_, [&](int64_t i, auto lanes) ORTOPS_INLINE {
      store(combine(load(locations + i), lanes.load(&spare_[i])), locations + i);
    });
  };
  adjust(in_.location_scale, [](Vec a, Vec b) ORTOPS_INLINE { return a * b; });
  adjust(in_.location_origin, [](Vec a, Vec b) ORTOPS_INLINE { return a + b; });
}

void Sampler::locate_bilinear() {
  const Vec one = splat(1);
  for (int64_t i = 0; i < count_; i += kLanes) {
    const Vec low = load(&locations_[2 * i]);
    const Vec high = load(&locations_[2 * i + kLanes]);
    const Vec width = load(widths() + i);
    const Vec height = load(heights() + i);
    const Vec x = hn::MulSub(hn::ConcatEven(kF, high, low), width, splat(0.5F));
    const Vec y = hn::MulSub(hn::ConcatOdd(kF, high, low), height, splat(0.5F));
    const Mask counts = hn::And(hn::And(x > splat(-1), x < width), hn::And(y > splat(-1), y < height));
    const Vec left = hn::IfThenElseZero(counts, hn::Floor(x));
    const Vec top = hn::IfThenElseZero(counts, hn::Floor(y));
    const Vec dx = x - left;
    const Vec dy = y - top;
    store(dx, &fractions_[i]);
    store(dy, &fractions_[capacity_ + i]);

    const Mask columns[2] = {hn::And(counts, left >= zeros()), hn::And(counts, left + one < width)};
    const Mask rows[2] = {top >= zeros(), top + one < height};
    const Vec across[2] = {one - dx, dx};
    const Vec down[2] = {(one - dy) * load(&weights_[i]), dy * load(&weights_[i])};
    const Ints row_step = hn::ConvertInRangeTo(kI, width);
    const Ints first =
        hn::LoadU(kI, &starts_[i]) + hn::ConvertInRangeTo(kI, top) * row_step + hn::ConvertInRangeTo(kI, left);
    HWY_UNROLL(4)
    for (int corner = 0; corner < 4; ++corner) {
      const Mask inside = hn::And(columns[corner % 2], rows[corner / 2]);
      const Ints pixel = (corner / 2 == 0 ? first : first + row_step) + hn::Set(kI, corner % 2);
      hn::StoreU(pixel_or_none(inside, pixel), kI, &pixels_[corner * capacity_ + i]);
      store(hn::IfThenElseZero(inside, across[corner % 2] * down[corner / 2]), &shares_[corner * capacity_ + i]);
    }
  }
}

void Sampler::locate_discrete() {
  for (int64_t i = 0; i < count_; i += kLanes) {
    const Vec low = load(&locations_[2 * i]);
    const Vec high = load(&locations_[2 * i + kLanes]);
    const Vec x = hn::ConcatEven(kF, high, low);
    const Vec y = hn::ConcatOdd(kF, high, low);
    const Vec width = load(widths() + i);
    const Vec height = load(heights() + i);
    const Mask counts = hn::And(hn::And(hn::IsFinite(x), hn::IsFinite(y)), width * height > zeros());
    // Rounded twice, not fused: a point on the edge of two pixels must fall as it does in PyTorch.
    const auto nearest = [&](Vec location, Vec side) ORTOPS_INLINE {
      const Vec clamped = hn::Max(hn::Min(location * side + splat(0.5F), side - splat(1)), zeros());
      return hn::ConvertInRangeTo(kI, hn::IfThenElseZero(counts, clamped));
    };
    const Ints pixel =
        hn::LoadU(kI, &starts_[i]) + nearest(y, height) * hn::ConvertInRangeTo(kI, width) + nearest(x, width);
    hn::StoreU(pixel_or_none(counts, pixel), kI, &pixels_[i]);
    store(hn::IfThenElseZero(counts, load(&weights_[i])), &shares_[i]);
  }
}

Corners Sampler::address(PixelTable table, const void* outside, uint64_t* addresses) const {
  constexpr hn::Repartition<int64_t, FloatTag> kWide;
  constexpr hn::Repartition<uint32_t, FloatTag> kWords;
  const auto base = hn::Set(kWide, reinterpret_cast<int64_t>(table.data));
  const auto elsewhere = hn::Set(kWide, reinterpret_cast<int64_t>(outside));
  const auto stride = hn::Set(kWords, static_cast<uint32_t>(table.stride));
  for (int64_t corner = 0; corner < corners(); ++corner) {
    for (int64_t i = corner * capacity_; i < corner * capacity_ + count_; i += kLanes / 2) {
      const auto pixel = hn::PromoteTo(kWide, hn::LoadU(hn::Rebind<int32_t, decltype(kWide)>(), &pixels_[i]));
      const auto inside = base + hn::BitCast(kWide, hn::MulEven(hn::BitCast(kWords, pixel), stride));
      hn::StoreU(hn::IfNegativeThenElse(pixel, elsewhere, inside), kWide, reinterpret_cast<int64_t*>(addresses + i));
    }
  }
  // The processor follows a longer pixel by itself.
  const Corners found{addresses, capacity_, packing_pays(in_) ? 0 : count_,
                      std::min(table.pixel_bytes, 4 * kCacheLine)};
  found.look_past(-Corners::kAhead, 0, corners());
  return found;
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
