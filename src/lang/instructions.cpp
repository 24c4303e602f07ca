// The instructions that experts write one by one, and calls of foreign functions.
#include <algorithm>

#include "expr/facts.h"
#include "lang/builder.h"
#include "lang/rules.h"
#include "support/check.h"
#include "tilewright/math.h"

namespace tilewright {
namespace {

Expr element_in(Scope scope, const Expr& element, const Loc& loc) {
  if (!is_access(element))
    throw CompileError(loc, format("expected an element of a buffer, not `{}`", element.str()));
  if (element->buffer->scope == scope) return address_of(element);
  throw CompileError(loc, format("`{}` must be a {} buffer here, but is {}", element->buffer->name,
                                 scope_name(scope), scope_name(element->buffer->scope)));
}

Expr counted(std::string_view what, const Expr& value, int64_t least, int64_t most,
             const Loc& loc) {
  const std::optional<int64_t> count = value.as_int();
  if (count >= least && count <= most) return *count;
  throw CompileError(
      loc, format("{} is a constant from {} to {}, not `{}`", what, least, most, value.str()));
}

/// The same place in a view of 32-bit words, of which `count` must follow.
Expr run_of_words(const Expr& element, int64_t count, const Loc& loc) {
  const Buffer local = element_in(Scope::Local, element, loc)->buffer;
  const int bits = local->type.total_bits();
  const Expr first = simplify(flatten(indices(element), local->shape) * bits / 32);
  if (local->bytes() % 4 != 0 || first.as_int().value_or(0) + count > local->bytes() / 4) {
    throw CompileError(
        loc, format("`{}` does not have the {} registers that this instruction takes", local->name,
                    count));
  }
  return make_address(make_view(local, local->name, u32, {local->bytes() / 4}, loc), {first});
}

/// A name as C++ spells it, with any scopes and template arguments.
bool is_function_name(std::string_view name) {
  const auto is_allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_:<>, -*").find(static_cast<char>(c)) != std::string_view::npos;
  };
  return !name.empty() && std::ranges::all_of(name, is_allowed);
}

}  // namespace

Expr Builder::mbarrier(const Expr& element, const Loc& loc) const {
  if (!is_access(element) || element->buffer->ordering != Ordering::Protocol) {
    throw CompileError(loc, format("`{}` is not an mbarrier", element.str()))
        .hint("allocate it as a barrier, with its count of arrivals");
  }
  check_visible(element, loc);
  return address_of(element);
}

