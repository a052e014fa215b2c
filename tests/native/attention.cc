#include <algorithm>

#include "families.h"
#include "formulas.h"

namespace ortops::tests {
namespace {

// Every tensor with heads is [B, H, S, D] here.
struct Problem {
  Arguments arguments;
  Array query, key, value, grad, mask, bias, slopes, sinks;
  Dims query_edges, key_edges;  // of the packed sequences, or of the one sequence
  Array key_tokens;             // of a padded batch, if not all of its keys exist
  double scale = 1;
  double softcap = 0;
  int64_t left = INT32_MAX;
  int64_t right = INT32_MAX;
  bool bottom_right = false;
  bool mean_of_hidden_rows = false;
};

struct Solution {
  Sums output, grad_query, grad_key, grad_value, grad_bias, grad_sinks;
};

struct Row {
  int64_t batch, head, query;
  int64_t first_key, keys;
  int64_t position;  // among its keys
  int64_t first_probability;
};

Dims draw_edges(Draw& draw, int64_t sequences, int64_t tokens) {
  Dims edges = {0, tokens};
  while (std::ssize(edges) <= sequences) edges.push_back(draw.between(0, tokens));
  std::ranges::sort(edges);
  return edges;
}

void draw_tensors(Draw& draw, Problem& p, bool may_be_packed) {
  // Queries, keys, width, batch, key heads, and query heads for each key head.
  const Dims sizes = draw.one_in(4) ? draw.sizes({5, 4100, 70, 2, 2, 4}) : draw.sizes({520, 520, 140, 3, 3, 3});
  const bool packed = may_be_packed && draw.one_in(5);
  const int64_t batch = packed ? 1 : sizes[3];
  const int64_t heads = sizes[4] * sizes[5];
  const int64_t value_width = draw.one_in(3) ? draw.between(0, 2 * sizes[2] + 1) : sizes[2];
  const DType dtype = draw.float_type();
  p.query = draw.uniform(dtype, {batch, heads, sizes[0], sizes[2]});
  p.key = draw.uniform(dtype, {batch, sizes[4], sizes[1], sizes[2]});
  p.value = draw.uniform(dtype, {batch, sizes[4], sizes[1], value_width});
  p.grad = draw.uniform(dtype, {batch, heads, sizes[0], value_width});

  const int64_t sequences = packed ? draw.between(1, 5) : 1;
  p.query_edges = draw_edges(draw, sequences, sizes[0]);
  p.key_edges = draw_edges(draw, sequences, sizes[1]);
  if (packed) {
    const DType integer = draw.integer_type();
    p.arguments.input("cu_seqlens_q", integers(integer, p.query_edges));
    p.arguments.input("cu_seqlens_k", integers(integer, p.key_edges));
  } else {
    const Dims scores = {batch, heads, sizes[0], sizes[1]};
    const DType bias_type = draw.float32_or(dtype);
    if (draw.one_in(3)) p.mask = draw.mask(draw.narrowed(scores));
    if (draw.one_in(3)) p.bias = draw.bias(bias_type, draw.narrowed(scores));
    p.mean_of_hidden_rows = draw.one_in(6);
  }
  const DType extra_type = draw.float32_or(dtype);
  // Slopes that add at most 16 to a score.
  const double steepest = 16 / static_cast<double>(sizes[0] + sizes[1] + 1);
  if (draw.one_in(4)) p.slopes = draw.uniform(extra_type, draw.narrowed({batch, heads}), 0, steepest);
  if (!p.mean_of_hidden_rows && draw.one_in(4)) p.sinks = draw.uniform(extra_type, {heads});
  p.arguments.input("mask", p.mask);
  p.arguments.input("bias", p.bias);
  p.arguments.input("alibi_slopes", p.slopes);
  p.arguments.input("sinks", p.sinks);
}

void draw_options(Draw& draw, Problem& p) {
  p.scale = static_cast<float>(1 / std::sqrt(std::max<int64_t>(p.query.shape[3], 1)));
  if (draw.one_in(3)) {
    p.scale = static_cast<float>(p.scale * draw.among({-1.0, 0.3, 4.0}));
    p.arguments.set("default_scale", 0);
    p.arguments.set("scale", static_cast<float>(p.scale));
  }
  if (draw.one_in(4)) p.softcap = draw.among({1.5, 30.0});
  p.arguments.set("softcap", static_cast<float>(p.softcap));
  if (draw.one_in(4)) p.arguments.set("window_left", p.left = draw.between(-2, 140));
  if (draw.one_in(4)) p.arguments.set("window_right", p.right = draw.between(-2, 140));
  if (draw.one_in(3)) {
    p.arguments.set("causal", 1);
    p.right = std::min<int64_t>(p.right, 0);
  }
  p.bottom_right = draw.one_in(2);
  p.arguments.set("bottom_right", int64_t{p.bottom_right});
}

void solve_row(const Problem& p, const Dropping& dropping, const Row& row, Solution& out) {
  const auto [b, h, i, first_key, keys, position, first_probability] = row;
  const int64_t key_head = h / (p.query.shape[1] / p.key.shape[1]);
  const int64_t width = p.query.shape[3];
  const int64_t value_width = p.value.shape[3];
  const int64_t q = p.query.index({b, h, i, 0});
  const int64_t k = p.key.index({b, key_head, first_key, 0});
  const int64_t v = p.value.index({b, key_head, first_key, 0});
  const int64_t o = p.grad.index({b, h, i, 0});

  std::vector<double> logits(keys + 1, -INFINITY);  // the last is the sink
  std::vector<double> derivatives(keys);            // of a logit, by its dot product
  if (p.sinks.present()) logits[keys] = p.sinks.at({h});
  std::vector<double> existing(keys + 1, -INFINITY);
  for (int64_t j = 0; j < keys; ++j) {
    if (p.key_tokens.present() && p.key_tokens.at({b, j}) == 0) continue;
    existing[j] = 0;
    if (j < position - p.left || j > position + p.right || (p.mask.present() && p.mask.at({b, h, i, j}) == 0)) continue;
    double score = 0;
    for (int64_t d = 0; d < width; ++d) score += p.query.values[q + d] * p.key.values[k + j * width + d];
    logits[j] = p.softcap == 0 ? score * p.scale : p.softcap * std::tanh(score * p.scale / p.softcap);
    derivatives[j] = p.softcap == 0 ? p.scale : p.scale * (1 - std::pow(logits[j] / p.softcap, 2));
    if (p.bias.present()) logits[j] += p.bias.at({b, h, i, j});
    if (p.slopes.present()) logits[j] -= p.slopes.at({b, h}) * static_cast<double>(std::abs(position - j));
  }
  std::vector<double> weights = softmax(logits);
  if (p.mean_of_hidden_rows && std::ranges::max(weights) == 0) weights = softmax(existing);

  Sums grad_weights(DType::kFloat32, {keys + 1});
  for (int64_t j = 0; j < keys; ++j) {
    const double factor = weights[j] == 0 ? 0 : dropping.factor(first_probability + j);
    for (int64_t d = 0; factor != 0 && d < value_width; ++d) {
      const int64_t at = v + j * value_width + d;
      out.output.add(o + d, weights[j] * factor * p.value.values[at]);
      out.grad_value.add(at, weights[j] * factor * p.grad.values[o + d]);
      grad_weights.add(j, factor * p.grad.values[o + d] * p.value.values[at]);
    }
  }

  const Sums grad_logits = softmax_gradient(weights, grad_weights);
  if (p.sinks.present()) out.grad_sinks.add(h, grad_logits.values[keys], grad_logits.magnitudes[keys]);
  for (int64_t j = 0; j < keys; ++j) {
    if (weights[j] == 0) continue;
    if (p.bias.present())
      out.grad_bias.add(p.bias.index({b, h, i, j}), grad_logits.values[j], grad_logits.magnitudes[j]);
    const double grad = grad_logits.values[j] * derivatives[j];
    const double magnitude = grad_logits.magnitudes[j] * p.scale;
    for (int64_t d = 0; d < width; ++d) {
      const int64_t at = k + j * width + d;
      out.grad_query.add(q + d, grad * p.key.values[at], magnitude * p.key.values[at]);
      out.grad_key.add(at, grad * p.query.values[q + d], magnitude * p.query.values[q + d]);
    }
  }
}

Solution solve(const Problem& p, const Dropping& dropping) {
  const DType dtype = p.query.dtype;
  Solution out{{dtype, p.grad.shape},  {dtype, p.query.shape},          {dtype, p.key.shape},
               {dtype, p.value.shape}, {DType::kFloat32, p.bias.shape}, {DType::kFloat32, p.sinks.shape}};
  int64_t probabilities = 0;
  for (int64_t b = 0; b < p.query.shape[0]; ++b) {
    for (size_t s = 0; s + 1 < p.query_edges.size(); ++s) {
      const int64_t queries = p.query_edges[s + 1] - p.query_edges[s];
      const int64_t keys = p.key_edges[s + 1] - p.key_edges[s];
      for (int64_t h = 0; h < p.query.shape[1]; ++h) {
        for (int64_t i = 0; i < queries; ++i, probabilities += keys) {
          const int64_t position = p.bottom_right ? i + keys - queries : i;
          solve_row(p, dropping, {b, h, p.query_edges[s] + i, p.key_edges[s], keys, position, probabilities}, out);
        }
      }
    }
  }
  return out;
}

// Gives the operator a tensor with its axes in some order, which it returns, and the attribute that undoes this.
Dims pass_heads(Draw& draw, Arguments& arguments, const std::string& name, const Array& heads) {
  const Dims order = draw.one_in(4) ? draw.permutation(4) : draw.among<Dims>({{0, 1, 2, 3}, {0, 2, 1, 3}});
  Dims perm(4);
  for (int64_t axis = 0; axis < 4; ++axis) perm[order[axis]] = axis;
  arguments.input(name, heads.transposed(order));
  arguments.set(name + "_perm", perm);
  return order;
}

// Padded on the right, on the left or anywhere.
Array draw_tokens(Draw& draw, int64_t batch, int64_t length) {
  if (draw.one_in(3)) return draw.mask({batch, length});
  Array tokens(DType::kBool, {batch, length});
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t count = draw.one_in(3) ? length : draw.between(0, length);
    std::fill_n(tokens.values.begin() + b * length + (draw.one_in(2) ? 0 : length - count), count, 1);
  }
  return tokens;
}

Array packed_heads(const Array& heads, const Array& tokens) {
  const Dims swap = {0, 2, 1, 3};
  return packed(heads.transposed(swap), tokens).transposed(swap);
}

// Asks for 16-bit factors, and returns by how much that widens the bound.
double draw_precision(Draw& draw, Problem& p) {
  p.arguments.set("precision", int64_t{draw.among({3, 16})});
  p.arguments.on_every_tile_set = true;
  // With factors that bfloat16 holds, only the weights are rounded.
  for (Array* array : {&p.query, &p.key, &p.value}) {
    array->values = draw.uniform(DType::kBfloat16, array->shape).values;
    for (double& value : array->values) value = std::abs(value) < 0x1p-14 ? 0 : value;  // float16 holds the rest
  }
  return 0x1p9;
}

}  // namespace

