//! What people call a program, from its command line. Only that name is kept: any other argument may be a secret.

use sojourn_model::text;
use std::sync::Arc;

/// Names that many programs have, so that the package or the folder says more.
#[rustfmt::skip]
const GENERIC: [&str; 30] = [
    "main", "__main__", "app", "application", "index", "server", "manage", "wsgi", "asgi", "run", "start", "startup",
    "bootstrap", "cli", "www", "src", "dist", "build", "out", "target", "lib", "bin", "srv", "opt", "usr", "current",
    "com", "org", "public", "html",
];
/// They start an application that an argument names, as in `shop.wsgi:application`.
const APPLICATION_SERVERS: [&str; 9] =
    ["gunicorn", "uvicorn", "hypercorn", "daphne", "granian", "waitress-serve", "celery", "flask", "uwsgi"];
/// They start the application of their folder.
#[rustfmt::skip]
const LAUNCHERS: [&str; 17] = [
    "npm", "npm-cli", "npx", "npx-cli", "yarn", "pnpm", "next", "nodemon", "bundle", "rails", "rackup", "puma",
    "unicorn", "sidekiq", "artisan", "falcon", "rake",
];
const EXTENSIONS: [&str; 15] =
    ["py", "pyc", "pyz", "js", "mjs", "cjs", "ts", "mts", "rb", "php", "pl", "dll", "jar", "war", "java"];

/// How an interpreter's options go.
struct Syntax {
    programs: &'static [&'static str],
    /// Options whose value is the next argument.
    valued: &'static [&'static str],
    /// Options that give the code itself, so that there is no script.
    inline: &'static [&'static str],
}

#[rustfmt::skip]
const INTERPRETERS: [Syntax; 7] = [
    Syntax { programs: &["python", "pypy"], valued: &["-W", "-X", "--check-hash-based-pycs"], inline: &["-c"] },
    Syntax {
        programs: &["node", "nodejs"],
        valued: &["-r", "--require", "--import", "--loader", "--experimental-loader", "-C", "--conditions", "--env-file"],
        inline: &["-e", "--eval", "-p", "--print"],
    },
    Syntax {
        programs: &["java"],
        valued: &[
            "-cp", "-classpath", "--class-path", "-p", "--module-path", "--upgrade-module-path", "--add-modules",
            "--limit-modules", "--add-opens", "--add-exports", "--add-reads", "--patch-module", "--source",
            "--enable-native-access",
        ],
        inline: &[],
    },
    Syntax { programs: &["ruby"], valued: &["-I", "-r", "-C", "-E"], inline: &["-e"] },
    Syntax { programs: &["php"], valued: &["-c", "-d", "-z", "-S", "-t"], inline: &["-r"] },
    Syntax { programs: &["perl"], valued: &["-I"], inline: &["-e", "-E"] },
    Syntax { programs: &["dotnet"], valued: &["--depsfile", "--runtimeconfig", "--roll-forward"], inline: &[] },
];

pub(crate) struct CommandLine<'a> {
    /// As in `/proc/PID/cmdline`.
    pub arguments: &'a [u8],
    /// The path that was given to `exec`, which no title overwrites.
    pub started_as: &'a [u8],
    pub folder: &'a [u8],
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

fn is_telling(name: &str) -> bool {
    let is_generic = GENERIC.iter().any(|generic| generic.eq_ignore_ascii_case(name));
    !is_generic && name.starts_with(|first: char| first.is_alphabetic())
}

fn is_dotted_name(text: &str) -> bool {
    let is_identifier = |part: &str| {
        part.starts_with(|first: char| first.is_alphabetic() || first == '_')
            && part.chars().all(|letter| letter.is_alphanumeric() || "_$".contains(letter))
    };
    text.split('.').all(is_identifier)
}

/// `shop-2.4.1-SNAPSHOT.jar` gives `shop`.
fn stem(path: &str) -> &str {
    let name = base_name(path);
    let Some((stem, extension)) = name.rsplit_once('.').filter(|(_, it)| EXTENSIONS.contains(it)) else { return name };
    let is_version = |&(at, _): &(usize, &str)| stem[at + 1..].starts_with(|first: char| first.is_ascii_digit());
    let version = stem.match_indices('-').find(is_version).filter(|_| extension.ends_with("ar"));
    version.map_or(stem, |(at, _)| &stem[..at])
}

