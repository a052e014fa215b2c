// Each tile's one instruction, and the table that picks a tile. An instruction beyond this file's instruction set is
// written in assembly, so the compiler can never use its feature elsewhere.
#include "gemm/register_loops.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

struct AsStored {
  // A quarter of the registers hold operands, and more where a line alone fills that quarter.
  static constexpr int kRows = kRegisters / 4 > kVectorsPerLine ? 6 : 2;
  static constexpr bool kConverts = false;
  static constexpr int kParts = 1;
  static constexpr int64_t kLines = kSegmentLines;
  static HWY_INLINE Words part(Words stored, int /*part*/) { return stored; }
  static constexpr int64_t word(int64_t line, int /*part*/) { return line; }
};

struct Float32 : AsStored {
  static constexpr Encoding kEncoding = Encoding::kFloat32;
  static HWY_INLINE Vec add(Vec sum, Words row, Words weights) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
    // Left to choose among the three forms, the compiler moves the sums from register to register.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(row.raw), "v"(weights.raw));
    return sum;
#else
    return hn::MulAdd(hn::BitCast(kF, row), hn::BitCast(kF, weights), sum);
#endif
  }
};

// Without hardware for bfloat16, the weights become float32 and the rows stay so.
struct WidenedBfloat16 : Float32 {
  static constexpr bool kConverts = true;
  static constexpr int kParts = 2;
  static constexpr int64_t kLines = kSegmentLines / 2;
  static HWY_INLINE Words part(Words stored, int part) {
    return part == 0 ? hn::ShiftLeft<16>(stored) : hn::And(stored, hn::Set(kI, ~0xFFFF));
  }
  static constexpr int64_t word(int64_t line, int part) { return 2 * line + part; }
};

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
// Without a dot product. In assembly, or the compiler regroups the additions and runs out of registers.
struct PlainInt8 : AsStored {
  static constexpr Encoding kEncoding = Encoding::kQuads;
  static constexpr int kRows = 4;
  static constexpr bool kConverts = true;
  static HWY_INLINE Words part(Words stored, int /*part*/) {
    return hn::Xor(stored, hn::Set(kI, static_cast<int32_t>(0x80808080)));
  }
  static HWY_INLINE Words start(Words row, Words weights) {
    Words pairs;
    asm volatile("vpmaddubsw %1, %2, %0" : "=v"(pairs.raw) : "v"(row.raw), "v"(weights.raw));
    return pairs;
  }
  static HWY_INLINE Words join(Words pairs, Words row, Words weights) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(pairs.raw) : "v"(start(row, weights).raw));
    return pairs;
  }
  static HWY_INLINE Words widen(Words sum, Words quads, Words steps) {
    asm volatile("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+v"(sum.raw), "+v"(quads.raw) : "v"(steps.raw));
    return sum;
  }
};
#else
// Without a dot product, both factors become 16-bit.
struct PlainInt8 : AsStored {
  static constexpr Encoding kEncoding = Encoding::kInt16;
  static constexpr bool kConverts = true;
  static constexpr int kParts = 2;
  static constexpr hn::Repartition<int16_t, FloatTag> kShorts{};
  static HWY_INLINE Words part(Words stored, int part) {
    const auto pairs = hn::BitCast(kShorts, stored);
    return hn::BitCast(kI, hn::ShiftRight<8>(part == 0 ? hn::ShiftLeft<8>(pairs) : pairs));
  }
  static constexpr int64_t word(int64_t line, int part) { return part * kSegmentLines + line; }
  static HWY_INLINE Words add(Words sum, Words row, Words weights) {
    return sum + hn::WidenMulPairwiseAdd(kI, hn::BitCast(kShorts, row), hn::BitCast(kShorts, weights));
  }
};
#endif

#if HWY_TARGET == HWY_AVX3
struct Avx512Vnni : AsStored {
  static constexpr Encoding kEncoding = Encoding::kUint8;
  static HWY_INLINE Words add(Words sum, Words row, Words weights) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(row.raw), "v"(weights.raw));
    return sum;
  }
};

struct Avx512Bf16 : AsStored {
  static constexpr Encoding kEncoding = Encoding::kBfloat16;
  static HWY_INLINE Vec add(Vec sum, Words row, Words weights) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(row.raw), "v"(weights.raw));
    return sum;
  }
};
#elif HWY_TARGET == HWY_AVX2
struct AvxVnni : AsStored {
  static constexpr Encoding kEncoding = Encoding::kUint8;
  static HWY_INLINE Words add(Words sum, Words row, Words weights) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(row.raw), "x"(weights.raw));
    return sum;
  }
};
#elif HWY_ARCH_ARM
struct NeonDot : AsStored {
  static constexpr Encoding kEncoding = Encoding::kInt8;
  static HWY_INLINE Words add(Words sum, Words row, Words weights) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(row.raw), "w"(weights.raw));
    return sum;
  }
};
#endif

}  // namespace

Tile tile_for([[maybe_unused]] TileSet tiles, DType weights) {
  if (weights == DType::kFloat32) return register_tile<Float32>(weights);
  const bool is_int8 = weights == DType::kInt8;
#if HWY_TARGET == HWY_AVX3
  if (tiles == TileSet::kAmx) return amx_tile(weights);
  if (is_int8 && tiles >= TileSet::kAvx512Vnni) return register_tile<Avx512Vnni>(weights);
  if (tiles == TileSet::kAvx512Bf16) return register_tile<Avx512Bf16>(weights);
#elif HWY_TARGET == HWY_AVX2
  if (is_int8 && tiles == TileSet::kAvxVnni) return register_tile<AvxVnni>(weights);
#elif HWY_ARCH_ARM
  if (is_int8 && tiles == TileSet::kNeonDot) return register_tile<NeonDot>(weights);
#endif
  return is_int8 ? register_tile<PlainInt8>(weights) : register_tile<WidenedBfloat16>(weights);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
