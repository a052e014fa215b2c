// For each corner c of a point, with dot_c = grad . value[pixel_c]:
//   grad_value[pixel_c] += share_c * grad
//   grad_weight = the bilinear blend of the four dots;  grad_location = weight * side * that blend's slope
//
// The value gradient is a scatter. A task owns one (batch, head) slice of it and adds in the order of the queries, so
// there are no atomics and the bits never vary. That limits the pass to B * H threads. A point that does not count
// reads zeros, scatters into a row that nobody reads, and gets gradients of exactly zero.
//
// Scratch per thread: one head's packed values and float32 value gradient. A few queries need neither.
#include <algorithm>

#include "ops/deformable_attention/sampler.h"
#include "simd/blocks.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

struct Scatter {
  Corners values = {};  // without addresses if no dot is wanted
  Corners sums = {};    // or if the value gradient is not
  const float* shares;
  const float* grads;  // padded rows
  float* dots;         // a vector per corner, still to be summed across lanes
  int64_t capacity;
  int64_t points;
  int64_t queries;
  int64_t channels;
};

template <class T, int kCorners, bool kDots, bool kSums>
HWY_NOINLINE void scatter(const Scatter job) {
  for (int64_t q = 0; q < job.queries; ++q) {
    job.values.look_past(q * job.points, (q + 1) * job.points, kCorners);
    job.sums.look_past(q * job.points, (q + 1) * job.points, kCorners);
    const float* grad = job.grads + q * round_up(job.channels, kLanes);
    for (int64_t point = q * job.points; point < (q + 1) * job.points; ++point) {
      const T* values[kCorners];
      float* sums[kCorners];
      Vec shares[kCorners];
      Vec dots[kCorners];
      HWY_UNROLL(4)
      for (int corner = 0; corner < kCorners; ++corner) {
        values[corner] = kDots ? job.values.at<const T>(corner, point) : nullptr;
        sums[corner] = kSums ? job.sums.at<float>(corner, point) : nullptr;
        shares[corner] = splat(job.shares[corner * job.capacity + point]);
        dots[corner] = zeros();
      }
      for_each_vector(job.channels, [&](int64_t c, [[maybe_unused]] auto lanes) ORTOPS_INLINE {
        const Vec incoming = load(grad + c);
        HWY_UNROLL(4)
        for (int corner = 0; corner < kCorners; ++corner) {
          if constexpr (kDots) dots[corner] = hn::MulAdd(incoming, lanes.load(values[corner] + c), dots[corner]);
          if constexpr (kSums) store(hn::MulAdd(incoming, shares[corner], load(sums[corner] + c)), sums[corner] + c);
        }
      });
      HWY_UNROLL(4)
      for (int corner = 0; corner < kCorners; ++corner) {
        if constexpr (kDots) store(dots[corner], job.dots + (corner * job.capacity + point) * kLanes);
      }
    }
  }
}

template <class T, int kCorners>
void scatter_wanted(const Scatter& job) {
  if (job.values.addresses == nullptr) {
    scatter<T, kCorners, false, true>(job);
  } else if (job.sums.addresses == nullptr) {
    scatter<T, kCorners, true, false>(job);
  } else {
    scatter<T, kCorners, true, true>(job);
  }
}

// Whether the scatter can go straight into the value gradient, and is too sparse to pay for a packed one.
bool sums_in_place(const DeformableGradArgs& args) {
  const Tensor& sums = args.grad_value;
  return sums.dtype == DType::kFloat32 && args.in.channels() % kLanes == 0 &&
         sums.strides[1] * size_of(sums.dtype) <= UINT32_MAX && !packing_pays(args.in);
}

void clear(const Tensor& output, Threads& threads) {
  constexpr int64_t kFloatsPerTask = int64_t{512} << 10;  // a huge page, which one thread should fault in
  const int64_t size = output.size();
  threads.for_each(ceil_div(size, kFloatsPerTask), static_cast<double>(size) / 4, [&](int64_t task) {
    const int64_t first = task * kFloatsPerTask;
    std::fill_n(static_cast<float*>(output.data) + first, std::min(kFloatsPerTask, size - first), 0.0F);
  });
}

class Worker {
 public:
  Worker(const DeformableGradArgs& args, const ValuePacking& packing)
      : args_(args),
        in_(args.in),
        packing_(packing),
        sampler_(in_),
        capacity_(sampler_.capacity()),
        stride_(round_up(in_.channels(), kLanes)),
        wants_dots_(args.grad_locations.present() || args.grad_weights.present()),
        packs_sums_(args.grad_value.present() && !sums_in_place(args)),
        copy_(wants_dots_ ? packing.bytes_per_head() : 0),
        sums_(packs_sums_ ? in_.pixels() : 0, stride_),
        zero_row_(stride_),
        unread_row_(stride_),
        grads_(Sampler::queries_at_once(in_), stride_),
        addresses_(8, capacity_),
        dots_(4 * capacity_, kLanes),
        point_grads_(3, capacity_) {
    std::fill_n(zero_row_.get(), stride_, 0.0F);
    std::fill_n(unread_row_.get(), stride_, 0.0F);
    std::fill_n(dots_.get(), 4 * capacity_ * kLanes, 0.0F);
  }

