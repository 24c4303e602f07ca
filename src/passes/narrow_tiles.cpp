#include "passes/narrow_tiles.h"

namespace tilewright {
namespace {

/// The 16-bit type of which `value` is the widening, or else `f32`.
Type true_type(const Expr& value) {
  const Type from = value->op == Op::Cast ? value->args[0].type() : f32;
  return from == f16 || from == bf16 ? from : f32;
}

/// wgmma takes two operands of one type, but it could not have done this gemm anyway.
bool takes_any_types(const Stmt& stmt) {
  const auto* gemm = stmt.as<Gemm>();
  return gemm != nullptr && !gemm->transpose_b && gemm->c.buffer()->type == f32;
}

/// The type that each shared tile needs for all that is stored in it.
std::map<Buffer, Type> needed_types(const Block& body) {
  std::map<Buffer, Type> needed;
  const auto need = [&](const Buffer& tile, Type type) {
    Type& known = needed.try_emplace(storage(tile), type).first->second;
    if (known != type) known = f32;
  };
  walk(body, [&](const Stmt& stmt) {
    for_each_own_access(stmt, [&](const Access& access) {
      const Buffer& tile = access.buffer();
      const bool is_read = access.element->op == Op::Load || takes_any_types(stmt);
      if (tile->scope != Scope::Shared || (is_read && !access.writes && !tile->base)) return;
      const auto* store = stmt.as<Store>();
      need(tile, store != nullptr && !tile->base ? true_type(store->value) : f32);
    });
  });
  std::erase_if(needed,
                [](const auto& tile) { return tile.first->type != f32 || tile.second == f32; });
  return needed;
}

}  // namespace

Block narrow_tiles(const Block& body, const Context& context) {
  if (context.by_hand) return body;
  std::map<Buffer, Buffer> narrowed;
  for (const auto& [tile, type] : needed_types(body)) {
    BufferNode node = *tile;
    node.type = type;
    narrowed[tile] = std::make_shared<BufferNode>(std::move(node));
  }
  if (narrowed.empty()) return body;
  const Block stored = rewrite(body, [&](const Stmt& stmt) -> Replacement {
    const auto* store = stmt.as<Store>();
    if (store == nullptr || !narrowed.contains(store->target->buffer)) return std::nullopt;
    context.choose(stmt.loc(), Form::NarrowedTile);
    return Block{{Store{store->target, store->value->args[0]}, stmt.loc()}};
  });
  return rewrite_exprs(stored, [&](const Expr& e) {
    const auto found = is_access(e) ? narrowed.find(e->buffer) : narrowed.end();
    if (found == narrowed.end()) return e;
    return e->op == Op::Load ? cast(f32, make_load(found->second, e->args))
                             : make_address(found->second, e->args);
  });
}

}  // namespace tilewright
