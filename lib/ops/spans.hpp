// How paged attention's work is cut for a few decoding steps: into spans of about equal time, with
// a prompt that neighbouring rows share read once for all of them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ftune::ops {

// The slots that a row will attend to, counted through its pages.
struct Extent {
  std::int64_t first = 0;
  std::int64_t end = 0;
  // The slots before `prefix_end`, which are whole pages, are the same for neighbours with the same
  // `prefix`, and lie before their positions.
  std::int64_t prefix_end = 0;
  std::int64_t prefix = 0;
};

// Sizes for a batch of `rows`. None of the last three falls as that grows.
struct SpanLimits {
  explicit SpanLimits(std::int64_t rows);

  std::int64_t each_row = 0;
  std::int64_t in_all;
  std::int64_t partials;  // At least rows · each_row.
  std::int64_t table_size;
};

// How many spans each row has, and then a list of kernels::Span. Rows beyond `extents` have none.
std::vector<std::int64_t> span_table(std::span<const Extent> extents, std::int64_t rows);

}  // namespace ftune::ops
