#include "recipe/tool_list.hpp"

#include "recipe/map_fields.hpp"

namespace ftune::recipe {
namespace {

// A map with `run`, or else one that names something in a Python file under the key `entry`.
Type<ProgramRecipe> program_map(const char* entry, std::string_view example) {
  using Program = ProgramRecipe;
  std::vector<MapField<Program>> in_python{{"file", &Program::file, input_file(), Need::required},
                                           {entry, &Program::function, text(), Need::required},
                                           {"python", &Program::python, nullable(program())}};
  std::vector<MapField<Program>> command{{"run", &Program::run, command_words(), Need::required}};
  for (auto* fields : {&in_python, &command})
    std::ranges::copy(process_fields<Program>(), std::back_inserter(*fields));

  const auto read = [=](const Value& entries, const Context& context) -> std::optional<Program> {
    if (!entries.is_map()) return std::nullopt;
    const bool is_command = entries.find("run") != nullptr;
    Program found;
    read_fields(is_command ? command : in_python, entries, context,
                is_command ? "a command" : "one without `run`", found);
    return found;
  };
  return {
      fmt::format("a map such as {}", example), read,
      [=](const Program& one) { return write_fields(one.run.empty() ? in_python : command, one); },
      Shape::map,
      fmt::format(R"({{"anyOf": [{}, {}]}})", json_schema_of(in_python), json_schema_of(command))};
}

Type<DerivedColumn> derived_column() {
  const std::vector<MapField<DerivedColumn>> fields{
      {"name", &DerivedColumn::name, text(), Need::required},
      {"from", &DerivedColumn::from, text(), Need::required},
      {"pattern", &DerivedColumn::pattern, text(), Need::required}};
  const auto read = [=](const Value& entries,
                        const Context& context) -> std::optional<DerivedColumn> {
    if (!entries.is_map()) return std::nullopt;
    DerivedColumn column;
    read_fields(fields, entries, context, "a derived column", column);
    if (column.name == "prompt") {
      throw InputError("{}: {} can't be the prompt, which dataset.prompt_pattern words",
                       entries.place, context.key);
    }
    return column;
  };
  return {"a map such as {name: number, from: answer, pattern: '#### (.+)'}", read,
          [=](const DerivedColumn& column) { return write_fields(fields, column); }, Shape::map,
          json_schema_of(fields)};
}

template <typename Item>
Type<std::vector<Item>> list_of(const Type<Item>& type) {
  using Items = std::vector<Item>;
  const auto read = [=](const Value& list, const Context& context) -> std::optional<Items> {
    if (!list.is_list() && !list.is_null()) return std::nullopt;
    Items items;
    for (const Value& entries : list.children) {
      Context own = context;
      own.key += fmt::format("[{}]", items.size());
      std::optional<Item> item = type.read(entries, own);
      if (!item) {
        throw InputError("{}: {} is {}; expected {}", entries.place, own.key, shown(entries),
                         type.expected);
      }
      items.push_back(*std::move(item));
    }
    return items;
  };
  const auto write = [=](const Items& items) {
    std::vector<std::string> maps(items.size());
    std::ranges::transform(items, maps.begin(), type.write);
    return fmt::format("[{}]", fmt::join(maps, ", "));
  };
  return {"a list, each item " + type.expected, read, write, Shape::list,
          fmt::format(R"({{"type": ["array", "null"], "items": {}}})", type.json_schema)};
}

}  // namespace

Type<std::vector<ProgramRecipe>> tool_list() {
  return list_of(program_map("function", "{file: tools.py, function: search}"));
}

Type<ProgramRecipe> environment_program() {
  return program_map("factory", "{file: game.py, factory: Wordle}");
}

Type<std::vector<DerivedColumn>> derived_column_list() { return list_of(derived_column()); }

}  // namespace ftune::recipe
