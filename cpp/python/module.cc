// `ortops._native`: runs any operator on PyTorch's tensors. It does not link to PyTorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "core/errors.h"
#include "core/system.h"
#include "ops/registry.h"
#include "python/tensors.h"

namespace py = pybind11;

template <>
struct py::detail::type_caster<ortops::Dims> : py::detail::list_caster<ortops::Dims, int64_t> {};

namespace ortops {
namespace {

// `torch_parallel_for` of PyTorch's stable C interface. A pool of our own would compete with its spinning threads.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void*);

// All are set and read under the GIL.
ParallelFor parallel_for = nullptr;
std::optional<Isa> active_isa;
std::optional<TileSet> active_tiles;
// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
bool forked = false;

Isa isa() {
  if (!active_isa) active_isa = chosen_isa();
  return *active_isa;
}

TileSet tiles() {
  if (!active_tiles) active_tiles = chosen_tile_set();
  return *active_tiles;
}

// For a call that is only checked.
class IdleHost final : public Host {
 public:
  void* allocate(size_t /*output*/, DType /*dtype*/, const Dims& /*shape*/) override { return nullptr; }
  void launch(void (* /*kernel*/)(void*), void* /*context*/) override {}
  [[nodiscard]] int64_t limit() const override { return 1; }

 protected:
  void spread(int64_t /*slots*/, void (* /*slot*/)(void*, size_t), void* /*context*/) override {}
};

class PyTorchHost final : public Host {
 public:
  // It makes the outputs whose bit is set in `needed`.
  PyTorchHost(const Tensors& tensors, py::list& outputs, int64_t needed, int64_t threads)
      : tensors_(tensors),
        outputs_(outputs),
        needed_(needed),
        parallel_for_(parallel_for),
        threads_(forked || parallel_for == nullptr ? 1 : threads) {}

  void* allocate(size_t output, DType dtype, const Dims& shape) override {
    if ((needed_ >> output & 1) == 0) return nullptr;
    const py::object tensor = tensors_.make(dtype, shape);
    outputs_[output] = tensor;
    void* data = tensors_.address(tensor);
    prefer_huge_pages(data, element_count(shape) * size_of(dtype));
    return data;
  }

  void launch(void (*kernel)(void*), void* context) override {
    const py::gil_scoped_release unlocked;
    kernel(context);
  }

  [[nodiscard]] int64_t limit() const override { return threads_; }

 protected:
  void spread(int64_t slots, void (*slot)(void*, size_t), void* context) override {
    std::pair bound(slot, context);
    const auto call = [](int64_t first, int64_t, void* data) {
      const auto& [function, argument] = *static_cast<decltype(bound)*>(data);
      function(argument, first);
    };
    if (parallel_for_(0, std::min(slots, threads_), 1, call, &bound) != 0)
      throw std::runtime_error("PyTorch's thread pool failed");
  }

