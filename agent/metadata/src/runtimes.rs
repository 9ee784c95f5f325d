//! The names and images of Docker's and podman's containers, from those runtimes' own files. Their sockets would give
//! the agent the power to start containers.

use crate::{Lookup, WINDOWS_KEPT, image::Image};
use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};
use serde::{Deserialize, de::DeserializeOwned};
use sojourn_model::{Labels, labels, text};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fs, io::Read, thread};

const MAX_FILE_BYTES: u64 = 8 << 20;
const MAX_QUESTIONS: usize = 1024;
/// Below a user's home.
const ROOTLESS: [&str; 2] = [".local/share/docker", ".local/share/containers/storage"];
const PODMAN_DRIVERS: [&str; 4] = ["overlay", "vfs", "btrfs", "zfs"];

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct OfDocker {
    name: String,
    config: DockerConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerConfig {
    image: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OfPodman {
    id: String,
    names: Vec<String>,
    /// JSON in a string.
    metadata: String,
}

/// `root` may be a user's, so no link leads out of it.
fn read<T: DeserializeOwned>(root: &str, path: &str) -> Option<T> {
    let root = open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let file = fs::File::from(openat2(root, path, flags, Mode::empty(), within).ok()?);
    file.metadata().ok().filter(|facts| facts.is_file() && facts.len() <= MAX_FILE_BYTES)?;
    serde_json::from_reader(std::io::BufReader::new(file.take(MAX_FILE_BYTES))).ok()
}

/// The container's name and image.
fn find_in(root: &str, folder: &str, id: &str) -> Option<(String, String)> {
    if let Some(OfDocker { name, config }) = read(root, &format!("{folder}/containers/{id}/config.v2.json")) {
        return Some((name.trim_start_matches('/').into(), config.image));
    }
    // The second list has those that are removed when they end.
    let lists = PODMAN_DRIVERS.iter().flat_map(|driver| {
        ["containers", "volatile-containers"].map(|list| format!("{folder}/{driver}-containers/{list}.json"))
    });
    let found = lists.filter_map(|list| read::<Vec<OfPodman>>(root, &list)).flatten().find(|it| it.id == id)?;
    let metadata: serde_json::Value = serde_json::from_str(&found.metadata).unwrap_or_default();
    Some((found.names.into_iter().next()?, metadata["image-name"].as_str().unwrap_or_default().into()))
}

fn home_of(user: u32) -> Option<String> {
    let (users, uid) = (fs::read("/etc/passwd").ok()?, user.to_string());
    let users = String::from_utf8_lossy(&users);
    users.lines().find(|line| line.split(':').nth(2) == Some(&uid))?.split(':').nth(5).map(Into::into)
}

fn find(folders: &[String], id: &str, home: Option<String>) -> Labels {
    let rootless = home.iter().flat_map(|home| ROOTLESS.map(|folder| (home, folder)));
    let mut places = folders.iter().map(|folder| (folder, ".")).chain(rootless);
    let (name, image) = places.find_map(|(root, folder)| find_in(root, folder, id)).unwrap_or_default();
    let image = Image::parse(&image);
    let all = [
        (labels::SERVICE_NAME, &*name),
        (labels::CONTAINER_NAME, &name),
        (labels::IMAGE_NAME, image.name),
        (labels::IMAGE_TAGS, image.tag),
    ];
    all.into_iter().map(|(label, value)| (label, text::clean(value.as_bytes(), text::MAX_LABEL))).collect()
}

struct Entry {
    found: Option<Labels>,
    since: Instant,
    /// How many windows have ended since it was last asked for.
    unasked: u64,
}

type Entries = Mutex<HashMap<Arc<str>, Entry>>;
/// A container's id and its user.
type Question = (Arc<str>, Option<u32>);

pub struct Runtimes {
    entries: Arc<Entries>,
    /// To a thread of its own, since a home can hang. `None` if there was no thread to be had.
    questions: Option<mpsc::SyncSender<Question>>,
}

impl Runtimes {
    pub fn new(folders: &[String]) -> Self {
        let ((questions, inbox), entries) = (mpsc::sync_channel::<Question>(MAX_QUESTIONS), Arc::<Entries>::default());
        let (folders, answers) = (folders.to_vec(), entries.clone());
        let thread = thread::Builder::new().name("sojourn-names".into()).spawn(move || {
            for (id, user) in inbox {
                let found = find(&folders, &id, user.and_then(home_of));
                answers.lock().entry(id).and_modify(|entry| entry.found = Some(found));
            }
        });
        Self { entries, questions: thread.is_ok().then_some(questions) }
    }

    /// Without `timeout`, it waits for good.
    pub fn ask(&self, id: &Arc<str>, user: Option<u32>, timeout: Option<Duration>) -> Lookup {
        let mut entries = self.entries.lock();
        let put = || self.questions.as_ref().is_some_and(|all| all.try_send((id.clone(), user)).is_ok());
        if !entries.contains_key(id) && put() {
            entries.insert(id.clone(), Entry { found: None, since: Instant::now(), unasked: 0 });
        }
        let (found, waited) = entries.get_mut(id).map_or((None, Duration::MAX), |entry| {
            entry.unasked = 0;
            (entry.found.clone(), entry.since.elapsed())
        });
        let nameless = || timeout.filter(|&timeout| waited >= timeout).map(|_| Labels::default());
        found.or_else(nameless).map_or(Lookup::Pending, Lookup::Labels)
    }

    pub fn end_window(&self) {
        let mut entries = self.entries.lock();
        entries.values_mut().for_each(|entry| entry.unasked += 1);
        entries.retain(|_, entry| entry.unasked < WINDOWS_KEPT);
        let room = 4 * entries.len();
        entries.shrink_to(room);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_file_names_a_container_unless_a_link_leads_out_of_the_home() {
        let (home, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let containers = home.path().join(ROOTLESS[0]).join("containers");
        for folder in [&containers.join("own"), elsewhere.path()] {
            fs::create_dir_all(folder).unwrap();
            let config = r#"{"ID": "own", "Config": {"Env": ["A=b"], "Image": "redis:7"}, "Image": "sha256:1", "Name": "/cache"}"#;
            fs::write(folder.join("config.v2.json"), config).unwrap();
        }
        std::os::unix::fs::symlink(elsewhere.path(), containers.join("linked")).unwrap();
        let found = |id| find(&[], id, home.path().to_str().map(Into::into));
        assert_eq!(found("own").iter().map(|label| label.1).collect::<Vec<_>>(), ["redis", "7", "cache", "cache"]);
        assert_eq!(found("linked"), Labels::default());
    }
}
