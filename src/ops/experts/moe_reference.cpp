// The layer rounds twice between its products, and a rounding can make a small doubt large. So the
// reference shakes each expert's hidden row within its slack, and sees which values move.
#include <algorithm>
#include <random>
#include <set>

#include "ops/experts/reference.h"
#include "support/formats.h"

namespace tilewright::ops {
namespace {

constexpr int kShakes = 8;
/// Few of the values that could move do, and their signs differ.
constexpr double kDeviations = 2.5;
/// How many products a check may work out, unless one row takes more.
constexpr double kAffordableProducts = 1e8;
constexpr size_t kMostCheckedRows = 64;
constexpr int64_t kSampledSlots = 4096;

using Row = std::vector<double>;

/// What the second product multiplies, and how far each value may be from that.
struct Hidden {
  Row values, doubts;
};

class Layer {
 public:
  Layer(const KnownTokens& tokens, const KnownOperand& gate_up, const KnownOperand& down,
        const MoeOptions& options)
      : tokens_(tokens),
        type_(tokens.x.type),
        first_(gate_up, type_, options.x_format, {}),
        second_(down, type_, options.x_format, {}),
        x_(first_.left({tokens.x}, bytes_of_x_)),
        first_expert_(options.first_expert),
        count_(gate_up.values.shape[0]),
        limit_(options.limit.value_or(HUGE_VAL)) {}

  Expected element(int64_t token, int64_t column) const {
    Expected total{tokens_.add ? tokens_.add->at(token, column) : 0};
    double squares = 0;
    for (int64_t slot = 0; slot < tokens_.experts.columns(); ++slot) {
      const std::optional<int64_t> expert = expert_of(token, slot);
      if (!expert) continue;
      const Hidden& row = hidden(token, *expert);
      const double weight = tokens_.weights.at(token, slot);
      const auto [sum, slack] =
          second_.sum([&](int64_t k) { return row.values[k]; }, *expert, column);
      for (int64_t k = 0; k < second_.depth(); ++k) {
        if (row.doubts[k] > 0)
          squares += std::pow(weight * row.doubts[k] * second_.right(*expert, column, k), 2);
      }
      total.value += weight * sum;
      total.slack +=
          std::abs(weight) * (slack + std::abs(sum) * (type_ == f16 ? 0x1p-10 : 0x1p-7) / 1.9);
    }
    total.slack += kDeviations * std::sqrt(squares) + std::abs(total.value) * 0x1p-20;
    return total;
  }

  /// From both ends in turn, those that have an expert here, and one that has none.
  std::vector<int64_t> affordable_rows() const {
    const int64_t rows = tokens_.x.rows();
    std::vector<int64_t> found;
    bool has_idle = false;
    double products = 0;
    for (int64_t i = 0;
         i < rows && products < kAffordableProducts && found.size() < kMostCheckedRows; ++i) {
      const int64_t token = i % 2 == 0 ? rows - 1 - i / 2 : i / 2;
      double own = 0;
      for (int64_t slot = 0; slot < tokens_.experts.columns(); ++slot)
        own += expert_of(token, slot) ? static_cast<double>(first_.columns() * first_.depth()) : 0;
      if (own > 0 || !has_idle) found.push_back(token);
      has_idle |= own == 0;
      products += own;
    }
    return found;
  }

  /// Its work is judged by the first tokens.
  Reference reference(double weight_bytes) const {
    const int64_t k = tokens_.experts.columns();
    const int64_t sampled = std::min(tokens_.experts.rows() * k, kSampledSlots);
    double live = 0;
    std::set<int64_t> busy;
    for (int64_t slot = 0; slot < sampled; ++slot) {
      if (const auto expert = expert_of(slot / k, slot % k)) ++live, busy.insert(*expert);
    }
    const double slots = tokens_.experts.elements();
    const auto h = static_cast<double>(first_.depth());
    const auto i = static_cast<double>(second_.depth());
    const auto count = static_cast<double>(count_);
    double bytes = bytes_of_x_ + 16384 + 48 * count + slots * (64 + 4.1 * h + 6 * i);
    second_.left({{type_, {static_cast<int64_t>(slots), second_.depth()}}}, bytes);
    return {.flops = 6 * h * i * live * slots / static_cast<double>(sampled),
            .multiplied = first_.multiplied(),
            .workspace_bytes = bytes,
            .unread_bytes = weight_bytes * (1 - static_cast<double>(busy.size()) / count)};
  }

