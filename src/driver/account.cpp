#include "driver/account.h"

#include <fmt/format.h>

#include "cuda/nvrtc.h"
#include "cuda/printer.h"
#include "driver/rehearsal.h"
#include "expr/tabulate.h"
#include "expr/text.h"
#include "support/check.h"
#include "support/files.h"
#include "support/integers.h"

namespace tilewright {
namespace {

/// Lines with nothing to tell are shown between two that have, unless there are more than this.
constexpr int kMostIdleLines = 8;

void add_once(std::vector<std::string>& all, std::string one) {
  if (std::ranges::find(all, one) == all.end()) all.push_back(std::move(one));
}

std::string type_of(const Buffer& buffer) {
  return format("{} {}", buffer->type.name(), to_text(buffer->shape));
}

/// The lines of one launch, by file in order of first mention.
class Listing {
 public:
  Account::Line& at(const Loc& loc) {
    auto file = std::ranges::find(files_, loc.file, &File::first);
    if (file == files_.end()) file = files_.insert(file, {loc.file, {}});
    return file->second.try_emplace(loc.line, Account::Line{loc}).first->second;
  }

  bool has(const Loc& loc) const {
    const auto file = std::ranges::find(files_, loc.file, &File::first);
    return file != files_.end() && file->second.contains(loc.line);
  }

  std::vector<Account::Line> with_source() && {
    std::vector<Account::Line> all;
    for (auto& [name, lines] : files_) {
      const std::vector<std::string> source = split_lines(read_file(name).value_or(""));
      const size_t first = all.size();
      for (auto& [number, line] : lines) {
        const bool is_near = all.size() > first && number - all.back().loc.line <= kMostIdleLines;
        while (is_near && all.back().loc.line + 1 < number)
          all.push_back({{line.loc.file, all.back().loc.line + 1}});
        if (number > 0) all.push_back(std::move(line));
      }
      size_t indent = SIZE_MAX;
      for (Account::Line& line : std::span(all).subspan(first)) {
        if (line.loc.line <= std::ssize(source)) line.source = source[line.loc.line - 1];
        indent = std::min(indent, line.source.find_first_not_of(" \t"));
      }
      for (Account::Line& line : std::span(all).subspan(first)) line.source.erase(0, indent);
    }
    return all;
  }

 private:
  using File = std::pair<std::string, std::map<int, Account::Line>>;

  static std::vector<std::string> split_lines(std::string_view text) {
    std::vector<std::string> lines(1);
    for (const char c : text) {
      if (c != '\r') c == '\n' ? void(lines.emplace_back()) : lines.back().push_back(c);
    }
    return lines;
  }

