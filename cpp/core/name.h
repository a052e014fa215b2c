// The name of an input, an output or an attribute.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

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
  friend class NameIndex;

  const char* text_;
  uint64_t hash_ = 0xCBF29CE484222325;
};

// The place of each name in a list of fewer than kNowhere.
class NameIndex {
 public:
  static constexpr size_t kNowhere = 32;

  NameIndex() { places_.fill(kNowhere); }
  template <class Entry>
  explicit NameIndex(const std::vector<Entry>& entries) : NameIndex() {
    if (entries.size() >= kNowhere) throw std::length_error("too many names for an index");
    for (size_t place = 0; place < entries.size(); ++place) {
      const size_t slot = slot_of(entries[place].name);
      hashes_[slot] = entries[place].name.hash_;
      places_[slot] = static_cast<uint8_t>(place);
    }
  }

  size_t operator[](Name name) const { return places_[slot_of(name)]; }

 private:
  [[nodiscard]] size_t slot_of(Name name) const {
    size_t slot = name.hash_ % kNowhere;
    while (hashes_[slot] != name.hash_ && places_[slot] != kNowhere) slot = (slot + 1) % kNowhere;
    return slot;
  }

  std::array<uint8_t, kNowhere> places_{};
  std::array<uint64_t, kNowhere> hashes_{};
};

}  // namespace ortops