void test_attention(Draw& draw) {
  Problem p;
  draw_tensors(draw, p, true);
  draw_options(draw, p);
  const Dropping dropping(draw, p.arguments, !p.mean_of_hidden_rows && draw.one_in(3));
  const Solution solution = solve(p, dropping);

  const Dims query_order = pass_heads(draw, p.arguments, "query", p.query);
  const Dims key_order = pass_heads(draw, p.arguments, "key", p.key);
  const Dims value_order = pass_heads(draw, p.arguments, "value", p.value);
  const Dims output_order = draw.one_in(4) ? draw.permutation(4) : query_order;
  p.arguments.set("output_perm", output_order);

  const Sums output = solution.output.transposed(output_order);
  Sums unrounded = output;
  unrounded.dtype = DType::kFloat32;
  // The rows' statistics have no one right value: the backward pass checks them, by using them.
  const std::vector<Sums> expected = {output, {}, {}, unrounded};
  if (p.mean_of_hidden_rows || draw.one_in(2)) {
    Arguments inference = p.arguments;
    inference.set("mean_of_hidden_rows", int64_t{p.mean_of_hidden_rows});
    check("Attention", inference, expected, draw);
    if (p.mean_of_hidden_rows) return;
  }
  const std::vector<Array> saved = check("Attention", p.arguments, expected, draw, 0b1111);

  p.arguments.input("grad", p.grad.transposed(output_order));
  p.arguments.input("row_max", saved[1]);
  p.arguments.input("row_sum", saved[2]);
  p.arguments.input("output", saved[3]);
  const int64_t possible = 0b111 | (p.bias.present() ? 0b1000 : 0) | (p.sinks.present() ? 0b10000 : 0);
  const int64_t wanted = draw.one_in(2) ? possible : possible & draw.between(1, 0b11111);
  check("AttentionGrad", p.arguments,
        {solution.grad_query.transposed(query_order), solution.grad_key.transposed(key_order),
         solution.grad_value.transposed(value_order), solution.grad_bias, solution.grad_sinks},
        draw, wanted);
}

