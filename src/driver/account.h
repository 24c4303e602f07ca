// What became of a program: the facts that `explain` shows, as text or as a page.
#pragma once

#include "driver/variant.h"

namespace tilewright {

struct Account {
  struct Line {
    Loc loc;
    std::string source;
    std::vector<std::string> instructions;  ///< And the other choices of lowering.
    std::vector<std::string> remarks;
    /// Passes through the banks for each that is needed, and the share of the sectors' bytes that
    /// is used. 0 if nothing was counted.
    double conflicts = 0, efficiency = 0;
  };

  struct Shared {
    std::string name, type;
    int64_t offset_bytes, bytes;
    std::string detail;  ///< Its stages and swizzle.
  };

  /// Seen as a matrix whose rows are the last dimension.
  struct Fragment {
    struct Holder {
      int thread = -1;  ///< The first, counted among the threads that run the fragment's code.
      int slot = 0;
    };

    std::string name, type;
    std::string summary;
    int64_t rows, columns;
    std::vector<Holder> holders;

    const Holder& at(int64_t row, int64_t column) const { return holders[row * columns + column]; }
  };

  struct Launch {
    std::string name;
    std::vector<std::pair<std::string, std::string>> facts;  ///< Threads, registers, occupancy.
    std::vector<Line> lines;
    int64_t shared_bytes;
    std::vector<Shared> shared;
    std::vector<Fragment> fragments;
  };

  std::string title;
  std::string method;  ///< On what the counts were taken.
  std::vector<Launch> launches;
};

Account give_account(const Program& program, std::span<const Argument> arguments,
                     const Toolchain& toolchain, std::span<const std::string> library_folders);

std::string to_text(const Account& account);
/// A page that loads nothing and runs no script.
std::string to_html(const Account& account);

}  // namespace tilewright
