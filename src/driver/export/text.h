// The parts of an export's files.
#pragma once

#include "cpu/printer.h"
#include "driver/export/bundle.h"

namespace tilewright::exporting {

using cpu::literal;

std::string print_integer(int64_t value);
/// Text that cannot end a comment, or go on to the next line.
std::string as_comment(std::string_view text);
/// An `int64_t` with the value that a `Formula` has. It may fail `call`, and reads the symbols from
/// `v`. Throws a `CompileError` for an operation that it cannot print.
std::string print_formula(const Expr& e, const Symbols& symbols);
/// As the elements of an array, of which there is at least one.
std::string print_formulas(const std::vector<Expr>& all, const Symbols& symbols);
/// The `tw_program_N` functions. Kernels are numbered through all of them.
std::string print_programs(const Bundle& bundle);

/// `tw_call`, and what formulas, programs and launchers do with it.
std::string_view shared_source();

/// A back end. Its `launcher` defines `tw_begin`, `tw_clear`, `tw_copy`, `tw_resident` and
/// `tw_launch`.
struct BackEnd {
  std::string kernels;  ///< It stands before any header, whose macros could spoil its names.
  std::string launcher;
};
BackEnd print_for_cpu(const Bundle& bundle);
BackEnd print_for_cuda(const Bundle& bundle);

/// The ports' names, as C, C++ and JavaScript can take them.
std::vector<std::string> port_names(const Bundle& bundle);
std::string print_header(const Bundle& bundle);
/// The functions that the header declares.
std::string print_entries(const Bundle& bundle);
std::string print_loader(const Bundle& bundle);

}  // namespace tilewright::exporting
