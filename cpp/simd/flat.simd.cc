#include "simd/flat.h"

#include <algorithm>
#include <utility>

#include "simd/blocks.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// An output this large leaves the caches before anyone reads it, so fetching its lines first only wastes bandwidth.
constexpr int64_t kBypassBytes = int64_t{32} << 20;

void stream(const float* from, int64_t count, float* to, float factor) {
  const Vec scale = splat(factor);
  const auto ordinary = [&](int64_t first, int64_t length) {
    for_each_vector(length, [&](int64_t i, auto lanes)
                                ORTOPS_INLINE { lanes.store(lanes.load(from + first + i) * scale, to + first + i); });
  };
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  const int64_t begin =
      std::min(count, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kCacheLine / sizeof(float)));
  const int64_t end = begin + (count - begin) / kLine * kLine;
  ordinary(0, begin);
  for (int64_t i = begin; i < end; i += kLanes) hn::Stream(load(from + i) * scale, kF, to + i);
  ordinary(end, count - end);
}

// [outer, length, inner] to [outer, inner].
void sum_middle_axis(const float* from, int64_t outer, int64_t length, int64_t inner, float* to, Threads& threads) {
  constexpr int64_t kWidth = 256;
  const int64_t strips = ceil_div(inner, kWidth);
  const int64_t group = ceil_div(kTaskElements, length * std::min(inner, kWidth));
  const double cycles = static_cast<double>(outer * length * inner) / 2;
  threads.for_each(ceil_div(outer, group) * strips, cycles, [&](int64_t task) {
    const int64_t begin = task % strips * kWidth;
    const auto term = [&](int64_t i, auto lanes) ORTOPS_INLINE { return lanes.load(from + i); };
    for (int64_t o = task / strips * group; o < std::min(outer, (task / strips + 1) * group); ++o) {
      if (inner == 1) {
        to[o] = hn::GetLane(sum_along(Row{o * length, length}, term));
        continue;
      }
      for_each_vector(std::min(kWidth, inner - begin), [&]<class Lanes>(int64_t i, Lanes lanes) ORTOPS_INLINE {
        const Columns<Lanes> line{o * length * inner + begin + i, length, inner, lanes};
        lanes.store(sum_along(line, term), to + o * inner + begin + i);
      });
    }
  });
}

}  // namespace

FlatInput::FlatInput(const Tensor& tensor) : merged_{tensor.data, tensor.dtype, {1}, {1}}, size_(tensor.size()) {
  for (size_t axis = 0; axis < tensor.rank() && size_ > 0; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    if (merged_.shape.back() == 1 || merged_.strides.back() == tensor.shape[axis] * tensor.strides[axis]) {
      merged_.shape.back() *= tensor.shape[axis];
      merged_.strides.back() = tensor.strides[axis];
    } else {
      merged_.shape.push_back(tensor.shape[axis]);
      merged_.strides.push_back(tensor.strides[axis]);
    }
  }
}

Matrix FlatInput::run_at(int64_t index) const {
  const int64_t row_stride = merged_.rank() > 1 ? merged_.strides[merged_.rank() - 2] : 0;
  const Matrix runs{static_cast<std::byte*>(merged_.data), merged_.dtype, row_stride, merged_.strides.back()};
  return runs.shifted(merged_.offset_of(index));
}

const float* FlatInput::read(int64_t first, int64_t count, float* buffer) const {
  const int64_t run = merged_.shape.back();
  if (merged_.dtype == DType::kFloat32 && merged_.strides.back() == 1 && first % run + count <= run) {
    return run_at(first).as<float>();
  }
  copy(first, count, buffer);
  return buffer;
}

void FlatInput::copy(int64_t first, int64_t count, float* to) const {
  const int64_t run = merged_.shape.back();
  const int64_t runs_in_step = merged_.rank() > 1 ? merged_.shape[merged_.rank() - 2] : 1;
  while (count > 0) {
    const int64_t columns = std::min(count, run - first % run);
    const int64_t rows = columns < run ? 1 : std::min(count / run, runs_in_step - first / run % runs_in_step);
    read_block(run_at(first), rows, columns, to, columns);
    first += rows * columns;
    to += rows * columns;
    count -= rows * columns;
  }
}

void FlatInput::prefetch(int64_t first, int64_t count) const {
  // A smaller tensor is likely to be in a cache already.
  constexpr int64_t kFewestElements = int64_t{1} << 20;
  if (size_ < kFewestElements || first >= size_ || merged_.strides.back() != 1) return;
  const int64_t run = merged_.shape.back();
  ORTOPS_ISA::prefetch(run_at(first).data, std::min(count, run - first % run) * size_of(merged_.dtype));
}

FlatOutput::FlatOutput(const Tensor& output, const Dims& written_shape)
    : output_(output), written_shape_(written_shape), target_{static_cast<std::byte*>(output.data), output.dtype} {
  const int64_t size = element_count(written_shape);
  if (present() && size != output.size()) {
    unreduced_ = Buffer<float>(size);
    target_ = {reinterpret_cast<std::byte*>(unreduced_.get()), DType::kFloat32};
  }
  bypass_cache_ = target_.dtype == DType::kFloat32 && size >= kBypassBytes / size_of(DType::kFloat32);
}

void FlatOutput::write(int64_t first, int64_t count, const float* from, float factor) const {
  if (bypass_cache_) {
    stream(from, count, target_.as<float>() + first, factor);
  } else {
    write_block(from, 0, 1, count, target_.shifted(first), factor);
  }
}

void FlatOutput::finish(Threads& threads) const {
  if (unreduced_.get() == nullptr) return;
  int64_t inner = element_count(written_shape_);
  if (inner == 0) {
    output_.fill_with_zeros();
    return;
  }
  const Dims kept = joined(Dims(written_shape_.size() - output_.rank(), 1), output_.shape);
  const float* sums = unreduced_.get();
  Buffer<float> latest;
  int64_t outer = 1;
  for (size_t axis = 0; axis < kept.size(); ++axis) {
    inner /= written_shape_[axis];
    if (kept[axis] != written_shape_[axis]) {
      Buffer<float> next(outer, inner);
      sum_middle_axis(sums, outer, written_shape_[axis], inner, next.get(), threads);
      latest = std::move(next);
      sums = latest.get();
    }
    outer *= kept[axis];
  }
  const FlatOutput result(output_);
  for_each_piece(threads, outer, 2,
                 [&](int64_t, int64_t first, int64_t count) { result.write(first, count, sums + first); });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
