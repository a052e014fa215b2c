// Tensors of any type, strides and broadcasting, seen as one row-major run of float32.
#pragma once

#include "core/buffer.h"
#include "core/threads.h"
#include "simd/vector.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Elements that the memory-bound operators take through their stages at a time: a few such pieces fit the first cache.
inline constexpr int64_t kPiece = 1024;
// Elements per task: long enough for the hardware prefetcher to get going.
inline constexpr int64_t kTaskElements = 32 * kPiece;

class FlatInput {
 public:
  explicit FlatInput(const Tensor& tensor);

  [[nodiscard]] bool present() const { return merged_.present(); }
  // The elements from `first` on: in place if they lie there as float32, else converted into `buffer`.
  const float* read(int64_t first, int64_t count, float* buffer) const;
  void copy(int64_t first, int64_t count, float* to) const;
  // Asks for the memory of a later `read`, so that it arrives during the arithmetic in between.
  void prefetch(int64_t first, int64_t count) const;

 private:
  [[nodiscard]] Matrix run_at(int64_t index) const;

  Tensor merged_;  // with neighbouring axes joined wherever their strides allow
  int64_t size_;
};

// A contiguous output. If it is smaller than the shape that is written, because the input that it is the gradient of
// was broadcast, `finish` sums it down to its own shape.
class FlatOutput {
 public:
  explicit FlatOutput(const Tensor& output) : FlatOutput(output, output.shape) {}
  FlatOutput(const Tensor& output, const Dims& written_shape);

  [[nodiscard]] bool present() const { return output_.present(); }
  void write(int64_t first, int64_t count, const float* from, float factor = 1) const;
  void finish(Threads& threads) const;

 private:
  Tensor output_;
  Dims written_shape_;
  Buffer<float> unreduced_;
  Matrix target_;
  bool bypass_cache_;
};

// Calls `body(task, first, count)` for each piece of `size` elements, in order within a task.
template <class Body>
void for_each_piece(Threads& threads, int64_t size, double cycles_per_vector, const Body& body) {
  threads.for_each(ceil_div(size, kTaskElements), cycles_per_vector * static_cast<double>(size) / kLanes,
                   [&](int64_t task) {
                     const int64_t end = std::min(size, (task + 1) * kTaskElements);
                     for (int64_t first = task * kTaskElements; first < end; first += kPiece)
                       body(task, first, std::min(kPiece, end - first));
                     hwy::FlushStream();
                   });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
