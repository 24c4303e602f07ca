// Expressions and accesses, spelled in C.
#pragma once

#include <unordered_map>

#include "cpu/prelude.h"
#include "expr/node.h"
#include "ir/names.h"

namespace tilewright::cpu {

/// The C type of an array's elements. Two of 4 bits share one.
std::string element_type(Type type, Prelude& prelude);

class Values {
 public:
  explicit Values(Prelude& prelude);

  /// Each gives a new name, by which the thing is known from then on.
  std::string declare(const Expr& var);
  std::string declare(const Buffer& buffer);
  std::string fresh(std::string_view wish);

  std::string operator()(const Expr& e);
  std::string store(const Expr& address, const Expr& value);
  std::string stream(const Expr& address, const Expr& value);
  /// The pointer and the offset, as the prelude's functions take them.
  std::string place(const Expr& access);

  std::string convert(Type from, Type to, const std::string& value);
  /// From an unsigned integer as `held_as` holds it.
  std::string from_bits(Type type, const std::string& bits);

 private:
  std::string operand(const Expr& e);
  std::string call(std::string_view function, Type type, std::span<const Expr> args);
  std::string as(Type type, const std::string& value);
  std::string wrap(Type type, const std::string& value);
  std::string to_bits(Type type, const std::string& value);
  std::string literal(const Expr& e);
  std::string element(const Expr& access);
  std::string in_lanes(const char* verb, const char* scattered, const Expr& access,
                       const std::string& stored);
  std::string stored(const Expr& value);
  std::string store_whole(const char* verb, const Expr& address, const Expr& concat);
  std::string load(const Expr& e);
  std::string on_integers(const Expr& e);
  std::string on_floats(const Expr& e);
  std::string infix(const Expr& e, std::string_view symbol);

  Prelude& prelude_;
  Names names_;
  std::unordered_map<const void*, std::string> current_;
};

}  // namespace tilewright::cpu
