//! Whose code a frame is: the user's own, a dependency's, or the platform's.
//!
//! It goes by names and paths alone, so a profile that was read from a file gets the same answers.

use crate::{Frame, FrameKind};

/// In the order in which a person would look at them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Origin {
    Own,
    Dependency,
    /// An interpreter, a virtual machine, a standard library, or one of our markers.
    Runtime,
    Kernel,
}

const RUNTIME_FOLDERS: &[&str] = &[
    "/usr/include/",
    "/include/c++/",
    "/rustc/",
    "/rust/deps/",
    "/.rustup/",
    "/lib/python3",
    "/lib64/python3",
    "/lib/ruby/",
    "/usr/share/ruby/",
    "-linux-gnu/ruby/",
    "/src/runtime/",
    "/src/internal/bytealg/",
];
const DEPENDENCY_FOLDERS: &[&str] = &[
    "/site-packages/",
    "/dist-packages/",
    "/node_modules/",
    "/usr/share/nodejs/",
    "/registry/src/",
    "/git/checkouts/",
    "/pkg/mod/",
    "/vendor/",
    "/third_party/",
    "/gems/",
    "/vendor_ruby/",
    "/usr/share/php/",
    "/wp-includes/",
    "/wp-admin/",
    "/wp-blog-header.php",
    "/wp-config.php",
    "/wp-load.php",
    "/wp-settings.php",
];
/// How the names of their files begin.
#[rustfmt::skip]
const RUNTIME_LIBRARIES: &[&str] = &[
    "libc.", "libc-", "libm.", "libm-", "libpthread", "librt", "libdl", "libstdc++", "libc++", "libgcc_s", "ld-",
    "[vdso]", "libpython", "libnode.", "libuv.", "libv8", "libjvm.", "libjli.", "libjava.", "libnio.", "libnet.",
    "libzip.", "libjimage.", "libruby", "libphp", "opcache.so",
];
#[rustfmt::skip]
const GO_PACKAGES: [&str; 44] = [
    "archive", "bufio", "bytes", "cmp", "compress", "container", "context", "crypto", "database", "debug", "embed",
    "encoding", "errors", "expvar", "flag", "fmt", "go", "hash", "html", "image", "index", "internal", "io", "iter",
    "log", "maps", "math", "mime", "net", "os", "path", "reflect", "regexp", "runtime", "slices", "sort", "strconv",
    "strings", "sync", "syscall", "text", "time", "unicode", "unique",
];
/// The rest go by how a function's name begins.
#[rustfmt::skip]
const RUNTIME_NAMES: [&str; 13] = [
    "java.", "javax.", "jdk.", "sun.", "com.sun.", "kotlin.", "scala.", "std::", "core::", "alloc::", "__gnu_cxx::",
    "pthread_", "__",
];
/// A jar has no path here, so Java's are known by their packages.
#[rustfmt::skip]
const DEPENDENCY_NAMES: [&str; 58] = [
    "jakarta.", "kotlinx.", "akka.", "groovy.", "clojure.", "reactor.", "okhttp3.", "okio.", "retrofit2.", "feign.",
    "oracle.", "redis.clients.", "ch.qos.", "software.amazon.", "net.bytebuddy.", "org.apache.", "org.springframework.",
    "org.eclipse.", "org.hibernate.", "org.postgresql.", "org.mariadb.", "org.h2.", "org.slf4j.", "org.jboss.",
    "org.glassfish.", "org.codehaus.", "org.xnio.", "org.jooq.", "org.quartz.", "com.zaxxer.", "com.mchange.",
    "com.mysql.", "com.mongodb.", "com.microsoft.", "com.google.", "com.fasterxml.", "com.amazonaws.", "com.rabbitmq.",
    "io.netty.", "io.grpc.", "io.vertx.", "io.undertow.", "io.quarkus.", "io.micronaut.", "io.micrometer.",
    "io.lettuce.", "io.opentelemetry.", "tokio::", "mio::", "hyper::", "futures_", "parking_lot", "crossbeam_",
    "rayon", "hashbrown::", "absl::", "boost::", "folly::",
];
/// What a static program has of its C library at the ends of a waiting stack.
#[rustfmt::skip]
const C_FUNCTIONS: [&str; 38] = [
    "_start", "start_thread", "clone", "clone3", "libc_start_main_stage2", "syscall", "read", "write", "readv",
    "writev", "recv", "recvfrom", "recvmsg", "send", "sendto", "sendmsg", "accept", "accept4", "connect", "poll",
    "ppoll", "select", "epoll_wait", "epoll_pwait", "sleep", "usleep", "nanosleep", "clock_nanosleep", "sem_wait",
    "sem_timedwait", "waitpid", "fsync", "fdatasync", "flock", "malloc", "free", "memcpy", "memset",
];

