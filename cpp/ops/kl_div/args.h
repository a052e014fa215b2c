// Checked arguments of KLDiv, KLDivLogits and their gradients.
#pragma once

#include "core/isa.h"
#include "core/tensor.h"

namespace ortops {

struct KLDivArgs {
  Tensor input;   // or the student; a view with the shape of the terms
  Tensor target;  // or the teacher; likewise
  bool log_target = false;
  float temperature = 1;
  bool reduces = true;
  double divisor = 1;  // of the sum of the terms
  Tensor loss;
  // Backward only. Each gradient has its argument's own shape, and may be absent.
  Tensor grad;
  Tensor grad_input;
  Tensor grad_target;
};

ORTOPS_DECLARE_KERNEL(kl_div, KLDivArgs);
ORTOPS_DECLARE_KERNEL(kl_div_grad, KLDivArgs);
ORTOPS_DECLARE_KERNEL(kl_div_logits, KLDivArgs);
ORTOPS_DECLARE_KERNEL(kl_div_logits_grad, KLDivArgs);

}  // namespace ortops
