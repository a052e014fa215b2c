#include "check.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <stdexcept>

#include "host.h"
#include "ops/registry.h"

namespace ortops::tests {
namespace {

// Of the largest magnitude. It leaves room for the rounding of scores near 30, which an exponential passes on.
constexpr double kFloat32Error = 0x1p-17;

std::string call_in_progress;
std::vector<const Operator*> checked_on_threads;

const char* spelling(const char* name) { return name; }
const char* spelling(Name name) { return name.c_str(); }

template <class Entry>
size_t index_of(const std::vector<Entry>& entries, const std::string& name) {
  for (size_t index = 0; index < entries.size(); ++index) {
    if (spelling(entries[index].name) == name) return index;
  }
  throw std::logic_error("nothing is named " + name);
}

std::string text_of(double number) {
  char text[32];
  static_cast<void>(std::snprintf(text, sizeof(text), "%.9g", number));
  return text;
}

std::string described(const Arguments& arguments) {
  std::string text;
  for (const auto& [name, array] : arguments.inputs) {
    if (array.present()) text += "\n  " + name + ": " + to_string(array.dtype) + to_string(array.shape);
  }
  for (const auto& [name, value] : arguments.attributes) {
    text += "\n  " + name + " = ";
    if (const auto* integer = std::get_if<int64_t>(&value)) text += std::to_string(*integer);
    if (const auto* real = std::get_if<float>(&value)) text += text_of(*real);
    if (const auto* list = std::get_if<Dims>(&value)) text += to_string(*list);
  }
  return text;
}

// A processor converts to float16 subnormals whatever its flush-to-zero flag says. Some versions of QEMU obey the flag.
bool emulator_flushes_float16() {
  float half = 1;
#ifdef __x86_64__
  if (supported_isas().back() == Isa::kBaseline) return false;
  constexpr uint32_t kFlushing = 0x9F80;
  uint32_t saved = 0;
  asm volatile("stmxcsr %1; ldmxcsr %2; vcvtps2ph $0, %3, %0; ldmxcsr %1; vcvtph2ps %0, %0"
               : "=&x"(half), "+m"(saved)
               : "m"(kFlushing), "x"(0x1p-20F));
#endif
  return half == 0;
}

// Empty if they agree.
std::string difference(const Array& got, const Sums& expected) {
  if (got.dtype != expected.dtype || got.shape != expected.shape) {
    return "expected " + to_string(expected.dtype) + to_string(expected.shape) + ", got " + to_string(got.dtype) +
           to_string(got.shape);
  }
  double largest = 0;
  for (const double magnitude : expected.magnitudes) largest = std::fmax(largest, magnitude);
  double absolute = got.dtype == DType::kUint8 ? 0 : kFloat32Error * largest + 0x1p-120;
  double relative = got.dtype == DType::kBfloat16 ? 0x1p-8 : 0;
  if (got.dtype == DType::kFloat16) {
    absolute += emulator_flushes_float16() ? 0x1p-14 : 0x1p-24;
    relative = 0x1p-11;
  }
  for (int64_t i = 0; i < got.size(); ++i) {
    const double value = got.values[i];
    const double right = expected.values[i];
    const bool overflows = got.dtype == DType::kFloat16 && right + absolute >= 65520 && value > 65504;
    const bool close = std::abs(value - right) <= absolute + relative * std::abs(right);
    if (!close && !overflows && !(std::isnan(value) && std::isnan(right))) {
      return "element " + std::to_string(i) + " should be " + text_of(right) + ", not " + text_of(value);
    }
  }
  return {};
}

void run(const Operator& op, const Arguments& arguments, TileSet tiles, GuardedHost& host, Draw layout) {
  std::vector<Tensor> inputs(op.inputs.size());
  for (const auto& [name, array] : arguments.inputs) inputs[index_of(op.inputs, name)] = host.place(array, layout);
  std::vector<Attribute> attributes;
  for (const Operator::Setting& setting : op.attributes) attributes.push_back(setting.fallback);
  for (const auto& [name, value] : arguments.attributes) attributes[index_of(op.attributes, name)] = value;
  Call(op, inputs, attributes, isa_of(tiles), tiles, host).run();
}

Array read(const Tensor& output) {
  Array array(output.dtype, output.shape);
  for (int64_t i = 0; i < array.size(); ++i) array.values[i] = load(output.dtype, output.data, i);
  return array;
}

bool same_bits(const Tensor& a, const Tensor& b) {
  return a.shape == b.shape && (a.size() == 0 || std::memcmp(a.data, b.data, a.size() * size_of(a.dtype)) == 0);
}

}  // namespace

Sums Sums::transposed(const Dims& perm) const {
  Sums result = *this;  // only the largest magnitude counts, so their order does not
  static_cast<Array&>(result) = Array::transposed(perm);
  return result;
}

void Arguments::input(const std::string& name, const Array& array) { inputs.emplace_back(name, array); }
void Arguments::set(const std::string& name, const Attribute& value) { attributes.emplace_back(name, value); }

std::vector<Array> check(const std::string& op, Arguments arguments, const std::vector<Sums>& expected, Draw& draw,
                         int64_t wanted) {
  const Operator& definition = operators()[index_of(operators(), op)];
  const size_t count = definition.outputs.size();
  if (std::ranges::count(definition.attributes, Name("wanted"), &Operator::Setting::name) > 0)
    arguments.set("wanted", wanted);
  const Draw layout(draw.bits(), 0);
  const auto limit = Draw(layout).among<int64_t>({3, 8, 64});
  std::vector<Array> results(count);
  for (const TileSet tiles : tile_sets_to_test(arguments.on_every_tile_set)) {
    call_in_progress = op + " on " + to_string(tiles) + described(arguments) + "\n";
    GuardedHost alone(count, 1, Guard::kAfter);
    GuardedHost together(count, limit, Guard::kBefore);
    run(definition, arguments, tiles, alone, layout);
    run(definition, arguments, tiles, together, layout);
    if (together.used_threads) checked_on_threads.push_back(&definition);
    for (size_t i = 0; i < count; ++i) {
      results[i] = read(alone.outputs[i]);
      std::string fault;
      if (!same_bits(alone.outputs[i], together.outputs[i])) fault = "the bits differ between one thread and several";
      if (fault.empty() && (wanted >> i & 1) != 0 && expected[i].present()) fault = difference(results[i], expected[i]);
      if (!fault.empty()) throw std::runtime_error(definition.outputs[i].name.str() + ": " + fault);
    }
  }
  return results;
}

void check_the_comparison() {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBfloat16}) {
    Sums one(dtype, {1});
    one.add(0, 1);
    for (const double wrong : {0.0, std::nan(""), HUGE_VAL, dtype == DType::kFloat32 ? 1.00002 : 1.008}) {
      if (difference(Array(dtype, {1}, wrong), one).empty()) throw std::logic_error(text_of(wrong) + " passes for 1");
    }
  }
}

std::vector<Isa> isas_to_test() {
  std::vector<Isa> isas = supported_isas();
  const std::string only = ORTOPS_ONLY_ISA;
  std::erase_if(isas, [&](Isa isa) { return !only.empty() && to_string(isa) != only; });
  if (isas.empty()) throw std::runtime_error("this processor lacks " + only);
  return isas;
}

std::vector<TileSet> tile_sets_to_test(bool with_features) {
  const std::vector<Isa> isas = isas_to_test();
  std::vector<TileSet> sets = supported_tile_sets();
  std::erase_if(sets, [&](TileSet tiles) {
    return std::ranges::count(isas, isa_of(tiles)) == 0 || (!with_features && tiles != plain_tiles(isa_of(tiles)));
  });
  return sets;
}

const std::string& current_call() { return call_in_progress; }

void check_coverage() {
  call_in_progress.clear();
  for (const Operator& op : operators()) {
    if (std::ranges::find(checked_on_threads, &op) == checked_on_threads.end()) {
      throw std::logic_error(std::string("no case ran ") + op.name + " on several threads");
    }
  }
}

}  // namespace ortops::tests
