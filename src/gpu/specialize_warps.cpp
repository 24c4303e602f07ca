#include "gpu/pipelines.h"
#include "gpu/tma.h"
#include "support/integers.h"

namespace tilewright {
namespace {

/// Where one role is in a ring. These are running counters, not functions of a loop's variable, so
/// nested, conditional and persistent loops all work alike.
struct Cursor {
  Buffer slot;
  Buffer phase;
};

/// Streams whose episodes begin and end together share their barriers.
struct Ring {
  std::vector<const Stream*> streams;
  std::vector<Versions> versions;
  int stages;
  bool by_tma;
  Buffer full;
  Buffer empty;
  Cursor cursor;

  const std::vector<Episode>& episodes() const { return streams.front()->episodes; }
  Expr slot() const { return stages == 1 ? 0 : make_load(cursor.slot, {0}); }
  Expr phase() const { return make_load(cursor.phase, {0}); }

  Block start(const Loc& loc) const {
    return {{Allocate{cursor.slot}, loc},
            {Allocate{cursor.phase}, loc},
            make_store(make_address(cursor.slot, {0}), 0, loc),
            make_store(phase(), 0, loc)};
  }

  Block advance(const Loc& loc) const {
    if (stages == 1) return {make_store(phase(), phase() ^ 1, loc)};
    const Expr wraps = slot() == stages - 1;
    return {make_store(phase(), select(wraps, phase() ^ 1, phase()), loc),
            make_store(slot(), select(wraps, 0, slot() + 1), loc)};
  }
};

bool is_tma(const Stream& stream, const Context& context) {
  if (stream.stages() > 1 && stream.buffer->bytes() % 128 != 0) return false;
  return std::ranges::all_of(stream.episodes, [&](const Episode& episode) {
    return std::ranges::all_of(episode.loads, [&](size_t position) {
      return as_tma_copy((*episode.block)[position], context, episode.place.facts).has_value();
    });
  });
}

std::vector<Ring> form_rings(const std::vector<Stream>& streams, const Context& context) {
  std::vector<Ring> rings;
  for (const Stream& stream : streams) {
    const bool by_tma = is_tma(stream, context);
    // Outside a pipeline, a few producer threads would only be slower than all the others.
    if (!by_tma && !stream.is_pipelined()) continue;
    auto ring = std::ranges::find_if(rings, [&](const Ring& other) {
      return other.by_tma == by_tma && other.episodes().size() == 1 &&
             stream.episodes.size() == 1 && other.episodes()[0].block == stream.episodes[0].block &&
             other.episodes()[0].first_use == stream.episodes[0].first_use &&
             other.episodes()[0].last_use == stream.episodes[0].last_use;
    });
    if (ring == rings.end()) {
      const auto make = [&](const char* suffix, Type type, Scope scope, int64_t size) {
        BufferNode node =
            *make_scratch(stream.buffer->name + suffix, type, scope, {size}, stream.buffer->loc);
        node.ordering = Ordering::Protocol;
        return std::make_shared<BufferNode>(std::move(node));
      };
      const int stages = stream.stages();
      rings.push_back(
          {{},
           {},
           stages,
           by_tma,
           make("_full", u64, Scope::Shared, stages),
           make("_empty", u64, Scope::Shared, stages),
           {make("_slot", i32, Scope::Local, 1), make("_phase", i32, Scope::Local, 1)}});
      ring = rings.end() - 1;
    }
    ring->streams.push_back(&stream);
    ring->versions.emplace_back(stream.buffer, ring->stages, Ordering::Protocol);
  }
  return rings;
}

/// One episode of a ring: all its streams' loads, and their uses.
struct Turn {
  Ring* ring;
  std::vector<size_t> loads;
  const Episode* episode;
  Expr slot;

  bool loads_at(size_t position) const { return std::ranges::binary_search(loads, position); }
  Stmt on_slot(Stmt stmt) const {
    for (Versions& versions : ring->versions) stmt = versions.apply(stmt, slot);
    return stmt;
  }
  Block bind_slot(const Loc& loc) const {
    return {{Let{slot, ring->slot()}, loc},
            make_call(Intrinsic::Assume, {slot >= 0 && slot < ring->stages}, loc)};
  }
  Expr full() const { return make_address(ring->full, {slot}); }
  Expr empty() const { return make_address(ring->empty, {slot}); }
};

class Splitter {
 public:
  Splitter(const Block& body, std::vector<Ring>& rings, const Context& context)
      : rings_(rings), context_(context), unknown_(unforeseeable(body, context)) {}

