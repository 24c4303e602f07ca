#include "gpu/shared_memory.h"

#include <map>

#include "support/check.h"
#include "support/integers.h"

namespace tilewright {
namespace {

/// In the order of the kernel's statements.
struct Life {
  Buffer buffer;
  int first = INT32_MAX;
  int last = 0;

  void cover(int from, int to) {
    first = std::min(first, from);
    last = std::max(last, to);
  }
};

class Lives {
 public:
  Lives(const Launch& kernel, const Context& context) : context_(context) {
    for (const Buffer& buffer : storages(kernel.body)) {
      if (buffer->scope == Scope::Shared) add(buffer);
    }
    scan(kernel.body);
    walk(kernel.body, [&](const Stmt& stmt) {
      if (!outlives_statement(stmt)) return;
      for (const Buffer& buffer : storages({stmt})) {
        if (buffer->scope == Scope::Shared) all[positions_.at(buffer)].cover(0, INT32_MAX);
      }
    });
  }

  std::vector<Life> all;

 private:
  /// Whether only the program knows when the statement is done with its shared memory.
  bool outlives_statement(const Stmt& stmt) const {
    const auto* call = stmt.as<Call>();
    if (call == nullptr) return false;
    const Intrinsic kind = call->intrinsic;
    return kind == Intrinsic::Foreign || kind == Intrinsic::RemoteLoad ||
           kind == Intrinsic::RemoteStore || kind == Intrinsic::RemoteSend ||
           (context_.by_hand && info(kind).async_proxy);
  }

  void add(const Buffer& buffer) {
    const bool is_ordered =
        buffer->ordering == Ordering::Always ||
        (buffer->ordering == Ordering::Implicit && context_.options.implicit_barriers);
    positions_[buffer] = all.size();
    all.push_back({buffer});
    if (!is_ordered) all.back().cover(0, INT32_MAX);
  }

  void scan(const Block& block) {
    for (const Stmt& stmt : block) {
      const int start = ++clock_;
      const auto* loop = stmt.as<For>();
      const auto* role = stmt.as<Role>();
      if (!is_collective(stmt)) for_each_block(stmt, [&](const Block& inner) { scan(inner); });
      // A value may cross a loop's back edge, but not from one block of the grid to the next.
      const bool repeats =
          stmt.as<While>() != nullptr || (loop != nullptr && loop->kind != LoopKind::Tiles);
      const bool is_concurrent = role != nullptr && !role->threads.contains({0, context_.threads});
      const auto touch = [&](const Access& access) {
        if (access.buffer()->scope != Scope::Shared) return;
        Life& life = all[positions_.at(storage(access.buffer()))];
        if (is_concurrent) life.cover(0, INT32_MAX);
        life.cover(start, clock_);
      };
      if (repeats || is_concurrent || is_collective(stmt)) {
        for (const Access& access : accesses({stmt})) touch(access);
      } else {
        for_each_own_access(stmt, touch);
      }
      follow_copies(stmt);
    }
  }

  /// A copy owns its destination until it has landed, even if nothing ever reads it.
  void follow_copies(const Stmt& stmt) {
    for (const Buffer& buffer : being_filled_) all[positions_.at(buffer)].cover(clock_, clock_);
    const auto follow = [&](const Stmt& s) {
      const auto* call = s.as<Call>();
      if (is_call(s, Intrinsic::CopyAsync)) being_filled_.insert(storage(call->args[0]->buffer));
      if (is_call(s, Intrinsic::CopiesLanded) ||
          (is_call(s, Intrinsic::CopyWait) && is_const(call->args[0], 0)))
        being_filled_.clear();
    };
    is_collective(stmt) ? walk(stmt, follow) : follow(stmt);
  }

  const Context& context_;
  std::map<Buffer, size_t> positions_;  ///< In `all`.
  int clock_ = 0;
  std::set<Buffer> being_filled_;
};

int64_t alignment(const Buffer& buffer) {
  // A swizzle repeats every 8 rows, and TMA wants 128 bytes.
  if (buffer->panels.width_bytes != 0) return int64_t{8} * buffer->panels.width_bytes;
  const bool is_mbarrier =
      buffer->ordering == Ordering::Protocol && buffer->type == u64 && buffer->rank() == 1;
  return is_mbarrier ? 8 : 128;
}

/// Largest first, each at the lowest free offset. Gives the total.
int64_t place(const std::vector<Life>& lives, bool reuse, std::vector<Placement>& placements) {
  int64_t total = 0;
  std::multimap<int64_t, std::pair<int64_t, const Life*>> ends_by_offset;
  for (const Life& life : lives) {
    const int64_t bytes = life.buffer->bytes();
    int64_t offset = 0;
    for (const auto& [start, placed] : ends_by_offset) {
      const auto [end, other] = placed;
      if (start >= offset + bytes) break;
      const bool together = !reuse || (other->first <= life.last && life.first <= other->last);
      if (together && offset < end) offset = round_up(end, alignment(life.buffer));
    }
    ends_by_offset.emplace(offset, std::pair(offset + bytes, &life));
    placements.push_back({life.buffer, offset});
    total = std::max(total, round_up(offset + bytes, 16));
  }
  return total;
}

}  // namespace

void allocate_shared(Launch& kernel, const Context& context) {
  std::vector<Life> lives = Lives(kernel, context).all;
  std::ranges::stable_sort(lives, std::greater(), [](const Life& life) {
    return std::pair(alignment(life.buffer), life.buffer->bytes());
  });
  const auto blocks = [&](int64_t bytes) {
    return std::min<int64_t>((context.gpu.shared_bytes() + 1024) / (bytes + 1024),
                             2048 / kernel.threads);
  };
  std::vector<Placement> reusing;
  const int64_t least = place(lives, true, reusing);
  kernel.shared.clear();
  kernel.shared_bytes = place(lives, false, kernel.shared);
  if (blocks(least) > blocks(kernel.shared_bytes) || blocks(least) == 0) {
    if (least < kernel.shared_bytes) context.choose(kernel.loc, Form::ReusedShared);
    kernel.shared = std::move(reusing);
    kernel.shared_bytes = least;
  }
}

void report_too_much_shared(const Launch& kernel, const Context& context) {
  CompileError error(
      kernel.loc, format("the kernel needs {} bytes of shared memory, but sm_{} gives a block {}",
                         kernel.shared_bytes, context.gpu.sm, context.gpu.shared_bytes()));
  for (const Placement& placement : kernel.shared) {
    const BufferNode& buffer = *placement.buffer;
    const std::string stages = buffer.versions > 1 ? format(", in {} stages", buffer.versions) : "";
    error = std::move(error).note(
        buffer.loc, format("`{}` takes {} bytes{}", buffer.name, buffer.bytes(), stages));
  }
  throw std::move(error).hint("use smaller tiles");
}

}  // namespace tilewright
