//! Quiet services beside a storm, under a default agent at normal priority. Each storm runs once, for all its tests.

mod checks;
mod host;

use host::Host;
use std::sync::LazyLock;

macro_rules! beside {
    ($storm:ident: $host:expr $(, ignore = $reason:literal)?) => {
        beside!(@ $storm, $host, [$(#[ignore = $reason])?],
            every_slow_call_of_a_quiet_service_is_timed
            an_unchanged_service_shows_no_change
            a_waits_stack_and_its_waker_have_its_time
            threads_that_wait_for_a_pool_are_counted_beside_parked_ones
            a_parked_thread_has_its_own_time
            long_sleeps_and_the_short_calls_between_them_are_counted
            brief_threads_that_only_sleep_are_asleep
            a_crowd_of_processes_has_its_stacks
            the_storms_fast_calls_are_estimated_within_a_tenth
            one_slow_fsync_is_in_the_histogram_and_the_tail
            every_refused_connection_is_counted_once
            nothing_is_impossible
            all_outputs_tell_estimates_from_exact_figures
        );
    };
    (@ $storm:ident, $host:expr, $attributes:tt, $($check:ident)+) => {
        mod $storm {
            use super::*;
            static HOST: LazyLock<Option<Host>> = LazyLock::new(|| $host);
            $(beside!(@ $attributes $check);)+
        }
    };
    (@ [$($attribute:tt)*] $check:ident) => {
        #[test]
        $($attribute)*
        fn $check() {
            HOST.iter().for_each(checks::$check);
        }
    };
}

beside!(both: Host::here("redis calls", 60));
beside!(redis: Host::here("redis", 60), ignore = "it is long: make test-busy");
beside!(calls: Host::here("calls", 60), ignore = "it is long: make test-busy");
beside!(ten_minutes: Host::here("redis calls", 600), ignore = "it is long: make test-busy");
beside!(guest_redis: Host::in_guest("redis"), ignore = "it is long: make test-kernels");
beside!(guest_calls: Host::in_guest("calls"), ignore = "it is long: make test-kernels");
