#include "cli/commands.h"

#include <cmath>
#include <filesystem>

#include "bench/report.h"
#include "bench/results.h"
#include "bench/run.h"
#include "cli/libraries.h"
#include "support/files.h"

namespace tilewright::cli {
namespace {

namespace fs = std::filesystem;
using bench::fail;

/// Tasks count from 0 or from 1, so N is taken for 0.
void read_shard(const std::string& text, bench::Selection& selection) {
  int index = 0;
  int count = 0;
  char more = 0;
  if (std::sscanf(text.c_str(), "%8d/%8d%c", &index, &count, &more) != 2 || count < 1 ||
      index < 0 || index > count)
    fail(format("--shard must be I/N with I from 0 to N - 1, as in 0/4, but is `{}`", text));
  selection.shard = index % count;
  selection.shards = count;
}

int64_t read_size(const std::string& text) {
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  const std::string unit = bench::folded(end);
  const size_t power = unit.empty() ? 0 : std::string_view("bkmgt").find(unit[0]);
  const std::string rest = unit.substr(unit.empty() ? 0 : 1);
  const bool has_unit =
      power <= 4 && (rest.empty() || (power > 0 && (rest == "b" || rest == "ib")));
  const double bytes = number * std::pow(rest == "b" ? 1000 : 1024, static_cast<double>(power));
  if (!has_unit || !(bytes >= 1 && bytes < 0x1p62))
    fail(format("--max-memory must be a size such as 512MiB, 40G or 1.5GB, but is `{}`", text));
  return static_cast<int64_t>(bytes);
}

}  // namespace

void print(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    fail(format("cannot write the output: {}", std::generic_category().message(errno)));
}

int Bench::run() {
  if (selection.lists.empty() && !selection.validates)
    fail("give a list of cases: a file, or `builtin`, or `--validate`");
  if (out.empty() && !only_plans) fail("give `--out DIR` for the results, or `--plan`");
  if (!shard.empty()) read_shard(shard, selection);
  if (!max_memory.empty()) settings.max_memory = read_size(max_memory);
  if (std::isnan(settings.timeout_seconds)) fail("--timeout must be a number of seconds");
  settings.library_folders = library_folders();

  const bench::Plan plan = bench::make_plan(selection);
  std::fputs(bench::complaints(plan).c_str(), stderr);
  if (!only_plans) return bench::run(plan, settings, out);
  print(bench::describe(plan, settings));
  return 0;
}

int Report::run() const {
  const std::string extension = bench::folded(fs::path(out).extension().string());
  if (extension == ".json" || extension == ".sqlite" || fs::path(out).filename() == "lock")
    fail(format("{} is named like a run's own files: end it in .txt, .csv or .html", out));
  const std::vector<bench::Series> all = bench::read_series(paths, merges_all);
  const std::string chosen = style.empty() ? extension : "." + style;
  const std::string text = chosen == ".csv"             ? bench::to_csv(all)
                           : chosen.starts_with(".htm") ? bench::to_html(all)
                                                        : bench::to_table(all);
  std::error_code error;
  if (out.empty()) {
    print(text);
  } else if (fs::exists(out, error) && !fs::is_regular_file(out, error)) {
    fail(format("{} is not a plain file: leave out `--out` to write to standard output", out));
  } else if (!write_file_atomically(fs::weakly_canonical(fs::absolute(out)), text)) {
    fail(format("cannot write {}", out));
  }
  return 0;
}

}  // namespace tilewright::cli
