// The choice of instruction set. Each `*.simd.cc` file is compiled once for each, into a namespace of its name.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/threads.h"

namespace ortops {

// ORTOPS_DECLARE_KERNEL(name, Args) declares `void name(const Args&, Threads&)` in every namespace, and
// `name_kernels`, the table of them by Isa.
#ifdef __x86_64__
enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

#define ORTOPS_DECLARE_KERNEL(name, Args)        \
  namespace baseline {                           \
  void name(const Args& args, Threads& threads); \
  }                                              \
  namespace avx2 {                               \
  void name(const Args& args, Threads& threads); \
  }                                              \
  namespace avx512 {                             \
  void name(const Args& args, Threads& threads); \
  }                                              \
  inline constexpr Kernel<Args> name##_kernels[] = {baseline::name, avx2::name, avx512::name}
#else
enum class Isa : uint8_t { kNeon };

#define ORTOPS_DECLARE_KERNEL(name, Args)        \
  namespace neon {                               \
  void name(const Args& args, Threads& threads); \
  }                                              \
  inline constexpr Kernel<Args> name##_kernels[] = {neon::name}
#endif

template <class Args>
using Kernel = void (*)(const Args&, Threads&);

std::string to_string(Isa isa);

// What this processor and operating system can run, slowest first.
std::vector<Isa> supported_isas();

// The fastest one that the environment variable ORTOPS_ISA allows. Throws ValueError for an unknown name.
Isa chosen_isa();

}  // namespace ortops
