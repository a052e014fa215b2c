// For each row, with q = softmax(student / T), p = softmax(teacher / T), d = log p - log q and w = grad * p:
//   term = p * d;  grad_student = (q * Σw - w) / T;  grad_teacher = (w * (d + 1) - p * Σ w * (d + 1)) / T
// Where p is 0, so are the term and w * d.
//
// Memory sees one read of each row, for its maximum; the later passes find it in the cache. Scratch: rows, per thread.
#include "ops/kl_div/loss.h"
#include "ops/kl_div/row_groups.h"
#include "simd/math.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// The softmax of a group of rows: probability = weight * normaliser. The loops keep a copy in registers.
struct Distribution {
  const float* logits;
  const float* weights;
  Vec peak;
  Vec sharpness;
  Vec sum;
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

// `scratch` has room for the group twice.
template <class Group>
HWY_INLINE Distribution read_distribution(const Group& rows, const FlatInput& source, float temperature,
                                          float* scratch) {
  const float* logits = rows.read(source, scratch);
  float* weights = scratch + Group::floats(rows.classes);
  const Vec peak = max_along(rows.line(), [&](int64_t i, auto lanes) ORTOPS_INLINE { return lanes.load(logits + i); });
  const Vec sharpness = splat(1 / temperature);
  const Vec sum = sum_along(rows.line(), [&](int64_t i, auto lanes) ORTOPS_INLINE {
    const Vec weight = exp_shifted((lanes.load(logits + i) - peak) * sharpness);
    store(weight, weights + i);
    return weight;
  });
  return {logits, weights, peak, sharpness, sum, splat(1) / sum};
}

struct Pair {
  Distribution student;
  Distribution teacher;
  Vec log_sum_ratio;

  template <class Lanes>
  [[nodiscard]] HWY_INLINE Vec term(int64_t i, Lanes lanes) const {
    const Vec p = teacher.probability(i, lanes);
    return hn::IfThenZeroElse(p == zeros(),
                              p * (teacher.log_weight(i, lanes) - student.log_weight(i, lanes) + log_sum_ratio));
  }
};

int64_t classes_of(const KLDivArgs& args) { return args.input.rank() == 0 ? 1 : args.input.shape.back(); }
int64_t rows_per_task(const KLDivArgs& args) {
  const int64_t rows = ceil_div(kTaskElements / 4, classes_of(args));
  return RowPerLane::suits(classes_of(args)) ? round_up(rows, RowPerLane::kRows) : rows;
}
int64_t task_count(const KLDivArgs& args) {
  return args.input.size() == 0 ? 0 : ceil_div(args.input.size() / classes_of(args), rows_per_task(args));
}

template <class Group, class Body>
void run_groups(const KLDivArgs& args, Threads& threads, const Body& body) {
  const FlatInput students(args.input);
  const FlatInput teachers(args.target);
  const int64_t classes = classes_of(args);
  const int64_t floats = Group::floats(classes);
  threads.run(task_count(args), static_cast<double>(args.input.size()) * 24 / kLanes, [&](Tasks& tasks) HWY_ATTR {
    const Buffer<float> scratch(args.reduces ? 4 : 5, floats);
    for (int64_t task = 0; tasks.take(task);) {
      const int64_t end = std::min((task + 1) * rows_per_task(args), args.input.size() / classes);
      for (int64_t row = task * rows_per_task(args); row < end; row += Group::kRows) {
        const Group rows{{row * classes, std::min(Group::kRows, end - row), classes}};
        const Distribution student = read_distribution(rows, students, args.temperature, scratch.get());
        const Distribution teacher = read_distribution(rows, teachers, args.temperature, &scratch[2 * floats]);
        body(task, rows, Pair{student, teacher, log_of_nonzero(student.sum / teacher.sum)}, scratch.get() + 4 * floats);
      }
    }
    hwy::FlushStream();
  });
}

// Calls `body(task, rows, pair, spare)` for every group of rows. An unreduced loss has room for one in `spare`.
template <class Body>
void for_each_group(const KLDivArgs& args, Threads& threads, const Body& body) {
  if (RowPerLane::suits(classes_of(args))) {
    run_groups<RowPerLane>(args, threads, body);
  } else {
    run_groups<OneRow>(args, threads, body);
  }
}

}  // namespace

void kl_div_logits(const KLDivArgs& args, Threads& threads) {
  if (!args.loss.present()) return;
  const FlatOutput output(args.loss);
  std::vector<double> sums(task_count(args));
  for_each_group(args, threads, [&](int64_t task, const auto& rows, const Pair& pair, float*) ORTOPS_INLINE {
    const auto term = [&](int64_t i, auto lanes) ORTOPS_INLINE { return pair.term(i, lanes); };
    if (args.reduces) {
      sums[task] += rows.total(sum_along(rows.line(), term));
    } else {
      rows.write(output, 1, term);
    }
  });
  if (args.reduces) write_loss(args, sums, threads);
}

void kl_div_logits_grad(const KLDivArgs& args, Threads& threads) {
  const FlatInput incoming(args.grad);
  const FlatOutput grad_student(args.grad_input, args.input.shape);
  const FlatOutput grad_teacher(args.grad_target, args.input.shape);
  for_each_group(args, threads, [&](int64_t, const auto& rows, const Pair& pair, float* spare) ORTOPS_INLINE {
    // A reduced loss has one gradient for all terms, which joins the factor. Then w is p, and Σw is 1.
    const float* grad = args.reduces ? nullptr : rows.read(incoming, spare);
    const auto factor =
        static_cast<float>((args.reduces ? read_one(args.grad, 0) : 1) / args.divisor / args.temperature);
    const auto weighed = [&](Vec value, int64_t i, auto lanes)
                             ORTOPS_INLINE { return grad == nullptr ? value : value * lanes.load(grad + i); };
    const auto w = [&](int64_t i, auto lanes)
                       ORTOPS_INLINE { return weighed(pair.teacher.probability(i, lanes), i, lanes); };
    const auto wd = [&](int64_t i, auto lanes) ORTOPS_INLINE { return weighed(pair.term(i, lanes), i, lanes); };
    const Vec total_w = grad == nullptr ? splat(1) : sum_along(rows.line(), w);
    if (grad_student.present()) {
      rows.write(grad_student, factor, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        return pair.student.probability(i, lanes) * total_w - w(i, lanes);
      });
    }
    if (!grad_teacher.present()) return;
    const Vec total_wd = sum_along(rows.line(), wd);
    rows.write(grad_teacher, factor, [&](int64_t i, auto lanes) ORTOPS_INLINE {
      const Vec p = pair.teacher.probability(i, lanes);
      return hn::IfThenZeroElse(p == zeros(), hn::NegMulAdd(p, total_wd, wd(i, lanes)) + (w(i, lanes) - p * total_w));
    });
  });
  grad_student.finish(threads);
  grad_teacher.finish(threads);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
