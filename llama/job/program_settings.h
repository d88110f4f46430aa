#pragma once

// The settings of llama.cpp that symfuse must know, and that ggml does not pass on. Each may be among the `words` of
// the command, a variable, or a line of a config.ini. A function that returns one has the user's spelling.

#include <optional>
#include <span>
#include <string>

namespace symfuse::llama {

/// One with which llama.cpp would place its threads itself, and so put them on the workers' cores.
std::optional<std::string> setting_that_places_threads(std::span<const std::string> words);

/// One with which the PEs cannot share attention, a recurrent layer or the experts. That may be the model.
std::optional<std::string> setting_that_leaves_work_unshared(std::span<const std::string> words);

struct DeviceSettings {
  bool name_symfuse = false;
  bool split_tensors_over_all = false;
  bool cache_experts = false;
};

DeviceSettings device_settings(std::span<const std::string> words);

}  // namespace symfuse::llama
