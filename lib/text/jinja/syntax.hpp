// The tree that a template is parsed into.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/jinja/value.hpp"

namespace ftune::jinja {

struct Expression {
  enum class Type : std::uint8_t {
    literal,      // value
    variable,     // name
    list,         // [operands...]
    tuple,        // (operands...)
    dict,         // {operands[0]: operands[1], ...}
    attribute,    // operands[0].value
    item,         // operands[0][operands[1]]
    slice,        // operands[0][operands[1]:operands[2]:operands[3]]
    call,         // operands[0](operands[1]...)
    filter,       // operands[0] | name(operands[1]...)
    test,         // operands[0] is name(operands[1]...), and every comparison
    keyword,      // name=operands[0], among arguments
    arithmetic,   // operation(operands[0], operands[1])
    minus,        // -operands[0]
    logical_not,  // not operands[0]
    logical_and,  // operands[0] and operands[1]
    logical_or,   // operands[0] or operands[1]
    conditional,  // operands[0] if operands[1] else operands[2]
    body,         // The text that the enclosing set or filter block wrote.
  };

  Type type = Type::literal;
  int line = 0;
  int size = 1;  // Of the tree below and including this node.
  int height = 1;
  std::string name;
  Value value;
  Value (*operation)(const Value&, const Value&) = nullptr;
  std::vector<Expression> operands;
};

struct Statement {
  enum class Type : std::uint8_t {
    print,          // expressions: value
    branch,         // expressions: a condition for each of the bodies
    loop,           // expressions: target, items, condition; bodies: loop, else
    loop_break,     //
    loop_continue,  //
    set,            // expressions: target, value; bodies: the block, if it has one
    filter,         // expressions: value; bodies: the block
    macro,          // expressions: target, then a keyword with a default for each parameter; bodies
    generation,     // bodies: what the assistant says
  };

  Type type = Type::print;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<std::vector<Statement>> bodies;
};

using Body = std::vector<Statement>;

}  // namespace ftune::jinja
