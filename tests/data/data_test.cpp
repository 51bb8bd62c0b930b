// What needs no tokenizer. test_examples.py has the rest.
#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "data/inspect.hpp"
#include "data/load.hpp"
#include "data/split.hpp"
#include "data/step_schedule.hpp"
#include "tests/scratch.hpp"

namespace ftune {
namespace {

using Catch::Matchers::ContainsSubstring;
using Indices = std::vector<std::int64_t>;
using Ids = std::vector<std::int32_t>;
using Targets = std::vector<std::uint8_t>;
using namespace std::string_literals;

Recipe batches_of(std::int64_t size) {
  Recipe recipe;
  recipe.step_scheduler.global_batch_size = size;
  return recipe;
}

Indices epoch_order(const StepSchedule& schedule, std::int64_t epoch) {
  Indices order;
  for (std::int64_t step = 1; step <= schedule.steps_per_epoch(); ++step) {
    for (const auto index : schedule.examples_of(epoch * schedule.steps_per_epoch() + step)) {
      order.push_back(index);
    }
  }
  return order;
}

Dataset dataset_of(const std::vector<Ids>& rows) {
  DatasetWriter dataset;
  for (int line = 0; const Ids& ids : rows) {
    dataset.add(
        {.ids = ids, .is_target = Targets(ids.size(), 1), .source = std::to_string(++line)});
  }
  return std::move(dataset).finish();
}

Datasets load_rows(const std::string& bytes, Recipe recipe = {}) {
  const Scratch scratch;
  recipe.dataset.path = {scratch.write("train.jsonl", bytes)};
  return load_datasets(recipe, {.folder = "no-such-model", .vocabulary = 100, .stop_ids = {}});
}

TEST_CASE("an epoch holds every example once") {
  const std::int64_t count = GENERATE(1, 2, 7, 8, 9, 1000);
  const StepSchedule schedule(batches_of(8), count);
  Indices all(count);
  std::iota(all.begin(), all.end(), 0);
  CHECK(schedule.steps_per_epoch() == (count + 7) / 8);
  for (const std::int64_t epoch : {0, 5}) {
    Indices order = epoch_order(schedule, epoch);
    std::ranges::sort(order);
    CHECK(order == all);
  }
}

TEST_CASE("the order follows from the seed and the epoch, not from the batch size") {
  Recipe recipe = batches_of(8);
  const Indices order = epoch_order(StepSchedule(recipe, 50), 1);
  CHECK(order == epoch_order(StepSchedule(batches_of(3), 50), 1));
  CHECK(order != epoch_order(StepSchedule(recipe, 50), 2));
  recipe.seed = 43;
  CHECK(order != epoch_order(StepSchedule(recipe, 50), 1));
}

TEST_CASE("every order is about as likely as any other") {
  const StepSchedule schedule(batches_of(4), 4);
  std::map<Indices, int> seen;
  for (int step = 1; step <= 24'000; ++step) ++seen[schedule.examples_of(step)];
  CHECK(seen.size() == 24);
  for (const auto& [order, times] : seen) CHECK((times > 870 && times < 1130));  // 4 sigma
}

TEST_CASE("without shuffling, steps go through the file in order") {
  Recipe recipe = batches_of(2);
  recipe.dataset.shuffle = false;
  const StepSchedule schedule(recipe, 5);
  CHECK(schedule.examples_of(2) == Indices{2, 3});
  CHECK(schedule.examples_of(3) == Indices{4});
  CHECK(schedule.examples_of(4) == Indices{0, 1});
}

TEST_CASE("max_steps decides the length, and every interval ends with it") {
  Recipe recipe = batches_of(2);
  recipe.step_scheduler.num_epochs = 2;
  CHECK(StepSchedule(recipe, 5).total_steps() == 6);
  recipe.step_scheduler.max_steps = 10;
  const StepSchedule schedule(recipe, 5);
  const auto due_steps = [&](Interval interval) {
    Indices steps;
    for (std::int64_t step = 1; step <= schedule.total_steps(); ++step) {
      if (schedule.is_due(interval, step)) steps.push_back(step);
    }
    return steps;
  };
  CHECK(due_steps({.steps = 4}) == Indices{4, 8, 10});
  CHECK(due_steps({.each_epoch = true}) == Indices{3, 6, 9, 10});
}

TEST_CASE("a weight is how often a source's rows are seen, and epochs take turns with them") {
  Recipe recipe;
  recipe.dataset.shuffle = GENERATE(true, false);
  recipe.dataset.sources = {{.weight = 2}, {.weight = 0.25}, {.weight = 1.5}};
  const Mixture mixture(recipe, Indices{3, 8, 4});
  REQUIRE(mixture.size() == 6 + 2 + 6);
  Indices seen(15);
  for (int epoch = 0; epoch < 4; ++epoch) {
    for (int place = 0; place < mixture.size(); ++place) ++seen.at(mixture.row_at(epoch, place));
    CHECK(seen.front() == 2 * (epoch + 1));
  }
  CHECK(seen == Indices{8, 8, 8, 1, 1, 1, 1, 1, 1, 1, 1, 6, 6, 6, 6});
}

TEST_CASE("the fingerprint sees ids, targets and where examples end") {
  const std::string fingerprint = dataset_of({{1, 2}, {3}}).fingerprint();
  CHECK(fingerprint == dataset_of({{1, 2}, {3}}).fingerprint());
  CHECK(fingerprint != dataset_of({{1, 2}, {4}}).fingerprint());
  CHECK(fingerprint != dataset_of({{1}, {2, 3}}).fingerprint());
  CHECK(load_rows(R"({"input_ids": [1, 2, 3]})").train.fingerprint() !=
        load_rows(R"({"input_ids": [1, 2, 3], "labels": [1, -100, 3]})").train.fingerprint());
}

TEST_CASE("a validation fraction is seeded and keeps duplicates on one side") {
  std::vector<Ids> rows(200);
  for (int i = 0; i < 200; ++i) rows[i] = {1, i % 100};
  const Dataset dataset = dataset_of(rows);
  std::vector<RowKey> keys(200);
  std::iota(keys.begin(), keys.end(), 0);
  const Split split = hold_out(dataset, keys, 0.1, 1);
  CHECK(split.held_out.size() == 20);
  CHECK(split.kept.size() == 180);

  std::set<Ids> held_out;
  for (int i = 0; i < split.held_out.size(); ++i) held_out.insert(split.held_out[i].ids);
  for (int i = 0; i < split.kept.size(); ++i) CHECK_FALSE(held_out.contains(split.kept[i].ids));
  CHECK(split.held_out.fingerprint() == hold_out(dataset, keys, 0.1, 1).held_out.fingerprint());
  CHECK(split.held_out.fingerprint() != hold_out(dataset, keys, 0.1, 2).held_out.fingerprint());
}

TEST_CASE("a validation fraction leaves an example on each side") {
  const double fraction = GENERATE(0.001, 0.999);
  const std::vector<RowKey> keys{1, 2};
  const Split split = hold_out(dataset_of({{1}, {2}}), keys, fraction, 1);
  CHECK(split.kept.size() == 1);
  CHECK(split.held_out.size() == 1);
  CHECK_THROWS_AS(hold_out(dataset_of({{1}, {1}}), keys, fraction, 1), InputError);
}

TEST_CASE("a validation set is read with its own settings") {
  const Scratch scratch;
  Recipe recipe;
  recipe.validation_dataset.emplace();
  recipe.validation_dataset->dataset.path = {scratch.write("val.jsonl", R"({"ids": [7, 8, 9]})")};
  recipe.validation_dataset->dataset.columns = {{"input_ids", "ids"}};
  const Datasets sets = load_rows(R"({"input_ids": [1, 2]})", recipe);
  CHECK(sets.validation.value()[0].ids == Ids{7, 8, 9});
  CHECK(sets.validation.value()[0].source == "val.jsonl:1");
  CHECK_FALSE(sets.chat_template);
}

TEST_CASE("tokens rows need no tokenizer, and their first token is never a target") {
  const Dataset train = load_rows(R"({"input_ids": [5, 6, 7]}
      {"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, -100]})")
                            .train;
  CHECK(train[0].is_target == Targets{0, 1, 1});
  CHECK(train[1].is_target == Targets{0, 0, 1, 0});
  CHECK(train.longest() == 4);
  CHECK(train.token_count() == 7);

  std::ostringstream shown;
  print_examples(shown, train, "no-such-model");
  CHECK_THAT(shown.str(), ContainsSubstring("train.jsonl:2: 4 tokens, 1 target\n5 6 ⟦7⟧ 8\n"));
}

TEST_CASE("files as people save them read like clean ones") {
  const std::string one = R"({"input_ids": [1, 2]})";
  const std::string two = "{\"input_ids\": [3, 4], \"note\": \"a\u2028b\"}";
  const std::string mark = "\xef\xbb\xbf";
  const std::string clean = load_rows(one + "\n" + two + "\n").train.fingerprint();
  const std::vector files{one + "\n" + two, mark + one + "\r\n" + two + "\r\n",
                          one + "\r" + two + "\r", "\n" + one + " \n\t\n" + two + "\n\n",
                          mark + one + "\n" + mark + two};
  for (const std::string& bytes : files) {
    CHECK(load_rows(bytes).train.fingerprint() == clean);
  }
  CHECK(load_rows("\r\n" + one + "\r\n\r\n" + two).train[1].source == "train.jsonl:4");
}

TEST_CASE("a file that can't be read is named for what it is") {
  const std::map<std::string, std::string> cases{
      {"", "has no rows"},
      {"\xff\xfe{\0\0"s, "not valid UTF-16"},
      {"{\0}\0"s, "UTF-16 without a byte-order mark"},
      {"\x1f\x8b\x08", "the gzip data is cut short"},
      {"PAR1\x15", "Parquet"},
      {"question,answer\na,b\n", "Expected JSONL"},
      {R"({"ask": "a", "answer": "b"})", R"(the row has "ask", "answer"; expected)"},
  };
  for (const auto& [bytes, message] : cases) {
    CHECK_THROWS_WITH(load_rows(bytes), ContainsSubstring(message));
  }
}

TEST_CASE("a bad row is named with its line, its field and what was expected") {
  const std::map<std::string, std::string> cases{
      {R"({"input_ids": [1, 100]})", "token id 100 is outside the model's vocabulary of 100"},
      {R"({"input_ids": [1, -1]})", "input_ids[1] is -1; expected a token id"},
      {R"({"input_ids": [1, 4294967297]})", "input_ids[1] is 4294967297; expected a token id"},
      {R"({"input_ids": [1, 2.5]})", "input_ids[1] is 2.5; expected a token id"},
      {R"({"input_ids": "1 2"})", R"(input_ids is "1 2"; expected a list)"},
      {R"({"input_ids": [1, 2], "labels": [2]})", "labels has length 1; expected 2"},
      {R"({"input_ids": [1, 2], "labels": [2, -100]})", "labels[0] is 2; expected -100 or 1"},
      {R"({"input_ids": [1, 0], "attention_mask": [1, 0]})", "attention_mask has zeros"},
      {R"({"input_ids": [1, 2], "input_ids": [3, 4]})", R"(the key "input_ids" is given twice)"},
      {R"({"text": "a"})", R"(the row has no "input_ids"; it has "text")"},
      {"[1, 2]", "the row is a list; expected a JSON object"},
      {R"({"input_ids": [1, 2)", "not valid JSON at byte 20"},
      {"{\"input_ids\": [1, 2]}\0{}"s, "not valid JSON: byte 22 is zero"},
      {"{\"a\": " + std::string(100'000, '['), "the JSON is nested more than 100 deep"},
  };
  for (const auto& [row, message] : cases) {
    CHECK_THROWS_WITH(load_rows("{\"input_ids\": [1, 2]}\n" + row),
                      ContainsSubstring("train.jsonl:2: " + message));
  }
}

TEST_CASE("bad rows are listed together, or skipped if the recipe says so") {
  std::string bytes;
  for (int i = 0; i < 12; ++i) bytes += "oops\n{\"input_ids\": [1, 2]}\n";
  CHECK_THROWS_WITH(load_rows(bytes), ContainsSubstring("train.jsonl:1: ") &&
                                          ContainsSubstring("train.jsonl:19: ") &&
                                          ContainsSubstring("and 2 more rows") &&
                                          ContainsSubstring("dataset.bad_rows"));
  Recipe recipe;
  recipe.dataset.bad_rows = BadRows::skip;
  CHECK(load_rows(bytes, recipe).train.size() == 12);
}

TEST_CASE("long rows are cut, dropped or refused") {
  const std::string bytes = "{\"input_ids\": [1, 2, 3]}\n{\"input_ids\": [4, 5, 6, 7]}";
  Recipe recipe;
  recipe.model.max_seq_length = 3;
  CHECK(load_rows(bytes, recipe).train[1].ids == Ids{4, 5, 6});
  recipe.dataset.too_long = TooLong::drop;
  CHECK(load_rows(bytes, recipe).train.size() == 1);
  recipe.dataset.too_long = TooLong::error;
  recipe.dataset.bad_rows = BadRows::skip;
  CHECK_THROWS_WITH(load_rows(bytes, recipe), ContainsSubstring("train.jsonl:2: 4 tokens"));
}

TEST_CASE("limit counts rows across files, and files of one name are told apart") {
  const Scratch scratch;
  const std::string row = "{\"input_ids\": [1, 2]}\n";
  Recipe recipe;
  recipe.dataset.path = {scratch.write("a/part.jsonl", row + row),
                         scratch.write("b/part.jsonl", row + "never read")};
  recipe.dataset.limit = 3;
  const Dataset train =
      load_datasets(recipe, {.folder = {}, .vocabulary = 100, .stop_ids = {}}).train;
  CHECK(train.size() == 3);
  CHECK(train[2].source.ends_with("b/part.jsonl:1"));
}

}  // namespace
}  // namespace ftune
