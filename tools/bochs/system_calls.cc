// As much of Linux as a static test program needs: memory with protection, threads that take turns, and printing.
// It starts in a moment, where a real kernel would take minutes of emulation. There are no files.
#include <elf.h>
#include <linux/sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <cerrno>
#include <csignal>
#include <cstdint>

namespace {

// The map of memory. run.sh defines PROGRAM and WORDS, where it loads two files.
constexpr uint64_t kPage = 4096;
constexpr uint64_t kDirectory = 0x3000;  // as in boot.S
constexpr uint64_t kPageTable = 1 << 20;
constexpr uint64_t kSmallHeap = 128 << 20;  // for brk
constexpr uint64_t kHeap = 256 << 20;       // for mmap
constexpr uint64_t kMemory = 1 << 30;

// Bits of a page's entry. The processor leaves kTaken to us.
constexpr uint64_t kPresent = 1, kWritable = 2, kDirty = 0x40, kTaken = 0x200;

// In the order of boot.S.
struct Registers {
  int64_t rax;  // the call's number, then its result
  uint64_t arguments[6];
  uint64_t preserved[6];
  uint64_t rip, flags;
  char red_zone[128];
};

struct Thread {
  Registers* registers;  // null in a free slot
  uint64_t local_storage;
  int32_t* cleared_at_exit;
  alignas(64) char vector_state[12 << 10];
};

constexpr int kMostThreads = 32;
Thread threads[kMostThreads];
int current = 0;
uint64_t signal_handlers[NSIG];

template <class T>
T* at(uint64_t address) {
  return reinterpret_cast<T*>(address);
}

void send(uint16_t port, const char* text, uint64_t size) {
  asm volatile("rep outsb" : "+S"(text), "+c"(size) : "d"(port) : "memory");
}

// Bochs copies this port to its standard output.
void print(const char* text, uint64_t size) { send(0xE9, text, size); }

template <uint64_t kSize>
void print(const char (&label)[kSize], uint64_t number, uint64_t base) {
  char digits[20];
  char* first = digits + sizeof digits;
  do *--first = "0123456789abcdef"[number % base];
  while ((number /= base) != 0);
  print(label, kSize - 1);
  print(first, digits + sizeof digits - first);
}

[[noreturn]] void shut_down(uint64_t status) {
  print("\n[exit status ", status, 10);
  print("]\n", 2);
  for (;;) send(0x8900, "Shutdown", 8);
}

void copy(void* to, const void* from, uint64_t bytes) {
  asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
}

void clear(void* to, uint64_t bytes) { asm volatile("rep stosb" : "+D"(to), "+c"(bytes) : "a"(0) : "memory"); }

uint64_t& entry(uint64_t address) { return at<uint64_t>(kPageTable)[address / kPage]; }

void set_access(uint64_t page, uint64_t bits) {
  const uint64_t former = entry(page);
  entry(page) = page | (former & kDirty) | bits;
  if ((former & kPresent) != 0) asm volatile("invlpg (%0)" : : "r"(page) : "memory");
}

int64_t protect(uint64_t address, uint64_t bytes, uint64_t access) {
  const uint64_t bits = kTaken | (access != PROT_NONE ? kPresent : 0) | ((access & PROT_WRITE) != 0 ? kWritable : 0);
  for (uint64_t page = address; page < address + bytes; page += kPage) set_access(page, bits);
  return 0;
}

// The search goes on where the last one ended, so that freed memory stays unreadable for a long time.
int64_t map(uint64_t bytes, uint64_t access) {
  static uint64_t next = kHeap;
  uint64_t first = next;
  for (uint64_t searched = 0; next - first < bytes; searched += kPage) {
    if (searched > 2 * kMemory) return -ENOMEM;
    if (next == kMemory) first = next = kHeap;
    const bool taken = (entry(next) & kTaken) != 0;
    next += kPage;
    if (taken) first = next;
  }
  for (uint64_t page = first; page < next; page += kPage) {
    if ((entry(page) & kDirty) == 0) continue;
    set_access(page, kPresent | kWritable);
    clear(at<void>(page), kPage);
    entry(page) &= ~kDirty;
  }
  protect(first, bytes, access);
  return first;
}

int64_t unmap(uint64_t address, uint64_t bytes) {
  for (uint64_t page = address; page < address + bytes; page += kPage) set_access(page, 0);
  return 0;
}

// A thread starts with no tile configuration, whatever its parent had.
int64_t start_thread(const Registers& parent) {
  const auto [flags, stack, parent_id, child_id, local_storage, unused] = parent.arguments;
  if ((flags & CLONE_THREAD) == 0) return -ENOSYS;
  for (int slot = 0; slot < kMostThreads; ++slot) {
    Thread& thread = threads[slot];
    if (thread.registers != nullptr) continue;
    thread.registers = at<Registers>(stack) - 1;
    copy(thread.registers, &parent, sizeof parent);
    thread.registers->rax = 0;
    thread.local_storage = local_storage;
    thread.cleared_at_exit = at<int32_t>(child_id);
    constexpr uint64_t kHeader = 512, kHeaderBytes = 64;
    asm volatile("fxsave64 %0" : "=m"(thread.vector_state));
    clear(thread.vector_state + kHeader, kHeaderBytes);
    return *at<int32_t>(parent_id) = slot + 1;
  }
  return -EAGAIN;
}

Registers* next_thread() {
  asm volatile("xsave64 %0" : "+m"(threads[current].vector_state) : "a"(-1), "d"(-1));
  do current = (current + 1) % kMostThreads;
  while (threads[current].registers == nullptr);
  asm volatile("xrstor64 %0" : : "m"(threads[current].vector_state), "a"(-1), "d"(-1));
  asm volatile("wrfsbase %0" : : "r"(threads[current].local_storage));
  return threads[current].registers;
}

int64_t result_of(const Registers& call) {
  constexpr uint64_t kSetLocalStorage = 0x1002, kRequestAmx = 0x1023;
  const uint64_t* argument = call.arguments;
  switch (call.rax) {
    case SYS_write:
      print(at<char>(argument[1]), argument[2]);
      return argument[2];
    case SYS_brk: {
      static uint64_t end = kSmallHeap;
      if (argument[0] >= kSmallHeap && argument[0] <= kHeap) {
        if (argument[0] < end) clear(at<void>(argument[0]), end - argument[0]);
        end = argument[0];
      }
      return end;
    }
    case SYS_mmap:
      return (argument[3] & (MAP_ANONYMOUS | MAP_FIXED)) == MAP_ANONYMOUS ? map(argument[1], argument[2]) : -ENOSYS;
    case SYS_mprotect:
      return protect(argument[0], argument[1], argument[2]);
    case SYS_munmap:
      return unmap(argument[0], argument[1]);
    case SYS_arch_prctl:
      if (argument[0] != kSetLocalStorage) return argument[0] == kRequestAmx ? 0 : -EINVAL;
      asm volatile("wrfsbase %0" : : "r"(threads[current].local_storage = argument[1]));
      return 0;
    case SYS_clone:
      return start_thread(call);
    case SYS_rt_sigaction:
      if (argument[1] != 0) signal_handlers[argument[0]] = *at<uint64_t>(argument[1]);
      return 0;
    case SYS_getpid:
    case SYS_gettid:
    case SYS_set_tid_address:
      return current + 1;
    case SYS_futex:  // a waiter may wake for no reason, and looks again
    case SYS_sched_yield:
    case SYS_rt_sigprocmask:
      return 0;
    case SYS_exit_group:
      shut_down(argument[0]);
    default:
      return -ENOSYS;
  }
}

// The program's handler may say what it was doing, but cannot go on.
[[noreturn]] void die_of(uint64_t signal) {
  const uint64_t handler = signal_handlers[signal];
  signal_handlers[signal] = 0;
  if (handler > 1) reinterpret_cast<void (*)(int)>(handler)(static_cast<int>(signal));
  shut_down(128 + signal);
}

void map_memory() {
  for (uint64_t page = kPage; page < kHeap; page += kPage) entry(page) = page | kPresent | kWritable;
  for (uint64_t table = 0; table < kMemory / kPage / 512; ++table)
    at<volatile uint64_t>(kDirectory)[table] = (kPageTable + table * kPage) | kPresent | kWritable;
  asm volatile("mov %%cr3, %%rax; mov %%rax, %%cr3" : : : "rax", "memory");
}

extern "C" const char exception_entries[32][16];

void catch_exceptions() {
  static uint64_t gates[32][2];
  for (int number = 0; number < 32; ++number) {
    const auto address = reinterpret_cast<uint64_t>(exception_entries[number]);
    gates[number][0] = (address >> 16 << 48) | 0x8E00'0008'0000 | (address & 0xFFFF);
  }
  const struct [[gnu::packed]] {
    uint16_t limit;
    void* base;
  } table = {sizeof gates - 1, gates};
  asm volatile("lidt %0" : : "m"(table) : "memory");
}

// The arguments, an empty word, the environment and another empty word become what a program finds on its stack.
uint64_t* first_stack(const Elf64_Ehdr& program) {
  constexpr uint64_t kStack = 8 << 20;
  auto* const stack = at<uint64_t>(map(kStack, PROT_READ | PROT_WRITE) + kStack - 16 * kPage);
  uint64_t* top = stack + 1;
  uint64_t word = WORDS;
  for (int list = 0; list < 2; ++list, ++word, ++top) {
    while (*at<char>(word) != 0) {
      *top++ = word;
      while (*at<char>(word++) != 0) {
      }
    }
    if (list == 0) *stack = top - stack - 1;
  }
  const uint64_t facts[] = {AT_PHDR, PROGRAM + program.e_phoff, AT_PHNUM, program.e_phnum, AT_PAGESZ, kPage, AT_RANDOM,
                            WORDS};
  copy(top, facts, sizeof facts);
  return stack;
}

}  // namespace

