#include "data/remarks.hpp"

namespace ftune {
namespace {

std::string_view explain(Remark remark) {
  switch (remark) {
    case Remark::several_examples:
      return "earlier replies are examples of their own, because the finished conversation isn't "
             "what the model sees when it generates them";
    case Remark::reply_without_stop:
      return "the chat template ends a reply with no stop token, so the model won't learn to stop. "
             "End replies with {{ eos_token }}";
    case Remark::reply_without_end:
      return "no stop token comes between one response_marker and the next, so the earlier reply "
             "has no known end and is not a target";
    case Remark::token_across_marker:
      return "one token spans response_marker's end and the reply's start, and is a target; a "
             "blank at the marker's end is the usual cause";
    case Remark::own_system_prompt:
      return "the row's own system message takes the place of system_prompt";
    case Remark::text_given_up:
      return "text that the chat template can't write is given up, as unwritten_text allows";
    case Remark::special_token_in_text:
      return "a message spells out a special token, which the model takes for the token itself";
    case Remark::history_cut:
      return "the oldest exchanges are left out to fit model.max_seq_length, as truncate_history "
             "asks";
    case Remark::pictures_cut:
      return "truncate_history leaves out a picture with its exchange, so later replies are learnt "
             "without it. Raise model.max_seq_length if they need it";
  }
  return {};
}

}  // namespace

void RemarkTally::add(std::string_view source, const Remarks& remarks) {
  for (const auto& [remark, detail] : remarks) rows_[remark].add(source, detail);
}

void RemarkTally::report(std::string_view subject, Notes& notes) const {
  for (const auto& [remark, rows] : rows_) {
    notes.add(remark == Remark::several_examples ? log::Level::info : log::Level::warning,
              fmt::format("{}: in {}, {}", subject, rows.summary(), explain(remark)));
  }
}

}  // namespace ftune
