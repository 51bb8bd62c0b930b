#include "apps/ftune/examples.hpp"

#include <array>

#include <fmt/format.h>

namespace ftune {
namespace {

struct Example {
  std::string_view command;  // Whose help shows it.
  std::string_view purpose;
  std::string_view words;
};

constexpr auto kExamples = std::to_array<Example>({
    {"", "Write a recipe that suits a model and your data",
     "init --model Qwen/Qwen3-4B --data train.jsonl > recipe.yaml"},
    {"", "Train", "sft recipe.yaml"},
    {"", "Chat with the result", "generate --ckpt runs/recipe"},
    {"", "More on one command", "sft --help"},
    {"init", "Look at a model and a file, and keep the recipe",
     "init --model Qwen/Qwen3-4B --data train.jsonl > recipe.yaml"},
    {"init", "Say which columns are which",
     "init --data faq.csv --dataset.columns '{prompt: q, completion: a}'"},
    {"init", "A table of labelled texts gives a classifier, and preferences give DPO",
     "init --data messages.tsv"},
    {"init", "Choose the objective", "init --data train.jsonl --distill.teacher Qwen/Qwen3-8B"},
    {"init", "Plan for a GPU that this machine lacks",
     "init --model Qwen/Qwen3-4B --data train.jsonl --memory.budget 15GiB"},
    {"sft", "Train", "sft recipe.yaml"},
    {"sft", "Try a few steps first",
     "sft recipe.yaml --step_scheduler.max_steps 5 --output_dir runs/trial"},
    {"sft", "See where a step's time goes", "sft recipe.yaml --profile --output_dir runs/profile"},
    {"sft", "In a job that may be rerun, with TensorBoard",
     "sft recipe.yaml --resume --logging.report_to tensorboard"},
    {"grpo", "Train on the recipe's rewards", "grpo rewarded.yaml"},
    {"grpo", "Go on from an adapter that sft made",
     "grpo rewarded.yaml --model.name runs/recipe/final --lora=false \\\n    --output_dir "
     "runs/second"},
    {"dpo", "Train on rows with prompt, chosen and rejected", "dpo preferences.yaml"},
    {"dpo", "With no reference, by ORPO", "dpo preferences.yaml --dpo.loss_type orpo"},
    {"kto", "Train on rows with prompt, completion and label", "kto feedback.yaml"},
    {"distill", "On the rows' own replies", "distill recipe.yaml --distill.teacher Qwen/Qwen3-8B"},
    {"distill", "On the student's samples, with the reverse KL",
     "distill student.yaml --distill.on_policy 1 --distill.beta 1"},
    {"resume", "Go on from the newest checkpoint", "resume --ckpt runs/recipe"},
    {"resume", "Branch off, with a lower rate",
     "resume --ckpt runs/recipe --output_dir runs/slower --optimizer.lr 5e-5"},
    {"plan", "See whether it fits here", "plan recipe.yaml"},
    {"plan", "Or within 22 GiB, with 4-bit weights",
     "plan recipe.yaml --memory.budget 22GiB --model.quantization nf4"},
    {"inspect", "See what the model will learn from", "inspect recipe.yaml --count 5"},
    {"inspect", "Keep every example's ids and labels",
     "inspect recipe.yaml --json > examples.jsonl"},
    {"keys", "Find a key", "keys | grep -A2 warmup"},
    {"keys", "Give an editor the JSON Schema", "keys --json > recipe.schema.json"},
    {"eval", "Before training", "eval recipe.yaml"},
    {"eval", "And after", "eval recipe.yaml --ckpt runs/recipe"},
    {"eval", "Score its replies, and keep them",
     "eval recipe.yaml --ckpt runs/recipe/best --to replies.jsonl \\\n    --evaluation.metrics "
     "'[{type: exact_match}]'"},
    {"verify", "Check a run", "verify --ckpt runs/recipe"},
    {"export", "The adapter alone, for PEFT", "export --ckpt runs/recipe --to adapter"},
    {"export", "One model, with the adapter added in",
     "export --ckpt runs/recipe --to merged --merge"},
    {"export", "For llama.cpp and Ollama", "export --ckpt runs/recipe --to model.gguf --gguf q8_0"},
    {"generate", "Chat with what was trained", "generate --ckpt runs/recipe"},
    {"generate", "Ask the untrained model",
     "generate --model Qwen/Qwen3-4B --prompt 'Why is the sea salty?'"},
    {"generate", "Answer each row of a file",
     "generate --ckpt runs/recipe --input questions.jsonl > answers.jsonl"},
    {"report", "Write runs/recipe/report.html anew", "report runs/recipe"},
    {"report", "Overlay two runs", "report runs/recipe runs/slower --to rates.html"},
    {"report", "Print their scores", "report runs/recipe runs/slower --json"},
});

}  // namespace

std::string examples_of(std::string_view command) {
  std::string text = "Examples:";
  for (const Example& example : kExamples) {
    if (example.command == command)
      text += fmt::format("\n  # {}\n  ftune {}", example.purpose, example.words);
  }
  return text;
}

}  // namespace ftune
