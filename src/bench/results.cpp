#include "bench/results.h"

#include <fmt/chrono.h>
#include <unistd.h>

#include <filesystem>
#include <random>

#include "support/files.h"

namespace tilewright::bench {
namespace {

namespace fs = std::filesystem;

constexpr int kMostMebibytes = 512;

/// Those that can change a time.
constexpr auto kRecordedVariables =
    std::to_array({"CUDA_VISIBLE_DEVICES", "CUDA_MODULE_LOADING", "LD_PRELOAD", "TILEWRIGHT_CC",
                   "TILEWRIGHT_THREADS"});

std::tm utc_now() { return fmt::gmtime(std::time(nullptr)); }
std::string iso(const std::tm& time) { return format("{:%Y-%m-%dT%H:%M:%SZ}", time); }

Json not_ok(std::string_view status, const Refusal& refusal) {
  return {{"status", status},
          {"reason", refusal.reason},
          {"message", refusal.message},
          {"metrics", Json::object()}};
}

}  // namespace

Json unsupported(const Refusal& refusal) { return not_ok("unsupported", refusal); }
Json failed(const Refusal& refusal) { return not_ok("error", refusal); }

Json work_of(const Case& c) {
  Json work{{"m", c.cost.rows}, {"flops", c.cost.flops}, {"bytes", c.cost.moved_bytes}};
  for (const Step& step : c.job.steps) work["operators"].push_back(step.op->name);
  if (!c.job.scheme.empty()) work["scheme"] = c.job.scheme;
  return work;
}

Json row_of(const Case& c, std::string_view protocol, const Json& outcome) {
  Json row{{"id", c.id},
           {"op", {{"type", c.type}, {"args", c.args}, {"backend", "tilewright"}}},
           {"testlist", c.list},
           {"sources", c.sources},
           {"protocol", protocol},
           {"finished_at", iso(utc_now())}};
  if (!c.name.empty()) row["op"]["name"] = c.name;
  if (!c.refusal) row["work"] = work_of(c);
  row.update(outcome);
  return row;
}

Json new_run(const Json& fingerprint, size_t cases) {
  const std::tm now = utc_now();
  const std::optional<std::string> cluster = environment("SLURM_CLUSTER_NAME");
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  Json variables = Json::object();
  for (const char* name : kRecordedVariables) {
    if (const auto value = environment(name)) variables[name] = *value;
  }
  Json software = fingerprint["software"];
  software["tilewright"] = fingerprint["build"]["version"];
  return {{"id", format("{:%Y%m%dT%H%M%SZ}-{}-{:05x}", now, cluster.value_or("local"),
                        std::random_device()() & 0xFFFFF)},
          {"started_at", iso(now)},
          {"cluster", or_null(cluster)},
          {"operatorx_version", "tilewright-" + text_of(software["tilewright"])},
          {"operatorx_git_sha", nullptr},
          {"hostname", host.data()},
          {"instance_type", nullptr},
          {"software", software},
          {"container_image", nullptr},
          {"env", variables},
          {"format", kResultsVersion},
          {"protocol", fingerprint["settings"]["protocol"]},
          {"cases", cases},
          {"fingerprint", fingerprint}};
}

Json results_of(const Journal& journal) {
  Json run = journal.run();
  std::vector<Json> rows = journal.last_rows();
  const auto was_cut = [](const Json& row) { return at(row, "/reason") == "interrupted"; };
  run["is_complete"] = at(run, "/cases") == rows.size() && std::ranges::none_of(rows, was_cut);
  run["finished_at"] = rows.empty() ? at(run, "/started_at") : at(rows.back(), "/finished_at");
  return {{"schema_version", "1"}, {"run", std::move(run)}, {"rows", std::move(rows)}};
}

std::vector<std::string> runs_in(const std::vector<std::string>& paths) {
  std::error_code error;
  const auto is_run = [&](const fs::path& folder) {
    return fs::exists(folder / Journal::kFileName, error) ||
           fs::exists(folder / kResultsFileName, error);
  };
  std::vector<std::string> runs;
  for (const std::string& path : paths) {
    std::set<std::string> inside;
    for (const fs::path& entry : fs::directory_iterator(path, error)) {
      if (is_run(entry)) inside.insert(entry);
    }
    if (inside.empty() || is_run(path)) inside = {path};
    runs.insert(runs.end(), inside.begin(), inside.end());
  }
  return runs;
}

Json read_results(const std::string& path) {
  std::error_code error;
  if (fs::exists(fs::path(path) / Journal::kFileName, error))
    return results_of(Journal(path, Journal::Read));
  const std::string file =
      fs::is_directory(path, error) ? format("{}/{}", path, kResultsFileName) : path;
  Json results = read_json(file, kMostMebibytes);
  if (!at(results, "/rows").is_array() || !at(results, "/run").is_object())
    fail(format("{}: is no result file, which has a `run` and its `rows`", file));
  if (text_of(at(results, "/schema_version")) != "1" ||
      at(results, "/run/format") > kResultsVersion)
    fail(format("{}: has a format that this Tilewright does not know: upgrade it", file));
  return results;
}

}  // namespace tilewright::bench
