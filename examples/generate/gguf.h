// A reader of GGUF files, which trusts nothing in them.
#pragma once

#include <cstdint>
#include <istream>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace generate {

/// A file that is damaged, or that asks for something which this program lacks.
struct BadFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Gguf {
 public:
  struct Tensor {
    std::string type;            ///< Such as `f16` or `q4_k`.
    std::vector<int64_t> shape;  ///< The slowest dimension comes first.
    int64_t offset = 0, bytes = 0;
  };

  /// Reads all but the tensors' data, for which the stream must stay open.
  explicit Gguf(std::istream& file);

  /// `T` is `int64_t`, `double` or `std::string`.
  template <class T>
  std::vector<T> list(const std::string& key) const {
    const auto found = metadata_.find(key);
    if (found == metadata_.end()) throw BadFile("`" + key + "` is missing");
    if (const auto* values = std::get_if<std::vector<T>>(&found->second)) return *values;
    throw BadFile("`" + key + "` has the wrong type");
  }
  template <class T>
  T get(const std::string& key, const std::optional<T>& otherwise = {}) const {
    if (otherwise && !metadata_.contains(key)) return *otherwise;
    const std::vector<T> values = list<T>(key);
    if (values.size() != 1) throw BadFile("`" + key + "` must be one value");
    return values[0];
  }
  /// An integer from `least` to `most`.
  int64_t number(const std::string& key, int64_t least, int64_t most,
                 std::optional<int64_t> otherwise = {}) const;

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  std::vector<char> data(const Tensor& tensor);

 private:
  using Values = std::variant<std::vector<int64_t>, std::vector<double>, std::vector<std::string>>;

  void read(void* to, int64_t bytes);
  template <class T>
  T read();
  /// Of things that each take a byte or more of what is left.
  int64_t read_count();
  std::string read_string();
  Values read_values(uint32_t type, int64_t count);
  Tensor read_tensor(const std::string& name);

  std::istream& file_;
  int64_t size_ = 0, position_ = 0;
  std::map<std::string, Values> metadata_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace generate
