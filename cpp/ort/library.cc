// The entry point that ONNX Runtime calls, and each operator as the C structure that it wants.
#include <array>
#include <charconv>
#include <deque>
#include <string>
#include <string_view>

#include "core/system.h"
#include "ops/registry.h"
#include "ort/node.h"

namespace ortops::ort {
namespace {

// The runtime learns a node's output types from the kernel that matches its inputs, so there is one for each type of
// the first input. Types that no operator takes are listed too: then our check, not the runtime, explains the fault.
constexpr std::array kFirstInputTypes = {
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,   ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,   ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,   ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL,
};

struct TypedOperator : OrtCustomOp {
  TypedOperator(const Operator& definition, ONNXTensorElementDataType first_input_type)
      : OrtCustomOp{}, op(definition), type(first_input_type) {
    version = kApiVersion;
    GetName = [](const OrtCustomOp* self) { return of(self).op.name; };
    GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
    GetStartVersion = [](const OrtCustomOp*) { return 1; };
    GetEndVersion = [](const OrtCustomOp*) { return INT32_MAX; };

    GetInputTypeCount = [](const OrtCustomOp* self) { return of(self).op.inputs.size(); };
    GetInputType = [](const OrtCustomOp* self, size_t index) {
      return index == 0 ? of(self).type : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
    GetOutputTypeCount = [](const OrtCustomOp* self) { return of(self).op.outputs.size(); };
    GetOutputType = [](const OrtCustomOp* self, size_t index) {
      const auto& fixed = of(self).op.outputs[index].dtype;
      return fixed ? static_cast<ONNXTensorElementDataType>(*fixed) : of(self).type;
    };
    // A missing input is ours to report, by name.
    GetInputCharacteristic = [](const OrtCustomOp*, size_t index) {
      return index == 0 ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
    };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_OPTIONAL; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](const OrtCustomOp*) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 0; };

    CreateKernelV2 = [](const OrtCustomOp* self, const OrtApi* api, const OrtKernelInfo* info, void** node) {
      return guarded(*api, [&] { *node = new Node(of(self).op, *api, info); });
    };
    KernelComputeV2 = [](void* node, OrtKernelContext* context) {
      return static_cast<const Node*>(node)->compute(context);
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }

  static const TypedOperator& of(const OrtCustomOp* self) { return *static_cast<const TypedOperator*>(self); }

  const Operator& op;
  ONNXTensorElementDataType type;
};

// Sessions point into the domain, so it is never freed and the library never unloads.
OrtCustomOpDomain* make_domain(const OrtApi& api) {
  stay_loaded();
  static auto* const kTyped = new std::deque<TypedOperator>();
  OrtCustomOpDomain* domain = nullptr;
  check(api, api.CreateCustomOpDomain("ortops", &domain));
  for (const Operator& op : operators()) {
    for (const ONNXTensorElementDataType type : kFirstInputTypes)
      check(api, api.CustomOpDomain_Add(domain, &kTyped->emplace_back(op, type)));
  }
  return domain;
}

bool is_supported(std::string_view version) {
  int minor = 0;
  if (!version.starts_with("1.")) return true;
  std::from_chars(version.data() + 2, version.data() + version.size(), minor);
  return minor >= kApiVersion;
}

bool is_python_binding(const OrtApiBase& base) {
  return library_at(&base).find("onnxruntime_pybind11_state") != std::string::npos;
}

// Adding the domain twice would fail later, when a session is made, and no call tells which domains options have. So
// each addition leaves a config entry with the address of the options. Copies inherit the entries.
// `CloneSessionOptions` copies the domain too, but Python's `get_session_options` does not: there the last entry must
// be the options' own.
void add_domain_once(const OrtApi& api, OrtSessionOptions* options, bool copies_lose_domains) {
  const auto key = [](int index) { return "ortops.registered." + std::to_string(index); };
  const std::string address = std::to_string(reinterpret_cast<uintptr_t>(options));
  int entries = 0;
  std::array<char, 32> last{};
  for (size_t size = last.size();
       succeeded(api, api.GetSessionConfigEntry(options, key(entries).c_str(), last.data(), &size)); size = last.size())
    ++entries;
  if (entries > 0 && (!copies_lose_domains || address == last.data())) return;
  static OrtCustomOpDomain* const kDomain = make_domain(api);
  check(api, api.AddCustomOpDomain(options, kDomain));
  check(api, api.AddSessionConfigEntry(options, key(entries).c_str(), address.c_str()));
}

OrtStatus* register_operators(OrtSessionOptions* options, const OrtApiBase& base) {
  // Every runtime has version 1, which is enough to report an error.
  return guarded(*base.GetApi(1), [&] {
    if (!is_supported(base.GetVersionString())) {
      throw std::runtime_error("ortops needs ONNX Runtime 1." + std::to_string(kApiVersion) + " or later, got " +
                               base.GetVersionString() + "; upgrade onnxruntime");
    }
    const OrtApi& api = *base.GetApi(kApiVersion);
    chosen_isa();  // an unknown name should fail now
    chosen_tile_set();
    add_domain_once(api, options, is_python_binding(base));
  });
}

}  // namespace
}  // namespace ortops::ort

// NOLINTNEXTLINE(readability-identifier-naming): the runtime looks this name up
extern "C" ORTOPS_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  return ortops::ort::register_operators(options, *base);
}
