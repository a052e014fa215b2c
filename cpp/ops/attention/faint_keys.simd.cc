// Attention in which a hidden key is only faint: its score gets `faint_bias`, a large negative number, in place of the
// bias. That is what a graph computes when it hides keys with finite constants.
//
// Faint keys weigh nothing beside a key that is really visible, so the usual kernel runs first and skips them. Only the
// rows that found no such key, as under left padding, then attend to their faint keys, and the two results are merged.
//
// Scratch: two floats for each row of scores, and a few MiB for the rows that are being redone.
#include <algorithm>
#include <cmath>

#include "ops/attention/visibility.h"
#include "simd/blocks.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr int64_t kMostBiasFloats = int64_t{1} << 20;
constexpr int64_t kMostRows = 256;

// The maximum and the sum of each row's softmax.
class Statistics {
 public:
  Statistics(int64_t batch, int64_t heads, int64_t rows)
      : shape_{batch, heads, rows, 1}, maxima_(element_count(shape_)), sums_(element_count(shape_)) {}

  void collect_from(AttentionArgs& args) const {
    args.row_max = Tensor::contiguous(maxima_.get(), DType::kFloat32, shape_);
    args.row_sum = Tensor::contiguous(sums_.get(), DType::kFloat32, shape_);
  }
  [[nodiscard]] float maximum(int64_t batch, int64_t head, int64_t row) const { return maxima_[at(batch, head, row)]; }
  // The sum, for a row whose largest score is `top`.
  [[nodiscard]] float weight(int64_t batch, int64_t head, int64_t row, float top) const {
    return sums_[at(batch, head, row)] * std::exp(maximum(batch, head, row) - top);
  }

 private:
  [[nodiscard]] int64_t at(int64_t batch, int64_t head, int64_t row) const {
    return (batch * shape_[1] + head) * shape_[2] + row;
  }

  Dims shape_;
  Buffer<float> maxima_;
  Buffer<float> sums_;
};

// Some rows of one batch entry.
Tensor part_of(Tensor tensor, int64_t batch, int64_t first_row, int64_t rows) {
  tensor.data = tensor.matrix(batch, 0).at(first_row).data;
  tensor.shape[0] = 1;
  tensor.shape[2] = rows;
  return tensor;
}

class FaintPass {
 public:
  FaintPass(const FaintAttentionArgs& args, const Statistics& visible, Threads& threads)
      : args_(args),
        in_(args.attention.in),
        visible_(visible),
        threads_(threads),
        keys_(in_.key.shape[2]),
        planes_(args.faint_bias.head_stride != 0 || in_.mask.head_stride != 0 ? in_.heads() : 1),
        most_rows_(std::clamp<int64_t>(kMostBiasFloats / planes_ / keys_, 1, kMostRows)) {}

  void run(int64_t batch) const {
    const int64_t queries = in_.query.shape[2];
    for (int64_t first = 0; first < queries; ++first) {
      if (!is_needed(batch, first)) continue;
      int64_t last = std::min(first + most_rows_, queries) - 1;
      while (!is_needed(batch, last)) --last;
      redo(batch, first, last - first + 1);
      first = last;
    }
  }

 private:
  [[nodiscard]] bool is_needed(int64_t batch, int64_t row) const {
    for (int64_t head = 0; head < in_.heads(); ++head) {
      if (visible_.maximum(batch, head, row) < kFaintBias) return true;
    }
    return false;
  }

  // One row of `faint_bias`, with -inf at the keys that are not faint.
  void write_bias(int64_t batch, int64_t head, int64_t row, float* bias, float* flags) const {
    const int64_t position = row + (in_.bottom_right ? keys_ - in_.query.shape[2] : 0);
    const int64_t begin = std::clamp<int64_t>(position - in_.left, 0, keys_);
    const int64_t end = std::clamp<int64_t>(position + in_.right + 1, begin, keys_);
    read_block(args_.faint_bias.plane(batch, head).at(row), 1, keys_, bias, keys_);
    if (!args_.faint_band) {
      std::fill(bias, bias + begin, -kInfinity);
      std::fill(bias + end, bias + keys_, -kInfinity);
    }
    if (!in_.mask.present()) {
      std::fill(bias + begin, bias + end, -kInfinity);
      return;
    }
    read_block(in_.mask.plane(batch, head).at(row, begin), 1, end - begin, flags, keys_);
    for_each_vector(end - begin, [&](int64_t i, auto lanes) ORTOPS_INLINE {
      float* at = bias + begin + i;
      lanes.store(hn::IfThenElse(lanes.load(flags + i) == zeros(), lanes.load(at), splat(-kInfinity)), at);
    });
  }

