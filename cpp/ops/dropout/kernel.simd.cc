// output = input / (1 - p) where the element is kept, else 0, even for NaN. One read and one write; the bits are made
// in registers and never stored.
#include <algorithm>

#include "ops/dropout/args.h"
#include "simd/blocks.h"
#include "simd/flat.h"
#include "simd/philox.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

void dropout(const DropoutArgs& args, Threads& threads) {
  const FlatInput input(args.input);
  const FlatOutput output(args.output);
  if (!output.present()) return;
  for_each_piece(threads, args.input.size(), 12, [&](int64_t, int64_t first, int64_t count) {
    HWY_ALIGN float piece[kPiece];
    input.prefetch(first + count, count);
    apply_dropout(args.dropout, first, count, input.read(first, count, piece), piece, args.mask);
    output.write(first, count, piece);
  });
}

void dropout_mask(const DropoutMaskArgs& args, Threads& threads) {
  if (args.output.data == nullptr || args.elements == 0) return;
  auto* bytes = static_cast<uint8_t*>(args.output.data);
  const int64_t size = args.output.size();
  for_each_piece(threads, size, 48,
                 [&](int64_t, int64_t first, int64_t count) { mask_bytes(args.dropout, first, count, bytes + first); });
  bytes[size - 1] &= low_bits(args.elements - 8 * (size - 1));
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
