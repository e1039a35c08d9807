/* Studying a program for a TPU that is not here. The conventions are those of torchtpu.h. */
#ifndef TORCHTPU_CHECK_H
#define TORCHTPU_CHECK_H

#include "torchtpu.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The log's topic TT_LOG_WORK has these messages:
 *
 *   op NUMBER DESCRIPTION    a recorded call; programs that are made meanwhile give its StableHLO
 *                            the location NUMBER. Inside a trace the number is 0
 *   upload TYPE              such as "upload Float[8, 128]"
 *   read                     of a value, by the host */

/* For the rest of the process, the device keeps shapes and drops data. It computes only single
 * numbers, and integer or boolean tensors of up to 2^20 elements, and those only from their like.
 * Every other value reads as zero. Programs are still made, for captures. */
TT_API TtStatus tt_drop_data(void);

/* What the device held at that launch besides the program's arguments. */
TT_API int64_t tt_capture_other_bytes(const TtCapture *capture, int index);

typedef struct TtTarget {
  char name[16];
  const char *chip;
  int device_count;
  int64_t memory_bytes; /* of one device */
  int chip_count;
  double host_bytes_per_second; /* between the host and one device */
} TtTarget;

TT_API TtStatus tt_describe_target(const char *name, TtTarget *out_target);

/* From now on, work is cut, padded and compiled as it would be on that chip. */
TT_API TtStatus tt_assume_target(const char *name);

/* The name of each target in turn, by chip and then by size. False past the last. */
TT_API bool tt_list_target(int index, TtTarget *out_target);

/* ---- The cost model, which needs no libtpu: see docs/estimates.md ---- */

/* Memory stands for all that a device does outside its matrix units. */
typedef enum TtWork {
  TT_WORK_PRODUCTS,
  TT_WORK_ATTENTION,
  TT_WORK_MEMORY,
  TT_WORK_LINKS,
  TT_WORK_COUNT
} TtWork;

typedef struct TtKernelCost {
  const char *location;
  TtWork kind;
  double seconds;        /* a collective's may overlap with those of other kernels */
  double matrix_seconds; /* the part of them that belongs to its kind; the rest is for memory */
  double data_seconds;   /* the work that would grow with the batch */
  double weight_seconds; /* the reading of weights, which goes on beside that work */
  double gathered_bytes; /* of a collective: see tt_gathering_seconds */
  bool is_tuned;
} TtKernelCost;

typedef struct TtBufferUse {
  const char *location;
  int64_t bytes, elements;
  int first, end; /* the kernels during which it is held */
  bool has_data;  /* it follows from a product or a gather, and not from weights alone */
  bool is_argument, is_output;
} TtBufferUse;

typedef struct TtCosts {
  TtEstimate figures;                    /* least_seconds includes the links */
  double seconds_by_kind[TT_WORK_COUNT]; /* for the links, only what nothing overlaps */
  TtKernelCost *kernels;                 /* in order */
  TtBufferUse *buffers;
  int kernel_count, buffer_count;
} TtCosts;

/* With `is_in_bfloat16`, as if it had been recorded under the matmul precision "medium". The
 * locations last as long as the program. */
TT_API TtStatus tt_program_costs(const TtProgram *program, const char *target, bool is_in_bfloat16,
                                 TtCosts *out_costs);
TT_API void tt_costs_release(TtCosts *costs);

/* What a training step does to fit. Its forward pass is divided into segments. */
typedef struct TtSavings {
  int segments;
  int recomputed; /* of those, in the backward pass */
  int offloaded;  /* whose results wait in the host's memory */
} TtSavings;

/* The program that a device of the target would run in its place, holding `other_bytes` besides its
 * arguments. The caller releases it. */
TT_API TtStatus tt_program_fit(TtProgram *program, const char *target, int64_t other_bytes,
                               TtProgram **out_program, TtSavings *out_savings);

/* The time in which devices that lie `stride` apart gather so many bytes on each. A reduce-scatter
 * takes as long, and an all-reduce twice as long. */
TT_API TtStatus tt_gathering_seconds(const char *target, int group_size, int stride, double bytes,
                                     double *out_seconds);

#ifdef __cplusplus
}
#endif

#endif
