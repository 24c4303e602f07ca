#include "passes/own_parts.h"

namespace tilewright {

std::vector<OwnPart> own_parts(const Expr& element, int64_t width, const Place& place) {
  std::vector<OwnPart> parts;
  const Interval threads = place.facts.bounds(place.thread);
  if (threads.low == threads.high)
    parts.push_back({storage(element->buffer), 0, 0, {static_cast<int>(threads.low), 1}});
  for (size_t axis = 0; axis < element->args.size(); ++axis) {
    const Expr& index = element->args[axis];
    const int64_t unit = read_linear(index).coefficient(place.thread);
    const int64_t extent = axis + 2 >= element->args.size() ? width : 1;
    const auto is_own = [&](const Expr& e) {
      return place.facts.proves(e / unit % place.threads.count == place.rank());
    };
    if (unit > 0 && is_own(index) && (extent == 1 || is_own(index + (extent - 1)))) {
      parts.push_back({element->buffer, axis, unit, place.threads});
    }
  }
  return parts;
}

}  // namespace tilewright
