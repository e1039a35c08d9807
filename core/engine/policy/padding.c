#include "engine/policy/padding.h"

#include <limits.h>

#include "engine/policy/marks.h"
#include "engine/policy/stock.h"

/* ---- What padding wastes ---- */

/* Of all the batch's values: at the bounds if given, and otherwise at these numbers. */
static double count_elements(const Batch *batch, const Bounds *bounds, const Number *numbers) {
  double total = 0;
  for (int i = 0; i < batch->inputs.count + batch->end.output; i++) {
    int output = i - batch->inputs.count;
    const Cell *cell = output < 0 ? batch->inputs.items[i] : batch_output(batch, output);
    int first = output < 0 ? batch->outline.inputs.items[i] : batch->outline.outputs.items[output];
    double elements = 1;
    for (int at = first; at < first + cell->type.rank; at++)
      elements *= (double)(bounds ? bounds_padded_size(bounds, bounds_extent(bounds, at))
                                  : numbers[at].value);
    total += elements;
  }
  return total;
}

/* Elements that would have to pass through the host, to be padded another way. */
static double count_repadded(const Batch *batch, const Bounds *bounds, bool only_padded) {
  double total = 0;
  for (int i = 0; i < batch->inputs.count; i++) {
    const Cell *cell = batch->inputs.items[i];
    Dims wanted = bounds_padded_shape(bounds, batch->outline.inputs.items[i], cell->type.rank);
    if ((cell->padded || !only_padded) && !dims_equal(wanted, cell_buffer_shape(cell)))
      total += (double)dims_product(wanted);
  }
  return total;
}

static double waste_of(const Costs *costs, const Batch *batch, const Bounds *bounds) {
  double exact = count_elements(batch, NULL, batch->outline.numbers.items);
  double work =
      batch->outline.running_cost * (count_elements(batch, bounds, NULL) - exact) / (exact + 1);
  return work +
         (count_repadded(batch, bounds, false) + MIN_CHARGED_ELEMENTS) * costs->repadded_element;
}

static Charge charge_for(const Costs *costs, const Batch *batch, const Sizing *sizing) {
  const Bounds *bounds = sizing->bounds;
  uint64_t occasion = 0;
  for (int i = 1; i < bounds->variables.count; i++)
    occasion = hash_combine(
        occasion,
        (uint64_t)batch->outline.numbers.items[bounds->variables.items[i].position].value);
  return (Charge){"padding", sizing->id, occasion, waste_of(costs, batch, bounds)};
}

/* ---- New bounds ---- */

static bool is_within_reason(const Costs *costs, const Bounds *bounds, const Batch *batch,
                             const Number *at_least) {
  double most = count_elements(batch, NULL, batch->outline.numbers.items);
  if (at_least) most += count_elements(batch, NULL, at_least);
  return count_elements(batch, bounds, NULL) <= MAX_INFLATION * most + NEGLIGIBLE_ELEMENTS &&
         waste_of(costs, batch, bounds) <= compile_cost(costs, batch->end.record);
}

/* Bounds that also reach the earlier ones only ever grow. Otherwise, sizes that vary independently
 * would get a program for each combination of their bounds. */
static bool settle_within_reason(const Costs *costs, Bounds *bounds, const Batch *batch,
                                 const Bounds *earlier) {
  if (earlier) {
    const Number *at_least = earlier->numbers;
    if (bounds_settle(bounds, at_least) && bounds_raise(bounds, earlier) &&
        is_within_reason(costs, bounds, batch, at_least))
      return true;
    if (bounds_settle(bounds, at_least) && is_within_reason(costs, bounds, batch, at_least))
      return true;
  }
  return bounds_settle(bounds, NULL) && is_within_reason(costs, bounds, batch, NULL);
}

