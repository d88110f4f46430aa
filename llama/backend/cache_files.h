#pragma once

// llama.cpp saves and restores a sequence, for its prompt cache and its files, as pieces of the cache's tensors.

#include "backend/cache_layer.h"

namespace symfuse::llama {

void save_pieces(Leader& leader, std::span<const Piece> pieces);
void restore_pieces(Leader& leader, std::span<const Piece> pieces);

}  // namespace symfuse::llama
