// `tilewright info` and `tilewright cache`.
#include "cli/commands.h"
#include "cli/libraries.h"
#include "driver/survey.h"
#include "runtime/cache.h"
#include "support/check.h"

namespace tilewright::cli {

int Info::run() {
  constexpr int kIndent = 12;
  const std::string next_line = "\n" + std::string(kIndent, ' ');
  std::string text = format("{:{}}{}\n", "Tilewright", kIndent, TILEWRIGHT_VERSION);
  bool is_fit = true;
  for (const auto& [subject, found, remedy, is_needed] : survey(library_folders())) {
    is_fit &= remedy.empty() || !is_needed;
    text += format("{:{}}", subject, kIndent);
    for (const char letter : remedy.empty() ? found : found + "\n-> " + remedy)
      text += letter == '\n' ? next_line : std::string(1, letter);
    text += '\n';
  }
  print(text);
  return is_fit ? 0 : 1;
}

int Cache::run() const {
  const DiskCache cache = DiskCache::from_environment();
  if (cache.folder().empty())
    throw Error(Loc::unknown(), "there is no cache: set TILEWRIGHT_CACHE");
  const uint64_t left = clears ? cache.trim(0) : cache.trim();
  if (clears && left > 0) throw Error(Loc::unknown(), format("cannot empty {}", cache.folder()));
  print(format("{}\t{} bytes\n", cache.folder(), left));
  return 0;
}

}  // namespace tilewright::cli
