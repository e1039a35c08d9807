#include "engine/policy/blocks.h"

#include <math.h>

#include "base/optimizations.h"
#include "engine/policy/effort.h"
#include "engine/policy/variation.h"

static const char wholes[] = "whole programs", kinds[] = "kinds of block", account[] = "blocks";

/* The history's note on a kind of block. */
typedef struct Wirings {
  uint64_t last;
  int count;
} Wirings;

/* Of a kind of block, in the batch in hand. */
typedef struct Variety {
  uint64_t sizes[MAX_SIZES_PER_BLOCK];
  int count; /* one above the most, if there are more */
  int uses, weight;
} Variety;

static uint64_t hash_whole(const Batch *batch, const Form *form) {
  return hash_combine(form->kind == FORM_PADDED ? form->sizing->id : batch_key_hash(batch),
                      hash_bytes(batch->liveness.items, (size_t)batch->liveness.count));
}

bool blocks_concern(const Situation *situation, const Batch *batch, const Form *form) {
  /* Collectives overlap with computation only in the whole, so that may not be put off for good. */
  if (batch->peers && !is_enabled(TT_OPTIMIZE_PROMOTIONS)) return false;
  bool is_large = (batch->role == ROLE_WHOLE || batch->role == ROLE_PART) &&
                  batch->outline.weight >= MIN_WEIGHT_FOR_COMMON_BLOCKS;
  return is_enabled(TT_OPTIMIZE_BLOCKS) && form->kind != FORM_PIECES &&
         (is_large || independent_variations(&situation->history, batch)) &&
         !history_read(&situation->history, wholes, hash_whole(batch, form), 0);
}

static bool is_common(const History *history, const Batch *batch, uint64_t kind) {
  const Wirings *seen = history_read(history, kinds, kind, sizeof *seen);
  return seen && seen->count - (seen->last == batch->outline.wiring) >= WIRINGS_OF_A_COMMON_BLOCK;
}

static bool count_sizes(const Blocks *blocks, Map *varieties) {
  for (const Block *block = blocks->items; block < blocks->items + blocks->count; block++) {
    void **place = map_insert(varieties, &block->kind, sizeof block->kind);
    if (place && !*place) *place = memory_zeroed(sizeof(Variety));
    if (!place || !*place) return false;
    Variety *variety = *place;
    variety->weight = block->weight;
    variety->uses++;
    int at = 0;
    while (at < variety->count && at < MAX_SIZES_PER_BLOCK && variety->sizes[at] != block->sizes)
      at++;
    if (at < MAX_SIZES_PER_BLOCK) variety->sizes[at] = block->sizes;
    variety->count += at == variety->count;
  }
  return true;
}

/* Of one program for them all. Each member of a record counts, however small it is. */
static double cost_of_whole(const Costs *costs, const Blocks *blocks) {
  int weight = 0;
  for (int i = 0; i < blocks->count; i++) weight += blocks->items[i].weight;
  return compile_cost(costs, weight);
}

static const char *reason_for_blocks(const Situation *situation, const Batch *batch,
                                     const Blocks *blocks, const Map *varieties) {
  double whole = cost_of_whole(situation->costs, blocks), all = 0, uncommon = 0;
  bool has_varying_kind = false;
  for (const Block *block = blocks->items; block < blocks->items + blocks->count; block++) {
    Variety *variety = map_peek(varieties, &block->kind, sizeof block->kind);
    if (!variety->weight) continue;
    double cost =
        compile_cost(situation->costs, variety->weight) *
        (variety->count > MAX_SIZES_PER_BLOCK ? PROGRAMS_PER_VARYING_BLOCK : variety->count);
    variety->weight = 0; /* it has been counted */
    all += cost;
    has_varying_kind |= variety->count > MAX_SIZES_PER_BLOCK;
    if (!is_common(&situation->history, batch, block->kind)) uncommon += cost;
  }
  if (blocks->count < 2) return NULL;
  bool is_loop = situation->history.last_cut == TT_CUT_LOOP;
  if (whole - all >= (is_loop ? MIN_WEIGHT_SAVED_IN_A_LOOP : MIN_WEIGHT_SAVED) &&
      3 * all <= 2 * whole)
    return "its work repeats, and each kind compiles once";
  if (has_varying_kind && all < whole) return "its sizes change with each pass of a loop";
  if (uncommon < all && 3 * uncommon <= 2 * whole)
    return "steps keep differing in their ops, but have their blocks in common";
  return whole > MAX_UNEARNED_WEIGHT ? "it is too large to compile at first sight" : NULL;
}

