#include "core/operator.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <new>

#include "core/errors.h"

namespace ortops {
namespace {

std::string kind_of(const Attribute& attribute) {
  static constexpr std::array kKinds = {"an integer", "a float", "a list of integers"};
  const auto* other = std::get_if<std::string>(&attribute);
  return other != nullptr ? *other : kKinds.at(attribute.index());
}

std::string described(const Dims& shape, std::string_view axes) {
  return axes.empty() ? to_string(shape) : std::string(axes) + " = " + to_string(shape);
}

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  [[nodiscard]] const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // copies without throwing
};

}  // namespace

int64_t Operator::revision() const {
  int64_t highest = 1;
  for (const Input& input : inputs) highest = std::max(highest, input.since);
  for (const Setting& setting : attributes) highest = std::max(highest, setting.since);
  return highest;
}

Operator gradient_of(Operator forward, const char* name, std::vector<Operator::Output> outputs, void (*run)(Call&)) {
  forward.inputs.insert(forward.inputs.begin(), {"grad"});
  forward.attributes.push_back({"wanted", 0b1});
  return {name, std::move(forward.inputs), std::move(outputs), std::move(forward.attributes), run};
}

void Call::run() {
  const auto named = [&](const char* message) { return std::string(op_.name) + ": " + message; };
  try {
    op_.run(*this);
    for (size_t index = 0; index < op_.outputs.size(); ++index) {
      if ((made_ >> index & 1) == 0) host_.allocate(index, output_dtype(index), {0});
    }
  } catch (const TypeError& error) {
    throw TypeError(named(error.what()));
  } catch (const std::logic_error& error) {
    throw ValueError(named(error.what()));
  } catch (const std::bad_alloc&) {
    throw OutOfMemory(named("out of memory"));
  }
}

std::string Call::label(Name name) const {
  const size_t input = op_.input_places[name];
  const size_t setting = op_.attribute_places[name];
  std::string_view alias;
  if (input < op_.inputs.size()) alias = op_.inputs[input].alias;
  if (setting < op_.attributes.size()) alias = op_.attributes[setting].alias;
  return alias.empty() ? name.str() : name.str() + " (" + std::string(alias) + ")";
}

void Call::reject(Name name, const std::string& expected, const std::string& got) const {
  throw ValueError(label(name) + ": expected " + expected + ", got " + got);
}

void Call::reject(Name name, const std::string& expected, float got) const {
  std::array<char, 32> text{};
  static_cast<void>(std::snprintf(text.data(), text.size(), "%.7g", static_cast<double>(got)));
  reject(name, expected, text.data());
}

void Call::expect_type(Name name, std::initializer_list<DType> allowed) const {
  if (std::ranges::find(allowed, input(name).dtype) == allowed.end()) reject_type(name, allowed);
}

void Call::reject_type(Name name, std::initializer_list<DType> allowed) const {
  std::vector<std::string> names;
  for (const DType dtype : allowed) {
    if (dtype != DType::kAbsent && std::ranges::find(names, to_string(dtype)) == names.end()) {
      names.push_back(to_string(dtype));
    }
  }
  std::string expected = names.front();
  for (size_t i = 1; i < names.size(); ++i) expected += (i + 1 < names.size() ? ", " : " or ") + names[i];
  throw TypeError(label(name) + ": expected " + expected + ", got " + to_string(input(name).dtype));
}

const Tensor& Call::floats(Name name) const {
  expect_type(name, {DType::kFloat32, DType::kFloat16, DType::kBfloat16});
  return input(name);
}

const Tensor& Call::floats_like(Name name, Name other) const {
  const DType dtype = floats(other).dtype;
  if (input(name).dtype == dtype) return input(name);
  throw TypeError(label(name) + ": expected " + to_string(dtype) + ", the type of " + other.str() + ", got " +
                  to_string(input(name).dtype));
}

const Tensor& Call::integer_tensor(Name name) const {
  expect_type(name, {DType::kInt32, DType::kInt64});
  return input(name);
}

template <class T>
const T& Call::attribute(Name name) const {
  const Attribute& given = attributes_.at(op_.attribute_places[name]);
  if (const T* value = std::get_if<T>(&given)) return *value;
  throw TypeError(label(name) + ": expected " + kind_of(T{}) + ", got " + kind_of(given));
}

int64_t Call::integer(Name name) const { return attribute<int64_t>(name); }
float Call::real(Name name) const { return attribute<float>(name); }
const Dims& Call::integers(Name name) const { return attribute<Dims>(name); }

int64_t Call::integer(Name name, int64_t lowest, int64_t highest) const {
  const int64_t value = integer(name);
  if (value < lowest || value > highest) {
    reject(name, "a value in the range " + to_string(lowest) + " to " + to_string(highest), to_string(value));
  }
  return value;
}

void Call::expect_rank(Name name, size_t rank, std::string_view axes) const {
  const Tensor& tensor = input(name);
  if (tensor.rank() == rank) return;
  reject(name, "rank " + to_string(rank) + ", " + std::string(axes),
         "rank " + to_string(tensor.rank()) + ", shape " + to_string(tensor.shape));
}

void Call::expect_shape(Name name, const Dims& shape, std::string_view axes) const {
  if (input(name).shape != shape) reject(name, "shape " + described(shape, axes), to_string(input(name).shape));
}

Tensor Call::broadcast(Name name, const Dims& shape, std::string_view axes) const {
  const Tensor& tensor = input(name);
  if (!tensor.present()) return {};
  if (!broadcasts_to(tensor.shape, shape)) {
    reject(name, "a shape that broadcasts to " + described(shape, axes), to_string(tensor.shape));
  }
  return tensor.broadcast_to(shape);
}

Dims Call::widened_by(Name name, Dims shape) const {
  const Dims& own = input(name).shape;
  if (!host_.broadcasts_both_ways() || own.size() > shape.size()) return shape;
  for (size_t axis = 0, lacking = shape.size() - own.size(); axis < own.size(); ++axis) {
    if (shape[lacking + axis] == 1) shape[lacking + axis] = own[axis];
  }
  return shape;
}

DType Call::output_dtype(size_t index) const { return op_.outputs.at(index).dtype.value_or(inputs_[0].dtype); }

Tensor Call::output(Name name, const Dims& shape) {
  const size_t index = op_.output_places[name];
  const bool is_optional = op_.outputs.size() > 1 && op_.attribute_places["wanted"] != NameIndex::kNowhere;
  if (is_optional && (integer("wanted", 0, (1 << op_.outputs.size()) - 1) >> index & 1) == 0) return {};
  const DType dtype = output_dtype(index);
  const int64_t bytes = checked_product(element_count(shape), size_of(dtype));
  made_ |= 1U << index;
  void* data = host_.allocate(index, dtype, shape);
  if (data == nullptr && bytes > 0) return {};
  return Tensor::contiguous(data, dtype, shape);
}

}  // namespace ortops