const TOP_LEVELS: [&str; 3] = ["<module>", "<main>", "<top (required)>"];

/// PostgreSQL is its own code, but every one of its waits passes through these.
#[rustfmt::skip]
const POSTGRES_WAITS: [&str; 7] =
    ["WaitEventSet", "WaitLatch", "ProcSleep", "LockAcquire", "LWLockAcquire", "PGSemaphore", "pg_usleep"];

/// .NET's native libraries.
const DOTNET_LIBRARIES: [&str; 5] = ["libcoreclr.", "libclr", "libhostfxr.", "libhostpolicy.", "libSystem."];
/// In place of a source: the runtime itself, and an assembly that is emitted at run time, such as one of proxies.
const DOTNET_MODULES: [&str; 2] = ["libcoreclr.so", "RefEmit_InMemoryManifestModule"];
/// A published application has all its assemblies in one folder, so they are known by their namespaces.
const DOTNET_RUNTIME_NAMES: [&str; 5] = ["System.", "Interop.", "Internal.", "Microsoft.Win32.", "Microsoft.FSharp."];
#[rustfmt::skip]
const DOTNET_DEPENDENCY_NAMES: [&str; 36] = [
    "Microsoft.", "Azure.", "Amazon.", "Google.", "Grpc.", "Newtonsoft.", "Npgsql.", "MySql.", "MySqlConnector.",
    "MongoDB.", "Oracle.", "StackExchange.", "Pipelines.Sockets.", "Dapper.", "NHibernate.", "Serilog.", "NLog.",
    "log4net.", "Polly.", "AutoMapper.", "Autofac.", "Castle.", "MediatR.", "MassTransit.", "RabbitMQ.", "Confluent.",
    "Hangfire.", "Quartz.", "Orleans.", "Akka.", "OpenTelemetry.", "Prometheus.", "FluentValidation.", "Swashbuckle.",
    "MessagePack.", "Yarp.",
];

fn starts_with_any(text: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| text.starts_with(start))
}

fn is_script(file: &str) -> bool {
    [".py", ".js", ".rb", ".ru", ".php"].iter().any(|extension| file.ends_with(extension))
}

fn is_interpreter(program: &str) -> bool {
    let mut versions =
        ["python", "ruby", "php", "php-fpm", "php-cgi"].into_iter().filter_map(|it| program.strip_prefix(it));
    versions.any(|rest| rest.chars().next().is_none_or(|first| first.is_ascii_digit()))
        || matches!(program, "node" | "nodejs" | "java")
}

fn of_go_function(name: &str, file: &str) -> Origin {
    match name.split(['/', '.']).next().unwrap_or_default() {
        "main" => Origin::Own,
        // A module's path begins with a host, such as `go.uber.org`.
        "go" if !name.starts_with("go/") => Origin::Dependency,
        first if GO_PACKAGES.contains(&first) && !file.contains("@v") => Origin::Runtime,
        // Assembly has no package in its name.
        _ if starts_with_any(file, &["runtime/", "internal/"]) => Origin::Runtime,
        _ if file.contains("@v") || file.starts_with("vendor/") => Origin::Dependency,
        _ => of_path(file).unwrap_or(Origin::Own),
    }
}

fn is_dotnet(file: &str) -> bool {
    [".dll", ".exe", ".cs", ".fs", ".vb"].iter().any(|extension| file.ends_with(extension))
        || DOTNET_MODULES.contains(&file)
}

/// `file` is its source, or else its assembly.
fn of_dotnet_method(name: &str, file: &str) -> Origin {
    let is_runtimes =
        DOTNET_MODULES.contains(&file) || file.contains("/Microsoft.NETCore.App/") || name.ends_with(".<Main>");
    match name {
        _ if is_runtimes || starts_with_any(name, &DOTNET_RUNTIME_NAMES) => Origin::Runtime,
        _ if starts_with_any(name, &DOTNET_DEPENDENCY_NAMES) || file.contains("/.nuget/") => Origin::Dependency,
        _ => Origin::Own,
    }
}

fn of_path(path: &str) -> Option<Origin> {
    let is_in = |folders: &[&str]| folders.iter().any(|folder| path.contains(folder));
    match path {
        _ if is_in(DEPENDENCY_FOLDERS) => Some(Origin::Dependency),
        _ if is_in(RUNTIME_FOLDERS) || starts_with_any(path, &["node:", "<frozen ", "<internal"]) => {
            Some(Origin::Runtime)
        }
        _ => None,
    }
}

