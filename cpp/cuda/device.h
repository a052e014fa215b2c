// What a front end needs to run an operator on a CUDA device. It includes no CUDA header.
#pragma once

#include <any>
#include <array>
#include <cstdint>
#include <functional>

namespace ortops::cuda {

struct Device {
  int index;
  void* stream;
  bool deterministic;  // whether sums must keep one order, at a cost in time
  // Memory that stays valid for all that this call puts on the stream.
  std::function<void*(int64_t bytes)> scratch;
};

inline constexpr std::array kOperators = {"DeformableAttention", "DeformableAttentionGrad"};

// Puts an operator on the stream, given a pointer to its checked arguments. It does not wait for the device.
void launch(const std::any& args, const Device& device);

}  // namespace ortops::cuda
