// The shape rules of Dropout and DropoutMask.
#include <algorithm>
#include <stdexcept>

#include "ops/dropout/args.h"
#include "ops/registry.h"

namespace ortops {
namespace {

const uint8_t* read_mask(const Call& call, int64_t elements) {
  call.expect_type("mask", {DType::kUint8});
  call.expect_rank("mask", 1, "one bit per element");
  const Tensor& mask = call.input("mask");
  if (mask.size() < ceil_div(elements, 8)) {
    call.reject("mask",
                "at least " + to_string(ceil_div(elements, 8)) + " bytes for " + to_string(elements) + " elements",
                to_string(mask.size()) + ", which is too short");
  }
  if (mask.size() > 1 && mask.strides[0] != 1)
    call.reject("mask", "adjacent bytes", "a stride of " + to_string(mask.strides[0]));
  return static_cast<const uint8_t*>(mask.data);
}

void run_dropout(Call& call) {
  const bool use_mask = call.flag("use_mask");
  DropoutArgs args{.input = call.floats("input"), .dropout = read_dropout(call, !use_mask)};
  if (use_mask) args.mask = read_mask(call, args.input.size());
  args.output = call.output("output", args.input.shape);
  call.launch(dropout_kernels, args);
}

void run_dropout_mask(Call& call) {
  DropoutMaskArgs args{.dropout = read_dropout(call)};
  const Tensor& shape = call.integer_tensor("shape");
  call.expect_rank("shape", 1, "a list of sizes");
  if (shape.data == nullptr && shape.size() > 0) return;
  const Dims sizes = shape.integers();
  if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; }))
    call.reject("shape", "no negative size", to_string(sizes));
  try {
    args.elements = element_count(sizes);
  } catch (const std::length_error&) {
    call.reject("shape", "fewer than 2^63 elements", to_string(sizes));
  }
  args.output = call.output("mask", {ceil_div(args.elements, 8)});
  call.launch(dropout_mask_kernels, args);
}

}  // namespace

std::vector<Operator> dropout_operators() {
  const Operator::Setting probability{"dropout_p", 0.5F, "p"};
  return {
      {"Dropout",
       {{"input"}, {"seed"}, {"mask"}},
       {{"output"}},
       {probability, {"offset", 0}, {"use_mask", 0}},
       run_dropout},
      {"DropoutMask", {{"shape"}, {"seed"}}, {{"mask", DType::kUint8}}, {probability, {"offset", 0}}, run_dropout_mask},
  };
}

}  // namespace ortops
