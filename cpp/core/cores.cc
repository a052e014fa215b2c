#include "core/cores.h"

#include <dirent.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <limits>
#include <memory>
#include <string_view>
#include <thread>
#include <vector>

namespace ortops {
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
  return count > 0 ? count : std::max(1U, std::thread::hardware_concurrency());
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

}  // namespace ortops
