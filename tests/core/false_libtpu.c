/* Looks like libtpu from outside, and ends the test if it is ever loaded. */
#include <stdlib.h>

__attribute__((visibility("default"))) void TfTpu_Initialize(void) {}

__attribute__((constructor)) static void refuse_to_load(void) { abort(); }
