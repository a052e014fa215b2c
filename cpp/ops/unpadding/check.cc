// The shape rules of TokenMask, Unpad, Repad and TokenSum.
#include <limits>

#include "ops/registry.h"
#include "ops/unpadding/args.h"

namespace ortops {
namespace {

const Tensor& read_numbers(const Call& call, Name name) {
  call.expect_type(name, {DType::kFloat32, DType::kFloat16, DType::kBfloat16, DType::kInt64, DType::kInt32,
                          DType::kInt8, DType::kUint8, DType::kBool});
  return call.input(name);
}

// The axes of the input that follow its first two.
Dims read_row_shape(const Call& call, const std::string& axes) {
  const Tensor& input = call.input("input");
  if (input.rank() < 2) call.reject("input", "rank 2 or more, " + axes, "shape " + to_string(input.shape));
  return {input.shape.begin() + 2, input.shape.end()};
}

Dims read_packed_row_shape(const Call& call, const Tokens& tokens) {
  Dims row = read_row_shape(call, "[1, T, ...]");
  const Dims& shape = call.input("input").shape;
  if (shape[0] != 1) call.reject("input", "packed tokens, [1, T, ...]", "shape " + to_string(shape));
  tokens.expect_count(call, "input", shape[1]);
  return row;
}

// For a tensor that is not empty.
TokenRows as_rows(const Tensor& tensor) {
  size_t rank = tensor.rank();
  int64_t width = 1;
  for (; rank > 2 && (tensor.shape[rank - 1] == 1 || tensor.strides[rank - 1] == width); --rank)
    width *= tensor.shape[rank - 1];
  const auto leading = [&](const Dims& dims) { return Dims(dims.begin(), dims.begin() + rank); };
  const int64_t pieces = element_count({tensor.shape.begin() + 2, tensor.shape.begin() + rank});
  return {{tensor.data, tensor.dtype, leading(tensor.shape), leading(tensor.strides)}, pieces, width};
}

void launch(Call& call, const Kernel<PackingArgs>* kernels, const Tokens& tokens, const Tensor& input,
            const Dims& output_shape, const Tensor& mask = {}) {
  const Tensor output = call.output("output", output_shape);
  if (!output.present() || output.size() == 0) return;
  if (input.size() == 0) {
    output.fill_with_zeros();
  } else {
    call.launch(kernels, PackingArgs{tokens, as_rows(input), mask, output});
  }
}

void run_token_mask(Call& call) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  const Tensor& mask = read_numbers(call, "mask");
  call.expect_rank("mask", 2, "[B, S]");
  int64_t fault = kMost;
  const TokenMaskArgs args{mask,
                           call.flag("keep_real"),
                           call.integer("keep_first", 0, kMost),
                           call.integer("keep_last", 0, kMost),
                           call.output("tokens", mask.shape),
                           &fault};
  if (args.output.present() && mask.size() > 0) call.launch(token_mask_kernels, args);
  if (fault == kMost) return;
  call.reject("mask", "only 0 and 1 in an unpadded model",
              "another value at " + to_string(Dims{fault / mask.shape[1], fault % mask.shape[1]}));
}

void run_unpad(Call& call) {
  Tensor input = read_numbers(call, "input");
  const Dims row = read_row_shape(call, "[B, S, ...]");
  const Tokens tokens(call, "tokens");
  const int64_t shared = call.integer("shared", 0, 0b11);
  const Dims padded = {tokens.batch(), tokens.length()};
  const Dims expected = {(shared & 1) != 0 ? 1 : padded[0], (shared & 2) != 0 ? 1 : padded[1]};
  if (input.shape != joined(expected, row)) {
    call.reject("input", "leading axes " + to_string(expected) + " for a mask of shape " + to_string(padded),
                "shape " + to_string(input.shape));
  }
  for (size_t axis = 0; axis < 2; ++axis) {
    if (input.shape[axis] == 1) input.strides[axis] = 0;
  }
  launch(call, unpad_kernels, tokens, input, joined({1, tokens.count()}, row));
}

void run_repad(Call& call) {
  const Tensor& input = read_numbers(call, "input");
  const Tokens tokens(call, "tokens");
  const Dims row = read_packed_row_shape(call, tokens);
  const Dims padded = {tokens.batch(), tokens.length()};
  call.expect_type("mask", {DType::kBool, DType::kAbsent});
  const Tensor mask = call.broadcast("mask", padded, "[B, S]");
  launch(call, repad_kernels, tokens, input, joined(padded, row), call.input("mask").is_neutral() ? Tensor() : mask);
}

void run_token_sum(Call& call) {
  const Tensor& input = call.floats("input");
  const Tokens tokens(call, "tokens");
  launch(call, token_sum_kernels, tokens, input, joined({tokens.batch()}, read_packed_row_shape(call, tokens)));
}

}  // namespace

std::vector<Operator> unpadding_operators() {
  return {
      {"TokenMask",
       {{"mask"}},
       {{"tokens", DType::kBool}},
       {{"keep_real", 1}, {"keep_first", 0}, {"keep_last", 0}},
       run_token_mask},
      {"Unpad", {{"input"}, {"tokens"}}, {{"output"}}, {{"shared", 0}}, run_unpad},
      {"Repad", {{"input"}, {"tokens"}, {"mask"}}, {{"output"}}, {}, run_repad},
      {"TokenSum", {{"input"}, {"tokens"}}, {{"output"}}, {}, run_token_sum},
  };
}

}  // namespace ortops
