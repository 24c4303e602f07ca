#include "bench/job.h"

#include <algorithm>

#include "bench/inputs.h"
#include "support/check.h"

namespace tilewright::bench {

using Parameter = ops::Operator::Parameter;

const ops::Operator* find_operator(std::string_view name) {
  const auto found = std::ranges::find(ops::operators(), name, &ops::Operator::name);
  return found == ops::operators().end() ? nullptr : &*found;
}

Step::Step(const ops::Operator& entry) : op(&entry) {
  for (const Parameter& parameter : entry.parameters)
    values.push_back(parameter.kind == Parameter::Flag && !parameter.is_optional ? Value(false)
                                                                                 : Value());
}

Step::Step(std::string_view name, std::initializer_list<std::pair<std::string_view, Value>> given)
    : Step(*find_operator(name)) {
  for (const auto& [parameter, value] : given) (*this)[parameter] = value;
}

size_t Step::position(std::string_view parameter) const {
  const auto found = std::ranges::find(op->parameters, parameter, &Parameter::name);
  TILE_CHECK(found != op->parameters.end());
  return found - op->parameters.begin();
}

uint32_t seed_of(uint32_t seed, size_t step, size_t position) {
  return seed << 12 | static_cast<uint32_t>(step << 8 | position);
}

std::vector<ops::Reference> references(const Job& job, uint32_t seed) {
  std::vector<ops::Reference> all;
  for (const Step& step : job.steps) {
    size_t taken = 0;
    all.push_back(
        step.op->reference(step.with_tensors<ops::Matrix>([&](size_t position, const Input& input) {
          return input.fill == Input::Earlier
                     ? ops::exactly(all.back().outcomes.at(taken++))
                     : values_of(input, seed_of(seed, all.size(), position));
        })));
  }
  return all;
}

Cost cost_of(const Job& job) {
  const std::vector<ops::Reference> all = references(job, 0);
  Cost cost{.multiplied = all.back().multiplied};
  for (size_t s = 0; s < all.size(); ++s) {
    for (const Step::Value& value : job.steps[s].values) {
      const auto* input = std::get_if<Input>(&value);
      if (input == nullptr || input->fill == Input::Earlier) continue;
      const ops::Matrix matrix{input->type, input->shape};
      if (cost.rows == 0) cost.rows = matrix.rows();
      cost.moved_bytes += matrix.bytes();
      cost.memory_bytes += matrix.bytes();
    }
    for (int i = 0; const ops::Outcome& outcome : all[s].outcomes) {
      if (s + 1 == all.size()) cost.moved_bytes += outcome.bytes();
      if (i++ < job.steps[s].op->results) cost.memory_bytes += outcome.bytes();
    }
    cost.idle_bytes += all[s].unread_bytes;
    cost.moved_bytes -= all[s].unread_bytes;
    cost.flops += all[s].flops;
    cost.memory_bytes += all[s].workspace_bytes;
  }
  return cost;
}

}  // namespace tilewright::bench
