// The command's arguments. It exits with 1 on an error, and with 2 on arguments that it cannot parse.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <iostream>
#include <map>

#include "bench/bench.hpp"
#include "cli/run.hpp"
#include "core/text.hpp"
#include "moiety/detail/names.hpp"
#include "moiety/error.hpp"
#include "moiety/inspect.hpp"
#include "moiety/moiety.h"

namespace moiety::cli {
namespace {

template <class Enum>
void add_choice(CLI::App& command, const std::string& flag, std::optional<Enum>& target,
                const std::map<std::string, Enum>& choices, const std::string& help) {
  std::string names;
  for (const auto& [name, value] : choices) names += (names.empty() ? "" : "|") + name;
  const auto choose = [=, &target](const std::string& name) {
    if (!choices.contains(name)) throw CLI::ValidationError(flag, "expected " + names + ", got '" + name + "'");
    target = choices.at(name);
  };
  command.add_option_function<std::string>(flag, choose, help)->type_name(names);
}

// With every value of the enumeration.
template <class Enum>
void add_choice(CLI::App& command, const std::string& flag, std::optional<Enum>& target, const std::string& help) {
  std::map<std::string, Enum> choices;
  for (const std::string_view name : detail::kNames<Enum>) choices.emplace(name, detail::parse_enum<Enum>(flag, name));
  add_choice(command, flag, target, choices, help);
}

// CLI11 would read 010 as eight, and an empty argument as zero.
std::string as_decimal(std::string& text) {
  if (text.empty() || text.find_first_not_of("0123456789") != std::string::npos) {
    return "expected a whole number from 0 up, got '" + text + "'";
  }
  text.erase(0, std::min(text.find_first_not_of('0'), text.size() - 1));
  return "";
}

template <class Number>
CLI::Option* add_number(CLI::App& command, const std::string& flag, Number& target, const std::string& help) {
  return command.add_option(flag, target, help)->type_name("N")->transform(CLI::Validator(as_decimal, ""));
}

CLI::Option* add_path(CLI::App& command, const std::string& flag, std::filesystem::path& target,
                      const std::string& help) {
  return command
      .add_option_function<std::string>(
          flag, [&target](const std::string& path) { target = path; }, help)
      ->type_name("DIR");
}

void add_backend(CLI::App& command, std::string& backend) {
  command.add_option("--backend", backend, "auto, cuda, cuda-sm80, cpu or reference")->type_name("NAME");
}

void add_processor(CLI::App& command, std::optional<Device>& device, int& threads) {
  command
      .add_option_function<std::string>(
          "--device", [&device](const std::string& name) { device = Device::parse(name); },
          "Default: a usable GPU, or else the CPU")
      ->type_name("cpu|cuda|cuda:N");
  add_number(command, "--threads", threads, "On the CPU. Default: as many as the process may use");
}

void add_layout(CLI::App& command, AdapterLayout& layout) {
  add_choice(command, "--adapter-orientation", layout.orientation,
             "Of fused adapters on square matrices. Default: as the files show");
  add_choice(command, "--adapter-columns", layout.columns,
             "The order of B's columns in fused adapters. Default: as the files show");
  add_choice(command, "--adapter-gate-up", layout.gate_up,
             "The order of the rows of gate_up's B, for gpt-oss. Default: as the files show");
  add_choice(command, "--adapter-pair-order", layout.pair_order,
             "Which fused pair of ungated experts is under base_layer. Default: as the files show");
}

struct RunCommand {
  explicit RunCommand(CLI::App& app)
      : command(*app.add_subcommand("run", "Run one layer, with an adapter for each token")) {
    add_path(command, "--model", request.model, "A Hugging Face checkpoint")->required();
    add_number(command, "--layer", request.layer, "The layer's number, from 0")->required();
    command.add_option("--adapter", adapters, "A PEFT adapter. Repeat it for more; their ids count from 0")
        ->type_name("DIR")
        ->allow_extra_args(false);
    add_path(command, "--input", request.input, "safetensors with hidden_states [T, H] and adapter_ids [T]")
        ->type_name("FILE")
        ->required();
    add_path(command, "--output", request.output, "safetensors to write, with output [T, H]")
        ->type_name("FILE")
        ->required();
    add_processor(command, request.options.device, request.options.threads);
    add_backend(command, request.options.backend);
    add_choice(command, "--dtype", request.options.dtype,
               {{"bf16", DType::kBF16}, {"f16", DType::kF16}, {"f32", DType::kF32}},
               "Of the experts in memory. Default: the checkpoint's");
    add_choice(command, "--quantize", format,
               {{"int4", WeightFormat::kInt4}, {"int8", WeightFormat::kInt8}, {"fp8", WeightFormat::kFp8}},
               "Round the routed experts to this format as they are loaded");
    add_number(command, "--group-size", group_size,
               "The inputs that share a scale, or 0 for a whole row. Default: 32 for int4, else 128")
        ->needs("--quantize");
    add_number(command, "--max-rank", request.options.max_rank,
               "The greatest rank that an adapter may have. Default: 256");
    add_layout(command, request.layout);
  }

