#include "core/system.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#endif

#ifdef __linux__
#include <dirent.h>
#include <malloc.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <memory>
#include <string_view>
#include <vector>

namespace ortops {

#ifdef __linux__
namespace {

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

// Empty if it cannot be read.
std::string content_of(const std::string& path) {
  std::string text;
  std::FILE* file = std::fopen(path.c_str(), "re");
  if (file == nullptr) return text;
  std::array<char, 4096> block{};
  while (std::feof(file) == 0 && std::ferror(file) == 0)
    text.append(block.data(), std::fread(block.data(), 1, block.size(), file));
  std::fclose(file);
  return text;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t begin = 0; begin <= text.size();) {
    const size_t end = std::min(text.find(separator, begin), text.size());
    parts.push_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

// 0 unless the text starts with one.
int64_t number(std::string_view text) {
  int64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

bool lists_cpu(std::string_view controllers) { return std::ranges::count(split(controllers, ','), "cpu") > 0; }

// Every thread counts, since a host may pin each of them, the caller too, to a processor of its own.
int64_t allowed_processors(const std::string& root) {
  using Mask = std::array<cpu_set_t, 8>;  // Linux refuses one that is shorter than its own, of 8192 bits at most
  Mask all{};
  const auto add = [&](int64_t thread) {
    Mask own{};
    if (sched_getaffinity(static_cast<pid_t>(thread), sizeof own, own.data()) == 0)
      CPU_OR_S(sizeof all, all.data(), all.data(), own.data());
  };
  add(0);
  const std::unique_ptr<DIR, int (*)(DIR*)> threads(opendir((root + "/proc/self/task").c_str()), closedir);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
  while (const dirent* entry = threads ? readdir(threads.get()) : nullptr) add(number(entry->d_name));
  const int64_t count = CPU_COUNT_S(sizeof all, all.data());
  return count > 0 ? count : std::max<int64_t>(1, sysconf(_SC_NPROCESSORS_ONLN));
}

// Version 2 holds "<quota> <period>" in one file, with "max" for no quota. Version 1 has two files, and -1.
int64_t quota_of(const std::string& group, bool is_version2) {
  const std::string text =
      is_version2 ? content_of(group + "/cpu.max")
                  : content_of(group + "/cpu.cfs_quota_us") + " " + content_of(group + "/cpu.cfs_period_us");
  const auto fields = split(text, ' ');
  const int64_t quota = number(fields.front());
  const int64_t period = number(fields.back());
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : kNoLimit;
}

// The process's group in one hierarchy, with no slash at its end. A line is "<id>:<controllers>:<path>".
std::string_view own_group(std::string_view groups, bool is_version2) {
  for (const std::string_view line : split(groups, '\n')) {
    const auto fields = split(line, ':');
    if (fields.size() < 3 || (is_version2 ? !fields[1].empty() : !lists_cpu(fields[1]))) continue;
    const std::string_view path = line.substr(fields[0].size() + fields[1].size() + 2);
    return path == "/" ? "" : path;
  }
  return "";
}

// The tightest quota of the process's group and those above it, as far as they are mounted.
int64_t quota(const std::string& root) {
  const std::string groups = content_of(root + "/proc/self/cgroup");
  const std::string mounts = content_of(root + "/proc/self/mountinfo");
  int64_t least = kNoLimit;
  for (const std::string_view line : split(mounts, '\n')) {
    // "<id> <parent> <device> <mounted group> <mount point> ... - <type> <source> <options>"
    const auto fields = split(line, ' ');
    if (fields.size() < 10) continue;
    const std::string_view type = fields[fields.size() - 3];
    const bool is_version2 = type == "cgroup2";
    if (!is_version2 && (type != "cgroup" || !lists_cpu(fields.back()))) continue;
    const std::string_view mounted = fields[3] == "/" ? "" : fields[3];
    const std::string_view own = own_group(groups, is_version2);
    if (!own.starts_with(mounted)) continue;
    std::string group = root + std::string(fields[4]);
    for (const std::string_view name : split(own.substr(mounted.size()), '/')) {
      group.append("/").append(name);
      least = std::min(least, quota_of(group, is_version2));
    }
  }
  return least;
}

}  // namespace

int64_t usable_cores(const std::string& root) { return std::min(allowed_processors(root), quota(root)); }

// The numbers are spelled out here and below, since the headers of an older build machine lack them.
bool request_amx_permission() {
#ifdef __x86_64__
  constexpr int64_t kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int64_t kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

bool has_arm_dot_product() {
#ifdef __aarch64__
  constexpr uint64_t kDotProduct = uint64_t{1} << 20;  // HWCAP_ASIMDDP
  return (getauxval(AT_HWCAP) & kDotProduct) != 0;
#else
  return false;
#endif
}

void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr int64_t kHugePage = int64_t{2} << 20;
  if (bytes < 2 * kHugePage) return;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

#else

bool request_amx_permission() { return true; }

void prefer_huge_pages(void* /*data*/, int64_t /*bytes*/) {}

#endif

void release_free_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

#ifdef __APPLE__
namespace {

// 0 if the system does not know the name.
int32_t system_number(const char* name) {
  int32_t value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

}  // namespace

int64_t usable_cores(const std::string& /*root*/) { return std::max(1, system_number("hw.activecpu")); }

bool has_arm_dot_product() { return system_number("hw.optional.arm.FEAT_DotProd") != 0; }
#endif

#ifdef _WIN32
namespace {

// Null if no module holds the address.
HMODULE module_at(const void* address, DWORD flags) {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | flags, static_cast<LPCWSTR>(address), &module);
  return module;
}

}  // namespace

int64_t usable_cores(const std::string& /*root*/) {
  // A mask covers one group of 64 processors. A process that has all of them may spread over every group.
  DWORD_PTR own = 0;
  DWORD_PTR group = 0;
  if (GetProcessAffinityMask(GetCurrentProcess(), &own, &group) != 0 && own != 0 && own != group)
    return std::popcount(own);
  return std::max<int64_t>(1, GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

bool has_arm_dot_product() {
  constexpr DWORD kDotProduct = 43;  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
  return IsProcessorFeaturePresent(kDotProduct) != 0;
}

std::string library_at(const void* address) {
  const HMODULE module = module_at(address, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT);
  if (module == nullptr) return "";
  constexpr DWORD kLongestPath = 32768;
  std::string path(kLongestPath, '\0');
  path.resize(GetModuleFileNameA(module, path.data(), kLongestPath));
  return path;
}

// Not getenv: each C runtime in a process has a copy of its own, which others do not update.
std::string environment_variable(const char* name) {
  std::string value(GetEnvironmentVariableA(name, nullptr, 0), '\0');
  value.resize(GetEnvironmentVariableA(name, value.data(), static_cast<DWORD>(value.size())));
  return value;
}

void stay_loaded() { module_at(reinterpret_cast<const void*>(&stay_loaded), GET_MODULE_HANDLE_EX_FLAG_PIN); }

void call_after_fork(void (* /*callback*/)()) {}

#else

std::string library_at(const void* address) {
  Dl_info library{};
  return dladdr(address, &library) != 0 && library.dli_fname != nullptr ? library.dli_fname : "";
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

void stay_loaded() {
  dlopen(library_at(reinterpret_cast<const void*>(&stay_loaded)).c_str(), RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

void call_after_fork(void (*callback)()) { pthread_atfork(nullptr, nullptr, callback); }

#endif

}  // namespace ortops
