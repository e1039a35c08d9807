/* The launches and uploads that the device has been given, and that we have not seen end.
 *
 * Each one's outcome is read before it is forgotten, so no failure is lost. */
#ifndef TT_ENGINE_LAUNCH_IN_FLIGHT_H
#define TT_ENGINE_LAUNCH_IN_FLIGHT_H

#include <pthread.h>

#include "engine/values/cell.h"

enum { MAX_IN_FLIGHT = 1024 };

/* Empty if all but the heap is zero. */
typedef struct InFlight {
  Heap *heap;
  struct InFlightEntry {
    Fence *fence;
    TtLoan loan;
    int64_t timeout_milliseconds;
    bool is_launch;
  } entries[MAX_IN_FLIGHT]; /* a ring, in the order in which the device was given them */
  int oldest, count;
  int launches, loans, timed; /* how many entries are of each kind */
  TtStatus first_failure;
  bool has_timed_out;

  /* The handles that the latest launch took. On the CPU plugin, releasing one waits for that
   * launch, so they are kept until the next is made or the host waits anyway. */
  VECTOR(Buffer *) donated;
} InFlight;

/* Takes over the fence, which may be NULL. A launch that needs other ranks has a timeout, after
 * which a wait for it fails. Zero is none. */
void in_flight_add_launch(InFlight *work, Fence *fence, int64_t timeout_milliseconds);

/* Takes over `copied` and the loan, either of which may be empty; the loan is released once the
 * fence is ready. The second is for a buffer that has just been created. */
void in_flight_add_loan(InFlight *work, Fence *copied, TtLoan loan);
void in_flight_add_upload(InFlight *work, Buffer *buffer, Fence *copied, TtLoan loan);

/* Empties a cell whose buffer the latest launch took. */
void in_flight_add_donation(InFlight *work, Cell *cell);

/* Waits until at most this many launches are unfinished, and for the uploads before them. Gives the
 * first failure since the last call. */
TtStatus in_flight_wait(InFlight *work, int most_launches);
TtStatus in_flight_finish(InFlight *work); /* waits for all, and gives only a timeout */
bool in_flight_is_empty(InFlight *work);   /* does not wait */

/* Waits until the device has copied all the host memory that it was lent, or that of one context.
 */
void in_flight_return_loans(InFlight *work);
void in_flight_return_loans_of(InFlight *work, const void *context);

/* Waits until a read of the buffer no longer depends on other ranks. If it is given a lock, it
 * gives that up while it sleeps. */
TtStatus in_flight_await_peers(InFlight *work, Buffer *buffer, pthread_mutex_t *lock);

/* A read has raised this failure, so the launches that had it need not report it again. */
void in_flight_forget(InFlight *work, TtStatus failure);

/* Whether the device can give that many bytes more to each of some launches. Before it says no, it
 * waits for all that is in flight and gives idle memory back, and one launch is then enough. */
TtStatus in_flight_make_room(InFlight *work, int64_t bytes, int launches, bool *out_fits);

/* Whether the failure is the device's lack of memory, and not the host's. */
static inline bool is_lack_of_room(TtStatus failure) {
  return tt_status_code(failure) == TT_OUT_OF_MEMORY && !status_is_no_memory(failure);
}

#endif
