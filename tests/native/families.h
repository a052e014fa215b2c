// Each of these draws one case, works out its results in double precision, and checks it forward and backward.
#pragma once

#include "draw.h"

namespace ortops::tests {

void test_attention(Draw& draw);
void test_deformable_attention(Draw& draw);
void test_softmax_dropout(Draw& draw);
void test_dropout(Draw& draw);
void test_large_dropout(Draw& draw);
void test_dropout_mask(Draw& draw);
void test_kl_div(Draw& draw);
void test_kl_div_logits(Draw& draw);

// Not an operator: affinity and quotas, on made-up systems.
void test_usable_cores(Draw& draw);

}  // namespace ortops::tests
