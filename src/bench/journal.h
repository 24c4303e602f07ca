// The record of a run, which survives being killed at any moment.
#pragma once

#include <map>

#include "bench/json.h"

struct sqlite3;

namespace tilewright::bench {

/// An SQLite file to which rows are only ever added. Each function has committed when it returns,
/// or throws an `Error` and has changed nothing.
class Journal {
 public:
  static constexpr int kVersion = 1;
  static constexpr std::string_view kFileName = "journal.sqlite";

  enum Access : uint8_t { Read, Write };

  /// In a folder. To be written, it is made if need be.
  Journal(const std::string& folder, Access access);

  /// What the last start said of the run. Null if there has been none.
  Json run() const;
  void add_start(const Json& run);

  /// The event of a row is its `status`, unless one is given. A case can be `ok` only once.
  void add(const std::vector<Json>& rows, std::optional<std::string_view> event = {});
  /// The last event of each case, by its id.
  std::map<std::string, std::string> last_events() const;
  /// The last row of each case, with no `samples` in its checks.
  std::vector<Json> last_rows() const;

 private:
  using Columns = std::vector<std::string>;

  /// One statement, with text for each `?`.
  void query(const char* sql, const Columns& parameters = {},
             const std::function<void(const Columns&)>& each_row = {}) const;
  std::string first(const char* sql) const;
  Json parse(const std::string& record) const;
  void transaction(const std::function<void()>& work);
  [[noreturn]] void report() const;

  std::string path_;
  std::shared_ptr<sqlite3> database_;
};

}  // namespace tilewright::bench
