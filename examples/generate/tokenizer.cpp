#include "tokenizer.h"

#include <pcre2.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <set>

namespace generate {
namespace {

enum Kind : uint8_t { kControl = 3, kUserDefined = 4, kByte = 6 };

constexpr std::string_view kSpace = "\u2581";  // As SentencePiece spells it.

std::vector<std::string> patterns_of(const std::string& name) {
  const std::string gpt2 =
      R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  if (name == "gpt-2") return {gpt2};
  if (name == "smollm") return {R"(\p{N})", gpt2};
  if (name == "llama-bpe") {
    return {R"((?i:'(?:[stmd]|re|ve|ll))|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
            R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"};
  }
  throw BadFile("the pre-tokenizer `" + name + "` is not gpt-2, smollm or llama-bpe");
}

/// Cuts each piece before and after every match.
std::vector<std::string_view> split(const std::vector<std::string_view>& pieces,
                                    const std::string& pattern) {
  const auto bytes = [](std::string_view text) {
    return reinterpret_cast<PCRE2_SPTR>(text.data());
  };
  int error = 0;
  size_t at = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(bytes(pattern), pattern.size(), PCRE2_UTF | PCRE2_UCP, &error, &at, nullptr),
      pcre2_code_free);
  const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                pcre2_match_data_free);
  const size_t* span = pcre2_get_ovector_pointer(match.get());
  std::vector<std::string_view> parts;
  for (const std::string_view piece : pieces) {
    for (at = 0; at < piece.size(); at = span[1]) {
      const uint32_t options = at > 0 ? PCRE2_NO_UTF_CHECK : 0;
      error =
          pcre2_match(code.get(), bytes(piece), piece.size(), at, options, match.get(), nullptr);
      if (error < PCRE2_ERROR_NOMATCH) throw std::runtime_error("the prompt is not valid UTF-8");
      const size_t start = error < 0 ? piece.size() : span[0];
      if (start > at) parts.push_back(piece.substr(at, start - at));
      if (error < 0) break;
      parts.push_back(piece.substr(start, span[1] - start));
    }
  }
  return parts;
}

std::vector<std::string> characters(std::string_view text) {
  std::vector<std::string> all;
  for (const char byte : text) {
    if (all.empty() || (byte & 0xC0) != 0x80) all.emplace_back();
    all.back() += byte;
  }
  return all;
}

/// GPT-2 spells a visible byte of Latin-1 as that character, and the others from U+0100 on.
const std::vector<std::string>& byte_spellings() {
  static const auto all = [] {
    std::vector<std::string> spellings;
    for (int byte = 0, spare = 256; byte < 256; ++byte) {
      const int code = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
      const std::string two{static_cast<char>(0xC0 | code >> 6),
                            static_cast<char>(0x80 | (code & 63))};
      spellings.push_back(code < 128 ? std::string(1, static_cast<char>(code)) : two);
    }
    return spellings;
  }();
  return all;
}

}  // namespace

Tokenizer::Tokenizer(const Gguf& file)
    : spellings_(file.list<std::string>("tokenizer.ggml.tokens")),
      kinds_(file.list<int64_t>("tokenizer.ggml.token_type")) {
  const auto model = file.get<std::string>("tokenizer.ggml.model");
  const bool is_sentence_piece = model == "llama";
  if (is_sentence_piece) {
    scores_ = file.list<double>("tokenizer.ggml.scores");
    adds_space_ = file.get<int64_t>("tokenizer.ggml.add_space_prefix", 1) != 0;
  } else if (model == "gpt2") {
    const auto splitter = file.get<std::string>("tokenizer.ggml.pre");
    patterns_ = patterns_of(splitter);
    keeps_known_words_ = splitter == "llama-bpe";
    for (int32_t place = 0;
         const std::string& pair : file.list<std::string>("tokenizer.ggml.merges"))
      merges_.emplace(pair, place++);
  } else {
    throw BadFile("the tokenizer `" + model + "` is not gpt2 or llama");
  }
  if (kinds_.size() != spellings_.size() || (is_sentence_piece && scores_.size() != kinds_.size()))
    throw BadFile("the tokenizer's lists differ in length");
  if (std::ranges::any_of(scores_, [](double score) { return std::isnan(score); }))
    throw BadFile("a token's score is NaN");

  for (int32_t token = 0; token < size(); ++token) {
    numbers_.emplace(spellings_[token], token);
    const bool is_special = kinds_[token] == kControl || kinds_[token] == kUserDefined;
    if (is_special && !spellings_[token].empty()) specials_.push_back(token);
  }
  std::ranges::stable_sort(specials_, std::greater(),
                           [&](int32_t t) { return spellings_[t].size(); });
  if (file.get<int64_t>("tokenizer.ggml.add_bos_token", is_sentence_piece || keeps_known_words_) !=
      0)
    start_ = file.number("tokenizer.ggml.bos_token_id", 0, size() - 1);
  end_ = file.get<int64_t>("tokenizer.ggml.eos_token_id", -1);
  const auto of_turn = numbers_.find("<|eot_id|>");
  end_of_turn_ = file.get<int64_t>("tokenizer.ggml.eot_token_id",
                                   of_turn == numbers_.end() ? -1 : of_turn->second);
}

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  std::vector<int32_t> tokens;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const auto special = std::ranges::find_if(
        specials_, [&](int32_t token) { return text.substr(at).starts_with(spellings_[token]); });
    if (special == specials_.end()) {
      ++at;
      continue;
    }
    encode_plain(text.substr(done, at - done), tokens);
    tokens.push_back(*special);
    done = at += spellings_[*special].size();
  }
  encode_plain(text.substr(done), tokens);
  if (start_ >= 0 && (tokens.empty() || tokens[0] != start_))
    tokens.insert(tokens.begin(), static_cast<int32_t>(start_));
  return tokens;
}

