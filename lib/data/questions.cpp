#include "data/questions.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <utility>
#include <variant>
#include <vector>

#include "data/encoder.hpp"
#include "data/masks.hpp"
#include "data/messages.hpp"
#include "data/pairs.hpp"
#include "data/prepare.hpp"
#include "data/replies.hpp"
#include "data/reward_rows.hpp"
#include "data/split.hpp"
#include "data/tally.hpp"
#include "data/thought.hpp"
#include "recipe/result_settings.hpp"
#include "recipe/scores.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

struct Exchange {
  Content prompt;
  std::string reply;
};

// Of a row that has turns. Nothing if none of its replies is trained on. Without `pictures`, only
// the reply is of use.
std::optional<Exchange> last_exchange(const Json& row, const RowLayout& layout, bool has_template,
                                      RowPictures* pictures = nullptr) {
  Content whole = read_content(row, layout, has_template);
  if (pictures != nullptr) pictures->place(whole);
  if (const auto* plain = std::get_if<PlainText>(&whole)) {
    return Exchange{PlainText{.text = plain->text.substr(0, plain->prompt_size)},
                    plain->text.substr(plain->prompt_size)};
  }
  Json& messages = std::get<Chat>(whole).conversation.messages;
  while (!messages.empty() && !is_trained_on(messages.back())) messages.erase(messages.size() - 1);
  if (messages.size() < 2) return std::nullopt;
  std::string reply(content_of(messages.back()));
  if (is_single_turn(layout.format)) {
    Content own = read_prompt(row, layout, /*has_template=*/true);
    // Then the prompt has begun the reply.
    if (const Json& asked = std::get<Chat>(own).conversation.messages;
        asked.size() == messages.size()) {
      reply.erase(0, content_of(asked.back()).size());
      if (pictures != nullptr) pictures->place(own);
      return Exchange{std::move(own), std::move(reply)};
    }
  }
  messages.erase(messages.size() - 1);
  return Exchange{std::move(whole), std::move(reply)};
}

bool has_turns(DatasetFormat format) {
  return format != DatasetFormat::text && format != DatasetFormat::tokens;
}

void set_own_reply(Json& row, Json reply, std::string_view source) {
  if (row.contains(kOwnReplyColumn)) {
    throw InputError("{}: task metrics get a row's reply as \"{}\". Rename the row's own column",
                     source, kOwnReplyColumn);
  }
  row[kOwnReplyColumn] = std::move(reply);
}

// Prompts need not have a reply, and often come with an `answer`.
Dataset with_own_replies(const Dataset& prompts, std::span<const DataSource> sources) {
  DatasetWriter questions;
  const std::vector<std::int64_t> sizes = prompts.source_sizes();
  std::int64_t index = 0;
  for (std::size_t source = 0; source < sizes.size(); ++source) {
    const DatasetRecipe& recipe = sources[source].recipe;
    for (const std::int64_t end = index + sizes[source]; index < end; ++index) {
      Json row = Json::parse(prompts.row(index));
      Json reply = row.value("answer", Json());
      try {
        if (const RowLayout layout = detect_layout(row, recipe); has_turns(layout.format)) {
          if (const auto exchange = last_exchange(row, layout, /*has_template=*/true))
            reply = answer_of(exchange->reply);
        }
      } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): it has no reply.
      }
      const Example prompt = prompts[index];
      set_own_reply(row, std::move(reply), prompt.source);
      questions.add(prompt, row_text(row));
    }
  }
  return std::move(questions).finish();
}

// Reads again the rows that validation examples came from, since examples keep only ids.
class QuestionReader {
 public:
  QuestionReader(const Datasets& sets, const Recipe& recipe, const ModelText& model)
      : sets_(sets),
        examples_(sets.validation.value()),
        model_(model),
        kind_(objective_of(recipe).rows),
        tokenizer_(Tokenizer::load(model.folder)),
        picture_tokens_(model.pictures(recipe)) {}

  // The examples from `first` up to `end` are those of `source`.
  void read(const DataSource& source, std::int64_t first, std::int64_t end) {
    DatasetRecipe recipe = source.recipe;
    recipe.template_args = merge_template_args(sets_.template_args, recipe.template_args);
    const Encoder encoder(recipe, tokenizer_,
                          choose_template(recipe, model_.folder, tokenizer_, model_.now), {},
                          picture_tokens_);
    for (std::int64_t i = first; i < end; ++i) {
      Example example = examples_[i];
      Example& longest = wanted_[example.source];
      if (example.ids.size() > longest.ids.size()) longest = std::move(example);
    }
    for (const DataFile& data : source.files) {
      RowFile file = open_rows(data, recipe,
                               [&](const Json& row) { return names_columns(row, recipe, kind_); });
      for (std::optional<Row> row; !wanted_.empty() && (row = file.next());) {
        if (is_wanted(row->source)) read_row(*row, data.path, recipe, encoder);
        if (sets_.pictures) file.release();  // Its rows may hold them.
      }
    }
  }

  std::int64_t longest_reply() const { return longest_reply_; }

  Dataset finish() && {
    Dataset questions = std::move(questions_).finish();
    if (questions.size() == 0) {
      throw InputError(
          "evaluation.metrics: no validation row has a prompt and a reply to it, so there is "
          "nothing to score. Validate on other rows, or remove the key");
    }
    if (!passed_over_.empty()) {
      log::warn("evaluation.metrics: leaving out {}",
                passed_over_.summary("with no prompt and reply within model.max_seq_length"));
    }
    return with_all_columns(std::move(questions));
  }

