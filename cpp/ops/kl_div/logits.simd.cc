// For each row, with q = softmax(student / T), p = softmax(teacher / T), d = log p - log q and w = grad * p:
//   term = p * d;  grad_student = (q * Σw - w) / T;  grad_teacher = (w * (d + 1) - p * Σ w * (d + 1)) / T
// Where p is 0, so are the term and w * d.
//
// Memory sees one read of each row, for its maximum; the later passes find it in the cache. Scratch: rows, per thread.
#include <cmath>

#include "ops/kl_div/loss.h"
#include "simd/flat.h"
#include "simd/math.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// One row's softmax: probability = weight * normaliser.
class Distribution {
 public:
  Distribution(const FlatInput& source, int64_t classes, float temperature)
      : source_(source), classes_(classes), sharpness_(1 / temperature), converted_(classes), weights_(classes) {}

  void read(int64_t row) {
    const float* logits = logits_ = source_.read(row * classes_, classes_, converted_.get());
    peak_ = hn::GetLane(max_along(line(), [&](int64_t i, auto lanes) ORTOPS_INLINE { return lanes.load(logits + i); }));
    const Vec peak = splat(peak_);
    const Vec sharpness = splat(sharpness_);
    float* weights = weights_.get();
    sum_ = hn::GetLane(sum_along(line(), [&](int64_t i, auto lanes) ORTOPS_INLINE {
      const Vec weight = exp_shifted((lanes.load(logits + i) - peak) * sharpness);
      lanes.store(weight, weights + i);
      return weight;
    }));
  }

  [[nodiscard]] Row line() const { return {0, classes_}; }
  [[nodiscard]] float sum() const { return sum_; }

  // Copies what the loops need, so that they keep it in registers.
  struct Reader {
    const float* logits;
    const float* weights;
    Vec peak;
    Vec sharpness;
    Vec normaliser;

    template <class Lanes>
    [[nodiscard]] HWY_INLINE Vec log_weight(int64_t i, Lanes lanes) const {
      return (lanes.load(logits + i) - peak) * sharpness;
    }
    template <class Lanes>
    [[nodiscard]] HWY_INLINE Vec probability(int64_t i, Lanes lanes) const {
      return lanes.load(weights + i) * normaliser;
    }
  };
  [[nodiscard]] HWY_INLINE Reader reader() const {
    return {logits_, weights_.get(), splat(peak_), splat(sharpness_), splat(1 / sum_)};
  }

 private:
  const FlatInput& source_;
  int64_t classes_;
  float sharpness_;
  Buffer<float> converted_;
  Buffer<float> weights_;
  const float* logits_ = nullptr;
  float peak_ = 0;
  float sum_ = 0;
};

struct RowPair {
  Row line;
  Distribution::Reader student;
  Distribution::Reader teacher;
  Vec log_sum_ratio;

  template <class Lanes>
  [[nodiscard]] HWY_INLINE Vec term(int64_t i, Lanes lanes) const {
    const Vec p = teacher.probability(i, lanes);
    return hn::IfThenZeroElse(p == zeros(),
                              p * (teacher.log_weight(i, lanes) - student.log_weight(i, lanes) + log_sum_ratio));
  }
};

int64_t classes_of(const KLDivArgs& args) { return args.input.rank() == 0 ? 1 : args.input.shape.back(); }
int64_t rows_per_task(const KLDivArgs& args) { return ceil_div(kTaskElements / 4, classes_of(args)); }
int64_t task_count(const KLDivArgs& args) {
  return args.input.size() == 0 ? 0 : ceil_div(args.input.size() / classes_of(args), rows_per_task(args));
}

