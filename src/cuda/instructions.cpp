#include "cuda/instructions.h"

#include <array>

#include "support/check.h"
#include "support/formats.h"

namespace tilewright {
namespace {

/// Text inside a `printf` format.
std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const bool is_plain = c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '?';
    result += is_plain ? std::string(c == '%' ? 2 : 1, c)
                       : format("\\{:03o}", static_cast<unsigned char>(c));
  }
  return result;
}

class CallPrinter {
 public:
  CallPrinter(const Call& call, Values& values, Prelude& prelude,
              const std::vector<std::string>& maps)
      : call_(call), args_(call.args), values_(values), prelude_(prelude), maps_(maps) {}

  std::string print() {
    switch (call_.intrinsic) {
      case Intrinsic::Assert:
        return format("if (!({})) ::printf(\"assertion failed: {}\\n\"), ::__trap()",
                      values_(args_[0]), escaped(call_.text));
      case Intrinsic::Print: return print_values();
      case Intrinsic::Exit: return "return";
      case Intrinsic::Barrier:
        return is_const(args_[1], 0) ? ptx("barrier.sync %0;", {word(0)})
                                     : ptx("barrier.sync %0, %1;", {word(0), word(1)});
      case Intrinsic::BarrierAny:
        if (is_const(args_[1], 0)) return format("::__syncthreads_or({})", values_(args_[2]));
        return function("barrier_any");
      case Intrinsic::BarrierSignal: return ptx("barrier.arrive %0, %1;", {word(0), word(1)});
      case Intrinsic::Ballot:
        return format("::__ballot_sync({}, {})", values_(args_[1]), values_(args_[0]));
      case Intrinsic::Match:
        return format("::__match_any_sync({}, +{})", values_(args_[1]), bits(0));
      case Intrinsic::WarpReduce: return reduce();
      case Intrinsic::SyncWarp: return format("::__syncwarp({})", values_(args_[0]));
      case Intrinsic::ShuffleIndex: return shuffle("");
      case Intrinsic::ShuffleXor: return shuffle("_xor");
      case Intrinsic::ShuffleUp: return shuffle("_up");
      case Intrinsic::ShuffleDown: return shuffle("_down");
      case Intrinsic::AtomicAdd: return ordered(atomic(Op::Add, "Add"));
      case Intrinsic::AtomicMax: return ordered(atomic(Op::Max, "Max"));
      case Intrinsic::AtomicMin: return ordered(atomic(Op::Min, "Min"));
      case Intrinsic::AtomicOr: return ordered(atomic_on_bits("Or"));
      case Intrinsic::AtomicSwap: return ordered(atomic_on_bits("Exch"));
      case Intrinsic::AtomicAddVector: return atomic_vector();
      case Intrinsic::BarrierInit:
        return ptx("mbarrier.init.shared.b64 [%0], %1;", {word(0), word(1)});
      case Intrinsic::BarrierArrive: return ptx("mbarrier.arrive.shared.b64 _, [%0];", {word(0)});
      case Intrinsic::BarrierExpect:
        return ptx("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", {word(0), word(1)});
      case Intrinsic::BarrierAddBytes:
        return ptx("mbarrier.expect_tx.shared.b64 [%0], %1;", {word(0), word(1)});
      case Intrinsic::BarrierWait: return function(scoped("barrier_wait"));
      case Intrinsic::BarrierTest: return function(scoped("barrier_test"));
      case Intrinsic::RemoteArrive:
        return ptx(format("mbarrier.arrive{}.shared::cluster.b64 _, [%0];",
                          values_.shares_memory_in_cluster() ? ".release.cluster" : ""),
                   {remote_word(0)});
      case Intrinsic::RemoteSend: return send();
      case Intrinsic::RemoteLoad: return remote();
      case Intrinsic::RemoteStore: return format("{} = {}", remote(), values_(args_[2]));
      case Intrinsic::ClusterArrive:
        return ptx(format("barrier.cluster.arrive{};", is_const(args_[0], 1) ? ".relaxed" : ""));
      case Intrinsic::ClusterWait: return ptx("barrier.cluster.wait;");
      case Intrinsic::AwaitPrevious: return ptx("griddepcontrol.wait;");
      case Intrinsic::AllowNext: return ptx("griddepcontrol.launch_dependents;");
      case Intrinsic::Prefetch:
        return ptx("prefetch.global.L2 [%0];", {format("\"l\"({})", values_.pointer(args_[0]))});
      case Intrinsic::Foreign: return foreign();
      case Intrinsic::FenceProxy: return ptx("fence.proxy.async.shared::cta;");
      case Intrinsic::FenceBarrierInit: return ptx("fence.mbarrier_init.release.cluster;");
      case Intrinsic::Elect: return function("elect");
      case Intrinsic::Post: return ptx("red.release.cta.shared.add.s32 [%0], 1;", {word(0)});
      case Intrinsic::Take: return function("take");
      case Intrinsic::GrowRegisters: return counted("setmaxnreg.inc.sync.aligned.u32");
      case Intrinsic::ShrinkRegisters: return counted("setmaxnreg.dec.sync.aligned.u32");
      case Intrinsic::Move: return move();
      case Intrinsic::CopyAsync: return copy_async();
      case Intrinsic::CopyCommit: return ptx("cp.async.commit_group;");
      case Intrinsic::CopyWait: return counted("cp.async.wait_group");
      case Intrinsic::CopyArrive:
        return ptx("cp.async.mbarrier.arrive.shared.b64 [%0];", {word(0)});
      case Intrinsic::TmaLoad:
      case Intrinsic::TmaMulticast:
      case Intrinsic::TmaStore: return tma();
      case Intrinsic::PrefetchMap: return ptx("prefetch.tensormap [%0];", {map()});
      case Intrinsic::TmaCommit: return ptx("cp.async.bulk.commit_group;");
      case Intrinsic::TmaWaitRead: return counted("cp.async.bulk.wait_group.read");
      case Intrinsic::TmaWait: return counted("cp.async.bulk.wait_group");
      case Intrinsic::LoadMatrix:
      case Intrinsic::StoreMatrix: return matrix_move();
      case Intrinsic::Mma: return mma();
      case Intrinsic::Wgmma: return wgmma();
      case Intrinsic::WgmmaFence: return ptx("wgmma.fence.sync.aligned;");
      case Intrinsic::WgmmaCommit: return ptx("wgmma.commit_group.sync.aligned;");
      case Intrinsic::WgmmaWait: return counted("wgmma.wait_group.sync.aligned");
      case Intrinsic::PinRegisters:
        return format("{}<{}>({})", prelude_.use("pin"), constant(args_[1]),
                      values_.pointer(args_[0]));
      case Intrinsic::ClaimElement:
      case Intrinsic::ReportIndex:
      case Intrinsic::EndClaims: return "";
      case Intrinsic::Assume:
      case Intrinsic::RereadThread:
      case Intrinsic::CopiesLanded:
      case Intrinsic::SyncThreads:
      case Intrinsic::SyncRole:
      case Intrinsic::SetFlag:
      case Intrinsic::WaitFlag:
      case Intrinsic::GemmWait:
      case Intrinsic::CompareSwap:
      case Intrinsic::Await:
      case Intrinsic::FreeRegisters:
      case Intrinsic::StreamStore:
      case Intrinsic::Transpose:
      case Intrinsic::Multiply: break;
    }
    internal_error(format("`{}` was not lowered", info(call_.intrinsic).name));
  }

