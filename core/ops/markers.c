#include "ops/markers.h"

/* A choice or a loop that has begun. Its arrays hold the marker's values, and then the fault. */
typedef struct Region {
  struct Region *outer;
  Marker marker; /* the last one met */
  int count;
  int first_check, first_check_of_block;
  Value *initial, *arguments;
  Value begun;       /* the block that is open */
  Value first_block; /* a choice's first branch, or a loop's condition */
} Region;

static Value int32(Builder *b, int number) { return ir_int(b, TT_I32, number); }

Value first_fault(const Draft *draft, int first) {
  Builder *b = draft->b;
  Value fault = int32(b, 0);
  for (int i = draft->conditions.count - 1; i >= first; i--)
    fault = ir_select(b, draft->conditions.items[i], fault, int32(b, i + 1));
  return fault;
}

static Value *with_fault(Builder *b, const Value *values, int count, Value fault) {
  Value *all = builder_scratch(b, ((size_t)count + 1) * sizeof *all);
  for (int i = 0; all && i <= count; i++) all[i] = i < count ? values[i] : fault;
  return all;
}

static Region *enter(Markers *markers, Marker marker, const Value *values, int count) {
  Builder *b = markers->draft->b;
  Region *region = builder_scratch(b, sizeof *region);
  Value *initial = with_fault(b, values, count, int32(b, 0));
  if (!region || !initial) return NULL;
  int checks = markers->draft->conditions.count;
  *region = (Region){markers->innermost, marker, count, checks, checks, initial};
  markers->innermost = region;
  return region;
}

static void leave(Markers *markers, const Value *results, Value *out_values) {
  const Region *region = markers->innermost;
  Draft *draft = markers->draft;
  for (int i = 0; i < region->count; i++) out_values[i] = results[i];
  for (int i = region->first_check; i < draft->conditions.count; i++)
    draft->conditions.items[i] = ir_ne(draft->b, results[region->count], int32(draft->b, i + 1));
  markers->innermost = region->outer;
}

/* ---- Choices ---- */

static void begin_if(Markers *markers, const Value *values, int count) {
  Region *region = enter(markers, MARKER_IF, values, count);
  if (region) region->begun = ir_block(markers->draft->b, NULL, 0, NULL);
}

/* The first value is the predicate, which is no result. */
static Value end_branch(const Draft *draft, const Region *region, const Value *values, int count) {
  Value fault = first_fault(draft, region->first_check_of_block);
  Value *results = with_fault(draft->b, values, count, fault);
  return results ? ir_block_end(draft->b, region->begun, results + 1, count) : 0;
}

static void begin_else(Markers *markers, const Value *values, int count) {
  Region *region = markers->innermost;
  region->first_block = end_branch(markers->draft, region, values, count);
  region->marker = MARKER_ELSE;
  region->count = count;
  region->first_check_of_block = markers->draft->conditions.count;
  region->begun = ir_block(markers->draft->b, NULL, 0, NULL);
}

static void end_if(Markers *markers, Value *values, int count) {
  Builder *b = markers->draft->b;
  const Region *region = markers->innermost;
  Value predicate = region->initial[0];
  Value branches[] = {region->first_block, end_branch(markers->draft, region, values, count)};
  Value *results = with_fault(b, values, count, 0);
  if (!results) return;
  results[0] = predicate;
  ir_case(b, ir_convert(b, ir_not(b, predicate), TT_I32), branches, 2, results + 1);
  leave(markers, results, values);
}

/* ---- Loops ---- */

static void begin_loop(Markers *markers, Marker marker, Value *values, int count) {
  Builder *b = markers->draft->b;
  Region *region = enter(markers, marker, values, count);
  Value *arguments = with_fault(b, values, count, 0);
  if (!region || !arguments) return;
  if (marker == MARKER_FOR) region->initial[0] = int32(b, 0);
  Value begun = ir_block(b, region->initial, count + 1, arguments);
  /* After a failed check the values mean nothing, and a `while` might never end. */
  Value goes_on = marker == MARKER_FOR
                      ? ir_lt(b, arguments[0], values[0])
                      : ir_and(b, arguments[0], ir_eq(b, arguments[count], int32(b, 0)));
  region->first_block = ir_block_end(b, begun, &goes_on, 1);
  region->begun = ir_block(b, region->initial, count + 1, arguments);
  region->arguments = arguments;
  for (int i = 0; i < count; i++) values[i] = arguments[i];
  markers->open_loops++;
}

static void end_loop(Markers *markers, Value *values, int count) {
  Builder *b = markers->draft->b;
  const Region *region = markers->innermost;
  Value fault = region->arguments[count];
  if (markers->draft->conditions.count > region->first_check)
    fault = ir_select(b, ir_eq(b, fault, int32(b, 0)),
                      first_fault(markers->draft, region->first_check), fault);
  Value *results = with_fault(b, values, count, fault);
  if (!results) return;
  if (region->marker == MARKER_FOR) results[0] = ir_add(b, region->arguments[0], int32(b, 1));
  Value body = ir_block_end(b, region->begun, results, count + 1);
  ir_while(b, region->initial, count + 1, region->first_block, body, results);
  leave(markers, results, values);
  markers->open_loops--;
}

static bool is_in_order(const Markers *markers, Marker marker, int count) {
  const Region *region = markers->innermost;
  Marker last = region ? region->marker : MARKER_NONE;
  switch (marker) {
    case MARKER_ELSE: return last == MARKER_IF;
    case MARKER_END_IF: return last == MARKER_ELSE && count == region->count;
    case MARKER_END_LOOP:
      return (last == MARKER_WHILE || last == MARKER_FOR) && count == region->count;
    case MARKER_INPUTS:
    case MARKER_OUTPUTS: return markers->is_export && !region;
    default: return true;
  }
}

void markers_apply(Markers *markers, Marker marker, Value *values, int count) {
  Builder *b = markers->draft->b;
  if (marker == MARKER_NONE) return;
  if (!count || !is_in_order(markers, marker, count))
    builder_fail(b, TT_INTERNAL, "a marker is out of place in its trace");
  if (builder_failed(b)) return;
  switch (marker) {
    case MARKER_IF: begin_if(markers, values, count); break;
    case MARKER_ELSE: begin_else(markers, values, count); break;
    case MARKER_END_IF: end_if(markers, values, count); break;
    case MARKER_WHILE:
    case MARKER_FOR: begin_loop(markers, marker, values, count); break;
    case MARKER_END_LOOP: end_loop(markers, values, count); break;
    case MARKER_INPUTS:
      for (int i = 0; i < count; i++)
        values[i] = ir_parameter(b, dtype_of(b, values[i]), shape_of(b, values[i]));
      break;
    case MARKER_OUTPUTS:
      for (int i = 0; i < count; i++) draft_output(markers->draft, values[i], -1);
      break;
    case MARKER_NONE: break;
  }
}
