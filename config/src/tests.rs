use super::*;
use proptest::prelude::*;

pub(crate) fn parse(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    let mut config = Config::default();
    config.apply_yaml("f.yaml", bytes.as_ref()).map(|()| config).map_err(|error| error.to_string())
}

fn variables(pairs: &'static [(&str, &str)]) -> impl Fn(&str) -> Option<String> {
    move |name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
}

#[test]
fn the_example_has_every_key_at_its_default() {
    assert_eq!(parse(EXAMPLE), Ok(Config::default()));
    let example = yaml::read(EXAMPLE.as_bytes()).unwrap().to_json();
    for key in table::SETTINGS.iter().map(|setting| &setting.key).filter(|key| destination::overridden(key).is_none()) {
        assert!(example.pointer(&format!("/{}", key.replace('.', "/"))).is_some(), "the example lacks {key}");
    }
}

#[test]
fn the_published_schema_is_current_and_describes_every_key() {
    assert!(schema() == include_str!("../sojourn.schema.json"), "write it anew with `sojourn config schema`");
    let schema: serde_json::Value = serde_json::from_str(&schema()).unwrap();
    let place = |key: &str| format!("/properties/{}/description", key.replace('.', "/properties/"));
    let bare = table::SETTINGS.iter().map(|setting| &setting.key).filter(|key| schema.pointer(&place(key)).is_none());
    assert_eq!(bare.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_key_is_named_when_its_value_is_bad() {
    for setting::Setting { key, shape, .. } in &*table::SETTINGS {
        let is_free =
            matches!(shape, setting::Shape::Text | setting::Shape::File | setting::Shape::List | setting::Shape::Specs);
        for value in ["[[x]]", "{a: {b: c}}"].into_iter().chain((!is_free).then_some("nonsense")) {
            let error = parse(format!("\n{key}: {value}")).unwrap_err();
            assert!(error.starts_with("f.yaml, line 2: ") && error.contains(key), "{key}: {value} gave {error}");
        }
    }
}

#[test]
fn an_error_names_the_key_and_its_line() {
    for (text, expected) in [
        ("\nfrequncy: 9", "f.yaml, line 2: unknown key \"frequncy\"; expected one of signals, frequency,"),
        ("store:\n  max_age: 1h\n  size: 1", "line 3: unknown key \"store.size\"; expected one of max_size, max_age"),
        ("stor:\n  max_age: 1h", "line 1: unknown key \"stor\""),
        ("# x\nstore:\n  max_size: lots", "line 3: store.max_size: \"lots\" is not a size"),
        ("frequency: 0", "line 1: frequency: \"0\" is not a whole number from 1 to 10000"),
        ("interval: 10", "line 1: interval: \"10\" is not a duration with a unit"),
        ("interval: 2h", "line 1: interval: 2h is not between 1s and 1h"),
        ("signals: [cpu, heap]", "line 1: signals: \"heap\" is not a signal"),
        ("signals: []", "line 1: signals: the value is empty"),
        ("frequency: [1, 2]", "line 1: frequency takes one value"),
        ("frequency:\n  hz: 2", "line 2: frequency takes a value"),
        ("store: 5", "line 1: store is a section"),
        ("frequency: 1\nfrequency: 2", "line 2: frequency was already set on line 1"),
        ("otlp:\n  endpoint: localhost:4318", "line 2: otlp.endpoint: expected a URL"),
        ("frequency: &a 1\ninterval: *a", "line 2: interval: aliases are not supported"),
        ("store:\n\tmax_age: 1h", "line 2: not valid YAML"),
        ("a: 1\n---\nb: 2", "line 3: a second document"),
        ("exclude:\n- cgroup: /a\n- exe: b", "line 3: unknown key \"exclude[1].exe\"; expected one of executable,"),
        ("include: [labels: {team: a}]", "include[0].labels: a process has no label \"team\""),
        ("include: [{}]", "include[0]: a rule needs one of"),
        ("relabel:\n- action: keep\n  regex: 'a)|(b'", "line 3: relabel[0].regex: "),
        ("relabel: [source_labels: [a]]", "relabel[0].target_label: this action needs a target label"),
        ("relabel: [target_label: reason]", "relabel[0].target_label: the agent sets the label reason itself"),
        ("labels: {k8s.cluster: a}", "labels: \"k8s.cluster\" is not a valid label name"),
        ("labels: {zone: }", "labels: zone has no value"),
        ("labels: {zone: ''}", "labels: zone has no value"),
        ("labels: {service_name: a}", "labels: each process has its own service_name"),
        ("otlp: {metrics: {protocol: http/json}}", "otlp.metrics.protocol: \"http/json\" is neither"),
        ("just words", "line 1: expected settings"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.contains(expected), "{text:?} gave {error:?}");
    }
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean =
        "frequency: 97\nrelabel:\n  - {action: hashmod, modulus: 97, target_label: a}\nstore:\n  max_size: 1MiB\n";
    let expected = parse(clean).unwrap();
    assert_eq!((expected.frequency, expected.store.max_bytes), (97, 1 << 20));
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace('\n', "\r\n\r\n").into_bytes(),
        format!("---\n{}", clean.replace("97", "\"97\"").replace("1MiB", "1 MiB  ")).into_bytes(),
        [b"# caf\xe9\n", clean.as_bytes()].concat(),
        utf16,
    ] {
        assert_eq!(parse(&bytes).as_ref(), Ok(&expected), "{}", bytes.escape_ascii());
    }
    assert_eq!(parse("# nothing\n"), Ok(Config::default()));
}

#[test]
fn flags_beat_our_variables_which_beat_the_standard_ones() {
    let environment = variables(&[
        ("SOJOURN_FREQUENCY", "5"),
        ("SOJOURN_STORE_MAX_AGE", "1h"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1"),
        ("SOJOURN_OTLP_ENDPOINT", "http://127.0.0.1:2"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "1500"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "a=b%20c, d=e=f"),
    ]);
    let config = Config::load(None, environment, [Flag { name: "-F", key: "frequency", value: "7".into() }]).unwrap();
    assert_eq!((config.frequency, config.store.max_age.as_secs()), (7, 3600));
    let otlp = config.otlp.profiles();
    assert_eq!((otlp.url.as_ref().unwrap().port(), otlp.timeout().as_millis()), (Some(2), 1500));
    let headers: Vec<_> = otlp.headers.iter().map(|(name, value)| (&**name, value.expose())).collect();
    assert_eq!(headers, [("a", "b c"), ("d", "e=f")]);
}

#[test]
fn a_signals_own_variables_beat_the_shared_ones() {
    let environment = variables(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "localhost:4317"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_INSECURE", "TRUE"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "none"),
        ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "https://localhost/api/v1/otlp/v1/metrics"),
        ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "http/protobuf"),
        ("OTEL_RESOURCE_ATTRIBUTES", "service.name=a,rack=,zone=b"),
        ("OTEL_SERVICE_NAME", "c,d"),
        ("OTEL_SDK_DISABLED", "true"),
    ]);
    let otlp = Config::load(None, environment, []).unwrap().otlp;
    let traits = |it: Destination| (it.is_grpc(), it.is_gzipped(), it.is_whole_url, it.url.unwrap().to_string());
    assert_eq!(traits(otlp.profiles()), (true, false, false, "http://localhost:4317/".into()));
    assert_eq!(traits(otlp.metrics()), (false, false, true, "https://localhost/api/v1/otlp/v1/metrics".into()));
    assert_eq!((values::show_labels(&otlp.resource), otlp.health().url), ("service.name=c%2Cd,zone=b".into(), None));
}

