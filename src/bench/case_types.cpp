#include "bench/case_types.h"

#include <map>

namespace tilewright::bench {
namespace {

using Parameter = ops::Operator::Parameter;

[[noreturn]] void lack(std::string_view what) {
  throw Refusal{"operator_not_implemented", format("the library has no operator for {}", what)};
}

Step::Value read_value(Fields& args, const std::string& name, Parameter::Kind kind) {
  switch (kind) {
    case Parameter::Integer: return args.integer(name);
    case Parameter::Real: return args.real(name);
    case Parameter::Flag: return args.flag(name, false);
    case Parameter::Word:
      if (args.word(name) == "none") return {};
      return (args.value(name) = usual_dtype(args.word(name))).get<std::string>();
    case Parameter::ElementType:
      if (const std::optional<Type> type = type_named(args.dtype(name))) return *type;
      throw Refusal{"invalid_args", format("`{}` must be the type of an element", name)};
    default: return args.tensor(name);
  }
}

/// The arguments are the operator's own.
Job call_of(const ops::Operator& entry, Fields& args) {
  Step step(entry);
  for (const auto& [view, kind, is_optional] : entry.parameters) {
    const std::string name(view);
    if (args.has(name) || !is_optional) step[name] = read_value(args, name, kind);
  }
  args.finish();
  return {{step}};
}

}  // namespace

Job job_for(const std::string& type, Json& args) {
  static const std::map<std::string, Job (*)(Fields&)> kTypes{
      {"gemm", gemm_job},
      {"attention_mha", attention_job},
      {"attention_mla", latent_attention_job},
      {"moe_gemm", moe_job}};
  Fields fields(args);
  if (const auto found = kTypes.find(type); found != kTypes.end()) return found->second(fields);
  if (const ops::Operator* entry = find_operator(type)) return call_of(*entry, fields);
  lack(format("the type `{}`", printable(type)));
}

}  // namespace tilewright::bench
