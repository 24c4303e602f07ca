#include "cpu/fragments.h"

#include "passes/roles.h"

namespace tilewright::cpu {

Replicated replicate_fragments(const Launch& kernel, const Context& context) {
  std::vector<Remark> remarks;
  std::vector<Choice> choices;
  Context unheard = context;
  unheard.remarks = &remarks;
  unheard.choices = &choices;
  FragmentLayouts replicated;
  house_fragments(kernel, unheard, replicated);

  Replicated result{kernel.body};
  for (const Buffer& fragment : storages(kernel.body)) {
    if (!replicated.contains(fragment)) continue;
    const Buffer local =
        make_buffer(fragment->name, fragment->type, Scope::Local, fragment->shape, fragment->loc);
    result.body = replace_storage(result.body, fragment, local);
    result.locals.insert(local);
  }
  return result;
}

Block repeat_in_each_thread(const Block& body, const std::set<Buffer>& locals,
                            const Context& context) {
  if (locals.empty()) return body;
  return rewrite(body, context.top, [&](const Stmt& stmt, const Place& place) -> Replacement {
    const auto* loop = stmt.as<Parallel>();
    const auto is_local = [&](const Buffer& buffer) { return locals.contains(buffer); };
    if (loop == nullptr || std::ranges::none_of(effects(loop->body).writes, is_local))
      return std::nullopt;
    const Block seen_once = rewrite(loop->body, [&](const Stmt& inner) -> Replacement {
      const auto* store = inner.as<Store>();
      const auto* call = inner.as<Call>();
      const bool is_seen = store != nullptr ? store->target->buffer->scope != Scope::Local
                                            : call != nullptr && !call->result.defined();
      if (!is_seen) return std::nullopt;
      return Block{{Role{{place.threads.begin, 1}, {inner}}, inner.loc()}};
    });
    return serial_nest(loop->vars, loop->extents, seen_once, LoopKind::Unordered, stmt.loc());
  });
}

}  // namespace tilewright::cpu
