// What an operator declares, and what a front end gives it. Both front ends run any `Operator` the same way.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/isa.h"
#include "core/name.h"
#include "core/prepared.h"
#include "core/tensor.h"
#include "core/threads.h"
#include "core/tile_set.h"

namespace ortops {

// No operator has a string attribute: that alternative describes a value of any other kind, for the error.
using Attribute = std::variant<int64_t, float, Dims, std::string>;

class Call;

// ortops/_operators declares the same names, order and defaults; a test keeps the two equal.
struct Operator {
  struct Input {
    Name name;
    std::string_view alias;  // what ortops.torch calls it, if that differs
    int64_t since = 1;       // the revision that introduced it
  };
  struct Output {
    Name name;
    std::optional<DType> dtype;  // the type of the first input, if not given
  };
  struct Setting {
    Name name;
    Attribute fallback;
    std::string_view alias;
    int64_t since = 1;
  };

  // The highest `revision` of a node that its kernels compute correctly.
  [[nodiscard]] int64_t revision() const;

  const char* name;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Setting> attributes;
  // Checks everything, asks for the outputs and launches the kernel.
  void (*run)(Call&);
  // The registry fills these in.
  NameIndex input_places;
  NameIndex output_places;
  NameIndex attribute_places;
};

// A backward operator that takes `grad`, then all that `forward` takes, and by default computes its first output.
Operator gradient_of(Operator forward, const char* name, std::vector<Operator::Output> outputs, void (*run)(Call&));

// A front end's part of one call.
class Host : public Threads {
 public:
  // Contiguous memory for an output, or null if nobody takes it or the call is only being checked.
  virtual void* allocate(size_t output, DType dtype, const Dims& shape) = 0;
  // Runs `kernel(context)`, unless the call is only being checked.
  virtual void launch(void (*kernel)(void*), void* context) { kernel(context); }
  // Where to keep what is worked out from an input. Null unless that input is the same in every call.
  virtual Prepared* kept_for(size_t /*input*/) { return nullptr; }
  // Whether a mask may be larger than the scores along an axis where they have one element, as in ONNX's `Add`.
  [[nodiscard]] virtual bool broadcasts_both_ways() const { return false; }
};

// One call of an operator. Each accessor checks what it returns, and throws an error that names the argument.
class Call {
 public:
  Call(const Operator& op, const std::vector<Tensor>& inputs, const std::vector<Attribute>& attributes, Isa isa,
       TileSet tiles, Host& host)
      : op_(op), inputs_(inputs), attributes_(attributes), isa_(isa), tiles_(tiles), host_(host) {}

  // Errors leave this with the operator's name in front.
  void run();

  // It may be absent.
  [[nodiscard]] const Tensor& input(Name name) const { return inputs_.at(op_.input_places[name]); }
  [[nodiscard]] const Tensor& floats(Name name) const;  // float32, float16 or bfloat16
  [[nodiscard]] const Tensor& floats_like(Name name, Name other) const;
  [[nodiscard]] const Tensor& integer_tensor(Name name) const;

  [[nodiscard]] int64_t integer(Name name) const;
  [[nodiscard]] int64_t integer(Name name, int64_t lowest, int64_t highest) const;
  [[nodiscard]] bool flag(Name name) const { return integer(name, 0, 1) != 0; }
  [[nodiscard]] float real(Name name) const;
  [[nodiscard]] const Dims& integers(Name name) const;

  void expect_type(Name name, std::initializer_list<DType> allowed) const;
  void expect_rank(Name name, size_t rank, std::string_view axes) const;
  void expect_shape(Name name, const Dims& shape, std::string_view axes = {}) const;
  // The input as a view of that shape, or an absent tensor.
  [[nodiscard]] Tensor broadcast(Name name, const Dims& shape, std::string_view axes = {}) const;
  // `shape`, with each axis of one element as long as that of the input, if the host broadcasts both ways.
  [[nodiscard]] Dims widened_by(Name name, Dims shape) const;
  // Being cold moves the code that words an error out of the way of the checks.
  [[noreturn, gnu::cold]] void reject(Name name, const std::string& expected, const std::string& got) const;
  [[noreturn, gnu::cold]] void reject(Name name, const std::string& expected, float got) const;

  // Absent if the attribute `wanted` leaves this output out.
  Tensor output(Name name, const Dims& shape);

  // `make()`, which may read only this input and the attributes. For a constant input it runs once per kernel.
  template <class T, class Make>
  std::shared_ptr<const T> prepared(Name input, const Make& make) {
    Prepared* kept = host_.kept_for(op_.input_places[input]);
    return kept != nullptr ? kept->get<T>(make) : std::make_shared<const T>(make());
  }

  // What matrix products may use beyond the instruction set.
  [[nodiscard]] TileSet tiles() const { return tiles_; }

  template <class Args>
  void launch(const Kernel<Args>* kernels, const Args& args) {
    launch(kernels, args, isa_);
  }

  template <class Args>
  void launch(const Kernel<Args>* kernels, const Args& args, Isa isa) {
    struct Bound {
      Kernel<Args> kernel;
      const Args& args;
      Threads& threads;
    } bound{kernels[static_cast<size_t>(isa)], args, host_};
    host_.launch(
        [](void* context) {
          const Bound& call = *static_cast<Bound*>(context);
          call.kernel(call.args, call.threads);
        },
        &bound);
  }

 private:
  template <class T>
  const T& attribute(Name name) const;
  [[noreturn, gnu::cold]] void reject_type(Name name, std::initializer_list<DType> allowed) const;
  [[nodiscard]] std::string label(Name name) const;
  [[nodiscard]] DType output_dtype(size_t index) const;

  const Operator& op_;
  const std::vector<Tensor>& inputs_;
  const std::vector<Attribute>& attributes_;
  Isa isa_;
  TileSet tiles_;
  Host& host_;
  uint32_t made_ = 0;  // a bit per output
};

}  // namespace ortops
