#pragma once

// Dense products that take the same rows are *siblings*, and cost one call if they follow each other. llama.cpp puts
// the bias, norm and rotation of q before the products of k and v. So the back end claims those nodes too, which brings
// all into one part of the graph, and then moves the products to the front.

#include <ggml.h>

namespace symfuse::llama {

/// The product of q, k or v, if a node is one of those small steps after it. Otherwise null.
const ggml_tensor* sibling_before(const ggml_tensor& node);

/// For a graph whose tensors have no memory yet.
void bring_siblings_together(ggml_cgraph& graph);

}  // namespace symfuse::llama
