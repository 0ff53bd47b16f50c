#include "cli/options.hpp"

namespace vramp::cli {
namespace {

class RoomCommands : CommonOptions {
 public:
  explicit RoomCommands(CLI::App& app) {
    CLI::App* command = add_reporting(app, "budget", "Show or set what vramp may use");
    add_limit(*command, "SIZE", budget_.gpu, "On the GPU, or none");
    add_device_option(*command, budget_.device, "The GPU; by default the first");
    add_limit(*command, "--host", budget_.host,
              "For the copies that suspended processes keep in host memory, or none; it does not "
              "limit bundles");
    command
        ->add_option("--spill", budget_.spill,
                     "The folder for what passes that, or none for the default")
        ->type_name("DIR");
    command->callback([this] { budget(budget_, format()); });

    add_reporting(app, "top", "A live view of who has each GPU's memory")->callback([this] {
      top(format());
    });
    app.add_subcommand("metrics", "The same, and the keeper's counts, for Prometheus")
        ->callback(metrics);

    command = app.add_subcommand("keeper", "Run the keeper for systemd and containers, or stop it");
    const CLI::Option* stop = command->add_flag("--stop")->description(
        "End the keeper, of any version; bundles that are neither attached nor parked are lost");
    command->add_flag("--foreground")
        ->description("It stays until it is ended, and logs to stderr too");
    command->require_option(1);
    command->callback([stop] { *stop ? stop_keeper() : keeper_in_foreground(); });
  }

 private:
  static void add_limit(CLI::App& command, const char* name,
                        std::optional<std::optional<std::uint64_t>>& limit, const char* help) {
    command
        .add_option_function<std::string>(
            name,
            [&limit, name](std::string word) {
              if (word == "none") {
                limit.emplace();
                return;
              }
              const std::string fault =
                  word.starts_with('-') ? "it is negative" : CLI::AsSizeValue(true)(word);
              if (!fault.empty()) throw CLI::ValidationError(name, fault);
              if (std::stoull(word) > detail::kLargestSize)
                throw CLI::ValidationError(name, "it is too large");
              limit = std::stoull(word);
            },
            help)
        ->type_name("SIZE");
  }

  BudgetArguments budget_;
};

}  // namespace

std::shared_ptr<void> add_room_commands(CLI::App& app) {
  return std::make_shared<RoomCommands>(app);
}

}  // namespace vramp::cli