fn of_name(name: &str) -> Option<Origin> {
    match name.trim_start_matches('<') {
        name if starts_with_any(name, &RUNTIME_NAMES) || C_FUNCTIONS.contains(&name) => Some(Origin::Runtime),
        // The JVM and frameworks generate these, to lead to a lambda or through a proxy.
        name if name.contains("$$") => Some(Origin::Runtime),
        name if starts_with_any(name, &DEPENDENCY_NAMES) => Some(Origin::Dependency),
        _ => None,
    }
}

impl Frame {
    pub fn origin(&self) -> Origin {
        if self.kind == FrameKind::Kernel {
            return Origin::Kernel;
        }
        let (program, path) = self.binary.as_ref().map_or(("", ""), |binary| (binary.file_name(), &*binary.path));
        if self.name.starts_with('[') || is_interpreter(program) || starts_with_any(program, RUNTIME_LIBRARIES) {
            return Origin::Runtime;
        }
        if program == "dotnet" || starts_with_any(program, &DOTNET_LIBRARIES) {
            return Origin::Runtime;
        }
        // The linker's stub for a call into a library.
        if self.name.ends_with("@plt") {
            return Origin::Runtime;
        }
        if program == "postgres" && starts_with_any(&self.name, &POSTGRES_WAITS) {
            return Origin::Dependency;
        }
        let is_library = program.contains(".so") || program.ends_with(".node");
        // A library of the user's may lie in a `lib` too, but then it mostly has its lines.
        let is_installed =
            starts_with_any(path, &["/usr/lib", "/lib"]) || (path.contains("/lib") && self.file.is_none());
        let of_library = || of_path(path).or(is_installed.then_some(Origin::Dependency)).filter(|_| is_library);
        let found = match self.file.as_deref() {
            Some(file) if file.ends_with(".go") || file.ends_with(".s") => Some(of_go_function(&self.name, file)),
            Some(file) if self.binary.is_none() && is_dotnet(file) => Some(of_dotnet_method(&self.name, file)),
            None if self.name.starts_with("dynamicClass.") => Some(Origin::Runtime),
            // What pip and RubyGems write to start a package's command.
            Some(file) if TOP_LEVELS.contains(&&*self.name) && file.contains("/bin/") && !is_script(file) => {
                Some(Origin::Dependency)
            }
            // A front controller only starts a framework.
            Some(file) if &*self.name == "{main}" && file.ends_with("/index.php") => Some(Origin::Dependency),
            // Before 3.3, Ruby doesn't say who generated it. That is mostly a library.
            Some("(eval)") => Some(Origin::Dependency),
            // Scripts may call their functions anything.
            Some(file) if self.binary.is_none() && file.contains(['/', ':', '<']) => of_path(file),
            Some(file) if self.binary.is_none() && is_script(file) => None,
            Some(file) => of_library().or(of_path(file)).or(of_name(&self.name)),
            None if starts_with_any(&self.name, &["runtime.", "syscall.", "sync.", "internal/"]) => {
                Some(Origin::Runtime)
            }
            None => of_library().or(of_name(&self.name)),
        };
        found.unwrap_or(Origin::Own)
    }

    /// Whether it is native code of one of these interpreters.
    pub fn is_in_php_or_ruby(&self) -> bool {
        let program = self.binary.as_ref().map_or("", |binary| binary.file_name());
        let is_library = starts_with_any(program, &["libruby", "libphp", "opcache.so"]);
        is_library || (is_interpreter(program) && starts_with_any(program, &["php", "ruby"]))
    }

    /// Whether it is more than `binary+0xOFFSET`, or a marker.
    pub fn has_name(&self) -> bool {
        let offset = self.binary.as_ref().and_then(|binary| self.name.strip_prefix(binary.file_name()));
        !self.name.starts_with('[') && !offset.is_some_and(|offset| offset.starts_with("+0x"))
    }
}

#[cfg(test)]
mod tests {
    use super::Origin::*;
    use super::*;
    use crate::BinaryInfo;

