#include "trial.h"

#include <algorithm>

#include "evaluator.h"
#include "support/check.h"
#include "tilewright/compile.h"

namespace tilewright::fuzz {
namespace {

std::vector<Memory> run(const CompiledKernel& kernel, const Sample& sample) {
  Device& device = Device::get({kernel.device_kind()});
  std::vector<Memory> tensors = sample.tensors;
  std::vector<Handle> copies;
  std::vector<Argument> arguments;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Parameter& parameter = sample.program.parameters[i];
    const Memory& tensor = tensors[i];
    auto* copy =
        static_cast<uint8_t*>(copies.emplace_back(device.allocate(tensor.bytes.size())).get());
    device.copy(copy, tensor.bytes.data(), tensor.bytes.size(), nullptr);
    if (parameter.tensor) {
      arguments.emplace_back(TensorView{copy + tensor.start, parameter.tensor->type, tensor.shape,
                                        tensor.strides.data(), device.id()});
    } else {
      arguments.emplace_back(constant(substitute(parameter.scalar, sample.sizes)));
    }
  }
  kernel.launch(arguments);
  for (size_t i = 0; i < tensors.size(); ++i) {
    device.copy(tensors[i].bytes.data(), copies[i].get(), tensors[i].bytes.size(), nullptr);
  }
  device.synchronize(nullptr);
  return tensors;
}

/// Empty if they agree. The sign of a zero depends on the order of a sum, so values are compared.
std::string difference(const Parameter& parameter, const Memory& expected, const Memory& actual) {
  if (expected.bytes == actual.bytes) return "";
  const Type type = parameter.tensor->type;
  const auto value = [&](const Memory& memory, int64_t i) {
    return convert(read_element(type, memory.bytes.data(), i), type, f64).real;
  };
  std::string first;
  int64_t count = 0;
  for (int64_t i = 0; i < std::ssize(expected.bytes) * 8 / type.bits; ++i) {
    if (value(expected, i) == value(actual, i) || count++ > 0) continue;
    int64_t rest = i - static_cast<int64_t>(expected.start) * 8 / type.bits;
    std::string index;
    for (const int64_t stride : expected.strides) {
      index += format("{}{}", index.empty() ? "" : ", ", rest / stride);
      rest %= stride;
    }
    first = format("`{}[{}]` is {}, not {}", parameter.name, index, value(actual, i),
                   value(expected, i));
  }
  return count == 0 ? "" : format("{}; {} elements differ", first, count);
}

}  // namespace

std::optional<std::vector<Memory>> expected_results(const Sample& sample) {
  std::vector<Memory> tensors = sample.tensors;
  std::vector<uint8_t*> starts;
  starts.reserve(tensors.size());
  for (Memory& tensor : tensors) starts.push_back(tensor.bytes.data() + tensor.start);
  try {
    evaluate(sample.program, starts, sample.sizes);
  } catch (const Unspecified&) {
    return std::nullopt;
  }
  return tensors;
}

Verdict judge(const Sample& sample, const std::vector<Memory>& expected,
              const std::string& target) {
  try {
    const CompiledKernel kernel = compile(sample.program, {target});
    if (kernel.device_kind() == DeviceId::Cuda && Device::cuda_count() == 0)
      return {Verdict::Compiled};
    const std::vector<Memory> actual = run(kernel, sample);
    for (size_t i = 0; i < actual.size(); ++i) {
      std::string found = difference(sample.program.parameters[i], expected[i], actual[i]);
      if (!found.empty()) return {Verdict::Wrong, std::move(found)};
    }
    return {Verdict::Right};
  } catch (const CompileError& error) {
    const bool too_large =
        std::string_view(error.what()).find("bytes of shared memory") != std::string::npos;
    return {too_large ? Verdict::Skipped : Verdict::Refused, error.what()};
  } catch (const ArgumentError& error) {
    return {Verdict::Refused, error.what()};
  } catch (const CheckError& error) {
    return {Verdict::Faulted, error.what()};
  } catch (const std::exception& error) {
    return {Verdict::Bug, error.what()};
  }
}

Sample reduce(uint64_t seed, const std::string& target, Verdict& verdict) {
  std::set<uint64_t> left_out;
  std::set<uint64_t> needed;
  Sample smallest = generate(seed);
  for (;;) {
    const auto untried =
        std::ranges::find_if(smallest.steps, [&](uint64_t id) { return !needed.contains(id); });
    if (untried == smallest.steps.end()) return smallest;
    const uint64_t step = *untried;
    left_out.insert(step);
    Sample smaller = generate(seed, left_out);
    const auto expected = expected_results(smaller);
    const Verdict again = expected ? judge(smaller, *expected, target) : Verdict{Verdict::Skipped};
    if (again.kind == verdict.kind) {
      smallest = std::move(smaller);
      verdict = again;
    } else {
      left_out.erase(step);
      needed.insert(step);
    }
  }
}

}  // namespace tilewright::fuzz
