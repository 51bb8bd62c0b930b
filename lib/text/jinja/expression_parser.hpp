// A cursor over tokens that reads expressions, with Jinja's precedence.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.hpp"
#include "text/jinja/syntax.hpp"

namespace ftune::jinja {

class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& peek(std::size_t ahead = 0) const;
  const Token& take();
  // Each is about a symbol or a name with this spelling.
  bool at(std::string_view spelling) const { return peek().spelling == spelling; }
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  std::string expect_name();

  Expression expression();
  // An expression without a trailing `if`, which belongs to the statement.
  Expression disjunction();
  // One `element`, or a tuple of several without brackets.
  Expression bare_tuple(Expression (ExpressionParser::*element)());
  // What `for` and `set` assign to.
  Expression target();
  // `name(arguments) | name(arguments) ...`, applied to `subject`.
  Expression filters(Expression subject);

  Expression literal(Value value) const;
  Expression node(Expression::Type type, std::vector<Expression> operands = {},
                  std::string name = {}) const;

  // Counts a level of recursion for as long as it lives, so that no source overflows the stack.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

 private:
  [[noreturn]] void unexpected(std::string_view expected) const;

  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(int level);
  Expression signed_operand();
  Expression primary();
  Expression bracketed(Expression::Type type, std::string_view closer);
  Expression with_accessors(Expression subject);
  Expression subscript(Expression subject);
  Expression with_filters_and_tests(Expression subject);
  Expression test(Expression subject);
  std::vector<Expression> with_arguments(Expression subject);

  std::vector<Token> tokens_;
  std::size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace ftune::jinja
