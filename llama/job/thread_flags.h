#pragma once

#include <optional>
#include <span>
#include <string>

namespace symfuse::llama {

/// The setting, if any, with which llama.cpp would place its threads itself, and so put them on the workers' cores. It
/// may be one of the `words` of its command, a variable, or a line of a config.ini.
std::optional<std::string> setting_that_places_threads(std::span<const std::string> words);

}  // namespace symfuse::llama
