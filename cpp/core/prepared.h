// What a kernel works out from a constant input: made by the first run that needs it, and shared by all later ones.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

namespace ortops {

class Prepared {
 public:
  // Several threads may be in here at once. If `make` throws, the next caller tries again.
  template <class T, class Make>
  std::shared_ptr<const T> get(const Make& make) {
    if (!ready_.load(std::memory_order_acquire)) {
      const std::scoped_lock lock(making_);
      if (!value_) value_ = std::make_shared<const T>(make());
      ready_.store(true, std::memory_order_release);
    }
    return std::static_pointer_cast<const T>(value_);
  }

 private:
  std::atomic<bool> ready_ = false;
  std::mutex making_;
  std::shared_ptr<const void> value_;
};

}  // namespace ortops
