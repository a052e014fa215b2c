#include "families.h"
#include "formulas.h"

namespace ortops::tests {
namespace {

Array draw_numbers(Draw& draw, const Dims& shape) {
  const DType dtype = draw.among({draw.float_type(), draw.integer_type(), DType::kBool});
  if (dtype == DType::kBool) return draw.mask(shape);
  return draw.uniform(dtype, shape, -1000, 1000);
}

// The check allows a fraction of the largest magnitude, and a copy has no error at all.
Sums exactly(const Array& array) {
  Sums sums(array.dtype, array.shape);
  sums.values = array.values;
  return sums;
}

void test_token_mask(Draw& draw, const Array& real) {
  const int64_t length = real.shape[1];
  const bool keep_real = !draw.one_in(4);
  const int64_t keep_first = draw.among<int64_t>({0, 0, 1, length + 1});
  const int64_t keep_last = draw.among<int64_t>({0, 0, 2, length});
  Array mask = real;
  mask.dtype = draw.among({draw.float_type(), draw.integer_type(), DType::kBool});
  Array tokens = real;
  for (int64_t i = 0; i < real.size(); ++i) {
    const bool kept = (keep_real && real.values[i] != 0) || i % length < keep_first || i % length >= length - keep_last;
    tokens.values[i] = kept ? 1 : 0;
  }
  Arguments arguments;
  arguments.input("mask", mask);
  arguments.set("keep_real", int64_t{keep_real});
  arguments.set("keep_first", keep_first);
  arguments.set("keep_last", keep_last);
  check("TokenMask", arguments, {exactly(tokens)}, draw);
}

void test_unpad(Draw& draw, const Array& tokens, const Dims& row) {
  const int64_t shared = draw.among({0, 0, 1, 2, 3});
  const Array input = draw_numbers(
      draw, joined({(shared & 1) != 0 ? 1 : tokens.shape[0], (shared & 2) != 0 ? 1 : tokens.shape[1]}, row));
  Array padded(input.dtype, joined(tokens.shape, row));
  const Dims sources = input.spread_over(padded.shape);
  for (int64_t i = 0; i < padded.size(); ++i) padded.values[i] = input.values[sources[i]];
  Arguments arguments;
  arguments.input("input", input);
  arguments.input("tokens", tokens);
  arguments.set("shared", shared);
  check("Unpad", arguments, {exactly(packed(padded, tokens))}, draw);
}

void test_repad(Draw& draw, const Array& tokens, const Dims& row) {
  Array padded = draw_numbers(draw, joined(tokens.shape, row));
  const Array mask = draw.one_in(2) ? draw.mask(draw.narrowed(tokens.shape)) : Array();
  Arguments arguments;
  arguments.input("input", packed(padded, tokens));
  arguments.input("tokens", tokens);
  arguments.input("mask", mask);
  for (int64_t i = 0; i < padded.size(); ++i) {
    const int64_t place = i / element_count(row);
    const bool hidden = mask.present() && mask.at({place / tokens.shape[1], place % tokens.shape[1]}) == 0;
    if (hidden || tokens.values[place] == 0) padded.values[i] = 0;
  }
  check("Repad", arguments, {exactly(padded)}, draw);
}

void test_token_sum(Draw& draw, const Array& tokens, const Dims& row) {
  const Array padded = draw.uniform(draw.float_type(), joined(tokens.shape, row));
  const int64_t width = element_count(row);
  Sums sums(padded.dtype, joined({tokens.shape[0]}, row));
  for (int64_t i = 0; i < padded.size(); ++i) {
    if (tokens.values[i / width] != 0) sums.add(i / width / tokens.shape[1] * width + i % width, padded.values[i]);
  }
  Arguments arguments;
  arguments.input("input", packed(padded, tokens));
  arguments.input("tokens", tokens);
  check("TokenSum", arguments, {sums}, draw);
}

}  // namespace

void test_unpadding(Draw& draw) {
  const Dims sizes = draw.sizes({40, 2100, 5, 300});
  const Array tokens = draw.mask({sizes[0], sizes[1]});
  const Dims row(sizes.begin() + draw.between(2, 4), sizes.end());
  test_token_mask(draw, draw.mask({sizes[0] * sizes[2], sizes[1] * sizes[3]}));
  test_unpad(draw, tokens, row);
  test_repad(draw, tokens, row);
  test_token_sum(draw, tokens, row);
}

}  // namespace ortops::tests