extern "C" [[noreturn]] void resume(Registers* registers);

// Returns the registers of the thread that runs next.
extern "C" Registers* serve(Registers* call) {
  const int64_t number = call->rax;
  Thread& thread = threads[current];
  thread.registers = call;
  if (number == SYS_tgkill) die_of(call->arguments[2]);
  if (number == SYS_exit) {
    *thread.cleared_at_exit = 0;
    thread.registers = nullptr;
    return next_thread();
  }
  call->rax = result_of(*call);
  return number == SYS_futex || number == SYS_sched_yield ? next_thread() : call;
}

extern "C" void crash(uint64_t exception, const uint64_t* frame) {
  constexpr uint64_t kDivision = 0, kUnknownInstruction = 6, kPageFault = 14, kWithErrorCode = 0x27D00;
  uint64_t address = 0;
  asm volatile("mov %%cr2, %0" : "=r"(address));
  print("Processor exception ", exception, 10);
  print(" in the instruction at 0x", frame[kWithErrorCode >> exception & 1], 16);
  if (exception == kPageFault) print(", which touched 0x", address, 16);
  print("\n", 1);
  die_of(exception == kUnknownInstruction ? SIGILL : exception == kDivision ? SIGFPE : SIGSEGV);
}

extern "C" void start() {
  map_memory();
  catch_exceptions();
  const auto& program = *at<Elf64_Ehdr>(PROGRAM);
  for (int index = 0; index < program.e_phnum; ++index) {
    const Elf64_Phdr& segment = at<Elf64_Phdr>(PROGRAM + program.e_phoff)[index];
    if (segment.p_type == PT_LOAD)
      copy(at<void>(segment.p_vaddr), at<void>(PROGRAM + segment.p_offset), segment.p_filesz);
  }
  Registers* const registers = reinterpret_cast<Registers*>(first_stack(program)) - 1;
  registers->rip = program.e_entry;
  resume(registers);
}