// Calls `body(task, first element, pair, spare row)` for every row.
template <class Body>
void for_each_row(const KLDivArgs& args, Threads& threads, const Body& body) {
  const FlatInput students(args.input);
  const FlatInput teachers(args.target);
  const int64_t classes = classes_of(args);
  threads.run(task_count(args), static_cast<double>(args.input.size()) * 24 / kLanes, [&](Tasks& tasks) HWY_ATTR {
    Distribution student(students, classes, args.temperature);
    Distribution teacher(teachers, classes, args.temperature);
    const Buffer<float> spare(args.reduces ? 0 : classes);
    for (int64_t task = 0; tasks.take(task);) {
      const int64_t end = std::min((task + 1) * rows_per_task(args), args.input.size() / classes);
      for (int64_t row = task * rows_per_task(args); row < end; ++row) {
        student.read(row);
        teacher.read(row);
        const auto log_sum_ratio = static_cast<float>(std::log(static_cast<double>(student.sum()) / teacher.sum()));
        body(task, row * classes, RowPair{student.line(), student.reader(), teacher.reader(), splat(log_sum_ratio)},
             spare.get());
      }
    }
    hwy::FlushStream();
  });
}

template <class Value>
HWY_INLINE void write_row(const FlatOutput& output, int64_t first, Row line, float factor, const Value& value) {
  HWY_ALIGN float piece[kPiece];
  for (int64_t begin = 0; begin < line.length; begin += kPiece) {
    const int64_t count = std::min(kPiece, line.length - begin);
    for_each_vector(count, [&](int64_t i, auto lanes) ORTOPS_INLINE { store(value(begin + i, lanes), piece + i); });
    output.write(first + begin, count, piece, factor);
  }
}

}  // namespace

void kl_div_logits(const KLDivArgs& args, Threads& threads) {
  if (!args.loss.present()) return;
  const FlatOutput output(args.loss);
  std::vector<double> sums(task_count(args));
  for_each_row(args, threads, [&](int64_t task, int64_t first, const RowPair& row, float*) ORTOPS_INLINE {
    const auto term = [&](int64_t i, auto lanes) ORTOPS_INLINE { return row.term(i, lanes); };
    if (args.reduces) {
      sums[task] += hn::GetLane(sum_along(row.line, term));
    } else {
      write_row(output, first, row.line, 1, term);
    }
  });
  if (args.reduces) write_loss(args, sums, threads);
}

void kl_div_logits_grad(const KLDivArgs& args, Threads& threads) {
  const FlatInput incoming(args.grad);
  const FlatOutput grad_student(args.grad_input, args.input.shape);
  const FlatOutput grad_teacher(args.grad_target, args.input.shape);
  for_each_row(args, threads, [&](int64_t, int64_t first, const RowPair& row, float* spare) ORTOPS_INLINE {
    // A reduced loss has one gradient for all terms, which joins the factor. Then w is p, and Σw is 1.
    const float* grad = args.reduces ? nullptr : incoming.read(first, row.line.length, spare);
    const auto factor =
        static_cast<float>((args.reduces ? read_one(args.grad, 0) : 1) / args.divisor / args.temperature);
    const auto weighed = [&](Vec value, int64_t i, auto lanes)
                             ORTOPS_INLINE { return grad == nullptr ? value : value * lanes.load(grad + i); };
    const auto w = [&](int64_t i, auto lanes)
                       ORTOPS_INLINE { return weighed(row.teacher.probability(i, lanes), i, lanes); };
    const auto wd = [&](int64_t i, auto lanes) ORTOPS_INLINE { return weighed(row.term(i, lanes), i, lanes); };
    const Vec total_w = grad == nullptr ? splat(1) : sum_along(row.line, w);
    if (grad_student.present()) {
      write_row(grad_student, first, row.line, factor, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        return row.student.probability(i, lanes) * total_w - w(i, lanes);
      });
    }
    if (!grad_teacher.present()) return;
    const Vec total_wd = sum_along(row.line, wd);
    write_row(grad_teacher, first, row.line, factor, [&](int64_t i, auto lanes) ORTOPS_INLINE {
      const Vec p = row.teacher.probability(i, lanes);
      return hn::IfThenZeroElse(p == zeros(), hn::NegMulAdd(p, total_wd, wd(i, lanes)) + (w(i, lanes) - p * total_w));
    });
  });
  grad_student.finish(threads);
  grad_teacher.finish(threads);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
