#include "run/gguf_export.hpp"

#include <array>
#include <utility>

#include "gguf/file.hpp"
#include "gguf/modelfile.hpp"
#include "gguf/vocabulary.hpp"
#include "model/io/merge.hpp"
#include "run/probe.hpp"
#include "run/result.hpp"
#include "run/stored_types.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/log.hpp"
#include "support/shell.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

constexpr std::int64_t kLeastContextOfOllama = 4096;

constexpr std::string_view kSeal = "# Written by ftune: ";

// With a last line that shows whether it has been edited since.
std::string sealed(std::string_view text) {
  constexpr std::size_t kDigits = 16;
  return fmt::format("{}{}{}\n", text, kSeal, Hash().add(text).hex().substr(0, kDigits));
}

// Whether it was written for an earlier file of the name that `text` has in its first line. It
// would give the new weights that one's wording.
bool is_stale(const Path& path, const std::string& text) {
  if (!is_regular_file(path)) return false;
  const std::string found = read_file(path);
  const std::size_t seal = found.rfind(kSeal);
  if (seal == std::string::npos || found.find(text.substr(0, text.find('\n'))) == std::string::npos)
    return false;
  if (found == sealed(found.substr(0, seal))) return true;
  throw InputError(
      "--to: {} was written for an earlier file of this name, and has been edited since. Remove "
      "it, or choose another name",
      path.string());
}

// Another file's Modelfile, or the user's own, stays as it is.
Path place_for_modelfile(const Path& gguf, const std::string& text) {
  const std::array places{gguf.parent_path() / "Modelfile",
                          Path(gguf).replace_extension(".Modelfile")};
  for (const Path& path : places) {
    if (is_stale(path, text)) return path;
  }
  for (const Path& path : places) {
    if (!exists(symlink_status(path))) return path;
  }
  throw InputError("--to: both Modelfile and {} exist. Remove one, or choose another name",
                   places.back().string());
}

void mention_ollamas_own_template(const std::string& architecture) {
  if (architecture != "gemma4" && !architecture.starts_with("nemotron_h")) return;
  log::warn(
      "Ollama words the prompts of {} models itself, and takes only the system prompt from a "
      "Modelfile. For the run's template, thinking switch and prompt pattern, use llama-server",
      architecture);
}

Tokenizer tokenizer_of(const ModelSource& source) {
  if (!exists(source.text_folder / "tokenizer.json")) {
    throw InputError("--to: a GGUF file needs a tokenizer, and {} has no tokenizer.json",
                     source.text_folder.string());
  }
  return Tokenizer::load(source.text_folder);
}

// llama.cpp keeps a tower and its projector in a second file, and with the base's it would not run
// the model that was trained.
gguf::Layout text_layout(const ModelSource& source, const ResultSettings& settings) {
  if (settings.trained_tower || source.description.sees_pictures()) {
    throw InputError(
        "--to: this model's vision tower or projector was trained, and ftune writes only the text "
        "half as GGUF. Export it to a folder, with --merge, and give that to llama.cpp's "
        "convert_hf_to_gguf.py, once as it is and once with --mmproj");
  }
  if (!settings.vision_modules.empty()) {
    log::warn(
        "the file has only the text half. To take pictures, llama-server also needs --mmproj with "
        "the base model's file, since the tower is unchanged. It sizes pictures in its own way");
  }
  return gguf::layout_of(Config(source.base_folder / "config.json"), source.description);
}

}  // namespace

GgufExport::GgufExport(const ModelSource& source, const Usage& usage, std::int64_t longest,
                       const Path& to)
    : path_(to), layout_(text_layout(source, usage.settings)) {
  gguf::Metadata& keys = layout_.keys;
  const std::string architecture = std::get<std::string>(keys.at("general.architecture"));

  ResultSettings settings = usage.settings;
  describe_source(settings, source);
  const Tokenizer tokenizer = tokenizer_of(source);
  const gguf::Prompting prompting(
      source.text_folder, tokenizer,
      usage.chat_template ? usage.chat_template : source.inheritance.chat_template, settings);
  keys.merge(gguf::tokenizer_keys({.folder = source.text_folder,
                                   .tokenizer = &tokenizer,
                                   .size = source.description.vocabulary,
                                   .stop_ids = settings.stop_ids,
                                   .is_gemma4 = architecture == "gemma4"},
                                  prompting));
  keys["general.sampling.temp"] = 0.0;  // As in `ftune generate`.

  gguf::Modelfile modelfile{.gguf_name = to.filename(), .system_prompt = settings.system_prompt};
  if (std::get<bool>(keys.at("tokenizer.ggml.add_bos_token")))
    modelfile.added_start = tokenizer.piece(tokenizer.bos().value());
  for (const TokenId id : settings.stop_ids) {
    if (tokenizer.is_added(id)) modelfile.stops.push_back(tokenizer.piece(id));
  }
  if (longest > kLeastContextOfOllama) modelfile.context_length = longest;
  modelfile_ = sealed(modelfile.text(prompting));
  modelfile_path_ = place_for_modelfile(to, modelfile_);
  mention_ollamas_own_template(architecture);
}

void GgufExport::write(const ModelSource& source, const std::function<Model()>& load,
                       gguf::FileType type, const Example& example) {
  // Nothing appears until the file has been read back and run.
  const AtomicFolder drafts(std::filesystem::absolute(path_));
  const Path draft = drafts.draft() / path_.filename();
  Tensor trained;
  at::TensorOptions options;
  gguf::ExactWeights exact;
  {
    const Model model = load();
    options = model.embedding.value.options();
    trained = probe_logits(model, example);
    if (!stays_tied(model)) layout_.untie();
    std::vector<OutputTensor> weights = merged_weights(model);
    keep_stored_types(weights, model, source, Unrounded::all);
    exact = gguf::write_model(draft, layout_, type, weights);
  }
  const auto logits_on = [&](at::Device device) {
    return probe_logits(gguf::read_model(draft, layout_, exact, options.device(device)), example);
  };
  Tensor exported;
  try {
    exported = logits_on(options.device());
  } catch (const c10::OutOfMemoryError&) {
    exported = logits_on(at::kCPU);  // It may not fit the GPU that its 4-bit base did.
  }

  write_file(modelfile_path_, modelfile_);
  std::filesystem::rename(draft, path_);
  log::info("Wrote {} in {}: {}", path_.string(), gguf::name_of(type),
            human_bytes(static_cast<std::int64_t>(file_size(path_))));
  log::info("The largest KL between the trained model and the file's weights is {:.3g}",
            largest_kl(trained, exported));
  log::info("Serve it with `llama-server -m {}`, or `ollama create NAME -f {}`",
            shell_word(path_.string()), shell_word(modelfile_path_.string()));
}

}  // namespace ftune
