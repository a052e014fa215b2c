// Turns the sampling points of a few queries of one head into pixels and their shares, a vector of points at a time.
#pragma once

#include <algorithm>

#include "core/buffer.h"
#include "ops/deformable_attention/args.h"
#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// One batch entry and head of a [B, S, H, C] tensor, as S rows.
inline Matrix head_rows(const Tensor& tensor, int64_t batch, int64_t head) {
  const Matrix first{static_cast<std::byte*>(tensor.data), tensor.dtype, tensor.strides[1], tensor.strides[3]};
  return first.shifted(batch * tensor.strides[0] + head * tensor.strides[2]);
}

// The rows of one head are too far apart for the hardware prefetcher.
inline void prefetch_rows(const Tensor& tensor, int64_t batch, int64_t head, int64_t first, int64_t end,
                          int64_t elements) {
  const Matrix rows = head_rows(tensor, batch, head);
  for (int64_t q = first; q < std::min(end, tensor.shape[1]); ++q)
    prefetch(rows.at(q).data, elements * size_of(rows.dtype));
}

// The channels of each pixel of one head, adjacent in memory.
struct PixelTable {
  const std::byte* data;
  int64_t stride;  // in bytes, below 2^32
  int64_t pixel_bytes;
};

// A head's pixels lie H * C apart, so they use a fraction of the cache's sets and pages. A packed copy pays once each
// pixel is visited a few times.
inline bool packing_pays(const DeformableInputs& in) {
  return in.queries() * in.points() * (in.discrete ? 1 : 4) > 4 * in.pixels();
}

class ValuePacking {
 public:
  explicit ValuePacking(const DeformableInputs& in);

  [[nodiscard]] int64_t bytes_per_head() const { return stride_ * in_.pixels(); }  // 0 if the values stay in place
  void pack(int64_t batch, int64_t head, int64_t first_pixel, int64_t pixels, std::byte* copy) const;
  [[nodiscard]] PixelTable table(int64_t batch, int64_t head, const std::byte* copy) const;

 private:
  const DeformableInputs& in_;
  int64_t stride_ = 0;
};

// Where the corners of some points lie. Those of one corner are `capacity` apart from those of the next.
struct Corners {
  static constexpr int64_t kAhead = 8;

  const uint64_t* addresses = nullptr;
  int64_t capacity = 0;
  int64_t prefetched_points = 0;  // none where pixels are visited often enough to stay in the cache
  int64_t prefetched_bytes = 0;

  template <class T>
  [[nodiscard]] HWY_INLINE T* at(int64_t corner, int64_t point) const {
    return reinterpret_cast<T*>(addresses[corner * capacity + point]);  // NOLINT(performance-no-int-to-ptr)
  }

  // Asks for the pixels kAhead points on. Asking for all at once would stall, and overflow the few cache sets that one
  // head's pixels fall into.
  HWY_INLINE void look_past(int64_t begin, int64_t end, int64_t corners) const {
    for (int64_t point = begin + kAhead; point < std::min(end + kAhead, prefetched_points); ++point) {
      for (int64_t corner = 0; corner < corners; ++corner) prefetch(at<void>(corner, point), prefetched_bytes);
    }
  }
};

// Scratch for one thread. Its arrays have one entry per point of the loaded queries; those of the corners are
// `capacity()` apart, in the order top left, top right, bottom left, bottom right.
class Sampler {
 public:
  explicit Sampler(const DeformableInputs& in);

  static int64_t queries_at_once(const DeformableInputs& in);
  [[nodiscard]] int64_t capacity() const { return capacity_; }
  [[nodiscard]] int64_t corners() const { return in_.discrete ? 1 : 4; }

  void locate(int64_t batch, int64_t head, int64_t first_query, int64_t queries);
  // The address of each corner in `table`, or `outside` for a corner that does not count.
  Corners address(PixelTable table, const void* outside, uint64_t* addresses) const;

  // Per corner. A corner that does not count has pixel -1 and share 0.
  [[nodiscard]] const int32_t* pixels() const { return pixels_.get(); }
  [[nodiscard]] const float* shares() const { return shares_.get(); }  // the weight times the bilinear factor
  // Per point.
  [[nodiscard]] const float* weights() const { return weights_.get(); }
  [[nodiscard]] const float* x_fractions() const { return fractions_.get(); }
  [[nodiscard]] const float* y_fractions() const { return fractions_.get() + capacity_; }
  [[nodiscard]] const float* widths() const { return sides_.get(); }
  [[nodiscard]] const float* heights() const { return sides_.get() + capacity_; }

 private:
  void read_locations(int64_t batch, int64_t head, int64_t first_query, int64_t queries);
  void locate_bilinear();
  void locate_discrete();

  const DeformableInputs& in_;
  int64_t capacity_;
  int64_t count_ = 0;
  Buffer<float> sides_;
  Buffer<int32_t> starts_;
  Buffer<float> locations_;
  Buffer<float> spare_;
  Buffer<float> weights_;
  Buffer<float> fractions_;
  Buffer<float> shares_;
  Buffer<int32_t> pixels_;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
