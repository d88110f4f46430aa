#pragma once

// The settings of llama.cpp that decide how many PEs suit it. Each may be among the `words` of its command, a variable,
// or a line of a config.ini. These functions return the first that they find, as the user has spelled it.

#include <optional>
#include <span>
#include <string>

namespace symfuse::llama {

/// One with which llama.cpp would place its threads itself, and so put them on the workers' cores.
std::optional<std::string> setting_that_places_threads(std::span<const std::string> words);

/// One with which the PEs cannot share attention or a recurrent layer. That may be the model.
std::optional<std::string> setting_that_leaves_work_unshared(std::span<const std::string> words);

}  // namespace symfuse::llama