 private:
  bool is_wanted(const std::string& source) const {
    const auto nested = wanted_.lower_bound(source + '#');
    return wanted_.contains(source) ||
           (nested != wanted_.end() && nested->first.starts_with(source + '#'));
  }

  void read_row(const Row& row, const Path& file, const DatasetRecipe& recipe,
                const Encoder& encoder) {
    Json values = row.parse();
    RowPictures pictures(values, recipe, file, picture_tokens_);
    if (is_judged(kind_)) {
      const auto entry = wanted_.extract(row.source);
      const JudgedReply better =
          judged_replies(values, recipe, kind_, encoder.writer() != nullptr).front();
      if (better.verdict != kUndesirable)
        ask(values, better.row, better.layout, entry.mapped(), recipe, encoder, pictures);
      return;
    }
    const RowLayout layout = detect_layout(values, recipe);
    const std::vector<Json> parts = unnest(values, layout);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const auto entry =
          wanted_.extract(parts.size() > 1 ? fmt::format("{}#{}", row.source, i + 1) : row.source);
      if (entry.empty()) continue;
      if (has_turns(layout.format)) {
        ask(parts[i], parts[i], layout, entry.mapped(), recipe, encoder, pictures);
      } else {
        ask_by_targets(parts[i], entry.mapped());
      }
    }
  }

  void ask(Json columns, Json row, const RowLayout& layout, const Example& example,
           const DatasetRecipe& recipe, const Encoder& encoder, RowPictures& pictures) {
    std::optional<Exchange> exchange =
        last_exchange(row, layout, encoder.writer() != nullptr, &pictures);
    const auto* plain = exchange ? std::get_if<PlainText>(&exchange->prompt) : nullptr;
    if (!exchange || (plain != nullptr && plain->text.empty()))
      return passed_over_.add(example.source);
    columns["prompt"] = as_trl_passes_it(exchange->prompt, row, layout, recipe);
    pictures.name_in(columns);
    add(std::move(columns), encoder.encode_prompt(std::move(exchange->prompt), pictures),
        exchange->reply, example);
  }

  // Rendered text and ids have no turns, so the reply is the last run of targets.
  void ask_by_targets(Json columns, const Example& example) {
    const auto backwards = std::views::reverse(example.is_target);
    const auto last = std::ranges::find(backwards, 1);
    std::int64_t end = backwards.end() - last;
    const std::int64_t begin = backwards.end() - std::ranges::find(last, backwards.end(), 0);
    if (begin < 2) return passed_over_.add(example.source);
    const std::span ids(example.ids);
    if (tokenizer_.is_special(ids[end - 1])) --end;
    columns["prompt"] = tokenizer_.decode(ids.first(begin));
    add(std::move(columns), {.ids = {ids.begin(), ids.begin() + begin}},
        tokenizer_.decode(ids.subspan(begin, end - begin)), example);
  }

  void add(Json columns, EncodedPrompt prompt, std::string_view reply, const Example& example) {
    const std::int64_t rest = std::ssize(example.ids) - std::ssize(prompt.ids);
    if (rest < 1) return passed_over_.add(example.source);
    longest_reply_ = std::max(longest_reply_, rest);
    set_own_reply(columns, answer_of(reply), example.source);
    Example question{.ids = std::move(prompt.ids),
                     .source = example.source,
                     .pictures = std::move(prompt.pictures)};
    question.is_target.resize(question.ids.size());
    questions_.add(question, row_text(columns));
  }

  const Datasets& sets_;
  const Dataset& examples_;
  const ModelText& model_;
  RowKind kind_;
  Tokenizer tokenizer_;
  PictureTokens picture_tokens_;
  std::map<std::string, Example> wanted_;  // Each row's longest example, by its source.
  DatasetWriter questions_;
  std::int64_t longest_reply_ = 0;
  Tally passed_over_;
};

}  // namespace

void add_questions(Datasets& sets, std::span<const DataSource> sources, const Recipe& recipe,
                   const ModelText& model) {
  const Dataset& examples = sets.validation.value();
  if (objective_of(recipe).rows == RowKind::prompts) {
    sets.questions = with_own_replies(examples, sources);
  } else {
    QuestionReader reader(sets, recipe, model);
    std::int64_t first = 0;
    for (std::size_t i = 0; const std::int64_t size : examples.source_sizes()) {
      reader.read(sources[i++], first, first + size);
      first += size;
    }
    sets.longest_reply = reader.longest_reply();
    sets.questions = std::move(reader).finish();
  }
  const std::int64_t all = sets.questions->size();
  const std::int64_t limit = recipe.evaluation.limit.value_or(all);
  if (limit >= all) return;
  sets.questions =
      select_examples(*sets.questions, [&](std::int64_t i) { return i * limit % all < limit; });
}

std::string answer_of(std::string_view reply) {
  // gpt-oss writes its reasoning and its answer as two messages.
  constexpr std::string_view final_channel = "<|channel|>final<|message|>";
  if (const std::size_t start = reply.rfind(final_channel); start != std::string_view::npos)
    return std::string(reply.substr(start + final_channel.size()));
  Json message = make_message("assistant", reply);
  remove_reasoning(message);
  return std::string(content_of(message));
}

}  // namespace ftune
