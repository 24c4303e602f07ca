// The rows that latent attention reads, in each of the forms that they are stored in.
#pragma once

#include "ops/parameters.h"

namespace tilewright::ops {

/// A row is `coded` columns in `e4m3`, and then the rest in 16 bits.
struct RowFormat {
  int dim = 0, coded = 0;
  int group = 0;  ///< The codes that share a scale, if they have any.
  Type scale = f32;
  /// If not, all the scales of a page follow all its rows.
  bool has_scales_inside = true;
  int scale_bytes = 0;

  /// DeepSeek's formats, by their bytes for each key.
  static std::optional<RowFormat> of_bytes(int64_t bytes);
  /// Where the columns that are not coded start.
  int floats_offset_bytes() const { return coded + (has_scales_inside ? scale_bytes : 0); }
  int row_bytes() const { return floats_offset_bytes() + 2 * (dim - coded); }

  bool operator==(const RowFormat&) const = default;
};

struct CacheForm {
  RowFormat format;
  Type floats = bf16;
  int page = 0;  ///< The rows in one. Without pages, each sequence of the batch stands for one.
  /// The bytes that every row starts on a multiple of. Strides and offsets count these.
  int grain = 16;

  /// The same for the scales.
  int scales_grain() const { return std::min(grain, format.scale_bytes); }

  bool operator==(const CacheForm&) const = default;
};

/// A call gives the memory once for each type that it holds, as a matrix in which a row starts at
/// every grain. So one number finds a row whatever the strides, and -1 finds zeros.
class Cache {
 public:
  /// The offsets of an invalid row may be those of any other.
  struct Row {
    Expr offset, scales_offset;
    Expr is_valid = true;
  };

  Cache(KernelBuilder& kernel, const std::string& name, const CacheForm& form);

  /// Where a group's rows of a page start.
  Expr start(const Expr& page, const Expr& group = 0) const;
  Row row(const Expr& is_valid, const Expr& start, const Expr& index) const;
  /// One that is numbered through all the pages.
  Row numbered_row(const Expr& number) const;

  Element code(const Row& row, const Expr& column) const { return codes_(row.offset, column); }
  Element scale(const Row& row, const Expr& group) const {
    return scales_(row.scales_offset, group);
  }
  Element uncoded(const Row& row, const Expr& column) const {
    return floats_(row.offset, column - form.format.coded);
  }
  /// What a code stands for, as one of the `floats`.
  Expr decoded(const Expr& code, const Expr& scale) const;

  CacheForm form;
  Expr pages, rows;  ///< The latter in all the pages, or without pages in one sequence.

 private:
  Tensor floats_, codes_, scales_;
  Expr by_page_, by_row_, by_group_;
};

}  // namespace tilewright::ops