  /// The program without its loads.
  Block consume(const Block& block) {
    const std::vector<Turn> turns = turns_in(block);
    Block result;
    for (size_t i = 0; i < block.size(); ++i) {
      if (std::ranges::any_of(turns, [&](const Turn& turn) { return turn.loads_at(i); })) continue;
      Stmt stmt = map_blocks(block[i], [&](const Block& inner) { return consume(inner); });
      const Loc loc = stmt.loc();
      for (const Turn& turn : turns) {
        if (i == turn.episode->first_use) append(result, await(turn, loc));
        if (i >= turn.episode->first_use && i <= turn.episode->last_use) stmt = turn.on_slot(stmt);
      }
      result.push_back(stmt);
      for (const Turn& turn : turns) {
        if (i == turn.episode->last_use) append(result, release(turn, block, loc));
      }
    }
    return result;
  }

  /// The loads of one kind, and what of the program they could depend on.
  Block produce(const Block& block, bool by_tma) {
    std::vector<Turn> turns = turns_in(block);
    std::erase_if(turns, [&](const Turn& turn) { return turn.ring->by_tma != by_tma; });
    Block result;
    for (size_t i = 0; i < block.size(); ++i) {
      const Stmt& stmt = block[i];
      const auto turn = std::ranges::find_if(turns, [&](const Turn& t) { return t.loads_at(i); });
      if (turn != turns.end()) {
        append(result, load(*turn, block, i));
      } else if (is_foreseeable(stmt)) {
        result.push_back(
            map_blocks(stmt, [&](const Block& inner) { return produce(inner, by_tma); }));
      }
    }
    return result;
  }

 private:
  std::vector<Turn> turns_in(const Block& block) {
    std::vector<Turn> turns;
    for (Ring& ring : rings_) {
      for (size_t e = 0; e < ring.episodes().size(); ++e) {
        if (ring.episodes()[e].block != &block) continue;
        Turn turn{&ring, {}, &ring.episodes()[e], make_var("slot")};
        for (const Stream* stream : ring.streams) {
          turn.loads.insert(turn.loads.end(), stream->episodes[e].loads.begin(),
                            stream->episodes[e].loads.end());
        }
        std::ranges::sort(turn.loads);
        turns.push_back(std::move(turn));
      }
    }
    return turns;
  }

  bool is_foreseeable(const Stmt& stmt) const {
    const auto is_known = [&](const Buffer& buffer) {
      return buffer->scope == Scope::Local && !unknown_.of(buffer);
    };
    if (const auto* let = stmt.as<Let>()) return !unknown_.of(let->var);
    if (const auto* allocate = stmt.as<Allocate>()) return is_known(allocate->buffer);
    if (const auto* store = stmt.as<Store>()) return is_known(store->target->buffer);
    if (const auto* call = stmt.as<Call>())
      return call->intrinsic == Intrinsic::Assume && !unknown_.of(call->args[0]);
    return !is_collective(stmt) && !unknown_.steers(stmt);
  }

  Block await(const Turn& turn, const Loc& loc) const {
    Block block = turn.bind_slot(loc);
    block.push_back(make_call(Intrinsic::BarrierWait, {turn.full(), turn.ring->phase()}, loc));
    append(block, turn.ring->advance(loc));
    // Threads filled the slot through the ordinary proxy, and wgmma may be about to read it.
    if (!turn.ring->by_tma) block.push_back(make_call(Intrinsic::FenceProxy, {}, loc));
    return block;
  }

  /// One lane speaks for its warp. It need not wait for the others if only wgmma has read the slot,
  /// since the wait for that is the whole warp's.
  Block release(const Turn& turn, const Block& block, const Loc& loc) const {
    const auto lanes_read = [&](const Stmt& stmt) {
      bool reads = false;
      for_each_own_access(stmt, [&](const Access& access) {
        const auto& streams = turn.ring->streams;
        reads |= access.reads && std::ranges::find(streams, storage(access.buffer()),
                                                   &Stream::buffer) != streams.end();
      });
      return reads && stmt.as<Gemm>() == nullptr;
    };
    Block steps;
    if (any_stmt(block, lanes_read))
      steps.push_back(make_call(Intrinsic::SyncWarp, {make_int(u32, -1)}, loc));
    const Stmt arrive = make_call(Intrinsic::BarrierArrive, {turn.empty()}, loc);
    steps.emplace_back(If{context_.top.thread % kWarpSize == 0, {arrive}}, loc);
    return {{Share{std::move(steps)}, loc}};
  }

