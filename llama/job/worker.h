#pragma once

namespace symfuse::llama {

/// Joins the job that the environment describes, and carries out PE 0's orders until that has ended.
void work();

}  // namespace symfuse::llama
