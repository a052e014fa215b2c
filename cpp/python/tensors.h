// Reads and makes PyTorch's tensors through their Python methods. Doing that in Python takes longer than a small
// kernel.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "core/errors.h"
#include "core/tensor.h"

namespace ortops {

namespace py = pybind11;

class Tensors {
 public:
  // `dtypes` are PyTorch's, by their numbers in ONNX.
  Tensors(py::object empty, py::object device, const py::dict& dtypes)
      : empty_(std::move(empty)), device_(std::move(device)) {
    for (const auto& [code, dtype] : dtypes)
      dtypes_.emplace_back(static_cast<DType>(code.cast<int32_t>()), py::reinterpret_borrow<py::object>(dtype));
  }

  [[nodiscard]] Tensor view(const char* operation, py::handle tensor) const {
    const py::object dtype = py::getattr(tensor, dtype_);
    const auto known = std::ranges::find_if(dtypes_, [&](const auto& pair) { return pair.second.is(dtype); });
    Tensor view{address(tensor), known == dtypes_.end() ? kUnknown : known->first,
                integers(py::getattr(tensor, shape_)), integers(call(tensor, stride_))};
    if (view.size() == 0) return view;
    int64_t end = integer(call(tensor, storage_offset_)) + 1;
    for (size_t axis = 0; axis < view.rank(); ++axis) end += (view.shape[axis] - 1) * view.strides[axis];
    // Sharded training frees or shrinks the storage behind a live tensor.
    const int64_t stored = integer(call(call(tensor, untyped_storage_), nbytes_));
    if (stored / size_of(view.dtype) < end) {
      throw ValueError(std::string(operation) + ": expected tensors with data, got one of shape " +
                       to_string(view.shape) + " whose storage has only " + to_string(stored) + " bytes");
    }
    return view;
  }

  // Contiguous, and not initialised.
  [[nodiscard]] py::object make(DType dtype, const Dims& shape) const {
    // PyTorch reads sizes faster one by one than as a tuple, but a scalar has to give an empty one.
    const size_t positional = std::max<size_t>(shape.size(), 1);
    py::tuple arguments(positional + keywords_.size());
    if (shape.empty()) arguments[0] = py::tuple();
    for (size_t axis = 0; axis < shape.size(); ++axis) arguments[axis] = shape[axis];
    const auto known = std::ranges::find(dtypes_, dtype, &std::pair<DType, py::object>::first);
    arguments[positional] = dtypes_.at(known - dtypes_.begin()).second;
    arguments[positional + 1] = device_;
    return owned(
        PyObject_Vectorcall(empty_.ptr(), PySequence_Fast_ITEMS(arguments.ptr()), positional, keywords_.ptr()));
  }

  [[nodiscard]] void* address(py::handle tensor) const { return PyLong_AsVoidPtr(call(tensor, data_ptr_).ptr()); }

 private:
  static constexpr auto kUnknown = static_cast<DType>(-1);

  static py::object owned(PyObject* result) {
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
  static py::object interned(const char* name) { return owned(PyUnicode_InternFromString(name)); }
  static py::object call(py::handle self, py::handle method) {
    return owned(PyObject_CallMethodNoArgs(self.ptr(), method.ptr()));
  }
  static int64_t integer(py::handle number) { return number.cast<int64_t>(); }
  static Dims integers(const py::tuple& numbers) {
    Dims values(numbers.size());
    for (size_t i = 0; i < values.size(); ++i) values[i] = integer(numbers[i]);
    return values;
  }

  py::object empty_;
  py::object device_;
  std::vector<std::pair<DType, py::object>> dtypes_;
  py::object data_ptr_ = interned("data_ptr");
  py::object dtype_ = interned("dtype");
  py::object nbytes_ = interned("nbytes");
  py::object shape_ = interned("shape");
  py::object storage_offset_ = interned("storage_offset");
  py::object stride_ = interned("stride");
  py::object untyped_storage_ = interned("untyped_storage");
  py::tuple keywords_ = py::make_tuple(dtype_, interned("device"));
};

}  // namespace ortops
