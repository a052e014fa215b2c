#include "core/dropout.h"

#include <cmath>

namespace ortops {

Dropout read_dropout(const Call& call, bool needs_seed) {
  const float p = call.real("dropout_p");
  if (std::isnan(p) || p < 0 || p > 1) call.reject("dropout_p", "a probability between 0 and 1", p);
  Dropout dropout{
      .offset = static_cast<uint64_t>(call.integer("offset")),
      .threshold = static_cast<uint32_t>(std::nearbyint(p * 65536)),
      .scale = p == 1 ? 0 : static_cast<float>(1 / (1 - static_cast<double>(p))),
  };
  if (call.input("seed").present() || (needs_seed && p != 0)) {
    call.expect_type("seed", {DType::kInt64});
    const Tensor& seed = call.input("seed");
    if (seed.size() != 1) call.reject("seed", "one element", "shape " + to_string(seed.shape));
    if (seed.data != nullptr) dropout.seed = *static_cast<const uint64_t*>(seed.data);
  }
  return dropout;
}

}  // namespace ortops