static TtStatus list_pieces(const Blocks *blocks, const Map *varieties, bool all_vary, Form *form) {
  form->pieces.count = 0;
  for (const Block *block = blocks->items; block < blocks->items + blocks->count; block++) {
    const Variety *variety = map_peek(varieties, &block->kind, sizeof block->kind);
    bool varies = all_vary || variety->count > MAX_SIZES_PER_BLOCK;
    Piece piece = {block->count, varies ? ROLE_VARYING_BLOCK : ROLE_BLOCK,
                   variety->uses / variety->count - 1};
    if (!VECTOR_PUSH(&form->pieces, piece)) return status_no_memory();
  }
  return NULL;
}

/* Work that is no product is taken to double where it cannot be fused. */
static void consult_ledger(const Situation *situation, const Batch *batch, Tier *tier) {
  const Costs *costs = situation->costs;
  double earlier = ledger_waste(&situation->history, (Charge){account, tier->whole});
  double price = cost_of_whole(costs, &tier->blocks), elements = 0;
  for (int i = 0; i < batch->end.output; i++)
    elements += (double)dims_product(cell_shape(batch_output(batch, i)));
  tier->waste = tier->blocks.count * costs->launch + unfused_cost(costs, elements);
  for (int i = 0; batch->peers && i < batch->end.record; i++)
    if (batch_fragment(batch, i)->collective) tier->waste += costs->lone_collective;
  double meanwhile = runs_during_compile(costs, batch, tier->waste);
  /* Only the whole overlaps collectives with computation, so it is due as soon as it recurs, and
   * its account counts sightings. */
  if (batch->peers) price = tier->waste = 1;
  tier->is_first_sighting = earlier == 0;
  if (!is_enabled(TT_OPTIMIZE_PROMOTIONS)) {
    double lasting = tier->waste;
    for (int i = 0; i < batch->end.record; i++)
      lasting -= unfused_cost(costs, graph_untouched_elements(batch_fragment(batch, i)->graph));
    if (lasting * LASTING_WASTE_DIVISOR > batch->outline.running_cost) tier->reason = NULL;
    return;
  }
  tier->starts_compile = earlier <= price && earlier + tier->waste > price;
  tier->is_earned = earlier > price + tier->waste * meanwhile;
  if (tier->is_earned) tier->reason = NULL;
}

TtStatus blocks_decide(const Situation *situation, const Batch *batch, Form *form, Tier *out_tier) {
  *out_tier = (Tier){.whole = hash_whole(batch, form)};
  /* A size that has earned an exact program has recurred as a padded one. */
  if (form->is_earned && history_read(&situation->history, wholes, form->sizing->id, 0))
    return NULL;
  bool has_variations = independent_variations(&situation->history, batch) != NULL;
  TRY(partition(&situation->history, batch, &out_tier->blocks));
  Map varieties = {0};
  TtStatus status = count_sizes(&out_tier->blocks, &varieties) ? NULL : status_no_memory();
  if (!status)
    out_tier->reason = has_variations && out_tier->blocks.count > 1
                           ? "its parts change their forms independently"
                           : reason_for_blocks(situation, batch, &out_tier->blocks, &varieties);
  if (out_tier->reason) consult_ledger(situation, batch, out_tier);
  bool all_vary = has_variations || form->kind == FORM_PADDED;
  if (out_tier->reason) status = list_pieces(&out_tier->blocks, &varieties, all_vary, form);
  map_clear(&varieties, memory_free);
  return status;
}

double blocks_extra_bytes(const Batch *batch, const Tier *tier, int update_count) {
  double passed = 0, updating = 0;
  for (int i = 0; i < batch->end.record; i++)
    passed = fmax(passed, batch_fragment(batch, i)->passed_bytes);
  for (int i = 0; i < tier->blocks.count; i++)
    if (tier->blocks.items[i].last_record >= batch->end.record - update_count)
      updating = fmax(updating, tier->blocks.items[i].bytes);
  return passed + updating;
}

TtStatus history_note_blocks(History *history, const Batch *batch, const Form *form,
                             const Tier *tier) {
  bool ok = tier->reason ||
            (history_write(history, wholes, tier->whole, 0) &&
             (form->kind != FORM_PADDED || history_write(history, wholes, form->sizing->id, 0)));
  bool is_new = !tier->reason || tier->is_first_sighting;
  for (int i = 0; ok && is_new && i < tier->blocks.count; i++) {
    Wirings *seen = history_write(history, kinds, tier->blocks.items[i].kind, sizeof *seen);
    ok = seen != NULL;
    if (ok && seen->last != batch->outline.wiring && seen->count <= WIRINGS_OF_A_COMMON_BLOCK)
      *seen = (Wirings){batch->outline.wiring, seen->count + 1};
  }
  if (!ok) return status_no_memory();
  return tier->reason ? ledger_add(history, (Charge){account, tier->whole, 0, tier->waste}) : NULL;
}
