// Prints what this machine can do at best on the given number of threads: GFLOP/s of FMA, GB/s of memory reads, and
// GOP/s of 8-bit dot products in vector registers, or 0 without them.
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

namespace {

#ifdef __AVX512F__
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif
using Vector = float __attribute__((vector_size(kVectorBytes)));

volatile float sink = 1;

// New threads can start on one core, and stay there for longer than a measurement.
void pin_to_own_core(int thread) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof(allowed), &allowed);
  int rank = thread % CPU_COUNT(&allowed);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed) && rank-- != 0) CPU_CLR(core, &allowed);
  }
  sched_setaffinity(0, sizeof(allowed), &allowed);
}

template <class Work>
double best_seconds(int threads, const Work& work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 15; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int thread = 0; thread < threads; ++thread) {
      pool.emplace_back([&, thread] {
        pin_to_own_core(thread);
        work(thread);
      });
    }
    for (std::thread& thread : pool) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

double gflops(int threads) {
  constexpr int kChains = 12;
  constexpr int kSteps = 20'000'000;
  const double seconds = best_seconds(threads, [](int) {
    const Vector factor = Vector{} + sink * 0.37F;
    Vector sums[kChains];
    for (Vector& sum : sums) sum = Vector{} + sink;
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = sum * factor + factor;
    }
    for (const Vector& sum : sums) sink = sum[0] + sum[kVectorBytes / sizeof(float) - 1];
  });
  return 2e-9 * threads * kChains * kSteps * (kVectorBytes / sizeof(float)) / seconds;
}

double dot_product_gops([[maybe_unused]] int threads) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  constexpr int kChains = 12;
  constexpr int kSteps = 20'000'000;
  const double seconds = best_seconds(threads, [](int) {
    const Vector factor = Vector{} + sink;
    Vector sums[kChains] = {};
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (Vector& sum : sums) {
#ifdef __AVX512VNNI__
        asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(factor));
#else
        asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(factor));
#endif
      }
    }
  });
  return 2e-9 * threads * kChains * kSteps * kVectorBytes / seconds;
#else
  return 0;
#endif
}

double gigabytes_per_second(int threads) {
  constexpr size_t kStreams = 4;
  constexpr size_t kLength = (size_t{64} << 20) / kVectorBytes;
  const std::vector<Vector> data(threads * kStreams * kLength, Vector{} + 1);
  const double seconds = best_seconds(threads, [&](int thread) {
    Vector sums[kStreams] = {};
    for (size_t i = 0; i < kLength; ++i) {
      for (size_t stream = 0; stream < kStreams; ++stream)
        sums[stream] += data[(thread * kStreams + stream) * kLength + i];
    }
    for (const Vector& sum : sums) sink = sum[0] + sum[kVectorBytes / sizeof(float) - 1];
  });
  return 1e-9 * static_cast<double>(data.size() * kVectorBytes) / seconds;
}

}  // namespace

int main(int, char** arguments) {
  const int threads = std::stoi(arguments[1]);
  std::printf("%f %f %f\n", gflops(threads), gigabytes_per_second(threads), dot_product_gops(threads));
}
