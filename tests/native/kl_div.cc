#include "families.h"
#include "formulas.h"

namespace ortops::tests {
namespace {

enum Reduction : uint8_t { kNone, kMean, kSum, kBatchMean };

// Two tensors that broadcast to `shape`, and the loss and gradients that their terms add up to.
struct Pair {
  // The last `kept` axes are not broadcast. The second tensor is drawn from `lowest` to `highest`.
  Pair(Draw& draw, int64_t kept, double lowest, double highest)
      : shape(draw.sizes({4, 300, 70'000})), reduction(draw.between(kNone, kBatchMean)) {
    const DType dtype = draw.float_type();
    const int64_t narrowed = draw.between(0, 3);
    first = draw.uniform(dtype, narrowed == 0 ? draw.narrowed(shape, kept) : shape, -6, 0);
    second = draw.uniform(dtype, narrowed == 1 ? draw.narrowed(shape, kept) : shape, lowest, highest);
    grad = draw.uniform(dtype, reduction == kNone ? shape : Dims());
    in_first = first.spread_over(shape);
    in_second = second.spread_over(shape);
    loss = {dtype, grad.shape};
    grad_first = {dtype, first.shape};
    grad_second = {dtype, second.shape};
    if (reduction == kMean) divisor = static_cast<double>(terms());
    if (reduction == kBatchMean && !first.shape.empty()) divisor = static_cast<double>(first.shape[0]);
    if (divisor == 0) loss.values[0] = NAN;
  }

  [[nodiscard]] int64_t terms() const { return std::ssize(in_first); }
  [[nodiscard]] double grad_of(int64_t term) const { return grad.values[reduction == kNone ? term : 0] / divisor; }
  void add_loss(int64_t term, double value, double magnitude) {
    loss.add(reduction == kNone ? term : 0, value / divisor, magnitude / divisor);
  }

  void check_both(const std::string& op, const char* first_name, const char* second_name, Arguments arguments,
                  Draw& draw) const {
    arguments.input(first_name, first);
    arguments.input(second_name, second);
    arguments.set("reduction", reduction);
    check(op, arguments, {loss}, draw);
    arguments.input("grad", grad);
    check(op + "Grad", arguments, {grad_first, grad_second}, draw, draw.between(1, 0b11));
  }

  Dims shape;
  int64_t reduction;
  double divisor = 1;
  Array first, second, grad;
  Dims in_first, in_second;
  Sums loss, grad_first, grad_second;
};

}  // namespace

void test_kl_div(Draw& draw) {
  const bool log_target = draw.one_in(2);
  Pair pair(draw, 0, log_target ? -6 : 0, log_target ? 0 : 1);
  for (double& target : pair.second.values) {
    if (draw.one_in(10)) target = log_target ? -INFINITY : 0;
  }
  for (int64_t i = 0; i < pair.terms(); ++i) {
    const double input = pair.first.values[pair.in_first[i]];
    const double target = pair.second.values[pair.in_second[i]];
    const double probability = log_target ? std::exp(target) : target;
    if (probability == 0) continue;
    const double log = log_target ? target : std::log(target);
    const double magnitude = std::abs(log) + std::abs(input);
    pair.add_loss(i, probability * (log - input), probability * magnitude);
    pair.grad_first.add(pair.in_first[i], -pair.grad_of(i) * probability);
    const double factor = pair.grad_of(i) * (log_target ? probability : 1);
    pair.grad_second.add(pair.in_second[i], factor * (log - input + 1), factor * (magnitude + 1));
  }
  Arguments arguments;
  arguments.set("log_target", int64_t{log_target});
  pair.check_both("KLDiv", "input", "target", arguments, draw);
}

void test_kl_div_logits(Draw& draw) {
  const float temperature = draw.among({1.0F, 0.7F, 4.0F});
  Pair pair(draw, 1, -4, 4);
  const int64_t classes = pair.shape.back();
  for (int64_t row = 0; row < pair.terms(); row += classes) {
    std::vector<double> student(classes);
    std::vector<double> teacher(classes);
    for (int64_t j = 0; j < classes; ++j) {
      student[j] = pair.first.values[pair.in_first[row + j]] / temperature;
      teacher[j] = pair.second.values[pair.in_second[row + j]] / temperature;
    }
    student = softmax(student);
    teacher = softmax(teacher);
    Sums by_student(DType::kFloat32, {classes});
    Sums by_teacher(DType::kFloat32, {classes});
    for (int64_t j = 0; j < classes; ++j) {
      const double log_ratio = std::log(teacher[j] / student[j]);
      const double magnitude = 1 - std::log(teacher[j] * student[j]);
      const double grad = pair.grad_of(row + j) / temperature;
      pair.add_loss(row + j, teacher[j] * log_ratio, teacher[j] * magnitude);
      by_student.add(j, -grad * teacher[j] / student[j]);
      by_teacher.add(j, grad * (log_ratio + 1), grad * magnitude);
    }
    by_student = softmax_gradient(student, by_student);
    by_teacher = softmax_gradient(teacher, by_teacher);
    for (int64_t j = 0; j < classes; ++j) {
      pair.grad_first.add(pair.in_first[row + j], by_student.values[j], by_student.magnitudes[j]);
      pair.grad_second.add(pair.in_second[row + j], by_teacher.values[j], by_teacher.magnitudes[j]);
    }
  }
  Arguments arguments;
  arguments.set("temperature", temperature);
  pair.check_both("KLDivLogits", "student", "teacher", arguments, draw);
}

}  // namespace ortops::tests
