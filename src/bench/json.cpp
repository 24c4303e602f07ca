#include "bench/json.h"

#include <iconv.h>

#include <array>
#include <cstdio>
#include <set>
#include <system_error>

namespace tilewright::bench {
namespace {

using namespace std::literals;

constexpr size_t kMostDepth = 32;

/// Also from a pipe, whose size is not known beforehand.
std::string read_bytes(const std::string& path, int most_mebibytes) {
  const auto close = [](FILE* open) { std::fclose(open); };
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"), close);
  std::string bytes;
  for (std::array<char, 1 << 16> chunk{}; file && !std::feof(file.get());) {
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
    if (std::ferror(file.get())) break;
    if (bytes.size() > static_cast<size_t>(most_mebibytes) << 20)
      fail(format("{}: is larger than {} MiB", path, most_mebibytes));
  }
  if (file && !std::ferror(file.get())) return bytes;
  fail(format("{}: cannot be read: {}", path, std::generic_category().message(errno)));
}

/// JSON starts with ASCII, so without a byte-order mark its zeros tell (RFC 4627, section 3).
const char* wide_encoding(std::string_view bytes) {
  if (bytes.size() < 4) return nullptr;
  if (bytes.starts_with("\0\0"sv)) return "UTF-32BE";
  if (bytes.substr(2, 2) == "\0\0"sv) return "UTF-32LE";
  if (bytes[0] == 0 || bytes.starts_with("\xFE\xFF")) return "UTF-16BE";
  return bytes[1] == 0 || bytes.starts_with("\xFF\xFE") ? "UTF-16LE" : nullptr;
}

std::string to_utf8(const std::string& path, std::string bytes) {
  const char* encoding = wide_encoding(bytes);
  if (encoding == nullptr) return bytes;
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t left = bytes.size();
  size_t room = text.size();
  const iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &from, &left, &to, &room);
    iconv_close(converter);
  }
  if (left > 0)
    fail(format("{}: byte {} cannot be read as {}: save the file as UTF-8", path,
                bytes.size() - left, encoding));
  text.resize(text.size() - room);
  return text;
}

/// Goes through a text without building anything, and stops at the first thing that is wrong.
class Inspector final : public Json::json_sax_t {
 public:
  explicit Inspector(std::string_view path) : path_(path) {}

  bool null() override { return count(); }
  bool boolean(bool) override { return count(); }
  bool number_integer(number_integer_t) override { return count(); }
  bool number_unsigned(number_unsigned_t) override { return count(); }
  bool number_float(number_float_t, const string_t&) override { return count(); }
  bool string(string_t&) override { return count(); }
  bool binary(binary_t&) override { return count(); }
  bool start_object(size_t) override { return open(); }
  bool start_array(size_t) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    if (!open_.back().insert(name).second)
      fail(format("{}: `{}` is given twice", place(), printable(name)));
    return true;
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    const std::string_view text = error.what();
    fail(format("{}: is not JSON: {}", path_, printable(text.substr(text.find("] ") + 2), 300)));
  }

 private:
  std::string place() const {
    return entries_ == 0 ? std::string(path_) : format("{}: case {}", path_, entries_);
  }
  bool count() {
    if (open_.size() == 1 && open_[0].empty()) ++entries_;
    return true;
  }
  bool open() {
    count();
    if (open_.size() == kMostDepth)
      fail(format("{}: is nested more than {} deep", place(), kMostDepth));
    open_.emplace_back();
    return true;
  }
  bool close() {
    open_.pop_back();
    return true;
  }

  std::string_view path_;
  std::vector<std::set<std::string>> open_;  ///< The keys so far of each.
  size_t entries_ = 0;                       ///< Of an outermost array.
};

}  // namespace

Json read_json(const std::string& path, int most_mebibytes) {
  const std::string text = to_utf8(path, read_bytes(path, most_mebibytes));
  // The parser would take a zero for the end.
  if (const size_t zero = text.find('\0'); zero != std::string::npos)
    fail(format("{}: is not JSON: byte {} is zero", path, zero));
  constexpr bool kComments = true;
  Inspector inspector(path);
  Json::sax_parse(text, &inspector, Json::input_format_t::json, true, kComments);
  return Json::parse(text, nullptr, true, kComments);
}

std::string dump(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : dump(value);
}

std::string printable(const Json& value, size_t most) {
  const std::string text = text_of(Json::parse(dump(value)));  // Now it is UTF-8.
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool continues = (byte & 0xC0) == 0x80;
    if (shown.size() >= most && !continues) return shown + "...";
    // U+0080 to U+009F are controls too.
    const bool is_wide_control = byte == 0xC2 && static_cast<unsigned char>(text[i + 1]) < 0xA0;
    shown += byte < ' ' || byte == 0x7F || is_wide_control ? ' ' : text[i];
    if (is_wide_control) ++i;
  }
  return shown;
}

std::string message_of(const std::exception& error) {
  constexpr std::string_view kStart = "error: ";
  const std::string_view text = error.what();
  return std::string(text.substr(text.starts_with(kStart) ? kStart.size() : 0));
}

const Json& at(const Json& root, std::string_view path) {
  static const Json nothing;
  if (path.empty()) return root;
  const std::string_view name = path.substr(1, path.find('/', 1) - 1);
  const auto found = root.find(name);
  return found == root.end() ? nothing : at(*found, path.substr(1 + name.size()));
}

}  // namespace tilewright::bench
