// All that depends on the operating system: Linux, Windows or macOS.
#pragma once

#include <cstdint>
#include <string>

// Marks the one function that a shared library shows.
#ifdef _WIN32
#define ORTOPS_EXPORT __declspec(dllexport)
#else
#define ORTOPS_EXPORT __attribute__((visibility("default")))
#endif

namespace ortops {

// How many processors this process can keep busy, which may be far fewer than the machine has: those that its threads
// may run on, or its CPU quota, rounded up, if that is less. On Linux, `root` is where /proc and its mounts are found.
int64_t usable_cores(const std::string& root = "");

// Whether this process may use AMX's tile registers, given that the processor has them and XCR0 enables them.
// Linux wants to be asked first, and can refuse.
bool request_amx_permission();

// Whether SDOT and UDOT may be used. False on x86-64.
bool has_arm_dot_product();

// Faulting in a large fresh block page by page can cost more than the kernel that fills it.
void prefer_huge_pages(void* data, int64_t bytes);

// Hands freed heap memory back to the system. Only glibc needs telling.
void release_free_memory();

// The path of the program or library that holds an address. Empty if there is none.
std::string library_at(const void* address);

// Empty if it is not set.
std::string environment_variable(const char* name);

// From now on, closing the library that holds this code does not unload it.
void stay_loaded();

// Has `callback` run in the child of each later fork.
void call_after_fork(void (*callback)());

}  // namespace ortops
