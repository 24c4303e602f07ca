#include "bench/filter.h"

#include <algorithm>
#include <compare>

namespace tilewright::bench {
namespace {

using Test = std::function<bool(const Case&)>;

constexpr size_t kLongestExpression = 2000;
constexpr std::string_view kPunctuation = "()!<>=~&|,'\" \t\r\n";

/// None if the case lacks the field, and several for its sources.
std::vector<Json> values_of(const Case& c, std::string field) {
  if (field == "type") return {c.type};
  if (field == "id") return {c.id};
  if (field == "name") return {c.name};
  if (field == "list") return {c.list};
  if (field == "source") return {c.sources.begin(), c.sources.end()};
  std::ranges::replace(field, '.', '/');
  if (const Json& value = at(c.args, "/" + field); !value.is_null()) return {value};
  if (field == "m" && !c.refusal) return {c.cost.rows};
  return {};
}

bool is_number(const std::string& text) {
  return (!text.empty() && text.find_first_not_of("0123456789") == std::string::npos) ||
         Json::parse(text, nullptr, false).is_number();
}

std::partial_ordering compare(const Json& value, const std::string& wanted) {
  if (!value.is_number()) return usual_dtype(text_of(value)) <=> usual_dtype(wanted);
  const Json number = Json::parse(wanted, nullptr, false);
  return number.is_number() ? value.get<double>() <=> number.get<double>()
                            : std::partial_ordering::unordered;
}

bool holds(const Json& value, std::string_view relation, const std::string& wanted) {
  if (relation == "~") return folded(text_of(value)).find(folded(wanted)) != std::string::npos;
  const std::partial_ordering order = compare(value, wanted);
  if (order == std::partial_ordering::equivalent) return relation.ends_with('=');
  return (order == std::partial_ordering::less && relation.starts_with('<')) ||
         (order == std::partial_ordering::greater && relation.starts_with('>'));
}

class Parser {
 public:
  Parser(std::string_view text, const std::vector<Case>& cases) : rest_(text), cases_(cases) {}

  Test whole() {
    Test test = either();
    if (!skip_space().empty()) expect("`and`, `or` or the end");
    return test;
  }

 private:
  Test either() {
    const Test left = both();
    if (!take("||") && !take_word("or")) return left;
    return [left, right = either()](const Case& c) { return left(c) || right(c); };
  }

  Test both() {
    const Test left = single();
    if (!take("&&") && !take(",") && !take_word("and")) return left;
    return [left, right = both()](const Case& c) { return left(c) && right(c); };
  }

  Test single() {
    if (take("!") || take_word("not")) return std::not_fn(single());
    if (take("(")) {
      Test inner = either();
      if (!take(")")) expect("`)`");
      return inner;
    }
    const std::string first = word("a field");
    if (take("!=")) return std::not_fn(comparison(folded(first), "="));
    for (const std::string_view relation : {"==", "<=", ">=", "=", "<", ">", "~"}) {
      if (take(relation)) return comparison(folded(first), relation);
    }
    if (is_number(first)) fail(format("--filter: `{}` is compared with nothing", first));
    return [first](const Case& c) {
      if (c.id == folded(first)) return true;
      return std::ranges::any_of(std::array{"type", "name", "source"}, [&](const char* field) {
        return std::ranges::any_of(values_of(c, field),
                                   [&](const Json& value) { return holds(value, "~", first); });
      });
    };
  }

  Test comparison(const std::string& field, std::string_view relation) {
    const std::string wanted = word("a value");
    const auto has_field = [&](const Case& c) { return !values_of(c, field).empty(); };
    if (std::ranges::none_of(cases_, has_field))
      fail(format("--filter: no case has a field `{}`", printable(field)));
    const auto has_number = [&](const Case& c) {
      return !c.is_invalid() && std::ranges::any_of(values_of(c, field), &Json::is_number);
    };
    const bool orders = relation.starts_with('<') || relation.starts_with('>');
    const bool needs_number =
        orders || (relation != "~" && std::ranges::any_of(cases_, has_number));
    if (needs_number && !Json::parse(wanted, nullptr, false).is_number())
      fail(format("--filter: `{}` needs a number, but has `{}`", printable(field),
                  printable(wanted)));
    return [=](const Case& c) {
      return std::ranges::any_of(values_of(c, field),
                                 [&](const Json& value) { return holds(value, relation, wanted); });
    };
  }

  std::string_view skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    return rest_;
  }
  bool take(std::string_view token) {
    if (!skip_space().starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  std::string_view next_word() { return skip_space().substr(0, rest_.find_first_of(kPunctuation)); }
  bool take_word(std::string_view keyword) {
    return folded(next_word()) == keyword && take(next_word());
  }

  std::string word(std::string_view meaning) {
    for (const std::string_view quote : {"'", "\""}) {
      if (!take(quote)) continue;
      std::string quoted(rest_.substr(0, rest_.find(quote)));
      rest_.remove_prefix(quoted.size());
      if (!take(quote)) expect("a closing quote");
      return quoted;
    }
    std::string bare(next_word());
    if (bare.empty()) expect(meaning);
    take(bare);
    return bare;
  }

  [[noreturn]] void expect(std::string_view what) const {
    fail(format("--filter: expected {} at {}", what,
                rest_.empty() ? "the end" : format("`{}`", printable(rest_, 30))));
  }

  std::string_view rest_;
  const std::vector<Case>& cases_;
};

}  // namespace

void keep_matching(std::vector<Case>& cases, std::string_view expression) {
  if (expression.size() > kLongestExpression)
    fail(format("--filter: is longer than {} characters", kLongestExpression));
  std::erase_if(cases, std::not_fn(Parser(expression, cases).whole()));
}

}  // namespace tilewright::bench
