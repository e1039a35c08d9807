#include "engine/policy/losses.h"

#include <string.h>

#include "base/optimizations.h"
#include "ir/memory/logits.h"

/* Of a pending value that is as large as some logits, and follows from them. */
typedef struct Descent {
  int64_t elements; /* of the logits; zero for any other value */
  int projection;
  bool has_softmax; /* on the way */
} Descent;

static Descent descent_of(const Batch *batch, const Descent *descents, Cursor at) {
  const Fragment *fragment = batch_fragment(batch, at.record);
  Descent found = {0};
  for (int i = 0; i < fragment->input_count; i++) {
    const Cell *cell = batch->recording->inputs.items[at.input + i];
    if (cell->recording && descents[cell->position].elements && !found.has_softmax)
      found = descents[cell->position];
  }
  found.has_softmax |=
      found.elements && (strstr(fragment->name, "softmax") || strstr(fragment->name, "logsumexp"));
  return found;
}

static bool has_wide_projection(const Batch *batch, int record) {
  const Fragment *fragment = batch_fragment(batch, record);
  return fragment->graph && graph_has_wide_projection(fragment->graph);
}

Span loss_span(const Batch *batch) {
  int first = 0;
  while (first < batch->end.record && !has_wide_projection(batch, first)) first++;
  if (first == batch->end.record || !is_enabled(TT_OPTIMIZE_CHUNKED_LOSSES)) return (Span){0};
  Descent *descents = memory_zeroed((size_t)batch->end.output * sizeof *descents);
  Span span = {0};
  for (Cursor at = {0}; descents && at.record < batch->end.record;
       at = cursor_next(batch->recording, at)) {
    const Fragment *fragment = batch_fragment(batch, at.record);
    Descent descent = descent_of(batch, descents, at);
    if (descent.has_softmax) span = (Span){span.last ? span.first : descent.projection, at.record};
    if (descent.elements && !strcmp(fragment->name, "mm")) continue;
    bool projects = !fragment->inner_ops && has_wide_projection(batch, at.record);
    for (int i = at.output; i < at.output + fragment->outputs.count; i++) {
      int64_t elements = dims_product(cell_shape(batch_output(batch, i)));
      if (projects) descent = (Descent){elements, at.record};
      if (elements >= descent.elements / 2) descents[i] = descent;
    }
  }
  memory_free(descents);
  return span;
}