 private:
  static std::string joined(const std::vector<std::string>& items) {
    std::string text;
    for (const std::string& item : items) text += (text.empty() ? "" : ", ") + item;
    return text;
  }

  /// `%first, ...`
  static std::string placeholders(size_t first, size_t count) {
    std::vector<std::string> items;
    for (size_t i = first; i < first + count; ++i) items.push_back(format("%{}", i));
    return joined(items);
  }

  static std::string ptx(std::string_view text, const std::vector<std::string>& inputs = {},
                         const std::vector<std::string>& outputs = {}) {
    return format(R"(asm volatile("{}" : {} : {} : "memory"))", text, joined(outputs),
                  joined(inputs));
  }

  std::string word(size_t i) { return format("\"r\"({})", values_(args_[i])); }
  std::string bits(size_t i) { return to_bits(args_[i].type(), values_(args_[i])); }
  std::string map() const { return format("\"l\"(&{})", maps_[constant(args_[0])]); }
  std::string counted(std::string_view text) const {
    return ptx(format("{} {};", text, constant(args_[0])));
  }

  std::string function(std::string_view name) {
    std::vector<std::string> operands;
    for (const Expr& arg : args_) operands.push_back(values_(arg));
    return format("{}({})", prelude_.use(name), joined(operands));
  }