/// The innermost folder above `path` whose name says something.
fn folder_of<'a>(path: &'a str, working: &'a str) -> Option<&'a str> {
    let above = path.rsplit_once('/').map_or("", |(above, _)| above);
    let outer = if path.starts_with('/') { "" } else { working };
    let mut folders = Vec::new();
    for name in outer.split('/').chain(above.split('/')).filter(|&name| !matches!(name, "" | ".")) {
        match name {
            ".." => folders.truncate(folders.len().saturating_sub(1)),
            _ => folders.push(name),
        }
    }
    folders.into_iter().rfind(|name| is_telling(name))
}

/// `shop.wsgi:application` gives `shop`.
fn package_of(application: &str) -> Option<&str> {
    let module = application.split(':').next().filter(|module| is_dotted_name(module))?;
    module.split('.').find(|name| is_telling(name))
}

fn application_of<'a>(arguments: &[&'a str], working: &'a str) -> Option<&'a str> {
    let value_of = |options: &[&str]| {
        let joined = arguments.iter().find_map(|it| it.split_once('=').filter(|(name, _)| options.contains(name)));
        joined.map(|it| it.1).or(arguments.windows(2).find(|pair| options.contains(&pair[0])).map(|pair| pair[1]))
    };
    // Which options take a value differs by server, so what follows any other option is left alone.
    let is_flag = |it: &str| !it.starts_with('-') || it.contains('=') || matches!(it, "--preload" | "--reload");
    let is_application = |it: &str| it.contains([':', '.']) && it.split(':').all(is_dotted_name);
    let positional = (0..arguments.len()).filter(|&at| at == 0 || is_flag(arguments[at - 1]));
    let application = positional.map(|at| arguments[at]).find(|it| is_application(it));
    let named = value_of(&["-A", "--app", "--module"]).or(application).and_then(package_of);
    let folder = value_of(&["--chdir", "--app-dir"]).unwrap_or(".");
    named.or_else(|| Some(base_name(folder)).filter(|name| is_telling(name))).or_else(|| folder_of("./", working))
}

fn of_script<'a>(path: &'a str, rest: &[&'a str], working: &'a str) -> &'a str {
    let name = stem(path);
    let better = match name {
        _ if APPLICATION_SERVERS.contains(&name) => application_of(rest, working),
        _ if LAUNCHERS.contains(&name) => folder_of("./", working),
        _ if !is_telling(name) && name.starts_with(|first: char| !first.is_ascii_digit()) => folder_of(path, working),
        _ => None,
    };
    better.unwrap_or(name)
}

fn of_module<'a>(module: &'a str, rest: &[&'a str], working: &'a str) -> Option<&'a str> {
    match is_dotted_name(module).then_some(module)? {
        _ if APPLICATION_SERVERS.contains(&module) => Some(of_script(module, rest, working)),
        _ => package_of(module).or_else(|| folder_of("./", working)).or(Some(module)),
    }
}

fn of_class(class: &str) -> Option<&str> {
    match Some(base_name(class)).filter(|class| is_dotted_name(class))? {
        "org.apache.catalina.startup.Bootstrap" | "org.apache.catalina.startup.Tomcat" => Some("tomcat"),
        class => class.rsplit('.').find(|name| is_telling(name)).or(class.rsplit('.').next()),
    }
}

fn of_interpreted<'a>(syntax: &Syntax, arguments: &[&'a str], working: &'a str) -> Option<&'a str> {
    let (is_python, is_java) = (syntax.programs[0] == "python", syntax.programs[0] == "java");
    let (mut rest, mut follows_unknown) = (arguments, false);
    while let [argument, after @ ..] = rest {
        // Python's short options may be joined, as in `-um shop`.
        let letters = argument
            .strip_prefix('-')
            .filter(|_| is_python)
            .map(|it| it.trim_start_matches(|it| "bBdEiIOPqsSuv".contains(it)));
        let looks_like_script = argument.contains('/') || stem(argument) != *argument;
        match (*argument, letters) {
            (_, Some("m")) => return of_module(after.first()?, &after[1..], working),
            (_, Some(letters)) if letters.starts_with('m') => return of_module(&letters[1..], after, working),
            (_, Some(letters)) if letters.starts_with('c') => return None,
            ("-" | "--", _) if after.is_empty() || *argument == "-" => return None,
            (option, _) if syntax.inline.contains(&option) => return None,
            (option, _) if syntax.valued.contains(&option) => (rest, follows_unknown) = (after.get(1..)?, false),
            ("exec", _) if syntax.programs[0] == "dotnet" => rest = after,
            (option, _) if option.starts_with(['-', '@']) => {
                (rest, follows_unknown) = (after, !is_python && !is_java && !option.contains('='));
            }
            (class, _) if is_java && stem(class) == base_name(class) => return of_class(class),
            // It may be the value of an option that we don't know.
            _ if follows_unknown && !looks_like_script => (rest, follows_unknown) = (after, false),
            (script, _) => return Some(of_script(script, after, working)),
        }
    }
    None
}

