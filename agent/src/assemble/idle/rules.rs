//! What the functions of runtimes, standard libraries and well-known servers say of a wait beneath them.
//!
//! These only shorten the way. A wait under none of them is judged by [how its threads behave](super::history).

use Role::*;
use sojourn_model::{Frame, FrameKind, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The thread has nothing to do, unless the program's own code is further in.
    Rest,
    /// Of the next five, the outermost below the program's own code says what kind of thing is awaited.
    Mutex,
    /// It may count free resources, or jobs.
    Semaphore,
    /// A condition variable or a queue, which may bring anything.
    Condition,
    /// Another thread's result.
    Future,
    /// The kernel sees only a futex or a poll, but the wait is for this.
    Means(Reason),
    /// The same, where it always holds work up.
    Stalls(Reason),
    /// All further in serves one request.
    Handler,
    /// All further in is a pool's job, which may also be a loop that never ends.
    Job,
    /// All further in is called by an event loop.
    Callback,
    /// Its event loop serves no requests of its own.
    WorkerThread,
}

/// A function's name, in which `*` stands for any text; a part of its source's or its binary's path; and its role.
pub type Rule = (&'static str, &'static str, Role);

const NATIVE: &[Rule] = &[
    ("*pthread_mutex_*", "", Mutex),
    ("*pthread_rwlock_*", "", Mutex),
    ("*pthread_barrier_wait", "", Mutex),
    ("*lll_lock_wait*", "", Mutex),
    ("__cxa_guard_acquire", "", Mutex),
    ("*pthread_cond_*", "", Condition),
    ("*sem_*wait*", "libc", Condition),
    ("sem_*wait", "", Condition),
    ("*pthread_*join*", "", Means(Reason::Child)),
    ("std::*future*wait*", "", Future),
    ("*::Mutex::Lock*", "", Mutex),
    ("gomp_thread_start", "", Rest),
    ("PQgetResult", "", Stalls(Reason::Network)),
    ("curl_easy_perform", "", Stalls(Reason::Network)),
    // Rust
    ("*::*_contended", "", Mutex),
    ("*RawMutex*", "", Mutex),
    ("*RawRwLock*", "", Mutex),
    ("*Condvar*::wait*", "", Condition),
    ("*rayon_core::sleep::*", "", Rest),
    ("*tokio::runtime::*::park*", "", Rest),
    ("*tokio::runtime::scheduler::*::run_task*", "", Callback),
    // CPython's own queue waits on what is otherwise a lock.
    ("take_gil", "", Stalls(Reason::Gil)),
    ("*", "/_queue.", Condition),
    ("_queue_SimpleQueue_get*", "", Condition),
    // HotSpot
    ("ObjectMonitor::enter*", "", Mutex),
    ("SafepointSynchronize::block", "", Stalls(Reason::Gc)),
    ("MemAllocator::*", "", Stalls(Reason::Gc)),
    ("*Heap::mem_allocate*", "", Stalls(Reason::Gc)),
    ("JVM_GC", "", Stalls(Reason::Gc)),
    // Node.js
    ("v8::internal::Heap::CollectGarbage", "", Stalls(Reason::Gc)),
    ("node::SyncProcessRunner::*", "", Stalls(Reason::Child)),
    ("node::worker::Worker::Run", "", WorkerThread),
    // PHP runs a script for each request, unless it is the command line's.
    ("php_execute_script*", "php-fpm", Handler),
    ("php_execute_script*", "php-cgi", Handler),
    ("php_execute_script*", "libphp", Handler),
    // PostgreSQL waits for everything in one function.
    ("ProcSleep", "postgres", Stalls(Reason::Lock)),
    ("LWLockAcquire*", "postgres", Stalls(Reason::Lock)),
    ("pg_sleep", "postgres", Means(Reason::Sleep)),
    ("CheckpointWriteDelay", "postgres", Rest),
    ("vacuum_delay_point", "postgres", Rest),
    ("PortalRun", "postgres", Handler),
    ("CommitTransactionCommand", "postgres", Handler),
    // Redis and nginx
    ("processCommand", "", Callback),
    ("ngx_http_core_*_phase*", "", Callback),
];

const GO: &[Rule] = &[
    ("runtime.lock*", "", Mutex),
    ("runtime.stopTheWorld*", "", Stalls(Reason::Gc)),
    ("runtime.note*sleep*", "", Rest),
    ("runtime.find?unnable", "", Rest),
    ("runtime.netpoll", "", Rest),
    ("runtime.sysmon", "", Rest),
    ("net/http.serverHandler.ServeHTTP", "", Handler),
    ("google.golang.org/grpc.(*Server).processUnaryRPC", "", Handler),
];