  std::string print_values() {
    std::string text = escaped(call_.text);
    std::string operands;
    for (const Expr& arg : args_) {
      const Type type = arg.type().is_float() ? f64 : (arg.type() == u64 ? u64 : i64);
      text += type == f64 ? " %g" : (type == u64 ? " %llu" : " %lld");
      operands += ", " + values_(cast(type, arg));
    }
    return format("::printf(\"{}\\n\"{})", text, operands);
  }

  std::string reduce() {
    const auto as = [&](std::string_view name, Type type) {
      return format("{}(::__reduce_{}_sync(~0u, {}({})))", c_type(args_[0].type()), name,
                    c_type(type), values_(args_[0]));
    };
    switch (static_cast<Reduction>(constant(args_[1]))) {
      case Reduction::Sum:
      case Reduction::AbsSum: return as("add", u32);
      case Reduction::Max:
      case Reduction::AbsMax: return as("max", args_[0].type());
      case Reduction::Min: return as("min", args_[0].type());
      case Reduction::BitAnd: return as("and", u32);
      case Reduction::BitOr: return as("or", u32);
      case Reduction::BitXor: return as("xor", u32);
    }
    internal_error("an unknown reduction");
  }

  std::string shuffle(std::string_view kind) {
    const Type type = args_[0].type();
    const std::string mask = values_(args_[3]);
    const std::string value = values_(args_[0]);
    const std::string lane = values_(args_[1]);
    const std::string text =
        format("::__shfl{}_sync({}, {}{}, {}, {})", kind, mask, type.total_bits() < 32 ? "+" : "",
               value, lane, values_(args_[2]));
    return type.total_bits() < 32 ? format("{}({})", c_type(type), text) : text;
  }

  std::string atomic(Op op, std::string_view name) {
    const Type type = args_[0]->buffer->type;
    const std::string cell = values_.pointer(args_[0]);
    const std::string value = values_(args_[1]);
    if (type.bits >= 32 && (op == Op::Add || type.is_integer())) {
      if (type == i64 && op == Op::Add)
        return format("i64(::atomicAdd((u64*){}, u64({})))", cell, value);
      return format("::atomic{}({}, {})", name, cell, value);
    }
    const Type bits{Type::UInt, type.bits};
    const Type wide = summed_as(type);
    const Expr old = make_var("old", bits);
    const Expr operand = make_var("operand", type);
    const std::string capture = values_.declare(operand);
    const std::string parameter = values_.declare(old);
    const Expr updated =
        make_expr(op, wide, {cast(wide, reinterpret(type, old)), cast(wide, operand)});
    return from_bits(type, format("{0}(({1}*){2}, [{3} = {4}]({1} {5}) -> {1} {{ return {6}; }})",
                                  prelude_.use("update"), c_type(bits), cell, capture, value,
                                  parameter, values_(reinterpret(bits, cast(type, updated)))));
  }

  std::string atomic_on_bits(std::string_view name) {
    const Type type = args_[0]->buffer->type;
    return from_bits(type, format("::atomic{}(({}*){}, {})", name, c_type({Type::UInt, type.bits}),
                                  values_.pointer(args_[0]), bits(1)));
  }

  std::string ordered(const std::string& atomic) const {
    const auto order = static_cast<MemoryOrder>(constant(args_[2]));
    if (order == MemoryOrder::Relaxed) return atomic;
    return format("[&] {{ {}const auto tw_old = {}; {}return tw_old; }}()",
                  order != MemoryOrder::Acquire ? "::__threadfence(); " : "", atomic,
                  order != MemoryOrder::Release ? "::__threadfence(); " : "");
  }