void test_rounded_attention(Draw& draw) {
  Problem p;
  draw_tensors(draw, p, true);
  draw_options(draw, p);
  const double coarseness = draw_precision(draw, p);
  Sums output = solve(p, Dropping(draw, p.arguments, !p.mean_of_hidden_rows && draw.one_in(10))).output;
  for (double& magnitude : output.magnitudes) magnitude *= coarseness;

  const Dims order = pass_heads(draw, p.arguments, "query", p.query);
  pass_heads(draw, p.arguments, "key", p.key);
  pass_heads(draw, p.arguments, "value", p.value);
  p.arguments.set("output_perm", order);
  p.arguments.set("mean_of_hidden_rows", int64_t{p.mean_of_hidden_rows});
  check("Attention", p.arguments, {output.transposed(order), {}, {}, {}}, draw);
}

void test_unpadded_attention(Draw& draw) {
  Problem p;
  draw_tensors(draw, p, false);
  draw_options(draw, p);
  const double coarseness = draw.one_in(2) ? draw_precision(draw, p) : 1;
  const int64_t batch = p.query.shape[0];
  const Array query_tokens = draw_tokens(draw, batch, p.query.shape[2]);
  const bool is_self = p.query.shape[2] == p.key.shape[2] && draw.one_in(2);
  p.key_tokens = is_self ? query_tokens : draw_tokens(draw, batch, p.key.shape[2]);
  Arguments unused;
  Sums output = solve(p, Dropping(draw, unused, false)).output;
  static_cast<Array&>(output) = packed_heads(output, query_tokens);
  for (double& magnitude : output.magnitudes) magnitude *= coarseness;

  const Dims order = pass_heads(draw, p.arguments, "query", packed_heads(p.query, query_tokens));
  pass_heads(draw, p.arguments, "key", packed_heads(p.key, p.key_tokens));
  pass_heads(draw, p.arguments, "value", packed_heads(p.value, p.key_tokens));
  p.arguments.input("query_tokens", query_tokens);
  p.arguments.input("key_tokens", p.key_tokens);
  p.arguments.set("output_perm", order);
  p.arguments.set("mean_of_hidden_rows", int64_t{p.mean_of_hidden_rows});
  check("UnpaddedAttention", p.arguments, {output.transposed(order)}, draw);
}

}  // namespace ortops::tests
