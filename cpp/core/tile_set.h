// The choice of tiles for large matrix products. They use processor features that nothing else does, so they have a
// table of their own: each set extends an instruction set, and adds no build of the other kernels.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/isa.h"

namespace ortops {

// Slowest first. One that extends AVX-512 also has the features of those before it.
#ifdef __x86_64__
enum class TileSet : uint8_t { kBaseline, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx };
#else
enum class TileSet : uint8_t { kNeon, kNeonDot };
#endif

std::string to_string(TileSet tiles);

// The instruction set that it extends.
Isa isa_of(TileSet tiles);

// The set that uses nothing beyond `isa`.
TileSet plain_tiles(Isa isa);

// What this processor and operating system can run.
std::vector<TileSet> supported_tile_sets();

// The one that ORTOPS_MATMUL names, or else the fastest, as far as ORTOPS_ISA allows. Throws ValueError for a name that
// is unknown or that this processor cannot run.
TileSet chosen_tile_set();

}  // namespace ortops
