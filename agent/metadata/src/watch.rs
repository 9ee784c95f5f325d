//! The thread that watches this node's pods.

use crate::{list, pods::Pods, saved, wire::Object};
use futures_util::{AsyncRead, AsyncReadExt, StreamExt};
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::config::{InClusterError, Kubeconfig, KubeconfigError};
use kube::{Client, Config, core::Request};
use parking_lot::Mutex;
use sojourn_model::text;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{error::Error, io, path::PathBuf, pin::pin, thread};
use tokio::time::{sleep, timeout};
use tokio::{runtime::Handle, sync::oneshot, task::spawn_blocking};

const CONNECT_TIME: Duration = Duration::from_secs(15);
/// The server sends a bookmark about once a minute, so a longer silence is a dead connection.
const SILENCE: Duration = Duration::from_secs(150);
/// Changes that come within this time are saved together.
const SAVE_DELAY: Duration = Duration::from_millis(300);
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
const PATH: &str = "/api/v1/pods";
const GONE: u16 = 410;

type Failure = Box<dyn Error + Send + Sync>;

/// The watch ends with it.
pub struct Watch(Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>);

impl Watch {
    pub fn start(
        node: &str,
        kubeconfig: Option<PathBuf>,
        file: Option<PathBuf>,
        pods: Arc<Mutex<Pods>>,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let selector = format!("spec.nodeName={node}");
        let mut watcher = Watcher { selector, kubeconfig, file, pods, version: String::new(), cannot_save: false };
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("sojourn-pods".into()).spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    _ = stopped => {}
                    () = watcher.run() => {}
                }
            });
            watcher.save();
            // A lookup of the server's name may hang.
            runtime.shutdown_background();
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // A panic has already been printed.
            let _ = thread.join();
        }
    }
}

struct Watcher {
    selector: String,
    kubeconfig: Option<PathBuf>,
    file: Option<PathBuf>,
    pods: Arc<Mutex<Pods>>,
    /// Where to go on from. Without one, the pods are listed first.
    version: String,
    cannot_save: bool,
}

/// Lets a thread that may block read what this one receives.
struct Blocking<R>(R, Handle);

impl<R: AsyncRead + Unpin> io::Read for Blocking<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.1.block_on(self.0.read(bytes))
    }
}

fn cure(failure: &Failure) -> &'static str {
    match failure.downcast_ref() {
        Some(kube::Error::Api(status)) if status.code == 403 => {
            "allow the agent's service account to list and watch the pods of all namespaces"
        }
        Some(kube::Error::Api(status)) if status.code == 401 => "check the token of the agent's service account",
        _ if failure.is::<InClusterError>() => "mount the service account's token, or set kubernetes.kubeconfig",
        _ if failure.is::<KubeconfigError>() => "fix the file that kubernetes.kubeconfig names",
        _ => "check that the API server is up, and that no network policy blocks the agent",
    }
}

fn describe(failure: &Failure) -> Arc<str> {
    let innermost = std::iter::successors(Some(&**failure as &dyn Error), |&error| error.source()).last();
    let words = match failure.downcast_ref() {
        Some(kube::Error::Api(status)) => status.message.clone(),
        _ => innermost.map(ToString::to_string).unwrap_or_default(),
    };
    // A parser may go on to quote the kubeconfig, and its secrets.
    text::clean(words.lines().next().unwrap_or_default().as_bytes(), 300)
}

