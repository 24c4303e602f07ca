// Prepared weights as inputs. Any bits are valid codes, so none has to be quantised.
#pragma once

#include "bench/job.h"
#include "ops/formats/format.h"

namespace tilewright::bench {

struct RandomWeight {
  ops::Format format;
  std::vector<int64_t> shape;
  Type scale = bf16;  ///< For `int4`, like the next.
  int group = 128;
};

/// Gives all of the step's parameters whose names start with `name`.
void set_weight(Step& step, const std::string& name, const RandomWeight& weight);

}  // namespace tilewright::bench
