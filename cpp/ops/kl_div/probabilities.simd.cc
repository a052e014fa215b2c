// term = p * (log p - input), where the target is p or log p. Where p is 0, the term and both gradients are 0.
//
// One read of each argument, and one write of each result. Pieces are summed in float32 and added in float64.
#include "ops/kl_div/loss.h"
#include "simd/flat.h"
#include "simd/math.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr double kCyclesPerVector = 20;

struct Term {
  Vec probability;
  Vec log_ratio;

  [[nodiscard]] HWY_INLINE Vec unless_impossible(Vec value) const {
    return hn::IfThenZeroElse(probability == zeros(), value);
  }
};

class Terms {
 public:
  explicit Terms(const KLDivArgs& args) : input_(args.input), target_(args.target), log_target_(args.log_target) {}

  // Calls `body(term_at)`, where `term_at(index, lanes)` gives the terms of this piece.
  template <class Body>
  HWY_INLINE void visit(int64_t first, int64_t count, const Body& body) const {
    HWY_ALIGN float buffers[2][kPiece];
    const float* input = input_.read(first, count, buffers[0]);
    const float* target = target_.read(first, count, buffers[1]);
    if (log_target_) {
      body([&](int64_t i, auto lanes) ORTOPS_INLINE {
        return Term{exp(lanes.load(target + i)), lanes.load(target + i) - lanes.load(input + i)};
      });
    } else {
      body([&](int64_t i, auto lanes) ORTOPS_INLINE {
        return Term{lanes.load(target + i), log_of_nonzero(lanes.load(target + i)) - lanes.load(input + i)};
      });
    }
  }

 private:
  FlatInput input_;
  FlatInput target_;
  bool log_target_;
};

}  // namespace

void kl_div(const KLDivArgs& args, Threads& threads) {
  if (!args.loss.present()) return;
  const Terms terms(args);
  const FlatOutput output(args.loss);
  std::vector<double> sums(ceil_div(args.input.size(), kTaskElements));
  for_each_piece(
      threads, args.input.size(), kCyclesPerVector, [&](int64_t task, int64_t first, int64_t count) ORTOPS_INLINE {
        terms.visit(first, count, [&](const auto& term_at) ORTOPS_INLINE {
          const auto loss_at = [&](int64_t i, auto lanes) ORTOPS_INLINE {
            const Term term = term_at(i, lanes);
            return term.unless_impossible(term.probability * term.log_ratio);
          };
          if (args.reduces) {
            sums[task] += hn::GetLane(sum_along(Row{0, count}, loss_at));
            return;
          }
          HWY_ALIGN float losses[kPiece];
          for_each_vector(count, [&](int64_t i, auto lanes) ORTOPS_INLINE { store(loss_at(i, lanes), losses + i); });
          output.write(first, count, losses);
        });
      });
  if (args.reduces) write_loss(args, sums, threads);
}

void kl_div_grad(const KLDivArgs& args, Threads& threads) {
  const Terms terms(args);
  const FlatInput incoming(args.grad);
  const FlatOutput grad_input(args.grad_input, args.input.shape);
  const FlatOutput grad_target(args.grad_target, args.input.shape);
  for_each_piece(threads, args.input.size(), kCyclesPerVector,
                 [&](int64_t, int64_t first, int64_t count) ORTOPS_INLINE {
                   HWY_ALIGN float buffer[kPiece];
                   HWY_ALIGN float result[kPiece];
                   const float* grad = incoming.read(first, count, buffer);
                   terms.visit(first, count, [&](const auto& term_at) ORTOPS_INLINE {
                     const auto write = [&](const FlatOutput& output, const auto& slope_of) ORTOPS_INLINE {
                       if (!output.present()) return;
                       for_each_vector(count, [&](int64_t i, auto lanes) ORTOPS_INLINE {
                         const Term term = term_at(i, lanes);
                         store(term.unless_impossible(slope_of(term) * lanes.load(grad + i)), result + i);
                       });
                       output.write(first, count, result, static_cast<float>(1 / args.divisor));
                     };
                     write(grad_input, [](const Term& term) ORTOPS_INLINE { return hn::Neg(term.probability); });
                     write(grad_target, [&](const Term& term) ORTOPS_INLINE {
                       const Vec slope = term.log_ratio + splat(1);
                       return args.log_target ? slope * term.probability : slope;
                     });
                   });
                 });
  grad_input.finish(threads);
  grad_target.finish(threads);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
