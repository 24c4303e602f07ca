// The differential fuzzer. With no arguments it runs the quick slice that CI does.
#include <cstdio>
#include <map>
#include <optional>
#include <vector>

#include "campaign.h"

namespace tilewright::fuzz {
namespace {

constexpr const char* kUsage = R"(usage: tilewright_fuzz [options]
  --seed N         the first seed (0)
  --programs N     how many programs to try (100)
  --expressions N  how many expressions to simplify (20000)
  --layouts N      how many layouts of each kind to enumerate (150)
  --target T       sim, cpu, or cuda, which only compiles if there is no GPU. Without an
                   architecture, both sm_90a and sm_80, or each variant that runs here (sim)
  --jobs N         threads (1)
  --seconds N      stop after this long (no limit)
  --failures N     stop after this many failures (20)
  --each-form N    fail unless each form of lowering is taken by N programs, a third of
                   them have a gemm, a third a pipeline and a fifth thread-level code
  --reduce         make each failing program small, and print it
)";

std::optional<Settings> parse(const std::vector<std::string>& words) {
  Settings settings;
  const std::map<std::string, uint64_t*> numbers = {
      {"--seed", &settings.seed},         {"--programs", &settings.programs},
      {"--layouts", &settings.layouts},   {"--expressions", &settings.expressions},
      {"--jobs", &settings.jobs},         {"--seconds", &settings.seconds},
      {"--failures", &settings.failures}, {"--each-form", &settings.each_form}};
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& option = words[i];
    if (option == "--reduce") {
      settings.reduces = true;
    } else if (++i == words.size()) {
      return std::nullopt;
    } else if (option == "--target") {
      settings.target = words[i];
    } else if (numbers.contains(option) &&
               words[i].find_first_not_of("0123456789") == std::string::npos) {
      *numbers.at(option) = std::strtoull(words[i].c_str(), nullptr, 10);
    } else {
      return std::nullopt;
    }
  }
  if (settings.jobs == 0 || settings.failures == 0) return std::nullopt;
  return settings;
}

}  // namespace
}  // namespace tilewright::fuzz

int main(int argc, char** argv) {
  using namespace tilewright::fuzz;
  const std::optional<Settings> settings = parse({argv + 1, argv + argc});
  if (!settings) {
    std::fputs(kUsage, stderr);
    return 2;
  }
  return run_campaign(*settings) ? 0 : 1;
}
