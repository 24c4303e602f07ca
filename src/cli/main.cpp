#include <CLI/CLI.hpp>

#include "cli/commands.h"
#include "tilewright/error.h"

namespace {

using namespace tilewright;

constexpr int kCannotRun = 2;

CLI::App* declare(CLI::App& app, cli::Bench& given) {
  CLI::App* command = app.add_subcommand("bench", "Check and time the cases of test lists");
  command->add_option("LIST", given.selection.lists,
                      "OperatorX's JSON; or `builtin`, or `builtin:OPERATOR`");
  command
      ->add_option("-o,--out", given.out, "For the journal and results.json; a run there resumes")
      ->type_name("DIR");
  command->add_option("--target", given.settings.target,
                      "cuda or cpu, perhaps as cpu:avx2; by default cuda if there is a GPU");
  command->add_option("--device", given.settings.device, "Which GPU")->check(CLI::Range(0, 63));
  command->add_option("--filter", given.selection.filter, "Such as 'dtype_a == fp8 and m <= 128'")
      ->type_name("EXPR");
  command->add_option("--shard", given.shard, "Run the I-th of N parts")->type_name("I/N");
  command->add_flag("--plan", given.only_plans, "Show counts, reasons and memory, and run nothing");
  command->add_option("--max-memory", given.max_memory, "Skip the cases that need more")
      ->type_name("SIZE");
  command->add_flag("--validate", given.selection.validates,
                    "Also check the quantiser exhaustively, and tensors beyond 2^32 elements");
  command->add_option("--protocol", given.settings.protocol, "How to time")
      ->check(CLI::IsMember({"october", "graph"}))
      ->capture_default_str();
  command->add_option("--samples", given.settings.samples, "Elements of each result to check")
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  command->add_option("--timeout", given.settings.timeout_seconds, "Seconds that a case may take")
      ->check(CLI::Range(0.1, 1e6))
      ->capture_default_str();
  command->add_flag_callback(
      "--no-peer", [&] { given.settings.times_peer = false; }, "Do not time cuBLASLt");
  command->add_flag("--allow-busy", given.settings.allows_busy,
                    "Measure on a GPU that other processes use");
  return command;
}

void declare(CLI::App& app, cli::Report& given) {
  CLI::App* command = app.add_subcommand("report", "Merge shards, and compare runs with the first");
  command->add_option("DIR", given.paths, "The folders of runs, or result files")->required();
  command->add_option("--format", given.style, "By default, as --out ends; or a table")
      ->check(CLI::IsMember({"table", "csv", "html"}));
  command->add_option("-o,--out", given.out, "In place of standard output")->type_name("FILE");
  command->add_flag("--merge", given.merges_all,
                    "Also merge runs that have cases in common, keeping the newest rows");
}

CLI::App* declare(CLI::App& app, cli::Export& given) {
  CLI::App* command =
      app.add_subcommand("export", "Write an operator as C, as cubins or as WebAssembly");
  command->add_option("OPERATOR", given.operator_name, "Such as linear")->required();
  command
      ->add_option("ARGS", given.arguments,
                   R"(As in a case, with m for the rows: '{"x": "bf16[m,4096]", "eps": 1e-6}')")
      ->required();
  command->add_option("-o,--out", given.out, "For the files")->type_name("DIR")->required();
  command->add_option("--target", given.options.target,
                      "Such as cpu:avx2, cpu:wasm or cuda:sm_90a; by default this machine");
  command->add_option("--name", given.options.name,
                      "Of the files and the functions; by default the operator's");
  command->add_option("--max-rows", given.options.most_rows, "The largest m that a call may give")
      ->check(CLI::Range(1, 1 << 17))
      ->capture_default_str();
  command
      ->add_option("--processors", given.options.processors,
                   "The CPU's threads or the GPU's SMs to plan for; by default this machine's")
      ->check(CLI::Range(1, 1024));
  return command;
}

}  // namespace

int main(int count, char** words) {
  cli::Cache cache;
  cli::Bench bench;
  cli::Report report;
  cli::Export exported;
  CLI::App app("Checks this machine, and times and exports Tilewright's operators", "tilewright");
  try {
    app.set_version_flag("--version", TILEWRIGHT_VERSION);
    app.require_subcommand(1);
    const CLI::App* informs =
        app.add_subcommand("info", "Say what was found, and how to mend what is missing");
    CLI::App* caches =
        app.add_subcommand("cache", "Say where compiled kernels are kept, and their size");
    caches->add_flag("--clear", cache.clears, "Remove them");
    const CLI::App* benches = declare(app, bench);
    declare(app, report);
    const CLI::App* exports = declare(app, exported);
    app.parse(count, words);
    if (informs->parsed()) return cli::Info::run();
    if (caches->parsed()) return cache.run();
    if (exports->parsed()) return exported.run();
    return benches->parsed() ? bench.run() : report.run();
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kCannotRun;
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
  }
  return kCannotRun;
}