  std::vector<File> files_;
};

/// Empty for one that says nothing about speed.
std::string describe(const Call& call) {
  using enum Intrinsic;
  const MatrixForm& form = call.matrix;
  switch (call.intrinsic) {
    case Wgmma: return format("wgmma m64n{}k{} {}", form.n, 256 / form.a.bits, form.a.name());
    case Mma: return format("mma.sync m16n8k{} {}", 256 / form.a.bits, form.a.name());
    case CopyAsync: return format("{}-byte cp.async", constant(call.args[2]));
    case AtomicAddVector: return format("atomic add of {} at once", constant(call.args[2]));
    case AtomicAdd:
    case AtomicMax:
    case AtomicOr:
    case AtomicSwap:
    case AtomicMin: return "scalar atomic";
    case ShuffleIndex:
    case ShuffleXor:
    case ShuffleUp:
    case ShuffleDown: return "shuffle";
    case WarpReduce: return "redux";
    default: return "";
  }
}

void list_instructions(const Block& body, Listing& listing) {
  walk(body, [&](const Stmt& stmt) {
    std::vector<std::string>& all = listing.at(stmt.loc()).instructions;
    const auto* call = stmt.as<Call>();
    if (call != nullptr && !describe(*call).empty()) add_once(all, describe(*call));
    for_each_own_access(stmt, [&](const Access& access) {
      int64_t bytes = access.element->op == Op::Load ? access.element.type().bytes() : 0;
      if (stmt.as<Store>() != nullptr && access.writes)
        bytes = stmt.as<Store>()->value.type().bytes();
      if (is_call(stmt, Intrinsic::Move) && bytes == 0) bytes = constant(call->args[2]);
      if (bytes == 0 || !access.buffer()->in_memory()) return;
      add_once(all, format("{}-byte {} {}", bytes, scope_name(access.buffer()->scope),
                           access.writes ? "stores" : "loads"));
    });
  });
}

/// The instructions say these more exactly.
bool is_shown_by_instructions(Form form) {
  return form == Form::Mma || form == Form::WgmmaFromShared || form == Form::AsyncCopy ||
         form == Form::VectorAccess || form == Form::VectorAtomic;
}

Account::Shared describe(const Placement& placement) {
  const Buffer& buffer = placement.buffer;
  std::vector<std::string> details;
  if (buffer->versions > 1) details.push_back(format("{} stages", buffer->versions));
  if (buffer->panels.width_bytes != 0)
    details.push_back(format("{}-byte swizzle", buffer->panels.width_bytes));
  return {buffer->name, type_of(buffer), placement.offset_bytes, buffer->bytes(),
          format("{}", fmt::join(details, ", "))};
}

Account::Fragment describe(const Buffer& fragment, const Layout& layout) {
  const int64_t columns = fragment->extents().back();
  Account::Fragment out{fragment->name, type_of(fragment),
                        format("{} in each of {} threads", layout.slots(), layout.thread_count()),
                        fragment->elements() / columns, columns};
  if (layout.replicas() > 1)
    out.summary += format("; {} threads hold each element", layout.replicas());
  if (layout.is_padded()) out.summary += "; some slots are padding";
  out.holders.resize(fragment->elements());

  const Expr slot = make_var("slot");
  for (int thread = static_cast<int>(layout.thread_count()); thread-- > 0;) {
    const std::vector<Expr> at = layout.coordinates(thread, slot);
    const Expr element = select(layout.is_real(at), flatten(at, to_exprs(layout.shape)), -1);
    const Table elements = tabulate(element, {{slot, layout.slots()}}).value_or(Table{});
    for (int i = 0; i < std::ssize(elements); ++i) {
      if (elements[i] >= 0) out.holders[elements[i]] = {thread, i};
    }
  }
  return out;
}

/// As the CUDA Programming Guide's "Technical Specifications per Compute Capability" have it.
std::string describe_occupancy(const Launch& kernel, int registers, Gpu gpu) {
  const int64_t warps = pieces(kernel.threads, kWarpSize);
  const int most_warps = gpu.shared_bytes() > 128 << 10 ? 64 : 48;
  const std::pair<int64_t, std::string_view> limits[] = {
      {most_warps / warps, "threads"},
      {(gpu.shared_bytes() + 1024) / (round_up(kernel.shared_bytes, 128) + 1024), "shared memory"},
      {kRegisterFile / 4 / kWarpSize / round_up(std::max(registers, 1), 8) * 4 / warps,
       "registers"},
      {most_warps == 64 ? 32 : (gpu.sm == 86 ? 16 : 24), "the number of blocks"}};
  const auto [blocks, cause] = std::ranges::min(limits, {}, [](const auto& l) { return l.first; });
  return format("{} block{} on a multiprocessor, {} of {} warps; limited by {}", blocks,
                blocks == 1 ? "" : "s", blocks * warps, most_warps, cause);
}

std::string describe_registers(const Launch& kernel, int registers) {
  std::string text = registers == 0 ? "unknown without NVRTC" : format("{} a thread", registers);
  walk(kernel.body, [&](const Stmt& stmt) {
    const bool grows = is_call(stmt, Intrinsic::GrowRegisters);
    if (grows || is_call(stmt, Intrinsic::ShrinkRegisters)) {
      text += format("; then {} in the {}", constant(stmt.as<Call>()->args[0]),
                     grows ? "consumers" : "producer");
    }
  });
  return text;
}

/// Empty if there is no NVRTC.
std::string ptxas_log(const Program& lowered, const Toolchain& toolchain,
                      std::span<const std::string> library_folders) {
  std::string nvrtc;
  try {
    nvrtc = cuda::find_nvrtc(library_folders);
  } catch (const CompileError&) {
    return "";
  }
  const Target target{Target::Cuda, toolchain.target.gpu};
  return cuda::build_cubin(print_cuda(lowered, target.gpu), target.architecture(), nvrtc,
                           toolchain.cache)
      .log;
}

std::string describe_method(const Rehearsal& rehearsal, bool made_up) {
  std::string text =
      "Bank conflicts and global efficiency were counted by the simulator in one block";
  text += made_up ? ", on tensors of zeros" : ", on the arguments given";
  for (const auto& [var, value] : rehearsal.guesses())
    text += format(", {} = {}", var->name, value.str());
  return text + ".";
}

void add_traffic(const sim::Survey::Launch& counted, Listing& listing) {
  const auto ratio = [](int64_t a, int64_t b) {
    return b == 0 ? 0 : static_cast<double>(a) / static_cast<double>(b);
  };
  for (const auto& [place, traffic] : counted.lines) {
    Account::Line& line = listing.at(Loc::in(place.first, place.second));
    line.conflicts = ratio(traffic.passes, traffic.least_passes);
    line.efficiency = ratio(traffic.used_bytes, traffic.moved_bytes);
  }
}

}  // namespace

Account give_account(const Program& program, std::span<const Argument> arguments,
                     const Toolchain& toolchain, std::span<const std::string> library_folders) {
  const Gpu gpu = toolchain.target.gpu;
  Rehearsal rehearsal(program, arguments);
  LowerOptions options = rehearsal.lower_options(gpu);
  std::map<std::string, std::vector<Account::Fragment>> fragments;
  options.observe_layouts = [&](const Launch& kernel, const FragmentLayouts& layouts) {
    auto& all = fragments[kernel.name] = {};
    for (const Buffer& buffer : storages(kernel.body)) {
      if (buffer->ordering == Ordering::Implicit && layouts.contains(buffer))
        all.push_back(describe(buffer, layouts.at(buffer)));
    }
  };
  const Program lowered = lower_for_gpu(program, options);
  const std::string log = ptxas_log(lowered, toolchain, library_folders);
  sim::Survey survey;
  rehearsal.run(lowered, gpu, &survey);

  Account account{format("{} for {}", program.name, Target{Target::Cuda, gpu}.architecture()),
                  describe_method(rehearsal, arguments.empty())};
  for (size_t i = 0; i < lowered.kernels.size(); ++i) {
    const Launch& kernel = lowered.kernels[i];
    const auto [registers, slow_forms] = cuda::read_ptxas_log(log, kernel.name);
    const sim::Survey::Launch& counted = survey.launches[i];

    Listing listing;
    listing.at(kernel.loc).remarks = slow_forms;
    walk(program.kernels[i].body, [&](const Stmt& stmt) {
      listing.at(stmt.loc());
      for_each_own_access(stmt, [&](const Access& access) {
        if (access.buffer()->scope == Scope::Shared) listing.at(access.buffer()->loc);
      });
    });
    list_instructions(kernel.body, listing);
    for (const auto& [loc, form] : lowered.choices) {
      if (listing.has(loc) && !is_shown_by_instructions(form))
        add_once(listing.at(loc).instructions, std::string(describe(form)));
    }
    for (const auto& [loc, message] : lowered.remarks) {
      if (listing.has(loc)) listing.at(loc).remarks.push_back(message);
    }
    add_traffic(counted, listing);

    Account::Launch& launch = account.launches.emplace_back(
        Account::Launch{kernel.name, {}, std::move(listing).with_source(), kernel.shared_bytes});
    const int asked_for = program.kernels[i].threads;
    launch.facts = {
        {"blocks", format("{}", counted.blocks)},
        {"threads", kernel.threads == asked_for
                        ? format("{}", asked_for)
                        : format("{}, where the program asks for {}", kernel.threads, asked_for)},
        {"registers", describe_registers(kernel, registers)},
        {"shared memory", format("{} of {} bytes", kernel.shared_bytes, gpu.shared_bytes())},
        {"occupancy", describe_occupancy(kernel, registers, gpu)}};
    if (!counted.cut_short.empty())
      launch.facts.emplace_back("counts cut short", counted.cut_short);
    for (const Placement& placement : kernel.shared) launch.shared.push_back(describe(placement));
    std::ranges::stable_sort(launch.shared, {}, &Account::Shared::offset_bytes);
    launch.fragments = std::move(fragments[kernel.name]);
  }
  return account;
}

}  // namespace tilewright
