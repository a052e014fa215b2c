#include "core/tile_set.h"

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

struct Entry {
  std::string_view name;
  Isa isa;
  bool (*is_present)();  // asked only if the processor has `isa`
};

bool always() { return true; }

#ifdef __x86_64__
struct Registers {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Zeros for a subleaf that the processor does not have.
Registers extended_features(unsigned subleaf) {
  Registers id;
  __get_cpuid_count(7, subleaf, &id.eax, &id.ebx, &id.ecx, &id.edx);
  return id;
}

bool has_bit(unsigned word, int bit) { return (word >> bit & 1) != 0; }
bool has_avx_vnni() { return has_bit(extended_features(1).eax, 4); }
bool has_avx512_vnni() { return has_bit(extended_features(0).ecx, 11); }
bool has_avx512_bf16() { return has_avx512_vnni() && has_bit(extended_features(1).eax, 5); }

bool has_amx() {
  Registers saved_state;
  asm("xgetbv" : "=a"(saved_state.eax), "=d"(saved_state.edx) : "c"(0));
  const unsigned features = extended_features(0).edx;
  return has_avx512_bf16() && has_bit(features, 22) && has_bit(features, 24) && has_bit(features, 25) &&
         has_bit(saved_state.eax, 17) && has_bit(saved_state.eax, 18) && request_amx_permission();
}

constexpr std::array kTable = {
    Entry{"baseline", Isa::kBaseline, always},
    Entry{"avx2", Isa::kAvx2, always},
    Entry{"avx_vnni", Isa::kAvx2, has_avx_vnni},
    Entry{"avx512", Isa::kAvx512, always},
    Entry{"avx512_vnni", Isa::kAvx512, has_avx512_vnni},
    Entry{"avx512_bf16", Isa::kAvx512, has_avx512_bf16},
    Entry{"amx", Isa::kAvx512, has_amx},
};
#else
constexpr std::array kTable = {Entry{"neon", Isa::kNeon, always}, Entry{"neon_dot", Isa::kNeon, has_arm_dot_product}};
#endif

TileSet named_tile_set(std::string_view name) {
  std::string choices;
  for (const TileSet tiles : supported_tile_sets()) {
    if (to_string(tiles) == name) return tiles;
    choices += (choices.empty() ? "" : ", ") + to_string(tiles);
  }
  throw ValueError("ORTOPS_MATMUL: expected one of " + choices + " on this processor, got '" + std::string(name) + "'");
}

}  // namespace

std::string to_string(TileSet tiles) { return std::string(kTable.at(static_cast<size_t>(tiles)).name); }

Isa isa_of(TileSet tiles) { return kTable.at(static_cast<size_t>(tiles)).isa; }

TileSet plain_tiles(Isa isa) {
  return static_cast<TileSet>(std::ranges::find(kTable, isa, &Entry::isa) - kTable.begin());
}

std::vector<TileSet> supported_tile_sets() {
  // CPUID traps in a virtual machine, so ask once.
  static const std::vector<TileSet> kSupported = [] {
    std::vector<TileSet> all;
    for (size_t index = 0; index < kTable.size(); ++index) {
      const Entry& entry = kTable.at(index);
      if (entry.isa <= supported_isas().back() && entry.is_present()) all.push_back(static_cast<TileSet>(index));
    }
    return all;
  }();
  return kSupported;
}

TileSet chosen_tile_set() {
  const std::string name = environment_variable("ORTOPS_MATMUL");
  const TileSet wanted = name.empty() ? supported_tile_sets().back() : named_tile_set(name);
  return environment_variable("ORTOPS_ISA").empty() ? wanted : plain_tiles(std::min(chosen_isa(), isa_of(wanted)));
}

}  // namespace ortops
