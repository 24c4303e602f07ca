// Small jobs on a device's memory. Their kernels are in the tile language, like the operators'.
#pragma once

#include "ops/call.h"
#include "ops/reference.h"

namespace tilewright::bench {

/// Opens a grid, and calls `action` for an `i64` that runs up to `count` and a little past it.
void for_each_position(const Expr& count, const std::function<void(const Expr&)>& action);

/// The kernel takes the dense `tensor` as one dimension, and then `more`.
template <class Recipe, class... More>
void launch(const Recipe& recipe, const TensorView& tensor, Stream stream, const More&... more) {
  const LaunchOptions options{stream};
  ops::Call("bench", tensor, options, Loc::unknown())
      .launch(recipe, {ops::join_rows(tensor)->flat(), more...});
}

/// These two wait for the stream.
void upload(const ops::Matrix& values, const TensorView& to, Stream stream);
bool is_finite(const TensorView& tensor, Stream stream);

/// Sets every bit, which makes a NaN of each float that has one.
void poison(const TensorView& tensor, Stream stream);

/// Keeps one warp busy for a time that is proportional to `trips`. `sink` has one `u32`.
void spin(int trips, const TensorView& sink, Stream stream);

}  // namespace tilewright::bench
