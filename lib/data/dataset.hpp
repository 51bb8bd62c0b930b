#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/example.hpp"
#include "support/files.hpp"

namespace ftune {

// Examples in file order. They lie in a mapped file, which copies share.
class Dataset {
 public:
  struct Totals {
    std::int64_t examples = 0;
    std::int64_t longest = 0;
    std::int64_t tokens = 0;
    std::int64_t targets = 0;
    std::int64_t pictures = 0;
    std::int64_t most_picture_pixels = 0;
    std::int64_t largest_view = 0;
  };

  Dataset() = default;
  // `bytes` lie in `file`, and are what another's `bytes()` gave. Throws Error if they can't be.
  Dataset(std::shared_ptr<const MappedFile> file, std::string_view bytes);

  std::int64_t size() const { return totals_.examples; }
  Example operator[](std::int64_t index) const;
  // For a prompt, its row as a JSON object, whose "prompt" is text or a list of messages. For a
  // reply that was judged, its verdict; see data/replies.hpp. Else empty.
  std::string_view row(std::int64_t index) const;

  std::int64_t longest() const { return totals_.longest; }
  std::int64_t token_count() const { return totals_.tokens; }
  std::int64_t target_count() const { return totals_.targets; }
  std::int64_t picture_count() const { return totals_.pictures; }
  // In pixels after resizing: of all the views of one example, and of one view.
  std::int64_t most_picture_pixels() const { return totals_.most_picture_pixels; }
  std::int64_t largest_view() const { return totals_.largest_view; }

  // SHA-256 over every example's ids, targets, row and pictures, in order. File names play no part.
  std::string fingerprint() const { return std::string(fingerprint_); }

  std::string_view bytes() const { return bytes_; }

  // How many examples each of its sources gave, in order. That is no part of its bytes.
  std::vector<std::int64_t> source_sizes() const {
    return source_sizes_.empty() ? std::vector{size()} : source_sizes_;
  }
  void set_source_sizes(std::vector<std::int64_t> sizes) { source_sizes_ = std::move(sizes); }

 private:
  struct Stored;
  Stored stored(std::int64_t index) const;

  std::shared_ptr<const MappedFile> file_;
  std::string_view bytes_;
  std::string_view examples_;
  std::string_view offsets_;
  std::string_view fingerprint_;
  Totals totals_;
  std::vector<std::int64_t> source_sizes_;
};

// Makes a data set in a temporary file, so that memory doesn't grow with it.
class DatasetWriter {
 public:
  DatasetWriter();
  ~DatasetWriter();

  void add(const Example& example, std::string_view row = {});
  Dataset finish() &&;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ftune
