#include "base/log.h"

#include <stdatomic.h>

#include "base/memory.h"

typedef struct Event {
  int topic;
  TtStatus message;
} Event;

typedef VECTOR(Event) Events;

static _Thread_local Events events;

static struct {
  _Atomic(TtLogger) function;
  atomic_int topics;
} logger;

void tt_set_logger(int topics, TtLogger function) {
  logger.topics = function ? topics : 0;
  logger.function = function;
}

bool log_wants(int topics) { return (logger.topics & topics) != 0; }

void log_event(int topic, const char *format, ...) {
  if (!log_wants(topic)) return;
  va_list arguments;
  va_start(arguments, format);
  TtStatus message = status_create_v(TT_OK, format, arguments);
  va_end(arguments);
  if (!VECTOR_PUSH(&events, (Event){topic, message})) tt_status_free(message);
}

void tt_deliver_log(void) {
  if (!events.count) return;
  Events taken = events;
  TtLogger deliver = logger.function;
  events = (Events){0};
  for (int i = 0; i < taken.count; i++) {
    if (deliver) deliver(taken.items[i].topic, tt_status_message(taken.items[i].message));
    tt_status_free(taken.items[i].message);
  }
  VECTOR_FREE(&taken);
}
