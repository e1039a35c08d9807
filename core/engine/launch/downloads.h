/* Copies to the host for which the host does not wait.
 *
 * Each holds its cell until it is finished. That happens only when a caller asks for it, and never
 * because the copy has happened to end, so that what is alive at a cut is the same in every run. */
#ifndef TT_ENGINE_LAUNCH_DOWNLOADS_H
#define TT_ENGINE_LAUNCH_DOWNLOADS_H

#include "engine/launch/in_flight.h"

typedef struct Download {
  Cell *cell;
  char *data;
  int64_t bytes;
  TtLoan loan;
  TtIsWanted is_wanted;

  bool has_started;
  TtStatus failure; /* to start */
  Fence *copied;
  void *whole; /* takes the buffer in place of `data`, if that is padded or has another size */
  Dims buffer_shape;
} Download;

/* Oldest first. No two write to the same memory. Zero is empty. */
typedef VECTOR(Download) Downloads;

/* Starts those whose cells have got a buffer. */
void downloads_start(Downloads *downloads, InFlight *work);

/* Lets go of the cells of those whose memory nobody can look at any more, or else of all. */
void downloads_drop(Downloads *downloads, InFlight *work, bool only_unwanted);

/* The first that writes to some of these bytes, or the count if none does. */
int downloads_find(const Downloads *downloads, const void *data, int64_t bytes);

/* Waits for one whose cell is neither pending nor queued, and removes it. After a failure its
 * memory holds NaN or all ones. One that times out stays. */
TtStatus downloads_finish(Downloads *downloads, InFlight *work, int index);

bool downloads_are_ready(const Downloads *downloads, InFlight *work); /* does not wait */

#endif
