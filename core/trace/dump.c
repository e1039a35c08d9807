#include "trace/dump.h"

#include <inttypes.h>

#include "base/text.h"
#include "trace/engine.h"

static void describe_split(Text *text, const Batch *batch) {
  const char *reason = batch->is_one_off ? "set-up work runs apart from the step, op by op"
                                         : engine.last_cut.split_reason;
  if (!reason && batch->end.record < engine.last_cut.count)
    reason = "set-up work or collectives run apart from it";
  if (reason)
    text_format(text, "// split: %d of the cut's %d ops, because %s\n", batch->end.record,
                engine.last_cut.count, reason);
  else
    text_append(text, "// split: no\n");
}

static void describe_padding(Text *text, const Batch *batch) {
  if (!batch->bounds) {
    text_append(text, "// padded: no\n");
    return;
  }
  text_append(text, "// padded: ");
  int others = 0;
  for (int i = 1; i < batch->bounds->variables.count; i++) {
    const Variable *variable = &batch->bounds->variables.items[i];
    if (variable->bound)
      text_format(text, "size %" PRId64 " to %" PRId64 ", ",
                  batch->survey.numbers.items[variable->position].value, variable->bound);
    else
      others++;
  }
  if (others) text_format(text, "%d other number%s left open, ", others, others == 1 ? "" : "s");
  text_append(text, "so that one program serves work that differs only in those\n");
}

void dump_program(TtProgram *program, const Batch *batch) {
  if (!log_wants(TT_LOG_PROGRAMS) || program->is_dumped) return;
  Text text = {0};
  text_format(&text, "// cut: %s\n", tt_cut_label(engine.last_cut.reason));
  describe_split(&text, batch);
  describe_padding(&text, batch);
  char *reasons = NULL, *code = NULL;
  TtStatus status = text_finish(&text, &reasons);
  if (!status) status = tt_program_text(program, NULL, &code);
  if (!status) log_event(TT_LOG_PROGRAMS, "%s\n%s", reasons, code);
  program->is_dumped = !status;
  tt_status_free(status);
  memory_free(reasons);
  memory_free(code);
}
