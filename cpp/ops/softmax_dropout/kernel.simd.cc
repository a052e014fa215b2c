// output = dropout(softmax(scores * scale + bias)), with -inf where the mask is False.
//
// A piece of whole lines goes through every stage while it is in the cache, so memory sees one read of each input and
// one write. The backward pass recomputes the probabilities and the dropout bits in the same way.
//
// Scratch per thread: three pieces, each of at least one line. A line with nothing visible gives zeros.
#include <algorithm>

#include "ops/softmax_dropout/args.h"
#include "simd/flat.h"
#include "simd/philox.h"
#include "simd/softmax.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// An [outer, length, inner] block of the tensor. It lies in one run unless `inner` is only part of the tensor's.
struct Piece {
  int64_t first;
  int64_t outer;
  int64_t length;
  int64_t inner;
  int64_t stride;

  [[nodiscard]] int64_t size() const { return outer * length * inner; }
  // Calls `body(index in the tensor, count, index in the piece)`.
  template <class Body>
  void for_each_run(const Body& body) const {
    if (inner == stride) {
      body(first, size(), 0);
    } else {
      for (int64_t step = 0; step < length; ++step) body(first + step * stride, inner, step * inner);
    }
  }
};

class Pieces {
 public:
  explicit Pieces(const SoftmaxDropoutArgs& args)
      : length_(args.length), inner_(args.inner), outer_(args.scores.size() / (length_ * inner_)) {
    // Wide runs keep the prefetcher and the dropout generator efficient, as far as the second cache holds the piece.
    constexpr int64_t kLargestPiece = int64_t{64} << 10;
    width_ = std::min(inner_, std::clamp(kLargestPiece / length_ / kLanes * kLanes, kLanes, kPiece));
    depth_ = width_ == inner_ ? std::max<int64_t>(1, kPiece / (length_ * inner_)) : 1;
    strips_ = ceil_div(inner_, width_);
  }

  [[nodiscard]] int64_t count() const { return ceil_div(outer_, depth_) * strips_; }
  [[nodiscard]] int64_t capacity() const { return depth_ * length_ * width_; }
  [[nodiscard]] Piece at(int64_t index) const {
    const int64_t outer = index / strips_ * depth_;
    const int64_t column = index % strips_ * width_;
    return {outer * length_ * inner_ + column, std::min(depth_, outer_ - outer), length_,
            std::min(width_, inner_ - column), inner_};
  }

 private:
  int64_t length_;
  int64_t inner_;
  int64_t outer_;
  int64_t width_;
  int64_t depth_;
  int64_t strips_;
};

// A bias that swallows every finite score also hides a NaN or +inf, so that it can stand for a fill.
HWY_INLINE Vec biased(Vec scores, Vec bias) {
  constexpr float kSwallows = -1e15F;
  return hn::IfThenElse(hn::AndNot(scores < splat(kInfinity), bias <= splat(kSwallows)), bias, scores + bias);
}

// Calls `finish(piece, probabilities, spare)` for every piece; `spare` holds a piece, or two in the backward pass.
template <class Finish>
void for_each_softmax(const SoftmaxDropoutArgs& args, Threads& threads, const Finish& finish) {
  if (args.scores.size() == 0) return;
  const FlatInput scores(args.scores);
  const FlatInput bias(args.bias);
  const FlatInput mask(args.mask);
  const FlatInput incoming(args.grad);
  const Pieces pieces(args);
  const int64_t per_task = ceil_div(kTaskElements, pieces.capacity());
  threads.run(
      ceil_div(pieces.count(), per_task), static_cast<double>(args.scores.size()) * 16 / kLanes, [&](Tasks& tasks) {
        const Buffer<float> logits(pieces.capacity());
        const Buffer<float> spare(args.grad.present() ? 2 : 1, pieces.capacity());
        const auto read_logits = [&](int64_t first, int64_t count, int64_t at) ORTOPS_INLINE {
          const Vec scale = splat(args.scale);
          float* to = &logits[at];
          const float* from = scores.read(first, count, to);
          const float* added = bias.present() ? bias.read(first, count, spare.get()) : nullptr;
          // Rounded twice, not fused, as the plain formula is: a huge bias must swallow the same scores.
          for_each_vector(count, [&](int64_t i, auto lanes) ORTOPS_INLINE {
            const Vec scaled = lanes.load(from + i) * scale;
            lanes.store(added != nullptr ? biased(scaled, lanes.load(added + i)) : scaled, to + i);
          });
          if (!mask.present()) return;
          const float* visible = mask.read(first, count, spare.get());
          for_each_vector(count, [&](int64_t i, auto lanes) ORTOPS_INLINE {
            lanes.store(hn::IfThenElse(lanes.load(visible + i) == zeros(), splat(-kInfinity), lanes.load(to + i)),
                        to + i);
          });
        };
        for (int64_t task = 0; tasks.take(task);) {
          for (int64_t index = task * per_task; index < std::min((task + 1) * per_task, pieces.count()); ++index) {
            const Piece piece = pieces.at(index);
            piece.for_each_run(read_logits);
            if (piece.inner == piece.stride && piece.size() <= 2 * kPiece) {
              for (const FlatInput* input : {&scores, &bias, &incoming})
                input->prefetch(piece.first + piece.size(), piece.size());
            }
            softmax(logits.get(), spare.get(), piece.outer, piece.length, piece.inner, HiddenLines::kZeros);
            finish(piece, logits.get(), spare.get());
          }
        }
        hwy::FlushStream();
      });
}

}  // namespace

void softmax_dropout(const SoftmaxDropoutArgs& args, Threads& threads) {
  const FlatOutput output(args.output);
  if (!output.present()) return;
  for_each_softmax(args, threads, [&](const Piece& piece, float* probabilities, float*) {
    piece.for_each_run([&](int64_t first, int64_t count, int64_t at) {
      if (args.dropout.active()) apply_dropout(args.dropout, first, count, probabilities + at, probabilities + at);
      output.write(first, count, probabilities + at);
    });
  });
}

void softmax_dropout_grad(const SoftmaxDropoutArgs& args, Threads& threads) {
  const FlatInput incoming(args.grad);
  const FlatOutput grad_scores(args.output);
  const FlatOutput grad_bias(args.grad_bias, args.scores.shape);
  for_each_softmax(args, threads, [&](const Piece& piece, const float* probabilities, float* grad) {
    piece.for_each_run([&](int64_t first, int64_t count, int64_t at) {
      if (args.dropout.active()) {
        apply_dropout(args.dropout, first, count, incoming.read(first, count, grad + at), grad + at);
      } else {
        incoming.copy(first, count, grad + at);
      }
    });
    float* result = grad + piece.size();
    softmax_grad(probabilities, grad, result, piece.outer, piece.length, piece.inner);
    piece.for_each_run([&](int64_t first, int64_t count, int64_t at) {
      if (grad_scores.present()) grad_scores.write(first, count, result + at, args.scale);
      if (grad_bias.present()) grad_bias.write(first, count, result + at);
    });
  });
  grad_bias.finish(threads);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
