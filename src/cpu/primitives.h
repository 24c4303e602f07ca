// The text of the prelude's functions.
#pragma once

#include <span>
#include <string_view>

#include "target/cpu.h"

namespace tilewright::cpu {

/// One definition of the function `tw_<name>_<type>`. Its texts have these placeholders:
///
///     @   the element's type            $   `x16` for a vector of 16, nothing for a scalar
///     ~   the type that holds it        #   the number of lanes
///     ?   the function's name           `   a list with `x` for each lane
///     \   `f` if the type is `f32`      $$  a dollar sign
struct Primitive {
  enum Shape : uint8_t {
    Any,
    Scalar,
    Vector,
    Register,  ///< A vector that one register holds.
  };

  std::string_view name;   ///< Empty for all.
  std::string_view types;  ///< With or without lanes, between spaces. Empty for all.
  Shape shape;
  Cpu::Variant needs;
  std::string_view signature;  ///< `result(parameters)`
  std::string_view body;
};

/// The first that fits is taken. A vector function that has none calls the scalar one for each
/// lane.
std::span<const Primitive> primitives();
/// Those of dot products and lookups, which are tried before those above.
std::span<const Primitive> dot_primitives();
/// WebAssembly's own forms, which are tried before all others.
std::span<const Primitive> wasm_primitives();

}  // namespace tilewright::cpu
