/* Reading and adding to images at computed places. The places are one int32 tensor for each of the
 * first `count` axes, and broadcast together. The other axes, such as the channels, go whole. */
#ifndef TT_OPS_LIB_PIXELS_H
#define TT_OPS_LIB_PIXELS_H

#include "ir/builder.h"

/* As images[places[0], places[1], ...]. A place out of range reads the nearest pixel. */
Value take_pixels(Builder *b, Value images, const Value *places, int count);

/* The transpose. A place out of range adds nothing. */
Value add_to_pixels(Builder *b, Value images, const Value *places, int count, Value terms);

/* Between [N, C, H, W] and [N, H, W, C]. */
static inline Value channels_to_last(Builder *b, Value x) { return ir_move_axis(b, x, 1, 3); }
static inline Value channels_from_last(Builder *b, Value x) { return ir_move_axis(b, x, 3, 1); }

/* With one more axis, so that it broadcasts over the channels. */
static inline Value for_each_channel(Builder *b, Value x) {
  return ir_unsqueeze(b, x, rank_of(b, x));
}

#endif