/// Before 3.11 a name lacks its class.
const CPYTHON: &[Rule] = &[
    ("*wait", "/threading.py", Condition),
    ("*acquire", "/threading.py", Semaphore),
    ("*join", "/threading.py", Means(Reason::Child)),
    ("_shutdown", "/threading.py", Rest),
    ("*put", "/queue.py", Stalls(Reason::Lock)),
    ("*result", "/concurrent/futures/_base.py", Future),
    ("_worker", "/concurrent/futures/thread.py", Rest),
    ("*run", "/concurrent/futures/thread.py", Job),
    ("_process_worker", "/concurrent/futures/process.py", Rest),
    ("worker", "/multiprocessing/pool.py", Rest),
    ("*_run_once", "/asyncio/base_events.py", Rest),
    ("*_run", "/asyncio/events.py", Callback),
    ("*run", "/asyncio/runners.py", Callback),
    ("*serve_forever", "/socketserver.py", Rest),
    ("*finish_request", "/socketserver.py", Job),
    ("*handle_one_request", "/http/server.py", Handler),
    ("*handle_request", "/gunicorn/workers/", Handler),
    ("*get_response", "/django/core/handlers/", Handler),
    ("*wsgi_app", "/flask/app.py", Handler),
    ("*trace_task", "/celery/app/trace.py", Handler),
    ("*_read_status", "/http/client.py", Stalls(Reason::Network)),
    // These ask a server for the next job, and so look like a wait for its reply.
    ("*b?pop", "/redis/", Rest),
    ("*xread*", "/redis/", Rest),
    ("*listen", "/redis/", Rest),
];

const JVM: &[Rule] = &[
    ("java.util.concurrent.locks.*Lock*.lock*", "", Mutex),
    ("java.util.concurrent.locks.*Lock*.tryLock*", "", Mutex),
    ("java.util.concurrent.locks.StampedLock.*Lock", "", Mutex),
    ("java.util.concurrent.Semaphore.*cquire*", "", Semaphore),
    ("java.util.concurrent.*.await*", "", Condition),
    ("java.util.concurrent.*Queue.take", "", Condition),
    ("java.util.concurrent.*Queue.poll", "", Condition),
    ("java.util.concurrent.*Queue.put", "", Stalls(Reason::Lock)),
    ("java.util.concurrent.*Future*.get", "", Future),
    ("java.util.concurrent.*.join", "", Future),
    ("java.lang.Object.wait*", "", Condition),
    ("java.lang.Thread.sleep*", "", Means(Reason::Sleep)),
    ("java.lang.Thread.join", "", Means(Reason::Child)),
    ("java.lang.ProcessImpl.waitFor", "", Means(Reason::Child)),
    ("*.ThreadPoolExecutor.getTask", "", Rest),
    ("*.ThreadPoolExecutor.runWorker", "", Job),
    ("java.util.concurrent.ForkJoinPool.awaitWork", "", Rest),
    ("java.util.concurrent.ForkJoinTask.doExec", "", Job),
    ("com.sun.net.httpserver.Filter$Chain.doFilter", "", Handler),
    ("*.servlet.http.HttpServlet.service", "", Handler),
    ("org.apache.catalina.core.ApplicationFilterChain.doFilter", "", Handler),
    ("org.eclipse.jetty.server.Server.handle", "", Handler),
    ("io.grpc.stub.ServerCalls$*", "", Handler),
    ("io.netty.channel.AbstractChannelHandlerContext.*Channel*", "", Callback),
    ("io.netty.util.concurrent.AbstractEventExecutor.safeExecute", "", Callback),
];

const PHP: &[Rule] = &[
    ("flock", Frame::INTERNAL, Mutex),
    ("sem_acquire", Frame::INTERNAL, Stalls(Reason::Lock)),
    ("curl_exec", Frame::INTERNAL, Stalls(Reason::Network)),
    ("mysqli*", Frame::INTERNAL, Stalls(Reason::Network)),
    ("Redis::b*op*", Frame::INTERNAL, Rest),
    ("Redis::*subscribe", Frame::INTERNAL, Rest),
    (r"Illuminate\Queue\Worker::daemon", "", Rest),
    (r"Illuminate\Queue\Worker::runJob", "", Handler),
    (r"Illuminate\Foundation\Http\Kernel::handle", "", Handler),
    (r"Symfony\Component\Messenger\Worker::run", "", Rest),
    (r"Symfony\Component\Messenger\Worker::handleMessage", "", Handler),
    (r"Symfony\Component\HttpKernel\HttpKernel::handle", "", Handler),
];

