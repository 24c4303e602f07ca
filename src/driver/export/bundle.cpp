#include "driver/export/bundle.h"

#include <algorithm>
#include <filesystem>

#include "cpu/c_compiler.h"
#include "driver/export/text.h"
#include "support/check.h"
#include "support/files.h"

namespace tilewright::exporting {
namespace {

namespace fs = std::filesystem;

/// By this, a later export knows a file that it may replace.
constexpr std::string_view kMark = "// Exported by Tilewright";

[[noreturn]] void fail(std::string_view message) { throw Error(Loc::unknown(), message); }

/// Readers of WebAssembly pass over a section of type 0, which has a name and nothing else here.
std::string wasm_mark() {
  return std::string{0, static_cast<char>(kMark.size() + 1), static_cast<char>(kMark.size())} +
         std::string(kMark);
}

void expect_replaceable(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  if (!fs::exists(status)) return;
  const std::string content = fs::is_regular_file(status) ? read_file(path).value_or("") : "";
  if (content.starts_with(kMark) || content.ends_with(wasm_mark())) return;
  fail(format("{} is not from an earlier export, and is left alone: choose another folder or name",
              path.string()));
}

}  // namespace

void expect_exportable(const Origin& origin) {
  const Toolchain& toolchain = origin.toolchain;
  if (toolchain.fallback) {
    throw CompileError(
        toolchain.fallback->loc,
        format("`{}` cannot be exported: {}", origin.program.name, toolchain.fallback->message));
  }
  if (toolchain.target.kind != Target::Simulator) return;
  throw CompileError(origin.program.loc, "a kernel for the simulator cannot be exported")
      .hint("compile it for `cpu`, `cpu:wasm` or `cuda`");
}

void expect_name(const std::string& name) {
  constexpr size_t kLongest = 100;
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  const auto is_allowed = [&](char c) {
    return is_letter(c) || (c >= '0' && c <= '9') || c == '_';
  };
  if (name.empty() || name.size() > kLongest || !is_letter(name[0]) ||
      !std::ranges::all_of(name, is_allowed) || (name + "_").starts_with("tw_")) {
    fail(
        format("an export cannot be named `{}`: give up to {} letters, digits and underscores, "
               "starting with a letter and not with `tw_`",
               as_comment(name), kLongest));
  }
}

std::vector<std::string> write_bundle(const Bundle& bundle, const std::string& folder) {
  expect_name(bundle.name);
  if (folder.empty() || folder.find('\0') != std::string::npos)
    fail("the folder for an export must have a name, with no null character");
  const Target& target = bundle.target;
  const std::string opening = format("{} for {}, in format {}.\n", kMark, target.str(), kFormat);
  const std::string header = print_header(bundle);
  const auto [kernels, launcher] =
      target.kind == Target::Cuda ? print_for_cuda(bundle) : print_for_cpu(bundle);
  const auto source = [&, &kernels = kernels, &launcher = launcher](std::string_view declarations) {
    return format("{}{}\n{}{}{}{}{}{}", opening, kernels, declarations, shared_source(), launcher,
                  print_programs(bundle), bundle.source, print_entries(bundle));
  };

  std::vector<std::pair<std::string, std::string>> files{
      {".c", source(format("#include \"{}.h\"\n", bundle.name))}, {".h", opening + header}};
  if (target.kind == Target::Host && target.cpu.variant == Cpu::Wasm) {
    const cpu::SharedLibrary module =
        cpu::build_library(source(header), target.cpu, cpu::find_c_compiler(target.cpu).value(),
                           DiskCache::from_environment());
    files.emplace_back(".wasm", module.binary + wasm_mark());
    files.emplace_back(".mjs", opening + print_loader(bundle));
  }

  std::vector<std::string> paths;
  for (const auto& [ending, content] : files)
    expect_replaceable(paths.emplace_back(fs::path(folder) / (bundle.name + ending)));
  for (size_t i = 0; i < files.size(); ++i) {
    if (!write_file_atomically(paths[i], files[i].second))
      fail(format("cannot write {}", paths[i]));
  }
  return paths;
}

}  // namespace tilewright::exporting
