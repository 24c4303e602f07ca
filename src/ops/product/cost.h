// A model of the time that an H100 takes for a product, by which tilings are compared.
#pragma once

#include "ops/product/tiling.h"

namespace tilewright::ops {

/// How many clusters find room, with one block on each multiprocessor.
int64_t clusters_at_once(const Tiling& tiling, int processors);

double estimate_microseconds(const RingRecipe& recipe, const Sizes& sizes, int processors);

}  // namespace tilewright::ops