const RUBY: &[Rule] = &[
    ("Puma::Configuration::ConfigMiddleware#call", "", Handler),
    ("Unicorn::HttpServer#process_client", "", Handler),
    ("WEBrick::HTTPServer#service", "", Handler),
    ("Rails::Engine#call", "", Handler),
    ("Sinatra::Base#call", "", Handler),
    ("Sidekiq::Processor#process", "", Handler),
    ("Sidekiq::Processor#fetch", "", Rest),
    ("Concurrent::RubyThreadPoolExecutor::Worker#run_task", "", Job),
    ("ConnectionPool::TimedStack#pop", "", Stalls(Reason::Lock)),
    ("ActiveRecord::ConnectionAdapters::ConnectionPool#checkout", "", Stalls(Reason::Lock)),
    ("Net::BufferedIO#rbuf_fill", "", Stalls(Reason::Network)),
];

/// These count only as the innermost of Ruby's frames: a block that `synchronize` runs holds the lock already.
const INNERMOST_IN_RUBY: &[Rule] = &[
    ("Thread::Mutex#sleep", "", Condition),
    ("Thread::Mutex#*", "", Mutex),
    ("Monitor#wait_for_cond", "", Condition),
    ("Monitor#*", "", Mutex),
    ("Thread::ConditionVariable#wait", "", Condition),
    ("Thread::*Queue#pop", "", Condition),
    ("Thread::SizedQueue#push", "", Stalls(Reason::Lock)),
    ("Ractor*", "<internal", Condition),
    ("Thread#value", "", Future),
    ("Thread#join", "", Means(Reason::Child)),
    ("Thread.stop", "", Condition),
    ("Process*.wait*", "<internal", Means(Reason::Child)),
    ("Kernel?system", "", Means(Reason::Child)),
    ("Kernel?sleep", "", Means(Reason::Sleep)),
];

/// The JIT may inline any of these but the runtime's own entry points, so those are listed too.
const DOTNET: &[Rule] = &[
    ("[gc]", "", Stalls(Reason::Gc)),
    ("GCInterface_*Collect*", "", Stalls(Reason::Gc)),
    ("Monitor_*Enter*", "", Mutex),
    ("Monitor_Wait", "", Condition),
    ("WaitHandle_*", "", Condition),
    ("ThreadNative_Sleep", "", Means(Reason::Sleep)),
    ("ThreadNative_Join", "", Means(Reason::Child)),
    ("System.Threading.Monitor.*Enter*", "", Mutex),
    ("System.Threading.*Lock*.*Enter*", "", Mutex),
    ("System.Threading.Monitor.*Wait", "", Condition),
    ("System.Threading.WaitHandle.*", "", Condition),
    ("System.Threading.ManualResetEventSlim.Wait", "", Condition),
    ("System.Threading.CountdownEvent.Wait", "", Future),
    ("System.Threading.SemaphoreSlim.Wait*", "", Semaphore),
    ("System.Threading.Tasks.Task.*Wait*", "", Future),
    ("System.Threading.Thread.Sleep*", "", Means(Reason::Sleep)),
    ("System.Threading.Thread.Join*", "", Means(Reason::Child)),
    ("System.Diagnostics.Process*.WaitForExit*", "", Means(Reason::Child)),
    ("System.Collections.Concurrent.BlockingCollection<T>.*Take*", "", Condition),
    ("System.Collections.Concurrent.BlockingCollection<T>.*Add*", "", Stalls(Reason::Lock)),
    // A blocking call on a socket or an `HttpClient` waits for an event that another thread sets.
    ("System.Net.Sockets.SocketAsyncContext.Accept", "", Rest),
    ("System.Net.Sockets.SocketAsyncContext.PerformSyncOperation*", "", Means(Reason::Network)),
    ("System.Net.Http.HttpClient.Send", "", Stalls(Reason::Network)),
    ("System.GC.WaitForFullGC*", "", Rest),
    ("System.Threading.LowLevelLifoSemaphore.Wait*", "", Rest),
    ("System.Threading.PortableThreadPool.GateThread.GateThreadStart", "", Rest),
    ("System.Threading.TimerQueue.TimerThread", "", Rest),
    ("System.Net.Sockets.SocketAsyncEngine.EventLoop", "", Rest),
    ("Microsoft.Extensions.Hosting.*HostExtensions.Run", "", Rest),
    ("Microsoft.AspNetCore.Builder.WebApplication.Run", "", Rest),
    // The compiler writes this entry point, which waits for an async `Main`.
    ("*.<Main>", "", Rest),
    ("System.Threading.ThreadPoolWorkQueue.Dispatch*", "", Job),
    ("Microsoft.AspNetCore.*.HttpProtocol.ProcessRequests*", "", Handler),
    ("Microsoft.AspNetCore.*Middleware*.Invoke*", "", Handler),
    ("Microsoft.AspNetCore.Mvc.Infrastructure.*", "", Handler),
];

