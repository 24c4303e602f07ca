#include <numeric>

#include "ops/attention/ring.h"
#include "target/gpu.h"

namespace tilewright::ops {
namespace {

class Loader {
 public:
  explicit Loader(const AttentionBlock& block)
      : block_(block),
        o_(block.o),
        next_job_(block.jobs.stages()),
        next_queries_(block.queries.stages()),
        next_keys_(block.loaded_keys.stages()),
        next_values_(block.loaded_values.stages()) {}

  void run(const Expr& first, const Expr& blocks, const Tensor& tickets) const {
    const Element item = var("item", i32, first);
    const Element ticket = var("ticket", i32, o_.items() - blocks);
    const auto draw = [&] {
      for (Taken _ : when(lane() == 0 && blocks < o_.items())) ticket = atomic_add(tickets(0), 1);
    };
    for (Taken _ : repeat_while(item < o_.items())) {
      const int alignment = block_.form.page > 0 ? block_.box() : 1;
      const auto [job, source] = o_.job(let("own", item), block_.rows, block_.keys(), alignment);
      for (Taken _ : when(!block_.form.packs_queries || o_.has_row(job, 0)))
        load(job, source, draw);
      for (Taken _ : otherwise()) draw();
      item = blocks + shuffle(ticket, 0);
    }
    block_.post(next_job_.now(), {}, 0);
  }

 private:
  static Expr lane() { return thread_index() % kWarpSize; }

  /// Values run a step behind keys, as they are used. The next job is drawn as late as its latency
  /// allows, which shares the last ones out best.
  void load(const AttentionJob& job, const KeySource& source,
            const std::function<void()>& draw) const {
    const int keys = block_.keys();
    const Expr steps = let("steps", max(ceil_div(job.end - job.origin, keys), 1));
    const auto load_keys = [&](const Expr& step) {
      load_step(o_.k, block_.loaded_keys, next_keys_, source, job.origin + step * keys, job.end);
    };
    block_.post(next_job_.now(), job, steps);
    next_job_.advance();
    load_keys(0);
    load_queries(job);
    for (const Expr& step : serial(steps)) {
      for (Taken _ : when(step + 1 < steps)) load_keys(step + 1);
      for (Taken _ : otherwise()) draw();
      load_step(o_.v, block_.loaded_values, next_values_, source, job.origin + step * keys,
                job.end);
    }
  }

  void load_queries(const AttentionJob& job) const {
    const Channel& to = block_.queries;
    const Expr turn = next_queries_.now();
    const Expr slot = to.ring.acquire(turn);
    if (block_.rows > 64) {
      const Expr top = job.queries.first + job.row;
      start_load(o_.q.at(job.queries.batch, Slice{top, top + block_.rows}, job.head,
                         Slice{0, block_.width()}),
                 to.tiles.at(slot, all, all), to.ring.barrier(turn));
    } else {
      for (const Expr& top : serial(0, block_.rows, 16)) {
        for (auto [i, d] : parallel(16, block_.width()))
          to.tiles(slot, top + i, d) = o_.query(job, top + i, d);
      }
      fence_proxy();
    }
    to.commit(turn);
    next_queries_.advance();
  }

  void load_step(const Tensor& from, const Channel& to, const Turn& next, const KeySource& source,
                 const Expr& first, const Expr& end) const {
    const int page = block_.form.page;
    const int box = block_.box();
    const Expr turn = next.now();
    const auto load_box = [&](const Expr& batch, const Expr& row, const Expr& slot,
                              const Expr& top) {
      start_load(from.at(batch, Slice{row, row + box}, source.head, Slice{0, to.tiles.shape()[2]}),
                 to.tiles.at(slot, Slice{top, top + box}, all), to.ring.barrier(turn));
    };
    if (page == 0) {
      load_box(source.span.batch, source.span.first + first, to.ring.acquire(turn), 0);
    } else {
      // Each lane looks up one box. Past the end, the last is brought again.
      const int at_once = std::min(block_.keys() / box, kWarpSize);
      // With few rows this warp can set the pace, and has the registers to overlap its shuffles.
      const int together = block_.rows > 64 ? 1 : std::gcd(at_once, 4);
      for (const Expr& top : serial(0, block_.keys(), at_once * box)) {
        const Expr key = let("key", max(min(first + top + lane() * box, end - 1), 0) / box * box);
        const Expr own = let("page", o_.page_table(source.span.batch, key / page));
        const Expr slot = to.ring.acquire(turn);
        for (const Expr& run : serial(0, at_once, together)) {
          std::vector<std::pair<Expr, Expr>> boxes;
          for (int i = 0; i < together; ++i)
            boxes.emplace_back(shuffle(own, run + i),
                               page == box ? 0 : shuffle(key % page, run + i));
          for (int i = 0; const auto& [found, row] : boxes) {
            const Expr place = top + (run + i++) * box;
            for (Taken _ : when(place < block_.keys())) load_box(found, row, slot, place);
          }
        }
      }
    }
    to.commit(turn);
    next.advance();
  }

  const AttentionBlock& block_;
  const ForwardOperands& o_;
  Turn next_job_, next_queries_, next_keys_, next_values_;
};

}  // namespace

void load_jobs(const AttentionBlock& block, const Expr& first, const Expr& blocks,
               const Tensor& tickets) {
  Loader(block).run(first, blocks, tickets);
}

}  // namespace tilewright::ops
