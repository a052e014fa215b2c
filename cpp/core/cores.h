// How many processors this process can keep busy, which may be far fewer than the machine has.
#pragma once

#include <cstdint>
#include <string>

namespace ortops {

// The processors that its threads may run on, or the CPU quota of its control groups, rounded up, if that is less.
// `root` is where /proc and the mounts that it lists are found.
int64_t usable_cores(const std::string& root = "");

}  // namespace ortops
