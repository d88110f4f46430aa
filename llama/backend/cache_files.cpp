#include "backend/cache_files.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace symfuse::llama {
namespace {

/// Under null are those of the tensors that our attention has not met.
std::map<CacheLayer*, std::vector<Piece>> by_layer(std::span<const Piece> pieces) {
  std::map<CacheLayer*, std::vector<Piece>> layers;
  for (const Piece& piece : pieces) layers[piece.tensor->layer.get()].push_back(piece);
  return layers;
}

bool is_of_last_keys(const Piece& piece) { return &piece.tensor->tensor() == piece.tensor->cells->last_keys; }

/// A copy of a whole stream is mostly empty rows. Reading a page that was never written takes no memory.
void copy_what_differs(Span part, const std::byte* data) {
  constexpr int64_t kStep = 1024;
  for (int64_t done = 0; done < part.bytes; done += kStep) {
    void* const place = reinterpret_cast<void*>(part.first + done);
    const int64_t bytes = std::min(kStep, part.bytes - done);
    if (std::memcmp(place, data + done, bytes) != 0) std::memcpy(place, data + done, bytes);
  }
}

}  // namespace

void save_pieces(Leader& leader, std::span<const Piece> pieces) {
  for (const auto& [layer, own] : by_layer(pieces)) {
    for (const Piece& piece : layer == nullptr ? std::span(own) : std::span<const Piece>())
      std::memcpy(piece.data, reinterpret_cast<const void*>(piece.part.first), piece.part.bytes);
    if (layer != nullptr) layer->read(leader, own);
  }
  for (const Piece& piece : pieces) {
    if (is_of_last_keys(piece)) piece.tensor->cells->note_saved(piece.part, piece.data);
  }
}

void restore_pieces(Leader& leader, std::span<const Piece> pieces) {
  for (const Piece& piece : pieces) {
    if (is_of_last_keys(piece)) piece.tensor->cells->note_restored(piece.part, piece.data);
  }
  for (const auto& [layer, own] : by_layer(pieces)) {
    if (layer != nullptr && layer->slice_whole_rows(leader, own)) continue;
    for (const auto& [tensor, part, data] : own) {
      if (layer != nullptr) layer->bring_home(leader, rows_in(tensor->tensor(), part));
      copy_what_differs(part, data);
      tensor->note_change(part);
    }
  }
}

}  // namespace symfuse::llama
