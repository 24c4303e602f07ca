#include "gpu/block_buffers.h"

#include "passes/tile_rewrites.h"
#include "passes/units.h"
#include "support/check.h"

namespace tilewright {
namespace {

/// The 32-bit sums that the registers of two warpgroups hold, if the block has no other threads.
constexpr int64_t kMostAccumulated = 32768;
/// The piece in which a gemm adds to an accumulator in memory.
constexpr int64_t kPieceRows = 128;
constexpr int64_t kPieceColumns = 64;
/// The blocks that get scratch: two for each multiprocessor of an H100.
constexpr int kBlocksWithScratch = 264;

/// Those that gemms only ever add to whole, in order of use, as far as registers last.
std::set<Buffer> choose_accumulators(const Block& body, int64_t room) {
  std::set<Buffer> chosen;
  walk(body, [&](const Stmt& stmt) {
    if (stmt.as<Gemm>() == nullptr) return;
    const Buffer& sum = stmt.as<Gemm>()->c.buffer();
    const auto takes_part = [&](const Stmt& other) {
      const auto* gemm = other.as<Gemm>();
      return gemm != nullptr && effects({other}).touches(sum) &&
             (gemm->c.buffer() != sum || !gemm->c.is_whole());
    };
    if (sum->base || sum->elements() > room || any_stmt(body, takes_part)) return;
    if (chosen.insert(sum).second) room -= sum->elements();
  });
  return chosen;
}

/// `body` for each piece of `extent`, given its start and its length.
Block in_pieces(int64_t extent, int64_t piece, FunctionRef<Block(const Expr&, int64_t)> body,
                const Loc& loc) {
  const Expr count = make_var("piece");
  Block block;
  if (extent >= piece)
    block.emplace_back(For{count, extent / piece, body(count * piece, piece)}, loc);
  if (extent % piece != 0) append(block, body(extent / piece * piece, extent % piece));
  return block;
}

Region cut(Region matrix, const std::vector<int>& axes, int side, const Expr& start,
           int64_t length) {
  matrix.corner = matrix.at({axes[side]}, {&start, 1});
  matrix.extents[axes[side]] = length;
  return matrix;
}

Block split_gemm(const Gemm& gemm, const Loc& loc) {
  const auto rows = [&](const Expr& top, int64_t height) {
    const auto columns = [&](const Expr& left, int64_t width) {
      Gemm piece = gemm;
      piece.a = cut(gemm.a, gemm.a.axes(2), gemm.transpose_a ? 1 : 0, top, height);
      piece.b = cut(gemm.b, gemm.b.axes(2), gemm.transpose_b ? 0 : 1, left, width);
      piece.c = cut(cut(gemm.c, gemm.c.axes(2), 0, top, height), gemm.c.axes(2), 1, left, width);
      return Block{{std::move(piece), loc}};
    };
    return in_pieces(gemm.n(), kPieceColumns, columns, loc);
  };
  return in_pieces(gemm.m(), kPieceRows, rows, loc);
}

/// A part of `scratch` for each block stands for `buffer`.
Block move_to_scratch(const Block& body, const Buffer& buffer, const Buffer& scratch,
                      const Expr& block) {
  std::map<Buffer, Buffer> views{{buffer, scratch}};
  return add_leading_index(body, [&](const Buffer& used) -> std::optional<LeadingIndex> {
    if (storage(used) != buffer) return std::nullopt;
    std::vector<Expr> shape = used->shape;
    shape.insert(shape.begin(), scratch->shape.front());
    Buffer& view = views[used];
    if (!view) view = make_view(scratch, used->name, used->type, std::move(shape), used->loc);
    return LeadingIndex{view, block};
  });
}

}  // namespace

Launch house_block_buffers(Launch kernel, int64_t room, std::vector<Workspace>& workspaces,
                           const Context& context) {
  const bool has_roles = kernel.units.size() > 1;
  const std::set<Buffer> in_registers =
      choose_accumulators(kernel.body, room <= 0 ? 0 : kMostAccumulated / (has_roles ? 2 : 1));
  std::vector<Buffer> buffers = storages(kernel.body);
  std::erase_if(buffers, [&](const Buffer& b) {
    return b->scope != Scope::Fragment || in_registers.contains(b);
  });

  // The program's own come before the builder's, which rare branches use; and small before large.
  std::ranges::stable_sort(buffers, {}, [](const Buffer& b) {
    return std::pair(b->npu_memory == NpuMemory::None, b->bytes());
  });
  std::vector<Buffer> spilled;
  for (const Buffer& buffer : buffers) {
    buffer->bytes() <= room ? void(room -= buffer->bytes()) : spilled.push_back(buffer);
  }

  const auto is_in = [](const std::vector<Buffer>& some, const Buffer& buffer) {
    return std::ranges::count(some, storage(buffer)) > 0;
  };
  kernel.body = rewrite(kernel.body, [&](const Stmt& stmt) -> Replacement {
    if (const auto* allocate = stmt.as<Allocate>();
        allocate != nullptr && is_in(buffers, allocate->buffer))
      return Block{};
    if (const auto* gemm = stmt.as<Gemm>(); gemm != nullptr && is_in(buffers, gemm->c.buffer()))
      return split_gemm(*gemm, stmt.loc());
    if (const auto* op = stmt.as<Reduce>();
        op != nullptr && (is_in(spilled, op->source) || is_in(spilled, op->result)))
      return isolate_reductions({stmt});
    if (stmt.as<Parallel>() == nullptr || !has_roles) return std::nullopt;
    // A flag orders what threads have stored, and not what TMA has.
    Parallel loop = *stmt.as<Parallel>();
    loop.allow_tma = false;
    return Block{{std::move(loop), stmt.loc()}};
  });

  if (!spilled.empty()) share_blocks(kernel, kBlocksWithScratch);
  for (const Buffer& buffer : buffers) {
    if (!is_in(spilled, buffer)) {
      kernel.body = replace_storage(
          kernel.body, buffer,
          make_buffer(buffer->name, buffer->type, Scope::Shared, buffer->shape, buffer->loc));
      continue;
    }
    std::vector<Expr> shape = buffer->shape;
    shape.insert(shape.begin(), max(kernel.grid[0], 0));
    workspaces.push_back(
        {make_buffer(buffer->name, buffer->type, Scope::Global, std::move(shape), buffer->loc)});
    kernel.body = move_to_scratch(kernel.body, buffer, workspaces.back().buffer, kernel.block[0]);
    if (buffer->npu_memory == NpuMemory::None) continue;
    context.remark(
        buffer->loc,
        format("`{}` is kept in global memory, because shared memory is full", buffer->name));
  }
  return kernel;
}

}  // namespace tilewright