Expr Builder::instruct(Intrinsic intrinsic, std::vector<Expr> operands, const Loc& loc) {
  using enum Intrinsic;
  const IntrinsicInfo& about = info(intrinsic);
  Launch& k = kernel(format("`{}`", about.name), loc);
  TILE_CHECK(intrinsic == GemmWait ? operands.size() == 1
                                   : operands.size() == about.operands.size());
  const auto as_integers = [&](size_t from) {
    for (Expr& operand : std::span(operands).subspan(from))
      operand = cast(i32, as_index("this operand", operand, loc));
  };
  if (about.operand(0) == 'b') {
    operands[0] = mbarrier(operands[0], loc);
    as_integers(1);
  }

  std::optional<Type> result;
  switch (intrinsic) {
    case BarrierWait:
    case BarrierTest:
      operands[1] = operands[1] & 1;
      if (intrinsic == BarrierTest) result = boolean;
      break;
    case BarrierSignal:
      check_collective("a barrier", loc);
      check_named_barrier(operands[0], operands[1], loc);
      as_integers(0);
      break;
    case BarrierAny:
      check_collective("a barrier", loc);
      operands[2] = cast(boolean, operands[2]);
      result = boolean;
      break;
    case Ballot:
    case Match:
      if (intrinsic == Ballot) operands[0] = cast(boolean, operands[0]);
      operands[1] = cast(u32, operands[1]);
      result = u32;
      break;
    case RemoteLoad:
    case RemoteStore: {
      operands[0] = element_in(Scope::Shared, operands[0], loc);
      const Type type = operands[0]->buffer->type;
      if (type.total_bits() < 8)
        throw CompileError(loc, format("another block's {} cannot be accessed", type.name()));
      operands[1] = cast(i32, as_index("a rank", operands[1], loc));
      intrinsic == RemoteLoad ? void(result = type) : void(operands[2] = cast(type, operands[2]));
      break;
    }
    case RemoteSend: {
      operands[0] = element_in(Scope::Shared, operands[0], loc);
      const Type element = operands[0]->buffer->type;
      const Type sent = element.lanes == 1 ? element.with_lanes(operands[2].type().lanes) : element;
      if (sent.total_bits() != 32 && sent.total_bits() != 64)
        throw CompileError(loc,
                           format("a block is sent 32 or 64 bits at a time, not {}", sent.name()));
      operands = {operands[0], cast(i32, as_index("a rank", operands[1], loc)),
                  cast(sent, operands[2]), mbarrier(operands[3], loc)};
      break;
    }
    case LoadMatrix:
    case StoreMatrix:
      if (const int64_t count = operands[2].as_int().value_or(0);
          count != 1 && count != 2 && count != 4)
        throw CompileError(loc,
                           format("a warp moves 1, 2 or 4 matrices, not {}", operands[2].str()));
      operands = {run_of_words(operands[0], constant(operands[2]), loc),
                  element_in(Scope::Shared, operands[1], loc), operands[2],
                  counted("whether to transpose", operands[3], 0, 1, loc)};
      break;
    case GrowRegisters:
    case ShrinkRegisters:
      if (constant(counted("a register budget", operands[0], 24, 256, loc)) % 8 != 0)
        throw CompileError(
            loc, format("a register budget is a multiple of 8, not {}", operands[0].str()));
      break;
    case GemmWait:
    case CopyWait:
    case TmaWait:
    case TmaWaitRead:
      operands[0] = counted("the number of groups that may stay pending", operands[0], 0,
                            intrinsic == GemmWait ? 7 : 63, loc);
      break;
    case ClusterArrive:
    case ClusterWait: check_collective("a barrier", loc); break;
    case AwaitPrevious: k.dependent = true; break;
    default: break;
  }
  if (result) return emit_call(intrinsic, std::move(operands), *result, loc);
  emit(make_call(intrinsic, std::move(operands), loc));
  return {};
}

void Builder::set_register_budget(int registers, const Loc& loc) {
  constexpr int kRegisterFile = 65536;
  const Launch& k = kernel("a register budget", loc);
  const bool grows = registers > kRegisterFile / (k.threads * std::max(k.min_blocks, 1)) / 8 * 8;
  instruct(grows ? Intrinsic::GrowRegisters : Intrinsic::ShrinkRegisters, {registers}, loc);
}

void Builder::copy_async(const Expr& to, const Expr& from, int64_t count, const Expr& condition,
                         const Loc& loc) {
  const Expr target = element_in(Scope::Shared, to, loc);
  const Expr source = element_in(Scope::Global, from, loc);
  const int64_t bytes = count * source->buffer->type.total_bits() / 8;
  if (bytes != 4 && bytes != 8 && bytes != 16)
    throw CompileError(loc, format("an asynchronous copy moves 4, 8 or 16 bytes, not {}", bytes));
  Expr reads = cast(boolean, condition);
  for (int d = 0; d < source->buffer->rank(); ++d)
    reads = reads && source->args[d] >= 0 && source->args[d] < source->buffer->shape[d];
  emit(make_call(Intrinsic::CopyAsync, {target, source, bytes, reads}, loc));
}

