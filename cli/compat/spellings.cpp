#include "compat/spellings.h"

#include <map>
#include <string_view>

namespace symfuse::cli {

void respell(std::vector<std::string>& words) {
  using Names = std::map<std::string_view, std::string_view>;
  const Names subcommands = {{"dispatch-gmm-combine", "moe"}, {"sdma", "allgather"}};
  const Names flags = {
      {"-pes", "--pes"},
      {"-np", "--pes"},
      {"-type", "--type"},
      {"-fnpu", "--first-device"},
      {"-pe_table", "--devices"},
      {"-ipport", "--rendezvous"},
      {"-gnpus", "--local-pes"},
      {"-fpe", "--first-pe"},
      {"-expertPerPe", "--experts-per-pe"},
      {"-dataType", "--data-type"},
      {"-transB", "--trans-b"},
      {"-weightNz", "--weight-nz"},
  };
  for (std::string& word : words) {
    const Names& names = &word == words.data() ? subcommands : flags;
    const std::string_view name = std::string_view(word).substr(0, word.find('='));
    if (const auto found = names.find(name); found != names.end()) word.replace(0, name.size(), found->second);
  }
}

}  // namespace symfuse::cli
