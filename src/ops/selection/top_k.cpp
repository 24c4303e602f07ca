#include "ops/selection/top_k.h"

#include "support/integers.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

constexpr std::array kThreads{128, 512, kMaxThreads};
constexpr int64_t kSegment = TopKRecipe::kSegment;

}  // namespace

void select_top(Call& call, const Strided& rows, const Bounds::Given& given, const Strided& out) {
  const int64_t k = out.columns();
  const auto choose = [&](int threads, const Strided& candidates, int64_t length, void* to) {
    const int64_t segments = std::max<int64_t>(pieces(rows.columns(), length), 1);
    call.launch(TopKRecipe{rows.type, given.types(), threads, !candidates.is_absent()},
                {rows.flat(), rows.strides[0], rows.columns(), given.starts, given.ends,
                 candidates.flat(), length, rows.rows(), segments, k,
                 dense_matrix(to, i32, rows.device, rows.rows(), segments * k).flat()});
  };
  const auto by_segments = [&] {
    const Strided candidates = call.workspace(
        i32, rows.rows(), std::max<int64_t>(pieces(rows.columns(), kSegment), 1) * k);
    choose(kMaxThreads, {}, kSegment, candidates.data);
    choose(kMaxThreads, candidates, kLongestSide, out.data);
  };
  if (call.machine().target.kind == Target::Host) {
    choose(kThreads[0], {}, kLongestSide, out.data);
  } else if (call.is_rehearsal()) {
    for (const int threads : kThreads) choose(threads, {}, kLongestSide, out.data);
    by_segments();
  } else if (rows.columns() > kSegment && k <= kSegment / 4) {
    by_segments();
  } else {
    const int64_t wanted = pieces(std::min(rows.columns(), kSegment), TopKRecipe::kHeld);
    choose(*std::ranges::lower_bound(kThreads, wanted), {}, kLongestSide, out.data);
  }
}

Array top_k(const TensorView& scores, int64_t k, const KeyBounds& bounds,
            const LaunchOptions& launch, const Loc& loc) {
  Call call("top_k", scores, launch, loc);
  const Strided rows = call.rows("scores", scores, kFloats);
  call.expect_within("k", k, 0, kLongestSide);
  const Bounds::Given given(call, bounds, rows_of(scores));
  Array result = call.output(i32, with_columns(scores, k));
  if (!as_matrix(result).is_empty()) select_top(call, rows, given, as_matrix(result));
  return result;
}

}  // namespace tilewright::ops
