#include <algorithm>
#include <array>

#include "families.h"
#include "formulas.h"

namespace ortops::tests {
namespace {

struct Level {
  int64_t height, width, start;
};

struct Problem {
  Arguments arguments;
  Array value, locations, weights, grad;
  Array location_scale, location_origin;
  std::vector<Level> level_of_point;
  bool discrete = false;
  bool softmax_weights = false;
};

struct Solution {
  Sums output, grad_value, grad_locations, grad_weights;
};

// Multiples of `step`, so that float32 and double agree on the pixel in which each point falls.
Array draw_steps(Draw& draw, DType dtype, const Dims& shape, double step, int64_t lowest, int64_t highest) {
  Array array(dtype, shape);
  for (double& value : array.values) value = step * static_cast<double>(draw.between(lowest, highest));
  return array;
}

// Returns the number of pixels.
int64_t draw_levels(Draw& draw, int64_t points, Problem& p) {
  const bool end_to_end = draw.one_in(2);
  const int64_t longest = draw.among({3, 9, 24});
  std::vector<Level> levels(draw.between(1, 4));
  Dims sides, starts, chosen;
  int64_t pixels = 0;
  for (Level& level : levels) {
    if (!end_to_end) pixels += draw.between(0, 2);
    level = {draw.one_in(20) ? 0 : draw.between(1, longest), draw.between(1, longest), pixels};
    pixels += level.height * level.width;
    sides = joined(sides, {level.height, level.width});
    starts.push_back(level.start);
  }
  for (int64_t n = 0; n < points; ++n) chosen.push_back(draw.between(0, std::ssize(levels) - 1));
  if (!draw.one_in(4)) std::ranges::sort(chosen);
  for (const int64_t level : chosen) p.level_of_point.push_back(levels[level]);

  const DType integer = draw.integer_type();
  Array shapes = integers(integer, sides);
  shapes.shape = {std::ssize(levels), 2};
  p.arguments.input("spatial_shapes", shapes);
  p.arguments.input("level_of_point", integers(integer, chosen));
  if (!end_to_end) p.arguments.input("level_start_index", integers(integer, starts));
  return pixels;
}

Problem draw_problem(Draw& draw) {
  const Dims sizes = draw.sizes({2, 520, 3, 140, 140});
  const auto [batch, queries, heads, points, channels] = std::array{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
  const DType dtype = draw.float_type();
  const DType location_type = draw.float32_or(dtype);
  Problem p{.discrete = draw.one_in(4)};
  p.value = draw.uniform(dtype, {batch, draw_levels(draw, points, p), heads, channels});
  p.locations = draw_steps(draw, location_type, {batch, queries, heads, points, 2}, 1.0 / 128, -32, 160);
  if (draw.one_in(3)) {
    for (double& location : p.locations.values) {
      if (draw.one_in(20)) location = draw.among<double>({NAN, INFINITY, -INFINITY, 32768, -32768});
    }
  }
  p.weights = draw.uniform(draw.float32_or(dtype), {batch, queries, heads, points});
  p.grad = draw.uniform(dtype, {batch, queries, heads * channels});
  if (draw.one_in(3)) {
    const Dims& shape = p.locations.shape;
    if (!draw.one_in(3)) p.location_scale = draw_steps(draw, location_type, draw.narrowed(shape), 0.25, 1, 4);
    if (!draw.one_in(3)) p.location_origin = draw_steps(draw, location_type, draw.narrowed(shape), 0.0625, -2, 4);
    p.softmax_weights = draw.one_in(2);
  }
  p.arguments.input("value", p.value);
  p.arguments.input("sampling_locations", p.locations);
  p.arguments.input("attention_weights", p.weights);
  p.arguments.set("discrete", int64_t{p.discrete});
  return p;
}

// A pixel that a point reads, and the derivatives of its share by the point's location.
struct Corner {
  double x, y;
  double share, by_x, by_y;
};

std::vector<Corner> corners_of(double x, double y, const Level& level, bool discrete) {
  const auto width = static_cast<double>(level.width);
  const auto height = static_cast<double>(level.height);
  if (!std::isfinite(x) || !std::isfinite(y) || level.height == 0) return {};
  if (discrete) {
    return {{std::trunc(std::clamp(x * width + 0.5, 0.0, width - 1)),
             std::trunc(std::clamp(y * height + 0.5, 0.0, height - 1)), 1, 0, 0}};
  }
  x = x * width - 0.5;
  y = y * height - 0.5;
  std::vector<Corner> corners;
  for (const double row : {std::floor(y), std::floor(y) + 1}) {
    for (const double column : {std::floor(x), std::floor(x) + 1}) {
      if (x <= -1 || y <= -1 || column < 0 || row < 0 || column >= width || row >= height) continue;
      const double across = 1 - std::abs(x - column);
      const double down = 1 - std::abs(y - row);
      corners.push_back(
          {column, row, across * down, (column > x ? width : -width) * down, (row > y ? height : -height) * across});
    }
  }
  return corners;
}

void solve_row(const Problem& p, int64_t b, int64_t q, int64_t h, Solution& out) {
  const int64_t points = p.weights.shape[3];
  const int64_t channels = p.value.shape[3];
  const int64_t first = p.weights.index({b, q, h, 0});
  const int64_t o = p.grad.index({b, q, h * channels});
  std::vector<double> weights(p.weights.values.begin() + first, p.weights.values.begin() + first + points);
  if (p.softmax_weights) weights = softmax(weights);
  for (int64_t n = 0; n < points; ++n) {
    const auto location = [&](int64_t axis) {
      const double scale = p.location_scale.present() ? p.location_scale.at({b, q, h, n, axis}) : 1;
      const double origin = p.location_origin.present() ? p.location_origin.at({b, q, h, n, axis}) : 0;
      return p.locations.at({b, q, h, n, axis}) * scale + origin;
    };
    const Level& level = p.level_of_point[n];
    for (const Corner& corner : corners_of(location(0), location(1), level, p.discrete)) {
      const int64_t pixel = level.start + std::lround(corner.y) * level.width + std::lround(corner.x);
      const int64_t v = p.value.index({b, pixel, h, 0});
      double dot = 0;
      double magnitude = 0;
      for (int64_t c = 0; c < channels; ++c) {
        out.output.add(o + c, weights[n] * corner.share * p.value.values[v + c]);
        out.grad_value.add(v + c, weights[n] * corner.share * p.grad.values[o + c]);
        dot += p.grad.values[o + c] * p.value.values[v + c];
        magnitude += std::abs(p.grad.values[o + c] * p.value.values[v + c]);
      }
      out.grad_weights.add(first + n, corner.share * dot, corner.share * magnitude);
      out.grad_locations.add(2 * (first + n), weights[n] * corner.by_x * dot, weights[n] * corner.by_x * magnitude);
      out.grad_locations.add(2 * (first + n) + 1, weights[n] * corner.by_y * dot, weights[n] * corner.by_y * magnitude);
    }
  }
}

}  // namespace

void test_deformable_attention(Draw& draw) {
  Problem p = draw_problem(draw);
  Solution out{{p.value.dtype, p.grad.shape},
               {p.value.dtype, p.value.shape},
               {DType::kFloat32, p.locations.shape},
               {DType::kFloat32, p.weights.shape}};
  for (int64_t b = 0; b < p.weights.shape[0]; ++b) {
    for (int64_t q = 0; q < p.weights.shape[1]; ++q) {
      for (int64_t h = 0; h < p.weights.shape[2]; ++h) solve_row(p, b, q, h, out);
    }
  }

  Arguments forward = p.arguments;
  forward.input("location_scale", p.location_scale);
  forward.input("location_origin", p.location_origin);
  forward.set("softmax_weights", int64_t{p.softmax_weights});
  check("DeformableAttention", forward, {out.output}, draw);
  // These three are for inference only.
  if (p.location_scale.present() || p.location_origin.present() || p.softmax_weights) return;

  p.arguments.input("grad", p.grad);
  const int64_t wanted = draw.one_in(2) ? 0b111 : draw.between(1, 0b110);
  check("DeformableAttentionGrad", p.arguments, {out.grad_value, out.grad_locations, out.grad_weights}, draw, wanted);
}

}  // namespace ortops::tests