/// JavaScript runs only when its event loop calls it.
const V8: &[Rule] = &[("*", "", Callback)];

/// `*` stands for any text, and `?` for any one byte.
fn matches(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.as_bytes(), name.as_bytes());
    let (mut at, mut taken, mut last_star) = (0, 0, None);
    while taken < name.len() {
        match (pattern.get(at), last_star) {
            (Some(b'*'), _) => (at, last_star) = (at + 1, Some((at + 1, taken))),
            (Some(&byte), _) if byte == b'?' || byte == name[taken] => (at, taken) = (at + 1, taken + 1),
            (_, Some((after, from))) => (at, taken, last_star) = (after, from + 1, Some((after, from + 1))),
            (_, None) => return false,
        }
    }
    pattern[at..].iter().all(|&byte| byte == b'*')
}

pub fn role(frame: &Frame) -> Option<Role> {
    let rules = match frame.kind {
        FrameKind::User => NATIVE,
        FrameKind::Go => GO,
        FrameKind::CPython => CPYTHON,
        FrameKind::Jvm => JVM,
        FrameKind::V8 => V8,
        FrameKind::DotNet => DOTNET,
        FrameKind::Kernel => return None,
        FrameKind::Php => PHP,
        FrameKind::Ruby => RUBY,
    };
    first_match(rules, frame)
}

pub fn first_match(rules: &[Rule], frame: &Frame) -> Option<Role> {
    let path = frame.binary.as_ref().map(|binary| &*binary.path).or(frame.file.as_deref()).unwrap_or_default();
    rules.iter().find(|(name, within, _)| path.contains(within) && matches(name, &frame.name)).map(|rule| rule.2)
}

/// A stripped CPython has no names for its two kinds of lock. But it takes the GIL with a mutex and a condition
/// variable, and every other lock with a semaphore. `primitive` is what `caller` called in the C library.
pub fn role_in_cpython(primitive: &Frame, caller: &Frame) -> Option<Role> {
    let program = caller.binary.as_ref()?.file_name();
    if !program.trim_start_matches("lib").starts_with("python") {
        return None;
    }
    match &*primitive.name {
        name if name.contains("sem_") || caller.name.contains("PyThread_acquire_lock") => Some(Mutex),
        name if name.contains("pthread_cond_") || name.contains("pthread_mutex_") => Some(Stalls(Reason::Gil)),
        _ => None,
    }
}

/// `stack` is leaf first. A stripped Ruby has no name for taking the GVL. But that is all that it uses the C library's
/// locks for, outside its methods that wait.
pub fn role_in_ruby<'a>(mut stack: impl Iterator<Item = &'a Frame>) -> Option<Role> {
    let (mut callee, mut has_lock) = ("", false);
    let innermost = stack.find(|frame| {
        has_lock |=
            (callee.contains("pthread_cond_") || callee.contains("pthread_mutex_")) && frame.is_in_php_or_ruby();
        callee = &frame.name;
        frame.kind == FrameKind::Ruby
    })?;
    first_match(INNERMOST_IN_RUBY, innermost).or(has_lock.then_some(Stalls(Reason::Gil)))
}

/// Where managed code waits in a helper of the runtime that has no name, it is for a lock: that of a method which another thread
/// is compiling, or of a class which another is initializing.
pub fn role_in_dotnet(callee: &Frame, caller: &Frame) -> Option<Role> {
    let is_managed = caller.kind == FrameKind::DotNet && caller.file.as_deref() != Some("libcoreclr.so");
    (is_managed && callee.binary.as_ref()?.file_name() == "libcoreclr.so").then_some(Mutex)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_pattern_matches_what_its_stars_are_filled_with_and_nothing_shorter(
            parts in proptest::collection::vec(("[ab]{1,3}", "[ab]{0,4}"), 1..4)
        ) {
            let pattern: String = parts.iter().map(|(fixed, _)| format!("{fixed}*")).collect();
            let filled: String = parts.iter().map(|(fixed, any)| format!("{fixed}{any}")).collect();
            prop_assert!(matches(&pattern, &filled));
            prop_assert!(!matches(&pattern, &pattern.replace('*', "")[1..]));
            let longer = format!("{pattern}c");
            prop_assert!(!matches(&longer, &filled));
        }
    }
}
