/* The one way to the device. Launches run in the order in which they come here.
 *
 * A launch may wait for its program, so that the host can go on to ask for the next ones. It is
 * then decided in full: its program, its donations and how its outputs are padded. Waiting launches
 * run only when something needs them to, and never because a compile has happened to end. */
#ifndef TT_ENGINE_LAUNCH_QUEUE_H
#define TT_ENGINE_LAUNCH_QUEUE_H

#include "engine/launch/checks.h"
#include "engine/launch/compiles.h"
#include "engine/launch/plans.h"

typedef struct Queue {
  Compiles compiles;
  InFlight in_flight;
  Checks checks;
  struct Launch *first, *last; /* of those that wait */
  int launch_count;
  int64_t promised_bytes;
  TtStatus first_failure;
  VECTOR(Buffer *) buffers; /* scratch */
} Queue;

/* For an empty queue and a plan that is ready. After a failure the batch's outputs are still
 * pending, though an input that the device had already taken is lost. */
TtStatus queue_launch_now(Queue *queue, const Batch *batch, Plan *plan);

/* For a batch of one record. Its outputs have no state until the queue is run. */
TtStatus queue_launch_later(Queue *queue, const Batch *batch, Plan *plan);

/* Fails only with TT_INTERRUPTED. A launch that fails loses its outputs, and queue_take_failure
 * then gives the first such failure, once. */
TtStatus queue_run(Queue *queue);
TtStatus queue_take_failure(Queue *queue);

#endif
