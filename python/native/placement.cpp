// Placements, and what they leave on this PE.

#include "placement.h"

#include "team.h"

namespace symfuse::python {
namespace {

nb::list owners(nb::handle placement, nb::handle num_experts, nb::handle pes) {
  return to_list(read_placement(placement).owners(integer("num_experts", num_experts), integer<int>("pes", pes)));
}

int group_size(nb::handle placement, nb::handle pes) {
  return read_placement(placement).group_size(integer<int>("pes", pes));
}

nb::list held_experts(const TeamHandle& team, nb::handle num_experts, nb::handle placement) {
  return to_list(local_experts(team.team, integer("num_experts", num_experts), read_placement(placement)));
}

nb::tuple held_rows(const TeamHandle& team, nb::handle rows, nb::handle placement) {
  const RowRange mine = local_rows(team.team, integer("rows", rows), read_placement(placement));
  return nb::make_tuple(mine.first, mine.first + mine.count);
}

}  // namespace

Placement read_placement(nb::handle placement) {
  const nb::object size = placement.attr("_group_size");
  if (size.is_none()) return Placement::sliced();
  const nb::object given = placement.attr("_owners");
  const Placement whole = given.is_none() ? Placement() : Placement::from_owners(integers<int>("owners", given));
  const int pes = integer<int>("group_size", size);
  return pes == 1 ? whole : Placement::sliced(pes, whole);
}

void bind_placements(nb::module_& module) {
  define(module, "owners", owners);
  define(module, "group_size", group_size);
  define(module, "local_experts", held_experts);
  define(module, "local_rows", held_rows);
}

}  // namespace symfuse::python