  void run(int64_t batch, int64_t head) {
    const bool wants_sums = args_.grad_value.present();
    if (wants_dots_ && packing_.bytes_per_head() > 0) packing_.pack(batch, head, 0, in_.pixels(), copy_.get());
    if (packs_sums_) std::fill_n(sums_.get(), in_.pixels() * stride_, 0.0F);
    const int64_t step = Sampler::queries_at_once(in_);
    for (int64_t first = 0; first < in_.queries(); first += step) {
      const int64_t queries = std::min(step, in_.queries() - first);
      Scatter job{.shares = sampler_.shares(),
                  .grads = grads_.get(),
                  .dots = dots_.get(),
                  .capacity = capacity_,
                  .points = in_.points(),
                  .queries = queries,
                  .channels = in_.channels()};
      sampler_.locate(batch, head, first, queries);
      if (wants_dots_)
        job.values = sampler_.address(packing_.table(batch, head, copy_.get()), zero_row_.get(), addresses_.get());
      if (wants_sums)
        job.sums = sampler_.address(sums_table(batch, head), unread_row_.get(), &addresses_[4 * capacity_]);
      read_padded(head_rows(args_.grad, batch, head).at(first), queries, in_.channels(), grads_.get());
      prefetch_rows(args_.grad, batch, head, first + step, first + 2 * step, in_.channels());
      with_float_type(in_.value.dtype,
                      [&]<class T>(T) { (in_.discrete ? scatter_wanted<T, 1> : scatter_wanted<T, 4>)(job); });
      if (wants_dots_) write_point_gradients(batch, head, first, queries);
    }
    if (packs_sums_)
      write_block(sums_.get(), stride_, in_.pixels(), in_.channels(), head_rows(args_.grad_value, batch, head));
  }

 private:
  [[nodiscard]] PixelTable sums_table(int64_t batch, int64_t head) const {
    constexpr int64_t kElement = size_of(DType::kFloat32);
    if (packs_sums_) return {reinterpret_cast<std::byte*>(sums_.get()), stride_ * kElement, stride_ * kElement};
    const Matrix rows = head_rows(args_.grad_value, batch, head);
    return {rows.data, rows.row_stride * kElement, stride_ * kElement};
  }

  void write_point_gradients(int64_t batch, int64_t head, int64_t first_query, int64_t queries) {
    float* weight_grads = point_grads_.get();
    float* location_grads = weight_grads + capacity_;
    for (int64_t i = 0; i < queries * in_.points(); i += kLanes) {
      Vec dots[4];
      Mask counts = hn::MaskFalse(kF);
      for (int64_t corner = 0; corner < sampler_.corners(); ++corner) {
        const int64_t at = corner * capacity_ + i;
        const Mask inside = hn::RebindMask(kF, hn::LoadU(kI, sampler_.pixels() + at) > hn::Set(kI, -1));
        dots[corner] = hn::IfThenElseZero(inside, reduce_each<Plus>(&dots_[at * kLanes]));
        counts = hn::Or(counts, inside);
      }
      if (in_.discrete) {
        store(dots[0], weight_grads + i);
        hn::StoreInterleaved2(zeros(), zeros(), kF, location_grads + 2 * i);
        continue;
      }
      const Vec dx = load(sampler_.x_fractions() + i);
      const Vec dy = load(sampler_.y_fractions() + i);
      const auto blend = [](Vec from, Vec to, Vec fraction)
                             ORTOPS_INLINE { return hn::MulAdd(to, fraction, from * (splat(1) - fraction)); };
      const Vec top = blend(dots[0], dots[1], dx);
      const Vec bottom = blend(dots[2], dots[3], dx);
      const Vec weight = load(sampler_.weights() + i);
      const Vec along_x = blend(dots[1] - dots[0], dots[3] - dots[2], dy) * weight * load(sampler_.widths() + i);
      const Vec along_y = (bottom - top) * weight * load(sampler_.heights() + i);
      store(hn::IfThenElseZero(counts, blend(top, bottom, dy)), weight_grads + i);
      hn::StoreInterleaved2(hn::IfThenElseZero(counts, along_x), hn::IfThenElseZero(counts, along_y), kF,
                            location_grads + 2 * i);
    }
    const auto write = [&](const float* from, int64_t per_query, const Tensor& to) {
      if (!to.present()) return;
      Matrix rows = head_rows(to, batch, head).at(first_query);
      rows.column_stride = 1;
      write_block(from, per_query, queries, per_query, rows);
      prefetch_rows(to, batch, head, first_query + queries, first_query + 2 * queries, per_query);
    };
    write(weight_grads, in_.points(), args_.grad_weights);
    write(location_grads, 2 * in_.points(), args_.grad_locations);
  }

  const DeformableGradArgs& args_;
  const DeformableInputs& in_;
  const ValuePacking& packing_;
  Sampler sampler_;
  int64_t capacity_;
  int64_t stride_;
  bool wants_dots_;
  bool packs_sums_;
  Buffer<std::byte> copy_;
  Buffer<float> sums_;
  Buffer<float> zero_row_;
  Buffer<float> unread_row_;
  Buffer<float> grads_;
  Buffer<uint64_t> addresses_;
  Buffer<float> dots_;
  Buffer<float> point_grads_;
};

}  // namespace

void deformable_attention_grad(const DeformableGradArgs& args, Threads& threads) {
  const DeformableInputs& in = args.in;
  if (in.value.size() == 0 || in.weights.size() == 0) {
    for (const Tensor* gradient : {&args.grad_value, &args.grad_locations, &args.grad_weights})
      gradient->fill_with_zeros();
    return;
  }
  if (!args.grad_value.present() && !args.grad_locations.present() && !args.grad_weights.present()) return;
  if (sums_in_place(args)) clear(args.grad_value, threads);
  const ValuePacking packing(in);
  const double cycles = static_cast<double>(in.weights.size()) * static_cast<double>(16 + in.channels()) +
                        static_cast<double>(in.value.size());
  threads.run(in.batch() * in.heads(), cycles, [&](Tasks& tasks) {
    Worker worker(args, packing);
    for (int64_t task = 0; tasks.take(task);) worker.run(task / in.heads(), task % in.heads());
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
