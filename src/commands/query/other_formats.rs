//! Profilers' formats that we don't read: how each starts, and how to convert it.

const TO_PPROF: &str = "convert it with `go tool pprof -proto PROGRAM FILE >profile.pb.gz`";
const FROM_THE_PROFILER: &str = "have its profiler write folded stacks or pprof instead";

/// Its name, its possible first bytes, and the way out.
const BY_START: [(&str, &[&[u8]], &str); 15] = [
    ("perf's own format", &[b"PERFILE2", b"2ELIFREP"], "use `perf script -i FILE | sojourn report -`"),
    ("a legacy pprof CPU profile", &[b"\0\0\0\0\0\0\0\0\x03\0\0\0", b"\0\0\0\0\x03\0\0\0"], TO_PPROF),
    ("a legacy pprof heap profile", &[b"heap profile:", b"--- heapz"], TO_PPROF),
    ("a legacy pprof contention profile", &[b"--- contention", b"--- mutex"], TO_PPROF),
    ("a legacy pprof thread profile", &[b"goroutine profile: ", b"threadcreate profile: ", b"--- threadz"], TO_PPROF),
    (
        "jemalloc's heap profile",
        &[b"heap_v2/"],
        "use `jeprof --collapsed PROGRAM FILE | sojourn report --unit bytes -`",
    ),
    ("Go's execution trace", &[b"go 1."], "convert it with `go tool trace -pprof=sync FILE >profile.pb.gz`"),
    ("a Flight Recorder file", &[b"FLR\0"], "convert it with async-profiler's `jfrconv -o collapsed FILE stacks.txt`"),
    ("bpftrace's output", &[b"Attaching ", b"@[\n"], "use `stackcollapse-bpftrace.pl FILE | sojourn report -`"),
    ("Callgrind's output, which has no stacks", &[b"# callgrind format"], FROM_THE_PROFILER),
    ("an SVG or HTML page", &[b"<?xml", b"<svg", b"<!DOCTYPE"], "pass the stacks that it was drawn from"),
    ("packed with zstd", &[b"\x28\xb5\x2f\xfd"], "use `zstd -dc FILE | sojourn report -`"),
    ("packed with xz", &[b"\xfd7zXZ\0"], "use `xz -dc FILE | sojourn report -`"),
    ("packed with bzip2", &[b"BZh91AY"], "use `bzip2 -dc FILE | sojourn report -`"),
    ("a zip archive", &[b"PK\x03\x04"], "unpack it with `unzip FILE`"),
];

/// Its name, a key near the start or the end of its JSON, and the way out.
const BY_KEY: [(&str, &str, &str); 4] = [
    ("speedscope's JSON", "speedscope.app", "have its profiler write folded stacks, as with `py-spy record -f raw`"),
    ("V8's CPU profile", "\"callFrame\"", "use `sojourn record -- node PROGRAM`, which names JavaScript's functions"),
    ("Chrome's trace", "\"traceEvents\"", "convert it with FlameGraph's `stackcollapse-chrome-tracing.py FILE`"),
    ("the Firefox Profiler's JSON", "\"preprocessedProfileVersion\"", FROM_THE_PROFILER),
];

/// Why it can't be read, if it is in one of these.
pub fn refusal(bytes: &[u8]) -> Option<String> {
    let start = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes).trim_ascii_start();
    let by_start = BY_START.iter().find(|(_, starts, _)| starts.iter().any(|it| start.starts_with(it)));
    let by_key = || {
        let is_json = start.first().is_some_and(|it| b"{[".contains(it))
            && start.trim_ascii_end().last().is_some_and(|it| b"}]".contains(it));
        let ends = String::from_utf8_lossy(
            &[&start[..start.len().min(4096)], &start[start.len().saturating_sub(4096)..]].concat(),
        )
        .into_owned();
        let known = BY_KEY.iter().find(|(_, key, _)| ends.contains(key)).map(|&(name, _, way)| (name, way));
        is_json.then(|| known.unwrap_or(("JSON", FROM_THE_PROFILER)))
    };
    by_start.map(|&(name, _, way)| (name, way)).or_else(by_key).map(|(name, way)| format!("it is {name}; {way}"))
}
