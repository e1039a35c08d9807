/* Arithmetic on sizes. */
#ifndef TT_BASE_ARITHMETIC_H
#define TT_BASE_ARITHMETIC_H

#include <stdint.h>

static inline int64_t divide_up(int64_t number, int64_t divisor) {
  return (number + divisor - 1) / divisor;
}

#endif
