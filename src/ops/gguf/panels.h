// A GGUF weight as it is prepared. Its rows are dealt into *panels* of 16, in which each word of a
// block lies beside the same word of the other rows. So a vector's lanes, or neighbouring threads,
// are rows, and no format needs a layout of its own.
#pragma once

#include "ops/formats/weight.h"
#include "ops/gguf/blocks.h"

namespace tilewright::ops {

inline constexpr int kPanelRows = 16;

/// The codes have a row for each of the weight's, so that N can be read off them, and are wide
/// enough to hold whole panels.
std::array<PreparedLayout::Part, 3> panel_layout(const BlockFormat& format, int64_t rows,
                                                 int64_t columns);

/// What a kernel is given.
struct Panels {
  const BlockFormat* format;
  int64_t rows, columns;
  Strided words;   ///< Panels x blocks x words x rows.
  Strided spares;  ///< Panels x blocks x rows.
  Strided outer;
};

Panels read_panels(Call& call, const BlockFormat& format, const Weight& weight);

struct PanelOperands {
  PanelOperands(KernelBuilder& kernel, const BlockFormat& format);

  BlockBytes block(const Expr& panel, const Expr& number, const Expr& row) const;

  const BlockFormat& format;
  Expr panels, blocks;
  Tensor words, spares, outer;
};

/// K, for rows of so many bytes. Refuses rows that are not whole blocks.
int64_t columns_in(const Checker& call, const BlockFormat& format, int64_t row_bytes);

/// From rows of bytes, or as a copy of a prepared weight.
PreparedWeight prepare_panels(Call& call, const BlockFormat& format, const Weight& weight);

}  // namespace tilewright::ops
