//! The thread context: a thread-local symbol that points to a record of the current span.
#![allow(unsafe_code, reason = "stable Rust can define and reach a named thread-local symbol only in assembly")]

use opentelemetry::{Context, context::ContextObserver, trace::TraceContextExt};
use std::arch::{asm, global_asm};
use std::cell::Cell;
use std::sync::atomic::{AtomicU8, Ordering, compiler_fence};

global_asm!(
    ".pushsection .tbss.otel_thread_ctx_v1, \"awT\", @nobits",
    ".globl otel_thread_ctx_v1",
    ".type otel_thread_ctx_v1, @object",
    ".size otel_thread_ctx_v1, 8",
    ".balign 8",
    "otel_thread_ctx_v1: .zero 8",
    ".popsection",
);

#[repr(C)]
struct Record {
    trace_id: Cell<[u8; 16]>,
    span_id: Cell<[u8; 8]>,
    valid: AtomicU8,
    trace_flags: Cell<u8>,
    attribute_bytes: u16,
}

thread_local! {
    // It has no destructor, so it lasts as long as the symbol that points to it.
    static RECORD: Record = const {
        Record { trace_id: Cell::new([0; 16]), span_id: Cell::new([0; 8]), valid: AtomicU8::new(0), trace_flags: Cell::new(0), attribute_bytes: 0 }
    };
}

/// The address of this thread's copy of the symbol.
fn symbol() -> *mut *const Record {
    let address;
    // SAFETY: it reads only the thread pointer, and the symbol's distance from that, which the loader has filled in.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov {0}, qword ptr [rip + otel_thread_ctx_v1@GOTTPOFF]",
            "add {0}, qword ptr fs:[0]",
            out(reg) address,
            options(nostack, readonly),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "adrp {0}, :gottprel:otel_thread_ctx_v1",
            "ldr {0}, [{0}, #:gottprel_lo12:otel_thread_ctx_v1]",
            "mrs {1}, tpidr_el0",
            "add {0}, {0}, {1}",
            out(reg) address,
            out(reg) _,
            options(nostack, readonly),
        );
    }
    address
}

fn point_to(record: &Record) {
    // SAFETY: the symbol is an aligned word that only this thread writes.
    unsafe { symbol().write_volatile(record) }
}

/// A profiler reads while the thread is interrupted, so only the compiler's order matters.
fn show(context: &Context) {
    let span = context.span();
    let span = span.span_context();
    RECORD.with(|record| {
        record.valid.store(0, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        if span.is_valid() {
            record.trace_id.set(span.trace_id().to_bytes());
            record.span_id.set(span.span_id().to_bytes());
            record.trace_flags.set(span.trace_flags().to_u8());
            point_to(record);
            compiler_fence(Ordering::SeqCst);
            record.valid.store(1, Ordering::Relaxed);
        }
    });
}

/// A future with a context attaches it for each poll. So the record follows a task from thread to thread, and is gone
/// at each `await` that suspends it.
pub struct Observer;

impl ContextObserver for Observer {
    fn on_context_enter(&self, _: &Context, to: &Context) {
        show(to);
    }

    fn on_context_exit(&self, _: &Context, to: &Context) {
        show(to);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use opentelemetry::context::{FutureExt, GlobalContextObserver};
    use opentelemetry::trace::{SpanContext, TraceFlags, TraceState};
    use std::task::{Poll, Waker};

    /// The span that a profiler would find.
    fn published() -> Option<u64> {
        // SAFETY: the symbol is null, or points to this thread's record.
        let record = unsafe { *symbol().read_volatile().cast::<[u8; 28]>().as_ref()? };
        (record[24] == 1).then(|| {
            assert_eq!((&record[..16], &record[25..]), (&7u128.to_be_bytes()[..], &[1, 0, 0][..]));
            u64::from_be_bytes(record[16..24].try_into().unwrap())
        })
    }

    fn within(span: u64) -> Context {
        GlobalContextObserver::set(std::sync::Arc::new(Observer));
        let span = SpanContext::new(7.into(), span.into(), TraceFlags::SAMPLED, false, TraceState::NONE);
        Context::new().with_remote_span_context(span)
    }

    #[test]
    fn it_follows_nested_contexts_even_if_they_end_out_of_order() {
        let [outer, middle, inner] = [1, 2, 3].map(|span| within(span).attach());
        let none = Context::new().attach();
        let seen = [none, middle, inner, outer].map(|guard| {
            let before = published();
            drop(guard);
            before
        });
        assert_eq!((seen, published()), ([None, Some(3), Some(3), Some(1)], None));
    }

    #[test]
    fn a_future_has_its_span_on_whichever_thread_polls_it_and_leaves_none_behind() {
        let task = std::future::poll_fn(|_| {
            assert_eq!(published(), Some(5));
            Poll::<()>::Pending
        });
        let mut task = Box::pin(task.with_context(within(5)));
        let mut poll = || {
            assert!(task.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop())).is_pending());
            assert_eq!(published(), None);
        };
        poll();
        std::thread::scope(|scope| scope.spawn(poll).join().unwrap());
    }
}