 private:
  std::optional<int64_t> expert_of(int64_t token, int64_t slot) const {
    const int64_t own = std::llround(tokens_.experts.at(token, slot)) - first_expert_;
    return own >= 0 && own < count_ ? std::optional(own) : std::nullopt;
  }

  std::vector<Expected> gates_and_ups(int64_t token, int64_t expert) const {
    Row x;
    for (int64_t k = 0; k < first_.depth(); ++k) x.push_back(x_(token, k));
    std::vector<Expected> sums(first_.columns());
    on_all_cores(first_.columns(), [&](int64_t j) {
      sums[j] = first_.sum([&](int64_t k) { return x[k]; }, expert, j);
    });
    return sums;
  }

  /// `shake` gives a number from -1 to 1, which is how much of a slack is added.
  Row activated(const std::vector<Expected>& sums, const std::function<double()>& shake) const {
    const int64_t width = second_.depth();
    const auto stored = [&](const Expected& sum) {
      return nearest_value(type_,
                           sum.value + shake() * (sum.slack + std::abs(sum.value) * 0x1p-21));
    };
    Row floats;
    for (int64_t j = 0; j < width; ++j) {
      const double gate = std::min(stored(sums[j]), limit_);
      const double up = std::clamp(stored(sums[width + j]), -limit_, limit_);
      const double value = gate / (1 + std::exp(-gate)) * up * (1 + shake() * 0x1p-18);
      floats.push_back(nearest_value(second_.has_request() ? f32 : type_, value));
    }
    double bytes = 0;
    const Entries coded =
        second_.left({{type_, {1, width}, [&](int64_t, int64_t j) { return floats[j]; }}}, bytes);
    Row values;
    for (int64_t j = 0; j < width; ++j) values.push_back(coded(0, j));
    return values;
  }

  const Hidden& hidden(int64_t token, int64_t expert) const {
    const auto [place, is_new] = known_.try_emplace(token * count_ + expert);
    Hidden& row = place->second;
    if (!is_new) return row;
    const std::vector<Expected> sums = gates_and_ups(token, expert);
    row = {activated(sums, [] { return 0.0; }), Row(second_.depth())};
    std::mt19937_64 random(place->first);
    for (int shake = 0; shake < kShakes; ++shake) {
      const Row other = activated(sums, [&] { return random() % 2 == 0 ? 1.0 : -1.0; });
      for (size_t j = 0; j < other.size(); ++j)
        row.doubts[j] = std::max(row.doubts[j], std::abs(other[j] - row.values[j]));
    }
    return row;
  }

  KnownTokens tokens_;
  Type type_;
  Multiplier first_, second_;
  double bytes_of_x_ = 0;
  Entries x_;
  int64_t first_expert_, count_;
  double limit_;
  mutable std::unordered_map<int64_t, Hidden> known_;
};

}  // namespace

Reference moe_reference(const KnownTokens& tokens, const KnownOperand& gate_up,
                        const KnownOperand& down, const MoeOptions& options) {
  const auto layer = std::make_shared<const Layer>(tokens, gate_up, down, options);
  double weight_bytes = 0;
  for (const KnownOperand* weight : {&gate_up, &down}) {
    for (const MaybeMatrix& part : {MaybeMatrix(weight->values), weight->scales, weight->extra})
      weight_bytes += part ? part->bytes() : 0;
  }
  Reference reference = layer->reference(weight_bytes);
  reference.outcomes = {{tokens.x.type, tokens.x.shape,
                         [layer](int64_t i, int64_t j) { return layer->element(i, j); }}};
  reference.affordable_rows = [layer](size_t /*outcome*/) { return layer->affordable_rows(); };
  return reference;
}

}  // namespace tilewright::ops