impl Watcher {
    async fn run(&mut self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let started = Instant::now();
            if let Err(failure) = self.watch().await {
                self.version.clear();
                self.pods.lock().disconnect(&describe(&failure), cure(&failure));
            }
            self.save();
            pause = if started.elapsed() > LONGEST_PAUSE { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
            // So that a fleet doesn't come back all at once.
            sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    /// Made anew each time, as tokens and certificates rotate.
    async fn client(&self) -> Result<Client, Failure> {
        let file = self.kubeconfig.as_ref().map(Kubeconfig::read_from).transpose()?;
        // As in kubectl, a proxy that the file names holds for any server, and `HTTPS_PROXY` only for another host.
        let clusters = file.iter().flat_map(|file| &file.clusters).filter_map(|named| named.cluster.as_ref());
        let named_proxies: Vec<_> = clusters.filter_map(|cluster| cluster.proxy_url.as_ref()?.parse().ok()).collect();
        let mut config = match file {
            Some(file) => Config::from_custom_kubeconfig(file, &Default::default()).await?,
            None => Config::incluster()?,
        };
        let is_here = config.cluster_url.host().is_some_and(sojourn_config::is_this_host);
        config.proxy_url.take_if(|proxy| is_here && !named_proxies.contains(proxy));
        (config.default_retry, config.read_timeout) = (false, Some(SILENCE + CONNECT_TIME));
        Ok(Client::try_from(config)?)
    }

    async fn list(&mut self, client: &Client) -> Result<(), Failure> {
        // Any version may come from the server's cache, which spares its database.
        let asked_at = Instant::now();
        let request = Request::new(PATH).list(&ListParams::default().fields(&self.selector).match_any())?;
        let body = Blocking(Box::pin(timeout(CONNECT_TIME, client.request_stream(request)).await??), Handle::current());
        let pods = self.pods.clone();
        pods.lock().start_list(Instant::now());
        self.version = spawn_blocking(move || list::read(body, |pod| pods.lock().take(&pod))).await??;
        self.pods.lock().listed_at = Some(asked_at);
        self.save();
        Ok(())
    }

    /// Returns when the server ends the watch, as it does every few minutes.
    async fn watch(&mut self) -> Result<(), Failure> {
        let client = self.client().await?;
        if self.version.is_empty() {
            self.list(&client).await?;
        }
        let request = Request::new(PATH).watch(&WatchParams::default().fields(&self.selector), &self.version)?;
        let mut events = pin!(timeout(CONNECT_TIME, client.request_events::<Object>(request)).await??);
        self.pods.lock().connect(Instant::now());
        let (mut unsaved_since, list_request) = (None::<Instant>, self.pods.lock().list_request.clone());
        loop {
            let wait = unsaved_since.map_or(SILENCE, |since| SAVE_DELAY.saturating_sub(since.elapsed()));
            let next = tokio::select! {
                next = timeout(wait, events.next()) => next,
                () = list_request.notified() => {
                    self.version.clear();
                    return Ok(());
                }
            };
            match next.ok().map(Option::transpose).transpose()? {
                Some(Some(WatchEvent::Error(status))) if status.code == GONE => {
                    self.version.clear();
                    return Ok(());
                }
                Some(Some(event)) => self.apply(event)?,
                None if unsaved_since.is_some() => {}
                None | Some(None) => return Ok(()),
            }
            if unsaved_since.take_if(|since| since.elapsed() >= SAVE_DELAY).is_some() {
                self.save();
            } else if self.pods.lock().is_dirty {
                unsaved_since.get_or_insert_with(Instant::now);
            }
        }
    }

    fn apply(&mut self, event: WatchEvent<Object>) -> Result<(), kube::Error> {
        let mut pods = self.pods.lock();
        self.version = match event {
            WatchEvent::Added(pod) | WatchEvent::Modified(pod) => {
                pods.take(&pod);
                pod.metadata.resource_version
            }
            WatchEvent::Deleted(pod) => {
                pods.take(&pod);
                pods.delete(pod.metadata.key(), Instant::now());
                pod.metadata.resource_version
            }
            WatchEvent::Bookmark(bookmark) => bookmark.metadata.resource_version,
            WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
        };
        Ok(())
    }

    /// After a failure, the next change tries again.
    fn save(&mut self) {
        let mut pods = self.pods.lock();
        let is_due = std::mem::take(&mut pods.is_dirty) || self.cannot_save;
        let Some(file) = self.file.as_ref().filter(|_| is_due) else { return };
        let content = saved::encode(&pods);
        drop(pods);
        let written = saved::write(file, &content);
        if let Some(error) = written.as_ref().err().filter(|_| !self.cannot_save) {
            tracing::warn!("cannot write {}, so a restart would forget the pods: {error}", file.display());
        }
        self.cannot_save = written.is_err();
    }
}
