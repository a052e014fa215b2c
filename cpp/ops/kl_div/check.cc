// The shape rules of KLDiv, KLDivLogits and their gradients.
#include <cmath>

#include "ops/kl_div/args.h"
#include "ops/registry.h"

namespace ortops {
namespace {

enum Reduction : uint8_t { kNone, kMean, kSum, kBatchMean };

Dims common_shape(const Dims& a, const Dims& b) {
  Dims shape = a.size() >= b.size() ? a : b;
  const Dims& shorter = a.size() >= b.size() ? b : a;
  for (size_t back = 1; back <= shorter.size(); ++back) {
    if (shape[shape.size() - back] == 1) shape[shape.size() - back] = shorter[shorter.size() - back];
  }
  return shape;
}

KLDivArgs read_pair(const Call& call, Name first, Name second) {
  const Tensor& input = call.floats(first);
  const Tensor& target = call.floats_like(second, first);
  const Dims shape = common_shape(input.shape, target.shape);
  if (!broadcasts_to(input.shape, shape) || !broadcasts_to(target.shape, shape)) {
    call.reject(second, "a shape that broadcasts with " + first.str() + "'s " + to_string(input.shape),
                to_string(target.shape));
  }
  const int64_t reduction = call.integer("reduction");
  if (reduction < kNone || reduction > kBatchMean) {
    call.reject("reduction", "0 (none), 1 (mean), 2 (sum) or 3 (batchmean)", to_string(reduction));
  }
  KLDivArgs args{
      .input = input.broadcast_to(shape), .target = target.broadcast_to(shape), .reduces = reduction != kNone};
  const int64_t terms = element_count(shape);
  if (reduction == kMean) args.divisor = static_cast<double>(terms);
  if (reduction == kBatchMean && input.rank() > 0) args.divisor = static_cast<double>(input.shape[0]);
  return args;
}

KLDivArgs read_probabilities(const Call& call) {
  KLDivArgs args = read_pair(call, "input", "target");
  args.log_target = call.flag("log_target");
  return args;
}

KLDivArgs read_logits(const Call& call) {
  KLDivArgs args = read_pair(call, "student", "teacher");
  // Each softmax is over its own last axis, which broadcasting must not stretch.
  const auto classes = [&](Name name) { return call.input(name).rank() == 0 ? 1 : call.input(name).shape.back(); };
  if (classes("teacher") != classes("student")) {
    call.reject("teacher", "the student's " + to_string(classes("student")) + " classes on the last axis",
                "shape " + to_string(call.input("teacher").shape));
  }
  args.temperature = call.real("temperature");
  if (!std::isnormal(args.temperature) || args.temperature < 0)
    call.reject("temperature", "a positive finite number", args.temperature);
  return args;
}

Dims loss_shape(const KLDivArgs& args) { return args.reduces ? Dims() : args.input.shape; }

void forward(Call& call, KLDivArgs args, const Kernel<KLDivArgs>* kernels) {
  args.loss = call.output("loss", loss_shape(args));
  call.launch(kernels, args);
}

// An input, and the output that is its gradient.
struct Differentiated {
  Name input;
  Name gradient;
};

void backward(Call& call, KLDivArgs args, Differentiated first, Differentiated second,
              const Kernel<KLDivArgs>* kernels) {
  call.expect_shape("grad", loss_shape(args));
  args.grad = call.floats_like("grad", first.input).broadcast_to(args.input.shape);
  args.grad_input = call.output(first.gradient, call.input(first.input).shape);
  args.grad_target = call.output(second.gradient, call.input(second.input).shape);
  call.launch(kernels, args);
}

}  // namespace

std::vector<Operator> kl_div_operators() {
  const Operator probabilities{
      "KLDiv", {{"input"}, {"target"}}, {{"loss"}}, {{"reduction", int64_t{kMean}}, {"log_target", 0}}, [](Call& call) {
        forward(call, read_probabilities(call), kl_div_kernels);
      }};
  const Operator logits{"KLDivLogits",
                        {{"student"}, {"teacher"}},
                        {{"loss"}},
                        {{"reduction", int64_t{kBatchMean}}, {"temperature", 1.0F}},
                        [](Call& call) { forward(call, read_logits(call), kl_div_logits_kernels); }};
  return {
      probabilities,
      gradient_of(probabilities, "KLDivGrad", {{"grad_input"}, {"grad_target"}},
                  [](Call& call) {
                    backward(call, read_probabilities(call), {"input", "grad_input"}, {"target", "grad_target"},
                             kl_div_grad_kernels);
                  }),
      logits,
      gradient_of(logits, "KLDivLogitsGrad", {{"grad_student"}, {"grad_teacher"}},
                  [](Call& call) {
                    backward(call, read_logits(call), {"student", "grad_student"}, {"teacher", "grad_teacher"},
                             kl_div_logits_grad_kernels);
                  }),
  };
}

}  // namespace ortops
