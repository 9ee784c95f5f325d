//! Asks the servers, one file at a time.

use crate::cache::Cache;
use foldhash::HashMap;
use reqwest::{Client, StatusCode, redirect};
use sojourn_binary::Layout;
use std::io::{self, Write};
use std::sync::{Arc, mpsc::Receiver};
use std::time::{Duration, Instant};
use url::Url;

/// A server may need this long to get a file out of its package.
const SILENCE: Duration = Duration::from_secs(90);
const LONGEST_DOWNLOAD: Duration = Duration::from_secs(900);
/// When to ask again for a file that every server lacked, and for one that some server failed to give.
const AFTER_MISS: Duration = Duration::from_secs(3600);
const AFTER_FAILURE: Duration = Duration::from_secs(300);
const MAX_REMEMBERED: usize = 16 << 10;
/// The room that is made at a time.
const STEP: u64 = 16 << 20;

pub(crate) struct Downloads {
    servers: Vec<(Url, Client)>,
    runtime: tokio::runtime::Runtime,
    cache: Cache,
    not_before: HashMap<String, Instant>,
}

/// Its innermost cause, as the others may hold a URL with a password.
fn plainly(error: reqwest::Error) -> io::Error {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |&error| error.source());
    io::Error::other(causes.last().map(ToString::to_string).unwrap_or_default())
}

fn client(server: &Url) -> io::Result<Client> {
    let builder = Client::builder().read_timeout(SILENCE).timeout(LONGEST_DOWNLOAD).redirect(redirect::Policy::none());
    let builder = if server.scheme() == "http" { builder.tls_certs_only([]) } else { builder };
    let builder =
        if server.host_str().is_some_and(sojourn_config::is_this_host) { builder.no_proxy() } else { builder };
    builder.user_agent(concat!("sojourn/", env!("CARGO_PKG_VERSION"))).build().map_err(plainly)
}

impl Downloads {
    pub fn new(servers: &[Url], cache: Cache) -> io::Result<Self> {
        let servers = servers.iter().map(|url| Ok((url.clone(), client(url)?))).collect::<io::Result<_>>()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { servers, runtime, cache, not_before: HashMap::default() })
    }

    pub fn serve(mut self, wishes: &Receiver<Arc<str>>) {
        wishes.iter().for_each(|id| self.obtain(&id, true));
    }

    fn obtain(&mut self, id: &str, with_supplement: bool) {
        let now = Instant::now();
        self.not_before.retain(|_, time| *time > now);
        if self.cache.touch(id) || self.not_before.contains_key(id) || self.not_before.len() >= MAX_REMEMBERED {
            return;
        }
        let mut pause = AFTER_MISS;
        for (server, client) in self.servers.clone() {
            match self.ask(&server, &client, id, with_supplement) {
                // Should the file be pushed out at once, the cache is too small, and asking again is no cure.
                Ok(true) => {
                    pause = AFTER_FAILURE;
                    break;
                }
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(
                        "cannot get debug file {id} from {}: {error}",
                        server.host_str().unwrap_or_default()
                    );
                    pause = AFTER_FAILURE;
                }
            }
        }
        self.not_before.insert(id.into(), Instant::now() + pause);
    }

    /// Whether the server had it.
    fn ask(&mut self, server: &Url, client: &Client, id: &str, with_supplement: bool) -> io::Result<bool> {
        let mut url = server.clone();
        url.set_path(&format!("{}/buildid/{id}/debuginfo", server.path().trim_end_matches('/')));
        let mut file = self.cache.begin()?;
        if !self.runtime.block_on(self.download(client, url, file.as_file_mut()))? {
            return Ok(false);
        }
        let layout = Layout::of_file(file.reopen()?).filter(|layout| layout.build_id.as_deref() == Some(id));
        let layout = layout.ok_or_else(|| io::Error::other("the server sent a file with another build id, or none"))?;
        // That must be there by the time that this file is first read.
        if let Some(supplement) = layout.supplement_id().filter(|_| with_supplement) {
            self.obtain(supplement, false);
        }
        file.as_file().sync_all()?;
        file.persist(self.cache.path(id))?;
        self.cache.make_room(0).map(|()| true)
    }

    async fn download(&self, client: &Client, url: Url, file: &mut impl Write) -> io::Result<bool> {
        let mut response = client.get(url).send().await.map_err(plainly)?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Ok(false),
            status => return Err(io::Error::other(format!("the server answered {status}"))),
        }
        let (mut size, promised) = (0, response.content_length().unwrap_or(0));
        while let Some(chunk) = response.chunk().await.map_err(plainly)? {
            let before = size;
            size += chunk.len() as u64;
            if size.max(promised) > self.cache.max_bytes {
                return Err(io::Error::other("the file is larger than symbols.cache_size"));
            }
            file.write_all(&chunk)?;
            if size / STEP > before / STEP {
                self.cache.make_room(0)?;
            }
        }
        Ok(true)
    }
}
