/* When pending work becomes a program. */
#ifndef TT_ENGINE_POLICY_CUTS_H
#define TT_ENGINE_POLICY_CUTS_H

#include "engine/policy/history.h"

typedef enum Moment { BEFORE_CALL, AFTER_CALL, AFTER_UPLOAD, AFTER_DOWNLOAD, AT_GRAPH_EDGE } Moment;

typedef struct CutQuestion {
  Moment moment;
  const Recording *pending;
  const TtCall *call;       /* before or after one */
  const Fragment *fragment; /* after a call. It is the last record's, unless it needed none */
  bool overwrites;          /* that call replaced a computed value */
  bool carries_on_host;     /* collectives are TT_CARRIER_HOST's */
  const TtGraph *graph;     /* at the edge of one */
  int64_t leaving_bytes;    /* after a download: of the pending values that are to go to the host */
} CutQuestion;

/* How far the host may get ahead of the device. */
typedef enum Pace {
  PACE_FREE,   /* as far as it likes, once the launch is made */
  PACE_QUEUED, /* so far that the launch waits in the queue while its program compiles */
  PACE_STEPS,  /* by MAX_STEPS_IN_FLIGHT */
  PACE_WAIT,   /* not at all: it waits for the device */
} Pace;

typedef struct Cut {
  const char *reason; /* NULL for no cut */
  TtCut kind; /* its counter. TT_CUT_STEP also takes the ops after backward for an optimizer's */
  int count;  /* of records */
  Pace pace;
  bool is_optional;   /* an interruption only puts it off */
  int again, to_keep; /* further cuts of `again` records follow, while `to_keep` stay pending */
} Cut;

Cut cuts_decide(const Situation *situation, const CutQuestion *question);
Cut cut_for_step(const Recording *pending);

/* The first comes after any cut that precedes the call, and the last before the records leave. */
void history_note_call(History *history, const TtCall *call, const Recording *pending);
void history_note_upload(History *history, int64_t bytes, const Recording *pending);
void history_note_late_upload(History *history, int64_t bytes, const Recording *pending);
void history_note_cut(History *history, TtCut kind, int count, const Recording *pending);

#endif
