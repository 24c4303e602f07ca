#include "bench/fingerprint.h"

#include "support/build_id.h"
#include "support/hash.h"

namespace tilewright::bench {

Json fingerprint_of(const Plan& plan, const Settings& settings, const Json& machine) {
  return {
      {"plan",
       {{"digest", plan.sweep},
        {"cases", plan.cases.size()},
        {"shard", plan.shard},
        {"shards", plan.shards}}},
      {"build", {{"version", TILEWRIGHT_VERSION}, {"id", content_hash(build_id()).substr(0, 16)}}},
      {"settings",
       {{"protocol", settings.protocol},
        {"samples", settings.samples},
        {"max_memory", or_null(settings.max_memory)},

        {"peer", settings.times_peer},
        {"allow_busy", settings.allows_busy}}},
      {"hardware", machine["hardware"]},
      {"software", machine["software"]}};
}

std::vector<std::string> differences(const Json& recorded, const Json& now) {
  Json paths = recorded.flatten();
  paths.update(now.flatten());
  std::vector<std::string> lines;
  for (const auto& field : paths.items()) {
    const std::string& path = field.key();
    if (at(recorded, path) == at(now, path)) continue;
    std::string name = path.substr(1);
    std::ranges::replace(name, '/', '.');
    lines.push_back(format("{} was {}, and is now {}", printable(name),
                           printable(at(recorded, path)), printable(at(now, path))));
  }
  return lines;
}

}  // namespace tilewright::bench
