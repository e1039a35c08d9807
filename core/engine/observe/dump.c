#include "engine/observe/dump.h"

#include <inttypes.h>

#include "base/log.h"
#include "base/text.h"
#include "engine/policy/setup.h"

const char *cut_label(TtCut cut) {
#define CUT_LABEL(name, label) label,
  static const char *const labels[] = {TT_CUTS(CUT_LABEL)};
  return labels[cut];
}

static void describe_split(Text *text, const Batch *batch, const Reasons *reasons) {
  const char *reason = batch->role == ROLE_SETUP ? SETUP_REASON : reasons->split;
  if (!reason && batch->end.record < reasons->count)
    reason = "set-up work or collectives run apart from it";
  if (reason)
    text_format(text, "// split: %d of the cut's %d ops, because %s\n", batch->end.record,
                reasons->count, reason);
  else
    text_append(text, "// split: no\n");
}

static void describe_padding(Text *text, const Batch *batch, const char *reason) {
  if (!batch->bounds) {
    text_format(text, "// padded: no, because %s\n", reason);
    return;
  }
  text_append(text, "// padded: ");
  int others = 0;
  for (int i = 1; i < batch->bounds->variables.count; i++) {
    const Variable *variable = &batch->bounds->variables.items[i];
    if (variable->bound)
      text_format(text, "size %" PRId64 " to %" PRId64 ", ",
                  batch->outline.numbers.items[variable->position].value, variable->bound);
    else
      others++;
  }
  if (others) text_format(text, "%d other number%s left open, ", others, others == 1 ? "" : "s");
  text_format(text, "because %s\n", reason);
}

void dump_program(TtProgram *program, const Batch *batch, const Reasons *reasons) {
  if (!log_wants(TT_LOG_PROGRAMS) || program->is_dumped) return;
  Text text = {0};
  text_format(&text, "// cut: %s, because %s\n", cut_label(reasons->kind), reasons->cut);
  describe_split(&text, batch, reasons);
  describe_padding(&text, batch, reasons->form);
  text_format(&text, "// effort: %s, because %s\n", program->is_quick ? "quick" : "full",
              program->effort_reason);
  char *comments = NULL, *code = NULL;
  TtStatus status = text_finish(&text, &comments);
  if (!status) status = tt_program_text(program, NULL, &code);
  if (!status) log_event(TT_LOG_PROGRAMS, "%s\n%s", comments, code);
  program->is_dumped = !status;
  tt_status_free(status);
  memory_free(comments);
  memory_free(code);
}
