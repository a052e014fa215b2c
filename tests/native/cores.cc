#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>

#include "core/system.h"
#include "families.h"

namespace ortops::tests {
namespace {

// What a process would find on a system that consists of these files.
void expect_cores(const char* system, int64_t expected, const std::map<std::string, std::string>& files) {
  const auto root = std::filesystem::temp_directory_path() / ("ortops-cores-" + std::to_string(getpid()));
  for (const auto& [name, content] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content << '\n';
  }
  const int64_t found = usable_cores(root.string());
  std::filesystem::remove_all(root);
  if (found != expected) {
    throw std::runtime_error(std::string(system) + ": expected " + std::to_string(expected) + " usable cores, got " +
                             std::to_string(found));
  }
}

}  // namespace

void test_usable_cores(Draw& /*draw*/) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  const int64_t all = CPU_COUNT(&allowed);
  const auto version2 = [](const char* parent, const char* own) -> std::map<std::string, std::string> {
    return {{"proc/self/cgroup", "0::/pod/job"},
            {"proc/self/mountinfo", "30 23 0:26 / /groups rw shared:4 - cgroup2 cgroup2 rw"},
            {"groups/pod/cpu.max", parent},
            {"groups/pod/job/cpu.max", own}};
  };
  const auto version1 = [](const char* quota) -> std::map<std::string, std::string> {
    return {{"proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1f"},
            {"proc/self/mountinfo", "31 23 0:27 /docker/1f /cpu rw - cgroup cgroup rw,cpu,cpuacct"},
            {"cpu/cpu.cfs_quota_us", quota},
            {"cpu/cpu.cfs_period_us", "100000"}};
  };
  expect_cores("no control groups", all, {});
  expect_cores("no quota", all, version2("max 100000", "max 100000"));
  expect_cores("half a core", 1, version2("max 100000", "50000 100000"));
  expect_cores("a core and a half", std::min<int64_t>(all, 2), version2("max 100000", "150000 100000"));
  expect_cores("a tighter parent", 1, version2("100000 100000", "800000 100000"));
  expect_cores("version 1", 1, version1("100000"));
  expect_cores("version 1 with no quota", all, version1("-1"));

  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof one, &one);
  expect_cores("pinned", 1, {});
  sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace ortops::tests
