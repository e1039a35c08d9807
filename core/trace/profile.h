/* A running profile: the plugin's tracer, and the names that programs carry meanwhile. */
#ifndef TT_TRACE_PROFILE_H
#define TT_TRACE_PROFILE_H

#include "trace/plans.h"

/* For a record that this thread is making. Zero is no scope. */
uint16_t profile_scope(void);

/* Gives the program a name for each of the batch's records, if a profile is running. */
TtStatus profile_name_program(TtProgram *program, const Batch *batch);

/* Before each launch of a profile. A plan takes its names from the first batch that it serves in
 * each profile, so that scopes which change from step to step compile nothing. */
TtStatus profile_prepare_launch(Plan *plan, const Batch *batch);

/* Tells TT_LOG_WORK of an op, and gives the number that stands in place of its scope. */
uint32_t profile_log_op(const Fragment *fragment, bool is_traced);

#endif
