#include "ops/census.h"

#include "tilewright/expert.h"

namespace tilewright::ops {
namespace {

constexpr int kUsualBlocks = 1024;

/// Of `term` from `first` up to `end`, in every thread.
Expr sum_of(const Expr& first, const Expr& end, const std::function<Expr(const Expr&)>& term) {
  const Tile partial = fragment("partial", i32, {Census::kChunk});
  const Tile sum = fragment("sum", i32, {1});
  clear(partial);
  for (const Expr& start : serial(first, end, Census::kChunk)) {
    for (const Expr& i : parallel(Census::kChunk))
      partial(i) += select(start + i < end, cast(i32, term(start + i)), 0);
  }
  reduce_sum(partial, sum);
  return let("sum", sum(0));
}

}  // namespace

void Census::launch(KernelBuilder& kernel) const {
  const Expr chunks = max(ceil_div(items, kChunk), 1);
  const Expr segments = min(chunks, ceil_div(kUsualBlocks, buckets));
  const Expr length = ceil_div(chunks, segments) * kChunk;
  const Tensor counts = kernel.workspace("segment_counts", i32, {buckets * segments});

  for (const bool numbers : {false, true}) {
    for (const Expr& block : grid({buckets * segments}, {.threads = kThreads})) {
      allow_next_launch();
      wait_for_previous_launch();
      const Expr bucket = let("bucket", trunc_div(block, segments));
      const Expr segment = let("segment", trunc_mod(block, segments));
      const Expr first = let("first", segment * length);
      const Expr end = let("end", min(first + length, items));
      if (!numbers) {
        const Expr count = sum_of(first, end, [&](const Expr& i) { return belongs(bucket, i); });
        for (Taken _ : when(thread_index() == 0)) counts(block) = count;
        continue;
      }

      const auto counted = [&](const Expr& i) { return counts(i); };
      const Expr of_bucket = sum_of(0, block - segment, counted);
      const Element before =
          var("before", i32, of_bucket + sum_of(block - segment, block, counted));
      for (const Expr& start : serial(first, end, kChunk)) {
        const Tile members = shared("members", i32, {kChunk});
        const Tile so_far = shared("so_far", i32, {kChunk});
        for (const Expr& i : parallel(kChunk))
          members(i) = start + i < end && belongs(bucket, start + i);
        cumsum(members, so_far);
        for (const Expr& i : parallel(kChunk)) {
          for (Taken _ : when(start + i < end))
            visit(bucket, start + i, members(i) != 0, before + so_far(i) - members(i));
        }
        before += so_far(kChunk - 1);
      }
      for (Taken _ : when(segment == segments - 1 && thread_index() == 0))
        close(bucket, of_bucket, before);
    }
  }
}

}  // namespace tilewright::ops
