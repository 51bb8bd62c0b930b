#include "setup/teacher.hpp"

#include "support/error.hpp"
#include "text/tokenizer_difference.hpp"

namespace ftune {
namespace {

// Rows of ids need no tokenizer, so both may have none.
void require_same_tokenizer(const Path& teacher, const Path& student) {
  const bool teacher_has_one = exists(teacher / "tokenizer.json");
  if (teacher_has_one != exists(student / "tokenizer.json")) {
    throw InputError(
        "{} has no tokenizer.json, so nothing shows that the two models share their tokenizer",
        (teacher_has_one ? student : teacher).string());
  }
  if (const auto difference = teacher_has_one ? first_difference(teacher, student) : std::nullopt) {
    throw InputError(
        "its tokenizer is not the student's: {} is {} to the teacher, and {} to the student. "
        "Choose a teacher of the same family, with any tokens that were added to the student, or "
        "run `ftune generate` on this one and train on its replies",
        difference->subject, difference->in_first, difference->in_second);
  }
}

void require_new_tokens(const Path& teacher, const ModelSource& student) {
  if (!student.extended_text || !exists(teacher / "tokenizer.json") ||
      first_difference(teacher, student.base_folder))
    return;
  throw InputError(
      "it lacks the tokens of model.add_tokens, so it can neither read nor score them. Remove that "
      "key, or first train the teacher with the same one");
}

}  // namespace

std::optional<ModelSource> find_teacher(const ObjectiveDeclaration& objective,
                                        const ModelSource& student) {
  if (!objective.teacher) return std::nullopt;
  try {
    ModelSource teacher = find_model(objective.teacher->model);
    require_new_tokens(teacher.text_folder, student);
    require_same_tokenizer(teacher.text_folder, student.text_folder);
    return teacher;
  } catch (const InputError& error) {
    std::string problem = error.what();
    constexpr std::string_view kStudentsKey = "model.quantization";
    if (problem.starts_with(kStudentsKey))
      throw InputError("{}.teacher_quantization{}", objective.name,
                       problem.substr(kStudentsKey.size()));
    throw InputError("{}.teacher: {}", objective.name, problem);
  }
}

}  // namespace ftune
