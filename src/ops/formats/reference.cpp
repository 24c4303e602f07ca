#include "ops/formats/reference.h"

#include <algorithm>
#include <cmath>

#include "ops/formats/weight.h"
#include "ops/quantize/reference.h"
#include "support/formats.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

/// A mean in `f32` depends on the order of its sum, by up to this share.
constexpr double kMeanSlack = 0x1p-16;

double in_f32(double x) { return static_cast<float>(x); }
Entries always(double value) {
  return [value](int64_t, int64_t) { return value; };
}

Format format_named(std::string_view name) {
  return read_format(Checker("prepare_weight", Loc::unknown()), "format", name);
}

CodedModel with_unit_scales(Format format, int64_t columns) {
  return {format, columns, {}, always(0), always(1), always(1)};
}

double from_bits(Type code, int64_t bits) {
  bits &= (1 << code.bits) - 1;
  return code.is_float() ? decode(code, bits)
                         : static_cast<double>(bits - (bits >> (code.bits - 1) << code.bits));
}

/// Of scales for all, for each matrix or for each row.
Entries coarse(const Matrix& scales, int64_t rows) {
  const auto count = static_cast<int64_t>(scales.elements());
  return [=](int64_t i, int64_t) {
    const int64_t place = i / (rows / count);
    return scales.at(place / scales.columns(), place % scales.columns());
  };
}

Entries by_groups(const Matrix& scales, int64_t group, int64_t each = 1, int group_rows = 1) {
  return [=](int64_t i, int64_t k) {
    return scales.at(i / each * pieces(each, group_rows) + i % each / group_rows,
                     scales.columns() == 1 ? 0 : k / group);
  };
}

CodedModel by_request(const Matrix& x, const Coding& coding, const Request& request) {
  // Each matrix is padded to whole blocks.
  const int group_rows = request.scheme.group_rows;
  const int64_t each = group_rows > 1 ? std::max<int64_t>(*coding.matrix_rows, 1) : 1;
  const int64_t padded = round_up(each, group_rows);
  const Outcome spaced{
      x.type, {x.rows() / each * padded, x.columns()}, [=](int64_t i, int64_t j) {
        return Expected{i % padded < each ? x.at(i / padded * each + i % padded, j) : 0};
      }};
  const std::vector<Outcome> parts = quantize_reference(spaced, request).outcomes;
  CodedModel model = with_unit_scales(coding.format, x.columns());
  model.code = [=, codes = parts[0].at](int64_t i, int64_t k) {
    return codes(i / each * padded + i % each, k).value;
  };
  (coding.group > 0 ? model.scale : model.outer) =
      by_groups(exactly(parts[1]), request.scheme.group, each, group_rows);
  return model;
}

Entries outer_scales(const Matrix& x, const Coding& coding) {
  const int64_t each = coding.has_outer_by_row() ? 1 : coding.matrix_rows.value_or(x.rows());
  const auto of_matrix = remembering([=](int64_t matrix) {
    double largest = 0;
    double sum = 0;
    for (int64_t i = matrix * each; i < (matrix + 1) * each; ++i) {
      for (int64_t j = 0; j < x.columns(); ++j) {
        const double size = std::abs(x.at(i, j));
        largest = std::max(largest, size), sum += size;
      }
    }
    return in_f32(std::max(coding.format == Format::Ternary
                               ? sum / static_cast<double>(each * x.columns())
                               : largest / traits(coding.format).outer_range,
                           coding.least_outer()));
  });
  return [=](int64_t i, int64_t) { return of_matrix(i / each); };
}

struct Group {
  double scale, zero, inverse;
};

Group int4_group(Type scale_type, double least, double most) {
  const double step = in_f32(in_f32(-least / 15) + in_f32(most / 15));
  const double scale =
      nearest_value(scale_type, std::max(step, scale_type == f16 ? 0x1p-24 : 0x1p-126));
  const double inverse = in_f32(1 / scale);
  return {scale, std::min(std::nearbyint(in_f32(-least * inverse)) - 8, 7.0), inverse};
}

Group nvfp4_group(double amax, double outer) {
  const double scale = nearest_value(e4m3, in_f32(amax / in_f32(6 * outer)));
  return {scale, 0, scale == 0 ? 0 : in_f32(1 / in_f32(scale * outer))};
}

/// With the scales that `Woven` says.
CodedModel as_stored(CodedModel model) {
  if (model.format == Format::Nvfp4) {
    model.code = [given = model](int64_t i, int64_t k) {
      const double scale = given.scale(i, k);
      return scale == 0 ? 0 : given.code(i, k) * (scale < 0 ? -1 : 1);
    };
    model.scale = [given = model.scale](int64_t i, int64_t k) {
      int exponent = 0;
      const double half = std::frexp(std::abs(given(i, k)), &exponent);
      return std::isnan(half) ? 127 : (half == 0 ? -128 : 8 * (exponent + 4) + 16 * half);
    };
  } else if (model.format == Format::Mxfp4) {
    const auto outer = remembering([given = model](int64_t i) {
      double largest = 2;
      for (int64_t k = 0; k < given.columns && !std::isnan(largest);
           k += traits(given.format).group)
        largest = std::max(given.scale(i, k), largest);
      return largest / 2;
    });
    model.outer = [=](int64_t i, int64_t) { return outer(i); };
    model.scale = [=, given = model.scale](int64_t i, int64_t k) { return given(i, k) / outer(i); };
  }
  return model;
}

