// Tests every operator with no Python and no ONNX Runtime, so that sanitizers and emulators can run it.
// Usage: native_tests quick|full [FAMILY [CASE]]
#include <csignal>
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "check.h"
#include "families.h"

namespace ortops::tests {
namespace {

struct Family {
  const char* name;
  void (*test)(Draw&);
  int64_t quick_cases;
  int64_t full_cases;
  int64_t budget;
};

constexpr Family kFamilies[] = {
    {"attention", test_attention, 120, 1200, 200'000},
    {"rounded_attention", test_rounded_attention, 60, 600, 600'000},
    {"unpadded_attention", test_unpadded_attention, 80, 800, 600'000},
    {"unpadding", test_unpadding, 60, 200, 600'000},
    {"deformable_attention", test_deformable_attention, 60, 600, 100'000},
    {"softmax_dropout", test_softmax_dropout, 40, 400, 100'000},
    {"dropout", test_dropout, 20, 200, 150'000},
    {"large_dropout", test_large_dropout, 0, 1, 0},
    {"dropout_mask", test_dropout_mask, 10, 100, 1'000'000},
    {"kl_div", test_kl_div, 40, 400, 100'000},
    {"kl_div_logits", test_kl_div_logits, 40, 400, 100'000},
    {"linear", test_linear, 60, 600, 1'500'000},
    {"feed_forward", test_feed_forward, 30, 300, 2'000'000},
    {"norm", test_norm, 15, 150, 100'000},
    {"rotary", test_rotary, 20, 200, 100'000},
    {"embedding", test_embedding, 20, 200, 100'000},
    {"usable_cores", test_usable_cores, 1, 1, 0},
    {"turnout", test_turnout, 1, 1, 0},
    {"spares", test_spares, 10, 10, 0},
};
// In full mode, some cases get a larger budget.
constexpr int64_t kEveryLargeCase = 10;
constexpr int64_t kMoreBudget = 20;

std::string current_case;
struct sigaction former_actions[NSIG];

void report(const char* fault) {
  static_cast<void>(std::fprintf(stderr, "FAILED %s: %s\n%s", current_case.c_str(), fault, current_call().c_str()));
}

// Names the case, then leaves the signal to the sanitizer or the system.
void report_crash(int signal) {
  report("crashed");
  sigaction(signal, &former_actions[signal], nullptr);
}

int run(const std::vector<std::string>& arguments) {
  const bool full = arguments[0] == "full";
  int64_t failures = 0;
  int64_t total = 0;
  for (const Family& family : kFamilies) {
    if (arguments.size() > 1 && arguments[1] != family.name) continue;
    for (int64_t index = 0; index < (full ? family.full_cases : family.quick_cases); ++index) {
      if (arguments.size() > 2 && arguments[2] != std::to_string(index)) continue;
      current_case = arguments[0] + " " + family.name + " " + std::to_string(index);
      Draw draw(index, family.budget * (full && index % kEveryLargeCase == 0 ? kMoreBudget : 1));
      ++total;
      try {
        family.test(draw);
      } catch (const std::exception& error) {
        report(error.what());
        ++failures;
      }
    }
  }
  current_case = "the suite";
  check_the_comparison();
  if (arguments.size() == 1) check_coverage();
  std::string summary = std::to_string(total - failures) + " of " + std::to_string(total) + " cases pass on";
  for (const Isa isa : isas_to_test()) summary += " " + to_string(isa);
  summary += ", with the tiles";
  for (const TileSet tiles : tile_sets_to_test(true)) summary += " " + to_string(tiles);
  std::puts(summary.c_str());
  return failures == 0 && total > 0 ? 0 : 1;
}

}  // namespace
}  // namespace ortops::tests

int main(int count, char** words) {
  using namespace ortops::tests;
  const std::vector<std::string> arguments(words + 1, words + count);
  if (arguments.empty() || arguments.size() > 3 || (arguments[0] != "quick" && arguments[0] != "full")) {
    static_cast<void>(std::fputs("Usage: native_tests quick|full [FAMILY [CASE]]\n", stderr));
    return 2;
  }
  struct sigaction action = {};
  action.sa_handler = report_crash;
  for (const int signal : {SIGSEGV, SIGILL, SIGFPE, SIGABRT}) sigaction(signal, &action, &former_actions[signal]);
  try {
    return run(arguments);
  } catch (const std::exception& error) {
    report(error.what());
    return 1;
  }
}
