// Runs the MoE layer for a while. The build links it against copies of the library with a fault planted in a protocol,
// which ThreadSanitizer must report: that shows that its silence on the real one means something.

#include "ops/moe_model.h"

int main() {
  using namespace symfuse;
  const test::Model model({4, 64, 32, DType::kFloat32}, false);
  run_threads(2, [&](Team& world) {
    MoeLayer layer = model.layer(world);
    for (int call = 0; call < 200; ++call) forward(layer, model.tokens(8, 2, call));
  });
}