#[test]
fn a_bad_standard_variable_counts_only_if_otlp_is_sent() {
    let environment = variables(&[("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")]);
    assert_eq!(Config::load(None, &environment, []).unwrap(), Config::default());
    let flag = Flag { name: "--otlp-endpoint", key: "otlp.endpoint", value: "http://[::1]".into() };
    let error = Config::load(None, environment, [flag]).unwrap_err().to_string();
    assert!(error.starts_with("OTEL_EXPORTER_OTLP_PROTOCOL: otlp.protocol: \"http/json\" is neither"), "{error}");
}

#[test]
fn keys_that_contradict_each_other_are_named() {
    for (text, key) in [
        ("labels: {zone: a}\nrelabel: [{target_label: zone, replacement: b}]", "relabel[0].target_label"),
        ("pyroscope: {password: a}", "pyroscope.username"),
        ("otlp: {username: a, bearer_token_file: b}", "otlp.username"),
        ("otlp: {metrics: {tls: {cert_file: a}}}", "otlp.metrics.tls.key_file"),
        ("http: {token_for_metrics: true}", "http.token_for_metrics"),
    ] {
        assert_eq!(parse(text).unwrap().check().unwrap_err().place, key);
    }
}

#[test]
fn shown_settings_hide_secrets() {
    let text = "pyroscope: {url: 'http://me:sesame@[::1]', headers: [key=sesame], password: sesame}
otlp: {endpoint: 'http://sesame@[::1]?key=sesame', metrics: {bearer_token: sesame, headers: {key: sesame}}}";
    let shown = parse(text).unwrap().to_yaml();
    assert!(!shown.contains("sesame") && shown.contains("key=<hidden>"), "{shown}");
    assert!(!parse("otlp: {password: \"sesame\\t!\"}").unwrap_err().contains("sesame"));
}

#[test]
fn no_error_repeats_a_secret() {
    for text in [
        "otlp: {bearer_token sesame}",
        "otlp: {bearer_token:sesame}",
        "otlp:\n  bearer_token=sesame",
        "otlp: {password: [sesame]}",
        "otlp: {headers: sesame}",
        "otlp: {headers: {Bearer sesame}}",
        "otlp: {endpoint: 'htp://me:sesame@host'}",
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(!error.contains("sesame"), "{error}");
    }
}

#[test]
fn an_endless_file_is_refused() {
    let error = Config::load(Some(Path::new("/dev/zero")), |_| None, []).unwrap_err();
    assert_eq!(error.to_string(), "the config: /dev/zero has more than 1 MiB");
}

proptest! {
    #[test]
    fn shown_settings_read_back(frequency in 1..=10_000u32, size in 1u64 << 16..1 << 50, dir in "/[ -~]{0,20}[a-z]") {
        let rules = "exclude: [executable: a]\nrelabel: [{regex: \"'\", action: drop}]\nlabels: {a: '1,2%'}";
        let mut config = Config { frequency, data_dir: Some(dir.into()), ..parse(rules).unwrap() };
        config.store.max_bytes = size;
        prop_assert_eq!(parse(config.to_yaml()), Ok(config));
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(at in 0..EXAMPLE.len(), junk in "[-:\\[\\]{}&*!|>'\"#\n\t a-z]{1,6}") {
        let damaged = [&EXAMPLE.as_bytes()[..at], junk.as_bytes(), &EXAMPLE.as_bytes()[at..]].concat();
        if let Err(error) = parse(damaged) {
            prop_assert!(error.starts_with("f.yaml, line "), "{}", error);
        }
    }
}
