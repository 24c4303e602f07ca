// Expressions and buffers in CUDA C++.
#pragma once

#include <map>
#include <set>

#include "cuda/prelude.h"
#include "ir/names.h"
#include "ir/program.h"

namespace tilewright {

/// Floats narrower than 32 bits, and packed types, are held as their bits.
std::string_view c_type(Type type);
/// Between a value and an unsigned integer that holds its bits.
std::string to_bits(Type type, const std::string& value);
std::string from_bits(Type type, const std::string& bits);

/// Spells the values of one kernel. A local buffer is an array of its own type, unless instructions
/// or views see it in other units: then it is an array of 32-bit words, which needs no type
/// punning.
class Values {
 public:
  Values(const Launch& kernel, Prelude& prelude);

  /// Gives a variable or a buffer a new name, from here on.
  std::string declare(const Expr& var);
  std::string declare(const Buffer& buffer);
  std::string fresh(std::string_view wish) { return names_.fresh(wish); }

  std::string operator()(const Expr& e) { return print(e, 0); }
  /// A statement, without its semicolon.
  std::string store(const Expr& address, Type type, const std::string& value);
  std::string allocation(const Buffer& local);

  /// Of an element in memory or in registers, typed as the element or as the array.
  std::string pointer(const Expr& address);
  /// Of any type, and right to the byte even among words.
  std::string byte_pointer(const Expr& address);
  bool is_float_array(const Expr& address) const;
  bool shares_memory_in_cluster() const { return shares_memory_in_cluster_; }
  /// The `index`th unit of `bits` from an address in registers, as an unsigned integer.
  std::string get_bits(const Expr& address, int bits, int index);
  std::string set_bits(const Expr& address, int bits, int index, const std::string& value);

 private:
  std::string print(const Expr& e, int at_least);
  std::string operation(const Expr& e, int at_least);
  std::string conversion(Type to, const Expr& value);
  std::string load(const Expr& e);
  std::string base(const Buffer& view);
  std::string scaled(const Expr& address, int unit_bits, int plus = 0);
  std::string call(const std::string& function, const std::vector<Expr>& args);
  std::string get(const Buffer& local, int bits, const std::string& index);
  std::string put(const Buffer& local, int bits, const std::string& index,
                  const std::string& value);
  bool in_words(const Buffer& local) const { return in_words_.contains(storage(local)); }

  const Launch& kernel_;
  Prelude& prelude_;
  Names names_;
  std::map<const void*, std::string> current_;
  std::set<Buffer> in_words_;
  std::set<Buffer> exposed_;  ///< Local buffers that foreign code may read as vectors.
  bool shares_memory_in_cluster_;
};

}  // namespace tilewright
