#include "text/jinja/evaluator.hpp"

#include <algorithm>
#include <memory>

#include "text/jinja/filters.hpp"
#include "text/jinja/globals.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/predicates.hpp"
#include "text/jinja/printing.hpp"

namespace ftune::jinja {
namespace {

constexpr int deepest_recursion = 1000;
constexpr std::int64_t most_steps = 20'000'000;

// The template has one, and so has each pass through a loop, macro call and block but `if`.
struct Scope {
  std::shared_ptr<Scope> parent;
  Variables variables;

  void set(std::string_view name, Value value) {
    const auto found = std::ranges::find(variables, name, &Variables::value_type::first);
    if (found == variables.end()) {
      variables.emplace_back(name, std::move(value));
    } else {
      found->second = std::move(value);
    }
  }
};

// Gives a variable another value until the end of the block.
template <typename Type>
class Override {
 public:
  Override(Type& variable, Type value)
      : variable_(variable), saved_(std::exchange(variable, std::move(value))) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = std::move(saved_); }

 private:
  Type& variable_;
  Type saved_;
};

std::shared_ptr<Scope> within(std::shared_ptr<Scope> parent) {
  return std::make_shared<Scope>(Scope{std::move(parent), {}});
}

enum class Flow : std::uint8_t { onward, leave_loop, next_pass };

class Evaluator {
 public:
  Evaluator(Variables variables, std::time_t now) : globals_(now), scope_(within(nullptr)) {
    scope_->variables = std::move(variables);
  }

  Output run(const Body& body) {
    execute(body);
    return std::move(output_);
  }

 private:
  // Takes one bounded step, and gives `line` to a Fault that has none yet.
  template <typename Action>
  auto step(int line, const Action& action) {
    try {
      const Override depth(depth_, depth_ + 1);
      if (depth_ > deepest_recursion) throw Fault("the template recurses too deeply");
      count_step();
      return action();
    } catch (Fault& fault) {
      if (fault.line == 0) fault.line = line;
      throw;
    }
  }

  void count_step() {
    if (++steps_ > most_steps) throw Exhausted("the template takes more than {} steps", most_steps);
  }

  Flow execute(const Body& body) {
    for (const Statement& statement : body) {
      const Flow flow = step(statement.line, [&] { return execute(statement); });
      if (flow != Flow::onward) return flow;
    }
    return Flow::onward;
  }

  Flow execute(const Statement& statement) {
    using enum Statement::Type;
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.type) {
      case print:
      case filter: write(value_of(statement)); break;
      case set: assign_to(expressions.front(), value_of(statement)); break;
      case branch:
        for (std::size_t index = 0; index < expressions.size(); ++index) {
          if (evaluate(expressions[index]).truthy()) return execute(statement.bodies[index]);
        }
        break;
      case loop: return run_loop(statement);
      case loop_break: return Flow::leave_loop;
      case loop_continue: return Flow::next_pass;
      case macro: define_macro(statement); break;
      case generation: run_generation(statement.bodies.front()); break;
    }
    return Flow::onward;
  }

  void write(const Value& value) {
    output_.text += value.is(Kind::string) ? value.string() : str(value);
    check_size(output_.text.size());
  }

  // A statement's last expression, which may stand on what its block writes.
  Value value_of(const Statement& statement) {
    if (!statement.bodies.empty()) {
      const Override scope(scope_, within(scope_));
      block_text_ = capture(statement.bodies.front());
    }
    return evaluate(statement.expressions.back());
  }

  Value capture(const Body& body) {
    const Override output(output_, Output{});
    execute(body);
    return std::move(output_.text);
  }

  void assign_to(const Expression& target, Value value) {
    if (target.type == Expression::Type::variable) {
      scope_->set(target.name, std::move(value));
    } else if (target.type == Expression::Type::attribute) {
      assign(evaluate(target.operands.front()).attributes(), target.value, std::move(value));
    } else {
      const List items = iterate(value).items();
      if (items.size() != target.operands.size()) {
        throw Fault("expected {} values to unpack, got {}", target.operands.size(), items.size());
      }
      for (std::size_t index = 0; index < items.size(); ++index) {
        assign_to(target.operands[index], items[index]);
      }
    }
  }

  void start_pass(const Statement& loop, const Value& item) {
    count_step();
    scope_->variables.clear();
    assign_to(loop.expressions[0], item);
  }

  Flow run_loop(const Statement& loop) {
    const auto state = std::make_shared<Loop>(Loop{iterate(evaluate(loop.expressions[1]))});
    const Override scope(scope_, within(scope_));
    if (loop.expressions.size() > 2) {
      List kept;
      for (const Value& item : state->items.items()) {
        start_pass(loop, item);
        if (evaluate(loop.expressions[2]).truthy()) kept.push_back(item);
      }
      state->items = std::move(kept);
    }
    const List& items = state->items.items();
    // Jinja runs the else block unless some pass reached the end of the body.
    bool finished_a_pass = false;
    for (std::size_t index = 0; index < items.size(); ++index) {
      state->index = index;
      start_pass(loop, items[index]);
      scope_->set("loop", Value::loop(state));
      const std::size_t begin = output_.text.size();
      const Flow flow = execute(loop.bodies.front());
      if (items[index].is(Kind::dict) && output_.text.size() > begin) {
        output_.passes.push_back({items[index].identity(), {begin, output_.text.size()}});
      }
      if (flow == Flow::leave_loop) break;
      finished_a_pass = finished_a_pass || flow == Flow::onward;
    }
    scope_->variables.clear();
    return finished_a_pass || loop.bodies.size() == 1 ? Flow::onward : execute(loop.bodies.back());
  }

