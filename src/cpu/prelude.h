// The functions that printed C calls: what the language does not have, or has for scalars only.
#pragma once

#include <set>
#include <string>

#include "target/cpu.h"
#include "tilewright/type.h"

namespace tilewright::cpu {

/// A value narrower than 32 bits is held in 32: an integer extended, a float as its bits. A vector
/// of booleans has all ones in the lanes that are true.
Type held_as(Type type);
/// `f32`, `u32x16`, `bf16`: for the types that `held_as` gives, also the name of the C type.
std::string short_name(Type type);

/// Collects the definitions that a program needs, so that the C compiler reads no others, and no
/// header at all.
class Prelude {
 public:
  explicit Prelude(Cpu cpu) : cpu_(cpu) {}

  /// The C type that holds a value.
  std::string type(Type type);
  /// The name of a function, as `tw_max_f32x16`.
  std::string use(std::string_view function, Type type);

  std::string text() const;

 private:
  void define(const std::string& name);

  Cpu cpu_;
  std::set<int> widths_;
  std::set<std::string> defined_;
  std::string text_;
};

}  // namespace tilewright::cpu
