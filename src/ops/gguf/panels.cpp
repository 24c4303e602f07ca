#include "ops/gguf/panels.h"

#include "ops/parameters.h"
#include "ops/tensors.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

/// Any invalid code turns the outer scale into NaN.
struct DealRecipe {
  const BlockFormat* format;

  Kernel build() const {
    constexpr int kBlocks = 8;
    KernelBuilder kernel("deal_blocks");
    const Tensor bytes =
        declare_rows(kernel, "bytes", u8, kernel.dynamic("rows"), kernel.dynamic("row_bytes"));
    const PanelOperands to(kernel, *format);
    const Expr across = ceil_div(to.blocks, kBlocks);
    for (const Expr& index : grid({to.panels * across})) {
      const Expr panel = let("panel", trunc_div(index, across));
      for (auto [each, j] : parallel(kBlocks, kPanelRows)) {
        const Expr block = (index - panel * across) * kBlocks + each;
        const auto read = [&, j = j](const Expr& offset, int count) {
          Expr bits = cast(u32, 0);
          for (int i = 0; i < count; ++i)
            bits =
                bits | cast(u32, bytes(panel * kPanelRows + j, block * format->bytes + offset + i))
                           << 8 * i;
          return bits;
        };
        for (const Expr& w : serial(format->words())) {
          const Expr word = let("word", read(format->first_word + 4 * w, 4));
          to.words(panel, block, w, j) = word;
          if (!format->has_outer_scale()) continue;
          for (Taken _ : when(format->find_invalid(word) != 0))
            atomic_max(to.outer.view(i32, {1})(0), INT32_MAX);
        }
        if (const int count = format->spare_bytes(); count > 0) {
          const Expr bits = read(format->first_word > 0 ? 0 : 4 * format->words(), count);
          to.spares(panel, block, j) =
              reinterpret(format->spare(), cast(count == 1 ? u8 : u16, bits));
        }
      }
    }
    return kernel.finish();
  }
  bool operator==(const DealRecipe&) const = default;
};

void expect_matrix(const Call& call, const Weight& weight) {
  expect_rank(call, "weight", weight.values, 2, "N rows of GGUF blocks, of one expert at most");
}

}  // namespace

std::array<PreparedLayout::Part, 3> panel_layout(const BlockFormat& format, int64_t rows,
                                                 int64_t columns) {
  const int64_t blocks = round_up(rows, kPanelRows) * (columns / format.values);
  return {{{i32, {rows, pieces(blocks * format.words(), std::max<int64_t>(rows, 1))}},
           {format.spare(), {format.spare_bytes() > 0 ? blocks : 0}},
           {f32, {format.has_outer_scale() ? 1 : 0}}}};
}

int64_t columns_in(const Checker& call, const BlockFormat& format, int64_t row_bytes) {
  if (row_bytes % format.bytes != 0) {
    call.refuse(tilewright::format("a row of {} is blocks of {} bytes, but `weight` has rows of {}",
                                   format.name, format.bytes, row_bytes));
  }
  const int64_t columns = row_bytes / format.bytes * format.values;
  call.expect_within("K", columns, 0, kLongestSide);
  return columns;
}

PanelOperands::PanelOperands(KernelBuilder& kernel, const BlockFormat& format)
    : format(format),
      panels(kernel.dynamic("panels")),
      blocks(kernel.dynamic("blocks")),
      words(kernel.input("words", u32, {panels, blocks, format.words(), kPanelRows})),
      spares(kernel.input("spares", format.spare(), {panels, blocks, kPanelRows})),
      outer(kernel.input("outer", f32, {1})) {}

BlockBytes PanelOperands::block(const Expr& panel, const Expr& number, const Expr& row) const {
  return {format.first_word, format.words(),
          [this, panel, number, row](int w) { return words(panel, number, w, row); },
          spares(panel, number, row), [](const Expr& value) { return let("half", value); }};
}

Panels read_panels(Call& call, const BlockFormat& format, const Weight& weight) {
  expect_matrix(call, weight);
  call.expect_within("weight.columns", weight.columns, 0, kLongestSide);
  if (weight.columns % format.values != 0)
    call.refuse(
        tilewright::format("`weight.columns` must be given as K, a multiple of {}", format.values));
  Panels found{&format, weight.values.shape[0], weight.columns};
  const std::array given{MaybeTensor(weight.values), weight.scales, weight.extra};
  const std::array names{"weight.codes", "weight.scales", "weight.extra"};
  std::array<Strided, 3> parts;
  for (size_t i = 0; const auto& [type, shape] : panel_layout(format, found.rows, found.columns)) {
    if (shape != Shape{0}) {
      if (!given.at(i)) call.refuse(tilewright::format("`{}` is missing", names.at(i)));
      call.expect_shape(names.at(i), *given.at(i), shape, "as `prepare_weight` gave it");
      parts.at(i) = call.dense(call.matrix(names.at(i), *given.at(i), std::array{type}));
    }
    ++i;
  }
  const Shape of_blocks{pieces(found.rows, kPanelRows), found.columns / format.values};
  found.words = shaped(parts[0].as(u32), {of_blocks[0], of_blocks[1], format.words(), kPanelRows});
  if (format.spare_bytes() > 0)
    found.spares = dense_tensor(parts[1].data, format.spare(), parts[0].device,
                                {of_blocks[0], of_blocks[1], kPanelRows});
  found.outer = parts[2].flat();
  return found;
}

PreparedWeight prepare_panels(Call& call, const BlockFormat& format, const Weight& weight) {
  expect_matrix(call, weight);
  const bool is_prepared = !weight.format.empty();
  if (!is_prepared && weight.values.type != u8 && weight.values.type != i8)
    call.refuse(tilewright::format("{} comes as rows of uint8, not of {}", format.name,
                                   weight.values.type.name()));
  const int64_t columns =
      is_prepared ? weight.columns : columns_in(call, format, weight.values.shape[1]);
  const Panels given = is_prepared ? read_panels(call, format, weight) : Panels();
  Strided bytes;
  Strided outer = given.outer;
  if (!is_prepared) {
    bytes = call.rows("weight", weight.values, std::array{weight.values.type}).as(u8);
    if (weight.extra || weight.scales.has_value() != format.has_outer_scale()) {
      call.refuse(tilewright::format(
          "{} comes as {}", format.name,
          format.has_outer_scale() ? "a pair of its bytes and its scale" : "bytes alone"));
    }
    if (weight.scales) outer = as_single(call, "weight_scales", *weight.scales);
  }

  const auto layout = panel_layout(format, weight.values.shape[0], columns);
  const auto make = [&](int i) { return call.output(layout.at(i).type, layout.at(i).shape); };
  PreparedWeight made{std::string(format.name), columns, make(0), make(1), make(2)};
  const Panels to = read_panels(call, format, made);
  call.clear(as_matrix(made.codes));
  if (format.has_outer_scale()) call.copy(outer, to.outer);
  if (as_matrix(made.codes).is_empty()) return made;
  if (!is_prepared) {
    call.launch(DealRecipe{&format}, {bytes, to.words, to.spares, to.outer});
    return made;
  }
  call.copy(given.words, to.words);
  if (!to.spares.is_absent()) call.copy(given.spares, to.spares);
  return made;
}

}  // namespace tilewright::ops
