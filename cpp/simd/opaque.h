#pragma once

namespace ortops {

// Hides a pointer's value, so that the compiler steps it as written and keeps no table of its multiples.
template <class T>
[[gnu::always_inline]] inline T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

}  // namespace ortops
