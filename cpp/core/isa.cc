#include "core/isa.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "core/errors.h"
#include "core/system.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ortops {
namespace {

#ifdef __x86_64__
constexpr std::array<std::string_view, 3> kNames = {"baseline", "avx2", "avx512"};
constexpr std::string_view kChoices = "baseline, avx2 or avx512 on x86-64";

// Highway's targets may use each of these. The builtin also checks that the system saves the registers.
Isa detect() {
  std::array<unsigned, 4> id{};
  const bool f16c = __get_cpuid(1, id.data(), &id[1], &id[2], &id[3]) != 0 && (id[2] & bit_F16C) != 0;
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi") &&
        __builtin_cpu_supports("bmi2"))) {
    return Isa::kBaseline;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512cd");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
}
#else
constexpr std::array<std::string_view, 1> kNames = {"neon"};
constexpr std::string_view kChoices = "baseline or neon on aarch64";

Isa detect() { return Isa::kNeon; }
#endif

// CPUID traps in a virtual machine, so ask once.
Isa fastest() {
  static const Isa kFastest = detect();
  return kFastest;
}

}  // namespace

std::string to_string(Isa isa) { return std::string(kNames.at(static_cast<size_t>(isa))); }

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
  for (int isa = 0; isa <= static_cast<int>(fastest()); ++isa) isas.push_back(static_cast<Isa>(isa));
  return isas;
}

Isa chosen_isa() {
  const std::string cap = environment_variable("ORTOPS_ISA");
  if (cap.empty()) return fastest();
  if (cap == "baseline") return Isa{};
  const auto* found = std::ranges::find(kNames, cap);
  if (found == kNames.end()) {
    throw ValueError("ORTOPS_ISA: expected " + std::string(kChoices) + ", got '" + cap + "'");
  }
  return std::min(fastest(), static_cast<Isa>(found - kNames.begin()));
}

}  // namespace ortops
