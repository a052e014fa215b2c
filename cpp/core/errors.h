// What bad input throws. Python shows these as its exceptions of the same names.
#pragma once

#include <stdexcept>

namespace ortops {

struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

}  // namespace ortops