 private:
  const Tensors& tensors_;
  py::list& outputs_;
  int64_t needed_;
  ParallelFor parallel_for_;
  int64_t threads_;
};

const Operator& find_operator(std::string_view name) {
  const auto found = std::ranges::find_if(operators(), [&](const Operator& op) { return op.name == name; });
  if (found == operators().end()) throw ValueError("unknown operator " + std::string(name));
  return *found;
}

// A value of another kind becomes its description, which the operator's check reports by name.
Attribute read_attribute(const py::object& given, const Attribute& fallback) {
  try {
    return std::visit([&]<class T>(const T&) { return Attribute(given.cast<T>()); }, fallback);
  } catch (const py::cast_error&) {
    return py::repr(given).cast<std::string>();
  }
}

// Here and in `read_inputs`, a caller may leave out the fields of later revisions.
std::vector<Attribute> read_attributes(const Operator& op, const py::sequence& settings) {
  std::vector<Attribute> attributes;
  attributes.reserve(op.attributes.size());
  for (const Operator::Setting& setting : op.attributes) {
    const bool is_left_out = setting.since > 1 && attributes.size() >= settings.size();
    attributes.push_back(is_left_out ? setting.fallback
                                     : read_attribute(settings[attributes.size()], setting.fallback));
  }
  return attributes;
}

template <class Read>
std::vector<Tensor> read_inputs(const Operator& op, const py::sequence& given, const Read& read) {
  std::vector<Tensor> inputs(op.inputs.size());
  for (size_t index = 0; index < inputs.size() && (op.inputs[index].since == 1 || index < given.size()); ++index) {
    if (const py::object input = given[index]; !input.is_none()) inputs[index] = read(input);
  }
  return inputs;
}

py::list run(const Tensors& tensors, std::string_view name, const py::sequence& given, const py::sequence& settings,
             int64_t needed, const py::object& unneeded, int64_t threads) {
  const Operator& op = find_operator(name);
  const auto inputs = read_inputs(op, given, [&](py::handle tensor) { return tensors.view(op.name, tensor); });
  py::list outputs;
  for (size_t index = 0; index < op.outputs.size(); ++index) outputs.append(unneeded);
  PyTorchHost host(tensors, outputs, needed, threads);
  Call(op, inputs, read_attributes(op, settings), isa(), tiles(), host).run();
  return outputs;
}

void check(std::string_view name, const py::sequence& given, const py::sequence& settings) {
  const Operator& op = find_operator(name);
  const auto inputs = read_inputs(op, given, [](py::handle description) {
    auto [address, dtype, shape, strides] = description.cast<std::tuple<py::int_, int32_t, Dims, Dims>>();
    return Tensor{PyLong_AsVoidPtr(address.ptr()), static_cast<DType>(dtype), std::move(shape), std::move(strides)};
  });
  IdleHost host;
  Call(op, inputs, read_attributes(op, settings), isa(), tiles(), host).run();
}

py::dict signatures() {
  py::dict all;
  for (const Operator& op : operators()) {
    py::list inputs;
    py::list outputs;
    py::dict attributes;
    for (const auto& input : op.inputs) inputs.append(input.name.c_str());
    for (const auto& output : op.outputs) outputs.append(output.name.c_str());
    for (const auto& setting : op.attributes) attributes[setting.name.c_str()] = setting.fallback;
    all[op.name] = py::make_tuple(inputs, outputs, attributes);
  }
  return all;
}

py::dict later_fields(std::string_view name) {
  py::dict since;
  const auto note = [&](const auto& field) {
    if (field.since > 1) since[field.name.c_str()] = field.since;
  };
  std::ranges::for_each(find_operator(name).inputs, note);
  std::ranges::for_each(find_operator(name).attributes, note);
  return since;
}

}  // namespace
}  // namespace ortops

// ortops/_native.pyi documents each function.
PYBIND11_MODULE(_native, module) {  // NOLINT
  using namespace ortops;
  call_after_fork([] { forked = true; });
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const TypeError& wrong_type) {
      py::set_error(PyExc_TypeError, wrong_type.what());
    }
  });
  py::class_<Tensors>(module, "Tensors").def(py::init<py::object, py::object, py::dict>()).def("run", run);
  module.def("check", check);
  module.def("signatures", signatures);
  module.def("later_fields", later_fields);
  module.def("use_parallel_for", [](const py::int_& address) {
    parallel_for = reinterpret_cast<ParallelFor>(PyLong_AsVoidPtr(address.ptr()));
  });
  module.def("release_free_memory", release_free_memory, py::call_guard<py::gil_scoped_release>());
  module.def("instruction_set", [] { return to_string(isa()); });
  module.def("instruction_sets", [] {
    py::list names;
    for (const Isa supported : supported_isas()) names.append(to_string(supported));
    return names;
  });
  module.def("tile_set", [] { return to_string(tiles()); });
  module.def("tile_sets", [] {
    py::list names;
    for (const TileSet supported : supported_tile_sets()) names.append(to_string(supported));
    return names;
  });
  module.def("choose_instruction_set", [] {
    active_isa = chosen_isa();
    active_tiles = chosen_tile_set();
  });
}
