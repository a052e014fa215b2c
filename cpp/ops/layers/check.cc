// The shape rules of Linear, QueryKeyValue, FeedForward, GatedFeedForward, Norm, Rotary and Embedding.
#include "ops/layers/reader.h"
#include "ops/registry.h"

namespace ortops {
namespace {

// Null if it is empty, or if the node does not list it.
float* output(Call& call, Name name, const Dims& shape) { return static_cast<float*>(call.output(name, shape).data); }

// The axes of `input` before the `axes` that make up its depth.
Dims leading_axes(const Call& call, int64_t depth, int64_t axes = 1) {
  const Dims& shape = call.input("input").shape;
  if (std::ssize(shape) < axes || element_count({shape.end() - axes, shape.end()}) != depth) {
    const std::string where = axes == 1 ? "last axis" : "last " + to_string(axes) + " axes";
    call.reject("input", to_string(depth) + " elements in its " + where, "shape " + to_string(shape));
  }
  return {shape.begin(), shape.end() - axes};
}

Activation activation(const Call& call) {
  return static_cast<Activation>(call.integer("activation", 0, static_cast<int>(Activation::kTanh)));
}

// The residual, the norm and the output of a node that starts with `first` and ends with `last`.
void read_ends(Call& call, LayerReader& read, LinearArgs& first, LinearArgs& last, const Dims& shape) {
  Projection& projection = last.projections[0];
  projection.residual = read.residual(shape, projection.width());
  if (call.flag("norm_first")) {
    first.before = read.normalizer(first.projections[0].layer.weights.depth);
  } else {
    last.after = read.normalizer(projection.width());
  }
  projection.output = output(call, "output", shape);
}

void run_linear(Call& call) {
  LayerReader read(call);
  LinearArgs args{.tiles = call.tiles(), .input = read.floats("input")};
  const int64_t depth = read.size("depth");
  const Dims leading = leading_axes(call, depth, call.integer("input_axes", 1, 2));
  const Dims& trailing = read.sizes("shape");
  args.rows = element_count(leading);
  args.projections[0] = {read.layer("weight", "scale", "bias", depth, element_count(trailing)), activation(call)};
  read_ends(call, read, args, args, joined(leading, trailing));
  if (args.projections[0].output != nullptr) call.launch(linear_kernels, args, isa_of(args.tiles));
}

void run_query_key_value(Call& call) {
  struct Names {
    Name weight, scale, bias, shape, output;
  };
  static constexpr std::array kNames = {Names{"query_weight", "query_scale", "query_bias", "query_shape", "query"},
                                        Names{"key_weight", "key_scale", "key_bias", "key_shape", "key"},
                                        Names{"value_weight", "value_scale", "value_bias", "value_shape", "value"}};
  LayerReader read(call);
  LinearArgs args{.tiles = call.tiles(), .input = read.floats("input"), .count = 0};
  const int64_t depth = read.size("depth");
  const Dims leading = leading_axes(call, depth);
  args.rows = element_count(leading);
  args.before = read.normalizer(depth);
  for (const Names& names : kNames) {
    const Dims& trailing = read.sizes(names.shape);
    const Projection projection{
        .layer = read.layer(names.weight, names.scale, names.bias, depth, element_count(trailing)),
        .output = output(call, names.output, joined(leading, trailing))};
    if (projection.output != nullptr) args.projections.at(args.count++) = projection;
  }
  if (args.projections[0].output != nullptr) call.launch(linear_kernels, args, isa_of(args.tiles));
}

template <bool kIsGated>
void run_feed_forward(Call& call) {
  LayerReader read(call);
  FeedForwardArgs args{{.tiles = call.tiles(), .input = read.floats("input")}, {.tiles = call.tiles()}};
  const int64_t depth = read.size("depth");
  const int64_t hidden = read.size("hidden");
  const int64_t width = read.size("width");
  const Dims leading = leading_axes(call, depth);
  args.up.rows = args.down.rows = element_count(leading);
  Projection& middle = args.up.projections[0];
  if (kIsGated) middle.layer = read.layer("gate_weight", "gate_scale", "gate_bias", depth, hidden);
  (kIsGated ? middle.linear_half : middle.layer) = read.layer("up_weight", "up_scale", "up_bias", depth, hidden);
  middle.activation = activation(call);
  args.down.projections[0].layer = read.layer("down_weight", "down_scale", "down_bias", hidden, width);
  read_ends(call, read, args.up, args.down, joined(leading, {width}));
  if (args.down.projections[0].output != nullptr) call.launch(feed_forward_kernels, args, isa_of(call.tiles()));
}

void run_norm(Call& call) {
  LayerReader read(call);
  NormArgs args{.input = read.floats("input")};
  const Dims& shape = call.input("input").shape;
  if (shape.empty() || shape.back() == 0)
    call.reject("input", "a last axis that is not empty", "shape " + to_string(shape));
  args.width = shape.back();
  args.rows = element_count(shape) / args.width;
  args.residual = read.residual(shape, args.width);
  args.norm = read.normalizer(args.width);
  if (args.norm.kind == NormKind::kNone) call.reject("norm", "1 or 2", "0");
  args.output = output(call, "output", shape);
  args.sum = output(call, "sum", shape);
  call.launch(norm_kernels, args, isa_of(call.tiles()));
}

void run_rotary(Call& call) {
  LayerReader read(call);
  RotaryArgs args{.input = read.floats("input"),
                  .shape = call.input("input").shape,
                  .cos = read.floats("cos"),
                  .sin = read.floats("sin"),
                  .interleaved = call.flag("interleaved"),
                  .half_tables = call.flag("half_tables")};
  call.expect_rank("input", 4, "with the head's channels last");
  const Dims& tables = call.input("cos").shape;
  call.expect_shape("sin", tables, "that of cos");
  const int64_t entries = tables.empty() ? 0 : tables.back();
  if (entries == 0 || (args.half_tables ? entries > args.shape[3] / 2 : entries > args.shape[3] || entries % 2 != 0)) {
    call.reject("cos", "a last axis that covers whole pairs of the " + to_string(args.shape[3]) + " channels",
                "shape " + to_string(tables));
  }
  args.turned = args.half_tables ? 2 * entries : entries;
  const Dims spread = call.broadcast("cos", {args.shape[0], args.shape[1], args.shape[2], entries}).shape;
  args.table_strides = Tensor::contiguous(nullptr, DType::kFloat32, tables).broadcast_to(spread).strides;
  args.output = output(call, "output", args.shape);
  if (args.output != nullptr) call.launch(rotary_kernels, args);
}

void run_embedding(Call& call) {
  LayerReader read(call);
  const Tensor& indices = call.integer_tensor("indices");
  const int64_t count = read.size("count");
  const int64_t width = read.size("width");
  const Dims& stored = call.input("table").shape;
  const Dims shape = joined(indices.shape, {width});
  EmbeddingArgs args{.panel_columns = stored.size() == 4 && stored[2] == 1 ? 1 : kPanelColumns};
  // NOLINTNEXTLINE(readability-suspicious-call-argument): a row of the table is a column of the weight
  args.table = read.weights("table", width, count, args.panel_columns);
  args.scale = read.channels("scale", count, 1);
  args.residual = read.residual(shape, width);
  if (indices.data != nullptr) args.indices = indices.integers();
  for (int64_t& index : args.indices) {
    if (index < -count || index >= count)
      call.reject("indices", "values from " + to_string(-count) + " to " + to_string(count - 1), to_string(index));
    if (index < 0) index += count;
  }
  args.output = output(call, "output", shape);
  if (args.output != nullptr) call.launch(embedding_kernels, args);
}

template <class Entry>
std::vector<Entry> chained(std::initializer_list<std::vector<Entry>> lists) {
  std::vector<Entry> all;
  for (const std::vector<Entry>& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

}  // namespace

std::vector<Operator> layer_operators() {
  using Inputs = std::vector<Operator::Input>;
  using Settings = std::vector<Operator::Setting>;
  const Operator::Setting epsilon{"epsilon", 1e-5F};
  const Inputs input = {Operator::Input{"input"}};
  const Inputs ends = {{"residual"}, {"gain"}, {"shift"}};
  const Inputs up_and_down = {{"up_weight"}, {"up_scale"}, {"up_bias"}, {"down_weight"}, {"down_scale"}, {"down_bias"}};
  const Settings around = {{"activation", 0}, {"norm", 0}, {"norm_first", 0}, epsilon};
  const Settings block = chained({Settings{{"depth", 0}, {"hidden", 0}, {"width", 0}}, around});
  return {
      {"Linear",
       chained({input, Inputs{{"weight"}, {"scale"}, {"bias"}}, ends}),
       {{"output"}},
       chained({Settings{{"depth", 0}, {"input_axes", 1}, {"shape", Dims{0}}}, around}),
       run_linear},
      {"QueryKeyValue",
       {{"input"},
        {"query_weight"},
        {"query_scale"},
        {"query_bias"},
        {"key_weight"},
        {"key_scale"},
        {"key_bias"},
        {"value_weight"},
        {"value_scale"},
        {"value_bias"},
        {"gain"},
        {"shift"}},
       {{"query"}, {"key"}, {"value"}},
       {{"depth", 0}, {"query_shape", Dims{0}}, {"key_shape", Dims{0}}, {"value_shape", Dims{0}}, {"norm", 0}, epsilon},
       run_query_key_value},
      {"FeedForward", chained({input, up_and_down, ends}), {{"output"}}, block, run_feed_forward<false>},
      {"GatedFeedForward",
       chained({input, Inputs{{"gate_weight"}, {"gate_scale"}, {"gate_bias"}}, up_and_down, ends}),
       {{"output"}},
       block,
       run_feed_forward<true>},
      {"Norm", chained({input, ends}), {{"output"}, {"sum"}}, {{"norm", 1}, epsilon, {"wanted", 1}}, run_norm},
      {"Rotary", {{"input"}, {"cos"}, {"sin"}}, {{"output"}}, {{"interleaved", 0}, {"half_tables", 0}}, run_rotary},
      {"Embedding",
       {{"indices"}, {"table"}, {"scale"}, {"residual"}},
       {{"output", DType::kFloat32}},
       {{"count", 0}, {"width", 0}},
       run_embedding},
  };
}

}  // namespace ortops
