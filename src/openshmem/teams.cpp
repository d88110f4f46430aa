// Teams and contexts. Every team is one of the runtime's.

#include "openshmem/teams.h"

#include <algorithm>

#include "openshmem/library.h"
#include "symfuse/openshmem.h"

namespace symfuse::openshmem {
namespace {

symfuse_shmem_team describe(const Team& team, shmem_team_config_t config = {}) {
  std::vector<int> pes(team.size());
  for (int rank = 0; rank < team.size(); ++rank) pes[rank] = team.job_pe(rank);
  return {team, std::move(pes), config};
}

shmem_team_config_t configuration(const shmem_team_config_t* config, long mask) {
  return (mask & SHMEM_TEAM_NUM_CONTEXTS) != 0 ? output(config, "config") : shmem_team_config_t{};
}

/// Collective over `parent`. This PE joins the team of `size` PEs that has `color`, or with a negative one none.
shmem_team_t split(Library& library, const Team& parent, int color, int rank, int size, shmem_team_config_t config) {
  const std::optional<Team> team = parent.split(color, rank);
  if (!team) return SHMEM_TEAM_INVALID;
  require(team->size() == size && team->pe() == rank,
          "PEs disagree: this one expects to be PE {} of {}, and is PE {} of {}", rank, size, team->pe(), team->size());
  return library.teams.add(*team, config);
}

/// Where `pe` is among start, start + stride, and so on; or -1.
int rank_in(int pe, int start, int stride, int size) {
  if (pe == start) return 0;
  if (stride == 0 || (pe - start) % stride != 0) return -1;
  const int rank = (pe - start) / stride;
  return rank > 0 && rank < size ? rank : -1;
}

int create_context(const char* routine, shmem_team_t team, shmem_ctx_t* ctx) {
  return enter(routine, [&](Library& library) {
    output(ctx, "ctx") = team == SHMEM_TEAM_INVALID ? SHMEM_CTX_INVALID : library.teams.add_context(team);
    return team == SHMEM_TEAM_INVALID ? -1 : 0;
  });
}

}  // namespace

Teams::Teams(const Team& world, int neighbour) : world_(describe(world)), shared_(describe(*world.split(neighbour))) {}

const symfuse_shmem_team& Teams::operator[](shmem_team_t team) const {
  if (team == SHMEM_TEAM_WORLD) return world_;
  if (team == SHMEM_TEAM_SHARED) return shared_;
  require(team != SHMEM_TEAM_INVALID, "the team is SHMEM_TEAM_INVALID");
  require(team->team.has_value(), "the team {} has been destroyed", static_cast<void*>(team));
  return *team;
}

const symfuse_shmem_team& Teams::operator[](shmem_ctx_t ctx) const {
  if (ctx == SHMEM_CTX_DEFAULT) return world_;
  require(ctx != SHMEM_CTX_INVALID, "the context is SHMEM_CTX_INVALID");
  require(ctx->team != nullptr, "the context {} has been destroyed, or its team has", static_cast<void*>(ctx));
  return *ctx->team;
}

shmem_team_t Teams::handle_of(const symfuse_shmem_team& team) const {
  if (&team == &world_) return SHMEM_TEAM_WORLD;
  return &team == &shared_ ? SHMEM_TEAM_SHARED : const_cast<shmem_team_t>(&team);
}

shmem_team_t Teams::add(const Team& team, shmem_team_config_t config) {
  const std::lock_guard lock(mutex_);
  return teams_.add(describe(team, config));
}

shmem_ctx_t Teams::add_context(shmem_team_t team) {
  const std::lock_guard lock(mutex_);
  return contexts_.add({&(*this)[team]});
}

void Teams::remove(shmem_team_t team) {
  const std::lock_guard lock(mutex_);
  for (symfuse_shmem_ctx& context : contexts_.all()) {
    if (context.team == team) contexts_.remove(&context);
  }
  teams_.remove(team);
}

void Teams::remove(shmem_ctx_t ctx) {
  const std::lock_guard lock(mutex_);
  (*this)[ctx];  // Checks the handle.
  contexts_.remove(ctx);
}

SetTeams& Teams::for_active_set(const SetTeams::Key& key) {
  const std::lock_guard lock(mutex_);
  return active_sets_.try_emplace(key, key).first->second;
}

}  // namespace symfuse::openshmem

using namespace symfuse::openshmem;

symfuse::Team symfuse::team_of(shmem_team_t team) {
  return enter("symfuse::team_of", [&](const Library& library) { return *library.teams[team].team; });
}

SYMFUSE_IMPLEMENT(int, shmem_team_my_pe, (shmem_team_t team)) {
  return enter(__func__, [&](const Library& library) {
    return team == SHMEM_TEAM_INVALID ? -1 : library.teams[team].team->pe();
  });
}

SYMFUSE_IMPLEMENT(int, shmem_team_n_pes, (shmem_team_t team)) {
  return enter(__func__, [&](const Library& library) {
    return team == SHMEM_TEAM_INVALID ? -1 : library.teams[team].team->size();
  });
}