/// A word of woven codes. It may be any if a ternary code depends on the last bits of the mean.
Expected woven_word(const CodedModel& model, const Matrix* floats, int64_t row, int64_t word) {
  const Woven woven{model.format};
  const Type code = traits(model.format).code;
  uint32_t all = 0;
  for (int field = 0; field < woven.per_word(); ++field) {
    const int64_t k = woven.column_of(word, field);
    const double value = k < model.columns ? model.code(row, k) : 0;
    if (k < model.columns && floats != nullptr && model.format == Format::Ternary &&
        std::abs(std::abs(floats->at(row, k)) / model.outer(row, k) - 0.5) < kMeanSlack)
      return kAnything;
    const auto bits = code.is_float() ? encode(code, value) : static_cast<int64_t>(value);
    for (int bit = 0; bit < code.bits; ++bit)
      all |= ((bits ^ woven.flipped()) >> bit & 1) << woven.position_of(k, bit);
  }
  return {static_cast<double>(static_cast<int32_t>(all))};
}

}  // namespace

Entries CodedModel::values(Type multiplied) const {
  return [*this, multiplied](int64_t i, int64_t k) {
    const double inner = (code(i, k) - zero(i, k)) * scale(i, k);
    return (multiplied.bits == 16 ? nearest_value(multiplied, in_f32(inner)) : inner) * outer(i, k);
  };
}

double unpacked(const Matrix& bytes, Type code, int64_t row, int64_t column) {
  const int each = 8 / code.bits;
  return from_bits(code,
                   static_cast<int64_t>(bytes.at(row, column / each)) >> column % each * code.bits);
}

int64_t rows_of_each(const Matrix& weight) {
  if (weight.shape.size() < 2) throw ArgumentError(Loc::unknown(), "a weight must be N x K");
  return weight.shape[weight.shape.size() - 2];
}

CodedModel encoded(const Matrix& x, const Coding& coding) {
  const Format format = coding.format;
  const std::optional<Request> request = coding.request(x.columns());
  CodedModel model =
      request ? by_request(x, coding, *request) : with_unit_scales(format, x.columns());
  const int64_t across = coding.group > 0 ? pieces(x.columns(), coding.group) : 0;
  model.bytes = x.elements() * (traits(format).code.bits == 4 ? 0.5 : 1) +
                static_cast<double>(round_up(x.rows(), 4) * (4 * across + 12));
  if (request) return model;
  if (traits(format).outer_range > 0) model.outer = outer_scales(x, coding);
  if (across == 0) {
    model.code = [=, outer = model.outer](int64_t i, int64_t k) {
      const double scaled = in_f32(x.at(i, k) * in_f32(1 / outer(i, k)));
      return format == Format::Ternary ? std::clamp(std::nearbyint(scaled), -1.0, 1.0)
                                       : nearest_value(e4m3, scaled);
    };
    return model;
  }

  const auto groups = remembering([=, outer = model.outer](int64_t group) {
    const int64_t left = group % across * coding.group;
    double least = 0;
    double most = 0;
    for (int64_t j = left; j < std::min(left + coding.group, x.columns()); ++j) {
      const double value = x.at(group / across, j);
      least = std::min(least, value), most = std::max(most, value);
    }
    return format == Format::Int4 ? int4_group(coding.scale_type(x.type), least, most)
                                  : nvfp4_group(std::max(-least, most), outer(group / across, 0));
  });
  const auto own = [=](int64_t i, int64_t k) { return groups(i * across + k / coding.group); };
  model.scale = [=](int64_t i, int64_t k) { return own(i, k).scale; };
  model.zero = [=](int64_t i, int64_t k) { return own(i, k).zero; };
  model.code = [=](int64_t i, int64_t k) {
    const double scaled = in_f32(x.at(i, k) * own(i, k).inverse);
    return format == Format::Int4 ? std::clamp(std::nearbyint(scaled) + own(i, k).zero, -8.0, 7.0)
                                  : nearest_value(e2m1, scaled);
  };
  return model;
}

