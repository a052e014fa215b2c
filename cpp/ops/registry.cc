#include "ops/registry.h"

namespace ortops {

const std::vector<Operator>& operators() {
  static const std::vector<Operator> kAll = [] {
    std::vector<Operator> all;
    for (const auto& family : {attention_operators(), deformable_attention_operators(), softmax_dropout_operators(),
                               dropout_operators(), kl_div_operators(), unpadding_operators(), layer_operators()}) {
      all.insert(all.end(), family.begin(), family.end());
    }
    for (Operator& op : all) {
      op.input_places = NameIndex(op.inputs);
      op.output_places = NameIndex(op.outputs);
      op.attribute_places = NameIndex(op.attributes);
    }
    return all;
  }();
  return kAll;
}

}  // namespace ortops
