// OperatorX's result file, with our fields beside its own.
#pragma once

#include "bench/cases.h"
#include "bench/journal.h"

namespace tilewright::bench {

inline constexpr int kResultsVersion = 1;
inline constexpr std::string_view kResultsFileName = "results.json";

/// The outcomes that are not `ok`.
Json unsupported(const Refusal& refusal);
Json failed(const Refusal& refusal);

Json work_of(const Case& c);
Json row_of(const Case& c, std::string_view protocol, const Json& outcome);
/// The `run` of a result file, as it starts now.
Json new_run(const Json& fingerprint, size_t cases);

Json results_of(const Journal& journal);
/// A folder that holds the folders of runs stands for those.
std::vector<std::string> runs_in(const std::vector<std::string>& paths);
/// From a folder's journal, or else from its result file; or from a result file by its own path.
Json read_results(const std::string& path);

}  // namespace tilewright::bench
