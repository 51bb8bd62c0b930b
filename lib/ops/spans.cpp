#include "ops/spans.hpp"

#include <algorithm>

#include "kernels/kv_cache.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {
namespace {

using kernels::kPageTokens;
using kernels::Span;
using std::int64_t;

constexpr int64_t kFields = sizeof(Span) / sizeof(int64_t);
constexpr int64_t kMostSharers = 8;
constexpr int64_t kGrain = 4 * kPageTokens;  // What a thread block reads at once.

class Cutter {
 public:
  // A thread block takes longer over a slot that several rows share, so those spans are shorter.
  Cutter(std::span<const Extent> extents, int64_t longest) : counts(extents.size()) {
    std::vector<int64_t> own_starts;
    for (int64_t row = 0; row < std::ssize(extents); row = std::ssize(own_starts)) {
      const Extent& leader = extents[row];
      int64_t sharers = 1;
      while (sharers < kMostSharers && row + sharers < std::ssize(extents) &&
             leader.prefix_end > 0 && extents[row + sharers].prefix_end == leader.prefix_end &&
             extents[row + sharers].prefix == leader.prefix)
        ++sharers;
      if (sharers > 1) cut({row, sharers}, leader.first, leader.prefix_end, longest - kGrain);
      own_starts.resize(row + sharers, sharers > 1 ? leader.prefix_end : leader.first);
    }
    for (int64_t row = 0; row < std::ssize(extents); ++row)
      cut({row, 1}, own_starts[row], extents[row].end, longest);
  }

  bool fits(const SpanLimits& limits) const {
    return std::ssize(spans) <= limits.in_all &&
           std::ranges::all_of(counts, [&](int64_t count) { return count <= limits.each_row; });
  }

  std::vector<int64_t> counts;
  std::vector<Span> spans;

 private:
  void cut(Tile rows, int64_t first, int64_t end, int64_t longest) {
    first -= first % kPageTokens;
    const int64_t pieces = round_up(end - first, longest) / longest;
    const int64_t each = round_up(end - first, pieces * kPageTokens) / pieces;
    for (; first < end; first += each) {
      spans.push_back(
          {rows.first, rows.rows, first, std::min(first + each, end) - 1, counts[rows.first]});
      for (int64_t& count : std::span(counts).subspan(rows.first, rows.rows)) ++count;
    }
  }
};

}  // namespace

// Few rows need many spans each to fill a card, but each span costs a start and a merge.
SpanLimits::SpanLimits(int64_t rows)
    : in_all(std::max<int64_t>(rows, 32) * 3 / 2 + 32),
      partials(std::min(32 * rows, 8 * std::max<int64_t>(rows, 64))),
      table_size(rows + kFields * in_all) {
  each_row = partials / rows;
}

std::vector<int64_t> span_table(std::span<const Extent> extents, int64_t rows) {
  const SpanLimits limits(rows);
  int64_t longest = 2 * kGrain;
  Cutter cutter(extents, longest);
  while (!cutter.fits(limits)) {
    longest = round_up(longest + longest / 8, kGrain);
    cutter = Cutter(extents, longest);
  }
  std::vector<int64_t> table = cutter.counts;
  table.resize(rows);
  for (const auto& [first_row, sharers, first, last, number] : cutter.spans)
    table.insert(table.end(), {first_row, sharers, first, last, number});
  table.resize(limits.table_size);
  return table;
}

}  // namespace ftune::ops