/* They vary whatever `earlier` varies or differs in, and reach its sizes if `covers_it`. */
static TtStatus choose_new_bounds(const Situation *situation, const Batch *batch,
                                  const Bounds *earlier, bool covers_it, Form *form) {
  const BatchOutline *outline = &batch->outline;
  const Bounds *covered = covers_it ? earlier : NULL;
  Bounds *bounds = NULL;
  TRY(bounds_create(outline->numbers.items, outline->numbers.count, earlier, &bounds));
  TtStatus status = NULL;
  for (int i = 0; i < batch->end.record && !status; i++)
    status =
        bounds_find_factors(bounds, batch_fragment(batch, i)->graph, outline->records.items[i]);
  form->marks = situation->history.marks;
  form->has_new_marks =
      !status && marks_apply(&form->marks, situation->history.step, bounds, earlier);
  bool is_settled = form->has_new_marks
                        ? bounds_settle(bounds, covered ? covered->numbers : NULL)
                        : !status && settle_within_reason(situation->costs, bounds, batch, covered);
  if (!is_settled) {
    bounds_release(bounds);
    form->reason = "padding would be out of all proportion";
    return status;
  }
  form->new_bounds = bounds;
  form_choose(form, FORM_PADDED,
              covers_it ? "the same work has come with other sizes"
                        : "bounds that were too high have wasted the cost of a compile");
  return NULL;
}

/* ---- Known bounds ---- */

typedef struct Candidates {
  const Sizing *nearest; /* to make new bounds from */
  Sizing *best;          /* of those that serve as they are */
  bool was_exact;        /* these very numbers were compiled exactly */
} Candidates;

static bool is_better(const Batch *batch, const Sizing *sizing, const Sizing *best) {
  if (!best || sizing->has_failed != best->has_failed) return !best || best->has_failed;
  double repadded =
      count_repadded(batch, sizing->bounds, true) - count_repadded(batch, best->bounds, true);
  if (repadded != 0) return repadded < 0;
  return count_elements(batch, sizing->bounds, NULL) < count_elements(batch, best->bounds, NULL);
}

static Candidates find_candidates(const Structure *structure, const Batch *batch) {
  const Number *numbers = batch->outline.numbers.items;
  Candidates found = {0};
  int fewest = INT_MAX;
  for (Sizing *sizing = structure->sizings; sizing; sizing = sizing->next) {
    int misfits = bounds_count_misfits(sizing->bounds, numbers);
    if (misfits < fewest) {
      fewest = misfits;
      found.nearest = sizing;
    }
    if (misfits || !bounds_admit(sizing->bounds, numbers)) continue;
    if (sizing->bounds->variables.count <= 1)
      found.was_exact = true;
    else if (is_better(batch, sizing, found.best))
      found.best = sizing;
  }
  return found;
}

static TtStatus reuse(const Situation *situation, const Batch *batch, Sizing *sizing, Form *form) {
  const Number *numbers = batch->outline.numbers.items;
  form->sizing = sizing;
  if (marks_chose(&situation->history.marks, sizing->bounds, numbers)) {
    form_choose(form, FORM_PADDED, "its size was marked as dynamic");
    return NULL;
  }
  form->reason = "padding this size costs more than its compile";
  Charge charge = charge_for(situation->costs, batch, sizing);
  form->is_earned = waste_exceeds_compile(situation, charge, batch);
  if (form->is_earned) return NULL;
  form_charge(form, charge);
  double price = compile_cost(situation->costs, batch->end.record);
  if (bounds_are_loose(sizing->bounds, numbers)) {
    Charge loose = {"loose bounds", sizing->id, 0, charge.waste};
    double earlier = ledger_waste(&situation->history, loose);
    bool is_due = earlier + loose.waste > price;
    if (is_due) loose.waste = -earlier;
    form_charge(form, loose);
    if (is_due) return choose_new_bounds(situation, batch, sizing->bounds, false, form);
  }
  if (charge.waste <= price) form_choose(form, FORM_PADDED, "its sizes are within known bounds");
  return NULL;
}

/* Whatever else the structure has met, so that the stock has the program. Takes over the bounds. */
static void choose_stock(const Situation *situation, const Batch *batch, Sizing *sizing,
                         Bounds *bounds, Form *form) {
  while (sizing && !bounds_are_alike(sizing->bounds, bounds)) sizing = sizing->next;
  Sizing fresh = {.bounds = bounds, .id = situation->history.last_sizing_id + 1};
  Charge charge = charge_for(situation->costs, batch, sizing ? sizing : &fresh);
  if (sizing)
    bounds_release(bounds);
  else
    form->new_bounds = bounds;
  form->sizing = sizing;
  if (sizing && (sizing->has_failed || waste_exceeds_compile(situation, charge, batch))) return;
  form_charge(form, charge);
  form_choose(form, FORM_PADDED, "there is a stock kernel for it");
}

