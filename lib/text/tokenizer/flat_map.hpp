#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace ftune::tokenization {

// A hash table in one array, for a number of keys that is known in advance. With the hundreds of
// thousands in a vocabulary, std::unordered_map spends most of its time following pointers.
template <typename Key, typename Value>
class FlatMap {
 public:
  explicit FlatMap(std::size_t most_keys) : slots_(std::bit_ceil(most_keys + most_keys / 2 + 1)) {}

  void set(Key key, Value value) {
    const std::uint32_t tag = tag_of(key);
    Slot& slot = slots_[position(key, tag)];
    if (slot.tag == 0) ++size_;
    slot = {key, value, tag};
  }

  const Value* find(Key key) const {
    const Slot& slot = slots_[position(key, tag_of(key))];
    return slot.tag == 0 ? nullptr : &slot.value;
  }

  std::size_t size() const { return size_; }

 private:
  struct Slot {
    Key key{};
    Value value{};
    std::uint32_t tag = 0;  // The key's hash, which is never zero.
  };

  // std::hash leaves an integer as it is; the multiplication spreads its bits.
  static std::uint32_t tag_of(Key key) {
    return static_cast<std::uint32_t>(std::hash<Key>()(key) * 0x9E3779B97F4A7C15U >> 32) | 1U << 31;
  }

  // Of the key, or of the empty slot where it belongs.
  std::size_t position(Key key, std::uint32_t tag) const {
    const std::size_t mask = slots_.size() - 1;
    std::size_t index = tag & mask;
    while (slots_[index].tag != 0 && (slots_[index].tag != tag || slots_[index].key != key)) {
      index = (index + 1) & mask;
    }
    return index;
  }

  std::vector<Slot> slots_;
  std::size_t size_ = 0;
};

}  // namespace ftune::tokenization
