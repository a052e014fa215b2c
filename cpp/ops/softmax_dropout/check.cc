// The shape rules of SoftmaxDropout and SoftmaxDropoutGrad.
#include <algorithm>

#include "ops/registry.h"
#include "ops/softmax_dropout/args.h"

namespace ortops {
namespace {

SoftmaxDropoutArgs read_inputs(const Call& call, const Dims& shape) {
  SoftmaxDropoutArgs args{.scores = call.floats("scores"), .scale = call.real("scale"), .dropout = read_dropout(call)};
  if (shape != args.scores.shape) args.scores = args.scores.broadcast_to(shape);
  call.expect_type("mask", {DType::kBool, DType::kAbsent});
  call.expect_type("bias", {DType::kFloat32, args.scores.dtype, DType::kAbsent});
  for (const auto& [name, tensor] : {std::pair{Name("mask"), &args.mask}, {Name("bias"), &args.bias}}) {
    *tensor = call.broadcast(name, shape, "that of the scores");
    if (call.input(name).is_neutral()) *tensor = {};
  }
  // A scalar counts as having one axis, as in PyTorch.
  const int64_t rank = std::max<int64_t>(std::ssize(shape), 1);
  const int64_t axis = (call.integer("axis", -rank, rank - 1) + rank) % rank;
  if (!shape.empty() && args.scores.size() > 0) {
    args.length = shape[axis];
    args.inner = element_count({shape.begin() + axis + 1, shape.end()});
  }
  return args;
}

void run_forward(Call& call) {
  const Dims shape = call.widened_by("bias", call.widened_by("mask", call.floats("scores").shape));
  SoftmaxDropoutArgs args = read_inputs(call, shape);
  args.output = call.output("output", args.scores.shape);
  call.launch(softmax_dropout_kernels, args);
}

void run_backward(Call& call) {
  SoftmaxDropoutArgs args = read_inputs(call, call.floats("scores").shape);
  args.grad = call.floats_like("grad", "scores");
  call.expect_shape("grad", args.scores.shape);
  args.output = call.output("grad_scores", args.scores.shape);
  args.grad_bias = call.output("grad_bias", call.input("bias").shape);
  call.launch(softmax_dropout_grad_kernels, args);
}

}  // namespace

std::vector<Operator> softmax_dropout_operators() {
  const Operator forward{
      "SoftmaxDropout", {{"scores"}, {"mask"}, {"bias", "a float mask"}, {"seed"}},
      {{"output"}},     {{"scale", 1.0F}, {"axis", -1, "dim"}, {"dropout_p", 0.0F, "p"}, {"offset", 0}},
      run_forward,
  };
  return {forward,
          gradient_of(forward, "SoftmaxDropoutGrad", {{"grad_scores"}, {"grad_bias", DType::kFloat32}}, run_backward)};
}

}  // namespace ortops