void Tokenizer::encode_plain(std::string_view text, std::vector<int32_t>& tokens) const {
  if (text.empty()) return;
  if (patterns_.empty()) {
    std::vector<std::string> symbols = characters((adds_space_ ? " " : "") + std::string(text));
    std::ranges::replace(symbols, " ", kSpace);
    for (const std::string& piece : merge(std::move(symbols))) {
      if (numbers_.contains(piece)) {
        tokens.push_back(find(piece));
        continue;
      }
      constexpr std::string_view kDigits = "0123456789ABCDEF";
      for (const unsigned char byte : piece)
        tokens.push_back(find({'<', '0', 'x', kDigits[byte / 16], kDigits[byte % 16], '>'}));
    }
    return;
  }
  for (const std::string_view word :
       std::accumulate(patterns_.begin(), patterns_.end(), std::vector{text}, split)) {
    std::string whole;
    for (const unsigned char byte : word) whole += byte_spellings()[byte];
    const bool is_kept = keeps_known_words_ && numbers_.contains(whole);
    for (const std::string& piece : is_kept ? std::vector{whole} : merge(characters(whole)))
      tokens.push_back(find(piece));
  }
}

std::vector<std::string> Tokenizer::merge(std::vector<std::string> symbols) const {
  std::map<size_t, std::string> chain;
  for (std::string& symbol : symbols) chain.emplace(chain.size(), std::move(symbol));
  std::set<std::pair<double, size_t>> pairs;  // Each by its rank and its left symbol.
  const auto rank_at = [&](size_t place) {
    const auto left = chain.find(place);
    const bool is_pair = left != chain.end() && std::next(left) != chain.end();
    return is_pair ? rank(left->second, std::next(left)->second) : std::nullopt;
  };
  const auto offer = [&](size_t place) {
    if (const auto own = rank_at(place)) pairs.emplace(*own, place);
  };
  for (size_t place = 0; place < symbols.size(); ++place) offer(place);
  while (!pairs.empty()) {
    const auto [offered, place] = pairs.extract(pairs.begin()).value();
    if (rank_at(place) != offered) continue;
    const auto left = chain.find(place);
    left->second += chain.extract(std::next(left)).mapped();
    offer(place);
    if (left != chain.begin()) offer(std::prev(left)->first);
  }
  symbols.clear();
  for (auto& [place, symbol] : chain) symbols.push_back(std::move(symbol));
  return symbols;
}

std::optional<double> Tokenizer::rank(const std::string& left, const std::string& right) const {
  const auto& known = patterns_.empty() ? numbers_ : merges_;
  const auto found = known.find(left + (patterns_.empty() ? "" : " ") + right);
  if (found == known.end()) return std::nullopt;
  return patterns_.empty() ? -scores_[found->second] : found->second;
}

int32_t Tokenizer::find(const std::string& spelling) const {
  const auto found = numbers_.find(spelling);
  if (found != numbers_.end()) return found->second;
  const auto byte = std::ranges::find(byte_spellings(), spelling) - byte_spellings().begin();
  const std::string what = byte < 256 ? "byte " + std::to_string(byte) : "`" + spelling + "`";
  throw BadFile("it has no token for the prompt's " + what);
}

std::string Tokenizer::decode(int32_t token) const {
  const std::string& spelling = spellings_.at(token);
  if (kinds_[token] == kControl) return "";
  if (kinds_[token] == kUserDefined) return spelling;
  if (kinds_[token] == kByte && spelling.starts_with("<0x"))
    return {static_cast<char>(std::strtol(&spelling[3], nullptr, 16))};
  std::string text;
  for (const std::string& character : characters(spelling)) {
    const auto byte = std::ranges::find(byte_spellings(), character) - byte_spellings().begin();
    if (!patterns_.empty() && byte < 256) {
      text += static_cast<char>(byte);
    } else {
      text += character == kSpace ? " " : character;
    }
  }
  return text;
}

}  // namespace generate
