#include "cli/help.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/text.hpp"
#include "cli/terminal.hpp"

namespace vramp::cli {
namespace {

/// What other tools call the same commands.
constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kSynonyms{
    {{"list", "ls"},
     {"ps", "ls"},
     {"rm", "drop"},
     {"remove", "drop"},
     {"delete", "drop"},
     {"unload", "drop"},
     {"status", "state"}}};

/// The fewest insertions, deletions and substitutions that turn one into the other.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t at = 1; at < row.size(); ++at) {
      const std::size_t substituted = diagonal + (letter == to[at - 1] ? 0 : 1);
      diagonal = std::exchange(row[at], std::min({substituted, row[at] + 1, row[at - 1] + 1}));
    }
  }
  return row.back();
}

/// Empty if none is near.
std::string nearest_command(const CLI::App& parent, const std::string& word) {
  const std::string wanted = CLI::detail::to_lower(word);
  std::string nearest;
  std::size_t least = 3;
  for (const CLI::App* command : parent.get_subcommands({})) {
    const std::string& name = command->get_name();
    const bool is_meant =
        std::ranges::count(kSynonyms, std::pair<std::string_view, std::string_view>(wanted, name)) >
        0;
    const bool is_close = (wanted.size() > 2 && name.starts_with(wanted)) ||
                          std::ranges::is_permutation(wanted, name);
    std::size_t distance = is_close ? 1 : edit_distance(wanted, name);
    if (is_meant) distance = 0;
    if (distance >= least || distance >= name.size()) continue;
    least = distance;
    nearest = name;
  }
  return nearest;
}

struct Lookup {
  const CLI::App* command;  ///< The last one that was found.
  std::string path;         ///< Its whole name, as in "vramp bench load".
  std::string fault;
};

Lookup look_up(const CLI::App& app, const std::vector<std::string>& words) {
  Lookup found{&app, app.get_name(), ""};
  for (const std::string& word : words) {
    const auto commands = found.command->get_subcommands({});
    if (word.starts_with('-') && found.command == &app)
      continue;  // None of its options has a value.
    if (commands.empty() || word.starts_with('-')) break;
    const auto named = std::ranges::find(commands, word, &CLI::App::get_name);
    if (named != commands.end()) {
      found = {*named, found.path + ' ' + word, ""};
      continue;
    }
    found.fault = detail::text("{} is not a command of `{}`.", detail::quote(word), found.path);
    if (const std::string nearest = nearest_command(*found.command, word); !nearest.empty())
      found.fault += detail::text(" Did you mean `{} {}`?", found.path, nearest);
    break;
  }
  return found;
}

}  // namespace

void add_help_command(CLI::App& app) {
  const auto words = std::make_shared<std::vector<std::string>>();
  CLI::App* command = app.add_subcommand("help", "Show how to use a command");
  command->add_option("COMMAND", *words, "The command; by default, a list of them all");
  command->callback([&app, words] {
    const Lookup found = look_up(app, *words);
    if (!found.fault.empty()) throw CLI::ValidationError(found.fault);
    print(found.command->get_formatter()->make_help(found.command, found.path,
                                                    CLI::AppFormatMode::Normal));
  });
}

std::string fault_in_command(const CLI::App& app, const std::vector<std::string>& words) {
  return look_up(app, words).fault;
}

}  // namespace vramp::cli
