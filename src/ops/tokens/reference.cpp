#include "ops/tokens/reference.h"

#include <algorithm>
#include <map>

#include "ops/gguf/reference.h"

namespace tilewright::ops {
namespace {

/// The tokens that may be drawn, in their order, each with its weight.
std::vector<std::pair<int64_t, double>> kept_tokens(const Matrix& logits, int64_t row,
                                                    const SampleOptions& options, double top_p) {
  std::vector<std::pair<int64_t, double>> kept;
  for (int64_t j = 0; j < logits.columns(); ++j) {
    if (const double logit = logits.at(row, j); logit > -HUGE_VAL) kept.emplace_back(j, logit);
  }
  std::ranges::stable_sort(kept, std::greater(), &std::pair<int64_t, double>::second);
  const int64_t most = options.temperature > 0 ? options.top_k.value_or(INT64_MAX) : 1;
  kept.resize(std::min(most, std::ssize(kept)));
  const double peak = kept.empty() ? 0 : kept[0].second;
  double wanted = 0;
  for (auto& [token, weight] : kept) {
    weight = weight == peak ? 1 : std::exp((weight - peak) / options.temperature);
    wanted += top_p * weight;
  }
  size_t count = 0;
  while (count < kept.size() && (wanted > 0 || kept[count].second == kept[count - 1].second))
    wanted -= kept[count++].second;
  kept.resize(count);
  std::ranges::sort(kept);
  return kept;
}

double drawn(const std::vector<std::pair<int64_t, double>>& kept, double draw) {
  double point = 0;
  for (const auto& each : kept) point += draw * each.second;
  for (const auto& [token, weight] : kept) {
    if ((point -= weight) < 0) return static_cast<double>(token);
  }
  return kept.empty() ? -1 : static_cast<double>(kept.back().first);
}

}  // namespace

Reference embedding_reference(const Matrix& tokens, const KnownOperand& table,
                              std::optional<Type> out) {
  const std::optional<Outcome> decoded = decoded_blocks(table);
  const Outcome rows = decoded.value_or(without_slack(table.values));
  std::vector<int64_t> shape = tokens.shape;
  shape.push_back(rows.columns());
  const auto element = [=](int64_t i, int64_t j) {
    const int64_t token = std::llround(tokens.flat(i));
    return token >= 0 && token < rows.rows() ? rows.at(token, j) : Expected{NAN};
  };
  const double used =
      std::min(1.0, tokens.elements() / std::max(1.0, static_cast<double>(rows.rows())));
  return {.outcomes = {{out.value_or(rows.type), shape, element}},
          .workspace_bytes = tokens.bytes(),
          .unread_bytes = (1 - used) * table.values.bytes()};
}

Reference rope_reference(const Matrix& x, const Matrix& positions, const Matrix& frequencies,
                         bool is_interleaved) {
  const auto element = [=, pairs = frequencies.columns()](int64_t row, int64_t j) {
    if (j >= 2 * pairs) return Expected{x.at(row, j)};
    const bool is_second = is_interleaved ? j % 2 == 1 : j >= pairs;
    const int64_t partner = j + (is_interleaved ? 1 : pairs) * (is_second ? -1 : 1);
    const int64_t token = row / x.shape[x.shape.size() - 2] % std::llround(positions.elements());
    const double angle = static_cast<float>(positions.flat(token)) *
                         static_cast<float>(frequencies.at(0, is_interleaved ? j / 2 : j % pairs));
    const double own = x.at(row, j) * std::cos(angle);
    const double other = x.at(row, partner) * std::sin(is_second ? angle : -angle);
    return Expected{own + other, (std::abs(own) + std::abs(other)) * 0x1p-21};
  };
  return {.outcomes = {{x.type, x.shape, element}}, .workspace_bytes = positions.bytes()};
}

Reference write_cache_reference(const Matrix& cache, const Matrix& slots, const Matrix& x) {
  constexpr int64_t kSeveral = -1;
  const auto sources = remembering([=](int64_t /*once*/) {
    auto by_slot = std::make_shared<std::map<int64_t, int64_t>>();
    for (int64_t i = 0; i < slots.rows() * slots.columns(); ++i) {
      const auto [entry, is_new] = by_slot->try_emplace(std::llround(slots.flat(i)), i);
      if (!is_new) entry->second = kSeveral;
    }
    return by_slot;
  });
  const auto element = [=](int64_t row, int64_t j) {
    const int64_t each = x.rows() / std::max<int64_t>(slots.rows() * slots.columns(), 1);
    const auto source = each > 0 ? sources(0)->find(row / each) : sources(0)->end();
    if (source == sources(0)->end()) return Expected{cache.at(row, j)};
    return source->second == kSeveral ? kAnything
                                      : Expected{x.at(source->second * each + row % each, j)};
  };
  return {.outcomes = {{cache.type, cache.shape, element}},
          .workspace_bytes = slots.bytes(),
          .unread_bytes = 2 * std::max(cache.bytes() - x.bytes(), 0.0)};
}

Reference sample_reference(const Matrix& logits, const MaybeMatrix& draws,
                           const SampleOptions& options) {
  constexpr double kOfSums = 0x1p-18;
  std::vector<int64_t> shape(logits.shape.begin(), logits.shape.end() - 1);
  if (shape.empty()) shape = {1};
  const auto token = [=](int64_t i, int64_t j) {
    const int64_t row = i * shape.back() + j;
    std::vector<double> possible;
    for (const double of_mass : {-kOfSums, kOfSums}) {
      const auto kept = kept_tokens(logits, row, options, options.top_p * (1 + of_mass));
      for (const double of_draw : {-kOfSums, kOfSums})
        possible.push_back(drawn(kept, (draws ? draws->flat(row) : 0) + of_draw));
    }
    const auto [first, last] = std::ranges::minmax(possible);
    return Expected{(first + last) / 2, (last - first) / 2};
  };
  return {.outcomes = {{i32, shape, token}}, .workspace_bytes = 10 * logits.elements()};
}

}  // namespace tilewright::ops
