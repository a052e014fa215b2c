// The name of an input, an output or an attribute.
#pragma once

#include <cstdint>
#include <string>

namespace ortops {

// A call looks up some fifty names, so they are hashed at compile time (FNV-1a) and compared as numbers.
class Name {
 public:
  consteval Name(const char* literal) : text_(literal) {  // NOLINT(misc-explicit-constructor): callers write literals
    for (; *literal != 0; ++literal) hash_ = (hash_ ^ static_cast<uint8_t>(*literal)) * 0x100000001B3;
  }

  [[nodiscard]] const char* c_str() const { return text_; }
  [[nodiscard]] std::string str() const { return text_; }
  friend bool operator==(Name a, Name b) { return a.hash_ == b.hash_; }

 private:
  const char* text_;
  uint64_t hash_ = 0xCBF29CE484222325;
};

}  // namespace ortops
