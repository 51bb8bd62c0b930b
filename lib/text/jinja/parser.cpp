#include "text/jinja/parser.hpp"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "text/jinja/expression_parser.hpp"

namespace ftune::jinja {
namespace {

using Type = Statement::Type;

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokenize(source)) {}

  // Reads statements until a tag that starts with one of `closers`, and stops before that name.
  Body body_until(std::initializer_list<std::string_view> closers) {
    const ExpressionParser::Nesting nesting(tokens_);
    const int first_line = line_;
    Body body;
    while (tokens_.peek().type != Token::Type::end) {
      line_ = tokens_.peek().line;
      Statement statement{.line = line_};
      if (tokens_.accept("{%")) {
        if (std::ranges::find(closers, tokens_.peek().spelling) != closers.end()) return body;
        read_block(statement);
        tokens_.expect("%}");
      } else if (tokens_.accept("{{")) {
        statement.expressions.push_back(tokens_.bare_tuple(&ExpressionParser::expression));
        tokens_.expect("}}");
      } else {
        statement.expressions.push_back(tokens_.literal(tokens_.take().value));
      }
      body.push_back(std::move(statement));
    }
    if (closers.size() > 0) {
      fail(first_line, fmt::format("this block has no {{% {} %}}", *closers.begin()));
    }
    return body;
  }

 private:
  void read_block(Statement& statement) {
    const std::string tag = tokens_.expect_name();
    if (tag == "if") return read_branch(statement);
    if (tag == "for") return read_loop(statement);
    if (tag == "set") return read_set(statement);
    if (tag == "macro") return read_macro(statement);
    if (tag == "filter") {
      statement.type = Type::filter;
      statement.expressions.push_back(tokens_.filters(tokens_.node(Expression::Type::body)));
      read_closed_body(statement, "endfilter");
    } else if (tag == "generation") {
      statement.type = Type::generation;
      read_closed_body(statement, "endgeneration");
    } else if (tag == "break" || tag == "continue") {
      if (!in_loop_) fail(line_, fmt::format("\"{}\" is not directly within a loop", tag));
      statement.type = tag == "break" ? Type::loop_break : Type::loop_continue;
    } else {
      fail(line_, fmt::format("the tag \"{}\" is out of place, or not supported", tag));
    }
  }

  void read_body(Statement& statement, std::initializer_list<std::string_view> closers) {
    tokens_.accept(":");
    tokens_.expect("%}");
    statement.bodies.push_back(body_until(closers));
  }

  // A body from which `break` and `continue` can't escape.
  void read_closed_body(Statement& statement, std::string_view closer) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    read_body(statement, {closer});
    tokens_.expect(closer);
    in_loop_ = was_in_loop;
  }

  void read_branch(Statement& statement) {
    statement.type = Type::branch;
    while (statement.bodies.empty() || tokens_.accept("elif")) {
      statement.expressions.push_back(tokens_.bare_tuple(&ExpressionParser::disjunction));
      read_body(statement, {"endif", "elif", "else"});
    }
    if (tokens_.accept("else")) {
      statement.expressions.push_back(tokens_.literal(true));
      read_body(statement, {"endif"});
    }
    tokens_.expect("endif");
  }

  void read_loop(Statement& statement) {
    statement.type = Type::loop;
    statement.expressions.push_back(tokens_.bare_tuple(&ExpressionParser::target));
    tokens_.expect("in");
    statement.expressions.push_back(tokens_.bare_tuple(&ExpressionParser::disjunction));
    if (tokens_.accept("if")) statement.expressions.push_back(tokens_.expression());
    if (tokens_.at("recursive")) fail(line_, "recursive loops are not supported; use a macro");
    const bool was_in_loop = std::exchange(in_loop_, true);
    read_body(statement, {"endfor", "else"});
    in_loop_ = was_in_loop;
    if (tokens_.accept("else")) read_body(statement, {"endfor"});
    tokens_.expect("endfor");
  }

  void read_set(Statement& statement) {
    statement.type = Type::set;
    statement.expressions.push_back(tokens_.bare_tuple(&ExpressionParser::target));
    if (tokens_.accept("=")) {
      statement.expressions.push_back(tokens_.bare_tuple(&ExpressionParser::expression));
      return;
    }
    const Expression text = tokens_.node(Expression::Type::body);
    statement.expressions.push_back(tokens_.accept("|") ? tokens_.filters(text) : text);
    read_closed_body(statement, "endset");
  }

  void read_macro(Statement& statement) {
    statement.type = Type::macro;
    statement.expressions.push_back(
        tokens_.node(Expression::Type::variable, {}, tokens_.expect_name()));
    tokens_.expect("(");
    while (!tokens_.accept(")")) {
      const std::string name = tokens_.expect_name();
      const Expression otherwise = tokens_.accept("=")
                                       ? tokens_.expression()
                                       : tokens_.literal(Value::undefined('"' + name + '"'));
      statement.expressions.push_back(tokens_.node(Expression::Type::keyword, {otherwise}, name));
      if (!tokens_.at(")")) tokens_.expect(",");
    }
    read_closed_body(statement, "endmacro");
  }

  ExpressionParser tokens_;
  int line_ = 1;  // Of the tag being read.
  bool in_loop_ = false;
};

}  // namespace

Body parse(std::string_view source) { return Parser(source).body_until({}); }

}  // namespace ftune::jinja
