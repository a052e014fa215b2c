// The shape rules of Attention, UnpaddedAttention and AttentionGrad.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/attention/args.h"
#include "ops/registry.h"

namespace ortops {
namespace {

constexpr int64_t kOpen = int64_t{1} << 62;
constexpr int64_t kLongestAxis = (int64_t{1} << 31) - 1;
constexpr std::string_view kScoreAxes = "[B, H, Sq, Skv]";

const Dims& read_perm(const Call& call, Name name) {
  const Dims& perm = call.integers(name);
  uint32_t axes = 0;
  for (const int64_t axis : perm) axes |= axis >= 0 && axis < 4 ? 1U << axis : 0;
  if (perm.size() != 4 || axes != 0b1111) call.reject(name, "a permutation of [0, 1, 2, 3]", to_string(perm));
  return perm;
}

Dims inverse(const Dims& perm) {
  Dims result(perm.size());
  for (size_t axis = 0; axis < perm.size(); ++axis) result[perm[axis]] = static_cast<int64_t>(axis);
  return result;
}

Tensor read_heads(const Call& call, Name name, Name perm) {
  const Tensor& tensor = call.floats_like(name, "query");
  call.expect_rank(name, 4, "batch, heads, sequence and width in some order");
  if (std::ranges::max(tensor.shape) > kLongestAxis)
    call.reject(name, "axes shorter than 2^31", to_string(tensor.shape));
  return tensor.permuted(read_perm(call, perm));
}

void read_query_key_value(const Call& call, AttentionInputs& in) {
  in.query = read_heads(call, "query", "query_perm");
  in.key = read_heads(call, "key", "key_perm");
  in.value = read_heads(call, "value", "value_perm");
  int64_t batch = 1;
  for (const auto& [name, tensor] :
       {std::pair{Name("query"), &in.query}, {Name("key"), &in.key}, {Name("value"), &in.value}}) {
    const int64_t own = tensor->shape[0];
    if (own != 1 && batch != 1 && own != batch)
      call.reject(name, "a batch size of " + to_string(batch) + " or 1", to_string(own));
    if (own != 1) batch = own;
  }
  for (Tensor* tensor : {&in.query, &in.key, &in.value}) {
    if (tensor->shape[0] != batch) tensor->strides[0] = 0;
    tensor->shape[0] = batch;
  }
  if (in.key.shape[3] != in.width()) {
    call.reject("key", "the query's head width, " + to_string(in.width()), to_string(in.key.shape[3]));
  }
  if (in.heads() != 0 && (in.key_heads() == 0 || in.heads() % in.key_heads() != 0)) {
    call.reject("key", "a number of heads that divides the query's " + to_string(in.heads()),
                to_string(in.key_heads()));
  }
  if (in.value.shape[1] != in.key_heads()) {
    call.reject("value", "the key's number of heads, " + to_string(in.key_heads()), to_string(in.value.shape[1]));
  }
  if (in.value.shape[2] != in.key.shape[2]) {
    call.reject("value", "the key's sequence length, " + to_string(in.key.shape[2]), to_string(in.value.shape[2]));
  }
}

Dims score_shape(const AttentionInputs& in) {
  return {in.query.shape[0], in.heads(), in.query.shape[2], in.key.shape[2]};
}

Overlay read_overlay(const Call& call, Name name, Dims shape, const AttentionInputs& in) {
  const Tensor& given = call.input(name);
  if (!given.present() || (given.rank() <= 4 && given.is_neutral())) return {};
  // PyTorch's batch may have several axes, which a partly broadcast mask cannot merge without a copy.
  if (given.rank() > 4 && element_count({given.shape.begin(), given.shape.end() - 3}) == shape[0]) {
    shape = joined(Dims(given.shape.begin(), given.shape.end() - 3), {shape.begin() + 1, shape.end()});
  }
  const Tensor view = call.broadcast(name, shape, kScoreAxes);
  if (given.is_neutral()) return {};
  if (!in.packed.empty()) call.reject(name, "none with packed sequences", "shape " + to_string(given.shape));
  const int64_t* plane = view.strides.end() - 3;
  return {
      .batches = {view.data, view.dtype, {shape.begin(), shape.end() - 3}, {view.strides.begin(), plane}},
      .head_stride = plane[0],
      .row_stride = plane[1],
      .column_stride = plane[2],
      .varies_by_batch = std::any_of(view.strides.begin(), plane, [](int64_t stride) { return stride != 0; }),
  };
}

// Empty for a dense batch, which says [0] or nothing.
Dims read_boundaries(const Call& call, Name name, int64_t tokens) {
  if (!call.input(name).present()) return {};
  const Tensor& tensor = call.integer_tensor(name);
  call.expect_rank(name, 1, "[sequences + 1]");
  if (tensor.size() == 0) call.reject(name, "lengths that start at 0", "[]");
  if (tensor.data == nullptr) return {};
  Dims edges = tensor.integers();
  if (edges[0] != 0) call.reject(name, "lengths that start at 0", to_string(edges));
  if (edges.size() == 1) return {};
  if (const int64_t* drop = std::ranges::is_sorted_until(edges); drop != edges.end()) {
    call.reject(name, "cumulative lengths that never decrease", to_string(*drop) + " after " + to_string(drop[-1]));
  }
  if (edges.back() != tokens) {
    call.reject(name, "lengths that end at the number of tokens, " + to_string(tokens), to_string(edges.back()));
  }
  return edges;
}

std::vector<Sequence> read_packing(const Call& call, const AttentionInputs& in) {
  const Dims queries = read_boundaries(call, "cu_seqlens_q", in.query.shape[2]);
  const Dims keys = read_boundaries(call, "cu_seqlens_k", in.key.shape[2]);
  if (call.input("cu_seqlens_k").size() != call.input("cu_seqlens_q").size()) {
    call.reject("cu_seqlens_k", "as many entries as cu_seqlens_q, " + to_string(call.input("cu_seqlens_q").size()),
                to_string(call.input("cu_seqlens_k").size()));
  }
  if (queries.empty() || keys.empty()) return {};
  if (in.query.shape[0] != 1)
    call.reject("query", "a batch size of 1 with packed sequences", to_string(in.query.shape[0]));
  std::vector<Sequence> packed;
  uint64_t probabilities = 0;
  for (size_t i = 1; i < queries.size(); ++i) {
    packed.push_back(
        {0, queries[i - 1], queries[i] - queries[i - 1], keys[i - 1], keys[i] - keys[i - 1], probabilities});
    probabilities += static_cast<uint64_t>(in.heads()) * packed.back().queries * packed.back().keys;
  }
  return packed;
}

// All that leads from the products to the softmax. `scores` is [B, H, Sq, Skv].
void read_rules(const Call& call, const Dims& scores, AttentionInputs& in) {
  call.expect_type("mask", {DType::kBool, DType::kAbsent});
  call.expect_type("bias", {DType::kFloat32, in.query.dtype, DType::kAbsent});
  in.mask = read_overlay(call, "mask", scores, in);
  in.bias = read_overlay(call, "bias", scores, in);
  for (const Name name : {Name("alibi_slopes"), Name("sinks")}) {
    call.expect_type(name, {DType::kFloat32, DType::kFloat16, DType::kBfloat16, DType::kAbsent});
  }
  in.slopes = call.broadcast("alibi_slopes", {scores[0], in.heads()}, "[B, H]");
  if (call.input("alibi_slopes").is_neutral()) in.slopes = {};
  in.sinks = call.broadcast("sinks", {in.heads()}, "[H]");
  if (call.input("sinks").is_one_float32(-std::numeric_limits<float>::infinity())) in.sinks = {};

  const auto width = static_cast<double>(std::max<int64_t>(in.width(), 1));
  in.scale = call.flag("default_scale") ? static_cast<float>(1 / std::sqrt(width)) : call.real("scale");
  in.softcap = call.real("softcap");
  if (!std::isfinite(in.softcap) || in.softcap < 0) call.reject("softcap", "a positive finite number", in.softcap);
  in.left = std::clamp(call.integer("window_left"), -kOpen, kOpen);
  in.right = std::clamp(call.integer("window_right"), -kOpen, call.flag("causal") ? 0 : kOpen);
  in.bottom_right = call.flag("bottom_right");
}

// Queries with one batch entry, head or row serve all those of a larger mask. A band would count the rows differently.
void widen_to_overlays(const Call& call, AttentionInputs& in) {
  const Dims own = {in.query.shape[0], in.heads(), in.query.shape[2], 0};
  Dims wide = own;
  for (const Name name : {Name("mask"), Name("bias"), Name("faint_bias")}) wide = call.widened_by(name, wide);
  if (wide == own) return;
  if (std::ranges::max(wide) > kLongestAxis) call.reject("mask", "axes shorter than 2^31", to_string(wide));
  if (call.flag("causal") || call.integer("window_left") < kOpen || call.integer("window_right") < kOpen) {
    wide[2] = own[2];
  }
  in.query = in.query.broadcast_to({wide[0], wide[1], wide[2], in.width()});
  for (Tensor* tensor : {&in.key, &in.value})
    *tensor = tensor->broadcast_to({wide[0], tensor->shape[1], tensor->shape[2], tensor->shape[3]});
}

AttentionInputs read_inputs(const Call& call, bool is_forward = false) {
  AttentionInputs in;
  read_query_key_value(call, in);
  if (is_forward) widen_to_overlays(call, in);
  in.packed = read_packing(call, in);
  read_rules(call, score_shape(in), in);
  in.dropout = read_dropout(call);
  return in;
}

Precision read_precision(const Call& call) {
  const int64_t number = call.integer("precision");
  for (const Precision precision : {Precision::kFloat32, Precision::kBfloat16, Precision::kInt8}) {
    if (number == static_cast<int64_t>(precision)) return precision;
  }
  call.reject("precision", "1 (float32), 16 (bfloat16) or 3 (int8)", to_string(number));
}

Dims output_shape(const AttentionInputs& in) {
  return {in.query.shape[0], in.heads(), in.query.shape[2], in.value_width()};
}
Dims row_shape(const AttentionInputs& in) { return {in.query.shape[0], in.heads(), in.query.shape[2]}; }

Tensor as_column(Tensor rows) {
  rows.shape.push_back(1);
  rows.strides.push_back(1);
  return rows;
}

// A new output whose `Transpose` by `perm` has this [B, H, S, D] shape, and that view of it.
Tensor head_output(Call& call, Name name, const Dims& shape, const Dims& perm) {
  const Tensor output = call.output(name, reordered(shape, inverse(perm)));
  return output.present() ? output.permuted(perm) : output;
}

Overlay read_faint_bias(const Call& call, const AttentionArgs& args) {
  call.expect_type("faint_bias", {DType::kFloat32, args.in.query.dtype, DType::kAbsent});
  if (call.input("faint_bias").is_one_float32(-std::numeric_limits<float>::infinity())) return {};
  const Overlay overlay = read_overlay(call, "faint_bias", score_shape(args.in), args.in);
  const bool is_plain = !args.in.dropout.active() && !args.in.sinks.present() && !args.in.slopes.present();
  if (overlay.present() && (!is_plain || args.mean_of_hidden_rows || call.integer("wanted") != 1))
    call.reject("faint_bias", "none with dropout, sinks, ALiBi, mean_of_hidden_rows or several outputs", "one");
  return overlay;
}

void run_forward(Call& call) {
  AttentionArgs args{.in = read_inputs(call, true),
                     .mean_of_hidden_rows = call.flag("mean_of_hidden_rows"),
                     .precision = read_precision(call),
                     .tiles = call.tiles()};
  if (args.mean_of_hidden_rows && !args.in.packed.empty())
    call.reject("mean_of_hidden_rows", "0 with packed sequences", "1");
  const Dims perm = inverse(read_perm(call, "output_perm"));
  args.output = head_output(call, "output", output_shape(args.in), perm);
  args.row_max = as_column(call.output("row_max", row_shape(args.in)));
  args.row_sum = as_column(call.output("row_sum", row_shape(args.in)));
  args.unrounded = head_output(call, "unrounded", output_shape(args.in), perm);
  const bool faint_band = call.flag("faint_band");
  const bool faint_fills = call.flag("faint_fills");
  if (const Overlay faint_bias = read_faint_bias(call, args); faint_bias.present()) {
    call.launch(faint_attention_kernels, FaintAttentionArgs{args, faint_bias, faint_band, faint_fills});
  } else {
    call.launch(attention_kernels, args);
  }
}

void run_unpadded(Call& call) {
  const Tokens queries(call, "query_tokens");
  const Tokens keys(call, "key_tokens");
  AttentionArgs args{.in = {.query_tokens = &queries, .key_tokens = &keys},
                     .mean_of_hidden_rows = call.flag("mean_of_hidden_rows"),
                     .precision = read_precision(call),
                     .tiles = call.tiles()};
  AttentionInputs& in = args.in;
  read_query_key_value(call, in);
  if (in.query.shape[0] != 1)
    call.reject("query", "packed tokens, with a batch size of 1", to_string(in.query.shape[0]));
  if (keys.batch() != queries.batch())
    call.reject("key_tokens", "the batch size of query_tokens, " + to_string(queries.batch()), to_string(keys.batch()));
  queries.expect_count(call, "query", in.query.shape[2]);
  keys.expect_count(call, "key", in.key.shape[2]);
  read_rules(call, {queries.batch(), in.heads(), queries.length(), keys.length()}, in);
  args.output = head_output(call, "output", output_shape(in), inverse(read_perm(call, "output_perm")));
  if (queries.count() == 0) return;
  in.packed.reserve(queries.batch());
  for (int64_t entry = 0; entry < queries.batch(); ++entry) {
    in.packed.push_back({0, queries.start(entry), queries.start(entry + 1) - queries.start(entry), keys.start(entry),
                         keys.start(entry + 1) - keys.start(entry)});
  }
  call.launch(attention_kernels, args);
}

Tensor bias_output(Call& call) {
  Tensor output = call.output("grad_bias", call.input("bias").shape);
  if (!output.present()) return output;
  Dims shape = joined(Dims(4, 1), output.shape);
  shape[shape.size() - 4] = element_count({shape.begin(), shape.end() - 3});
  return Tensor::contiguous(output.data, output.dtype, {shape.end() - 4, shape.end()});
}

void run_backward(Call& call) {
  AttentionGradArgs args{.in = read_inputs(call)};
  const AttentionInputs& in = args.in;
  for (const auto& [name, perm] : {std::pair{Name("query"), Name("query_perm")},
                                   {Name("key"), Name("key_perm")},
                                   {Name("value"), Name("value_perm")}}) {
    const int64_t batch = call.input(name).shape[call.integers(perm)[0]];
    if (batch != in.query.shape[0])
      call.reject(name, "a batch size of " + to_string(in.query.shape[0]), to_string(batch));
  }
  const Dims& perm = read_perm(call, "output_perm");
  call.expect_type("grad", {in.query.dtype});
  call.expect_type("output", {in.query.dtype, DType::kFloat32});
  for (const auto& [name, tensor] : {std::pair{Name("grad"), &args.grad}, {Name("output"), &args.output}}) {
    call.expect_shape(name, reordered(output_shape(in), perm));
    *tensor = call.input(name).permuted(inverse(perm));
  }
  for (const auto& [name, tensor] : {std::pair{Name("row_max"), &args.row_max}, {Name("row_sum"), &args.row_sum}}) {
    call.expect_type(name, {DType::kFloat32});
    call.expect_shape(name, row_shape(in), "[B, H, Sq]");
    *tensor = as_column(call.input(name));
  }
  args.grad_query = head_output(call, "grad_query", in.query.shape, call.integers("query_perm"));
  args.grad_key = head_output(call, "grad_key", in.key.shape, call.integers("key_perm"));
  args.grad_value = head_output(call, "grad_value", in.value.shape, call.integers("value_perm"));
  args.grad_bias = bias_output(call);
  args.grad_sinks = call.output("grad_sinks", call.input("sinks").shape);
  call.launch(attention_grad_kernels, args);
}

}  // namespace

std::vector<Operator> attention_operators() {
  const Dims identity = {0, 1, 2, 3};
  Operator forward{
      "Attention",
      {{"query"},
       {"key"},
       {"value"},
       {"mask", "a bool attn_mask"},
       {"bias", "a float attn_mask"},
       {"alibi_slopes"},
       {"sinks"},
       {"cu_seqlens_q"},
       {"cu_seqlens_k"},
       {"seed"}},
      {{"output"}, {"row_max", DType::kFloat32}, {"row_sum", DType::kFloat32}, {"unrounded", DType::kFloat32}},
      {{"query_perm", identity},
       {"key_perm", identity},
       {"value_perm", identity},
       {"output_perm", identity},
       {"scale", 1.0F},
       {"default_scale", 1},
       {"softcap", 0.0F},
       {"causal", 0},
       {"window_left", kOpen},
       {"window_right", kOpen},
       {"bottom_right", 0},
       {"mean_of_hidden_rows", 0},
       {"dropout_p", 0.0F},
       {"offset", 0},
       {"wanted", 0b1}},
      run_forward,
  };
  Operator backward = forward;
  backward.name = "AttentionGrad";
  backward.inputs.insert(backward.inputs.begin(), {{"grad"}, {"output"}, {"row_max"}, {"row_sum"}});
  backward.outputs = {
      {"grad_query"}, {"grad_key"}, {"grad_value"}, {"grad_bias", DType::kFloat32}, {"grad_sinks", DType::kFloat32}};
  std::erase_if(backward.attributes, [](const auto& setting) { return setting.name == "mean_of_hidden_rows"; });
  backward.attributes.back().fallback = 0b111;
  backward.run = run_backward;

  Operator unpadded = forward;
  unpadded.name = "UnpaddedAttention";
  unpadded.inputs = {{"query"}, {"key"},  {"value"},        {"query_tokens"}, {"key_tokens"},
                     {"mask"},  {"bias"}, {"alibi_slopes"}, {"sinks"}};
  unpadded.outputs = {{"output"}};
  std::erase_if(unpadded.attributes, [](const auto& setting) {
    return setting.name == "dropout_p" || setting.name == "offset" || setting.name == "wanted";
  });
  unpadded.attributes.push_back({"precision", 1});
  unpadded.run = run_unpadded;

  forward.inputs.push_back({.name = "faint_bias", .since = 2});
  for (const Name name : {Name("faint_band"), Name("faint_fills")})
    forward.attributes.push_back({.name = name, .fallback = 0, .since = 2});
  forward.attributes.push_back({.name = "precision", .fallback = 1, .since = 3});
  return {forward, backward, unpadded};
}

}  // namespace ortops
