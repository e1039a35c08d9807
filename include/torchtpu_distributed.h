/* The core's collectives. The conventions are those of torchtpu.h. */
#ifndef TORCHTPU_DISTRIBUTED_H
#define TORCHTPU_DISTRIBUTED_H

#include "torchtpu.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The world: all ranks, one in each process ---- */

/* What moves the data of collectives. All but the first compile them into programs. */
typedef enum TtCarrier {
  TT_CARRIER_HOST,     /* the caller, by a TtTransfer for each */
  TT_CARRIER_DEVICE,   /* the devices' own links */
  TT_CARRIER_REPLICAS, /* each process runs the program for all its ranks, on as many CPU devices */
  TT_CARRIER_NONE,     /* there are no peers, and results have the right shape but mean nothing */
} TtCarrier;

/* Gives `bytes` to each of `ranks`, which include this one, and takes as many from each, in that
 * order. Runs with the core's lock held. Returns NULL, or a message that lasts until this thread
 * calls it again. `purpose` is for that message. */
typedef const char *(*TtExchange)(void *context, const int64_t *ranks, int count, const void *mine,
                                  size_t bytes, void *out_all, const char *purpose);

typedef struct TtWorld {
  int rank, size;
  TtCarrier carrier;
  const int64_t *device_ids; /* each rank's TtPlace.id, for TT_CARRIER_DEVICE */
  TtExchange exchange;       /* for TT_CARRIER_DEVICE and TT_CARRIER_REPLICAS */
  void *context;
} TtWorld;

/* Where the device is in its slice. */
typedef struct TtPlace {
  int64_t id;
  int64_t coordinates[4]; /* a TPU's chip, and then its core */
  int coordinate_count;
  int device_count; /* how many the plugin knows of, in all processes and slices */
  int slice_index;  /* negative unless the plugin tells slices apart */
} TtPlace;

TT_API TtStatus tt_device_place(TtPlace *out_place);

/* Copies the description. The device must be open. */
TT_API TtStatus tt_world_join(const TtWorld *world);

/* Tells of a way in which all ranks are split into groups of `group_size`, such as the rows of a
 * mesh, so that those groups run one program. `ranks` lists one group after another. */
TT_API TtStatus tt_world_add_groups(const int64_t *ranks, int group_size);

/* Launches pending collectives first, and leaves even if they fail. */
TT_API TtStatus tt_world_leave(void);

/* ---- Collectives ---- */

typedef enum TtCollectiveKind {
  TT_ALL_REDUCE,
  TT_ALL_GATHER,     /* joins the ranks' inputs along the first axis */
  TT_REDUCE_SCATTER, /* each rank gets its part of the first axis */
  TT_ALL_TO_ALL,     /* of equal parts of the first axis */
  TT_BROADCAST,
  TT_MESSAGE, /* from the first of two ranks to the second */
} TtCollectiveKind;

/* On booleans SUM and MAX mean or, and PRODUCT and MIN mean and. */
typedef enum TtReduction { TT_SUM, TT_PRODUCT, TT_MIN, TT_MAX, TT_AND, TT_OR, TT_XOR } TtReduction;

/* What all ranks of a collective must agree on, in the user's terms. Ends in zeros. */
typedef struct TtCallText {
  char text[232];
} TtCallText;

/* NULL if the ranks' texts are equal, and otherwise an error that names each rank's. */
TT_API TtStatus tt_compare_calls(const int64_t *ranks, const TtCallText *calls, int count);

/* One collective, as the caller moves it through host memory. */
typedef struct TtTransfer {
  void *input; /* the core fills it before it calls `start`, if the collective has an input */
  void (*start)(struct TtTransfer *transfer);
  /* Gives the row-major output, or returns a message. Both last until `release`. */
  const char *(*wait)(struct TtTransfer *transfer, const void **out_data);
  void (*release)(struct TtTransfer *transfer); /* once for each `start` */
} TtTransfer;

typedef struct TtCollective {
  TtCollectiveKind kind;
  TtReduction reduction;
  const int64_t *ranks; /* the group's, in the world's numbering */
  int rank_count;
  int root; /* a broadcast's source, as a place in `ranks` */
  TtCallText call;

  /* The input's type, which is the same on all ranks: real, and with at least one element and one
   * axis. The tensor may have any shape of as many elements. A rank that only receives has none. */
  TtDType dtype;
  int axis_count;
  const int64_t *sizes;
  const TtTensor *input;

  TtTransfer *transfer; /* for TT_CARRIER_HOST */
  bool in_backward;
  int64_t timeout_milliseconds; /* for the devices to finish it; zero is no limit */
} TtCollective;

/* Records a collective, and gives a new storage with its row-major output. A transfer has been
 * started when this succeeds, and a message launched. Any other collective waits for a cut. */
TT_API TtStatus tt_collective(const TtCollective *collective, TtStorage **out_storage);

/* Counts up or down. Above zero, the caller promises that all ranks record and cut alike, which
 * lets one program hold collectives of several groups. */
TT_API void tt_promise_agreement(int change);

/* Zero if no collective is pending. Otherwise a number that changes with each recorded op. */
TT_API int64_t tt_collectives_mark(void);

/* Launches pending work as far as its last collective. */
TT_API TtStatus tt_collectives_flush(void);

#ifdef __cplusplus
}
#endif

#endif
