//! The pods on disk, so that their labels and their opt-outs outlast a restart while the API server is down.

use crate::pod::{Keys, Pod};
use crate::pods::Pods;
use serde::Deserialize;
use serde_json::json;
use std::io::{self, Read, Write};
use std::{collections::BTreeMap, fs, os::unix::fs::OpenOptionsExt, path::Path};

pub const FILE: &str = "pods.json";
const FORMAT_VERSION: u32 = 1;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
struct Version {
    format_version: u32,
}

#[derive(Deserialize)]
struct Saved {
    /// Those that were kept of each pod.
    keys: Keys,
    pods: BTreeMap<String, Pod>,
}

fn read(file: &Path) -> io::Result<Saved> {
    let mut bytes = Vec::new();
    fs::File::open(file)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    let text = sojourn_model::text::decode_file(&bytes);
    match serde_json::from_str::<Version>(&text)?.format_version {
        FORMAT_VERSION => Ok(serde_json::from_str(&text)?),
        other => {
            Err(io::Error::other(format!("its format version is {other}, and this release reads {FORMAT_VERSION}")))
        }
    }
}

pub fn restore(file: &Path, pods: &mut Pods) {
    match read(file) {
        Ok(saved) => {
            // A selector can't be applied to labels that weren't kept.
            let is_whole = saved.keys.covers(&pods.keys);
            let usable = saved.pods.into_iter().filter(|(_, pod)| is_whole || pod.has_opted_out());
            usable.for_each(|(key, pod)| pods.update(&key, pod));
            pods.is_dirty = false;
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => {
            tracing::warn!(
                "cannot read {}, so the data of pods stays on this node until the API server answers: {error}",
                file.display()
            );
        }
    }
}

pub fn encode(pods: &Pods) -> String {
    json!({"format_version": FORMAT_VERSION, "keys": pods.keys, "pods": BTreeMap::from_iter(pods.all())}).to_string()
}

/// A reader sees all of the file or the one before.
pub fn write(file: &Path, content: &str) -> io::Result<()> {
    let partial = file.with_extension("partial");
    // It is there only after a failure. Creating it anew follows no link.
    let _ = fs::remove_file(&partial);
    fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&partial)?.write_all(content.as_bytes())?;
    fs::rename(partial, file)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Data, Lookup};
    use sojourn_config::Kubernetes;
    use sojourn_process::Placement;
    use std::time::{Duration, Instant};

    const VERSION_1: &str = r#"{"format_version": 1,
        "keys": {"labels": ["app.kubernetes.io/instance", "app.kubernetes.io/name", "app.kubernetes.io/version"],
                 "annotations": ["resource.opentelemetry.io/service.name", "resource.opentelemetry.io/service.version",
                                 "sojourn/profile"]},
        "pods": {"in": {"uid": "in", "version": 7, "namespace": "shop", "name": "db-0", "owners": [["k8s_statefulset_name", "db"]],
                        "labels": {}, "annotations": {}, "containers": [{"id": "c", "name": "db", "image": "db:1"}]},
                 "out": {"uid": "out", "version": 9, "namespace": "shop", "name": "vault", "owners": [], "labels": {},
                         "annotations": {"sojourn/profile": "false"}, "containers": []}}}"#;

    fn restored(content: &str, selector: Option<&str>) -> Pods {
        let (folder, pod_selector) =
            (tempfile::tempdir().unwrap(), selector.map(|it| it.parse().unwrap()).unwrap_or_default());
        let mut pods = Pods::new(Kubernetes { pod_selector, ..Default::default() }, false);
        write(&folder.path().join(FILE), content).unwrap();
        restore(&folder.path().join(FILE), &mut pods);
        pods
    }

    fn answers(mut pods: Pods) -> [String; 2] {
        ["in", "out"].map(|uid| {
            let place = Placement { pod_uid: Some(uid.into()), ..Default::default() };
            match pods.ask(&place, Data::Fresh, Instant::now(), Duration::ZERO).unwrap() {
                Lookup::Labels(labels) => labels.get("service_name").unwrap_or("nameless").into(),
                other => format!("{other:?}"),
            }
        })
    }

    #[test]
    fn version_1_reads_back_and_an_opt_out_outlasts_a_new_selector() {
        assert_eq!(answers(restored(&encode(&restored(VERSION_1, None)), None)), ["db", "Unwanted"]);
        assert_eq!(answers(restored(VERSION_1, Some("!secret"))), ["Pending", "Unwanted"]);
    }

    #[test]
    fn a_file_that_cannot_be_read_lets_no_pod_through() {
        for content in [&VERSION_1[..300], &VERSION_1.replace(": 1,", ": 2,")] {
            assert_eq!(answers(restored(content, None)), ["Pending"; 2]);
        }
    }
}
