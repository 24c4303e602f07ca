// The reader of examples/generate, on damaged copies of a small model.
#include <gtest/gtest.h>

#include <random>
#include <sstream>

#include "generate/tokenizer.h"
#include "generate/weights.h"

namespace generate {
namespace {

template <class T>
std::string bytes(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}
std::string text(const std::string& value) { return bytes<uint64_t>(value.size()) + value; }

std::string list(uint32_t type, const std::vector<std::string>& values) {
  std::string all = bytes(9) + bytes(type) + bytes<uint64_t>(values.size());
  for (const std::string& value : values) all += value;
  return all;
}

/// A file, and where its tensors' data start.
std::pair<std::string, size_t> small_model(const std::string& tokenizer) {
  const auto word = [](const std::string& value) { return bytes(8) + text(value); };
  const auto number = [](uint32_t value) { return bytes(4) + bytes(value); };
  const std::map<std::string, std::string> metadata{
      {"general.architecture", word("llama")},
      {"general.alignment", number(32)},
      {"llama.block_count", number(1)},
      {"llama.context_length", number(9)},
      {"llama.embedding_length", number(4)},
      {"llama.feed_forward_length", number(4)},
      {"llama.attention.head_count", number(2)},
      {"llama.attention.layer_norm_rms_epsilon", bytes(6) + bytes(1e-5F)},
      {"tokenizer.ggml.model", word(tokenizer)},
      {"tokenizer.ggml.pre", word("llama-bpe")},
      {"tokenizer.ggml.bos_token_id", number(3)},
      {"tokenizer.ggml.add_space_prefix", bytes(7) + bytes(false)},
      {"tokenizer.ggml.tokens", list(8, {text("a"), text("<0x62>"), text("aa"), text("<s>")})},
      {"tokenizer.ggml.token_type", list(5, {bytes(1), bytes(6), bytes(1), bytes(3)})},
      {"tokenizer.ggml.scores", list(6, std::vector(4, bytes(0.0F)))},
      {"tokenizer.ggml.merges", list(8, {text("a a")})}};
  const std::vector<std::string> names{"token_embd",        "output_norm",    "blk.0.attn_norm",
                                       "blk.0.attn_q",      "blk.0.attn_k",   "blk.0.attn_v",
                                       "blk.0.attn_output", "blk.0.ffn_norm", "blk.0.ffn_gate",
                                       "blk.0.ffn_up",      "blk.0.ffn_down"};
  std::string file = "GGUF" + bytes(3) + bytes(names.size()) + bytes(metadata.size());
  for (const auto& [key, value] : metadata) file += text(key) + value;
  for (size_t i = 0; i < names.size(); ++i) {
    const std::string extent = bytes(int64_t{4});
    file += text(names[i] + ".weight");
    file += names[i].ends_with("norm") ? bytes(1) + extent + bytes(0)
                                       : bytes(2) + extent + extent + bytes(1);
    file += bytes(32 * i);
  }
  const size_t start = (file.size() + 31) / 32 * 32;
  file.resize(start + 32 * names.size());
  return {file, start};
}

/// Any fault but a `BadFile` fails the test.
bool loads(const std::string& content) {
  try {
    std::istringstream stream(content);
    Gguf file(stream);
    const Tokenizer tokenizer(file);
    for (int32_t token = 0; token < tokenizer.size(); ++token) tokenizer.decode(token);
    const Weights weights(file, Sizes(file, tokenizer.size()), tw::Device::get({}));
    return !tokenizer.encode("aaa<s>a").empty();
  } catch (const BadFile&) {
    return false;
  }
}

TEST(GgufReader, RefusesAFileThatEndsAnywhereEarly) {
  const std::string whole = small_model("llama").first;
  ASSERT_TRUE(loads(whole));
  for (size_t size = 0; size < whole.size(); ++size)
    EXPECT_FALSE(loads(whole.substr(0, size))) << size;
}

TEST(GgufReader, SurvivesRandomDamage) {
  constexpr int kTrials = 1500;
  constexpr std::array<uint64_t, 8> kEdges{0,       1,          9,         255,
                                           1 << 24, UINT32_MAX, INT64_MAX, UINT64_MAX};
  std::mt19937 random(testing::UnitTest::GetInstance()->random_seed() * GTEST_FLAG_GET(shuffle));
  for (const char* tokenizer : {"llama", "gpt2"}) {
    const auto [whole, header] = small_model(tokenizer);
    ASSERT_TRUE(loads(whole));
    int refused = 0;
    for (int trial = 0; trial < kTrials; ++trial) {
      std::string file = whole;
      for (size_t faults = 1 + random() % 3; faults > 0; --faults) {
        const uint64_t value = random() % 2 == 0 ? kEdges.at(random() % kEdges.size()) : random();
        const size_t width = size_t{1} << random() % 4;
        const size_t place = random() % header;
        file.replace(place, random() % 8 == 0 ? 0 : width, bytes(value), 0, width);
      }
      refused += loads(file) ? 0 : 1;
    }
    EXPECT_GT(refused, kTrials / 2);
    EXPECT_LT(refused, kTrials);
  }
}

}  // namespace
}  // namespace generate
