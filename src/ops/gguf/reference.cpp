#include "ops/gguf/reference.h"

#include "expr/node.h"
#include "ops/gguf/product.h"
#include "ops/quantize/reference.h"
#include "support/formats.h"

namespace tilewright::ops {
namespace {

int64_t bits_of(double integer, int bytes) {
  return std::llround(integer) & ((int64_t{1} << 8 * bytes) - 1);
}

/// Four weights, and the sizes of the terms that give them.
struct Quad {
  std::array<double, 4> values, sizes;
};

/// The decoding functions fold to constants, when they are given constants.
Quad decode_quad(const BlockFormat& format, const KnownOperand& weight, int64_t row,
                 int64_t column) {
  const int64_t block =
      row / kPanelRows * (weight.columns / format.values) + column / format.values;
  const auto word = [&](int w) {
    const int64_t at = (block * format.words() + w) * kPanelRows + row % kPanelRows;
    const int64_t width = weight.values.columns();
    return cast(u32, bits_of(weight.values.at(at / width, at % width), 4));
  };
  const bool has_spare = format.spare_bytes() > 0 && weight.scales;
  const double spare = has_spare ? weight.scales->at(0, block * kPanelRows + row % kPanelRows) : 0;
  const BlockBytes bytes(format.first_word, format.words(), word, cast(format.spare(), spare),
                         std::identity());
  const auto [codes, scale, minimum, lift] =
      format.decode(bytes, static_cast<int>(column % format.values));
  const double outer = format.has_outer_scale() && weight.extra ? weight.extra->at(0, 0) : 1;
  const double least = minimum.defined() ? minimum->real : 0;
  Quad quad{};
  for (int i = 0; i < 4; ++i) {
    const int64_t code = (codes->integer >> 8 * i & 255) >> lift;
    const double scaled = outer * scale->real * static_cast<double>(code - format.zero);
    quad.values.at(i) = scaled - least, quad.sizes.at(i) = std::abs(scaled) + std::abs(least);
  }
  return quad;
}

}  // namespace

std::optional<Reference> panels_reference(const KnownOperand& weight, std::string_view name) {
  const Checker call("prepare_weight", Loc::unknown());
  const BlockFormat* format = block_format(call, name);
  if (format == nullptr || !weight.format.empty()) return std::nullopt;
  const Matrix& given = weight.values;
  const int64_t blocks = columns_in(call, *format, given.columns()) / format->values;
  const auto read = [=](int64_t block, int64_t lane, int64_t offset, int count) {
    const int64_t row = block / blocks * kPanelRows + lane;
    int64_t bits = 0;
    for (int i = 0; i < count && row < given.rows(); ++i)
      bits |= bits_of(given.at(row, block % blocks * format->bytes + offset + i), 1) << 8 * i;
    return bits;
  };
  const auto [codes, spares, outer] = panel_layout(*format, given.rows(), blocks * format->values);
  const auto word = [=, width = codes.shape[1]](int64_t row, int64_t column) {
    const int64_t line = (row * width + column) / kPanelRows;
    const int64_t bits = read(line / format->words(), (row * width + column) % kPanelRows,
                              format->first_word + line % format->words() * 4, 4);
    return Expected{static_cast<double>(static_cast<int32_t>(bits))};
  };
  const auto spare = [=](int64_t /*row*/, int64_t at) {
    const int64_t bits =
        read(at / kPanelRows, at % kPanelRows, format->first_word > 0 ? 0 : 4 * format->words(),
             format->spare_bytes());
    return Expected{format->spare() == f16 ? decode(f16, bits) : static_cast<double>(bits)};
  };
  const auto scale = [scales = weight.scales](int64_t /*row*/, int64_t /*column*/) {
    return Expected{scales ? scales->at(0, 0) : 0};
  };
  return Reference{{{codes.type, codes.shape, word},
                    {spares.type, spares.shape, spare},
                    {outer.type, outer.shape, scale}}};
}

std::optional<Outcome> decoded_blocks(const KnownOperand& weight) {
  const BlockFormat* format = block_format(Checker("embedding", Loc::unknown()), weight.format);
  if (format == nullptr) return std::nullopt;
  return Outcome{f32, {weight.values.rows(), weight.columns}, [=](int64_t row, int64_t column) {
                   const Quad quad = decode_quad(*format, weight, row, column / 4 * 4);
                   return Expected{quad.values.at(column % 4), quad.sizes.at(column % 4) * 0x1p-22};
                 }};
}

std::optional<Reference> linear_of_blocks_reference(const Matrix& x, const KnownOperand& weight,
                                                    const Epilogue& epilogue) {
  const BlockFormat* format = block_format(Checker("linear", Loc::unknown()), weight.format);
  if (format == nullptr) return std::nullopt;
  const auto sum_at =
      [=, left = quantize_reference(without_slack(x), activation_request(*format)).outcomes](
          int64_t i, int64_t j) {
        Expected sum{0};
        for (int64_t first = 0; first < weight.columns; first += 4) {
          const Quad quad = decode_quad(*format, weight, j, first);
          for (int k = 0; k < 4; ++k) {
            const double a =
                left[0].at(i, first + k).value * left[1].at(i, first / format->group()).value;
            sum.value += a * quad.values.at(k),
                sum.slack += std::abs(a) * quad.sizes.at(k) * 0x1p-21;
          }
        }
        return sum;
      };
  Reference reference =
      product_reference(x, weight.values.rows(), weight.columns, i8, epilogue, sum_at);
  reference.workspace_bytes = 2 * static_cast<double>((x.rows() * 2 + 8) * weight.columns);
  return reference;
}

}  // namespace tilewright::ops
