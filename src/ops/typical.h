// The calls that DeepSeek-V3, V4 and Llama make of each operator, from decoding to a long prefill.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

namespace tilewright::ops {

/// Each is the `args` of a case in a test list.
using Calls = std::vector<std::string>;

struct UsualSizes {
  int n, k;
};

inline constexpr std::array kUsualTokens{1, 16, 128, 1024, 4096, 16384};
inline constexpr std::array kUsualRows{UsualSizes{0, 7168}};
inline constexpr auto kUsualWeights =
    std::to_array<UsualSizes>({{2048, 7168}, {7168, 3072}, {7168, 16384}, {24576, 1536}});

/// Each pattern, for each `{n}` and `{k}` and each number `{m}` of tokens. `{gn}` and `{gk}` count
/// groups of 128, `{wk}` words of 4-bit codes, and `{slots}` the experts that the tokens choose.
Calls typical_calls(std::initializer_list<std::string_view> patterns,
                    std::span<const UsualSizes> sizes = kUsualRows,
                    std::span<const int> tokens = kUsualTokens);

/// The arguments with each usual number of tokens for `{m}`: all of them, or those of training.
Calls for_serving(const std::string& pattern);
Calls for_training(const std::string& pattern);

}  // namespace tilewright::ops
