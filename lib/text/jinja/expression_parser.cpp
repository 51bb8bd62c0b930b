#include "text/jinja/expression_parser.hpp"

#include <algorithm>
#include <array>

#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"

namespace ftune::jinja {
namespace {

using Type = Expression::Type;

constexpr int deepest_nesting = 100;
constexpr int tallest_expression = 400;
constexpr int largest_expression = 100'000;

Value concatenate(const Value& left, const Value& right) { return str(left) + str(right); }

struct Operator {
  std::string_view sign;
  int level;  // Higher levels bind tighter. All of them, even **, group from the left.
  Value (*operation)(const Value&, const Value&);
};

constexpr std::array operators{
    Operator{"+", 0, add},      Operator{"-", 0, subtract}, Operator{"~", 1, concatenate},
    Operator{"*", 2, multiply}, Operator{"/", 2, divide},   Operator{"//", 2, floor_divide},
    Operator{"%", 2, modulo},   Operator{"**", 3, power},
};

constexpr std::array comparisons{"==", "!=", "<", "<=", ">", ">=", "in"};

// Unlike a braced list, this moves its arguments.
template <typename... Expressions>
std::vector<Expression> of(Expressions... expressions) {
  std::vector<Expression> operands;
  (operands.push_back(std::move(expressions)), ...);
  return operands;
}

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : depth_(parser.depth_) {
  if (++depth_ > deepest_nesting) fail(parser.peek().line, "the template is nested too deeply");
}

const Token& ExpressionParser::peek(std::size_t ahead) const {
  return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::take() {
  const Token& token = peek();
  if (token.type != Token::Type::end) ++next_;
  return token;
}

bool ExpressionParser::accept(std::string_view spelling) {
  if (!at(spelling)) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view spelling) {
  if (!accept(spelling)) unexpected(fmt::format("\"{}\"", spelling));
}

std::string ExpressionParser::expect_name() {
  if (peek().type != Token::Type::name) unexpected("a name");
  return take().spelling;
}

void ExpressionParser::unexpected(std::string_view expected) const {
  const Token& token = peek();
  const std::string found = token.spelling.empty() ? str(token.value) : token.spelling;
  fail(token.line, fmt::format("expected {}, got \"{}\"", expected, found));
}

Expression ExpressionParser::literal(Value value) const {
  Expression result = node(Type::literal);
  result.value = std::move(value);
  return result;
}

Expression ExpressionParser::node(Type type, std::vector<Expression> operands,
                                  std::string name) const {
  Expression result{.type = type,
                    .line = tokens_[next_ > 0 ? next_ - 1 : 0].line,
                    .name = std::move(name),
                    .operands = std::move(operands)};
  for (const Expression& operand : result.operands) {
    result.size += operand.size;
    result.height = std::max(result.height, operand.height + 1);
  }
  if (result.height > tallest_expression || result.size > largest_expression) {
    fail(result.line, "this expression is too long");
  }
  return result;
}

Expression ExpressionParser::bare_tuple(Expression (ExpressionParser::*element)()) {
  Expression first = (this->*element)();
  if (!at(",")) return first;
  std::vector<Expression> items = of(std::move(first));
  while (accept(",") && !at(")") && !at("%}") && !at("}}")) items.push_back((this->*element)());
  return node(Type::tuple, std::move(items));
}

Expression ExpressionParser::target() {
  const Nesting nesting(*this);
  if (accept("(")) {
    Expression inner = bare_tuple(&ExpressionParser::target);
    expect(")");
    return inner;
  }
  Expression variable = node(Type::variable, {}, expect_name());
  if (!accept(".")) return variable;
  Expression attribute = node(Type::attribute, of(std::move(variable)));
  attribute.value = expect_name();
  return attribute;
}

Expression ExpressionParser::expression() {
  const Nesting nesting(*this);
  Expression result = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression otherwise =
        accept("else") ? expression() : literal(Value::undefined("the else of this inline if"));
    result =
        node(Type::conditional, of(std::move(result), std::move(condition), std::move(otherwise)));
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  Expression result = conjunction();
  while (accept("or")) result = node(Type::logical_or, of(std::move(result), conjunction()));
  return result;
}

Expression ExpressionParser::conjunction() {
  Expression result = negation();
  while (accept("and")) result = node(Type::logical_and, of(std::move(result), negation()));
  return result;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(*this);
  return node(Type::logical_not, of(negation()));
}

// `a < b < c` becomes `a < b and b < c`.
Expression ExpressionParser::comparison() {
  Expression result = arithmetic(0);
  for (bool chained = false;; chained = true) {
    const bool negated = peek(1).spelling == "in" && accept("not");
    if (std::ranges::find(comparisons, peek().spelling) == comparisons.end()) return result;
    std::string sign = (negated ? "not " : "") + take().spelling;
    if (!chained) {
      result = node(Type::test, of(std::move(result), arithmetic(0)), std::move(sign));
      continue;
    }
    const Expression& previous = result.type == Type::test ? result : result.operands.back();
    Expression link =
        node(Type::test, of(previous.operands.back(), arithmetic(0)), std::move(sign));
    result = node(Type::logical_and, of(std::move(result), std::move(link)));
  }
}

Expression ExpressionParser::arithmetic(int level) {
  Expression result = with_filters_and_tests(signed_operand());
  while (true) {
    const auto* found = std::ranges::find(operators, peek().spelling, &Operator::sign);
    if (found == operators.end() || found->level < level) return result;
    take();
    result = node(Type::arithmetic, of(std::move(result), arithmetic(found->level + 1)));
    result.operation = found->operation;
  }
}

Expression ExpressionParser::signed_operand() {
  if (!at("-") && !at("+")) return with_accessors(primary());
  const Nesting nesting(*this);
  const bool positive = take().spelling == "+";
  Expression negative = node(Type::minus, of(signed_operand()));
  return positive ? node(Type::minus, of(std::move(negative))) : negative;
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return literal(true);
  if (accept("false") || accept("False")) return literal(false);
  if (accept("none") || accept("None")) return literal(Value::none());
  if (accept("[")) return bracketed(Type::list, "]");
  if (accept("{")) return bracketed(Type::dict, "}");
  if (accept("(")) {
    Expression inner = at(")") ? node(Type::tuple) : bare_tuple(&ExpressionParser::expression);
    expect(")");
    return inner;
  }
  if (peek().type == Token::Type::name) return node(Type::variable, {}, take().spelling);
  if (peek().type != Token::Type::literal) unexpected("an expression");
  Value value = take().value;
  while (value.is(Kind::string) && peek().value.is(Kind::string)) value = add(value, take().value);
  return literal(std::move(value));
}

Expression ExpressionParser::bracketed(Type type, std::string_view closer) {
  std::vector<Expression> items;
  while (!accept(closer)) {
    items.push_back(expression());
    if (type == Type::dict) {
      expect(":");
      items.push_back(expression());
    }
    if (!at(closer)) expect(",");
  }
  return node(type, std::move(items));
}

Expression ExpressionParser::with_accessors(Expression subject) {
  while (true) {
    if (at("(")) {
      subject = node(Type::call, with_arguments(std::move(subject)));
    } else if (accept("[")) {
      subject = subscript(std::move(subject));
    } else if (!accept(".")) {
      return subject;
    } else if (peek().value.is(Kind::integer)) {
      subject = node(Type::item, of(std::move(subject), literal(take().value)));
    } else {
      subject = node(Type::attribute, of(std::move(subject)));
      subject.value = expect_name();
    }
  }
}

Expression ExpressionParser::subscript(Expression subject) {
  const auto bound = [&] { return at(":") || at("]") ? literal({}) : expression(); };
  std::vector<Expression> operands = of(std::move(subject), at(":") ? literal({}) : expression());
  const bool is_slice = accept(":");
  if (is_slice) {
    operands.push_back(bound());
    operands.push_back(accept(":") ? bound() : literal({}));
  }
  expect("]");
  return node(is_slice ? Type::slice : Type::item, std::move(operands));
}

Expression ExpressionParser::with_filters_and_tests(Expression subject) {
  while (true) {
    if (accept("|")) {
      subject = filters(std::move(subject));
    } else if (accept("is")) {
      subject = accept("not") ? node(Type::logical_not, of(test(std::move(subject))))
                              : test(std::move(subject));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::filters(Expression subject) {
  while (true) {
    std::string name = expect_name();
    subject = node(Type::filter, with_arguments(std::move(subject)), std::move(name));
    if (!accept("|")) return subject;
  }
}

Expression ExpressionParser::test(Expression subject) {
  std::string name = expect_name();
  // One argument needs no brackets, as in `is divisibleby 3`.
  const bool at_word = peek().type == Token::Type::name && !at("else") && !at("or") && !at("and");
  if (at_word || peek().type == Token::Type::literal || at("[") || at("{")) {
    return node(Type::test, of(std::move(subject), with_accessors(primary())), std::move(name));
  }
  return node(Type::test, with_arguments(std::move(subject)), std::move(name));
}

// `subject`, then the arguments in the brackets that follow, if any do.
std::vector<Expression> ExpressionParser::with_arguments(Expression subject) {
  std::vector<Expression> operands = of(std::move(subject));
  if (!accept("(")) return operands;
  while (!accept(")")) {
    if (peek(1).spelling == "=") {
      std::string name = expect_name();
      expect("=");
      operands.push_back(node(Type::keyword, of(expression()), std::move(name)));
    } else {
      operands.push_back(expression());
    }
    if (!at(")")) expect(",");
  }
  return operands;
}

}  // namespace ftune::jinja
