//! `sojourn report --serve`: the web page, on what a report would be of.

use crate::commands::{query::Query, runtime};
use crate::{exit, output};
use anyhow::Context;
use parking_lot::Mutex;
use sojourn_exporters::syscalls;
use sojourn_model::{Labels, Profile, ProfileKind, Syscalls};
use std::sync::Arc;
use std::{collections::HashMap, net::SocketAddr, path::Path};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

struct Served {
    query: Query,
    kinds: Vec<String>,
    /// What has been read. An agent is asked anew each time, as its answers change.
    profiles: Mutex<HashMap<ProfileKind, Arc<Profile>>>,
}

impl Served {
    /// Fails as `report` would, and not only once a browser asks.
    fn open(query: Query) -> anyhow::Result<Self> {
        let mut kinds = query.kinds();
        if query.is_remote() {
            let usual = ProfileKind::NAMED.iter().chain([&query.kind]).map(ProfileKind::name);
            kinds.extend(usual.chain([syscalls::TYPE]).map(String::from));
        }
        let served = Self { query, kinds, profiles: Mutex::default() };
        if served.query.store().is_none() {
            served.read(&sojourn_web::Fixed::usual_kind(&served))?;
        }
        Ok(served)
    }

    fn read(&self, kind: &ProfileKind) -> anyhow::Result<Arc<Profile>> {
        let mut profiles = self.profiles.lock();
        if let Some(profile) = profiles.get(kind) {
            return Ok(profile.clone());
        }
        let profile = Arc::new(self.query.of_kind(kind.clone()).profile()?);
        // Folded stacks answer to any name.
        if !self.query.is_remote() && self.kinds.iter().any(|name| name == kind.name()) {
            profiles.insert(kind.clone(), profile.clone());
        }
        Ok(profile)
    }
}

impl sojourn_web::Fixed for Served {
    fn title(&self) -> String {
        self.query.title()
    }

    fn kinds(&self) -> Vec<String> {
        self.kinds.clone()
    }

    /// The one that was asked for. That is `cpu` by default, which the source may lack.
    fn usual_kind(&self) -> ProfileKind {
        let is_lacking = self.query.kind == ProfileKind::Cpu && !self.kinds.iter().any(|name| name == "cpu");
        let first = self.kinds.first().filter(|_| is_lacking).and_then(|name| name.parse().ok());
        first.unwrap_or(self.query.kind.clone())
    }

    fn selects(&self, labels: &Labels) -> bool {
        self.query.selector.matches(labels)
    }

    fn profile(&self, kind: &ProfileKind) -> Result<Arc<Profile>, String> {
        self.read(kind).map_err(|error| format!("{error:#}"))
    }

    fn syscalls(&self) -> Result<Syscalls, String> {
        self.query.syscalls().map_err(|error| format!("{error:#}"))
    }

    fn manifest(&self) -> Option<serde_json::Value> {
        self.query.manifest()
    }

    fn store(&self) -> Option<&Path> {
        self.query.store()
    }
}

pub fn serve(query: Query, address: SocketAddr) -> anyhow::Result<()> {
    if !address.ip().is_loopback() {
        return Err(exit::usage(format!(
            "--serve has no authentication for remote clients, so it needs a loopback address, not {}; from another \
             machine, forward its port with ssh -L",
            address.ip()
        )));
    }
    let (served, runtime) = (Arc::new(Served::open(query)?), runtime()?);
    let result = runtime.block_on(async {
        let [mut terminate, mut interrupt] = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let socket = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        output::say(format_args!("serving at http://{}\nstop with Ctrl-C", socket.local_addr()?));
        tokio::select! {
            never = sojourn_web::serve_fixed(socket, served) => match never {},
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    });
    // A view that is still being made mustn't hold up the exit.
    runtime.shutdown_background();
    result
}
