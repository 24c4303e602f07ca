#include "sim/checks.h"

#include <algorithm>
#include <cstdio>

#include "support/check.h"

namespace tilewright::sim {
namespace {

struct Kind {
  const char* name;
  std::string_view words;
};

constexpr auto kKinds = std::to_array<Kind>({
    {"race", "race"},
    {"undefined", "undefined value"},
    {"bounds", "out of bounds"},
    {"divergence", "divergence"},
    {"phase", "lapped phase"},
    {"bytes", "wrong byte count"},
    {"async", "asynchronous hazard"},
    {"fence", "missing fence"},
    {"assertion", "assertion failed"},
    {"alignment", "misaligned"},
    {"deadlock", "deadlock"},
    {"registers", "register budget"},
    {"instruction", "invalid instruction"},
});
static_assert(kKinds.size() == static_cast<size_t>(Check::Instruction) + 1);

constexpr std::array<std::string_view, 3> kLevels{"error", "warn", "off"};

[[noreturn]] void refuse(std::string_view item) {
  std::string kinds;
  for (const Kind& kind : kKinds) kinds += format("{}{}", kinds.empty() ? "" : ", ", kind.name);
  throw Error(Loc::unknown(),
              format("TILEWRIGHT_CHECK has `{}`, but takes `error`, `warn` or `off`, alone or as "
                     "in `race=warn`. The kinds are {}",
                     item, kinds));
}

}  // namespace

CheckError make_finding(Check check, const Loc& loc, std::string_view message) {
  const Kind& kind = kKinds[static_cast<size_t>(check)];
  return {kind.name, loc, format("{}: {}", kind.words, message)};
}

Policy::Policy(std::string_view setting) {
  while (!setting.empty()) {
    const std::string_view item = setting.substr(0, setting.find(','));
    setting.remove_prefix(std::min(item.size() + 1, setting.size()));
    const size_t equals = item.find('=');
    const auto* word = std::ranges::find(kLevels, item.substr(equals + 1));
    if (word == kLevels.end()) refuse(item);
    const auto level = static_cast<Level>(word - kLevels.begin());
    if (equals == std::string_view::npos) {
      levels_.fill(level);
      continue;
    }
    const auto* kind = std::ranges::find(kKinds, item.substr(0, equals), &Kind::name);
    if (kind == kKinds.end()) refuse(item);
    levels_[kind - kKinds.begin()] = level;
  }
}

bool Policy::wants(Check check, const Loc& loc) {
  const Level level = levels_[static_cast<size_t>(check)];
  return level == Fail || (level == Warn && warned_.emplace(check, loc.file, loc.line).second);
}

void Policy::report(Check check, const CheckError& finding) const {
  if (is_fatal(check)) throw finding;
  constexpr std::string_view kError = "error: ";
  std::string text = finding.what();
  text.replace(text.find(kError, finding.loc().known() ? finding.loc().str().size() : 0),
               kError.size(), "warning: ");
  fmt::print(stderr, "{}\n", text);
}

}  // namespace tilewright::sim
