#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cstdio>
#include <new>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_replace.h"
#include "server/cli/command.h"
#include "server/support/log.h"

namespace fp8serve {
namespace {

constexpr char kUsageMark[] = "fp8serve/usage";
constexpr int kFailureExitCode = 1;
constexpr int kUsageExitCode = 2;

void AddFlag(const Flag& flag, CLI::App& app) {
  const auto parse = [flag](const std::string& value) {
    const absl::Status status = flag.parse(value);
    if (!status.ok()) throw CLI::ValidationError(flag.name, std::string(status.message()));
  };
  const auto parse_switch = [parse](int64_t count) { parse(count > 0 ? "1" : "0"); };
  const auto parse_each = [parse](const CLI::results_t& values) {
    for (const std::string& value : values) parse(value);
    return true;
  };

  const bool is_positional = !flag.name.starts_with('-');
  CLI::Option* option = nullptr;
  if (flag.value_name.empty()) {
    option = app.add_flag_function(flag.name, parse_switch, flag.help);
  } else {
    option = app.add_option(flag.name, parse_each, flag.help)->default_str(flag.default_text);
    if (!is_positional) option->type_name(flag.value_name);
  }
  if (flag.repeatable) {
    // A flag takes one value each time, so that it does not swallow the arguments after it.
    option->expected(1, CLI::detail::expected_max_vector_size)
        ->allow_extra_args(is_positional || flag.takes_several);
  }
  option->required(flag.required)->group(flag.group);
  if (flag.from_environment && !is_positional) {
    option->envname("FP8SERVE_" +
                    absl::AsciiStrToUpper(absl::StrReplaceAll(flag.name.substr(2), {{"-", "_"}})));
  }
}

absl::Status RunToEnd(Command& command) {
  try {
    absl::Status status = command.Run();
    if (status.ok() && (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)) {
      return absl::DataLossError("cannot write to stdout");
    }
    return status;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  }
}

}  // namespace

absl::Status UsageError(const std::string& message) {
  absl::Status status = absl::InvalidArgumentError(message);
  status.SetPayload(kUsageMark, absl::Cord());
  return status;
}

int RunCommandLine(std::span<const CommandEntry> commands, const char* version, int argc,
                   const char* const* argv) {
  CLI::App app("Runs transformer layers in FP8, as a gRPC service.", "fp8serve");
  app.set_version_flag("--version", std::string("fp8serve ") + version);
  app.require_subcommand(0, 1);
  std::vector<std::unique_ptr<Command>> made;
  Command* chosen = nullptr;
  for (const CommandEntry& entry : commands) {
    Command* command = made.emplace_back(entry.make()).get();
    CLI::App* parser = app.add_subcommand(entry.name, entry.summary);
    parser->callback([&chosen, command] { chosen = command; });
    Flags flags;
    command->Declare(flags);
    for (const Flag& flag : flags.all()) AddFlag(flag, *parser);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageExitCode;
  }
  if (chosen == nullptr) {
    std::fputs(app.help().c_str(), stderr);
    return kUsageExitCode;
  }

  const absl::Status status = RunToEnd(*chosen);
  if (status.ok()) return 0;
  LogFailure(std::string(status.message()));
  return status.GetPayload(kUsageMark) ? kUsageExitCode : kFailureExitCode;
}

}  // namespace fp8serve
