#include "data/files/row_batches.hpp"

#include <algorithm>

#include "support/log.hpp"
#include "support/stopwatch.hpp"

namespace ftune {
namespace {

std::vector<Row> next_rows(RowFile& file, std::int64_t most) {
  constexpr std::size_t most_bytes = 2 << 20;
  constexpr std::int64_t most_rows = 16'384;
  std::vector<Row> rows;
  for (std::size_t bytes = 0; bytes < most_bytes && std::ssize(rows) < std::min(most, most_rows);) {
    std::optional<Row> row = file.next();
    if (!row) break;
    // A picture's bytes give few tokens, and every core needs a picture to decode.
    const bool holds_picture = row->text.find("base64") != std::string_view::npos;
    bytes += row->text.size() / (holds_picture ? usable_cores() : 1);
    rows.push_back(std::move(*row));
  }
  return rows;
}

// A live line on a terminal, else a plain line now and then.
class Progress {
 public:
  ~Progress() { log::status(""); }

  void show(std::string_view source, double share) {
    constexpr double seconds_between_lines = 30;
    const std::string line = fmt::format("Tokenizing {}, {:.0f}% of the file", source, 100 * share);
    log::status(line);
    if (log::on_terminal() || since_line_.seconds() < seconds_between_lines) return;
    log::info("{}", line);
    since_line_ = {};
  }

 private:
  Stopwatch since_line_;
};

}  // namespace

void for_each_batch(RowFile& file, const std::int64_t& room,
                    const std::function<void(const std::vector<Row>&)>& use) {
  Progress progress;
  for (auto rows = next_rows(file, room); !rows.empty(); rows = next_rows(file, room)) {
    use(rows);
    file.release();
    progress.show(rows.back().source, file.share_read());
  }
}

}  // namespace ftune