  std::string atomic_vector() {
    const Type type = args_[0]->buffer->type;
    const int64_t words = constant(args_[2]) * type.bits / 32;
    std::vector<std::string> inputs{format("\"l\"({})", values_.pointer(args_[0]))};
    for (int i = 0; i < words; ++i)
      inputs.push_back(format("\"r\"({})", values_.get_bits(args_[1], 32, i)));
    const char* element = type == f32 ? "f32" : (type == f16 ? "f16x2" : "bf16x2");
    const std::string operands = placeholders(1, words);
    return ptx(format("red.global.add{}{}.{} [%0], {};", type == f32 ? "" : ".noftz",
                      words > 1 ? format(".v{}", words) : "", element,
                      words > 1 ? "{" + operands + "}" : operands),
               inputs);
  }

  std::string move() {
    const int bytes = static_cast<int>(constant(args_[2]));
    const int unit = std::min(8 * bytes, 32);
    const std::string type = bytes <= 4 ? format("u{}", unit) : format("uint{}", bytes / 4);
    const bool loads = args_[1]->buffer->in_memory();
    std::string pointer = values_.pointer(args_[loads ? 1 : 0]);
    if (bytes > 4 && args_[0]->buffer->scope == Scope::Global)
      pointer = format("{}({})", prelude_.use("opaque"), pointer);
    const std::string memory = format("*({}{}*){}", loads ? "const " : "", type, pointer);
    if (bytes <= 4)
      return loads ? values_.set_bits(args_[0], unit, 0, memory)
                   : format("{} = {}", memory, values_.get_bits(args_[1], unit, 0));
    const std::string held = loads ? values_.fresh("words") : "";
    std::vector<std::string> parts;
    for (int i = 0; i < bytes / 4; ++i) {
      parts.push_back(loads ? values_.set_bits(args_[0], 32, i, format("{}.{}", held, "xyzw"[i]))
                            : values_.get_bits(args_[1], 32, i));
    }
    return loads ? format("const {} {} = {}; {}", type, held, memory, joined(parts))
                 : format("{} = {}{{{}}}", memory, type, joined(parts));
  }

  std::string copy_async() {
    const int64_t bytes = constant(args_[2]);
    std::vector<std::string> inputs{word(0), format("\"l\"({})", values_.pointer(args_[1]))};
    if (!is_const(args_[3], 1))
      inputs.push_back(format("\"r\"({})", values_(select(args_[3], bytes, 0))));
    return ptx(format("cp.async.{}.shared.global.L2::128B [%0], [%1], {}{};",
                      bytes == 16 ? "cg" : "ca", bytes, inputs.size() > 2 ? ", %2" : ""),
               inputs);
  }

  std::string tma() {
    const bool stores = call_.intrinsic == Intrinsic::TmaStore;
    const bool casts = call_.intrinsic == Intrinsic::TmaMulticast;
    const size_t first = stores ? 2 : (casts ? 4 : 3);
    std::vector<std::string> inputs{map()};
    for (size_t i = 1; i < args_.size(); ++i)
      inputs.push_back(casts && i == 3 ? format("\"h\"(u16({}))", values_(args_[i])) : word(i));
    const std::string box = format("[%0, {{{}}}]", placeholders(first, args_.size() - first));
    std::string form = stores ? "global.shared::cta.bulk_group"
                              : "shared::cluster.global.mbarrier::complete_tx::bytes";
    std::string operands = stores ? box + ", [%1]" : "[%1], " + box + ", [%2]";
    if (casts) {
      form += ".multicast::cluster";
      operands += ", %3";
    }
    if (call_.eviction != Eviction::Normal) {
      // What `createpolicy.fractional` gives for all of the data.
      const uint64_t policy = call_.eviction == Eviction::First ? 0x12F0ULL << 48 : 0x14F0ULL << 48;
      form += ".L2::cache_hint";
      operands += format(", %{}", inputs.size());
      inputs.push_back(format("\"l\"({:#x}ull)", policy));
    }
    return ptx(format("cp.async.bulk.tensor.{}d.{} {};", args_.size() - first, form, operands),
               inputs);
  }

