// Working through a file's rows on every core, a batch at a time, with progress.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#include "data/files/row_file.hpp"
#include "support/threads.hpp"

namespace ftune {

// Hands `use` the file's rows, few enough at a time that their examples fit in memory, until it
// has lowered `room` to 0.
void for_each_batch(RowFile& file, const std::int64_t& room,
                    const std::function<void(const std::vector<Row>&)>& use);

// `work` turns a row into a list of outcomes, on any thread. `take` gets up to `room` of them on
// this one, in file order, so the number of cores can't change the result. Each lowers `room`.
template <typename Work, typename Take>
void map_rows(RowFile& file, std::int64_t& room, const Work& work, const Take& take) {
  for_each_batch(file, room, [&](const std::vector<Row>& rows) {
    std::vector<std::invoke_result_t<Work, const Row&>> results(rows.size());
    in_parallel(rows.size(), [&](std::size_t i) { results[i] = work(rows[i]); });
    for (auto& outcomes : results) {
      for (auto& outcome : outcomes) {
        if (room == 0) return;
        --room;
        take(std::move(outcome));
      }
    }
  });
}

}  // namespace ftune