CodedModel as_given(const KnownOperand& given, const Coding& coding) {
  const Matrix& codes = given.values;
  const Matrix& scales = *given.scales;
  const Type code = traits(coding.format).code;
  const bool are_bytes = code.bits < codes.type.bits;
  CodedModel model = with_unit_scales(
      coding.format, are_bytes ? columns_in(coding.format, codes.columns()) : codes.columns());
  model.code = codes.at;
  if (are_bytes) model.code = [=](int64_t i, int64_t k) { return unpacked(codes, code, i, k); };
  if (code == e4m3 && scales.shape.size() == codes.shape.size() &&
      scales.columns() == pieces(model.columns, kScaleGroup) && scales.elements() > 1) {
    model.scale = scales.rows() == codes.rows()
                      ? by_groups(scales, kScaleGroup)
                      : by_groups(scales, kScaleGroup, coding.matrix_rows.value_or(1), kScaleGroup);
  } else if (code.bits != 4) {
    model.outer = coarse(scales, codes.rows());
  } else {
    model.scale = by_groups(scales, coding.group);
    if (given.extra && code == i4) model.zero = by_groups(*given.extra, coding.group);
    if (given.extra && code != i4) model.outer = coarse(*given.extra, codes.rows());
  }
  return model;
}

CodedModel weight_model(const KnownOperand& weight) {
  const int64_t n = rows_of_each(weight.values);
  const Format format = weight.format.empty() ? Format::Fp8Block : format_named(weight.format);
  if (!Woven::suits(format)) return as_given(weight, {format, n});
  const Woven woven{format};
  CodedModel model = with_unit_scales(format, weight.columns);
  model.code = [woven, words = weight.values.at](int64_t i, int64_t k) {
    const auto word = static_cast<int64_t>(words(i, woven.word_of(k)));
    int64_t bits = woven.flipped();
    for (int bit = 0; bit < woven.bits(); ++bit)
      bits ^= (word >> woven.position_of(k, bit) & 1) << bit;
    return from_bits(traits(woven.format).code, bits);
  };
  const int64_t groups = rows_of_each(*weight.scales);
  const auto transposed = [=,
                           group = group_of(format, weight.columns, groups)](const Matrix& part) {
    return [=](int64_t i, int64_t k) { return part.at(i / n * groups + k / group, i % n); };
  };
  if (format == Format::Ternary) {
    model.outer = coarse(*weight.scales, weight.values.rows());
    return model;
  }
  model.scale = transposed(*weight.scales);
  if (weight.extra && format == Format::Int4) model.zero = transposed(*weight.extra);
  if (weight.extra && format != Format::Int4)
    model.outer = coarse(*weight.extra, weight.values.rows());
  if (format == Format::Nvfp4) {
    model.scale = [stored = model.scale](int64_t i, int64_t k) {
      const auto byte = static_cast<int>(stored(i, k));
      return std::ldexp(8 + (byte & 7), (byte >> 3) - 9);
    };
  }
  return model;
}

Reference prepare_weight_reference(const KnownOperand& weight, std::string_view name,
                                   std::optional<int64_t> group) {
  const Matrix& given = weight.values;
  if (!weight.format.empty() && weight.scales) {
    const Matrix nothing{f32, {0}};
    return {{without_slack(given), without_slack(*weight.scales),
             without_slack(weight.extra.value_or(nothing))}};
  }
  const Format format = format_named(name);
  const int64_t n = rows_of_each(given);
  Coding coding{format, n};
  if (format == Format::Int4)
    coding.group = static_cast<int>(std::clamp<int64_t>(group.value_or(128), 32, 128));
  const CodedModel model =
      as_stored(weight.scales ? as_given(weight, coding) : encoded(given, coding));
  const bool is_by_row = weight.scales ? weight.scales->rows() == given.rows() && n > 1 &&
                                             weight.scales->shape.size() == given.shape.size()
                                       : format == Format::Fp8Row;
  const int block_rows = is_by_row ? 1 : kScaleGroup;
  const PreparedLayout layout(format, given.with_columns(model.columns),
                              coding.scale_type(weight.scales.value_or(given).type), coding.group,
                              block_rows);

  const auto codes = [=, is_encoded = !weight.scales](int64_t i, int64_t j) {
    return Woven::suits(format) ? woven_word(model, is_encoded ? &given : nullptr, i, j)
                                : Expected{model.code(i, j)};
  };
  const auto outer = [=](int64_t i, int64_t) {
    const double scale = model.outer(i, 0);
    return Expected{scale, format == Format::Ternary ? scale * kMeanSlack : 0};
  };
  const auto blocks = [=, each = pieces(n, block_rows)](int64_t i, int64_t j) {
    const int64_t row = i / each * n + i % each * block_rows;
    return Expected{model.scale(row, j * kScaleGroup) * model.outer(row, 0)};
  };
  const auto transposed = [=](const Entries& part) {
    return [=](int64_t i, int64_t j) {
      const int64_t groups = pieces(model.columns, coding.group);
      return j < n ? Expected{part(i / groups * n + j, i % groups * coding.group)} : kAnything;
    };
  };
  Reference reference{.workspace_bytes = model.bytes + 4 * given.elements() / 16};
  for (const auto& [type, shape] : layout.parts) reference.outcomes.push_back({type, shape, outer});
  reference.outcomes[0].at = codes;
  if (traits(format).code == e4m3) reference.outcomes[1].at = blocks;
  if (traits(format).code.bits == 4) reference.outcomes[1].at = transposed(model.scale);
  if (format == Format::Int4) reference.outcomes[2].at = transposed(model.zero);
  return reference;
}

}  // namespace tilewright::ops
