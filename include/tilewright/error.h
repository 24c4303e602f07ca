// Source locations, and the errors that carry them.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tilewright {

/// A line of the user's program. As a defaulted argument, `Loc loc = {}` is the caller's line.
struct Loc {
  const char* file;
  int line;
  std::shared_ptr<const Loc> caller;  ///< Where the macro that holds this line was called.

  Loc(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}

  /// A location in a file whose name is not a string literal.
  static Loc in(std::string_view file, int line);
  static Loc unknown() { return {"", 0}; }

  bool known() const { return line > 0; }
  std::string str() const;  ///< `file:line`
};

/// The text is `file:line: error: message`, then the source line, any notes, and a hint.
class Error : public std::exception {
 public:
  Error(const Loc& loc, std::string_view message);
  const char* what() const noexcept override { return text_.c_str(); }
  const Loc& loc() const { return loc_; }

 protected:
  void add_note(const Loc& loc, std::string_view message);
  void add_hint(std::string_view message);

 private:
  Loc loc_;
  std::string text_;
};

/// Lets notes and hints be chained in a `throw` expression without losing the error's type.
template <class Self>
class Annotated : public Error {
 public:
  Annotated(const Loc& loc, std::string_view message) : Error(loc, message) {}
  Self note(const Loc& loc, std::string_view message) && {
    add_note(loc, message);
    return static_cast<Self&&>(*this);
  }
  Self hint(std::string_view message) && {
    add_hint(message);
    return static_cast<Self&&>(*this);
  }
};

/// The program is not valid, or does not fit the target.
struct CompileError : Annotated<CompileError> {
  using Annotated::Annotated;
};

/// The arguments of a call do not match the kernel's signature.
struct ArgumentError : Annotated<ArgumentError> {
  using Annotated::Annotated;
};

/// A fault in a running kernel. The simulator finds many kinds; `cpu`, assertions and deadlocks.
class CheckError : public Annotated<CheckError> {
 public:
  CheckError(const char* kind, const Loc& loc, std::string_view message)
      : Annotated(loc, message), kind_(kind) {}

  /// As `TILEWRIGHT_CHECK` names it: `race`, `bounds`, `deadlock`...
  const char* kind() const { return kind_; }

 private:
  const char* kind_;
};

/// A slower form that the compiler had to choose, and why.
struct Remark {
  Loc loc;
  std::string message;
  std::string str() const;
};

}  // namespace tilewright
