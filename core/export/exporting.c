/* Printing a trace as a function that stands alone. */
#include "base/text.h"
#include "engine/api/engine.h"
#include "ops/markers.h"
#include "ops/schema.h"

/* Each op's dots carry the precision that they were recorded with. */
static TtPrecision any_precision(void) { return TT_PRECISION_HIGHEST; }

static const TtOp export_op = {.qualified_name = "export"};
static const TtCall export_call = {.op = (TtOp *)&export_op, .matmul_precision = any_precision};

TtStatus tt_export_begin(TtTrace **out_trace) {
  TRY(tt_trace_begin(&export_call, 0, NULL, out_trace));
  (*out_trace)->is_export = true;
  return NULL;
}

static TtStatus print_checks(const Fragment *fragment, char **out_lines) {
  Text text = {0};
  for (int i = 0; i < fragment->checks.count; i++) {
    const Check *check = &fragment->checks.items[i];
    text_format(&text, "%d ", (int)check->code);
    for (const char *next = check->message; *next; next++)
      text_append_bytes(&text, *next == '\n' ? " " : next, 1);
    text_append(&text, "\n");
  }
  return text_finish(&text, out_lines);
}

static TtStatus print(TtTrace *trace, Draft *draft, TtExport *out_export) {
  TRY(trace_emit(trace, draft));
  draft_output(draft, first_fault(draft, 0), -1);
  Fragment *fragment = draft->fragment;
  TRY(builder_finish(draft->b, draft->values.items, draft->values.count, NULL, &fragment->graph));
  TRY(graph_verify(fragment->graph));
  TRY(graph_print(fragment->graph, BACKEND_CPU, NULL, &out_export->cpu_text));
  TRY(graph_print(fragment->graph, BACKEND_TPU, NULL, &out_export->tpu_text));
  return print_checks(fragment, &out_export->checks);
}

TtStatus tt_export_end(TtTrace *trace, TtExport *out_export) {
  *out_export = (TtExport){0};
  Operands none = {.call = &export_call};
  Draft draft;
  Engine *engine = engine_lock();
  TtStatus status = draft_initialize(&draft, &none);
  if (!status) {
    status = print(trace, &draft, out_export);
    draft_deinitialize(&draft);
  }
  engine_unlock(engine);
  tt_trace_abandon(trace);
  if (status) {
    memory_free(out_export->cpu_text);
    memory_free(out_export->tpu_text);
    *out_export = (TtExport){0};
  }
  return status;
}
