#include "core/turnout.h"

#include <latch>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "families.h"

namespace ortops::tests {
namespace {

// A loop with work for that many threads, on a pool whose threads all arrive in time.
void run_loop(Turnout& turnout, int64_t useful, int64_t pool) {
  const int64_t offered = turnout.to_offer(useful);
  if (!turnout.learns_from(offered)) return;
  const int64_t threads = std::min(pool, offered);
  std::latch arrivals(threads);
  Headcount count([](void* latch, size_t) { static_cast<std::latch*>(latch)->arrive_and_wait(); }, &arrivals);
  std::vector<std::thread> workers;
  for (int64_t i = 0; i < threads; ++i) workers.emplace_back(Headcount::slot, &count, i);
  for (std::thread& worker : workers) worker.join();
  turnout.record(offered, count.came());
}

void expect_threads(const char* situation, int64_t expected, int64_t found) {
  if (found != expected) {
    throw std::runtime_error(std::string(situation) + ": expected " + std::to_string(expected) + " threads, got " +
                             std::to_string(found));
  }
}

}  // namespace

void test_turnout(Draw& /*draw*/) {
  constexpr int64_t kCores = 16;
  Turnout turnout(kCores);
  const auto settle = [&](int64_t pool) {
    for (int run = 0; run < 4; ++run) run_loop(turnout, turnout.expected(), pool);
    return turnout.expected();
  };
  for (int run = 0; run < 4; ++run) run_loop(turnout, 3, kCores);
  expect_threads("after small jobs", kCores, turnout.expected());
  expect_threads("a small pool", 4, settle(4));
  expect_threads("slots for a large job", kCores, turnout.to_offer(1000));
  std::set<size_t> shares;
  Runs runs{[](void* seen, size_t share) { static_cast<std::set<size_t>*>(seen)->insert(share % 4); }, &shares,
            turnout.spacing(kCores)};
  for (const size_t first_slot : {0, 4, 8, 12}) Runs::slot(&runs, first_slot);
  expect_threads("starting on shares of their own", 4, std::ssize(shares));
  expect_threads("a pool that is busy with other runs", 4, settle(1));
  expect_threads("threads that came late before", 9, settle(9));
  expect_threads("a thread for each core", kCores, settle(kCores));

  Headcount one_thread([](void*, size_t) {}, nullptr);
  for (size_t slot = 0; slot < 5; ++slot) Headcount::slot(&one_thread, slot);
  expect_threads("slots in turn", 1, one_thread.came());
}

}  // namespace ortops::tests
