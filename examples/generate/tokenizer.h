// The two kinds of byte-pair encoding that Llama's family uses: GPT-2's, and SentencePiece's.
#pragma once

#include <string_view>
#include <unordered_map>

#include "gguf.h"

namespace generate {

class Tokenizer {
 public:
  explicit Tokenizer(const Gguf& file);

  /// Special tokens may be spelled out in the text.
  std::vector<int32_t> encode(std::string_view text) const;
  /// Its bytes, which may be part of a character. A control token has none.
  std::string decode(int32_t token) const;
  bool ends_text(int32_t token) const { return token == end_ || token == end_of_turn_; }
  int64_t size() const { return std::ssize(spellings_); }

 private:
  void encode_plain(std::string_view text, std::vector<int32_t>& tokens) const;
  /// Joins neighbours, the best pair first, until none can be joined.
  std::vector<std::string> merge(std::vector<std::string> symbols) const;
  std::optional<double> rank(const std::string& left, const std::string& right) const;
  int32_t find(const std::string& spelling) const;

  std::vector<std::string> spellings_;
  std::vector<int64_t> kinds_;
  std::vector<double> scores_;         ///< Only SentencePiece has them.
  std::vector<std::string> patterns_;  ///< Only GPT-2's kind has them. Each splits words further.
  std::unordered_map<std::string, int32_t> numbers_, merges_;
  std::vector<int32_t> specials_;  ///< The longest come first.
  bool keeps_known_words_ = false, adds_space_ = false;
  int64_t start_ = -1, end_ = -1, end_of_turn_ = -1;
};

}  // namespace generate
