#include "trial.h"

#include <algorithm>
#include <mutex>

#include "driver/variant.h"
#include "evaluator.h"
#include "support/check.h"

namespace tilewright::fuzz {
namespace {

/// A sample's arguments, with its tensors copied to a device.
class Arguments {
 public:
  Arguments(const Sample& sample, Device& device) : sample_(sample), device_(device) {
    for (size_t i = 0; i < sample.tensors.size(); ++i) {
      const Parameter& parameter = sample.program.parameters[i];
      const Memory& tensor = sample.tensors[i];
      if (!parameter.tensor) {
        copies_.emplace_back();
        all_.emplace_back(constant(substitute(parameter.scalar, sample.sizes)));
        continue;
      }
      auto* copy =
          static_cast<uint8_t*>(copies_.emplace_back(device.allocate(tensor.bytes.size())).get());
      device.copy(copy, tensor.bytes.data(), tensor.bytes.size(), nullptr);
      all_.emplace_back(TensorView{copy + tensor.start, parameter.tensor->type, tensor.shape,
                                   tensor.strides.data(), device.id()});
    }
  }

  const std::vector<Argument>& all() const { return all_; }

  std::vector<Memory> read_back() const {
    std::vector<Memory> tensors = sample_.tensors;
    for (size_t i = 0; i < tensors.size(); ++i) {
      std::vector<uint8_t>& bytes = tensors[i].bytes;
      if (!bytes.empty()) device_.copy(bytes.data(), copies_[i].get(), bytes.size(), nullptr);
    }
    device_.synchronize(nullptr);
    return tensors;
  }

 private:
  const Sample& sample_;
  Device& device_;
  std::vector<Handle> copies_;
  std::vector<Argument> all_;
};

/// Only the variant that the arguments select. `compile` would build the usual one as well.
Variant build(const Sample& sample, const Signature& signature, const Toolchain& toolchain) {
  const Arguments arguments(sample, Device::get({DeviceId::Host}));
  Arena arena;
  const Invocation call = signature.bind(arguments.all(), DeviceId::Host, {}, arena);
  return build_variant(sample.program, signature.symbols(),
                       signature.flags(signature.failed_guards(call)), toolchain);
}

std::vector<Memory> run(const Sample& sample, const Signature& signature, const Variant& variant,
                        DeviceId::Kind kind) {
  Device& device = Device::get({kind});
  const Arguments arguments(sample, device);
  const LaunchOptions options{.schedule = sample.schedule};
  Arena arena;
  Invocation call = signature.bind(arguments.all(), kind, options, arena);
  run(variant.plan, *variant.module, device, call, options, arena);
  return arguments.read_back();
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
      const int64_t along = stride == 0 ? 0 : rest / stride;
      index += format("{}{}", index.empty() ? "" : ", ", along);
      rest -= along * stride;
    }
    first = format("`{}[{}]` is {}, not {}", parameter.name, index, value(actual, i),
                   value(expected, i));
  }
  return count == 0 ? "" : format("{}; {} elements differ", first, count);
}

Verdict compile_and_run(const Sample& sample, const std::vector<Memory>& expected,
                        const std::string& target, Announce announce) {
  announce("compiling");
  Toolchain toolchain(sample.program, {target});
  toolchain.cache = DiskCache("");
  if (toolchain.fallback) return {Verdict::Refused, toolchain.fallback->message};
  const Signature signature(sample.program, toolchain.guards_of(sample.program));
  const Variant variant = build(sample, signature, toolchain);
  Forms forms;
  for (const Choice& choice : variant.choices) forms.set(static_cast<size_t>(choice.form));

  // One kernel at a time, so that a hang or a fault is laid at the right seed.
  static std::mutex gpu;
  std::unique_lock turn(gpu, std::defer_lock);
  const DeviceId::Kind kind = toolchain.target.device_kind();
  if (kind == DeviceId::Cuda) {
    if (Device::cuda_count() == 0) return {Verdict::Compiled, "", forms};
    announce("loading");  // Code for an older GPU is compiled again here.
    variant.module->resident_blocks(0, {DeviceId::Cuda}, nullptr);
    announce("waiting for the GPU");
    turn.lock();
  }
  announce("running");
  const std::vector<Memory> actual = run(sample, signature, variant, kind);
  for (size_t i = 0; i < actual.size(); ++i) {
    std::string found = difference(sample.program.parameters[i], expected[i], actual[i]);
    if (!found.empty()) return {Verdict::Wrong, std::move(found), forms};
  }
  return {Verdict::Right, "", forms};
}

}  // namespace

std::string_view Verdict::name() const {
  constexpr std::string_view kNames[] = {"right",   "compiled", "too large", "wrong",
                                         "refused", "faulted",  "hit a bug"};
  return kNames[kind];
}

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

Verdict judge(const Sample& sample, const std::vector<Memory>& expected, const std::string& target,
              Announce announce) {
  try {
    return compile_and_run(sample, expected, target, announce);
  } catch (const CompileError& error) {
    const bool too_large =
        std::string_view(error.what()).find("bytes of shared memory") != std::string::npos;
    return {too_large ? Verdict::TooLarge : Verdict::Refused, error.what()};
  } catch (const ArgumentError& error) {
    return {Verdict::Refused, error.what()};
  } catch (const CheckError& error) {
    return {Verdict::Faulted, error.what()};
  } catch (const std::exception& error) {
    return {Verdict::Bug, error.what()};
  }
}

Sample reduce(uint64_t seed, const std::string& target, Verdict& verdict, Announce announce) {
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
    const Verdict again =
        expected ? judge(smaller, *expected, target, announce) : Verdict{Verdict::Right};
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
