#include "ops/registry.h"

namespace ortops {

const std::vector<Operator>& operators() {
  static const std::vector<Operator> kAll = [] {
    std::vector<Operator> all;
    for (const auto& family : {attention_operators(), deformable_attention_operators(), softmax_dropout_operators(),
                               dropout_operators(), kl_div_operators(), unpadding_operators(), layer_operators()}) {
      all.insert(all.end(), family.begin(), family.end());
    }
    return all;
  }();
  return kAll;
}

}  // namespace ortops
