/* How long a program would take on a TPU, judged from what the compiler made of it. */
#ifndef TT_RUNTIME_OFFLINE_ESTIMATE_H
#define TT_RUNTIME_OFFLINE_ESTIMATE_H

#include "base/protobuf.h"
#include "base/status.h"
#include "cost/chips.h"

/* Reads an optimized HloModuleProtoWithConfig. The estimate's flops and bytes_accessed come in as
 * the compiler counts them, with each loop body once, and leave weighed by trip counts; cycles and
 * seconds are filled in. A figure is unknown if any part of it is. */
TtStatus estimate_work(Bytes module, const Chip *chip, TtEstimate *estimate);

#endif
