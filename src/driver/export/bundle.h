// One exported function, before it is printed: what it takes, and the programs that it runs.
#pragma once

#include "driver/variant.h"

namespace tilewright::exporting {

/// Of the files and of what they promise. It rises when a caller would have to change.
inline constexpr int kFormat = 1;
/// What a workspace, and each tensor of an operator, must start on.
inline constexpr int kAlignment = 16;

/// A parameter of the exported function.
struct Port {
  enum Kind : uint8_t {
    Tensor,
    Size,     ///< An integer on which the bytes of the tensors or of the workspace depend.
    Scalar,   ///< Any other number.
    Address,  ///< A pointer of which nothing is known.
  };

  std::string name;
  Kind kind;
  int place;  ///< In the list of tensors `t`, or else in that of numbers `v`.
  Type type;
  std::string note;  ///< For the header.
  bool is_written = false;
  int alignment = 0;      ///< Of a tensor. 0 if it is never touched, and so may be null.
  bool is_fixed = false;  ///< A tensor of one length only, so that a longer one is a mistake.
};

struct Bundle {
  std::string name;
  std::string summary;  ///< A sentence for the header.
  std::vector<Port> ports;
  int tensors = 1, numbers = 1;  ///< The lengths of `t` and `v`, which are never empty.
  Target target;
  /// That of any of its kernels. Null if there is none.
  const Toolchain* toolchain = nullptr;
  /// Whether the one size is a number of rows, whose workspace must do for fewer too.
  bool counts_rows = false;

  struct Lowered {
    Program program;
    const Symbols* symbols;
  };
  /// Each becomes `void tw_program_N(tw_call*, void* const* t, const int64_t* v)`, where `t` has a
  /// place for each parameter and `v` one for each symbol.
  std::vector<Lowered> programs;

  /// C, which defines these two with the help of `shared_source`:
  ///
  ///     static void tw_measure(tw_call* call, const int64_t* v, int64_t* bytes);
  ///     static void tw_perform(tw_call* call, void* const* t, const int64_t* v);
  ///
  /// The first checks the sizes, and gives the bytes of each tensor. The second runs programs.
  std::string source;
};

/// Throws an `Error` unless the kernel has code of its own for a CPU or a GPU.
void expect_exportable(const Origin& origin);
/// Throws an `Error` unless files and C names can start with it.
void expect_name(const std::string& name);

/// Gives the paths. Nothing is written unless all could be built, and no file is replaced that an
/// export did not write.
std::vector<std::string> write_bundle(const Bundle& bundle, const std::string& folder);

}  // namespace tilewright::exporting
