#include "lang/limits.h"

#include <algorithm>

#include "expr/text.h"
#include "support/check.h"

namespace tilewright {
namespace {

bool is_deeper_than(const Expr& e, int levels) {
  if (e->size <= levels) return false;
  return levels == 0 || std::ranges::any_of(e->args, [&](const Expr& operand) {
           return is_deeper_than(operand, levels - 1);
         });
}

}  // namespace

void check_size(const Expr& e, const Loc& loc) {
  if (!e.defined() || (e->size <= kLargestExpression && !is_deeper_than(e, kDeepestExpression)))
    return;
  throw CompileError(loc,
                     e->size > kLargestExpression
                         ? format("an expression has more than {} operations", kLargestExpression)
                         : format("an expression nests more than {} deep", kDeepestExpression))
      .hint("name its parts in the kernel or a macro, so that each is computed once");
}

void check_iterations(const Parallel& loop, const Loc& loc) {
  int64_t iterations = 1;
  for (const Expr& extent : loop.extents) {
    const int64_t count = std::max<int64_t>(extent.as_int().value_or(1), 1);
    if (count > kMostIterations / iterations) {
      throw CompileError(loc, format("the extents {} give one block more than {} iterations",
                                     to_text(loop.extents), kMostIterations))
          .hint("divide the work among the blocks of the grid, or put a serial loop around it");
    }
    iterations *= count;
  }
}

void check_share_of_thread(const Buffer& buffer, int threads) {
  const int64_t bytes = buffer->bytes() / (buffer->scope == Scope::Fragment ? threads : 1);
  if (bytes <= kMostBytesPerThread) return;
  throw CompileError(buffer->loc,
                     format("a tile of shape {} takes {} bytes in each thread, which has only {}",
                            to_text(buffer->shape), bytes, kMostBytesPerThread))
      .hint("loop over smaller tiles, or keep the data in global memory");
}

}  // namespace tilewright
