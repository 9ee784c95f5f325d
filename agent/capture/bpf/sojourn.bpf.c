// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Every program, in one object so that they share their maps. The agent loads only those that it needs.

#include "cpu.h"
#include "growth.h"
#include "iterator.h"
#include "lifecycle.h"
#include "probes.h"
#include "scheduler.h"
#include "syscalls.h"
#include "tally.h"

char licence[] SEC("license") = "Dual MIT/GPL";