  Block load(const Turn& turn, const Block& block, size_t position) const {
    const Loc& loc = block[position].loc();
    const bool by_tma = turn.ring->by_tma;
    context_.choose(loc, by_tma ? Form::ProducerByTma : Form::ProducerByThreads);
    Block result;
    if (position == turn.loads.front()) {
      result = turn.bind_slot(loc);
      result.push_back(
          make_call(Intrinsic::BarrierWait, {turn.empty(), turn.ring->phase() ^ 1}, loc));
      append(result, turn.ring->advance(loc));
      if (by_tma)
        result.push_back(
            make_call(Intrinsic::BarrierExpect, {turn.full(), bytes(turn, block)}, loc));
    }
    Parallel loop = *turn.on_slot(block[position]).as<Parallel>();
    loop.completion = by_tma ? Completion::Barrier : Completion::CopyGroup;
    if (by_tma) loop.barrier = turn.full();
    result.emplace_back(std::move(loop), loc);
    if (position == turn.loads.back() && !by_tma) {
      result.push_back(make_call(Intrinsic::CopyArrive, {turn.full()}, loc));
      result.push_back(make_call(Intrinsic::BarrierArrive, {turn.full()}, loc));
    }
    return result;
  }

  static int64_t bytes(const Turn& turn, const Block& block) {
    int64_t total = 0;
    for (const size_t position : turn.loads) {
      const Parallel& loop = *block[position].as<Parallel>();
      total += constant(product(loop.extents)) * loop.body[0].as<Store>()->value.type().bytes();
    }
    return total;
  }

