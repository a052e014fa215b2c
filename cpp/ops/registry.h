// Every operator of the domain.
#pragma once

#include <vector>

#include "core/operator.h"

namespace ortops {

const std::vector<Operator>& operators();

// Each folder's check.cc defines one of these.
std::vector<Operator> attention_operators();
std::vector<Operator> deformable_attention_operators();
std::vector<Operator> softmax_dropout_operators();
std::vector<Operator> dropout_operators();
std::vector<Operator> kl_div_operators();
std::vector<Operator> unpadding_operators();
std::vector<Operator> layer_operators();

}  // namespace ortops
