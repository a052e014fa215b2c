#include <utility>

#include "families.h"
#include "formulas.h"

namespace ortops::tests {
namespace {

Sums packed_bits(const Dropping& dropping, int64_t elements) {
  Sums bytes(DType::kUint8, {ceil_div(elements, 8)});
  for (int64_t i = 0; i < elements; ++i) bytes.add(i / 8, dropping.keeps(i) ? 1 << i % 8 : 0);
  return bytes;
}

void check_dropout(Draw& draw, const Array& input) {
  Arguments arguments;
  const Dropping dropping(draw, arguments, !draw.one_in(10));
  arguments.input("input", input);
  if (draw.one_in(3)) {
    arguments.input("mask", packed_bits(dropping, input.size()));
    arguments.set("use_mask", 1);
  }
  Sums output(input.dtype, input.shape);
  for (int64_t i = 0; i < input.size(); ++i) output.add(i, input.values[i] * dropping.factor(i));
  check("Dropout", arguments, {output}, draw);
}

}  // namespace

void test_dropout_mask(Draw& draw) {
  const Dims shape = draw.sizes({40, 300'000});
  Arguments arguments;
  const Dropping dropping(draw, arguments, !draw.one_in(10));
  arguments.input("shape", integers(draw.integer_type(), shape));
  check("DropoutMask", arguments, {packed_bits(dropping, element_count(shape))}, draw);
}

void test_dropout(Draw& draw) {
  const Dims shape = draw.sizes({3, 70, 70'000});
  check_dropout(draw, draw.uniform(draw.float_type(), shape));
}

// From 32 MiB on, an output is written past the cache.
void test_large_dropout(Draw& draw) { check_dropout(draw, draw.uniform(DType::kFloat32, {3, 2'800'001})); }

void test_softmax_dropout(Draw& draw) {
  // The softmax is over the axis that is drawn longest.
  Dims shape = draw.sizes({4, 300, 70'000});
  const int64_t axis = draw.among({0, 1, 2, 2, 2});
  std::swap(shape[axis], shape[2]);
  const DType dtype = draw.float_type();
  const DType bias_type = draw.float32_or(dtype);
  const Array scores = draw.uniform(dtype, shape, -4, 4);
  const Array grad = draw.uniform(dtype, shape);
  const bool masked = draw.one_in(2);
  const bool biased = draw.one_in(2);
  const Array mask = masked ? draw.mask(draw.narrowed(shape)) : Array(DType::kBool, {}, 1);
  const Array bias = biased ? draw.bias(bias_type, draw.narrowed(shape)) : Array(bias_type, {});
  const float scale = draw.among({1.0F, 0.3F, -2.0F});

  Arguments arguments;
  const Dropping dropping(draw, arguments, draw.one_in(2));
  arguments.input("scores", scores);
  if (masked) arguments.input("mask", mask);
  if (biased) arguments.input("bias", bias);
  arguments.set("scale", scale);
  arguments.set("axis", draw.one_in(2) ? axis : axis - 3);

  Sums output(dtype, shape);
  Sums grad_scores(dtype, shape);
  Sums grad_bias(DType::kFloat32, bias.shape);
  const Dims in_mask = mask.spread_over(shape);
  const Dims in_bias = bias.spread_over(shape);
  const int64_t length = shape[axis];
  const int64_t step = element_count({shape.begin() + axis + 1, shape.end()});
  for (int64_t row = 0; row * length < scores.size() && length > 0; ++row) {
    const int64_t first = row / step * step * length + row % step;
    std::vector<double> logits(length, -INFINITY);
    for (int64_t j = 0, i = first; j < length; ++j, i += step) {
      if (mask.values[in_mask[i]] != 0) logits[j] = scores.values[i] * scale + bias.values[in_bias[i]];
    }
    const std::vector<double> weights = softmax(logits);
    Sums grad_weights(dtype, {length});
    for (int64_t j = 0, i = first; j < length; ++j, i += step) {
      const double factor = dropping.factor(i);
      output.add(i, weights[j] * factor);
      grad_weights.add(j, grad.values[i] * factor);
    }
    const Sums grad_logits = softmax_gradient(weights, grad_weights);
    for (int64_t j = 0, i = first; j < length; ++j, i += step) {
      grad_scores.add(i, grad_logits.values[j] * scale, grad_logits.magnitudes[j] * scale);
      grad_bias.add(in_bias[i], grad_logits.values[j], grad_logits.magnitudes[j]);
    }
  }
  check("SoftmaxDropout", arguments, {output}, draw);
  arguments.input("grad", grad);
  check("SoftmaxDropoutGrad", arguments, {grad_scores, grad_bias}, draw, biased ? draw.between(1, 0b11) : 1);
}

}  // namespace ortops::tests
