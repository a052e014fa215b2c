#include "ort/node.h"

#include <algorithm>

#include "core/errors.h"
#include "core/system.h"

namespace ortops::ort {
namespace {

// The API reads an attribute only by its type, so each is tried: a value of the wrong type must not pass for absent.
Attribute read_attribute(const OrtApi& api, const OrtKernelInfo* info, Name name, const Attribute& fallback) {
  const char* key = name.c_str();
  if (int64_t value = 0; succeeded(api, api.KernelInfoGetAttribute_int64(info, key, &value))) return value;
  if (float value = 0; succeeded(api, api.KernelInfoGetAttribute_float(info, key, &value))) return value;
  size_t size = 0;
  if (succeeded(api, api.KernelInfoGetAttribute_string(info, key, nullptr, &size))) return "a string";
  if (!succeeded(api, api.KernelInfoGetAttributeArray_int64(info, key, nullptr, &size))) {
    return succeeded(api, api.KernelInfoGetAttributeArray_float(info, key, nullptr, &size)) ? "a list of floats"
                                                                                            : fallback;
  }
  if (size == 0) return "an empty list or a value of another type";
  Dims values(size);
  check(api, api.KernelInfoGetAttributeArray_int64(info, key, values.begin(), &size));
  return values;
}

Tensor describe(const OrtApi& api, const OrtValue* value) {
  ONNXTensorElementDataType type{};
  const int64_t* shape = nullptr;
  size_t rank = 0;
  check(api, api.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
  void* data = nullptr;
  check(api, api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  return Tensor::contiguous(data, static_cast<DType>(type), {shape, shape + rank});
}

// Absent unless the input is an initializer that no run can replace.
Tensor constant_input(const OrtApi& api, const OrtKernelInfo* info, size_t index) {
  int is_constant = 0;
  const OrtValue* value = nullptr;
  const bool found = succeeded(api, api.KernelInfoGetConstantInput_tensor(info, index, &is_constant, &value));
  return found && is_constant != 0 ? describe(api, value) : Tensor();
}

class SessionHost final : public Host {
 public:
  SessionHost(const OrtApi& api, OrtKernelContext* context, Turnout& turnout, const std::vector<Tensor>& constants,
              std::vector<Prepared>& prepared)
      : api_(api), context_(context), turnout_(turnout), constants_(constants), prepared_(prepared) {
    check(api, api.KernelContext_GetInputCount(context, &inputs_));
    check(api, api.KernelContext_GetOutputCount(context, &outputs_));
  }

  [[nodiscard]] Tensor input(size_t index) const {
    const OrtValue* value = nullptr;
    if (index < inputs_) check(api_, api_.KernelContext_GetInput(context_, index, &value));
    return value == nullptr ? Tensor() : describe(api_, value);
  }

  void* allocate(size_t output, DType /*dtype*/, const Dims& shape) override {
    OrtValue* value = nullptr;
    void* data = nullptr;
    if (output < outputs_)
      check(api_, api_.KernelContext_GetOutput(context_, output, shape.begin(), shape.size(), &value));
    if (value != nullptr) check(api_, api_.GetTensorMutableData(value, &data));
    return data;
  }

  Prepared* kept_for(size_t input) override { return constants_[input].present() ? &prepared_[input] : nullptr; }

  [[nodiscard]] bool broadcasts_both_ways() const override { return true; }

  [[nodiscard]] int64_t limit() const override { return turnout_.expected(); }

 protected:
  // Slots beyond the pool's size find no task left and return at once.
  void spread(int64_t slots, void (*slot)(void*, size_t), void* context) override {
    const int64_t offered = turnout_.to_offer(slots);
    Runs runs{slot, context, turnout_.spacing(offered)};
    if (turnout_.learns_from(offered)) {
      Headcount count(Runs::slot, &runs);
      check(api_, api_.KernelContext_ParallelFor(context_, Headcount::slot, offered, 0, &count));
      turnout_.record(offered, count.came());
    } else {
      check(api_, api_.KernelContext_ParallelFor(context_, Runs::slot, offered, 0, &runs));
    }
  }

 private:
  const OrtApi& api_;
  OrtKernelContext* context_;
  Turnout& turnout_;
  const std::vector<Tensor>& constants_;
  std::vector<Prepared>& prepared_;
  size_t inputs_ = 0;
  size_t outputs_ = 0;
};

}  // namespace

Node::Node(const Operator& op, const OrtApi& api, const OrtKernelInfo* info)
    : op_(op),
      api_(api),
      isa_(chosen_isa()),
      tiles_(chosen_tile_set()),
      turnout_(usable_cores()),
      prepared_(op.inputs.size()) {
  const Attribute revision = read_attribute(api, info, "revision", int64_t{1});
  const auto* number = std::get_if<int64_t>(&revision);
  if (number == nullptr || *number < 1 || *number > op.revision()) {
    throw ValueError(std::string(op.name) + ": revision: expected an integer from 1 to " +
                     std::to_string(op.revision()) + ", got " +
                     (number == nullptr ? "another type" : std::to_string(*number)) +
                     ". If a newer ortops wrote this model, upgrade ortops to run it");
  }
  for (const Operator::Setting& setting : op.attributes) {
    attributes_.push_back(read_attribute(api, info, setting.name, setting.fallback));
  }
  for (size_t index = 0; index < op.inputs.size(); ++index) constants_.push_back(constant_input(api, info, index));
  inputs_ = constants_;
}

OrtStatus* Node::compute(OrtKernelContext* context) const noexcept {
  return guarded(api_, [&] {
    SessionHost host(api_, context, turnout_, constants_, prepared_);
    const std::unique_lock lock(using_inputs_, std::try_to_lock);
    std::vector<Tensor> copy = lock ? std::vector<Tensor>() : constants_;
    std::vector<Tensor>& inputs = lock ? inputs_ : copy;
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (!constants_[index].present()) inputs[index] = host.input(index);
    }
    Call(op_, inputs, attributes_, isa_, tiles_, host).run();
  });
}

}  // namespace ortops::ort
