// What the rows of the operators' table are written with.
#pragma once

#include "ops/table.h"

namespace tilewright::ops::entries {

using Values = Operator::Values;
using Known = Operator::Known;
using Launch = const LaunchOptions&;
using enum Operator::Parameter::Kind;

inline constexpr bool kOptional = true;
inline constexpr auto kTensor = Operator::Parameter::Tensor;

template <class T, class Value>
std::optional<T> maybe(const Value& value) {
  const T* given = std::get_if<T>(&value);
  return given != nullptr ? std::optional(*given) : std::nullopt;
}

template <class Tensor>
const Tensor& tensor(const Operator::ValueWith<Tensor>& value) {
  return std::get<Tensor>(value);
}
std::string_view word(const auto& value) { return maybe<std::string_view>(value).value_or(""); }
double real(const auto& value) { return std::get<double>(value); }

using Parameters = std::vector<Operator::Parameter>;

inline Parameters joined(std::initializer_list<Parameters> runs) {
  Parameters all;
  for (const Parameters& run : runs) all.insert(all.end(), run.begin(), run.end());
  return all;
}

// The families that keep their rows in their own folders.
std::vector<Operator> latent_attentions();
std::vector<Operator> selections();
std::vector<Operator> hyper_connections();
std::vector<Operator> engrams();

}  // namespace tilewright::ops::entries