/* Whether each size has changed by a fixed amount, over the newest exact programs and this batch.
 */
static bool continues_series(const Structure *structure, const Batch *batch) {
  const Number *terms[1 + MIN_EXACT_PROGRAMS_IN_A_SERIES] = {batch->outline.numbers.items};
  const Sizing *sizing = structure->sizings;
  for (int i = 1; i < COUNT_OF(terms); i++, sizing = sizing->next) {
    if (!sizing || sizing->bounds->variables.count > 1) return false;
    terms[i] = sizing->bounds->numbers;
  }
  bool changes = false;
  for (int at = 0; at < batch->outline.numbers.count; at++) {
    if (terms[0][at].kind != NUMBER_SIZE) continue;
    int64_t change = terms[0][at].value - terms[1][at].value;
    for (int i = 2; i < COUNT_OF(terms); i++)
      if (terms[i - 1][at].value - terms[i][at].value != change) return false;
    changes |= change != 0;
  }
  return changes;
}

static bool concerns(const Situation *situation, const Batch *batch) {
  return situation->bounding != TT_BOUNDING_OFF && !batch->padding_has_failed;
}

TtStatus padding_decide(const Situation *situation, const Batch *batch, Form *form) {
  if (!concerns(situation, batch)) return NULL;
  const Structure *structure = history_read_structure(&situation->history, batch);
  Bounds *stock = NULL;
  if (uses_stock_kernels(situation)) TRY(stock_bounds(batch, &stock));
  if (stock) {
    choose_stock(situation, batch, structure ? structure->sizings : NULL, stock, form);
    return NULL;
  }
  Candidates found = structure ? find_candidates(structure, batch) : (Candidates){0};
  if (found.was_exact || (found.best && found.best->has_failed)) return NULL;
  form->is_new_exact_size = true;
  if (found.best) return reuse(situation, batch, found.best, form);
  if (!found.nearest) return NULL;
  form->reason = "the layers of a model give one op a few sizes";
  /* A model shows all its layers' sizes in one step. */
  int64_t earlier_steps =
      structure->exact_steps - (structure->last_exact_step == situation->history.step);
  bool is_within_step = batch->role == ROLE_BLOCK || batch->role == ROLE_PART;
  bool is_shared_by_layers =
      cuts_each_op(situation) || (is_within_step && earlier_steps < STEPS_OF_A_VARYING_BLOCK);
  bool is_due = situation->bounding == TT_BOUNDING_EAGER || !is_shared_by_layers ||
                structure->exact_count >= MIN_EXACT_PROGRAMS_PER_OP ||
                continues_series(structure, batch) ||
                marks_concern(&situation->history.marks, batch->outline.numbers.items,
                              batch->outline.numbers.count);
  return is_due ? choose_new_bounds(situation, batch, found.nearest->bounds, true, form) : NULL;
}

TtStatus padding_note(Situation *situation, const Batch *batch, Form *form) {
  if (!concerns(situation, batch)) return NULL;
  History *history = &situation->history;
  if (form->has_new_marks) history->marks = form->marks;
  Structure *structure = history_write_structure(history, batch);
  if (form->new_bounds) {
    TRY(history_add_sizing(history, structure, form->new_bounds));
    form->sizing = structure->sizings;
  }
  if (form->kind == FORM_PADDED || !form->is_new_exact_size) return NULL;
  Bounds *exact = NULL;
  TRY(bounds_create(batch->outline.numbers.items, batch->outline.numbers.count, NULL, &exact));
  TRY(history_add_sizing(history, structure, exact));
  structure->exact_count++;
  structure->exact_steps += structure->last_exact_step != history->step;
  structure->last_exact_step = history->step;
  return NULL;
}
