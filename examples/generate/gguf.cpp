#include "gguf.h"

#include <algorithm>
#include <array>
#include <bit>

namespace generate {
namespace {

static_assert(std::endian::native == std::endian::little);

using std::to_string;

struct TensorType {
  uint32_t id;
  const char* name;
  int values, bytes;  ///< In a block.
  int trailer = 0;    ///< The bytes that follow the last.
};

constexpr auto kTypes = std::to_array<TensorType>({
    {0, "f32", 1, 4},
    {1, "f16", 1, 2},
    {30, "bf16", 1, 2},
    {2, "q4_0", 32, 18},
    {3, "q4_1", 32, 20},
    {6, "q5_0", 32, 22},
    {7, "q5_1", 32, 24},
    {8, "q8_0", 32, 34},
    {10, "q2_k", 256, 84},
    {11, "q3_k", 256, 110},
    {12, "q4_k", 256, 144},
    {13, "q5_k", 256, 176},
    {14, "q6_k", 256, 210},
    {20, "iq4_nl", 32, 18},
    {34, "tq1_0", 256, 54},
    {35, "tq2_0", 256, 66},
    {39, "mxfp4", 32, 17},
    {36, "i2_s", 128, 32, 4},
});

enum ValueType : uint8_t { U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64 };

/// No vocabulary or text comes near this, and it keeps a damaged count from taking all memory.
constexpr uint64_t kLongestList = 1 << 24;

}  // namespace

Gguf::Gguf(std::istream& file) : file_(file), size_(file.seekg(0, std::ios::end).tellg()) {
  if (!file.seekg(0)) throw BadFile("it cannot be read");
  if (read<std::array<char, 4>>() != std::array{'G', 'G', 'U', 'F'})
    throw BadFile("it is not GGUF");
  if (const auto version = read<uint32_t>(); version != 2 && version != 3)
    throw BadFile("its version is " + to_string(version) + ", and not 2 or 3");
  const int64_t tensors = read_count();
  for (int64_t left = read_count(); left > 0; --left) {
    const std::string key = read_string();
    auto type = read<uint32_t>();
    int64_t count = 1;
    if (type == Array) type = read<uint32_t>(), count = read_count();
    if (!metadata_.emplace(key, read_values(type, count)).second)
      throw BadFile("`" + key + "` is there twice");
  }
  for (int64_t left = tensors; left > 0; --left) {
    const std::string name = read_string();
    if (!tensors_.emplace(name, read_tensor(name)).second)
      throw BadFile("`" + name + "` is there twice");
  }

  const int64_t alignment = number("general.alignment", 1, 1 << 20, 32);
  const int64_t start = (position_ + alignment - 1) / alignment * alignment;
  std::map<int64_t, std::string> by_offset;
  for (auto& [name, tensor] : tensors_) {
    if (tensor.offset % alignment != 0 || !by_offset.emplace(tensor.offset, name).second)
      throw BadFile("the offset of `" + name + "` is damaged");
    tensor.offset += start;
  }
  for (int64_t end = start; const auto& [offset, name] : by_offset) {
    if (start + offset < end) throw BadFile("`" + name + "` overlaps the tensor before it");
    end = start + offset + tensors_[name].bytes;
    if (end > size_) throw BadFile("it is truncated: it ends before `" + name + "` does");
  }
}

int64_t Gguf::number(const std::string& key, int64_t least, int64_t most,
                     std::optional<int64_t> otherwise) const {
  const int64_t value = get<int64_t>(key, otherwise);
  if (value >= least && value <= most) return value;
  throw BadFile("`" + key + "` is " + to_string(value) + ", and not from " + to_string(least) +
                " to " + to_string(most));
}

std::vector<char> Gguf::data(const Tensor& tensor) {
  std::vector<char> bytes(tensor.bytes);
  file_.seekg(position_ = tensor.offset);
  read(bytes.data(), tensor.bytes);
  return bytes;
}

void Gguf::read(void* to, int64_t bytes) {
  if (!file_.read(static_cast<char*>(to), bytes))
    throw BadFile("it is truncated or unreadable after byte " + to_string(position_));
  position_ += bytes;
}

template <class T>
T Gguf::read() {
  T value{};
  read(&value, sizeof value);
  return value;
}

int64_t Gguf::read_count() {
  const auto count = read<uint64_t>();
  if (count <= std::min<uint64_t>(size_ - position_, kLongestList))
    return static_cast<int64_t>(count);
  throw BadFile("it is truncated or damaged: " + to_string(count) + " things cannot follow byte " +
                to_string(position_));
}

std::string Gguf::read_string() {
  std::string text(read_count(), '\0');
  read(text.data(), std::ssize(text));
  return text;
}

Gguf::Values Gguf::read_values(uint32_t type, int64_t count) {
  const auto each = [&]<class Stored, class Wide = int64_t>(Stored, Wide = {}) {
    std::vector<Stored> stored(count);
    read(stored.data(), count * int64_t{sizeof(Stored)});
    return Values(std::vector<Wide>(stored.begin(), stored.end()));
  };
  std::vector<std::string> texts;
  switch (type) {
    case Bool:
    case U8: return each(uint8_t{});
    case I8: return each(int8_t{});
    case U16: return each(uint16_t{});
    case I16: return each(int16_t{});
    case U32: return each(uint32_t{});
    case I32: return each(int32_t{});
    case U64:
    case I64: return each(int64_t{});
    case F32: return each(float{}, double{});
    case F64: return each(double{}, double{});
    case String:
      while (std::ssize(texts) < count) texts.push_back(read_string());
      return texts;
    default:
      throw BadFile("no value is of type " + to_string(type) + ", as at byte " +
                    to_string(position_));
  }
}

Gguf::Tensor Gguf::read_tensor(const std::string& name) {
  const auto rank = read<uint32_t>();
  if (rank < 1 || rank > 4) throw BadFile("`" + name + "` has " + to_string(rank) + " dimensions");
  Tensor tensor{.shape = std::vector<int64_t>(rank)};
  int64_t values = 1;
  for (size_t d = rank; d-- > 0; values *= tensor.shape[d]) {
    tensor.shape[d] = read<int64_t>();
    if (tensor.shape[d] < 1 || tensor.shape[d] > (int64_t{1} << 48) / values)
      throw BadFile("the shape of `" + name + "` is damaged");
  }
  const auto id = read<uint32_t>();
  const auto* type = std::ranges::find(kTypes, id, &TensorType::id);
  if (type == kTypes.end())
    throw BadFile("`" + name + "` is of ggml's type " + to_string(id) + ", which is not supported");
  if (tensor.shape.back() % type->values != 0)
    throw BadFile("the rows of `" + name + "` are not whole blocks of " + type->name);
  tensor.type = type->name;
  tensor.bytes = values / type->values * type->bytes + type->trailer;
  tensor.offset = read<int64_t>();
  if (tensor.offset < 0 || tensor.offset > size_)
    throw BadFile("it is truncated: it ends before `" + name + "` starts");
  return tensor;
}

}  // namespace generate