  void run_generation(const Body& body) {
    const Override scope(scope_, within(scope_));
    const std::size_t begin = output_.text.size();
    execute(body);
    output_.generations.push_back({begin, output_.text.size()});
  }

  void define_macro(const Statement& macro) {
    // The scope holds the macro, so the macro must not hold the scope.
    const auto call = [this, &macro, home = std::weak_ptr(scope_)](const Arguments& arguments) {
      if (home.expired()) throw Fault("a macro is called outside the block that defines it");
      const Override scope(scope_, within(home.lock()));
      bind_parameters(std::span(macro.expressions).subspan(1), arguments);
      return capture(macro.bodies.front());
    };
    assign_to(macro.expressions.front(), Value::function(call));
  }

  void bind_parameters(std::span<const Expression> parameters, const Arguments& arguments) {
    std::vector<std::string_view> names;
    for (const Expression& parameter : parameters) names.emplace_back(parameter.name);
    List values(names.size());
    arguments.bind_into(names, values);
    for (std::size_t index = 0; index < names.size(); ++index) {
      const Value& given = values[index];
      scope_->set(names[index], given.is_absent() ? evaluate(parameters[index]) : given);
    }
  }

  Value evaluate(const Expression& expression) {
    return step(expression.line, [&] { return compute(expression); });
  }

  Value compute(const Expression& expression) {
    using enum Expression::Type;
    switch (expression.type) {
      case literal: return expression.value;
      case variable: return look_up(expression.name);
      case body: return block_text_;
      case list: return evaluate_all(expression.operands);
      case tuple: return {evaluate_all(expression.operands), Kind::tuple};
      case dict: return make_dict(evaluate_all(expression.operands));
      case conditional:
        return evaluate(expression.operands[evaluate(expression.operands[1]).truthy() ? 0 : 2]);
      default: return apply(expression, evaluate(expression.operands.front()));
    }
  }

  // An expression whose first operand, `subject`, is always evaluated, and first.
  Value apply(const Expression& expression, const Value& subject) {
    using enum Expression::Type;
    const auto operand = [&](std::size_t index) { return evaluate(expression.operands[index]); };
    switch (expression.type) {
      case attribute: return get_attribute(subject, expression.value);
      case item: return get_item(subject, operand(1));
      case slice: return jinja::slice(subject, operand(1), operand(2), operand(3));
      case call: return subject.call(arguments_of(expression));
      case filter: return apply_filter(expression.name, subject, arguments_of(expression));
      case test: return apply_test(expression.name, subject, arguments_of(expression));
      case arithmetic: return expression.operation(subject, operand(1));
      case minus: return negate(subject);
      case logical_not: return !subject.truthy();
      case logical_and: return subject.truthy() ? operand(1) : subject;
      case logical_or: return subject.truthy() ? subject : operand(1);
      default: return subject;  // A keyword stands for its value.
    }
  }

  Value look_up(std::string_view name) {
    for (const Scope* scope = scope_.get(); scope != nullptr; scope = scope->parent.get()) {
      for (const auto& [known, value] : scope->variables) {
        if (known == name) return value;
      }
    }
    if (auto global = globals_.find(name)) return *std::move(global);
    return Value::undefined(fmt::format("\"{}\"", name));
  }

  List evaluate_all(const std::vector<Expression>& expressions) {
    List values;
    for (const Expression& expression : expressions) values.push_back(evaluate(expression));
    return values;
  }

  static Value make_dict(const List& keys_and_values) {
    Dict entries;
    for (std::size_t index = 0; index < keys_and_values.size(); index += 2) {
      assign(entries, keys_and_values[index], keys_and_values[index + 1]);
    }
    return entries;
  }

  Arguments arguments_of(const Expression& call) {
    Arguments arguments;
    for (const Expression& argument : std::span(call.operands).subspan(1)) {
      if (argument.type == Expression::Type::keyword) {
        arguments.named.emplace_back(argument.name, evaluate(argument));
      } else {
        arguments.positional.push_back(evaluate(argument));
      }
    }
    return arguments;
  }

  Globals globals_;
  std::shared_ptr<Scope> scope_;
  Output output_;
  Value block_text_;
  int depth_ = 0;
  std::int64_t steps_ = 0;
};

}  // namespace

Output evaluate(const Body& body, Variables variables, std::time_t now) {
  const WorkLimit limit;
  return Evaluator(std::move(variables), now).run(body);
}

}  // namespace ftune::jinja
