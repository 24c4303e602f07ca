#include "passes/npu_memories.h"

#include "support/check.h"

namespace tilewright {
namespace {

constexpr std::pair<NpuMemory, int64_t> kKibibytes[] = {{NpuMemory::Unified, 192},
                                                        {NpuMemory::L1, 512},
                                                        {NpuMemory::L0A, 64},
                                                        {NpuMemory::L0B, 64},
                                                        {NpuMemory::L0C, 128}};

/// Where the program leaves it open, a buffer lies where the gemms need it.
NpuMemory memory_of(const Buffer& buffer, const Block& unit) {
  if (buffer->npu_memory != NpuMemory::Any) return buffer->npu_memory;
  NpuMemory memory = NpuMemory::Unified;
  walk(unit, [&](const Stmt& stmt) {
    const auto* gemm = stmt.as<Gemm>();
    if (gemm == nullptr || !effects({stmt}).touches(buffer)) return;
    memory = storage(gemm->c.buffer()) == buffer ? NpuMemory::L0C : NpuMemory::L1;
  });
  return memory;
}

}  // namespace

void remark_on_npu_memories(const Block& unit, const Context& context) {
  std::map<NpuMemory, std::vector<Buffer>> held;
  for (const Buffer& buffer : storages(unit)) held[memory_of(buffer, unit)].push_back(buffer);
  for (const auto& [memory, kibibytes] : kKibibytes) {
    int64_t bytes = 0;
    for (const Buffer& buffer : held[memory]) bytes += buffer->bytes();
    if (bytes <= kibibytes << 10) continue;
    const Buffer& largest = *std::ranges::max_element(held[memory], {}, &BufferNode::bytes);
    context.remark(largest->loc,
                   format("the buffers in {} take {} bytes, but an Ascend A2 or A3 has {} KiB "
                          "there; `{}` takes {}",
                          memory_name(memory), bytes, kibibytes, largest->name, largest->bytes()));
  }
}

}  // namespace tilewright