  /// A wait must see what other blocks have stored, if any do.
  std::string scoped(const std::string& name) const {
    return values_.shares_memory_in_cluster() ? name + "_in_cluster" : name;
  }

  std::string remote() {
    return format("*{}({}, {})", prelude_.use("remote"), values_.pointer(args_[0]),
                  values_(args_[1]));
  }

  std::string remote_word(size_t i) {
    return format("\"r\"({}({}, {}))", prelude_.use("remote_address"), values_(args_[i]),
                  values_(args_[1]));
  }

  std::string send() {
    const int width = args_[2].type().total_bits();
    return ptx(
        format("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{} [%0], %1, [%2];",
               width),
        {remote_word(0), format("\"{}\"({})", width == 64 ? 'l' : 'r', bits(2)), remote_word(3)});
  }

  /// Narrow floats go as CUDA's own types.
  std::string foreign() {
    std::vector<std::string> operands;
    for (const Expr& arg : args_) {
      const bool is_pointer = arg->op == Op::Address;
      const Type type = is_pointer ? arg->buffer->type : arg.type();
      const std::string theirs = prelude_.foreign_type(type);
      if (is_pointer) {
        operands.push_back(
            format("({}*){}", theirs.empty() ? c_type(type) : theirs, values_.byte_pointer(arg)));
      } else {
        operands.push_back(theirs.empty() ? values_(arg) : bit_cast(theirs, values_(arg)));
      }
    }
    std::string text = format("::{}({})", call_.text, joined(operands));
    if (!call_.result.defined()) return text;
    const Type type = call_.result.type();
    const std::string theirs = prelude_.foreign_type(type);
    if (theirs.empty()) return format("({})({})", c_type(type), text);
    return bit_cast(c_type(type), format("{}({})", theirs, text));
  }

  std::string bit_cast(std::string_view type, const std::string& value) {
    return format("{}<{}>({})", prelude_.use("bit_cast"), type, value);
  }

  std::string matrix_move() {
    const bool loads = call_.intrinsic == Intrinsic::LoadMatrix;
    const int64_t count = constant(args_[2]);
    std::vector<std::string> registers;
    for (int i = 0; i < count; ++i)
      registers.push_back(
          format("\"{}r\"({})", loads ? "=" : "", values_.get_bits(args_[0], 32, i)));
    const std::string form =
        format("sync.aligned.m8n8.x{}{}.shared.b16", count, is_const(args_[3], 1) ? ".trans" : "");
    if (loads)
      return ptx(format("ldmatrix.{} {{{}}}, [%{}];", form, placeholders(0, count), count),
                 {word(1)}, registers);
    registers.push_back(word(1));
    return ptx(format("stmatrix.{} [%{}], {{{}}};", form, count, placeholders(0, count)),
               registers);
  }

  std::string mma() {
    const std::string name = prelude_.mma(call_.matrix, values_.is_float_array(args_[0]));
    return format(
        "{}({})", name,
        joined({values_.pointer(args_[0]), values_.pointer(args_[1]), values_.pointer(args_[2])}));
  }

  std::string wgmma() {
    const bool a_in_registers = args_[1]->op == Op::Address;
    const std::string name =
        prelude_.wgmma(call_.matrix, values_.is_float_array(args_[0]), a_in_registers);
    return format("{}({})", name,
                  joined({values_.pointer(args_[0]),
                          a_in_registers ? values_.pointer(args_[1]) : values_(args_[1]),
                          values_(args_[2]), values_(args_[3])}));
  }

  const Call& call_;
  const std::vector<Expr>& args_;
  Values& values_;
  Prelude& prelude_;

  const std::vector<std::string>& maps_;
};

}  // namespace

std::string print_call(const Call& call, Values& values, Prelude& prelude,
                       const std::vector<std::string>& maps) {
  return CallPrinter(call, values, prelude, maps).print();
}

}  // namespace tilewright
