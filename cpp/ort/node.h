// One node of a session.
#pragma once

#include <mutex>
#include <vector>

#include "core/operator.h"
#include "core/turnout.h"
#include "ort/api.h"

namespace ortops::ort {

class Node {
 public:
  // Throws if the node is of a newer revision. Every other fault shows when it runs.
  Node(const Operator& op, const OrtApi& api, const OrtKernelInfo* info);

  // Several threads may be in here at once.
  OrtStatus* compute(OrtKernelContext* context) const noexcept;

 private:
  const Operator& op_;
  const OrtApi& api_;
  Isa isa_;
  TileSet tiles_;
  mutable Turnout turnout_;
  std::vector<Attribute> attributes_;
  // By input, and absent for one that varies. Most inputs are constant, and asking the runtime for one is slow.
  std::vector<Tensor> constants_;
  mutable std::vector<Prepared> prepared_;  // by input
  // The constants, with the other inputs of some run. One that finds the lock taken makes a copy of its own.
  mutable std::vector<Tensor> inputs_;
  mutable std::mutex using_inputs_;
};

}  // namespace ortops::ort
