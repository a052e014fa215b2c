// Inputs are drawn so that no precision has to round them, which lets all three meet float32's tolerance.
#include <algorithm>
#include <array>
#include <bit>
#include <numbers>
#include <numeric>

#include "check.h"
#include "families.h"

namespace ortops::tests {
namespace {

constexpr int64_t kBlockOfRotation = 64;
constexpr int64_t kDepthsPerScale = 384;

// Entry (channel, rotated) of the rotation.
double rotation(int64_t channel, int64_t rotated) {
  const auto bits = static_cast<unsigned>(channel & (rotated ^ (channel >> 3)) & 63);
  return std::popcount(bits) % 2 == 0 ? 0.125 : -0.125;
}

// The first `count` channels of a row whose rotated form is given.
void unrotate(const double* rotated, int64_t count, double* row) {
  for (int64_t i = 0; i < count; ++i) {
    row[i] = 0;
    const double* block = rotated + i / kBlockOfRotation * kBlockOfRotation;
    for (int64_t j = 0; j < kBlockOfRotation; ++j) row[i] += rotation(i % kBlockOfRotation, j) * block[j];
  }
}

// Now and then all of one sign and as large as can be, where a 16-bit sum would saturate.
std::vector<double> draw_bytes(Draw& draw, int64_t count, bool may_be_flat) {
  std::vector<double> bytes(count, draw.one_in(2) ? 127 : -127);
  if (may_be_flat && draw.one_in(8)) return bytes;
  for (double& byte : bytes) byte = static_cast<double>(draw.between(-127, 127));
  return bytes;
}

// Tiles round a segment in 127 steps up to its largest magnitude, which is the first here. Some instead round each
// quad in 124 steps up to its larger side, the sum of its positive or its negative values. These bytes suit both.
std::vector<double> draw_exact_bytes(Draw& draw, int64_t count) {
  std::vector<double> bytes(count, draw.one_in(2) ? 127 : -127);
  if (draw.one_in(8)) return bytes;
  for (int64_t quad = 0; quad < count / 4; ++quad) {
    std::array<int64_t, 4> values{127};
    if (quad > 0) {
      const int64_t side = draw.among({31, 62, 124});
      const int64_t scale = (side == 124 && draw.one_in(2) ? 2 : 1) * draw.among({-1, 1});
      const int64_t most = std::min(side, 127 / std::abs(scale));
      values[0] = draw.between(side - most, most);
      values[1] = side - values[0];
      values[2] = -draw.between(0, most);
      values[3] = -draw.between(0, std::min(most, side + values[2]));
      if (draw.one_in(4)) values = {values[0] / 2, values[1] / 2, (values[0] + 1) / 2, (values[1] + 1) / 2};
      std::rotate(values.begin(), values.begin() + draw.between(0, 3), values.end());
      for (int64_t& value : values) value *= scale;
    }
    for (int64_t i = 0; i < 4; ++i)
      bytes[quad / 2 * 8 + quad % 2 * 2 + i / 2 * 4 + i % 2] = static_cast<double>(values[i]);
  }
  return bytes;
}

Array exact_rows(Draw& draw, DType precision, int64_t rows, int64_t depth) {
  Array input = draw.uniform(precision == DType::kFloat32 ? precision : DType::kBfloat16, {rows, depth});
  input.dtype = DType::kFloat32;
  for (int64_t row = 0; precision == DType::kInt8 && row < rows; ++row) {
    for (int64_t first = 0; first < depth; first += kDepthsPerScale) {
      const int64_t count = std::min(kDepthsPerScale, depth - first);
      const int64_t whole = count / kBlockOfRotation * kBlockOfRotation;
      double* values = &input.values[row * depth + first];
      unrotate(draw_exact_bytes(draw, whole).data(), whole, values);
      // A lone channel rotates to one magnitude throughout.
      std::fill(values + whole, values + count, 0);
      if (whole < count) values[draw.between(whole, count - 1)] = 8 * static_cast<double>(draw.between(-127, 127));
      const double scale = draw.among({0x1p-6, 0x1p-7, 0.0});
      std::for_each(values, values + count, [&](double& value) { value *= scale; });
    }
  }
  return input;
}

// A float32 input that is absent half of the time, and then reads as `neutral`.
Array optional(Draw& draw, Arguments& arguments, const std::string& name, const Dims& shape, double neutral) {
  if (draw.one_in(2)) return {DType::kFloat32, {}, neutral};
  const Array array = draw.uniform(DType::kFloat32, shape);
  arguments.input(name, array);
  return array;
}

// Gives the node a stored weight and its scale. Returns what they stand for, as [width, depth].
Array draw_weight(Draw& draw, Arguments& arguments, const std::string& name, const std::string& scale_name,
                  DType precision, int64_t depth, int64_t width, int64_t panel = 16) {
  const int64_t group = 4 / size_of(precision);
  const int64_t padded = round_up(depth, 16 * group);
  const double size = (precision == DType::kInt8 ? 0.02 : 1) / std::sqrt(depth);
  const Array scale = draw.uniform(DType::kFloat32, {width}, size / 2, size);
  Array stored(precision, {ceil_div(width, panel), padded / group, panel, group});
  Array weight(DType::kFloat32, {width, depth});
  const bool may_be_flat = name != "down_weight";  // whose input is rounded, and a flat column would line the errors up
  for (int64_t n = 0; n < width; ++n) {
    const auto column =
        precision == DType::kInt8 ? draw_bytes(draw, padded, may_be_flat) : draw.uniform(precision, {depth}).values;
    for (int64_t k = 0; k < std::ssize(column); ++k)
      stored.values[stored.index({n / panel, k / group, n % panel, k % group})] = column[k];
    double* values = &weight.values[n * depth];
    std::copy_n(column.begin(), depth, values);
    if (precision == DType::kInt8) unrotate(column.data(), depth, values);
    std::for_each(values, values + depth, [&](double& value) { value *= scale.values[n]; });
  }
  arguments.input(name, stored);
  arguments.input(scale_name, scale);
  return weight;
}

Sums project(Draw& draw, Arguments& arguments, const std::string& prefix, DType precision, const Array& input,
             int64_t width) {
  const int64_t rows = input.shape[0];
  const int64_t depth = input.shape[1];
  const Array weight = draw_weight(draw, arguments, prefix + "weight", prefix + "scale", precision, depth, width);
  const Array bias = optional(draw, arguments, prefix + "bias", {width}, 0);
  Sums sums(DType::kFloat32, {rows, width});
  for (int64_t i = 0; i < rows * width; ++i) {
    const double* row = &input.values[i / width * depth];
    const double* column = &weight.values[i % width * depth];
    double sum = bias.at({i % width});
    double magnitude = std::abs(sum);
    for (int64_t k = 0; k < depth; ++k) {
      sum += row[k] * column[k];
      magnitude += std::abs(row[k] * column[k]);
    }
    sums.add(i, sum, magnitude);
  }
  return sums;
}

void activate(Draw& draw, Arguments& arguments, DType precision, Sums& sums) {
  const int64_t kind = draw.between(0, 6);
  arguments.set("activation", kind);
  for (double& x : sums.values) {
    const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
    if (kind == 1) x = std::max(x, 0.0);
    if (kind == 2) x *= std::erfc(-x / std::numbers::sqrt2) / 2;
    if (kind == 3) x *= (1 + std::tanh(inner)) / 2;
    if (kind == 4 || kind == 5) x /= 1 + std::exp(-x * (kind == 4 ? 1 : 1.702));
    if (kind == 6) x = std::tanh(x);
  }
  // The GELU of the lower precisions is within 6e-5.
  for (double& magnitude : sums.magnitudes) magnitude += kind == 2 && precision != DType::kFloat32 ? 8 : 0.1;
}

void add_residual(Draw& draw, Arguments& arguments, Sums& sums) {
  const Array residual = optional(draw, arguments, "residual", draw.narrowed(sums.shape), 0);
  const Dims places = residual.spread_over(sums.shape);
  for (int64_t i = 0; i < sums.size(); ++i) sums.add(i, residual.values[places[i]]);
}

Sums as_sums(const Array& array) {
  Sums sums(array.dtype, array.shape);
  for (int64_t i = 0; i < array.size(); ++i) sums.add(i, array.values[i]);
  return sums;
}

Sums normalized(Draw& draw, Arguments& arguments, Sums sums) {
  constexpr float kEpsilon = 0.25F;
  const int64_t kind = draw.between(1, 2);
  const int64_t width = sums.shape.back();
  arguments.set("norm", kind);
  arguments.set("epsilon", kEpsilon);
  const Array gain = optional(draw, arguments, "gain", {width}, 1);
  const Array shift = optional(draw, arguments, "shift", {width}, 0);
  for (int64_t first = 0; first < sums.size(); first += width) {
    double* row = &sums.values[first];
    double mean = 0;
    double variance = kEpsilon;
    for (int64_t i = 0; kind == 1 && i < width; ++i) mean += row[i] / static_cast<double>(width);
    for (int64_t i = 0; i < width; ++i) variance += (row[i] - mean) * (row[i] - mean) / static_cast<double>(width);
    for (int64_t i = 0; i < width; ++i) {
      const double factor = gain.at({i}) / std::sqrt(variance);
      row[i] = (row[i] - mean) * factor + shift.at({i});
      sums.magnitudes[first + i] = sums.magnitudes[first + i] * std::abs(factor) + std::abs(row[i]);
    }
  }
  return sums;
}

DType draw_precision(Draw& draw) { return draw.among({DType::kFloat32, DType::kBfloat16, DType::kInt8, DType::kInt8}); }

// Only rows may be absent.
Dims layer_sizes(Draw& draw, const Dims& limits, int64_t weight = 1) {
  Dims sizes = draw.sizes(limits, weight);
  for (size_t i = 1; i < sizes.size(); ++i) sizes[i] = std::max<int64_t>(1, sizes[i]);
  return sizes;
}

}  // namespace

void test_linear(Draw& draw) {
  const Dims sizes = layer_sizes(draw, {200, 900, 500});
  const DType precision = draw_precision(draw);
  Arguments arguments{.on_every_tile_set = true};
  Array input = exact_rows(draw, precision, sizes[0], sizes[1]);
  arguments.input("input", input);
  arguments.set("depth", sizes[1]);
  const bool normalizes_first = precision == DType::kFloat32 && draw.one_in(2);
  if (normalizes_first) input = normalized(draw, arguments, as_sums(input));
  if (draw.one_in(4)) {
    std::vector<Sums> outputs;
    for (const std::string name : {"query", "key", "value"}) {
      const int64_t width = draw.between(1, ceil_div(sizes[2], 2));
      arguments.set(name + "_shape", Dims{1, width});
      outputs.push_back(project(draw, arguments, name + "_", precision, input, width));
      outputs.back().shape = {sizes[0], 1, width};
    }
    check("QueryKeyValue", arguments, outputs, draw, 0b111);
    return;
  }
  arguments.set("shape", Dims{sizes[2]});
  arguments.set("norm_first", normalizes_first ? 1 : 0);
  Sums output = project(draw, arguments, "", precision, input, sizes[2]);
  activate(draw, arguments, precision, output);
  add_residual(draw, arguments, output);
  if (!normalizes_first && draw.one_in(3)) output = normalized(draw, arguments, output);
  check("Linear", arguments, {output}, draw);
}

void test_feed_forward(Draw& draw) {
  const Dims sizes = layer_sizes(draw, {200, 450, 900}, 2);
  const int64_t width = draw.one_in(2) ? sizes[1] : draw.between(1, sizes[1]);
  const DType precision = draw_precision(draw);
  const bool is_gated = draw.one_in(2);
  Arguments arguments{.on_every_tile_set = true};
  const Array input = exact_rows(draw, precision, sizes[0], sizes[1]);
  arguments.input("input", input);
  arguments.set("depth", sizes[1]);
  arguments.set("hidden", sizes[2]);
  arguments.set("width", width);
  Sums middle = project(draw, arguments, is_gated ? "gate_" : "up_", precision, input, sizes[2]);
  activate(draw, arguments, precision, middle);
  if (is_gated) {
    const Sums linear = project(draw, arguments, "up_", precision, input, sizes[2]);
    for (int64_t i = 0; i < middle.size(); ++i) middle.values[i] *= linear.values[i];
  }
  Sums output = project(draw, arguments, "down_", precision, middle, width);
  // Rounding the middle to eight bits adds noise of at most 0.023 times its root mean square, with these weights.
  const double noise = precision == DType::kFloat32 ? 0 : precision == DType::kInt8 ? 0x1p14 : 0x1p10;
  for (int64_t row = 0; row < sizes[0]; ++row) {
    const double* values = &middle.values[row * sizes[2]];
    const double squares = std::inner_product(values, values + sizes[2], values, 0.0);
    for (int64_t i = 0; i < width; ++i)
      output.add(row * width + i, 0, 16 + noise * std::sqrt(squares / static_cast<double>(sizes[2])));
  }
  add_residual(draw, arguments, output);
  if (draw.one_in(3)) output = normalized(draw, arguments, output);
  check(is_gated ? "GatedFeedForward" : "FeedForward", arguments, {output}, draw);
}

void test_norm(Draw& draw) {
  Arguments arguments;
  const Array input = draw.uniform(DType::kFloat32, layer_sizes(draw, {30, 50, 5000}), -1, 3);
  arguments.input("input", input);
  Sums sum = as_sums(input);
  add_residual(draw, arguments, sum);
  const Sums output = normalized(draw, arguments, sum);
  check("Norm", arguments, {output, sum}, draw, draw.between(1, 0b11));
}

void test_rotary(Draw& draw) {
  Dims shape = layer_sizes(draw, {3, 100, 40, 130});
  ++shape[3];
  const int64_t pairs = draw.one_in(2) ? shape[3] / 2 : draw.between(1, shape[3] / 2);
  const bool interleaved = draw.one_in(2);
  const bool half_tables = draw.one_in(2);
  const Dims tables = draw.narrowed({shape[0], shape[1], shape[2], half_tables ? pairs : 2 * pairs}, 1);
  const Array input = draw.uniform(DType::kFloat32, shape);
  const Array cos = draw.uniform(DType::kFloat32, tables);
  const Array sin = draw.uniform(DType::kFloat32, tables);
  Sums output = as_sums(input);
  for (int64_t row = 0; row * shape[3] < input.size(); ++row) {
    const int64_t first = cos.index({row / shape[2] / shape[1], row / shape[2] % shape[1], row % shape[2], 0});
    for (int64_t i = 0; i < 2 * pairs; ++i) {
      const int64_t partner = interleaved ? i ^ 1 : (i + pairs) % (2 * pairs);
      const int64_t pair = interleaved ? i / 2 : i % pairs;
      const int64_t entry = first + (half_tables ? pair : i);
      output.values[row * shape[3] + i] *= cos.values[entry];
      output.add(row * shape[3] + i,
                 input.values[row * shape[3] + partner] * sin.values[entry] * (i < partner ? -1 : 1));
    }
  }
  check("Rotary",
        {{{"input", input}, {"cos", cos}, {"sin", sin}},
         {{"interleaved", interleaved ? 1 : 0}, {"half_tables", half_tables ? 1 : 0}}},
        {output}, draw);
}

void test_embedding(Draw& draw) {
  const Dims sizes = layer_sizes(draw, {300, 400});
  const int64_t count = draw.between(1, 40);
  const DType precision = draw_precision(draw);
  Arguments arguments;
  const Array table = draw_weight(draw, arguments, "table", "scale", precision, sizes[1], count, draw.among({1, 16}));
  Array indices(draw.integer_type(), {sizes[0]});
  Sums output(DType::kFloat32, sizes);
  for (int64_t row = 0; row < sizes[0]; ++row) {
    const int64_t index = draw.between(-count, count - 1);
    indices.values[row] = static_cast<double>(index);
    for (int64_t i = 0; i < sizes[1]; ++i) output.add(row * sizes[1] + i, table.at({(index + count) % count, i}));
  }
  add_residual(draw, arguments, output);
  arguments.input("indices", indices);
  arguments.set("count", count);
  arguments.set("width", sizes[1]);
  check("Embedding", arguments, {output}, draw);
}

}  // namespace ortops::tests