SYMFUSE_IMPLEMENT(int, shmem_team_get_config, (shmem_team_t team, long config_mask, shmem_team_config_t* config)) {
  return enter(__func__, [&](const Library& library) {
    if (team == SHMEM_TEAM_INVALID) return -1;
    const shmem_team_config_t known = library.teams[team].config;
    if ((config_mask & SHMEM_TEAM_NUM_CONTEXTS) != 0) output(config, "config").num_contexts = known.num_contexts;
    return 0;
  });
}

SYMFUSE_IMPLEMENT(int, shmem_team_translate_pe, (shmem_team_t src_team, int src_pe, shmem_team_t dest_team)) {
  return enter(__func__, [&](const Library& library) {
    if (src_team == SHMEM_TEAM_INVALID || dest_team == SHMEM_TEAM_INVALID) return -1;
    const std::vector<int>& from = library.teams[src_team].pes;
    const std::vector<int>& to = library.teams[dest_team].pes;
    if (src_pe < 0 || src_pe >= std::ssize(from)) return -1;
    const auto found = std::find(to.begin(), to.end(), from[src_pe]);
    return found == to.end() ? -1 : static_cast<int>(found - to.begin());
  });
}

SYMFUSE_IMPLEMENT(int, shmem_team_split_strided,
                  (shmem_team_t parent_team, int start, int stride, int size, const shmem_team_config_t* config,
                   long config_mask, shmem_team_t* new_team)) {
  return enter(__func__, [&](Library& library) {
    output(new_team, "new_team") = SHMEM_TEAM_INVALID;
    if (parent_team == SHMEM_TEAM_INVALID) return -1;
    const symfuse::Team& parent = *library.teams[parent_team].team;
    const int64_t last = start + int64_t{stride} * (size - int64_t{1});
    const bool valid = size > 0 && (stride != 0 || size == 1) && std::min<int64_t>(start, last) >= 0 &&
                       std::max<int64_t>(start, last) < parent.size();
    const int rank = valid ? rank_in(parent.pe(), start, stride, size) : -1;
    // With the first PE as the color, PEs that name disjoint teams in one call get them, as some programs expect.
    *new_team = split(library, parent, rank < 0 ? -1 : start, rank, size, configuration(config, config_mask));
    return valid ? 0 : -1;
  });
}

SYMFUSE_IMPLEMENT(int, shmem_team_split_2d,
                  (shmem_team_t parent_team, int xrange, const shmem_team_config_t* xaxis_config, long xaxis_mask,
                   shmem_team_t* xaxis_team, const shmem_team_config_t* yaxis_config, long yaxis_mask,
                   shmem_team_t* yaxis_team)) {
  return enter(__func__, [&](Library& library) {
    output(xaxis_team, "xaxis_team") = output(yaxis_team, "yaxis_team") = SHMEM_TEAM_INVALID;
    if (parent_team == SHMEM_TEAM_INVALID || xrange <= 0) return -1;
    const symfuse::Team& parent = *library.teams[parent_team].team;
    const int x = parent.pe() % xrange;
    const int y = parent.pe() / xrange;
    const int width = std::min(xrange, parent.size() - y * xrange);
    const int height = (parent.size() - 1 - x) / xrange + 1;
    *xaxis_team = split(library, parent, y, x, width, configuration(xaxis_config, xaxis_mask));
    *yaxis_team = split(library, parent, x, y, height, configuration(yaxis_config, yaxis_mask));
    return 0;
  });
}

SYMFUSE_IMPLEMENT(void, shmem_team_destroy, (shmem_team_t team)) {
  enter(__func__, [&](Library& library) {
    if (team == SHMEM_TEAM_INVALID) return;
    require(team != SHMEM_TEAM_WORLD && team != SHMEM_TEAM_SHARED, "{} cannot be destroyed",
            team == SHMEM_TEAM_WORLD ? "SHMEM_TEAM_WORLD" : "SHMEM_TEAM_SHARED");
    library.teams[team].team->close();
    library.teams.remove(team);
  });
}

SYMFUSE_IMPLEMENT(int, shmem_ctx_create, (long /*options*/, shmem_ctx_t* ctx)) {
  return create_context(__func__, SHMEM_TEAM_WORLD, ctx);
}

SYMFUSE_IMPLEMENT(int, shmem_team_create_ctx, (shmem_team_t team, long /*options*/, shmem_ctx_t* ctx)) {
  return create_context(__func__, team, ctx);
}

SYMFUSE_IMPLEMENT(void, shmem_ctx_destroy, (shmem_ctx_t ctx)) {
  enter(__func__, [&](Library& library) {
    if (ctx == SHMEM_CTX_INVALID) return;
    require(ctx != SHMEM_CTX_DEFAULT, "SHMEM_CTX_DEFAULT cannot be destroyed");
    library.world.quiet();
    library.teams.remove(ctx);
  });
}

SYMFUSE_IMPLEMENT(int, shmem_ctx_get_team, (shmem_ctx_t ctx, shmem_team_t* team)) {
  return enter(__func__, [&](const Library& library) {
    output(team, "team") = ctx == SHMEM_CTX_INVALID ? SHMEM_TEAM_INVALID : library.teams.handle_of(library.teams[ctx]);
    return ctx == SHMEM_CTX_INVALID ? -1 : 0;
  });
}
