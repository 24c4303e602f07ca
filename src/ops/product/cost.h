// A model of the time that an H100 takes for a product, by which tilings are compared.
#pragma once

#include "ops/product/tiling.h"

namespace tilewright::ops {

double estimate_microseconds(const RingRecipe& recipe, Sizes sizes, int processors);

}  // namespace tilewright::ops