  std::vector<Ring>& rings_;
  const Context& context_;
  Dependence unknown_;
};

/// A rough count of the registers that a consumer needs.
int64_t registers_needed(const Block& body, int threads) {
  int64_t bytes = 0;
  for (const Buffer& buffer : storages(body)) {
    if (buffer->scope == Scope::Fragment && buffer->ordering == Ordering::Implicit)
      bytes += buffer->bytes();
  }
  const bool promotes = any_stmt(
      body, [](const Stmt& s) { return s.as<Gemm>() != nullptr && s.as<Gemm>()->plan.promote; });
  return bytes / 4 / threads + (promotes ? 64 : 0) + 40;
}

int widest_wgmma(const Block& body) {
  int widest = 0;
  walk(body, [&](const Stmt& stmt) {
    const auto* gemm = stmt.as<Gemm>();
    if (gemm != nullptr && gemm->plan.unit == GemmPlan::Wgmma)
      widest = std::max(widest, gemm->plan.n);
  });
  return widest;
}

/// How the register file is shared (PTX, "setmaxnreg").
struct Budget {
  int blocks = 1;
  int producer = 0;  ///< 0 if every thread keeps what it starts with.
  int consumer = 0;
};

Budget plan_registers(int consumers, bool has_copiers, int64_t needed, int at_launch,
                      int64_t blocks_by_memory) {
  const int total = consumers + kWarpgroupSize;
  for (int blocks = static_cast<int>(std::clamp<int64_t>(blocks_by_memory, 1, 4));; --blocks) {
    const int entry = Gpu::registers(blocks * total);
    const auto left = [&](int producer) {
      return std::min((entry * total - producer * kWarpgroupSize) / consumers / 8 * 8, 240);
    };
    const int roomy = has_copiers ? 72 : 40;
    const int producer = left(roomy) >= needed ? roomy : (has_copiers ? 56 : 24);
    const bool trades =
        consumers % kWarpgroupSize == 0 && producer < entry && left(producer) > entry;
    const Budget budget =
        trades ? Budget{blocks, producer, left(producer)} : Budget{blocks, 0, entry};
    if (blocks == 1 || (budget.consumer >= needed && entry >= at_launch)) return budget;
  }
}

}  // namespace

bool wants_producer(const Block& body, const std::vector<Stream>& streams, const Context& context) {
  if (!context.gpu.is_hopper() || !context.options.warp_specialize || context.by_hand ||
      context.threads % kWarpSize != 0 || context.threads + kWarpgroupSize > kMaxThreads ||
      calls(body, Intrinsic::Exit)) {
    return false;
  }
  const bool has_wgmma = widest_wgmma(body) > 0;
  return std::ranges::any_of(streams, [&](const Stream& s) {
    return s.is_pipelined() && (has_wgmma || is_tma(s, context));
  });
}

bool is_await(const Stmt& stmt) {
  if (stmt.as<Call>() != nullptr) {
    return is_call(stmt, Intrinsic::BarrierWait) || is_call(stmt, Intrinsic::FenceProxy) ||
           is_call(stmt, Intrinsic::Assume);
  }
  const auto is_cursor = [](const Buffer& b) {
    return b->scope == Scope::Local && b->ordering == Ordering::Protocol;
  };
  const auto* let = stmt.as<Let>();
  const bool is_scalar = stmt.as<Store>() != nullptr ||
                         (let != nullptr && (let->value->has_load || is_const(let->value, 0)));
  return is_scalar && std::ranges::all_of(storages({stmt}), is_cursor);
}

bool is_release(const Stmt& stmt) {
  return stmt.as<Share>() != nullptr && calls({stmt}, Intrinsic::BarrierArrive);
}

int64_t specialize_warps(Launch& kernel, const std::vector<Stream>& streams, int64_t extra_bytes,
                         const Context& context) {
  std::vector<Ring> rings = form_rings(streams, context);
  const Loc& loc = kernel.loc;
  const int consumers = context.threads;
  const bool has_tma = std::ranges::any_of(rings, &Ring::by_tma);
  const bool has_copiers = !std::ranges::all_of(rings, &Ring::by_tma);
  const ThreadRange issuer{consumers, has_tma ? kWarpSize : 0};
  const ThreadRange copiers{issuer.end(), kWarpgroupSize - issuer.count};

  Splitter splitter(kernel.body, rings, context);
  Block setup;
  Block consumer;
  Block by_tma;
  Block by_threads;
  for (const Ring& ring : rings) {
    const Expr slot = make_var("slot");
    const auto init = [&](const Buffer& barriers, int count) {
      return make_call(Intrinsic::BarrierInit, {make_address(barriers, {slot}), count}, loc);
    };
    setup.emplace_back(For{slot,
                           ring.stages,
                           {init(ring.full, ring.by_tma ? 1 : copiers.count),
                            init(ring.empty, consumers / kWarpSize)},
                           LoopKind::Unrolled},
                       loc);
    append(consumer, ring.start(loc));
    append(ring.by_tma ? by_tma : by_threads, ring.start(loc));
  }
  if (has_tma) setup.push_back(make_call(Intrinsic::FenceBarrierInit, {}, loc));
  append(consumer, splitter.consume(kernel.body));

  Block producer;
  if (kernel.dependent) producer.push_back(make_call(Intrinsic::AwaitPrevious, {}, loc));
  if (has_tma) {
    const Expr elected = make_var("elected", boolean);
    append(by_tma, splitter.produce(kernel.body, true));
    producer.emplace_back(
        Role{issuer, {make_call(Intrinsic::Elect, {}, loc, elected), {If{elected, by_tma}, loc}}},
        loc);
  }
  if (has_copiers) {
    append(by_threads, splitter.produce(kernel.body, false));
    by_threads.push_back(make_call(Intrinsic::CopyCommit, {}, loc));
    by_threads.push_back(make_call(Intrinsic::CopyWait, {0}, loc));
    producer.emplace_back(Role{copiers, by_threads}, loc);
  }

  int64_t shared_bytes = extra_bytes + 1024;
  for (const Buffer& buffer : storages(consumer))
    shared_bytes += buffer->scope == Scope::Shared ? buffer->bytes() : 0;
  const int64_t needed = registers_needed(consumer, consumers);
  const Budget budget = plan_registers(consumers, has_copiers, needed,
                                       widest_wgmma(consumer) / 2 + kRegistersBesideWgmma,
                                       (context.gpu.shared_bytes() + 1024) / shared_bytes);
  if (budget.producer != 0) {
    producer.insert(producer.begin(),
                    make_call(Intrinsic::ShrinkRegisters, {budget.producer}, loc));
    consumer.insert(consumer.begin(), make_call(Intrinsic::GrowRegisters, {budget.consumer}, loc));
  }
  const int producers = budget.producer != 0 || has_copiers ? kWarpgroupSize : kWarpSize;
  kernel.threads = consumers + producers;
  kernel.min_blocks = budget.blocks;
  kernel.body = {{If{kernel.thread == 0, setup}, loc},
                 make_call(Intrinsic::Barrier, {0, 0}, loc),
                 {Role{{consumers, producers}, producer}, loc},
                 {Role{{0, consumers}, consumer}, loc}};
  return budget.consumer - needed;
}

}  // namespace tilewright
