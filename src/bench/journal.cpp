#include "bench/journal.h"

#include <sqlite3.h>

namespace tilewright::bench {
namespace {

constexpr int kApplicationId = 0x54574A4C;  // "TWJL"
constexpr int kBusyMilliseconds = 30'000;

constexpr const char* kSchema[] = {
    "CREATE TABLE starts (seq INTEGER PRIMARY KEY, record TEXT NOT NULL)",
    "CREATE TABLE events (seq INTEGER PRIMARY KEY, case_id TEXT NOT NULL, status TEXT NOT NULL, "
    "record TEXT NOT NULL)",
    "CREATE UNIQUE INDEX finished ON events (case_id) WHERE status = 'ok'",
    "CREATE VIEW latest AS SELECT * FROM events "
    "WHERE seq IN (SELECT max(seq) FROM events GROUP BY case_id)"};

}  // namespace

Journal::Journal(const std::string& folder, Access access)
    // Without the dot, SQLite might take a name for a URI.
    : path_(format("{}{}/{}", folder.starts_with("file:") ? "./" : "", folder, kFileName)) {
  sqlite3* database = nullptr;
  // A reader too may have to roll back what a killed writer left. It makes do if it may not write.
  const int result =
      sqlite3_open_v2(path_.c_str(), &database,
                      SQLITE_OPEN_READWRITE | (access == Write ? SQLITE_OPEN_CREATE : 0), nullptr);
  database_.reset(database, sqlite3_close);
  if (result != SQLITE_OK) report();
  sqlite3_busy_timeout(database, kBusyMilliseconds);
  query("PRAGMA synchronous = EXTRA");

  if (first("SELECT count(*) FROM sqlite_master") == "0") {
    if (access == Read) fail(format("{}: the run has not started", path_));
    transaction([&] {
      for (const char* statement : kSchema) query(statement);
      query(format("PRAGMA application_id = {}", kApplicationId).c_str());
      query(format("PRAGMA user_version = {}", kVersion).c_str());
    });
  }
  if (first("PRAGMA application_id") != std::to_string(kApplicationId))
    fail(format("{}: is not a journal of Tilewright's", path_));
  if (const std::string version = first("PRAGMA user_version"); version != std::to_string(kVersion))
    fail(format("{}: has format {}, and this Tilewright reads {}: upgrade it", path_, version,
                kVersion));
}

void Journal::report() const {
  const int code = sqlite3_errcode(database_.get());
  const bool may_be_full = code == SQLITE_FULL || code == SQLITE_IOERR || code == SQLITE_CANTOPEN;
  fail(format("{}: {}{}", path_, sqlite3_errmsg(database_.get()),
              may_be_full ? "\nhint: if space has run out, make some, and the same command goes on "
                            "from the last finished case"
                          : ""));
}

void Journal::query(const char* sql, const Columns& parameters,
                    const std::function<void(const Columns&)>& each_row) const {
  sqlite3_stmt* statement = nullptr;
  if (sqlite3_prepare_v2(database_.get(), sql, -1, &statement, nullptr) != SQLITE_OK) report();
  const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> owner(statement, sqlite3_finalize);
  for (int i = 0; const std::string& text : parameters)
    sqlite3_bind_text64(statement, ++i, text.data(), text.size(), nullptr, SQLITE_UTF8);
  for (int result = 0; (result = sqlite3_step(statement)) != SQLITE_DONE;) {
    if (result != SQLITE_ROW) report();
    Columns row;
    for (int i = 0; i < sqlite3_column_count(statement); ++i) {
      const auto* text = static_cast<const char*>(sqlite3_column_blob(statement, i));
      row.emplace_back(text, text + sqlite3_column_bytes(statement, i));
    }
    if (each_row) each_row(row);
  }
}

std::string Journal::first(const char* sql) const {
  std::string value;
  query(sql, {}, [&](const Columns& row) { value = row.at(0); });
  return value;
}

Json Journal::parse(const std::string& record) const {
  Json value = Json::parse(record, nullptr, false);
  if (!value.is_object())
    fail(format("{}: is damaged: a record is `{}`", path_, printable(record)));
  return value;
}

void Journal::transaction(const std::function<void()>& work) {
  query("BEGIN IMMEDIATE");
  try {
    work();
    query("COMMIT");
  } catch (const Error&) {
    sqlite3_exec(database_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

Json Journal::run() const {
  const std::string record = first("SELECT record FROM starts ORDER BY seq DESC LIMIT 1");
  return record.empty() ? Json() : parse(record);
}

void Journal::add_start(const Json& run) {
  query("INSERT INTO starts (record) VALUES (?)", {dump(run)});
}

void Journal::add(const std::vector<Json>& rows, std::optional<std::string_view> event) {
  transaction([&] {
    for (const Json& row : rows) {
      query("INSERT INTO events (case_id, status, record) VALUES (?, ?, ?)",
            {text_of(row.at("id")), event ? std::string(*event) : text_of(row.at("status")),
             dump(row)});
    }
  });
}

std::map<std::string, std::string> Journal::last_events() const {
  std::map<std::string, std::string> events;
  query("SELECT case_id, status FROM latest", {},
        [&](const Columns& row) { events[row[0]] = row[1]; });
  return events;
}

std::vector<Json> Journal::last_rows() const {
  std::vector<Json> rows;
  query("SELECT record FROM latest ORDER BY seq", {}, [&](const Columns& columns) {
    Json& row = rows.emplace_back(parse(columns[0]));
    for (const char* when : {"before", "after"}) {
      if (!at(row, format("/checks/{}/results", when)).is_array()) continue;
      for (Json& result : row["checks"][when]["results"]) result.erase("samples");
    }
  });
  return rows;
}

}  // namespace tilewright::bench