  void redo(int64_t batch, int64_t first_row, int64_t rows) const {
    const Buffer<float> bias(planes_ * rows, keys_);
    threads_.run(planes_ * rows, static_cast<double>(planes_ * rows * keys_), [&](Tasks& tasks) {
      const Buffer<float> flags(keys_);
      for (int64_t task = 0; tasks.take(task);)
        write_bias(batch, task / rows, first_row + task % rows, &bias[task * keys_], flags.get());
    });

    AttentionArgs faint = args_.attention;
    faint.in.query = part_of(in_.query, batch, first_row, rows);
    faint.in.key = part_of(in_.key, batch, 0, keys_);
    faint.in.value = part_of(in_.value, batch, 0, keys_);
    // Heads without a width give scores of 0, whatever the keys hold.
    if (args_.faint_fills) faint.in.query.shape[3] = faint.in.key.shape[3] = 0;
    faint.in.left = faint.in.right = keys_ + rows;
    faint.in.mask = {};
    faint.in.bias = {.batches = Tensor::contiguous(bias.get(), DType::kFloat32, {1}),
                     .head_stride = planes_ == 1 ? 0 : rows * keys_,
                     .row_stride = keys_,
                     .column_stride = 1};
    const int64_t width = in_.value_width();
    const Buffer<float> output(in_.heads() * rows, width);
    faint.output = Tensor::contiguous(output.get(), DType::kFloat32, {1, in_.heads(), rows, width});
    const Statistics statistics(1, in_.heads(), rows);
    statistics.collect_from(faint);
    attention(faint, threads_);

    threads_.run(in_.heads(), static_cast<double>(in_.heads() * rows * (width + 64)), [&](Tasks& tasks) {
      const Buffer<float> earlier(width);
      for (int64_t head = 0; tasks.take(head);) {
        for (int64_t r = 0; r < rows; ++r) {
          const float own = visible_.maximum(batch, head, first_row + r);
          const float top = std::max(statistics.maximum(0, head, r), own);
          if (!(own < kFaintBias) || top == -kInfinity) continue;
          merge(args_.attention.output.matrix(batch, head).at(first_row + r),
                visible_.weight(batch, head, first_row + r, top), &output[(head * rows + r) * width],
                statistics.weight(0, head, r, top), earlier.get());
        }
      }
    });
  }

  // The weighted mean of a row of the output and `other`, in place.
  void merge(Matrix row, float weight, const float* other, float other_weight, float* scratch) const {
    const int64_t width = in_.value_width();
    read_block(row, 1, width, scratch, width, weight);
    for_each_vector(width, [&](int64_t i, auto lanes) ORTOPS_INLINE {
      lanes.store(hn::MulAdd(lanes.load(other + i), splat(other_weight), lanes.load(scratch + i)), scratch + i);
    });
    write_block(scratch, width, 1, width, row, 1 / (weight + other_weight));
  }

  const FaintAttentionArgs& args_;
  const AttentionInputs& in_;
  const Statistics& visible_;
  Threads& threads_;
  int64_t keys_;
  int64_t planes_;
  int64_t most_rows_;
};

}  // namespace

void faint_attention(const FaintAttentionArgs& args, Threads& threads) {
  AttentionArgs first = args.attention;
  if (!first.output.present() || first.output.size() == 0) return;
  const Dims& shape = first.output.shape;
  const Statistics visible(shape[0], shape[1], shape[2]);
  visible.collect_from(first);
  attention(first, threads);
  if (first.in.key.shape[2] == 0) return;
  const FaintPass pass(args, visible, threads);
  for (int64_t batch = 0; batch < shape[0]; ++batch) pass.run(batch);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
