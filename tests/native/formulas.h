// What several references share.
#pragma once

#include <vector>

#include "check.h"

namespace ortops::tests {

// Dropout, with settings that are drawn and written into the arguments.
class Dropping {
 public:
  Dropping(Draw& draw, Arguments& arguments, bool active);

  [[nodiscard]] bool keeps(int64_t element) const;
  [[nodiscard]] double factor(int64_t element) const { return keeps(element) ? 1 / (1 - double{p_}) : 0; }

 private:
  float p_;
  int64_t seed_;
  int64_t offset_;
};

// All zeros if every logit is minus infinity.
std::vector<double> softmax(std::vector<double> logits);

// The gradient of the logits, given that of their softmax.
Sums softmax_gradient(const std::vector<double>& weights, const Sums& grad);

// The rows of a [B, S, ...] array that the bools `tokens` mark, as [1, T, ...].
Array packed(const Array& padded, const Array& tokens);

}  // namespace ortops::tests
