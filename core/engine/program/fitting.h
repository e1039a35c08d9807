/* Variants of a training step's program that need less memory: see cost/savings.h. */
#ifndef TT_ENGINE_PROGRAM_FITTING_H
#define TT_ENGINE_PROGRAM_FITTING_H

#include "cost/savings.h"
#include "engine/program/program.h"

/* Whether it holds both passes, and recomputing is switched on. */
bool program_can_save(const TtProgram *program);

/* No less than it needs besides its arguments. This is much quicker than an estimate. */
int64_t program_most_bytes(const TtProgram *program);

/* As step_choose_level, for the open device, and from the program's own level up. */
TtStatus program_choose_level(const TtProgram *program, const Costs *costs, int64_t room,
                              Level *out_level);

/* Gives a new reference, to a program with the same parameters and outputs. */
TtStatus program_at_level(TtProgram *program, int level, TtProgram **out_program);

#endif
