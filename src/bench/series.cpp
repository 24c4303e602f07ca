#include "bench/series.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/results.h"

namespace tilewright::bench {
namespace {

std::string text_at(const Json& root, std::string_view path, const char* otherwise = "") {
  return at(root, path).is_null() ? otherwise : text_of(at(root, path));
}

/// Within bounds that keep every ratio of two such numbers finite.
std::optional<double> positive_at(const Json& root, std::string_view path) {
  const Json& value = at(root, path);
  return value.is_number() && value > 1e-9 && value < 1e30 ? std::optional(value.get<double>())
                                                           : std::nullopt;
}

std::string family_of(const std::string& type, Json args, double m) {
  if (args.is_object()) {
    args.erase("m");
    const std::string rows = format("[{},", static_cast<int64_t>(std::min(m, 1e18)));
    for (const char* name : {"x", "x_scales", "dy", "a"}) {
      std::string tensor = at(args, format("/{}", name)).is_string() ? text_of(args[name]) : "";
      if (const size_t place = tensor.find(rows); place != std::string::npos)
        args[name] = tensor.replace(place, rows.size(), "[M,");
    }
  }
  return format("{} {}", type, summary(args));
}

Row read_row(const Json& given, const Json& run) {
  const Json& args = at(given, "/op/args");
  Row row{.id = text_at(given, "/id"),
          .type = text_at(given, "/op/type"),
          .arguments = summary(args),
          .name = text_at(given, "/op/name"),
          .list = text_at(given, "/testlist"),
          .status = text_at(given, "/status", "unknown"),
          .reason = text_at(given, "/reason"),
          .message = text_at(given, "/message"),
          .finished_at = text_at(given.contains("finished_at") ? given : run, "/finished_at")};
  Json work = at(given, "/work");
  if (row.id.empty()) {  // It is OperatorX's own.
    const Case c = read_case({{"type", row.type}, {"args", args}}, "", "");
    row.id = c.id;
    if (!c.refusal) work = work_of(c), work.erase("scheme");
    // There a flat `fp8` has been quantised before the timer starts.
    if (!c.refusal && at(c.args, "/dtype_a") == "fp8")
      work["bytes"] = c.cost.moved_bytes - c.args["m"].get<double>() * c.args["k"].get<double>();
  }

  for (const Json& source : at(given, "/sources"))
    row.sources += (row.sources.empty() ? "" : "; ") + text_of(source);
  row.scheme = text_at(work, "/scheme");
  const auto size = [&](const char* path) { return positive_at(args, path).value_or(0); };
  row.m = positive_at(work, "/m").value_or(size("/m"));
  row.flops = positive_at(work, "/flops").value_or(2 * size("/m") * size("/n") * size("/k"));
  row.bytes = positive_at(work, "/bytes").value_or(0);
  row.family = family_of(row.type, args, row.m);
  if (row.status != "ok") return row;
  row.latency_us = positive_at(given, "/metrics/latency_us");
  row.peer_us = positive_at(given, "/metrics/peer/latency_us");
  if (at(given, "/metrics/telemetry/throttled") == true) row.caveats.emplace_back("throttled");
  if (at(given, "/metrics/peer/throttled") == true) row.caveats.emplace_back("peer throttled");
  if (positive_at(given, "/metrics/telemetry/foreign_processes"))
    row.caveats.emplace_back("GPU shared");
  if (const std::string why = text_at(given, "/metrics/peer/message"); !why.empty())
    row.message = "no peer: " + why;
  return row;
}

void add(Series& series, Row row) {
  Row& known = series.rows[row.id];
  if (row.finished_at >= known.finished_at) known = std::move(row);
}

/// A series, and what another must share with it to be merged.
struct Part {
  Series series;
  Json conditions;
  /// By the digest of a sweep and its number of shards.
  std::map<std::pair<std::string, double>, std::set<std::string>> shards;
};

/// OperatorX's own files name none, but only its October runner says whether it used a graph.
std::string protocol_of(const Json& results) {
  const Json& rows = results["rows"];
  const auto tells = [](const Json& row) { return !at(row, "/metrics/cuda_graph").is_null(); };
  return text_at(results, "/run/protocol",
                 std::any_of(rows.begin(), rows.end(), tells) ? "october" : "august");
}

std::string device_of(const Json& run) {
  const Json& hardware = at(run, "/fingerprint/hardware");
  if (hardware.is_null())
    return text_at(run, "/cluster", text_at(run, "/hostname", "unknown").c_str());
  return format("{} ({})", text_at(hardware, "/name"), text_at(hardware, "/target"));
}

Part empty_part(const std::string& path, const Json& results, const std::string& backend) {
  const Json& run = results["run"];
  const Json& fingerprint = at(run, "/fingerprint");
  Part part{{.backend = backend,
             .protocol = protocol_of(results),
             .device = device_of(run),
             .origins = {path},
             .gbps_limit = positive_at(run, "/limits/gbps")}};
  for (const auto& limit : at(run, "/limits/tflops").items()) {
    if (const auto tflops = positive_at(limit.value(), ""))
      part.series.tflops_limits[limit.key()] = *tflops;
  }
  if (at(run, "/is_complete") == false) part.series.notes = {format("{} has not finished", path)};
  part.conditions = {at(fingerprint, "/build"), at(fingerprint, "/settings"),
                     at(fingerprint, "/hardware/threads"), at(run, "/software"),
                     at(run, "/operatorx_version")};
  const double shards = positive_at(fingerprint, "/plan/shards").value_or(1);
  part.shards[{text_at(fingerprint, "/plan/digest"), shards}] = {
      text_at(fingerprint, "/plan/shard")};
  return part;
}

std::vector<Part> read_parts(const std::string& path) {
  const Json results = read_results(path);
  const Json& run = results["run"];
  std::vector<Part> parts;
  for (size_t number = 1; const Json& row : results["rows"]) {
    if (!at(row, "/op/type").is_string()) fail(format("{}: row {} has no `op.type`", path, number));
    const std::string backend = text_at(row, "/op/backend", "unknown");
    auto part = std::ranges::find(parts, backend, [](const Part& p) { return p.series.backend; });
    if (part == parts.end()) part = parts.insert(part, empty_part(path, results, backend));
    add(part->series, read_row(row, run));
    ++number;
  }
  if (parts.empty()) parts.push_back(empty_part(path, results, "tilewright"));
  return parts;
}

bool belong_together(const Part& a, const Part& b, bool merges_all) {
  const auto kind = [](const Series& s) { return std::tie(s.backend, s.protocol, s.device); };
  if (kind(a.series) != kind(b.series)) return false;
  const auto is_shared = [&](const auto& row) { return a.series.rows.contains(row.first); };
  return merges_all ||
         (a.conditions == b.conditions && std::ranges::none_of(b.series.rows, is_shared));
}

void merge(Part& into, Part part) {
  Series& series = into.series;
  if (into.conditions != part.conditions)
    series.notes.push_back(
        format("{} has another build or other settings", part.series.origins[0]));
  series.origins.push_back(part.series.origins[0]);
  std::ranges::move(part.series.notes, std::back_inserter(series.notes));
  for (auto& [id, row] : part.series.rows) add(series, std::move(row));
  for (auto& [sweep, shards] : part.shards) into.shards[sweep].merge(shards);
}

std::optional<double> quotient(std::optional<double> a, std::optional<double> b) {
  return a > 0 && b ? std::optional(*a / *b) : std::nullopt;
}

void compare(Series& series, const Series& baseline) {
  series.baseline = baseline.label;
  for (auto& [id, row] : series.rows) {
    if (&series != &baseline && baseline.rows.contains(id))
      row.to_baseline = quotient(baseline.rows.at(id).latency_us, row.latency_us);
  }
}

template <class Ratio>
void add_mean(std::vector<std::string>& lines, const Series& series, std::string_view against,
              Ratio ratio) {
  std::vector<double> ratios;
  double logarithms = 0;
  for (const auto& [id, row] : series.rows) {
    if (const auto each = ratio(row)) logarithms += std::log(ratios.emplace_back(*each));
  }
  if (ratios.empty()) return;
  lines.push_back(format("{:.3f} of {}'s speed: the geometric mean of {}, from {:.2f} to {:.2f}",
                         std::exp(logarithms / static_cast<double>(ratios.size())), against,
                         ratios.size(), std::ranges::min(ratios), std::ranges::max(ratios)));
}

}  // namespace

std::optional<double> Row::tflops() const { return quotient(flops * 1e-6, latency_us); }
std::optional<double> Row::gbps() const { return quotient(bytes * 1e-3, latency_us); }
std::optional<double> Row::to_peer() const { return quotient(peer_us, latency_us); }

std::vector<const Row*> Series::in_order() const {
  std::vector<const Row*> all;
  for (const auto& [id, row] : rows) all.push_back(&row);
  std::ranges::stable_sort(all, {}, [](const Row* row) { return std::tie(row->family, row->m); });
  return all;
}

std::vector<Series> read_series(const std::vector<std::string>& paths, bool merges_all) {
  std::vector<Part> parts;
  for (const std::string& path : runs_in(paths)) {
    for (Part& part : read_parts(path)) {
      const auto home = std::ranges::find_if(
          parts, [&](const Part& earlier) { return belong_together(earlier, part, merges_all); });
      if (home == parts.end()) {
        parts.push_back(std::move(part));
      } else {
        merge(*home, std::move(part));
      }
    }
  }
  std::vector<Series> all;
  for (Part& part : parts) {
    for (const auto& [sweep, shards] : part.shards) {
      if (static_cast<double>(shards.size()) < sweep.second)
        part.series.notes.push_back(
            format("only {} of {:.0f} shards", shards.size(), sweep.second));
    }
    part.series.label = std::string(1 + all.size() / 26, static_cast<char>('A' + all.size() % 26));
    Series& series = all.emplace_back(std::move(part.series));
    compare(series, *std::ranges::find(all, series.protocol, &Series::protocol));
  }
  return all;
}

std::vector<std::string> headlines(const Series& series) {
  std::map<std::string, size_t> counts;
  std::map<std::string, size_t> caveats;
  for (const auto& [id, row] : series.rows) {
    ++counts[row.reason.empty() ? row.status : format("{} ({})", row.status, row.reason)];
    for (const std::string& caveat : row.caveats) ++caveats[caveat];
  }
  std::vector<std::string> parts;
  for (const auto& [status, count] : counts) parts.push_back(format("{} {}", count, status));
  std::vector<std::string> lines{
      format("{} on {}, protocol {}, from {}", series.backend, series.device, series.protocol,
             fmt::join(series.origins, ", ")),
      format("{} cases: {}", series.rows.size(), fmt::join(parts, ", "))};
  for (const auto& [caveat, count] : caveats)
    lines.push_back(format("{}: {} cases", caveat, count));
  add_mean(lines, series, "cuBLASLt", [](const Row& row) { return row.to_peer(); });
  add_mean(lines, series, series.baseline, [](const Row& row) { return row.to_baseline; });
  if (series.baseline == series.label && series.label != "A")
    lines.emplace_back("not compared with the runs above, which have other protocols");
  lines.insert(lines.end(), series.notes.begin(), series.notes.end());
  return lines;
}

}  // namespace tilewright::bench