void Builder::mma(const Expr& c, const Expr& a, const Expr& b, Type a_type, Type b_type,
                  const Loc& loc) {
  const Expr sum = element_in(Scope::Local, c, loc);
  const Type total = sum->buffer->type;
  const auto is_fp8 = [](Type t) { return t == e4m3 || t == e5m2; };
  const auto is_byte = [](Type t) { return t == i8 || t == u8; };
  const bool is_nibbles = a_type.is_integer() && a_type.bits == 4 && a_type == b_type;
  const bool exists =
      total == i32
          ? is_nibbles || (is_byte(a_type) && is_byte(b_type))
          : (a_type == f16 && b_type == f16 && total == f16) ||
                (total == f32 &&
                 ((is_fp8(a_type) && is_fp8(b_type)) ||
                  (a_type == b_type && (a_type == f16 || a_type == bf16 || a_type == tf32))));
  if (!exists) {
    throw CompileError(loc, format("the tensor cores do not sum products of {} and {} in {}",
                                   a_type.name(), b_type.name(), total.name()));
  }
  run_of_words(c, total.bits / 8, loc);
  const auto issue = [&](const Expr& left, const Expr& right, Type x, Type y) {
    emit({Call{Intrinsic::Mma, {sum, left, right}, {}, {}, {x, y, total}}, loc});
  };
  const Expr left = run_of_words(a, 4, loc);
  const Expr right = run_of_words(b, 2, loc);
  if (!is_nibbles) return issue(left, right, a_type, b_type);

  // Newer GPUs have no 4-bit products, so the low and the high halves go as bytes, in turn.
  const auto widened = [&](const Expr& first, int64_t words, int shift) {
    const Buffer bytes = scratch("bytes", u32, Scope::Local, {words}, loc);
    for (int64_t i = 0; i < words; ++i) {
      const Expr half = make_load(first->buffer, {first->args[0] + i}) >> shift & 0x0F0F0F0F;
      store(make_load(bytes, {i}), a_type == i4 ? half | (half & 0x08080808) * 0x1E : half, loc);
    }
    return make_address(bytes, {0});
  };
  for (const int shift : {0, 4}) {
    const Expr left_bytes = widened(left, 4, shift);
    issue(left_bytes, widened(right, 2, shift), i8, i8);
  }
}

void Builder::pin(const Buffer& registers, const Loc& loc) {
  if (registers->in_memory())
    throw CompileError(loc, format("`{}` is not in registers", registers->name));
  emit(make_call(Intrinsic::PinRegisters, {whole(storage(registers)).corner, 0}, loc));
}

void Builder::add_foreign_source(const std::string& text) {
  if (program_.foreign_source.find(text) == std::string::npos)
    program_.foreign_source += text + "\n";
}

/// CUDA's own functions that the language has too, and that so run on every target.
std::optional<Expr> Builder::call_builtin(std::string_view name, const std::vector<Expr>& args,
                                          const Loc& loc) {
  const auto is = [&](std::string_view wanted, size_t count) {
    return name == wanted && args.size() == count;
  };
  const auto real = [&](size_t i) { return cast(f32, args[i]); };
  if (is("__match_any_sync", 2)) return instruct(Intrinsic::Match, {args[1], args[0]}, loc);
  if (is("__ballot_sync", 2)) return instruct(Intrinsic::Ballot, {args[1], args[0]}, loc);
  if (is("__float2half_rz", 1)) return cast_towards_zero(f16, real(0));
  if (is("__float2bfloat16_rz", 1)) return cast_towards_zero(bf16, real(0));
  if (is("__fmaf_rn", 3) || is("__fmaf_ieee_rn", 3)) return fma(real(0), real(1), real(2));
  if (is("__fdividef", 2)) return real(0) * fast_rcp(real(1));
  if (is("__umulhi", 2)) return multiply_high(args[0], args[1]);
  if (is("__popc", 1)) return popcount(cast(u32, args[0]));
  return std::nullopt;
}

Expr Builder::call_foreign(std::string name, const std::vector<ForeignArgument>& arguments,
                           std::optional<Type> result, const Loc& loc) {
  if (!is_function_name(name))
    throw CompileError(loc, format("`{}` is not the name of a function", name));
  Call call{.intrinsic = Intrinsic::Foreign, .text = std::move(name)};
  for (const auto& [value, read_only] : arguments) {
    if (read_only && call.args.size() < 64) call.read_only |= uint64_t{1} << call.args.size();
    call.args.push_back(value);
  }
  if (const std::optional<Expr> known = call_builtin(call.text, call.args, loc))
    return cast(result.value_or(known->type()), *known);
  if (result) call.result = make_var("", *result);
  emit({call, loc});
  return result ? define(call.result) : Expr();
}

}  // namespace tilewright
