// The shape rules of DeformableAttention and DeformableAttentionGrad.
#include "ops/deformable_attention/args.h"
#include "ops/registry.h"

namespace ortops {
namespace {

// Pixels are indexed in 32 bits, and coordinates must be exact in float32.
constexpr int64_t kMostPixels = (int64_t{1} << 31) - 1;
constexpr int64_t kLongestSide = int64_t{1} << 24;
constexpr int64_t kMostChannels = int64_t{1} << 24;

std::vector<Level> read_levels(const Call& call, int64_t pixels) {
  const Dims sides = call.input("spatial_shapes").integers();
  const bool end_to_end = !call.input("level_start_index").present();
  const Dims starts = end_to_end ? Dims() : call.input("level_start_index").integers();
  std::vector<Level> levels;
  int64_t end = 0;
  for (size_t level = 0; level < sides.size() / 2; ++level) {
    const int64_t height = sides[2 * level];
    const int64_t width = sides[2 * level + 1];
    const auto described = [&] {
      return to_string(height) + " x " + to_string(width) + " at level " + to_string(level);
    };
    if (height < 0 || width < 0 || height > kLongestSide || width > kLongestSide) {
      call.reject("spatial_shapes", "heights and widths from 0 to 2^24", described());
    }
    const int64_t start = end_to_end ? end : starts[level];
    if (start < 0 || start > pixels) {
      call.reject("level_start_index",
                  "starts within the " + to_string(pixels) + " pixels of value, for the levels of spatial_shapes",
                  to_string(start) + " at level " + to_string(level));
    }
    end = start + height * width;
    if (end > pixels) {
      call.reject("spatial_shapes", "levels that fit the " + to_string(pixels) + " pixels of value",
                  described() + ", which ends at " + to_string(end) + (end_to_end ? "" : " by level_start_index"));
    }
    levels.push_back({static_cast<int32_t>(height), static_cast<int32_t>(width), static_cast<int32_t>(start)});
  }
  // Without starts, pixels left over can only mean wrong shapes.
  if (end_to_end && end != pixels) {
    call.reject("spatial_shapes", "levels that add up to the " + to_string(pixels) + " pixels of value",
                to_string(end));
  }
  return levels;
}

std::vector<Level> read_level_of_each_point(const Call& call, const DeformableInputs& in) {
  const Tensor& shapes = call.integer_tensor("spatial_shapes");
  if (shapes.rank() != 2 || shapes.shape[1] != 2)
    call.reject("spatial_shapes", "shape [L, 2]", to_string(shapes.shape));
  if (call.input("level_start_index").present()) {
    call.expect_type("level_start_index", {DType::kInt32, DType::kInt64});
    call.expect_shape("level_start_index", {shapes.shape[0]}, "[L]");
  }
  call.expect_type("level_of_point", {DType::kInt32, DType::kInt64});
  call.expect_shape("level_of_point", {in.points()}, "[N]");
  for (const Name name : {Name("spatial_shapes"), Name("level_start_index"), Name("level_of_point")}) {
    const Tensor& tensor = call.input(name);
    if (tensor.present() && tensor.data == nullptr && tensor.size() > 0) return {};
  }
  const std::vector<Level> levels = read_levels(call, in.pixels());
  std::vector<Level> of_point;
  for (const int64_t level : call.input("level_of_point").integers()) {
    if (level < 0 || level >= std::ssize(levels)) {
      call.reject("level_of_point", "indices into the " + to_string(levels.size()) + " levels of spatial_shapes",
                  to_string(level));
    }
    of_point.push_back(levels[level]);
  }
  return of_point;
}

DeformableInputs read_inputs(const Call& call) {
  DeformableInputs in{.value = call.floats("value"),
                      .locations = call.input("sampling_locations"),
                      .weights = call.input("attention_weights"),
                      .discrete = call.flag("discrete")};
  call.expect_rank("value", 4, "[B, K, H, C]");
  if (in.pixels() > kMostPixels || in.channels() > kMostChannels) {
    call.reject("value", "fewer than 2^31 pixels and at most 2^24 channels", to_string(in.value.shape));
  }
  call.expect_type("sampling_locations", {DType::kFloat32, in.value.dtype});
  call.expect_type("attention_weights", {DType::kFloat32, in.value.dtype});
  call.expect_rank("sampling_locations", 5, "[B, Q, H, N, 2]");
  call.expect_shape("sampling_locations", {in.batch(), in.queries(), in.heads(), in.points(), 2}, "[B, Q, H, N, 2]");
  call.expect_shape("attention_weights", {in.batch(), in.queries(), in.heads(), in.points()}, "[B, Q, H, N]");
  in.of_point = read_level_of_each_point(call, in);
  return in;
}

Tensor read_adjustment(const Call& call, Name name, const DeformableInputs& in, float neutral) {
  call.expect_type(name, {DType::kFloat32, in.value.dtype, DType::kAbsent});
  Tensor view = call.broadcast(name, in.locations.shape, "[B, Q, H, N, 2]");
  if (call.input(name).is_one_float32(neutral)) return {};
  return view;
}

Dims merged_shape(const DeformableInputs& in) {
  return {in.batch(), in.queries(), element_count({in.heads(), in.channels()})};
}

Tensor split_heads(const Tensor& merged, const DeformableInputs& in) {
  if (!merged.present()) return {};
  const Dims& strides = merged.strides;
  return {merged.data,
          merged.dtype,
          {in.batch(), in.queries(), in.heads(), in.channels()},
          {strides[0], strides[1], strides[2] * in.channels(), strides[2]}};
}

void run_forward(Call& call) {
  DeformableArgs args{.in = read_inputs(call)};
  args.in.location_scale = read_adjustment(call, "location_scale", args.in, 1);
  args.in.location_origin = read_adjustment(call, "location_origin", args.in, 0);
  args.in.softmax_weights = call.flag("softmax_weights");
  args.output = split_heads(call.output("output", merged_shape(args.in)), args.in);
  call.launch(deformable_attention_kernels, args);
}

void run_backward(Call& call) {
  DeformableGradArgs args{.in = read_inputs(call)};
  call.expect_shape("grad", merged_shape(args.in), "[B, Q, H * C]");
  args.grad = split_heads(call.floats_like("grad", "value"), args.in);
  args.grad_value = call.output("grad_value", args.in.value.shape);
  args.grad_locations = call.output("grad_sampling_locations", args.in.locations.shape);
  args.grad_weights = call.output("grad_attention_weights", args.in.weights.shape);
  call.launch(deformable_attention_grad_kernels, args);
}

}  // namespace

std::vector<Operator> deformable_attention_operators() {
  const std::vector<Operator::Input> sampling = {{"value"},          {"spatial_shapes"},     {"level_start_index"},
                                                 {"level_of_point"}, {"sampling_locations"}, {"attention_weights"}};
  Operator forward{
      "DeformableAttention", sampling, {{"output"}}, {{"discrete", 0}, {"softmax_weights", 0}}, run_forward};
  forward.inputs.insert(forward.inputs.end(), {{"location_scale"}, {"location_origin"}});
  Operator backward{
      "DeformableAttentionGrad",
      sampling,
      {{"grad_value"}, {"grad_sampling_locations", DType::kFloat32}, {"grad_attention_weights", DType::kFloat32}},
      {{"discrete", 0}, {"wanted", 0b111}},
      run_backward,
  };
  backward.inputs.insert(backward.inputs.begin(), {"grad"});
  return {forward, backward};
}

}  // namespace ortops
