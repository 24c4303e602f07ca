#include "bench/plan.h"

#include <algorithm>
#include <map>

#include "bench/filter.h"
#include "bench/timing.h"
#include "support/hash.h"

namespace tilewright::bench {
namespace {

/// Equal cases become one, which has the labels of all.
std::vector<Case> merged(std::vector<Case> cases) {
  std::vector<Case> distinct;
  std::map<std::string, size_t> places;
  for (Case& next : cases) {
    const auto [place, is_new] = places.emplace(next.id, distinct.size());
    if (is_new) {
      distinct.push_back(std::move(next));
      continue;
    }
    Case& first = distinct[place->second];
    first.sources.merge(next.sources);
    if (first.name.empty()) first.name = next.name;
    if (!next.name.empty() && next.name != first.name) first.sources.insert(next.name);
  }
  return distinct;
}

}  // namespace

Plan make_plan(const Selection& selection) {
  std::vector<Case> all;
  for (const std::string& list : selection.lists)
    std::ranges::move(read_list(list), std::back_inserter(all));
  const size_t listed = all.size();
  if (!selection.filter.empty()) keep_matching(all, selection.filter);
  if (all.empty() && !selection.validates)
    fail(listed == 0 ? "the lists have no cases"
                     : format("--filter: none of {} cases matches", listed));

  Plan plan{.entries = listed, .shard = selection.shard, .shards = selection.shards};
  if (selection.validates) {
    const std::vector<Case> checks = validation_cases();
    all.insert(all.begin(), checks.begin(), checks.end());
    plan.entries += checks.size();
  }
  all = merged(std::move(all));
  std::vector<Case*> order;
  for (Case& each : all) order.push_back(&each);
  std::ranges::sort(order, {}, [](const Case* c) { return std::tie(c->cost.memory_bytes, c->id); });

  // Dealt out in that order, the shards get about equal work.
  std::string ids;
  for (int turn = 0; Case * each : order) {
    ids += each->id + (each->job.is_timed ? "\n" : " untimed\n");
    if (turn++ % plan.shards == plan.shard) plan.cases.push_back(std::move(*each));
  }
  plan.sweep = content_hash(ids).substr(0, 16);
  return plan;
}

double memory_need(const Case& c, const Settings& settings) {
  return c.cost.memory_bytes * (c.job.is_timed ? copies_for(settings.protocol, c.cost) : 1);
}

std::optional<Refusal> refusal_for_memory(const Case& c, const Settings& settings, double limit,
                                          std::string_view limited_by) {
  if (memory_need(c, settings) <= limit) return std::nullopt;
  return Refusal{"skipped_memory",
                 format("needs {}, and {} is {}", in_bytes(memory_need(c, settings)), limited_by,
                        in_bytes(limit))};
}

std::optional<Refusal> refusal_in_plan(const Case& c, const Settings& settings) {
  if (c.refusal || !settings.max_memory) return c.refusal;
  return refusal_for_memory(c, settings, static_cast<double>(*settings.max_memory), "--max-memory");
}

std::string describe(const Plan& plan, const Settings& settings) {
  struct Group {
    size_t count = 0;
    double least = HUGE_VAL, most = 0;
  };
  std::map<std::tuple<bool, std::string, std::string>, Group> groups;
  size_t runnable = 0;
  for (const Case& c : plan.cases) {
    const auto refusal = refusal_in_plan(c, settings);
    Group& group = groups[{refusal.has_value(), refusal ? refusal->reason : "runnable", c.type}];
    ++group.count;
    runnable += refusal ? 0 : 1;
    if (c.refusal) continue;
    group.least = std::min(group.least, memory_need(c, settings));
    group.most = std::max(group.most, memory_need(c, settings));
  }

  std::string text =
      format("{} cases, of {} listed: {} runnable, {} unsupported\n", plan.cases.size(),
             plan.entries, runnable, plan.cases.size() - runnable);
  for (const auto& [key, group] : groups) {
    std::string line = format("{:8}  {:32} {:20} ", group.count, std::get<1>(key),
                              printable(std::get<2>(key), 40));
    if (group.most > 0)
      line += format("memory {} to {}", in_bytes(group.least), in_bytes(group.most));
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string complaints(const Plan& plan) {
  constexpr size_t kMostLines = 10;
  std::string text;
  std::set<std::string> ignored;
  for (const Case& c : plan.cases) {
    for (const std::string& key : c.ignored) {
      if (ignored.size() < kMostLines && ignored.insert(key).second)
        text += format("warning: {}: `{}` is ignored, being outside `args`\n",
                       printable(c.place, 300), key);
    }
  }
  size_t count = 0;
  // A size of zero is common in lists that were enumerated, so other faults come first.
  for (const bool of_sizes : {false, true}) {
    for (const Case& c : plan.cases) {
      if (!c.is_invalid() || (c.refusal->reason == "invalid_dimensions") != of_sizes) continue;
      if (count++ < kMostLines) text += format("warning: {}\n", printable(c.refusal->message, 600));
    }
  }
  return count > kMostLines
             ? text + format("warning: {} more cases are invalid\n", count - kMostLines)
             : text;
}

std::string in_bytes(double bytes) {
  if (bytes < 1024) return format("{:.0f} B", bytes);
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    if ((bytes /= 1024) < 1024) return format("{:.1f} {}", bytes, unit);
  }
  return format("{:.1f} TiB", bytes / 1024);
}

}  // namespace tilewright::bench