  bool execute() {
    request.adapters.assign(adapters.begin(), adapters.end());
    if (format) request.options.quantize = {*format, group_size};
    run(request, std::cerr);
    return true;
  }

  CLI::App& command;
  RunRequest request;
  std::vector<std::string> adapters;
  std::optional<WeightFormat> format;
  std::int64_t group_size = QuantizeOptions().group_size;
};

struct InspectCommand {
  explicit InspectCommand(CLI::App& app)
      : command(*app.add_subcommand("inspect", "Describe a checkpoint or an adapter")) {
    add_path(command, "folder", folder, "A Hugging Face checkpoint or a PEFT adapter")->required();
    add_path(command, "--model", options.model, "The checkpoint that the adapter must fit");
    add_layout(command, options.layout);
    command.add_flag("--json", json, "Print JSON");
  }

  bool execute() const {
    const Report report = inspect(folder, options);
    std::cout << (json ? report.json : report.text);
    return true;
  }

  CLI::App& command;
  std::filesystem::path folder;
  InspectOptions options;
  bool json = false;
};

struct BenchCommand {
  explicit BenchCommand(CLI::App& app)
      : command(*app.add_subcommand("bench", "Time the layer against the hardware's floor")) {
    add_processor(command, device, request.threads);
    add_backend(command, request.backend);
    command
        .add_option("--suite", request.suite,
                    "standard, costs (of features), traffic (uneven batches), adapters (by number and rank), slabs, "
                    "dispatch, linear or training")
        ->type_name("NAME");
    command
        .add_option("--shape", request.shapes,
                    "qwen3, mixtral, dsv3, gpt-oss, dsv3-ep8, dsv3-ep32, or sizes as ExKxHxI (for linear, INxOUT+OUT). "
                    "Default: the suite's")
        ->type_name("NAME,...")
        ->delimiter(',');
    add_number(command, "--tokens", request.tokens, "Batch sizes. Default: the suite's")
        ->type_name("N,...")
        ->delimiter(',');
    command.add_option("--weights", request.weights, "bf16, fp16, int4, int8, fp8, mxfp4, nvfp4, or on the CPU f32")
        ->type_name("FORMAT");
    command.add_flag("--every-tile", request.every_tile, "On a GPU, also time each tile shape");
    command.add_flag("--json", request.json, "Print JSON");
  }

  bool execute() {
    request.device = device ? *device : Device::best();
    return bench::run(request, std::cout, std::cerr);
  }

  CLI::App& command;
  std::optional<Device> device;
  bench::Request request;
};

int parse_and_execute(int argc, char** argv) {
  CLI::App app("A Mixture-of-Experts layer in which every token may use its own LoRA adapter", "moiety");
  app.set_version_flag("--version", std::string("moiety ") + moiety_version());
  app.require_subcommand(0, 1);
  RunCommand run(app);
  InspectCommand inspect(app);
  BenchCommand bench(app);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::ValidationError("expected a command: run, inspect or bench");
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    std::cerr << "moiety: " << printable(error.what()) << " (see --help)\n";
    return 2;
  }
  const bool succeeded = run.command.parsed()       ? run.execute()
                         : inspect.command.parsed() ? inspect.execute()
                                                    : bench.execute();
  if (!std::cout.flush()) throw Error(ErrorCode::kBadFile, "cannot write to standard output");
  return succeeded ? 0 : 1;
}

}  // namespace
}  // namespace moiety::cli

int main(int argc, char** argv) {
  try {
    return moiety::cli::parse_and_execute(argc, argv);
  } catch (const std::bad_alloc&) {
    std::cerr << "moiety: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "moiety: " << moiety::printable(error.what()) << '\n';
  }
  return 1;
}
