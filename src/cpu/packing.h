// The operands of a gemm, in the form that a micro-kernel reads.
//
// A *word* is one lane of the accumulator's width. It holds one element, or as many neighbours
// along K as the processor's dot product takes. B is cut into panels of a few vectors of columns,
// and each panel is a matrix of words with a row for each step along K:
//
//     b[panel][k / elements_per_word][n % panel_width]
//
// The rows of a panel are padded to a multiple of a vector's lanes, and so are B's columns. A is a
// matrix of words in the order that the program gave it.
#pragma once

#include "ir/walk.h"
#include "target/cpu.h"

namespace tilewright::cpu {

/// How many of `sum` a vector holds.
int lanes_of(Type sum, Cpu cpu);
int64_t panel_width(int64_t columns, Type sum, Cpu cpu);
/// Whether signed bytes of A are packed with 128 added, because the dot product wants no sign.
inline bool is_biased(const MatrixForm& form, Cpu cpu) { return form.a == i8 && cpu.is_x86(); }

/// Replaces each `Gemm` by a `Multiply` of packed operands. A tile that only gemms read is packed
/// by the loops that fill it; any other just before the gemm.
Block pack_gemms(const Block& body, Cpu cpu);

}  // namespace tilewright::cpu
