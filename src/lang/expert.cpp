#include "tilewright/expert.h"

#include <algorithm>

#include "lang/recording.h"
#include "lang/ring.h"
#include "support/check.h"

namespace tilewright {
inline namespace language {
namespace {

Expr instruct(Intrinsic intrinsic, std::vector<Expr> operands, const Loc& loc) {
  return builder(loc).instruct(intrinsic, checked(std::move(operands), loc), loc);
}

CopyFlags flags_for(Completion completion, const TmaOptions& options) {
  constexpr std::array kEvictions{Eviction::Normal, Eviction::First, Eviction::Last};
  return {.completion = completion,
          .multicast = options.ranks,
          .eviction = kEvictions.at(options.evict)};
}

std::shared_ptr<const ThreadMap> map_by(const ThreadOf& thread, const std::vector<Expr>& shape,
                                        int replicas, const Loc& loc) {
  std::vector<Expr> index(shape.size());
  std::ranges::generate(index, [] { return make_var("i"); });
  const Expr replica = make_var("replica");
  return map_threads(shape, replicas, index, replica, checked(thread(index, replica), loc), {},
                     loc);
}

}  // namespace

Once<Taken> role(RoleOptions options, const Loc& loc) {
  Builder& open = builder(loc);
  const Expr thread = open.linear_thread_index(loc);
  open.open_if(thread >= options.first && thread < options.first + options.threads, loc);
  if (options.registers != 0) open.set_register_budget(options.registers, loc);
  return {{}, loc};
}

void arrive(const Expr& id, int threads, const Loc& loc) {
  instruct(Intrinsic::BarrierSignal, {id, threads}, loc);
}

void recompute_addresses(const Loc& loc) { instruct(Intrinsic::RereadThread, {}, loc); }

Tile barriers(std::string name, int count, int arrivals, const Loc& loc) {
  const std::vector<int64_t> all(std::clamp(count, 0, 1 << 16), arrivals);
  return Tile(builder(loc).allocate_barriers(std::move(name), all, loc));
}

void arrive(const Element& barrier, const Loc& loc) {
  instruct(Intrinsic::BarrierArrive, {barrier}, loc);
}

void arrive_expecting(const Element& barrier, const Expr& bytes, const Loc& loc) {
  instruct(Intrinsic::BarrierExpect, {barrier, bytes}, loc);
}

void arrive_in_block(const Element& barrier, const Expr& rank, const Loc& loc) {
  instruct(Intrinsic::RemoteArrive, {barrier, rank}, loc);
}

void arrive_after_copies(const Element& barrier, const Loc& loc) {
  instruct(Intrinsic::CopyArrive, {barrier}, loc);
  arrive(barrier, loc);
}

void wait(const Element& barrier, const Expr& parity, const Loc& loc) {
  instruct(Intrinsic::BarrierWait, {barrier, parity}, loc);
}

Expr is_ready(const Element& barrier, const Expr& parity, const Loc& loc) {
  return instruct(Intrinsic::BarrierTest, {barrier, parity}, loc);
}

Ring::Ring(int stages, int writers, int readers, const Loc& loc) {
  const RingBarriers made = RingBarriers::allocate(builder(loc), stages, writers, readers, loc);
  full_ = made.full;
  empty_ = made.empty;
}

Expr Ring::acquire(const Expr& turn, const Loc& loc) const {
  return RingBarriers{full_, empty_}.acquire(builder(loc), checked(turn, loc), loc);
}

Element Ring::barrier(const Expr& turn, const Loc& loc) const {
  return {RingBarriers{full_, empty_}.barrier(checked(turn, loc)), loc};
}

void Ring::commit(const Expr& turn, const Loc& loc) const {
  RingBarriers{full_, empty_}.commit(builder(loc), checked(turn, loc), loc);
}

Expr Ring::wait(const Expr& turn, const Loc& loc) const {
  return RingBarriers{full_, empty_}.wait(builder(loc), checked(turn, loc), loc);
}

Expr Ring::is_ready(const Expr& turn, const Loc& loc) const {
  return RingBarriers{full_, empty_}.is_ready(builder(loc), checked(turn, loc), loc);
}

void Ring::release(const Expr& turn, const Expr& rank, const Loc& loc) const {
  RingBarriers{full_, empty_}.release(builder(loc), checked(turn, loc), rank, loc);
}

void Ring::release_in_cluster(const Expr& turn, const Loc& loc) const {
  RingBarriers{full_, empty_}.release_in_cluster(builder(loc), checked(turn, loc), loc);
}

void start_load(const Part& from, const Part& to, const Element& barrier, const TmaOptions& options,
                const Loc& loc) {
  CopyFlags flags = flags_for(Completion::OwnBarrier, options);
  flags.barrier = barrier;
  builder(loc).copy_as(from.operand(), to.operand(), flags, loc);
}

void start_store(const Part& from, const Part& to, const TmaOptions& options, const Loc& loc) {
  builder(loc).copy_as(from.operand(), to.operand(), flags_for(Completion::StoreGroup, options),
                       loc);
}

void start_copy(const Part& from, const Part& to, const Loc& loc) {
  builder(loc).copy_as(from.operand(), to.operand(), {.completion = Completion::OwnGroup}, loc);
}

void start_thread_copy(const Element& from, const Element& to, int count, const Expr& reads,
                       const Loc& loc) {
  builder(loc).copy_async(to, from, count, checked(reads, loc), loc);
}

void close_copy_group(const Loc& loc) { instruct(Intrinsic::CopyCommit, {}, loc); }

void wait_for_copies(int pending, const Loc& loc) { instruct(Intrinsic::CopyWait, {pending}, loc); }
void wait_for_stores(int pending, const Loc& loc) { instruct(Intrinsic::TmaWait, {pending}, loc); }
void wait_for_gemms(int pending, const Loc& loc) { instruct(Intrinsic::GemmWait, {pending}, loc); }

void wait_for_store_reads(int pending, const Loc& loc) {
  instruct(Intrinsic::TmaWaitRead, {pending}, loc);
}

Tile shared_by_hand(std::string name, Type type, std::vector<Expr> shape, const Loc& loc) {
  return Tile(builder(loc).allocate_by_hand(std::move(name), type, std::move(shape), loc));
}

void fence_proxy(const Loc& loc) { instruct(Intrinsic::FenceProxy, {}, loc); }

void prefetch(const Part& part, const Loc& loc) { builder(loc).prefetch(part.operand(), loc); }

Expr rank_in_cluster(const Loc& loc) { return builder(loc).rank_in_cluster(loc); }
void arrive_in_cluster(const Loc& loc) { instruct(Intrinsic::ClusterArrive, {0}, loc); }
void wait_in_cluster(const Loc& loc) { instruct(Intrinsic::ClusterWait, {}, loc); }

void sync_cluster(const Loc& loc) {
  arrive_in_cluster(loc);
  wait_in_cluster(loc);
}

Expr load_from_block(const Element& element, const Expr& rank, const Loc& loc) {
  return instruct(Intrinsic::RemoteLoad, {element, rank}, loc);
}

void copy_to_block(const Part& from, const Part& to, const Expr& rank, const Loc& loc) {
  builder(loc).copy_to_block(from.operand(), to.operand(), checked(rank, loc), {}, loc);
}

void send_to_block(const Element& element, const Expr& rank, const Expr& value,
                   const Element& barrier, const Loc& loc) {
  instruct(Intrinsic::RemoteSend, {element, rank, value, barrier}, loc);
}

void wait_for_previous_launch(const Loc& loc) { instruct(Intrinsic::AwaitPrevious, {}, loc); }
void allow_next_launch(const Loc& loc) { instruct(Intrinsic::AllowNext, {}, loc); }

Expr ballot(const Expr& condition, const Loc& loc) {
  return instruct(Intrinsic::Ballot, {condition, -1}, loc);
}

Expr match(const Expr& value, const Loc& loc) {
  return instruct(Intrinsic::Match, {value, -1}, loc);
}

void mma(const Element& c, const Element& a, const Element& b, Type type, const Loc& loc) {
  builder(loc).mma(c, a, b, type, type, loc);
}

void place_elements(const Tile& fragment, const ThreadOf& thread, int replicas, const Loc& loc) {
  builder(loc).annotate({fragment.buffer(), map_by(thread, fragment.shape(), replicas, loc)}, loc);
}

Once<std::vector<Expr>> parallel_on(std::vector<Expr> extents, const ThreadOf& thread,
                                    const Loc& loc) {
  auto map = map_by(thread, checked(extents, loc), 1, loc);
  std::vector<Expr> index = builder(loc).open_parallel(std::move(extents), loc);
  builder(loc).place_iterations(std::move(map), loc);
  return {std::move(index), loc};
}

void import_source(const std::string& cuda, const Loc& loc) {
  builder(loc).add_foreign_source(cuda);
}

Expr pointer_to(const Element& element) { return address_of(element); }

Expr call(std::optional<Type> result, std::string function, const std::vector<Expr>& arguments,
          const Loc& loc) {
  std::vector<ForeignArgument> given;
  for (const Expr& argument : checked(arguments, loc)) given.push_back({argument});
  return builder(loc).call_foreign(std::move(function), given, result, loc);
}

}  // namespace language
}  // namespace tilewright
