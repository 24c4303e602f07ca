// Quantising, as a step of other operators.
#pragma once

#include "ops/call.h"
#include "ops/quantize/scheme.h"

namespace tilewright::ops {

/// A scheme, and what a kernel is given for its floor.
struct Request {
  Scheme scheme;
  double least_amax;
};

/// What a quantiser would use for rows of this length.
Request request_for(int64_t columns, std::string_view format, const QuantizeOptions& options);

/// `x` is as `Call::rows` gives it. `codes` is dense, and `scales` has any strides.
void quantize_into(Call& call, const Scheme& scheme, double amax_floor, const Strided& x,
                   const Strided& codes, const Strided& scales);

/// The last two may be absent.
struct Swiglu {
  /// Of rows whose first half is the gate.
  static Swiglu of_halves(const Strided& x);

  Strided gates, ups;
  std::optional<double> limit;
  Strided row_weights, live_rows;

  /// With no request, the codes are floats like the gates.
  void run(Call& call, const std::optional<Request>& request, const Strided& codes,
           const Strided& scales = {}) const;
};

}  // namespace tilewright::ops
