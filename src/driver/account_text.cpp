#include <fmt/format.h>

#include "driver/account.h"
#include "support/check.h"

namespace tilewright {
namespace {

constexpr int64_t kRowsShown = 9, kColumnsShown = 20;

/// Users' text must not steer the terminal.
std::string printable(std::string text) {
  for (char& c : text) c = (c >= 0 && c < ' ' && c != '\n' && c != '\t') || c == 127 ? '?' : c;
  return text;
}

std::string to_text(const Account::Line& line) {
  std::vector<std::string> notes;
  if (!line.instructions.empty()) notes.push_back(format("{}", fmt::join(line.instructions, "; ")));
  if (line.conflicts > 0) {
    notes.push_back(line.conflicts == 1 ? "no bank conflicts"
                                        : format("{:.1f}-way bank conflicts", line.conflicts));
  }
  if (line.efficiency > 0)
    notes.push_back(format("global efficiency {:.0f}%", 100 * line.efficiency));
  for (const std::string& remark : line.remarks) notes.push_back("remark: " + remark);

  std::string text = format("{:5} | {}\n", line.loc.line, line.source);
  const size_t indent = std::min(line.source.find_first_not_of(' '), line.source.size());
  for (const std::string& note : notes) text += format("      | {:{}}  ^ {}\n", "", indent, note);
  return text;
}

std::string to_text(const Account::Fragment& fragment) {
  std::string text = format("\nFragment `{}`, {}: {}. Each element's thread:\n", fragment.name,
                            fragment.type, fragment.summary);
  for (int64_t row = 0; row < std::min(fragment.rows, kRowsShown); ++row) {
    for (int64_t column = 0; column < std::min(fragment.columns, kColumnsShown); ++column)
      text += format(" {:3}", fragment.at(row, column).thread);
    text += fragment.columns > kColumnsShown ? " ...\n" : "\n";
  }
  return fragment.rows > kRowsShown ? text + " ...\n" : text;
}

}  // namespace

std::string to_text(const Account& account) {
  std::string text = format("{}\n{}\n", account.title, account.method);
  for (const Account::Launch& launch : account.launches) {
    text += format("\nLaunch `{}`\n", launch.name);
    for (const auto& [name, value] : launch.facts) text += format("  {:17}{}\n", name, value);
    std::string_view file;
    for (const Account::Line& line : launch.lines) {
      if (file != line.loc.file) text += format("\n{}\n", file = line.loc.file);
      text += to_text(line);
    }
    if (!launch.shared.empty()) text += "\nShared memory\n   offset    bytes\n";
    for (const auto& [name, type, offset, bytes, detail] : launch.shared) {
      text += format("{:9}{:9}  `{}`, {}{}{}\n", offset, bytes, name, type,
                     detail.empty() ? "" : ", ", detail);
    }
    for (const Account::Fragment& fragment : launch.fragments) text += to_text(fragment);
  }
  return printable(std::move(text));
}

}  // namespace tilewright
