#include "cli/completion.hpp"

#include <bash_text.hpp>
#include <fish_text.hpp>
#include <zsh_text.hpp>

#include <algorithm>
#include <map>
#include <optional>

#include "base/failure.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "cli/terminal.hpp"
#include "protocol/client.hpp"
#include "suspend/roster.hpp"
#include "vramp/checkpoint.hpp"

namespace vramp::cli {
namespace {

using Words = std::vector<std::string>;

/// How far the words before the one being typed have come.
struct Position {
  const CLI::App* command = nullptr;
  Words arguments{};
  const CLI::Option* awaiting_value = nullptr;
  bool options_are_over = false;
};

std::vector<const CLI::App*> subcommands_of(const CLI::App& command) {
  return command.get_subcommands([](const CLI::App*) { return true; });
}

Position position_after(const CLI::App& app, std::span<const std::string> words) {
  Position at{&app};
  for (const std::string& word : words) {
    if (std::exchange(at.awaiting_value, nullptr) != nullptr) continue;
    const auto inner = subcommands_of(*at.command);
    const auto chosen = std::ranges::find(inner, word, &CLI::App::get_name);
    if (chosen != inner.end()) {
      at.command = *chosen;
    } else if (at.options_are_over || !word.starts_with('-')) {
      at.arguments.push_back(word);
      at.options_are_over |= at.command->get_name() == "run";
    } else if (word == "--") {
      at.options_are_over = true;
    } else if (const CLI::Option* option = at.command->get_option_no_throw(word)) {
      if (option->get_items_expected_max() > 0) at.awaiting_value = option;
    }
  }
  return at;
}

Words resident_names(const Position& at) {
  const auto listing = detail::request_listing(Deadline::after(std::chrono::seconds(1)));
  Words names;
  for (const detail::BundleRecord& bundle : listing.bundles) {
    if (at.arguments.empty()) {
      names.push_back(bundle.name);
    } else if (bundle.name == at.arguments.front()) {  // From its files, so as not to wake it.
      for (const TensorInfo& tensor : vramp::inspect(bundle.source).tensors)
        names.push_back(tensor.name);
    }
  }
  if (at.command->get_name() == "drop") {
    for (const detail::BundleRecord& object : listing.objects) names.push_back(object.name);
  }
  return names;
}

Words process_names() {
  Words names;
  if (const auto directory = detail::KeeperDirectory::open(detail::keeper_directory_setting())) {
    for (const auto& [pid, name] : detail::enrolled_processes(*directory))
      names.push_back(name.empty() ? std::to_string(pid) : name);
  }
  return names;
}

std::optional<Words> values_of(const CLI::Option& option, const Position& at) {
  const std::string name = option.get_name();
  const std::string type = option.get_type_name();
  if (name == "PATH" || name == "COMMAND" || name == "DIR" || type == "DIR" || type == "PROGRAM" ||
      type == "LIBRARY")
    return std::nullopt;
  if (name == "--device") return Words{"auto", "cuda", "host"};
  if (name == "SHELL") return Words{"bash", "fish", "zsh"};
  Words names;
  detail::failure_of([&] {  // An error would only garble the prompt.
    if (name == "NAME" || name == "TENSOR") names = resident_names(at);
    if (name == "PID") names = process_names();
  });
  return names;
}

std::optional<Words> candidates(const Position& at, const std::string& typed) {
  if (at.awaiting_value != nullptr) return values_of(*at.awaiting_value, at);
  const auto positionals =
      at.command->get_options([](const CLI::Option* option) { return option->get_positional(); });
  if (at.options_are_over || !typed.starts_with('-')) {
    if (at.arguments.size() < positionals.size())
      return values_of(*positionals[at.arguments.size()], at);
    if (at.command->get_name() == "run") return std::nullopt;
  }
  Words words;
  for (const CLI::App* inner : subcommands_of(*at.command)) words.push_back(inner->get_name());
  if (words.empty() || typed.starts_with('-')) {
    for (const CLI::Option* option : at.command->get_options()) {
      if (!option->get_positional() && !option->get_group().empty())
        words.push_back(option->get_name());
    }
  }
  return words;
}

}  // namespace

void add_completion_command(CLI::App& app) {
  static const std::map<std::string, const char*> scripts{
      {"bash", kBashText}, {"fish", kFishText}, {"zsh", kZshText}};
  app.add_subcommand("completion", "Print the script that completes vramp's words in a shell")
      ->add_option_function<std::string>(
          "SHELL", [](const std::string& shell) { print(scripts.at(shell)); }, "Which one")
      ->check(CLI::IsMember(scripts))
      ->required();
}

bool complete(const CLI::App& app, std::span<const std::string> words) {
  if (words.empty()) return true;
  Position at = position_after(app, words.first(words.size() - 1));
  std::string typed = words.back();
  std::string option;  // With its "=".
  if (const std::size_t equals = typed.find('=');
      equals != std::string::npos && typed.starts_with("--") && !at.options_are_over) {
    at.awaiting_value = at.command->get_option_no_throw(typed.substr(0, equals));
    if (at.awaiting_value == nullptr) return true;
    option = typed.substr(0, equals + 1);
    typed.erase(0, equals + 1);
  }
  const auto found = candidates(at, typed);
  for (const std::string& word : found.value_or(Words{})) {
    if (word.starts_with(typed) && detail::printable(word) == word) print(option + word + '\n');
  }
  return found.has_value();
}

}  // namespace vramp::cli
