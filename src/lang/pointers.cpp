// Tensors that a kernel finds by their addresses. While the program is built they are tensors like
// any other. At the end each access gets the address as its first index, so that passes see it as
// they see any index.
#include "ir/walk.h"
#include "lang/builder.h"
#include "lang/rules.h"
#include "support/check.h"

namespace tilewright {
namespace {

constexpr int64_t kAddressSpaceBits = int64_t{1} << 55;

Buffer addressed(const BufferNode& tensor, const Buffer& base) {
  BufferNode node = tensor;
  node.shape.insert(node.shape.begin(), kAddressSpaceBits / tensor.type.total_bits());
  node.strides.insert(node.strides.begin(), 1);
  node.base = base;
  node.is_addressed = true;
  return std::make_shared<BufferNode>(std::move(node));
}

}  // namespace

Buffer Builder::tensor_at(const Expr& address, Type type, std::vector<Expr> shape,
                          std::vector<Expr> strides, const Loc& loc) {
  if (address.type() != i64 && address.type() != u64) {
    throw CompileError(loc, format("an address has 64 bits, but `{}` is {}", address.str(),
                                   address.type().name()));
  }
  for (Expr& extent : shape) extent = host_value("the shape of a tensor", extent, loc);
  for (Expr& stride : strides) stride = host_value("a stride", stride, loc);
  Buffer tensor = make_tensor("", type, std::move(shape), std::move(strides), loc);

  const int bits = type.total_bits();
  const Expr bytes = cast(i64, address);
  const Expr first = make_var("address", i64);
  const Expr usual = first >= 0 && first < kAddressSpaceBits / bits && first % (128 / bits) == 0;
  Block binding{{Let{first, bits < 8 ? bytes * (8 / bits) : bytes / (bits / 8), true}, loc},
                make_call(Intrinsic::Assume, {usual}, loc)};
  if (in_kernel()) {
    emit(binding[0]);
    define(first);
    emit(binding[1]);
    binding.clear();
  } else if (address->has_load) {
    throw CompileError(loc, "an address can be read from a tensor only inside a kernel");
  }
  define(tensor);
  pointers_[tensor] = {first, std::move(binding)};
  return tensor;
}

Block Builder::follow_pointers(const Block& body) const {
  if (pointers_.empty()) return body;
  Block result;
  std::map<Buffer, Buffer> twins;
  for (const Buffer& tensor : storages(body)) {
    if (!pointers_.contains(tensor)) continue;
    twins[tensor] = addressed(*tensor, nullptr);
    append(result, pointers_.at(tensor).binding);
  }
  append(result, add_leading_index(body, [&](const Buffer& buffer) -> std::optional<LeadingIndex> {
           const Buffer& owner = storage(buffer);
           if (!pointers_.contains(owner)) return std::nullopt;
           Buffer& twin = twins[buffer];
           if (!twin) twin = addressed(*buffer, twins.at(owner));
           return LeadingIndex{twin, pointers_.at(owner).first * owner->type.total_bits() /
                                         buffer->type.total_bits()};
         }));
  return result;
}

}  // namespace tilewright
