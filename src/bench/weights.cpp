#include "bench/weights.h"

#include "ops/formats/weight.h"

namespace tilewright::bench {

void set_weight(Step& step, const std::string& name, const RandomWeight& weight) {
  using ops::Format;
  const Format format = weight.format;
  const ops::PreparedLayout layout(
      format, weight.shape, ops::Coding{format}.scale_type(weight.scale),
      format == Format::Int4 ? weight.group : ops::traits(format).group,
      format == Format::Fp8Row ? 1 : ops::kScaleGroup);
  const auto& [codes, scales, extra] = layout.parts;
  const bool has_powers = format == Format::Fp8Block || format == Format::Mxfp4;
  step[name] = Input{codes.type, codes.shape};
  step[name + "_scales"] =
      scales.type.is_integer()
          ? Input{scales.type, scales.shape, Input::Below, 32}
          : Input{scales.type, scales.shape, has_powers ? Input::Powers : Input::Scales};
  if (format == Format::Int4)
    step[name + "_extra"] = Input{extra.type, extra.shape, Input::Below, 2};
  if (ops::traits(format).code == e2m1) {
    step[name + "_extra"] =
        Input{extra.type, extra.shape, has_powers ? Input::Exactly : Input::Scales, 1};
  }
  step[name + "_format"] = std::string(ops::traits(format).name);
  step[name + "_columns"] = weight.shape.back();
}

}  // namespace tilewright::bench
