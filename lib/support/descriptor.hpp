#pragma once

#include <utility>

#include <unistd.h>

namespace ftune {

// An open file, pipe or socket, which is closed with this object.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int number() const { return number_; }
  // Leaves it open, for a new owner.
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

}  // namespace ftune
