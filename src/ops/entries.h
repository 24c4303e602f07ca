// What the rows of the operators' table are written with.
#pragma once

#include "ops/formats/reference.h"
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

/// A `Weight` is five parameters, of which `Activations` have the first three.
inline constexpr size_t kOfWeight = 5;

inline Parameters operand(const std::vector<std::string_view>& names) {
  constexpr std::array kKinds{kTensor, kTensor, kTensor, Word, Integer};
  Parameters all;
  for (size_t i = 0; i < names.size(); ++i) all.push_back({names[i], kKinds.at(i), i > 0});
  return all;
}

inline Weight weight(Values v) {
  Weight w(tensor(v[0]));
  w.scales = maybe<TensorView>(v[1]), w.extra = maybe<TensorView>(v[2]);
  w.format = word(v[3]), w.columns = maybe<int64_t>(v[4]).value_or(w.values.shape.back());
  return w;
}

inline KnownOperand weight(Known v) {
  return {tensor(v[0]), maybe<Matrix>(v[1]), maybe<Matrix>(v[2]), word(v[3]),
          maybe<int64_t>(v[4]).value_or(tensor(v[0]).columns())};
}

// Each family's rows are in the `entries.cpp` of its folder.
std::vector<Operator> quantisers();
std::vector<Operator> norms();
std::vector<Operator> products();
std::vector<Operator> experts();
std::vector<Operator> attentions();
std::vector<Operator> latent_attentions();
std::vector<Operator> selections();
std::vector<Operator> hyper_connections();
std::vector<Operator> engrams();
std::vector<Operator> of_tokens();

}  // namespace tilewright::ops::entries