    #[test]
    fn code_is_known_by_its_binary_its_source_or_its_name() {
        for (name, file, binary, expected) in [
            ("parse", "/home/a/src/parse/parse.c", "/app/shop", Own),
            ("parse", "", "/app/shop", Own),
            ("XactLockTableWait", "", "/usr/lib/postgresql/15/bin/postgres", Own),
            ("price", "/src/price.c", "/opt/shop/lib/libshop.so", Own),
            ("PQgetResult", "", "/usr/lib/x86_64-linux-gnu/libpq.so.5.15", Dependency),
            ("deflate", "./deflate.c", "/usr/lib/x86_64-linux-gnu/libz.so.1", Dependency),
            ("read", "../sysdeps/read.c", "/usr/lib/x86_64-linux-gnu/libc.so.6", Runtime),
            ("nanosleep", "", "/app/static", Runtime),
            ("strlen@plt", "", "/app/shop", Runtime),
            ("std::vector<int>::size", "/usr/include/c++/12/bits/stl_vector.h", "/app/shop", Runtime),
            ("core::ptr::read", "/rustc/1234/library/core/src/ptr/mod.rs", "/app/shop", Runtime),
            ("<std::sync::Mutex<T>>::lock", "", "/app/shop", Runtime),
            ("<tokio::runtime::Runtime>::block_on", "", "/app/shop", Dependency),
            ("sync/atomic.(*Int32).Add", "/opt/go/src/sync/atomic/type.go", "/app/shop", Runtime),
            ("strings.Index", "strings/strings.go", "/app/shop", Runtime),
            ("indexbytebody", "internal/bytealg/indexbyte_amd64.s", "/app/shop", Runtime),
            ("shop/db.Query", "shop/db/db.go", "/app/shop", Own),
            ("example.com/shop.Price", "/home/a/src/shop/price.go", "/app/shop", Own),
            ("go.uber.org/zap.New", "go.uber.org/zap@v1.2.0/logger.go", "/app/shop", Dependency),
            ("python3.11+0x1e0340", "", "/usr/bin/python3.11", Runtime),
            ("Condition.wait", "/usr/lib/python3.11/threading.py", "", Runtime),
            ("QuerySet.get", "/venv/lib/python3.11/site-packages/django/db/models/query.py", "", Dependency),
            ("__init__", "/app/cart.py", "", Own),
            ("read", "cart.py", "", Own),
            ("handle", "", "/opt/python-tools/bin/python-proxy", Own),
            ("listOnTimeout", "node:internal/timers", "", Runtime),
            ("handle", "/app/node_modules/express/lib/router/layer.js", "", Dependency),
            ("java.lang.Thread.run", "Thread.java", "", Runtime),
            ("Shop$$Lambda.run", "", "", Runtime),
            ("com.zaxxer.hikari.pool.HikariPool.getConnection", "HikariPool.java", "", Dependency),
            ("com.example.Shop.checkout", "Shop.java", "", Own),
            ("usleep", "<internal>", "", Runtime),
            ("{main}", "/srv/blog/index.php", "", Dependency),
            ("Racc::Parser#do_parse", "(eval)", "", Dependency),
            ("php-fpm8.2+0x32e730", "", "/usr/sbin/php-fpm8.2", Runtime),
            ("WP_Query::get_posts", "/srv/blog/wp-includes/class-wp-query.php", "", Dependency),
            ("related_posts", "/srv/blog/wp-content/plugins/related.php", "", Own),
            ("Kernel#loop", "<internal:kernel>", "", Runtime),
            ("Net::HTTP#request", "/usr/lib/ruby/3.1.0/net/http.rb", "", Runtime),
            ("Sinatra::Base#call", "/usr/local/bundle/gems/sinatra-4.1.1/lib/sinatra/base.rb", "", Dependency),
            ("<main>", "/usr/bin/puma", "", Dependency),
            ("read", "cart.rb", "", Own),
            ("Shop.Cart.Total", "/src/Shop/Cart.cs", "", Own),
            ("Shop.Cart.Total", "/app/Shop.dll", "", Own),
            ("System.Linq.Enumerable.Sum", "/app/System.Linq.dll", "", Runtime),
            ("Monitor_Wait", "libcoreclr.so", "", Runtime),
            ("dynamicClass.lambda_method7", "", "", Runtime),
            ("Npgsql.NpgsqlCommand.ExecuteReader", "/_/src/Npgsql/NpgsqlCommand.cs", "", Dependency),
            ("[truncated]", "", "", Runtime),
        ] {
            let binary = (!binary.is_empty()).then(|| BinaryInfo { path: binary.into(), ..Default::default() }.into());
            let file = (!file.is_empty()).then(|| file.into());
            assert_eq!(Frame { file, binary, ..Frame::named(name, FrameKind::User) }.origin(), expected, "{name}");
        }
    }
}
