/* Our own ops, with which Python writes control flow and exports into a trace.
 *
 * A marker takes a list of tensors and returns as many, contiguous. Empty ones take no part.
 *
 *   begin_if(p)  ...  begin_else(p, results)  ...  p, results = end_if(p, results)
 *   _, carried = begin_while(goes_on, initial)  ...  _, final = end_loop(goes_on, next)
 *   step, carried = begin_for(steps, initial)   ...  _, final = end_loop(step, next)
 *   inputs = export_inputs(like)  ...  export_outputs(outputs)
 *
 * Predicates are boolean scalars, and steps int32 scalars. What lies between two markers may read
 * tensors from around it, and must write to none of them. */
#include "ops/lowering.h"

static void lower_marker(Op *op) {
  Arg *tensors = arg(op, "tensors");
  op->lowering->draft.fragment->marker = (Marker)op->rule->variant;
  for (int i = 0; i < tensors->count; i++) result(op, load(op, &tensors->items[i]));
}

static void find_row(Op *op, Value *out_starts) {
  for (int i = 1; i < TT_MAX_RANK; i++) out_starts[i] = ir_int(op->b, TT_I32, 0);
  out_starts[0] = load_as(op, arg(op, "step"), TT_I32);
}

/* rows[step], for a step that is known to be in range. */
static void lower_take_row(Op *op) {
  Arg *rows = arg(op, "rows");
  Value starts[TT_MAX_RANK];
  find_row(op, starts);
  Value row = ir_dynamic_slice(op->b, load(op, rows), starts, dims_replace(rows->shape, 0, 1));
  result(op, ir_squeeze(op->b, row, 0));
}

static void lower_put_row(Op *op) {
  Value starts[TT_MAX_RANK];
  find_row(op, starts);
  Value rows = load(op, arg(op, "rows"));
  Value row = ir_unsqueeze(op->b, load(op, arg(op, "row")), 0);
  result(op, ir_dynamic_update(op->b, rows, row, starts));
}

const Rule control_rules[] = {
    {"torchtpu::begin_if", lower_marker, MARKER_IF},
    {"torchtpu::begin_else", lower_marker, MARKER_ELSE},
    {"torchtpu::end_if", lower_marker, MARKER_END_IF},
    {"torchtpu::begin_while", lower_marker, MARKER_WHILE},
    {"torchtpu::begin_for", lower_marker, MARKER_FOR},
    {"torchtpu::end_loop", lower_marker, MARKER_END_LOOP},
    {"torchtpu::export_inputs", lower_marker, MARKER_INPUTS},
    {"torchtpu::export_outputs", lower_marker, MARKER_OUTPUTS},
    {"torchtpu::take_row", lower_take_row},
    {"torchtpu::put_row", lower_put_row},
    {0},
};
