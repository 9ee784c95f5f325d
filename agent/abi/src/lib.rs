//! All that the BPF programs and the agent share, defined once.
//!
//! The build of `sojourn-capture` writes [`header`] to `abi.h`, with assertions that C lays each struct out as Rust does. `Pod` refuses
//! a struct with padding.

trait CType {
    fn declare(name: &str) -> String;
}

macro_rules! integers {
    ($($type:ident)*) => {$(
        impl CType for $type {
            fn declare(name: &str) -> String {
                format!("__{} {name}", stringify!($type))
            }
        }
    )*};
}
integers!(u8 u16 u32 u64);

impl<T: CType, const N: usize> CType for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }
}

macro_rules! shared {
    (
        $($(#[doc = $const_doc:literal])* const $const:ident: $const_type:ty = $value:expr;)*
        ---
        $($(#[doc = $doc:literal])* struct $name:ident { $($(#[doc = $field_doc:literal])* $field:ident: $type:ty,)* })*
    ) => {
        $(
            $(#[doc = $const_doc])*
            pub const $const: $const_type = $value;
        )*
        $(
            $(#[doc = $doc])*
            #[repr(C)]
            #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
            pub struct $name { $($(#[doc = $field_doc])* pub $field: $type,)* }

            impl $crate::CType for $name {
                fn declare(name: &str) -> String {
                    format!("struct {} {name}", stringify!($name))
                }
            }
        )*

        pub(crate) fn declarations() -> String {
            let mut text = String::new();
            $(text += &format!("#define {} {}ULL\n", stringify!($const), $const);)*
            $(
                let name = stringify!($name);
                text += &format!("struct {name} {{\n");
                $(text += &format!("  {};\n", <$type as $crate::CType>::declare(stringify!($field)));)*
                text += &format!("}};\n_Static_assert(sizeof(struct {name}) == {}, \"{name}\");\n", size_of::<$name>());
                $(
                    let (field, offset) = (stringify!($field), std::mem::offset_of!($name, $field));
                    text += &format!("_Static_assert(__builtin_offsetof(struct {name}, {field}) == {offset}, \"{field}\");\n");
                )*
            )*
            text
        }
    };
}

pub mod cpython;
pub mod hotspot;
pub mod php;
pub mod ruby;
pub mod runtimes;
pub mod spans;
pub mod v8;

/// The clock of all events, in nanoseconds: `CLOCK_MONOTONIC`, which `bpf_ktime_get_ns` reads too.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The same definitions in C.
pub fn header() -> String {
    let parts = [
        cpython::declarations,
        hotspot::declarations,
        php::declarations,
        ruby::declarations,
        v8::declarations,
        runtimes::declarations,
        spans::declarations,
        declarations,
    ];
    parts.iter().fold("#pragma once\n".into(), |text, part| text + &part())
}

shared! {
    const TARGET_EVERYTHING: u32 = 0;
    /// The processes in the `roots` map, and their descendants.
    const TARGET_PROCESSES: u32 = 1;
    /// The threads in the `roots` map, and what they start.
    const TARGET_THREADS: u32 = 2;
    /// What the thread in the `roots` map starts, from its `exec`.
    const TARGET_LAUNCHED: u32 = 3;
    const TARGET_CGROUP: u32 = 4;

    /// The kinds of wait. In the first two the thread could run.
    const WAIT_RUNQUEUE: u8 = 0;
    const WAIT_THROTTLED: u8 = 1;
    const WAIT_SLEEP: u8 = 2;
    const WAIT_LOCK: u8 = 3;
    const WAIT_DISK: u8 = 4;
    const WAIT_NETWORK: u8 = 5;
    const WAIT_POLL: u8 = 6;
    const WAIT_PIPE: u8 = 7;
    const WAIT_CHILD: u8 = 8;
    const WAIT_FAULT: u8 = 9;
    const WAIT_OTHER: u8 = 10;
    /// The kinds from here on are idle.
    const WAIT_ACCEPT: u8 = 11;
    const WAIT_EVENT_LOOP: u8 = 12;
    const WAIT_NOTIFICATION: u8 = 13;
    const WAIT_PARKED: u8 = 14;
    const WAIT_KINDS: usize = 15;
    /// Only in `wait_of_syscall`, where the call's arguments or history decide.
    const WAIT_BY_FILE: u8 = 15;
    const WAIT_BY_FUTEX: u8 = 16;
    const WAIT_BY_PATH: u8 = 17;
    const WAIT_AS_BEFORE: u8 = 18;
    const WAIT_BY_OUTPUT: u8 = 19;
    const WAIT_BY_POLL: u8 = 20;
    const WAIT_IN_IO_URING: u8 = 21;

    /// What a thread awaits of a socket or a pipe, as `Awaited` describes them.
    const AWAITS_UNKNOWN: u8 = 0;
    const AWAITS_REQUEST: u8 = 1;
    const AWAITS_REPLY: u8 = 2;
    const AWAITS_STREAM: u8 = 3;
    const AWAITS_ROOM: u8 = 4;
    /// In place of the pid of a task that is no target.
    const NO_TARGET: u64 = 1 << 32;

    /// What a system call works on: nothing that we know, the descriptor in its first argument, or a path.
    const SUBJECT_NONE: u8 = 0;
    const SUBJECT_DESCRIPTOR: u8 = 1;
    const SUBJECT_FIRST_PATH: u8 = 2;
    const SUBJECT_SECOND_PATH: u8 = 3;
    /// What was found of it: a path as the program gave it, the names from a file up to the root or up to a limit,
    /// a port and an address, or the kind and inode of something without a name.
    const FOUND_TEXT: u32 = 1;
    const FOUND_NAMES: u32 = 2;
    const FOUND_SOME_NAMES: u32 = 3;
    const FOUND_IPV4: u32 = 4;
    const FOUND_IPV6: u32 = 5;
    const FOUND_UNIX: u32 = 6;
    const FOUND_PIPE: u32 = 7;
    const FOUND_SOCKET: u32 = 8;
    const SUBJECT_BYTES: usize = 256;

    const RECORD_CPU: u32 = 1;
    const RECORD_WAIT: u32 = 2;
    const RECORD_WAKER: u32 = 3;
    const RECORD_SLOW_CALL: u32 = 4;
    const RECORD_EVENT: u32 = 5;
    /// The totals of a thread that lives on, that runs `exec` or ends, and that the kernel has freed.
    const RECORD_TOTALS: u32 = 6;
    const RECORD_PARTING_TOTALS: u32 = 7;
    const RECORD_LAST_TOTALS: u32 = 8;
    const RECORD_PROBE: u32 = 9;
    const RECORD_LONGER_CALL: u32 = 10;
    const RECORD_GROWTH: u32 = 11;

    /// The parts whose cost is measured apart. The budget can turn each of the first five down.
    const METER_SAMPLES: usize = 0;
    const METER_STACKS: usize = 1;
    const METER_SWITCHES: usize = 2;
    const METER_SYSCALLS: usize = 3;
    const METER_WAKEUPS: usize = 4;
    /// What stays attached between two time slices.
    const METER_BETWEEN_SLICES: usize = 5;
    /// What else runs at a switch, and so is turned down along with that.
    const METER_RESUMES: usize = 6;
    /// The hook on resident memory, which sets its own pace.
    const METER_GROWTH: usize = 7;
    const METERS: usize = 8;

    /// A blocked wait of this length adds to the exact time of its site: the place in its process that waits. A system
    /// call that was off its CPU for so long is counted by the scheduler's hook, and never scaled.
    const SLOW_WAIT_NS: u64 = 1_000_000;
    /// In each half of their table. Windows take turns at the halves.
    const WAIT_SITES: usize = 8192;
    const FIRST_OCTAVES: usize = 64;
    /// Which of a stack's weights are a wait's own length, and no sample's share.
    const EXACT_BLOCKED: u8 = 1;
    const EXACT_QUEUED: u8 = 2;
    const EXACT_THROTTLED: u8 = 4;

    const MAX_EVENTS: usize = 4;
    /// An event's cookie is its place, plus this many times the period at which the program is to sample it, if it is.
    const COOKIE_PERIOD: u64 = MAX_EVENTS as u64;
    const MAX_COUNTERS: usize = 6;
    /// Of each kind of wait and each system call, a process's longest few have their stack taken.
    const SLOWEST: usize = 3;

    const STACK_PAGE: usize = 4096;
    /// Of one stack, and of the two that a snapshot may hold.
    const MAX_STACK_PAGES: usize = 64;
    const MAX_SNAPSHOT_PAGES: usize = 72;
    const MAX_KERNEL_FRAMES: usize = 96;
    const MAX_LINKS: usize = 128;
    /// Room for the kernel's `pt_regs`, on any machine.
    const REGISTER_WORDS: usize = 36;

    /// In a process with more threads, the number at the end of a thread's name becomes `*`.
    const MAX_NUMBERED_THREADS: u32 = 1024;
    const MAX_OVERFLOWED_REPORTS: u32 = 32_768;
    const MAX_EXCLUSIONS: u32 = 1024;
    /// How long an exclusion lasts: until the thread moves to other cgroups, or also until it runs `exec`.
    const UNTIL_MOVE: u8 = 1;
    const UNTIL_EXEC: u8 = 2;
    /// Syscall numbers from here up are counted together.
    const MAX_SYSCALL: usize = 1024;
    /// A table of system calls has a row for each native number, and then one for each of i386.
    const SYSCALL_ROWS: usize = 2 * MAX_SYSCALL;
    const ABI_NATIVE: u32 = 0;
    const ABI_COMPAT: u32 = 1;
    /// Octave `n` holds durations in (2^(n - OCTAVE_BIAS), 2^(n + 1 - OCTAVE_BIAS)] seconds.
    const OCTAVE_BIAS: usize = 30;
    const OCTAVE_STEPS: usize = 8;
    /// In place of an octave, for calls whose entry wasn't seen.
    const UNTIMED: u8 = 255;
    /// In place of an errno, for calls whose exit wasn't seen.
    const UNKNOWN_RESULT: u16 = u16::MAX;
    /// Time slices take turns at two groups, whose difference gives an estimate's error.
    const SLICE_GROUPS: usize = 2;
    /// In place of a group, for calls that are all counted.
    const ALL_COUNTED: u8 = 2;
    const RUNQUEUE_FIRST_OCTAVE: usize = 6;
    const RUNQUEUE_OCTAVES: usize = 32;

    const MAX_PROBES: usize = 16;
    const MAX_CONDITIONS: usize = 4;
    const MAX_GROUPINGS: usize = 2;
    const VALUE_WORDS: usize = 8;
    const CPU_WORDS: usize = 128;
    const PROBE_SITES: usize = 1024;
    /// In each half of their table.
    const TALLIES: usize = 8192;
    const OPEN_CALLS: usize = 16384;
    /// One in so many firings adds to their count, which all CPUs share.
    const FIRINGS_PER_COUNT: u64 = 32;
    /// What a site is to its probe.
    const ROLE_ALONE: u32 = 0;
    const ROLE_BEGIN: u32 = 1;
    const ROLE_END: u32 = 2;
    /// As `probes::Frame` describes them.
    const FRAME_DEPTH: u32 = 0;
    const FRAME_CONTEXT: u32 = 1;
    const FRAME_STACK: u32 = 2;
    const FRAME_POPPED: u32 = 3;
    const FRAME_CALLER: u32 = 4;
    const FRAME_GOROUTINE: u32 = 5;
    /// Where a field's number comes from. One from nowhere is another site's to read.
    const FROM_NOWHERE: u8 = 0;
    const FROM_CONTEXT: u8 = 1;
    const FROM_CONSTANT: u8 = 2;
    const FROM_MEMORY: u8 = 3;
    const FROM_DURATION: u8 = 4;
    const FROM_THREAD_NAME: u8 = 5;
    /// Where the text lies that this number leads to.
    const TEXT_NONE: u8 = 0;
    const TEXT_IN_PROCESS: u8 = 1;
    const TEXT_IN_KERNEL: u8 = 2;
    const TEXT_IN_CONTEXT: u8 = 3;
    /// The outcomes of a comparison under which a condition holds.
    const ACCEPTS_LESS: u64 = 1;
    const ACCEPTS_EQUAL: u64 = 2;
    const ACCEPTS_GREATER: u64 = 4;
    const ACCEPTS_OVERLAP: u64 = 8;

    ---

    /// Fixed before loading, so the verifier drops the code that they turn off.
    struct Settings {
        target: u32,
        /// The inode of the agent's PID namespace.
        pid_namespace: u32,
        cgroup_id: u64,
        /// 0 for cgroup v2.
        cgroup_hierarchy: u32,
        read_user_memory: u32,
        /// Wake the reader when the ring holds this much.
        wake_bytes: u64,
        find_subjects: u32,
        may_exclude: u32,
        /// Whether a thread can become a target, or cease to be one, at any time.
        follows_roles: u32,
        probes_take_stacks: u32,
        /// What the scheduler's programs are for: the `offcpu` signal, and the calls that time slices would miss.
        times_waits: u32,
        times_slow_calls: u32,
        samples_read_counters: u32,
        /// Without perf's records, the agent would read a process from `/proc` before that has its libraries.
        wake_on_exec: u32,
        /// The agent's own waits take no stacks.
        agent_pid: u32,
        /// Wake the reader when an epoch has made so many histograms.
        wake_histograms: u32,
        reports_memory: u32,
        /// After so many stacks of a process's growth in one window, each stands for twice as much.
        growth_stacks_per_step: u32,
        /// The length of a jiffy.
        tick_ns: u64,
        wait_of_syscall: [u8; SYSCALL_ROWS],
        subject_of_syscall: [u8; SYSCALL_ROWS],
    }

    /// Shared memory. The first cache line has all that a switch reads. The programs write from `reader_is_idle` on.
    struct Control {
        /// Whether the scheduler's programs are to act.
        waits_open: u64,
        /// Since when the syscall programs have seen every call, or 0 between two time slices.
        calls_since_ns: u64,
        /// The group of the present time slice of calls, or `ALL_COUNTED` if there are no slices.
        slice_group: u64,
        /// A shorter wait is only added up, and sampled. It is at most `SLOW_WAIT_NS`.
        fast_below_ns: u64,
        /// Waits that have no site get a stack for each 2 to the power of so many nanoseconds.
        fast_period_bits: u64,
        /// On x86-64, the thread flag that the kernel sets at a switch and clears on the way to user mode.
        switched_flag: u64,
        /// Nothing shorter is among the slowest.
        slow_floor_ns: u64,
        /// Changes with each window.
        window: u64,
        /// A blocked wait this long always has a stack; a shorter one has in proportion.
        wait_period_ns: u64,
        /// The same for the stack of its waker, or 0.
        waker_period_ns: u64,
        /// A site is worth a stack and a waker's once it has had so much time in a window.
        site_floor_ns: u64,
        /// The half of the syscall histograms that is being filled.
        epoch: u64,
        /// Whether the scheduler's programs act only in time slices.
        waits_sliced: u64,
        /// The last tally, which precedes each slice of calls. Its end is the largest time while it lasts.
        tally_since_ns: u64,
        tally_until_ns: u64,
        /// One in this many samples is kept.
        thinning: u64,
        /// What it costs to call a program, which that can't measure itself.
        dispatch_ns: u64,
        /// A meter that passes this much on a CPU within one round wakes the agent.
        alarm_ns: u64,
        round: u64,
        counters: u64,
        /// The image time of threads that are older than the agent.
        started_ns: u64,
        /// Whether the iterator looks for the `roots`. It mustn't later, as their pids may be reused.
        seeding: u64,
        /// Whether it then also takes up the calls that threads are blocked in, as the capture before this one won't see them end.
        adopts_calls: u64,
        /// The agent's thread that measures what the syscall programs add to a call.
        probe_tid: u64,
        /// The iterator claims open waits that are at least this long, or none if this is the largest time.
        claim_ns: u64,
        /// So many younger waits that look like a lock's may still be claimed.
        lock_claims: u64,
        /// From our clock to the scheduler's. The iterator finds it anew when the agent asks for that.
        clock_offset_ns: u64,
        wants_clock_offset: u64,
        /// How many exclusions the agent has made.
        exclusions: u64,
        /// Those that a thread took up before the count was this high are void.
        exclusions_revoked: u64,
        /// The reader has set no timer. A program that has an urgent record clears this, and wakes it.
        reader_is_idle: u64,
        /// How many sites this window may still take up.
        sites_left: u64,
        /// How many stacks of growth this window has had.
        growth_stacks: u64,
        histograms_made: u64,
        /// How many reports were put beside the ring since the agent last looked.
        overflowed_reports: u64,
        lost_cpu_samples: u64,
        lost_event_samples: u64,
        lost_wait_stacks: u64,
        lost_slow_stacks: u64,
        lost_totals: u64,
        lost_syscalls: u64,
        untracked_threads: u64,
        missed_events: u64,
        reversed_times: u64,
        lost_growth_samples: u64,
    }

    /// What one part has cost on one CPU.
    struct Meter {
        spent_ns: u64,
        runs: u64,
        round: u64,
        spent_in_round_ns: u64,
        runs_since_timed: u64,
        /// The start of a run that is being timed, or 0.
        began_ns: u64,
        /// What reading the clock took just before that.
        clock_ns: u64,
    }

    struct Who {
        /// When the process last forked or ran `exec`. With the pid, it names one program in one process.
        image_ns: u64,
        /// Changes when the thread moves to other cgroups.
        cgroups: u64,
        pid: u32,
        tid: u32,
        name: [u8; 16],
    }

    /// The threads of one program that are in the same cgroups.
    struct Excluded {
        image_ns: u64,
        cgroups: u64,
        pid: u64,
    }

    /// A system call and its result.
    struct Call {
        number: u16,
        errno: u16,
        abi: u32,
    }

    /// As the kernel reads a perf event.
    struct Reading {
        count: u64,
        enabled_ns: u64,
        running_ns: u64,
    }

    struct Extent {
        base: u64,
        pages: u64,
    }

    /// All 0 unless Go's runtime runs the thread, and the first four while it has no goroutine.
    struct Goroutine {
        low: u64,
        high: u64,
        sp: u64,
        pc: u64,
        system_low: u64,
        system_high: u64,
        system_sp: u64,
    }

    /// Where a thread's user frames lie.
    struct Stacks {
        extents: [Extent; 2],
        goroutine: Goroutine,
    }

    /// A thread's state at one instant.
    struct Context {
        /// Whether the thread has user-mode state, which a kernel thread or one amid `exec` or `exit` lacks.
        has_user: u32,
        kernel_frames: u32,
        stack_top: u64,
        tls: u64,
        /// The link register where the goroutine last stopped. In `stacks` it would cost the programs' own stack.
        go_link: u64,
        stacks: Stacks,
        registers: [u64; REGISTER_WORDS],
        kernel: [u64; MAX_KERNEL_FRAMES],
    }

    /// What a thread's stack is to be taken for when it runs again. A weight is the time that the stack stands for.
    struct PendingStack {
        blocked_kind: u8,
        /// It is slow and no window has claimed a part of it, so it is yet to be added to its site.
        awaits_site: u8,
        /// Whether the blocked or the queued time is among its process's slowest.
        blocked_is_slow: u8,
        queued_is_slow: u8,
        /// The bits `EXACT_…`.
        exact: u32,
        /// The length so far of the system call that it waited in, if that may be among the slowest.
        call_ns: u64,
        blocked_since_ns: u64,
        blocked_ns: u64,
        blocked_weight_ns: u64,
        waker_weight_ns: u64,
        /// With the throttled part.
        queued_ns: u64,
        throttled_ns: u64,
        queued_weight_ns: u64,
        throttled_weight_ns: u64,
        /// The process that last kept it from the CPU. The pid is 0 if that CPU was idle.
        predecessor_pid: u64,
        predecessor_image_ns: u64,
    }

    /// One place that waits, in one window. The agent clears a half before its window begins.
    struct WaitSite {
        key: u64,
        total_ns: u64,
        /// The time that it left to the samples, before it was worth a stack.
        early_ns: u64,
        has_stack: u32,
        /// How often it has asked for a waker. Having one counts as asking enough.
        waker_asks: u32,
    }

    /// The file or peer of a system call.
    struct Subject {
        found: u32,
        length: u32,
        /// The second half is there for the verifier, which can't tell that a name ends within the first.
        bytes: [[u8; SUBJECT_BYTES]; 2],
    }

    /// The pages of its stacks follow it. If it has notes, those end the record.
    struct Snapshot {
        record: u32,
        /// The sampled event's or the probe's place in its list, the thread that was woken, or a slow call's kind of wait.
        which: u32,
        time_ns: u64,
        /// All 0 for a waker that is no target.
        who: Who,
        /// The samples, events or hits that it stands for, a slow call's length, or a wait's `LongerCall::since_ns`.
        amount: u64,
        pending: PendingStack,
        /// What the wait or the slow call awaited.
        awaits: u32,
        /// 1 more than the place of the wait's site in their table, or 0.
        site: u32,
        /// As in `thread`.
        recent_sites: u64,
        call: Call,
        subject: Subject,
        span: spans::SpanIds,
        context: Context,
        /// Not 0 for each page that couldn't be read.
        holes: [u8; MAX_SNAPSHOT_PAGES],
        link_count: u32,
        has_notes: u32,
        /// The frame-pointer chain: each link is the caller's frame pointer and the return address.
        links: [[u64; 2]; MAX_LINKS],
    }

    /// A call that already has its stack in this window's tail has waited again.
    struct LongerCall {
        record: u32,
        tid: u32,
        time_ns: u64,
        /// On the scheduler's clock. With the thread, it names the call.
        since_ns: u64,
        length_ns: u64,
    }

    /// The waits of one kind that have ended.
    struct EndedWaits {
        all_ns: u64,
        /// The part for which only samples stand: neither a site nor a stack of its own.
        sampled_ns: u64,
    }

    /// What a thread did since it became a target.
    struct Totals {
        /// These two name the thread, even across an `exec` that changes its tid.
        born_ns: u64,
        born_tid: u64,
        who: Who,
        /// When it last became a target.
        since_ns: u64,
        cpu_ns: u64,
        /// Time on a CPU that its CPU clock leaves out.
        steal_ns: u64,
        interrupt_ns: u64,
        /// Time on a CPU within the tallies, and the system calls made there.
        tallied_ns: u64,
        tallied_calls: u64,
        /// How often it blocked within the time slices of calls.
        blocks_in_slices: [u32; SLICE_GROUPS],
        /// How often we found that it had switched unseen.
        gaps: u64,
        lost_samples: u64,
        lost_growth_pages: u64,
        lost_events: [u64; MAX_EVENTS],
        /// All of those events that the programs count, and sample by themselves.
        events: [u64; MAX_EVENTS],
        lost_calls: u64,
        lost_call_ns: u64,
        counters: [Reading; MAX_COUNTERS],
        waits: [EndedWaits; WAIT_KINDS],
        /// The weight of stacks that couldn't be delivered.
        lost_wait_ns: [u64; WAIT_KINDS],
        runqueue: [u32; RUNQUEUE_OCTAVES],
    }

    /// The kernel's own counts for a thread, since its birth.
    struct KernelCounts {
        queued_ns: u64,
        voluntary_switches: u64,
        switches: u64,
        faults: u64,
        /// Its system calls that read or write, as in `/proc/PID/io`.
        transfers: u64,
    }

    /// A process's memory, in pages. Only some of its threads report it.
    struct MemoryPages {
        anonymous: u64,
        files: u64,
        shared: u64,
        /// 0 without one.
        limit: u64,
        /// Its peak, if it was killed for lack of memory.
        killed_at: u64,
    }

    /// From the ring when a thread ends or runs `exec`, and from the iterator at the end of a window.
    struct Report {
        record: u32,
        /// The blocked wait that is still open, if `open_since_ns` isn't 0. Otherwise the last blocked one.
        open_kind: u16,
        open_awaits: u8,
        /// The agent must give the open wait a stack up to `open_until_ns`. A `Context` follows.
        claimed: u8,
        time_ns: u64,
        /// On the scheduler's clock.
        open_since_ns: u64,
        open_until_ns: u64,
        /// Its open wait in the run queue, and the part of that which was throttled.
        open_queued_ns: u64,
        open_throttled_ns: u64,
        counts: KernelCounts,
        /// The same when it became a target.
        first_counts: KernelCounts,
        memory: MemoryPages,
        totals: Totals,
    }

    /// One thread in one program. Each of its reports has all that the earlier ones had.
    struct ReportKey {
        born_ns: u64,
        born_tid: u64,
        image_ns: u64,
    }

    struct SyscallKey {
        image_ns: u64,
        call: Call,
        pid: u32,
        octave: u8,
        group: u8,
        epoch: u16,
    }

    struct SyscallOctave {
        sum_ns: u64,
        counts: [u32; OCTAVE_STEPS],
    }

    /// It is free while its pid is 0.
    struct FirstOctave {
        key: SyscallKey,
        octave: SyscallOctave,
    }

    /// How to read one of a probe's fields. Offsets count from the program's context.
    struct Fetch {
        /// Or the displacement from the registers at the two offsets.
        constant: u64,
        offset: u16,
        index_offset: u16,
        scale: u16,
        text_base: u16,
        from: u8,
        text: u8,
        size: u8,
        is_signed: u8,
        shown_as: u32,
    }

    /// A number, or text that ends in NULs.
    struct Value {
        words: [u64; VALUE_WORDS],
    }

    struct Condition {
        fetch: Fetch,
        accepts: u64,
        operand: Value,
        /// The bits that are compared.
        mask: Value,
    }

    /// What a probe does at some of its hooks.
    struct Site {
        /// The same for a call's beginning and its end.
        seed: u64,
        probe: u32,
        role: u32,
        frame: u32,
        counts: u16,
        takes_stack: u16,
        conditions: [Condition; MAX_CONDITIONS],
        groupings: [Fetch; MAX_GROUPINGS],
    }

    /// Shared memory, one for each probe. The agent writes all up to `firings`.
    struct Probe {
        seed: u64,
        /// Nothing is counted before the first window has begun.
        is_open: u64,
        /// The half of the tallies that is being filled.
        epoch: u64,
        /// Once it has so many, a new group's hits count as others.
        most_tallies: u64,
        /// How many of each second's hits all have a stack.
        whole_stacks: u64,
        counts_idle_cpus: u64,
        ignored_cpus: [u64; CPU_WORDS],
        firings: u64,
        tallies: u64,
        second: u64,
        hits_in_second: u64,
        /// One in so many hits now has a stack.
        stride: u64,
        no_room: u64,
        unreadable: u64,
        forgotten: u64,
        lost_stacks: u64,
    }

    struct Groups {
        values: [Value; MAX_GROUPINGS],
        shown_as: [u8; MAX_GROUPINGS],
        /// A bit for each value.
        unreadable: u16,
        is_other: u32,
    }

    struct TallyKey {
        image_ns: u64,
        pid: u32,
        probe: u16,
        octave: u16,
        groups: Groups,
    }

    struct Tally {
        tag: u64,
        hits: u64,
        sum_ns: u64,
        counts: [u64; OCTAVE_STEPS],
        key: TallyKey,
    }
}
