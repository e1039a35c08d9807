/* The launches and uploads that the device has been given, and that we have not seen end.
 *
 * Each one's outcome is read before it is forgotten, so no failure is lost. */
#ifndef TT_TRACE_IN_FLIGHT_H
#define TT_TRACE_IN_FLIGHT_H

#include "runtime/runtime.h"

/* Takes over the fence, which may be NULL. A launch that needs other ranks has a timeout, after
 * which a wait for it fails. Zero is none. */
void in_flight_add_launch(Fence *fence, int64_t timeout_milliseconds);

/* For a buffer that has just been created. Takes over `copied` and the loan, either of which may be
 * empty; the loan is released once the fence is ready. */
void in_flight_add_upload(Buffer *buffer, Fence *copied, TtLoan loan);

/* Waits until at most this many launches are unfinished, and for the uploads before them. Gives the
 * first failure since the last call. */
TtStatus in_flight_wait(int most_launches);
TtStatus in_flight_finish(void); /* waits for all, and gives only a timeout */
bool in_flight_is_empty(void);   /* does not wait */

/* Waits until the device has copied all the host memory that it was lent. */
void in_flight_return_loans(void);

/* Waits until a read of the buffer no longer depends on other ranks. */
TtStatus in_flight_await_peers(Buffer *buffer, bool may_unlock);

/* A read has raised this failure, so the launches that had it need not report it again. */
void in_flight_forget(TtStatus failure);

#endif
