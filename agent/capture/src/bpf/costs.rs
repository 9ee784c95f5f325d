//! What the programs have cost in each window, and how much of it they saw.

use super::{Error, hooks::Hooks, programs::Set};
use sojourn_abi::*;
use sojourn_model::{Overhead, Signal};

/// The running totals at the last window's end.
#[derive(Default)]
pub struct Costs {
    meters: [Vec<u64>; METERS],
    unobserved: [u64; 4],
}

impl Costs {
    pub fn measure(&mut self, hooks: &Hooks, overhead: &mut Overhead) -> Result<(), Error> {
        let now = crate::now();
        let [waits, calls, wakeups] = [hooks.waits, hooks.calls, hooks.wakeups].map(|gate| gate.closed_nanos(now));
        let totals = [hooks.thinned_nanos, waits, calls, wakeups];
        let [samples, waits, calls, wakeups] =
            std::array::from_fn(|at| totals[at] - std::mem::replace(&mut self.unobserved[at], totals[at]));
        (overhead.unobserved_nanos, overhead.unobserved_wakeups_nanos) =
            ([samples, waits, calls, 0, 0], wakeups.max(waits));

        let (mut by_signal, mut by_cpu) = ([0; Signal::COUNT], Vec::new());
        for (meter, (before, after)) in self.meters.iter_mut().zip(hooks.read_meters()?).enumerate() {
            let signal = match meter {
                METER_SAMPLES => Signal::Cpu,
                METER_SYSCALLS => Signal::Syscalls,
                METER_GROWTH => Signal::Memory,
                _ if !hooks.programs.has(Set::Wakeups) => Signal::Syscalls,
                _ => Signal::OffCpu,
            };
            by_cpu.resize(after.len(), 0);
            for (cpu, total) in after.iter().enumerate() {
                let grown = total.saturating_sub(before.get(cpu).copied().unwrap_or(0));
                by_cpu[cpu] += grown;
                by_signal[signal as usize] += grown;
            }
            *before = after;
        }
        (overhead.kernel_nanos, overhead.busiest_cpu_nanos) = (Some(by_signal), by_cpu.into_iter().max().unwrap_or(0));
        Ok(())
    }
}