fn interpreter(program: &str) -> Option<&'static Syntax> {
    let name = program.trim_end_matches(|last: char| last.is_ascii_digit() || last == '.');
    let name = if name.starts_with("python3") { "python" } else { name };
    INTERPRETERS.iter().find(|syntax| syntax.programs.contains(&name))
}

/// Such as `nginx: worker process`, `redis-server *:6379` or `gunicorn: worker [shop.wsgi]`.
fn of_title<'a>(title: &'a str, working: &'a str) -> &'a str {
    let first = base_name(title.split([' ', ':']).next().unwrap_or_default());
    let application = title.split_once('[').and_then(|(_, rest)| rest.split_once(']')).map(|(inner, _)| inner);
    match first {
        _ if APPLICATION_SERVERS.contains(&first) => {
            application.and_then(package_of).unwrap_or_else(|| of_script(first, &[], working))
        }
        _ => of_script(first, &[], working),
    }
}

impl CommandLine<'_> {
    /// Whether the program has written a title over its arguments.
    pub fn is_overwritten(&self) -> bool {
        let (first, after) = self.arguments.split_at(text::until_nul(self.arguments).len());
        let is_alone = after.iter().all(|&byte| byte == 0);
        is_alone && first != self.started_as && (first.contains(&b' ') || after.len() != 1)
    }

    /// Whether it is Python starting a worker of its own, which is to keep its parent's name.
    pub fn is_worker(&self) -> bool {
        self.arguments.split(|&byte| byte == 0).any(|argument| argument.starts_with(b"from multiprocessing."))
    }

    pub fn name(&self) -> Option<Arc<str>> {
        let [arguments, started_as, working] = [self.arguments, self.started_as, self.folder]
            .map(|it| it.split(|&byte| byte == 0).map(|part| text::clean(part, text::MAX_NAME)).collect::<Vec<_>>());
        let arguments: Vec<&str> = arguments.iter().map(|it| &**it).filter(|it| !it.is_empty()).collect();
        let (started_as, working, (first, rest)) = (&*started_as[0], &*working[0], arguments.split_first()?);
        let program = base_name(first).trim_start_matches('-');
        let name = match interpreter(program) {
            // Only a script's interpreter has a path that says less than its title.
            _ if self.is_overwritten() => match base_name(started_as) {
                name if is_telling(name) && interpreter(name).is_none() && !APPLICATION_SERVERS.contains(&name) => {
                    of_script(started_as, &[], working)
                }
                _ => of_title(first, working),
            },
            Some(syntax) => of_interpreted(syntax, rest, working).unwrap_or(program),
            None if APPLICATION_SERVERS.contains(&program) => of_script(program, rest, working),
            // The kernel has put the interpreter of its `#!` line before it.
            None if rest.iter().take(2).any(|&argument| argument == started_as) && program != base_name(started_as) => {
                base_name(started_as)
            }
            None if first.starts_with("/proc/") || first.starts_with("/dev/fd/") => return None,
            None => program,
        };
        (!name.is_empty()).then(|| text::clean(name.as_bytes(), text::MAX_LABEL))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn name(arguments: &[u8], started_as: &str) -> Option<String> {
        let line = CommandLine { arguments, started_as: started_as.as_bytes(), folder: b"/srv/store/app" };
        line.name().as_deref().map(String::from)
    }

    fn name_of_line(line: &str) -> Option<String> {
        name(format!("{}\0", line.replace(' ', "\0")).as_bytes(), line.split(' ').next().unwrap())
    }

    #[test]
    fn a_program_has_the_name_of_its_script_module_jar_or_class() {
        for (line, expected) in [
            ("python3 -u shop.py --token x", "shop"),
            ("/usr/bin/python3.11 -X dev -W ignore /opt/shop.py", "shop"),
            ("python3 -m shop", "shop"),
            ("python3 -um shop.main", "shop"),
            ("python3 -c print(1) secret.py", "python3"),
            ("python3", "python3"),
            ("python3 main.py", "store"),
            ("python3 ../../cart/src/app.py", "cart"),
            ("python3 /app/main.py", "main"),
            ("python3 /venv/bin/gunicorn -w 4 --bind unix:sock shop.wsgi:application", "shop"),
            ("python3 -m uvicorn --port 80 app:app", "store"),
            ("python3 /venv/bin/gunicorn --chdir /srv/cart app:app", "cart"),
            ("python3 /venv/bin/celery -A shop worker", "shop"),
            ("uwsgi --module=shop.wsgi", "shop"),
            ("node shop.js", "shop"),
            ("node --max-old-space-size=99 -r ./trace.js --title secret shop.mjs", "shop"),
            ("node /srv/cart/dist/index.js", "cart"),
            ("node -e 1 secret", "node"),
            ("node /usr/bin/npm start", "store"),
            ("ruby shop.rb", "shop"),
            ("php8.2 -d a=b shop.php", "shop"),
            ("dotnet shop.dll", "shop"),
            ("php /srv/cart/public/index.php", "cart"),
            ("ruby --yjit /usr/local/bin/bundle exec puma", "store"),
            ("java -Xmx1g -jar shop-2.4.1.jar", "shop"),
            ("java -jar /opt/shop-api-2.4.1-SNAPSHOT.jar secret", "shop-api"),
            ("java -cp a.jar:b.jar -Dkey=secret com.example.Shop secret", "Shop"),
            ("java com.example.shop.Main", "shop"),
            ("java -p mods -m shop/com.example.Shop", "Shop"),
            ("java Locks.java", "Locks"),
            ("java org.apache.catalina.startup.Bootstrap start", "tomcat"),
            ("/usr/bin/redis-server --requirepass secret", "redis-server"),
            ("./server", "server"),
            ("-bash", "bash"),
            ("bash deploy.sh", "bash"),
        ] {
            assert_eq!(name_of_line(line).as_deref(), Some(expected), "{line}");
        }
        assert_eq!(name(b"/bin/sh\0./backup.sh\0secret\0", "./backup.sh").as_deref(), Some("backup.sh"));
        assert_eq!(name_of_line("/proc/self/exe init"), None);
    }

    #[test]
    fn a_title_gives_only_its_servers_name() {
        for (title, started_as, expected) in [
            ("nginx: worker process\0\0\0", "/usr/sbin/nginx", "nginx"),
            ("redis-server *:6379\0\0", "/usr/bin/redis-server", "redis-server"),
            ("postgres: 15/main: alice shop [local] idle\0", "/usr/lib/postgresql/15/bin/postgres", "postgres"),
            ("shop: worker\0\0\0\0", "/usr/bin/python3", "shop"),
            ("shop\0\0\0\0\0\0\0\0", "/usr/bin/node", "shop"),
            ("gunicorn: worker [shop.wsgi:application]\0", "/venv/bin/gunicorn", "shop"),
            ("gunicorn: master [app:app]\0", "/venv/bin/gunicorn", "store"),
            ("php-fpm: pool www\0\0\0", "/usr/sbin/php-fpm8.2", "php-fpm8.2"),
            ("puma 5.6.5 (tcp://0.0.0.0:9292) [app]\0", "/usr/bin/puma", "store"),
        ] {
            assert_eq!(name(title.as_bytes(), started_as).as_deref(), Some(expected), "{title}");
        }
    }

    proptest! {
        #[test]
        fn any_command_line_gives_a_harmless_label(start in "(python3|java|node|gunicorn|)", rest in proptest::collection::vec(
            prop_oneof![any::<u8>(), proptest::sample::select(&b"\0\0-./:m[ 1"[..])], 0..300
        )) {
            if let Some(name) = name(&[start.as_bytes(), b"\0", &rest].concat(), "/bin/x") {
                prop_assert!(!name.is_empty() && name.len() <= text::MAX_LABEL && !name.contains(char::is_control));
            }
        }

        #[test]
        fn no_argument_of_the_program_itself_is_kept(
            start in "(python3 shop[.]py|python3 -m shop|node shop[.]js|java -jar shop[.]jar|shop)",
            arguments in proptest::collection::vec("(-m|-c|-jar|[a-z]{1,5}(\\.py|\\.js|:app|))", 0..5)
        ) {
            prop_assert_eq!(name_of_line(&format!("{start} {}", arguments.join(" "))), Some("shop".into()));
        }
    }
}
