#include <cmath>

#include <catch2/catch_test_macros.hpp>

#include "report/completions.hpp"
#include "report/metrics.hpp"
#include "report/progress.hpp"
#include "support/json.hpp"
#include "tests/scratch.hpp"

namespace ftune {

TEST_CASE("metrics read back exactly, and what isn't finite is null") {
  const Json line = Json::parse(to_json_line({.step = 3, .loss = 0.1 + 0.2, .grad_norm = NAN}));
  CHECK(line["loss"] == 0.1 + 0.2);
  CHECK(line["grad_norm"].is_null());
  CHECK_FALSE(line.contains("val_loss"));
}

TEST_CASE("the time left leaves the first step's warming up out") {
  Progress progress(objective_of({}), 102, 10);
  progress.show({.step = 1, .tokens = 4000, .tokens_per_s = 100});
  CHECK(progress.show({.step = 2,
                       .loss = 1.5,
                       .grad_norm = 2,
                       .tokens = 4000,
                       .tokens_per_s = 2000,
                       .peak_memory_bytes = 3 << 20}) ==
        "step 2/102  loss 1.5000  grad norm 2  2,000 tokens/s  3.00 MiB  3m20s left");
}

TEST_CASE("a resume keeps the completions up to its step, and no half line") {
  const Scratch scratch;
  const Path file = scratch.path() / "completions.jsonl";
  const std::string early = "{\"step\":1,\"a\":0}\n{\"step\":9,\"a\":0}\n";
  for (const char* rest : {"{\"step\":10,\"a\":0}\n", "{\"step\":1"}) {
    write_file(file, early + rest);
    CompletionsFile(file, file, 9).add("next\n");
    CHECK(read_file(file) == early + "next\n");
  }
}

}  // namespace ftune
