// `tilewright export`: from a case's arguments, with `m` in their shapes, to an operator's files.
#include <fmt/format.h>

#include <regex>

#include "bench/case_types.h"
#include "cli/commands.h"
#include "cli/libraries.h"
#include "driver/target.h"
#include "ops/library.h"

namespace tilewright::cli {
namespace {

using bench::fail;
using bench::Json;

/// The arguments with a number for each extent `m`, `8*m` or `m+1`.
Json with_rows(Json args, int64_t rows) {
  constexpr size_t kLongestTensor = 200;
  static const std::regex kExtent(
      R"(([\[,]) *(?:(\d{1,9}) *\* *)?m *(?:\+ *(\d{1,9}) *)?(?=[\],]))");
  for (Json& value : args) {
    if (!value.is_string() || value.get_ref<const std::string&>().size() > kLongestTensor) continue;
    std::string text = value;
    for (std::smatch found; std::regex_search(text, found, kExtent);) {
      const int64_t extent = (found[2].matched ? std::stoll(found[2]) : 1) * rows +
                             (found[3].matched ? std::stoll(found[3]) : 0);
      text = format("{}{}{}{}", found.prefix().str(), found.str(1), extent, found.suffix().str());
    }
    value = text;
  }
  return args;
}

bench::Step read_step(const std::string& name, const Json& args, int64_t rows) {
  Json concrete = with_rows(args, rows);
  try {
    return bench::job_for(name, concrete).steps.at(0);
  } catch (const bench::Refusal& refusal) {
    fail(format("{}: {}", name, refusal.message));
  }
}

/// The operators read these, wherever they are.
void set_variable(const char* name, const std::string& value) {
  setenv(name, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): there is one thread
}

}  // namespace

int Export::run() {
  const ops::Operator* entry = bench::find_operator(operator_name);
  if (entry == nullptr) {
    std::vector<std::string_view> names;
    for (const ops::Operator& known : ops::operators()) names.push_back(known.name);
    fail(format("there is no operator `{}`; there are {}", bench::printable(operator_name),
                fmt::join(names, ", ")));
  }
  const auto is_flat = [](int depth, Json::parse_event_t /*event*/, Json& /*parsed*/) {
    if (depth > 1) fail("each of the arguments must be a string, a number or a flag");
    return true;
  };
  const Json args = Json::parse(arguments, is_flat, false);
  if (!args.is_object())
    fail(R"(the arguments must be a JSON object, such as '{"x": "bf16[m,4096]", "eps": 1e-6}')");

  const bench::Step one = read_step(operator_name, args, 1);
  const bench::Step two = read_step(operator_name, args, 2);
  const auto values =
      one.with_tensors<ops::GrowingTensor>([&](size_t at, const bench::Input& input) {
        ops::GrowingTensor tensor{input.type, input.shape,
                                  std::get<bench::Input>(two.values[at]).shape};
        for (size_t d = 0; d < input.shape.size(); ++d)
          tensor.fixed[d] -= tensor.per_row[d] -= input.shape[d];
        return tensor;
      });

  if (!options.target.empty()) unsetenv("TILEWRIGHT_TARGET");  // NOLINT(concurrency-mt-unsafe)
  const Target target = Target::choose(options.target);
  if (target.kind == Target::Host) {
    if (target.cpu.variant == Cpu::Wasm && !options.processors) options.processors = 1;
    if (options.processors) set_variable("TILEWRIGHT_THREADS", std::to_string(*options.processors));
  }
  ops::set_library_folders(library_folders());
  const auto [paths, parameters] = ops::export_operator(*entry, values, out, options);
  print(format("{}\nwrote {}\n", fmt::join(parameters, "\n"), fmt::join(paths, ", ")));
  return 0;
}

}  // namespace tilewright::cli
